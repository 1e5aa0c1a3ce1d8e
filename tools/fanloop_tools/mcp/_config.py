"""The `mcpServers` file that desktop apps and editors share."""

import json
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal

import msgspec

from ._server import Server

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class _Entry(msgspec.Struct):
    """Other fields belong to other programs, and are ignored."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp"] | None = None
    command: str | None = None
    args: list[str] = []
    env: dict[str, str] | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] | None = None


def load_config(path: str | os.PathLike[str], **options: Any) -> list[Server]:
    """The servers of a JSON file, not yet opened. `options` are passed to each `Server`.

    `${NAME}` and `${NAME:-default}` are taken from the environment. Raises `ValueError` for a bad file.
    """
    try:
        config = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        hint = (
            "JSON allows no comments or trailing commas."
            if error.doc.strip()
            else "The file is empty."
        )
        raise ValueError(f"{path} cannot be read as JSON: {error}. {hint}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None
    entries = config.get("mcpServers") if isinstance(config, dict) else None
    if not isinstance(entries, dict):
        raise ValueError(
            f'{path} has no "mcpServers" object, as in {{"mcpServers": {{"name": {{"command": "..."}}}}}}.'
        )
    servers = []
    for name, given in entries.items():
        try:
            if isinstance(given, dict) and given.get("disabled") is True:
                continue
            if isinstance(given, dict) and given.get("type") == "sse":
                raise ValueError(
                    'the SSE transport is not supported. Use the server\'s "http" endpoint.'
                )
            fields = msgspec.structs.asdict(msgspec.convert(given, _Entry))
            del fields["type"]
            servers.append(Server(name, **_expand(fields) | options))
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"{path}, server {name!r}: {error}") from None
    return servers


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(
            f"{Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice"
        )
    return found


def _expand(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expand(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item) for item in value]
    return value and _VARIABLE.sub(_look_up, value)


def _look_up(match: re.Match[str]) -> str:
    name, default = match.groups()
    if default is None and name not in os.environ:
        raise ValueError(f"the environment variable {name} is not set.")
    return os.environ.get(name) or default or ""
