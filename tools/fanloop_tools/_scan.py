"""Walks a folder, and searches its files.

A search runs this file as a program, because a process can be killed and a regular expression in a thread cannot.
It imports only the standard library, to start quickly.
"""

import faulthandler
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from unicodedata import normalize

SKIPPED_FOLDERS = (".git", ".hg", ".venv", "__pycache__", "node_modules")
FILE_BYTES = 32 * 2**20
NOT_TEXT = "it is binary, or UTF-16 rather than UTF-8"
_MATCHES = 200
_LINE_CHARS = 300
_NAMED = 5


def entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as found:
        return sorted(found, key=lambda entry: entry.name)


def walk(top: str, glob: str, unreadable: list[str]) -> Iterator[str]:
    """The regular files below `top` that match. Links are not followed, so the walk cannot leave `top`."""
    matches, folders, start = _matcher(glob), [top], len(os.path.join(top, ""))
    while folders:
        folder = folders.pop()
        try:
            found = entries(folder)
        except OSError:
            unreadable.append(folder)
            continue
        for entry in found:
            if entry.is_file(follow_symlinks=False) and matches(entry.path[start:].split(os.sep)):
                yield entry.path
        folders += [
            e.path
            for e in reversed(found)
            if e.is_dir(follow_symlinks=False) and e.name not in SKIPPED_FOLDERS
        ]


def _matcher(glob: str) -> Callable[[list[str]], bool]:
    pieces = re.split(r"\{([^{}]*,[^{}]*)\}", glob)
    choices = itertools.product(
        *[piece.split(",") if index % 2 else [piece] for index, piece in enumerate(pieces)]
    )
    globs = ["".join(choice) for choice in itertools.islice(choices, 65)]
    if len(globs) > 64:
        raise ValueError("the glob has more than 64 alternatives")
    if not any("/" in each for each in globs):
        return lambda names: any(fnmatchcase(names[-1], each) for each in globs)
    patterns = [
        each.removeprefix("./").split("/") if "/" in each else ["**", each] for each in globs
    ]
    return lambda names: any(_matches(pattern, names) for pattern in patterns)


def _matches(pattern: list[str], names: list[str]) -> bool:
    reached = {0}  # how many names the pattern so far can account for
    for part in pattern:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        elif not (
            reached := {
                at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)
            }
        ):
            return False
    return len(names) in reached


def shown(root: str, path: str) -> str:
    """A path as the model sees it. A name with a line break must not pass for two."""
    name = path[len(os.path.join(root, "")) :].replace(os.sep, "/") or "."
    return name if name.isprintable() else json.dumps(name)


def search(root: str, top: str, pattern: str, glob: str, ignore_case: bool) -> Iterator[str]:
    # An accent may be saved with its letter or after it, and looks the same either way.
    find = re.compile(normalize("NFC", pattern), re.IGNORECASE if ignore_case else 0).search
    unreadable: list[str] = []
    notes = {"Not searched, since it cannot be read": unreadable}
    count = 0
    for path in walk(top, glob, unreadable) if os.path.isdir(top) else [top]:
        try:
            text, note = _load(path)
        except OSError:
            unreadable.append(path)
            continue
        if note:
            notes.setdefault(note, []).append(path)
        for number, line in enumerate(text.removesuffix("\n").split("\n") if text else (), 1):
            if match := find(line):
                if (count := count + 1) > _MATCHES:
                    yield f"[Stopped at {_MATCHES} matches. Narrow the pattern, the path or the glob.]"
                    return
                if len(line) > _LINE_CHARS:
                    start = max(0, match.start() - _LINE_CHARS // 3)
                    line = f"[part of a long line] {line[start : start + _LINE_CHARS]}"
                yield f"{shown(root, path)}:{number}: {line}"
    if not count:
        yield "No matches."
    for note, paths in notes.items():
        if paths:
            more = f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else ""
            yield f"[{note}: {', '.join(shown(root, path) for path in paths[:_NAMED])}{more}]"


def _load(path: str) -> tuple[str, str | None]:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size > FILE_BYTES:
            return "", f"Not searched, since it is over {FILE_BYTES >> 20} MB"
        if b"\0" in file.peek():
            return "", f"Not searched, since {NOT_TEXT}"
        text = file.read().decode("utf-8-sig", "replace")
    note = "Not all UTF-8, so matches outside ASCII may be missing" if "\ufffd" in text else None
    return normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n"), note


if __name__ == "__main__":
    job = json.load(sys.stdin)
    # This watchdog needs no interpreter lock, and ends the search even if the parent has died.
    faulthandler.dump_traceback_later(job.pop("seconds"), exit=True)
    try:
        for found_line in search(**job):
            print(json.dumps(found_line), flush=True)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        print(json.dumps(f"The pattern or the glob is not valid: {error}."))
        sys.exit(2)
