"""The subset of JSON Schema that structured outputs and strict tools accept.

The SDK's `transform_schema` closes objects and turns bounds into descriptions. This module first
does what that leaves undone, and refuses what would come out with another meaning. The result
allows values that the original does not, so callers still validate against the original.
"""

import re
from typing import Any

from .references import Schema, resolve

_DEFINITIONS = "#/$defs/"
_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items"}
# These mean nothing once references are resolved, and would end up in descriptions.
_BOOKKEEPING = {"$anchor", "$defs", "$id", "$schema", "definitions", "discriminator"}


def strict_schema(schema: Schema, *, subject: str) -> Schema:
    """A valid schema in the API's subset. Errors call its top level `subject`."""
    from anthropic import transform_schema

    narrowing = _Narrowing(schema)
    top = narrowing.visit(narrowing.merge_parts(schema), subject)
    if narrowing.definitions:
        top["$defs"] = narrowing.definitions
    return transform_schema(top)


class _Narrowing:
    """One walk over a schema. Whatever it refers to is gathered in `definitions`, by name."""

    def __init__(self, root: Schema) -> None:
        self.definitions: dict[str, Schema] = {}
        self._root = root
        self._names: dict[str, str] = {}

    def visit(self, given: Any, where: str) -> Schema:
        """A copy in which each node is one thing: a reference, a union or a type."""
        if isinstance(given, dict) and "$ref" in given and not given.keys() & _STRUCTURE:
            return {**given, "$ref": self._define(given["$ref"], where)}
        node = self.merge_parts(given)

        union = next((keyword for keyword in ("anyOf", "oneOf") if keyword in node), None)
        if union:
            # Nothing structural may stand beside a union, so each branch takes a copy of it.
            shared = {key: node.pop(key) for key in list(node) if key in _STRUCTURE}
            branches = node.pop(union)
            if shared:
                branches = [{"allOf": [branch, shared]} for branch in branches]
            node["anyOf"] = [self.visit(branch, where) for branch in branches]
            return node
        if "enum" in node or "const" in node:
            return node

        if "properties" in node:
            node.setdefault("type", "object")
        kinds = node.get("type")
        if kinds is None:
            raise ValueError(f"{where} may be anything, and the API needs a type. Give it one")
        if "object" in kinds:
            _refuse_open_keys(node, where)
            properties = node.get("properties", {})
            node["properties"] = {
                name: self.visit(part, repr(name)) for name, part in properties.items()
            }
        if "array" in kinds:
            if "prefixItems" in node:
                raise ValueError(
                    f"{where} is a tuple, which the API's schemas cannot express. "
                    "Use a model or a list"
                )
            node["items"] = self.visit(node.get("items"), f"an item of {where}")
        return node

    def merge_parts(self, node: Any) -> Schema:
        """A copy with its `$ref` and `allOf` folded in. Closed objects cannot be combined later."""
        if not isinstance(node, dict):
            return {}
        merged = {key: value for key, value in node.items() if key not in _BOOKKEEPING}
        parts = list(merged.pop("allOf", ()))
        if "$ref" in merged:
            parts.append(resolve(merged.pop("$ref"), self._root))
        for part in parts:
            for keyword, value in self.merge_parts(part).items():
                if keyword == "required":
                    merged[keyword] = list(dict.fromkeys([*merged.get(keyword, ()), *value]))
                elif keyword == "properties":
                    merged[keyword] = _merge_properties(merged.get(keyword, {}), value)
                else:
                    merged.setdefault(keyword, value)
        return merged

    def _define(self, reference: str, where: str) -> str:
        """The reference's new spelling. Its target is visited once, so cycles end."""
        if reference not in self._names:
            name = re.sub(r"[^\w.-]", "_", reference.removeprefix(_DEFINITIONS), flags=re.ASCII)
            while name in self._names.values():
                name += "_"
            self._names[reference] = name
            self.definitions[name] = self.visit(resolve(reference, self._root), where)
        return _DEFINITIONS + self._names[reference]


def _merge_properties(first: Schema, second: Schema) -> Schema:
    shared = first.keys() & second.keys()
    return first | second | {name: {"allOf": [first[name], second[name]]} for name in shared}


def _refuse_open_keys(node: Schema, where: str) -> None:
    """The API closes every object, so a `dict` could only ever come back empty."""
    if node.get("properties"):
        return
    is_open = node.get("additionalProperties", "properties" not in node) is not False
    if is_open or "patternProperties" in node:
        raise ValueError(
            f"{where} is a dict, whose keys the API's schemas cannot leave open. "
            "Use a list of models"
        )


def inline_definitions(schema: Schema, *, max_parts: int) -> Schema | None:
    """A strict schema with each reference replaced by its target.

    None if that takes more than `max_parts` parts, as it does for every recursive schema.
    """
    definitions = schema.get("$defs", {})
    top = {key: value for key, value in schema.items() if key != "$defs"}
    unvisited = [top]
    for _ in range(max_parts):
        node = unvisited.pop()
        if "$ref" in node:
            target = definitions[node.pop("$ref").removeprefix(_DEFINITIONS)]
            node.update(target | node)
            unvisited.append(node)
            continue
        # A target is shared by all that refer to it, so its parts are copied before they change.
        if "anyOf" in node:
            node["anyOf"] = [dict(branch) for branch in node["anyOf"]]
            unvisited += node["anyOf"]
        if "properties" in node:
            node["properties"] = {name: dict(part) for name, part in node["properties"].items()}
            unvisited += node["properties"].values()
        if "items" in node:
            node["items"] = dict(node["items"])
            unvisited.append(node["items"])
        if not unvisited:
            return top
    return None
