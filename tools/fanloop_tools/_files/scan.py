"""Walks a folder, and searches its files.

A search runs this file as a program, because a process can be killed and a regular expression in a
thread cannot. So it imports only the standard library, and little of that, to start quickly.
"""

import faulthandler
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from unicodedata import category, normalize

MAX_FILE_BYTES = 32 * 2**20
MAX_FILE_SIZE = f"{MAX_FILE_BYTES >> 20} MB"
SNIFFED_BYTES = 4096  # a NUL among a file's first bytes shows that it is not text
NOT_TEXT = "it is binary, or UTF-16 rather than UTF-8"
EXIT_BAD_PATTERN = 2
SKIPPED_FOLDERS = (".git", ".hg", ".venv", "__pycache__", "node_modules")

_MAX_MATCHES = 200
_MAX_LINE_CHARS = 300
_MAX_NAMES_IN_NOTE = 5
_MAX_ALTERNATIVES = 64


def is_hidden(name: str, allow_hidden: Collection[str]) -> bool:
    """Whether a file or folder of this name is kept from the model."""
    return name.startswith(".") and name not in allow_hidden


def as_it_looks(name: str) -> str:
    """One spelling for names that differ only in how accents are composed, or in kinds of space.

    macOS, for one, decomposes accents, and puts a narrow no-break space in a screenshot's name.
    """
    if name.isascii():
        return name
    return "".join(" " if category(each) == "Zs" else each for each in normalize("NFC", name))


def visible_entries(folder: str, allow_hidden: Collection[str]) -> list[os.DirEntry[str]]:
    """What the model may see of a folder, in order of name."""
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not is_hidden(entry.name, allow_hidden)]
    return sorted(visible, key=lambda entry: entry.name)


def walk(
    top: str, glob: str, *, allow_hidden: Collection[str], unreadable: list[str]
) -> Iterator[str]:
    """The visible regular files below `top` that match. Adds to `unreadable` as it goes.

    Links are not followed, so the walk can neither leave `top` nor reach what is hidden.
    """
    matches = _compile_glob(as_it_looks(glob))
    prefix = os.path.join(top, "")
    folders = [top]
    while folders:
        folder = folders.pop()
        try:
            entries = visible_entries(folder, allow_hidden)
        except OSError:
            unreadable.append(folder)
            continue
        subfolders = []
        for entry in entries:
            if entry.is_file(follow_symlinks=False):
                if matches(as_it_looks(entry.path.removeprefix(prefix)).split(os.sep)):
                    yield entry.path
            elif entry.is_dir(follow_symlinks=False) and entry.name not in SKIPPED_FOLDERS:
                subfolders.append(entry.path)
        folders += reversed(subfolders)


def display_path(root: str, path: str) -> str:
    """A path as the model sees it. A name with a line break must not pass for two."""
    name = path[len(os.path.join(root, "")) :].replace(os.sep, "/") or "."
    return name if name.isprintable() else json.dumps(name)


def display_entry(root: str, entry: os.DirEntry[str]) -> str:
    """An entry's path as the model sees it, with a slash after a folder's."""
    name = display_path(root, entry.path)
    return f"{name}/" if entry.is_dir(follow_symlinks=False) else name


def _compile_glob(glob: str) -> Callable[[list[str]], bool]:
    """A test of a path, given as its names. A glob with no slash matches a name at any depth."""
    globs = _expand_braces(glob)
    if not any("/" in each for each in globs):
        return lambda names: any(fnmatchcase(names[-1], each) for each in globs)
    patterns = [
        each.removeprefix("./").split("/") if "/" in each else ["**", each] for each in globs
    ]
    return lambda names: any(_path_matches(pattern, names) for pattern in patterns)


def _expand_braces(glob: str) -> list[str]:
    # Every other piece is what stood between a pair of braces.
    pieces = re.split(r"\{([^{}]*,[^{}]*)\}", glob)
    choices = [piece.split(",") if index % 2 else [piece] for index, piece in enumerate(pieces)]
    combinations = itertools.islice(itertools.product(*choices), _MAX_ALTERNATIVES + 1)
    globs = ["".join(combination) for combination in combinations]
    if len(globs) > _MAX_ALTERNATIVES:
        raise ValueError(f"the glob has more than {_MAX_ALTERNATIVES} alternatives")
    return globs


def _path_matches(pattern: list[str], names: list[str]) -> bool:
    reached = {0}  # how many names the pattern so far can account for
    for part in pattern:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}
        if not reached:
            return False
    return len(names) in reached


def _search(
    *, root: str, top: str, pattern: str, glob: str, ignore_case: bool, allow_hidden: list[str]
) -> Iterator[str]:
    """The lines of a search's result: the matches, then notes on what was not searched."""
    # An accent may be saved with its letter or after it, and looks the same either way.
    find = re.compile(normalize("NFC", pattern), re.IGNORECASE if ignore_case else 0).search
    unreadable: list[str] = []
    paths_by_note = {"Not searched, since it cannot be read": unreadable}
    files_below = walk(top, glob, allow_hidden=allow_hidden, unreadable=unreadable)
    count = 0
    for path in files_below if os.path.isdir(top) else [top]:
        try:
            lines, note = _load_lines(path)
        except OSError:
            unreadable.append(path)
            continue
        if note:
            paths_by_note.setdefault(note, []).append(path)
        for number, line in enumerate(lines, 1):
            match = find(line)
            if not match:
                continue
            if count == _MAX_MATCHES:
                yield f"[Stopped at {count} matches. Narrow the pattern, the path or the glob.]"
                return
            count += 1
            yield f"{display_path(root, path)}:{number}: {_excerpt(line, match.start())}"
    if not count:
        yield "No matches."
    for note, paths in paths_by_note.items():
        if paths:
            yield f"[{note}: {_some_names(root, paths)}]"


def _load_lines(path: str) -> tuple[list[str], str | None]:
    """A file's lines, and a note if a search of them may miss something."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
            return [], f"Not searched, since it is over {MAX_FILE_SIZE}"
        start = file.read(SNIFFED_BYTES)
        if b"\0" in start:
            return [], f"Not searched, since {NOT_TEXT}"
        text = (start + file.read()).decode("utf-8-sig", "replace")
    if not text:
        return [], None
    note = "Not all UTF-8, so matches outside ASCII may be missing" if "\ufffd" in text else None
    text = normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
    return text.removesuffix("\n").split("\n"), note


def _excerpt(line: str, match_start: int) -> str:
    if len(line) <= _MAX_LINE_CHARS:
        return line
    start = max(0, match_start - _MAX_LINE_CHARS // 3)
    return f"[part of a long line] {line[start : start + _MAX_LINE_CHARS]}"


def _some_names(root: str, paths: list[str]) -> str:
    names = ", ".join(display_path(root, path) for path in paths[:_MAX_NAMES_IN_NOTE])
    others = len(paths) - _MAX_NAMES_IN_NOTE
    return f"{names} and {others} more" if others > 0 else names


def _main() -> None:
    """Read a query as JSON, and write each line of the result as a JSON string when it is found."""
    query = json.load(sys.stdin)
    # This watchdog needs no interpreter lock, and ends the search even if the parent has died.
    faulthandler.dump_traceback_later(query.pop("timeout"), exit=True)
    try:
        for line in _search(**query):
            print(json.dumps(line), flush=True)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        print(json.dumps(f"The pattern or the glob is not valid: {error}."))
        sys.exit(EXIT_BAD_PATTERN)


if __name__ == "__main__":
    _main()
