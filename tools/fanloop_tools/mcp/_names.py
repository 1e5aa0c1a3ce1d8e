"""A server's names for tools and arguments, in the forms that the Messages API accepts."""

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

_MAX_NAME_CHARS = 64
_HASH_CHARS = 8
_ARGUMENT_NAME = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


@dataclass(frozen=True)
class Arguments:
    """A tool's arguments as the model sees them, and the way back to the server's names."""

    schema: dict[str, Any]
    server_names: dict[str, str]

    def for_server(self, given: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a call, under the server's names for them."""
        return {self.server_names.get(name, name): value for name, value in given.items()}


def legal_name(*parts: str) -> str:
    """The parts, joined by two underscores.

    A name that had to change ends in a hash, so it is unique whatever else is listed.
    """
    joined = "__".join(parts)
    legal = re.sub(r"[^a-zA-Z0-9_-]", "_", joined)[:_MAX_NAME_CHARS]
    is_unambiguous = joined.split("__", len(parts) - 1) == list(parts)
    if legal and legal == joined and is_unambiguous:
        return legal
    digest = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_HASH_CHARS]
    return f"{legal[: _MAX_NAME_CHARS - _HASH_CHARS - 1]}_{digest}"


def legal_arguments(input_schema: dict[str, Any]) -> Arguments:
    """Rename the arguments of a schema. All else, valid or not, is left for `Tool` to mend."""
    server_names: dict[str, str] = {}

    def rename(name: str) -> str:
        legal = name if _ARGUMENT_NAME.fullmatch(name) else legal_name(name)
        server_names[legal] = name
        return legal

    def rename_within(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        renamed = dict(schema)
        for keyword, value in schema.items():
            match keyword, value:
                case "properties", dict():
                    renamed[keyword] = {rename(name): part for name, part in value.items()}
                case "required", list():
                    renamed[keyword] = [rename(name) for name in value if isinstance(name, str)]
                case "allOf" | "anyOf" | "oneOf", list():
                    renamed[keyword] = [rename_within(branch) for branch in value]
        return renamed

    return Arguments(rename_within(input_schema), server_names)
