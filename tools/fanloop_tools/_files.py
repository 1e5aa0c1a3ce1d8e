"""Tools for the files under one folder."""

import errno
import itertools
import json
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import CompletedProcess
from typing import Annotated, TextIO

import anyio
from pydantic import Field

from fanloop import Call, Tool, ToolError

from . import _edit, _scan

_READ_CHARS = 100_000
_LISTED = 1000
_SEARCHES_AT_ONCE = 8
_Glob = Annotated[str, Field(max_length=500)]
# `exclusive` orders the calls of one run. This keeps two runs from losing each other's edits.
_writing = threading.Lock()


def file_tools(
    root: str | os.PathLike[str],
    *,
    read_only: bool = False,
    approval: bool | Callable[[Call], bool] = False,
    search_timeout: float = 20,
    prefix: str = "",
) -> list[Tool]:
    """`read_file`, `list_files`, `search_files`, `write_file` and `edit_file`, confined to `root`.

    Args:
        read_only: Leave out the two that write.
        approval: For the two that write, as for `tool`.
        search_timeout: Seconds after which a search is ended.
        prefix: Put before each name, so that one agent can have several roots.
    """
    if not 0 < search_timeout <= 86400:
        raise ValueError(
            f"search_timeout must be above 0 and at most a day, not {search_timeout!r}."
        )
    files = _Files(folder(root), search_timeout)
    tools: list[Tool] = [
        Tool(files.read, name=f"{prefix}read_file", read_only=True),
        Tool(files.list_folder, name=f"{prefix}list_files", read_only=True),
        Tool(
            files.search,
            name=f"{prefix}search_files",
            read_only=True,
            timeout=search_timeout + 10,
            limit=_SEARCHES_AT_ONCE,
        ),
    ]
    if not read_only:
        tools.append(
            Tool(files.write, name=f"{prefix}write_file", exclusive=True, approval=approval)
        )
        tools.append(Tool(files.edit, name=f"{prefix}edit_file", exclusive=True, approval=approval))
    return tools


def folder(given: str | os.PathLike[str]) -> Path:
    path = Path(os.path.realpath(os.path.expanduser(given)))
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is not a folder.")
    return path


