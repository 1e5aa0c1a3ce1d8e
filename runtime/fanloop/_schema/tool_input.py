"""A tool's `input_schema`. One that the API refuses would fail every request of its agent."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, TypeAlias

import msgspec

from .dialect import as_draft_2020_12
from .references import Schema, resolve

Problem: TypeAlias = tuple[tuple[str | int, ...], str]
"""Where a value breaks its schema, and how."""

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_ARGUMENT_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def repair(schema: Any) -> Schema:
    """A schema from outside as valid draft 2020-12. The result is shared: do not change it."""
    if not isinstance(schema, dict):
        raise ValueError(f"it must be a dict, not {schema!r}")
    return _repair_json(json.dumps(schema))


@lru_cache(maxsize=1024)
def _repair_json(text: str) -> Schema:
    """Cached, since the check takes milliseconds and an agent may be built for each request."""
    return as_draft_2020_12(json.loads(text))


def as_plain_object(schema: Schema) -> Schema:
    """A valid schema as the API wants its top level: an object, with no `anyOf` or the like.

    The properties of the branches are listed together, and the rule itself becomes prose.
    """
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise ValueError(f"a tool's arguments are an object, but its type is {kind!r}")
    literals = [schema.get("const", {}), *schema.get("enum", ())]
    if not all(isinstance(literal, dict) for literal in literals):
        raise ValueError("a tool's arguments are an object, but it lists values that are not")
    plain = {key: value for key, value in schema.items() if key not in _COMBINATORS}
    plain["type"] = "object"
    rules = {key: schema[key] for key in _COMBINATORS if key in schema}
    if not rules:
        return plain

    choices: dict[str, list[Any]] = {}
    required = list(schema.get("required", ()))
    for branch, always_applies in _branches(rules, schema, always_applies=True, seen=set()):
        for name, choice in branch.get("properties", {}).items():
            if choice not in choices.setdefault(name, []):
                choices[name].append(choice)
        if always_applies:
            required += branch.get("required", ())
    properties = dict(schema.get("properties", {}))
    for name, options in choices.items():
        properties.setdefault(name, options[0] if len(options) == 1 else {"anyOf": options})
    plain["properties"] = properties
    if required:
        plain["required"] = list(dict.fromkeys(required))
    prose = f"Must also satisfy: {json.dumps(rules, ensure_ascii=False)}"
    plain["description"] = f"{schema.get('description', '')} {prose}".strip()
    return plain


def _branches(
    node: Any, root: Schema, *, always_applies: bool, seen: set[str]
) -> Iterator[tuple[Schema, bool]]:
    """A schema and all that it combines, each with whether every value has to satisfy it."""
    if not isinstance(node, dict):
        return
    yield node, always_applies
    if "$ref" in node and node["$ref"] not in seen:
        seen.add(node["$ref"])
        target = resolve(node["$ref"], root)
        yield from _branches(target, root, always_applies=always_applies, seen=seen)
    for keyword in _COMBINATORS:
        for branch in node.get(keyword, ()):
            applies = always_applies and keyword == "allOf"
            yield from _branches(branch, root, always_applies=applies, seen=seen)


def check_argument_names(schema: Schema) -> None:
    """Raises for a property whose name the API refuses."""
    for name in schema.get("properties", ()):
        if not _ARGUMENT_NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} cannot name an argument. Use 1 to 64 of a-z, A-Z, 0-9, _, . and -"
            )


def checker(schema: Schema) -> Callable[[Any], list[Problem]]:
    """A function that lists how some arguments break a valid schema. It fetches nothing."""
    return _checker_of_json(json.dumps(schema, default=msgspec.to_builtins))


@lru_cache(maxsize=256)
def _checker_of_json(text: str) -> Callable[[Any], list[Problem]]:
    """Cached, since checking the schema takes far longer than checking a value against it."""
    import jsonschema
    import referencing

    schema = json.loads(text)
    dialect = jsonschema.Draft202012Validator
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:  # Such as a pattern that `re` cannot compile.
        raise ValueError(f"{error.json_path} cannot be checked here: {error.message}") from None
    validator = dialect(schema, registry=referencing.Registry())

    def problems(arguments: Any) -> list[Problem]:
        return [(tuple(error.path), error.message) for error in validator.iter_errors(arguments)]

    return problems
