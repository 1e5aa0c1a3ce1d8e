"""Servers from a config file. An entry that cannot be honoured is left out and named."""

import io
import json
import os
from collections.abc import Mapping
from logging import WARNING
from pathlib import Path
from typing import Any

import dotenv
import msgspec

from fanloop.lowlevel import log

from ._config_file import read_config_file, workspace_of
from ._server import Server
from ._variables import Variables

_TYPES = ("stdio", "local", "http", "streamable-http", "streamableHttp", "sse")
_LABELS = ("description", "gallery", "icon", "name", "version")  # fields that ask for nothing


class _Entry(msgspec.Struct, rename="camel"):
    """One server in a file."""

    type: str | None = None
    command: str | None = None
    args: list[str] | None = None
    env: dict[str, str | bool | None] | None = None
    env_file: str | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] | None = None
    disabled: bool = False
    enabled: bool = True
    # These cannot be honoured, and the server must not start as if they were not there.
    sandbox_enabled: bool = False
    headers_helper: Any = None
    oauth: Any = None
    auth: Any = None


_KNOWN_FIELDS = {*_LABELS, *(field.encode_name for field in msgspec.structs.fields(_Entry))}


class Servers(list[Server]):
    """The servers of a config file.

    Attributes:
        left_out: Why each entry that cannot be honoured was left out, by its name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.left_out: dict[str, str] = {}


def load_config(
    path: str | os.PathLike[str],
    *,
    workspace: str | os.PathLike[str] | None = None,
    inputs: Mapping[str, str] | None = None,
    **options: Any,
) -> Servers:
    """The servers in a file of Claude Code, Claude Desktop, Cursor or VS Code, not yet opened.

    An entry that cannot be honoured is logged, and named in the result's `left_out`.

    `~/.claude.json` gives the user's servers and those of the workspace's project, without the ones
    in `disabledMcpServers`. In an entry, `env` wins over `envFile`, which is UTF-8. The file may
    have comments and trailing commas.

    Args:
        workspace: The value of `${workspaceFolder}`, and where relative paths start. By default it
            is the project's folder for `.mcp.json`, `.vscode/mcp.json` and a project's
            `.cursor/mcp.json`, and the working folder for any other file.
        inputs: The value of each `${input:name}`, in place of the `default` in the file.
        options: Passed to each `Server`.

    Raises:
        ValueError: The file cannot be read, or all of its servers had to be left out.
    """
    file = Path(path).expanduser()
    folder = workspace_of(file) if workspace is None else Path(workspace).expanduser().resolve()
    config = read_config_file(file, folder)
    variables = Variables(folder, inputs={**config.input_defaults, **(inputs or {})})

    servers = Servers()
    for name, fields in config.entries.items():
        match fields:
            case {"disabled": True} | {"enabled": False}:
                continue
        try:
            entry = msgspec.convert(fields, _Entry)
            _check_supported(entry, options)
            servers.append(Server(name, **_server_settings(entry, variables) | options))
        except (ValueError, msgspec.ValidationError) as error:
            servers.left_out[name] = str(error)
            continue
        if ignored := sorted(fields.keys() - _KNOWN_FIELDS):
            log(WARNING, "mcp_fields_ignored", file=str(path), server=name, fields=ignored)

    if servers.left_out and not servers:
        reasons = (f"{path}, server {name!r}: {why}" for name, why in servers.left_out.items())
        raise ValueError("\n".join(reasons))
    for name, reason in servers.left_out.items():
        log(WARNING, "mcp_server_left_out", file=str(path), server=name, reason=reason)
    return servers


def _check_supported(entry: _Entry, options: Mapping[str, Any]) -> None:
    if entry.type is not None and entry.type not in _TYPES:
        raise ValueError(f'the type {entry.type!r} is not supported. Use "stdio", "http" or "sse".')
    if entry.sandbox_enabled:
        raise ValueError('"sandboxEnabled" asks for a sandbox, which fanloop does not have.')
    if options.get("auth") or options.get("headers"):
        return
    if entry.headers_helper:
        raise ValueError('"headersHelper" is not supported. Give "headers" instead.')
    if entry.oauth or entry.auth:
        field = "oauth" if entry.oauth else "auth"
        raise ValueError(f'"{field}" needs a sign-in. Give "headers", or use Server(auth=...).')


def _server_settings(entry: _Entry, variables: Variables) -> dict[str, Any]:
    expand = variables.expand
    return {
        "command": os.path.expanduser(expand(entry.command or "")),
        "args": [expand(arg) for arg in entry.args or ()],
        "env": _environment(entry, variables),
        "cwd": _path(entry.cwd or ".", variables),
        "url": expand(entry.url or ""),
        "headers": {name: expand(value) for name, value in (entry.headers or {}).items()},
        "sse": entry.type == "sse",
    }


def _environment(entry: _Entry, variables: Variables) -> dict[str, str]:
    """The variables of `envFile`, and over them those of `env`, where null takes one away."""
    values = _read_env_file(_path(entry.env_file, variables)) if entry.env_file else {}
    for name, value in (entry.env or {}).items():
        if isinstance(value, bool):
            values[name] = json.dumps(value)
        else:
            values[name] = value and variables.expand(value)
    return {name: value for name, value in values.items() if value is not None}


def _read_env_file(path: Path) -> dict[str, str | None]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"its envFile {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"its envFile {path} is not UTF-8.") from None
    # The editors take values as they stand, and a password may hold a dollar sign.
    return dotenv.dotenv_values(stream=io.StringIO(text), interpolate=False)


def _path(text: str, variables: Variables) -> Path:
    return variables.workspace / os.path.expanduser(variables.expand(text))
