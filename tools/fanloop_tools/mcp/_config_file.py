"""Where Claude Code, Claude Desktop, Cursor and VS Code keep their servers within a file."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonc  # type: ignore[import-untyped]

_FOLDERS_IN_A_PROJECT = (".vscode", ".cursor")


@dataclass(frozen=True, repr=False)
class ConfigFile:
    """What a file says for one workspace. Its entries have not been checked."""

    entries: dict[str, Any]
    input_defaults: dict[str, str]


def workspace_of(path: Path) -> Path:
    """The project that a file belongs to, or else the working folder."""
    folder = path.absolute().parent.resolve()
    if path.name == ".mcp.json":
        return folder
    if folder.name in _FOLDERS_IN_A_PROJECT and folder.parent != Path.home().resolve():
        return folder.parent
    return Path.cwd()


def read_config_file(path: Path, workspace: Path) -> ConfigFile:
    """Raises `ValueError` for a file that is not JSON, or has no place for servers."""
    root = _object(_parse(path))
    settings = _object(root.get("mcp"))  # VS Code's settings.json
    project = _claude_code_project(root, workspace)
    # Of two servers with one name, the later wins.
    places = [
        settings.get("servers"),
        root.get("servers"),
        root.get("mcpServers"),
        project.get("mcpServers"),
    ]
    if not any(isinstance(place, dict) for place in places):
        for_whom = f" for the workspace {workspace}" if "projects" in root else ""
        raise ValueError(
            f'{path} has no "mcpServers" object or "servers" object{for_whom}, '
            'as in {"mcpServers": {"name": {"command": "..."}}}.'
        )
    disabled = _array(root.get("disabledMcpServers")) + _array(project.get("disabledMcpServers"))
    entries = {
        name: entry
        for place in places
        for name, entry in _object(place).items()
        if name not in disabled
    }
    input_defaults = {}
    for declared in _array(settings.get("inputs")) + _array(root.get("inputs")):
        match declared:
            case {"id": str(name), "default": str(default)}:
                input_defaults[name] = default
    return ConfigFile(entries, input_defaults)


def _parse(path: Path) -> Any:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
        if not text.strip():
            raise ValueError("the file is empty.")
        # A number ends up in an argument or a variable, where 3.10 must not become 3.1.
        return jsonc.loads(text, object_pairs_hook=_without_repeats, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        was_stripped = error.doc.strip() != text.strip()
        note = ", counted without comments and trailing commas" if was_stripped else ""
        raise ValueError(f"{path} cannot be read as JSON: {error}{note}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)


def _claude_code_project(root: dict[str, Any], workspace: Path) -> dict[str, Any]:
    """The part of ~/.claude.json for the workspace, or else for the repository that it is in."""
    projects = {Path(folder): part for folder, part in _object(root.get("projects")).items()}
    if workspace in projects or not projects:
        return _object(projects.get(workspace))
    for folder in (workspace, *workspace.parents):
        if (folder / ".git").exists():
            return _object(projects.get(folder))
    return {}


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _array(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
