"""Rewrites a schema as draft 2020-12, the only dialect that the API takes.

Two kinds of fault are repaired: the spellings of drafts 3 to 2019-09, and the slips of
serialisers, such as `null` for a keyword that is not set. Nothing is guessed: what has no plain
meaning stays as it is, and then fails the check against the draft.
"""

import json
import re
from contextlib import suppress
from typing import Any

from .references import Path, Schema, path_of, reference_to

_HOLD_ONE_SCHEMA = {
    "additionalProperties",
    "contains",
    "contentSchema",
    "else",
    "if",
    "items",
    "not",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
}
_HOLD_A_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_HOLD_A_MAP = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
_HOLD_A_NUMBER_OR_BOOLEAN = {
    "additionalProperties",
    "deprecated",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "maxItems",
    "maxLength",
    "maxProperties",
    "maximum",
    "minItems",
    "minLength",
    "minProperties",
    "minimum",
    "multipleOf",
    "readOnly",
    "uniqueItems",
    "writeOnly",
}
_TYPE_NAMES = {
    "bool": "boolean",
    "dict": "object",
    "double": "number",
    "float": "number",
    "int": "integer",
    "list": "array",
    "none": "null",
    "str": "string",
}
_ANCHOR = re.compile(r"[A-Za-z_][-A-Za-z0-9._]*")


def as_draft_2020_12(schema: Schema) -> Schema:
    """A valid schema with the same meaning. One that is valid already comes back equal."""
    import jsonschema  # Slow to import, and plain functions never need it.

    upgraded = _Upgrade().run(schema)
    try:
        # Patterns are ECMAScript's, so Python's `re` is no judge of them.
        jsonschema.Draft202012Validator.check_schema(
            upgraded, format_checker=jsonschema.FormatChecker(formats=())
        )
    except jsonschema.SchemaError as error:
        raise ValueError(
            f"it is not valid JSON Schema at {error.json_path}: {error.message}"
        ) from None
    return upgraded


class _Upgrade:
    """One walk over a schema. It notes where each part ends up, so that references follow."""

    def __init__(self) -> None:
        self._new_paths: dict[Path | None, Path] = {}
        self._referrers: list[Schema] = []

    def run(self, schema: Schema) -> Schema:
        upgraded: Schema = self._visit(schema, old=(), new=())
        for referrer in self._referrers:
            old = path_of(referrer["$ref"])
            if old in self._new_paths and self._new_paths[old] != old:
                referrer["$ref"] = reference_to(self._new_paths[old])
        return upgraded

    def _visit(self, given: Any, *, old: Path, new: Path) -> Any:
        self._new_paths[old] = new
        if given is None or given == []:  # PHP writes an empty object as [].
            return {}
        if isinstance(given, str):
            given = {"type": given}
        if not isinstance(given, dict):
            return given

        node = _without_slips(given)
        _upgrade_identifiers(node)
        _upgrade_type(node)
        _upgrade_bounds(node)
        _upgrade_required(node)
        old_keywords = _upgrade_tuple(node) | _upgrade_dependencies(node)
        if isinstance(node.get("$ref"), str):
            self._referrers.append(node)
        for keyword, value in node.items():
            node[keyword] = self._visit_parts(
                keyword, value, old=(*old, old_keywords.get(keyword, keyword)), new=(*new, keyword)
            )
        return node

    def _visit_parts(self, keyword: str, value: Any, *, old: Path, new: Path) -> Any:
        def visit(key: str, part: Any) -> Any:
            return self._visit(part, old=(*old, key), new=(*new, key))

        if keyword in _HOLD_ONE_SCHEMA:
            return self._visit(value, old=old, new=new)
        if keyword in _HOLD_A_LIST and isinstance(value, list):
            return [visit(str(index), part) for index, part in enumerate(value)]
        if keyword in _HOLD_A_MAP and isinstance(value, dict):
            return {name: visit(name, part) for name, part in value.items()}
        return value


def _without_slips(given: Schema) -> Schema:
    """A copy without unset keywords, and with each value in the JSON type that it stands for."""
    node: Schema = {}
    for keyword, value in given.items():
        if value is None and keyword not in ("const", "default"):
            continue
        if value == [] and keyword in _HOLD_A_LIST | _HOLD_A_MAP:
            continue
        if isinstance(value, str) and keyword in _HOLD_A_NUMBER_OR_BOOLEAN:
            with suppress(ValueError):
                value = json.loads(value)
        elif keyword in _HOLD_A_LIST | {"examples"} and not isinstance(value, list):
            value = [value]
        node[keyword] = value
    return node


def _upgrade_identifiers(node: Schema) -> None:
    if "2020-12" not in str(node.get("$schema")):
        node.pop("$schema", None)
    if isinstance(node.get("$id"), str):
        address, _, fragment = node["$id"].partition("#")
        if fragment:  # Now an anchor, if it is a name. A path only repeats where the part is.
            del node["$id"]
            if address:
                node["$id"] = address
            if _ANCHOR.fullmatch(fragment):
                node["$anchor"] = fragment
    node.pop("$recursiveAnchor", None)
    if "$recursiveRef" in node:
        node["$ref"] = node.pop("$recursiveRef")


def _upgrade_type(node: Schema) -> None:
    if "type" not in node:
        return
    is_list = isinstance(node["type"], list)
    given = node["type"] if is_list else [node["type"]]
    if any(isinstance(choice, dict) for choice in given) and "anyOf" not in node:
        node["anyOf"] = node.pop("type")  # Draft 3 wrote unions this way.
        return
    spellings = [str(choice).lower() for choice in given]
    names = list(dict.fromkeys(_TYPE_NAMES.get(spelling, spelling) for spelling in spellings))
    if "any" in names or not any(names):
        del node["type"]
    else:
        node["type"] = names if is_list else names[0]


def _upgrade_bounds(node: Schema) -> None:
    """In draft 4, `exclusiveMinimum` was a flag on `minimum`."""
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool):
            is_exclusive = node.pop(flag)
            if is_exclusive and bound in node:
                node[flag] = node.pop(bound)
    if "divisibleBy" in node:
        node.setdefault("multipleOf", node.pop("divisibleBy"))


def _upgrade_required(node: Schema) -> None:
    """In draft 3, `required` was a flag on the property. The parent reads it before it goes."""
    if isinstance(node.get("required"), bool):
        del node["required"]
    names = node.get("required", [])
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        return
    if isinstance(node.get("properties"), dict):
        names = names + [
            name
            for name, part in node["properties"].items()
            if isinstance(part, dict) and part.get("required") is True
        ]
    if names:
        node["required"] = list(dict.fromkeys(names))


def _upgrade_tuple(node: Schema) -> dict[str, str]:
    """Turns a list of `items` into `prefixItems`. Returns the old name of each moved keyword."""
    if not isinstance(node.get("items"), list):
        return {}
    positions = node.pop("items")
    if positions:
        node.setdefault("prefixItems", positions)
    if "additionalItems" in node:
        node["items"] = node.pop("additionalItems")
    return {"prefixItems": "items", "items": "additionalItems"}


def _upgrade_dependencies(node: Schema) -> dict[str, str]:
    """Splits `dependencies` into its two heirs. Returns the old name of each moved keyword."""
    if not isinstance(node.get("dependencies"), dict):
        return {}
    for name, dependency in node.pop("dependencies").items():
        if isinstance(dependency, str):
            dependency = [dependency]
        heir = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
        existing = node.get(heir, {})
        if isinstance(existing, dict):
            node[heir] = existing | {name: dependency}
    return {"dependentSchemas": "dependencies"}
