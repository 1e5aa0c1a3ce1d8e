"""The rules for one JSON schema.

Every request repeats its schemas, and a check against the draft takes milliseconds. So the schemas
that pass are remembered, by their JSON.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

import jsonschema
from msgspec.json import decode, encode

from .._script import Json

_PROPERTY_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_DEFINITIONS = ("$defs", "definitions")
_BESIDE_ANY_OF = {"anyOf", "title", "description", "default", "enum", "const"}
_GIVE_A_TYPE = {"type", "anyOf", "allOf", "$ref", "enum", "const"}
_NOT_IN_STRICT = {
    "contains",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "maxItems",
    "maxLength",
    "maxProperties",
    "maximum",
    "minLength",
    "minProperties",
    "minimum",
    "multipleOf",
    "not",
    "oneOf",
    "patternProperties",
    "prefixItems",
    "propertyNames",
    "uniqueItems",
}
_STRING_FORMATS = {
    "date",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "time",
    "uri",
    "uuid",
}


@dataclass(frozen=True)
class Complexity:
    """What a strict schema counts towards a request's limits."""

    optional: int
    unions: int
    is_recursive: bool


def check_input_schema(where: str, schema: Any) -> None:
    """Checks the schema of any custom tool."""
    _check_draft(where, encode(schema))
    if schema.keys() & {"oneOf", "allOf", "anyOf"}:
        raise ValueError(
            f"{where}: input_schema does not support oneOf, allOf, or anyOf at the top level"
        )
    if schema.get("type") != "object":
        raise ValueError(f"{where}.type: Input should be 'object'")
    if not all(map(_PROPERTY_KEY.fullmatch, schema.get("properties", ()))):
        raise ValueError(
            f"{where}.properties: Property keys should match pattern '^{_PROPERTY_KEY.pattern}$'"
        )


def check_strict_schema(where: str, schema: Any) -> Complexity:
    """Checks the schema of a strict tool or of the output."""
    return _check_strict(where, encode(schema))


def _check_draft(where: str, encoded: bytes) -> None:
    problem = _problem_with_draft(encoded)
    if problem:
        raise ValueError(
            f"{where}: JSON schema is invalid. It must match JSON Schema draft 2020-12 ({problem})"
        )


@lru_cache(maxsize=4096)
def _problem_with_draft(encoded: bytes) -> str | None:
    no_formats = jsonschema.FormatChecker(formats=())  # Python's `re` cannot judge a pattern.
    try:
        jsonschema.Draft202012Validator.check_schema(decode(encoded), format_checker=no_formats)
    except jsonschema.SchemaError as error:
        return f"{error.json_path}: {error.message}"
    except RecursionError:
        return "it is nested too deeply"
    return None


@lru_cache(maxsize=1024)
def _check_strict(where: str, encoded: bytes) -> Complexity:
    _check_draft(where, encoded)
    root = decode(encoded)
    _check_node(where, root)
    definitions = {
        f"#/{keyword}/{name}": definition
        for keyword in _DEFINITIONS
        for name, definition in root.get(keyword, {}).items()
    }
    nodes = {reference: _nodes(part) for reference, part in {"#": root, **definitions}.items()}
    optional = 0
    unions = 0
    for group in nodes.values():
        for node in group:
            _check_node(where, node)
            if node.get("$ref", "#") not in nodes:
                raise ValueError(f"{where}: `$ref` must name a definition, not {node['$ref']!r}")
            properties = node.get("properties", {})
            optional += len(properties.keys() - set(node.get("required", ())))
            unions += sum(map(_is_union, properties.values()))
    return Complexity(optional=optional, unions=unions, is_recursive=_has_cycle(nodes))


def _nodes(schema: Any) -> list[Any]:
    """A schema and all that is nested in it, other than its definitions."""
    nodes = [schema]
    for node in nodes:  # The list grows as it is read.
        if isinstance(node, dict):
            nodes += node.get("properties", {}).values()
            nodes += [*node.get("anyOf", ()), *node.get("allOf", ())]
            if "items" in node:
                nodes.append(node["items"])
    return nodes


def _is_union(node: Any) -> bool:
    return isinstance(node, dict) and ("anyOf" in node or isinstance(node.get("type"), list))


def _has_cycle(nodes: dict[str, list[Json]]) -> bool:
    refers_to = {
        reference: [node["$ref"] for node in group if "$ref" in node]
        for reference, group in nodes.items()
    }
    try:
        TopologicalSorter(refers_to).prepare()
    except CycleError:
        return True
    return False


def _check_node(where: str, node: Any) -> None:
    problem = _problem_with_node(node) if isinstance(node, dict) else "Schema type is missing"
    if problem:
        raise ValueError(f"{where}: {problem}")


def _problem_with_node(node: Json) -> str | None:
    unsupported = node.keys() & _NOT_IN_STRICT
    if unsupported:
        return f"'{', '.join(sorted(unsupported))}' is not supported"
    if not node.keys() & _GIVE_A_TYPE:
        return "Schema type is missing"
    if "anyOf" in node and node.keys() - _BESIDE_ANY_OF:
        return f"For 'anyOf', '{', '.join(sorted(node.keys() - _BESIDE_ANY_OF))}' is not supported"
    parts = [part for part in node.get("allOf", ()) if isinstance(part, dict)]
    if len(parts) > 1 and any(part.keys() & {"$ref", "anyOf", "allOf"} for part in parts):
        return "'allOf' cannot combine '$ref', 'anyOf' or 'allOf' with another schema"

    kinds = node.get("type", ())
    if "object" in kinds and node.get("additionalProperties") is not False:
        return "For 'object' type, 'additionalProperties' must be explicitly set to false"
    if node.get("minItems", 0) > 1:
        return "For 'array' type, 'minItems' values other than 0 or 1 are not supported"
    if "string" in kinds and "format" in node and node["format"] not in _STRING_FORMATS:
        return f"For 'string' type, format {node['format']!r} is not supported"
    if node.get("enum") == []:
        return "Enum must be a non-empty array"
    if any(isinstance(value, dict | list) for value in (*node.get("enum", ()), node.get("const"))):
        return "Enum and const values must be strings, numbers, booleans or null"
    if "enum" in node and isinstance(kinds, list):
        return f"Enum values do not match declared type '{kinds}'"
    return None
