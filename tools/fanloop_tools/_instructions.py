"""Turns a project's `AGENTS.md` files into text for a system prompt."""

import os
from collections import deque
from itertools import islice
from logging import WARNING
from pathlib import Path

from fanloop.lowlevel import log

from ._common import cause_of, existing_folder, folders_to_top
from ._files import scan
from ._files.read import read_start
from ._files.root import Root

# A folder's instructions are in the first of these that has any.
_VISIBLE_NAMES = ("AGENTS.md", "CLAUDE.md")
_NAMES = (*_VISIBLE_NAMES, ".claude/CLAUDE.md")
# Files of these names were written for an agent, so they are no secret, wherever they lie.
_LINKABLE_NAMES = ("agents.md", "claude.md", "copilot-instructions.md", ".cursorrules")
# These mark a virtual environment and a build's cache, whose files are not the project's own.
_FOREIGN_MARKS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})

_MAX_CHARS = 64_000
_MAX_LISTED = 200
_MAX_SEARCHED_NAMES = 100_000
_MAX_NAMES_IN_FOLDER = 10_000

_OPENING = (
    "# The project's instructions\n\n"
    "Follow the project's instruction files. Each applies to its own folder and all below it. "
    "Where they disagree, the one nearest to the file that you work on wins, and what the user "
    "asks wins over all of them. Their paths are given from the root folder."
)
_NESTED = "Before you work in the folder of one of these files, or below it, read the file:"
_MORE_NESTED = (
    "The project is too large for all of its instruction files to be listed here. Before you work "
    "in a folder, look in it and in those above it for an AGENTS.md, or else a CLAUDE.md."
)


def project_instructions(root: str | os.PathLike[str]) -> str:
    """Text for the system prompt from a project's `AGENTS.md` files, or `""` if it has none.

    It holds the files of `root` and of the folders above it, up to the repository's top. Files
    further down are named, for the model to read with the file tools. A folder with no `AGENTS.md`
    may have a `CLAUDE.md` instead. The same files always give the same text. This blocks.

    In `root` and above, `.claude/CLAUDE.md` stands in too. Files are UTF-8, and the nearest gets
    its room first. A link may lead to a visible file in its own folder or below. Elsewhere in the
    repository, it may lead only to an `AGENTS.md`, `CLAUDE.md`, `copilot-instructions.md` or
    `.cursorrules`. Below `root`, a file is named only if the file tools can read it. A file in
    UTF-16 is left out.

    The search below `root` looks at 100,000 names. It skips folders of over 10,000, hidden ones,
    `node_modules`, virtual environments and folders with a `CACHEDIR.TAG`. Past a bound, the model
    is told to look for itself.
    """
    folder = existing_folder(root)
    sections = _quoted_files(folder)
    nested, is_complete = _nested_files(Root(folder, ()))
    if nested:
        sections.append("\n".join([_NESTED, *(f"- {path}" for path in nested)]))
    if not is_complete:
        sections.append(_MORE_NESTED)
    return "\n\n".join([_OPENING, *sections]) if sections else ""


def _quoted_files(root: Path) -> list[str]:
    """The files that apply to all of `root`. The nearest is given room first, and comes last."""
    folders = folders_to_top(root)
    sections = []
    seen = set()
    room = _MAX_CHARS
    for level, folder in enumerate(folders):
        name, text = _read_folder(folder, top=folders[-1])
        if not text or text in seen:
            continue
        seen.add(text)
        shown = text[:room]
        if len(text) > room:
            log(WARNING, "instructions_cut", file=str(folder / name), chars_kept=room)
            line = shown.count("\n") + 1
            shown += f"\n[The file is too long, and is cut here, in line {line}.]"
        room = max(room - len(text), 0)
        shown = shown.rstrip().replace("</instructions", "&lt;/instructions")
        sections.append(f'<instructions path="{"../" * level}{name}">\n{shown}\n</instructions>')
    return sections[::-1]


def _read_folder(folder: Path, *, top: Path) -> tuple[str, str]:
    """The name and the start of the folder's instruction file, or two empty strings."""
    for name in _NAMES:
        if not os.path.lexists(folder / name):
            continue
        try:
            text = read_start(_resolve(folder, name, top=top), _MAX_CHARS + 1)
        except (OSError, ValueError) as error:
            _log_left_out(folder / name, error)
            continue
        if text.strip():
            return name, text
    return "", ""


def _resolve(folder: Path, name: str, *, top: Path) -> Path:
    """The real file. Whoever wrote the repository chose its links, so one may lead to a secret."""
    file = Path(os.path.realpath(folder / name))
    if file.is_relative_to(top) and file.name.lower() in _LINKABLE_NAMES:
        return file
    return Root(folder, ()).resolve(name)


def _nested_files(root: Root) -> tuple[list[str], bool]:
    """The paths of the files below the root, and whether those are all. Shallow ones come first."""
    found: list[str] = []
    is_complete = True
    searched = 0
    top = str(root.path)
    folders = deque([top])
    while folders:
        if searched > _MAX_SEARCHED_NAMES or len(found) > _MAX_LISTED:
            is_complete = False
            break
        folder = folders.popleft()
        try:
            with os.scandir(folder) as listing:
                entries = {each.name: each for each in islice(listing, _MAX_NAMES_IN_FOLDER + 1)}
        except OSError:
            continue  # the model cannot work there either
        searched += len(entries)
        # Which of its names were read depends on the disk, so none may shape the prompt.
        if len(entries) > _MAX_NAMES_IN_FOLDER:
            is_complete = False
            continue
        if folder != top:
            if not _FOREIGN_MARKS.isdisjoint(entries):
                continue
            files = (entries[name].path for name in _VISIBLE_NAMES if name in entries)
            if file := next((each for each in files if _is_readable(root, each)), None):
                found.append(scan.display_path(top, file))
        folders += sorted(entry.path for entry in entries.values() if _is_searched(entry))
    return found[:_MAX_LISTED], is_complete and len(found) <= _MAX_LISTED


def _is_searched(entry: os.DirEntry[str]) -> bool:
    return (
        entry.is_dir(follow_symlinks=False)
        and not scan.is_hidden(entry.name, ())
        and entry.name not in scan.SKIPPED_FOLDERS
    )


def _is_readable(root: Root, path: str) -> bool:
    """Whether the file tools would give the model more of this file than blank lines."""
    try:
        return bool(read_start(root.resolve(path), _MAX_CHARS).strip())
    except (OSError, ValueError) as error:
        _log_left_out(Path(path), error)
        return False


def _log_left_out(file: Path, error: Exception) -> None:
    log(WARNING, "instructions_left_out", file=str(file), reason=cause_of(error))