class _Files:
    def __init__(self, root: Path, search_timeout: float) -> None:
        self._root, self._search_timeout = root, search_timeout

    def read(
        self,
        path: str,
        start_line: Annotated[int, Field(ge=1)] = 1,
        line_count: Annotated[int, Field(ge=1)] = 2000,
    ) -> str:
        """Read lines of a text file. Each comes after its number and a tab, which are not part of the file.

        Args:
            path: Relative to the root folder.
        """
        with (
            _explained("read", path),
            open(self._resolve(path), encoding="utf-8-sig", errors="replace") as file,
        ):
            if b"\0" in file.buffer.peek():  # type: ignore[attr-defined]
                raise ValueError(_scan.NOT_TEXT)
            shown: list[str] = []
            number = size = 0
            for number, line in enumerate(_lines(file), 1):
                if number < start_line:
                    continue
                shown.append(f"{number}\t{line}")
                size += len(shown[-1]) + 1
                if len(shown) > line_count or (size > _READ_CHARS and len(shown) > 1):
                    shown[-1] = f"[There is more. Go on with start_line={number}.]"
                    break
        text = "\n".join(shown) or (
            f"[The file ends at line {number}.]" if number else "[The file is empty.]"
        )
        return text + (
            "\n[Bytes that are not UTF-8 are shown as \ufffd.]" if "\ufffd" in text else ""
        )

    def list_folder(self, path: str = ".", glob: _Glob = "") -> str:
        """List a folder, or with a glob, the matching files at any depth below it.

        Links are not followed. Folders such as .git and node_modules are entered only when given as the path.

        Args:
            path: Relative to the root folder.
            glob: Such as `*.{py,md}` for names, or `src/**/test_*.py` for paths below `path`.
        """
        root = str(self._root)
        unreadable: list[str] = []
        with _explained("list", path):
            top = str(self._resolve(path))
            entries = _scan.entries(top)
            if glob:
                names = (_scan.shown(root, each) for each in _scan.walk(top, glob, unreadable))
            else:
                names = (
                    _scan.shown(root, each.path) + "/" * each.is_dir(follow_symlinks=False)
                    for each in entries
                )
            lines = list(itertools.islice(names, _LISTED + 1)) or ["No files."]
        if len(lines) > _LISTED:
            lines[-1] = f"[Stopped at {_LISTED} names. Narrow the path or the glob.]"
        if unreadable:
            lines.append(
                f"[Folders that cannot be read: {len(unreadable)}, such as {_scan.shown(root, unreadable[0])}]"
            )
        return "\n".join(lines)

    async def search(
        self,
        pattern: Annotated[str, Field(max_length=2000)],
        path: str = ".",
        glob: _Glob = "",
        ignore_case: bool = False,
    ) -> str:
        """Find the lines of text files that match a regular expression.

        Links are not followed. Folders such as .git and node_modules are entered only when given as the path.

        Args:
            pattern: In Python's syntax. It is tried on each line by itself.
            path: A folder or a file, relative to the root folder.
            glob: Search only such files: `*.{py,md}` for names, or `src/**/test_*.py` for paths below `path`.
        """
        with _explained("search", path):
            top = await anyio.to_thread.run_sync(self._resolve, path)
            await anyio.Path(top).stat()
        job = {"root": str(self._root), "top": str(top), "pattern": pattern, "glob": glob or "*"}
        done = await _run_search(
            {**job, "ignore_case": ignore_case, "seconds": self._search_timeout}
        )
        found = "\n".join(json.loads(line) for line in done.stdout.split(b"\n")[:-1])
        if b"Timeout (" in done.stderr:
            raise ToolError(
                f"The search was ended after {self._search_timeout:g} s. Narrow it, or simplify the pattern: nested "
                f"repeats such as (a+)+ can take for ever. Found so far:\n{found or 'nothing'}"
            )
        if done.returncode == 2 and found:
            raise ToolError(found)
        done.check_returncode()
        return found

    def write(self, path: str, content: str) -> str:
        """Create a text file, with any missing folders, or replace all of its content.

        Args:
            path: Relative to the root folder.
        """
        with _explained("write", path), _writing:
            file = self._resolve(path)
            data = _edit.rewritten(_edit.load(file, content) if file.exists() else b"", content)
            _edit.save(file, data)
        return f"Wrote {len(data)} bytes."

    def edit(
        self,
        path: str,
        old_text: Annotated[str, Field(min_length=1)],
        new_text: str,
        replace_all: bool = False,
    ) -> str:
        """Replace a piece of a text file.

        Args:
            path: Relative to the root folder.
            old_text: Exactly as in the file. It must occur once, unless replace_all is set.
        """
        with _explained("edit", path), _writing:
            file = self._resolve(path)
            data, count = _edit.replaced(
                _edit.load(file, new_text), old_text, new_text, replace_all
            )
            _edit.save(file, data)
        return f"Replaced {count} occurrence{'s' * (count > 1)}."

    def _resolve(self, given: str) -> Path:
        """The path without links or `..`: a regular file, a folder, or nothing yet."""
        if len(given) > 4096:
            raise ValueError("the path is too long")
        path = Path(os.path.realpath(self._root / given))
        if not path.is_relative_to(self._root):
            raise ValueError("it is outside the root folder")
        # At a loop of links `realpath` gives up, and leaves the links after it unresolved.
        if Path(os.path.realpath(path)) != path:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        try:
            mode = path.stat().st_mode
        except FileNotFoundError:
            return path
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise ValueError("it is not a regular file")  # opening a pipe would wait for ever
        return path


async def _run_search(job: dict[str, object]) -> CompletedProcess[bytes]:
    done = []

    async def run() -> None:
        command = [sys.executable, "-I", "-S", _scan.__file__]
        done.append(await anyio.run_process(command, input=json.dumps(job).encode(), check=False))

    # After a native cancel `run_process` waits for its process. The group turns that into a cancel that kills it.
    async with anyio.create_task_group() as group:
        group.start_soon(run)
    return done[0]


@contextmanager
def _explained(verb: str, path: str) -> Iterator[None]:
    """Tell the model the cause, but not where the root is."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ToolError(
            f"Cannot {verb} {path[:200]!r}: {getattr(error, 'strerror', None) or error}."
        ) from error


def _lines(file: TextIO) -> Iterator[str]:
    """Without their ends, and in bounded memory however long one is."""
    while line := file.readline(_READ_CHARS):
        rest, missing = line, 0
        while not rest.endswith("\n") and (rest := file.readline(_READ_CHARS)):
            missing += len(rest.removesuffix("\n"))
        yield f"{line}[and {missing:,} more characters]" if missing else line.removesuffix("\n")
