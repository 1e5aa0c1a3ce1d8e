"""The five file tools, as the model sees them."""

import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from subprocess import CompletedProcess
from typing import Annotated

import anyio
from pydantic import Field

from fanloop import Call, Context, Tool, ToolError
from fanloop.lowlevel import lone_exception

from .._common import explained
from .._kept import find_kept
from . import disk, scan
from .edit import replace_content, replace_text
from .read import read_page
from .root import Root
from .versions import KnownVersions, version_of

_MAX_LISTED = 1000
_MAX_SEARCHES_AT_ONCE = 8
_DAY = 86_400

_Glob = Annotated[str, Field(max_length=500)]


def file_tools(
    root: str | os.PathLike[str],
    *,
    read_only: bool = False,
    allow_hidden: Iterable[str] = (),
    approval: bool | Callable[[Call], bool] = False,
    search_timeout: float = 20,
    prefix: str = "",
) -> list[Tool]:
    """`read_file`, `list_files`, `search_files`, `write_file` and `edit_file`, confined to `root`.

    One set can serve many conversations at once.

    The readers overlap, and a read that follows a write in the same reply sees it. Searches and
    globs follow no links, and enter `__pycache__` and `node_modules` only when given one as the
    path. The same goes for `.git`, `.hg` and `.venv`, if they are allowed. A search runs in a child
    process of `sys.executable`. A name matches as it looks, whatever its kind of accent or space,
    but an exact name wins.

    A conversation remembers the latest 1,000 files that it has read or written, in this process
    only. After a reload, the model reads a file again before it replaces it. With `approval`,
    results name the file's version, and the model passes that to `write_file`, so that a write that
    waits outlasts a reload. Called with no `ctx`, `write_file` replaces any file.

    A write puts a new file in the old one's place. It keeps the mode, the extended attributes on
    Linux and, where allowed, the owner and the group. Other hard links keep the old content. Byte
    order marks and carriage returns are kept, though the model does not see them. Binary and UTF-16
    files are refused, and so is a write to a read-only file. In an encoding such as Latin-1, only
    ASCII may be put in.

    After somebody else has changed a file, the model must read it to the end before it replaces it.
    No new name may begin with `-`, since a command on `*` would take that for an option.

    Args:
        root: The folder that the model may use. It may itself be hidden, or lie in a hidden folder.
        read_only: Leave out the two that write.
        allow_hidden: Names such as `.github` that the model may use, at any depth. Every other
            name that begins with a dot is kept from it, also inside these or through a link.
        approval: For the two that write, as for `tool`.
        search_timeout: Seconds after which a search is ended.
        prefix: Put before each name, so that one agent can have several roots.
    """
    if not 0 < search_timeout <= _DAY:
        raise ValueError(
            f"search_timeout must be above 0 and at most a day, not {search_timeout!r}."
        )
    files = _Files(
        Root(root, allow_hidden),
        search_timeout=search_timeout,
        tells_versions=bool(approval) and not read_only,
    )
    readers: list[Tool] = [
        Tool(files.read_file, name=f"{prefix}read_file", read_only=True),
        Tool(files.list_files, name=f"{prefix}list_files", read_only=True),
        Tool(
            files.search_files,
            name=f"{prefix}search_files",
            read_only=True,
            timeout=search_timeout + 10,  # the search's own clock gives the matches so far
            limit=_MAX_SEARCHES_AT_ONCE,
        ),
    ]
    if read_only:
        return readers
    return [
        *readers,
        Tool(files.write_file, name=f"{prefix}write_file", exclusive=True, approval=approval),
        Tool(files.edit_file, name=f"{prefix}edit_file", exclusive=True, approval=approval),
    ]


class _Files:
    """The tools' functions, whose docstrings are written for the model.

    It holds only settings. What a conversation has read is in that conversation's `ctx.memory`.
    `ctx` is `None` when a program calls a tool directly.
    """

    def __init__(self, root: Root, *, search_timeout: float, tells_versions: bool) -> None:
        self._root = root
        self._search_timeout = search_timeout
        self._tells_versions = tells_versions

    def read_file(
        self,
        path: str,
        start_line: Annotated[int, Field(ge=1)] = 1,
        line_count: Annotated[int, Field(ge=1)] = 2000,
        *,
        ctx: Context | None = None,
    ) -> str:
        """Read lines of a text file.

        Each comes after its number and a tab, which are not part of the file.

        Args:
            path: Relative to the root folder.
        """
        known = KnownVersions.of(ctx)
        with explained("read", path):
            file = find_kept(path) or self._root.resolve(path)
            try:
                page = read_page(file, start_line, line_count)
            except FileNotFoundError:
                known.forget(file)
                raise
        if page.version is None:
            return page.text
        reply = ctx.reply_number if ctx else None
        known.note_read(file, page.version, start_line, page.next_line, reply=reply)
        return page.text + self._version_note(known, file, page.version)

    def list_files(self, path: str = ".", glob: _Glob = "") -> str:
        """List a folder, or with a glob, the matching files at any depth below it.

        Hidden names are left out unless the user has allowed them. Links are not followed.
        Folders such as node_modules are entered only when given as the path.

        Args:
            path: Relative to the root folder.
            glob: Such as `*.{py,md}` for names, or `src/**/test_*.py` for paths below `path`.
        """
        root = str(self._root.path)
        allow_hidden = self._root.allow_hidden
        unreadable: list[str] = []
        with explained("list", path):
            top = str(self._root.resolve(path))
            # With a glob too, since a walk does not raise when `top` is no folder.
            entries = scan.visible_entries(top, allow_hidden)
            if glob:
                files = scan.walk(top, glob, allow_hidden=allow_hidden, unreadable=unreadable)
                names = (scan.display_path(root, file) for file in files)
            else:
                names = (scan.display_entry(root, entry) for entry in entries)
            lines = list(itertools.islice(names, _MAX_LISTED + 1)) or ["No files."]
        if len(lines) > _MAX_LISTED:
            lines[-1] = f"[Stopped at {_MAX_LISTED} names. Narrow the path or the glob.]"
        if unreadable:
            example = scan.display_path(root, unreadable[0])
            lines.append(f"[Folders that cannot be read: {len(unreadable)}, such as {example}]")
        return "\n".join(lines)

    async def search_files(
        self,
        pattern: Annotated[str, Field(max_length=2000)],
        path: str = ".",
        glob: _Glob = "",
        ignore_case: bool = False,
    ) -> str:
        """Find the lines of text files that match a regular expression.

        Hidden names are left out unless the user has allowed them. Links are not followed.
        Folders such as node_modules are entered only when given as the path.

        Args:
            pattern: In Python's syntax. It is tried on each line by itself.
            path: A folder or a file, relative to the root folder.
            glob: Only such files: `*.{py,md}` for names, or `src/**/*.py` for paths below `path`.
        """
        with explained("search", path):
            kept = await anyio.to_thread.run_sync(find_kept, path)
            top = kept or await anyio.to_thread.run_sync(self._root.resolve, path)
            await anyio.Path(top).stat()
        query = {
            "root": str(kept.parent if kept else self._root.path),
            "top": str(top),
            "pattern": pattern,
            "glob": glob or "*",
            "ignore_case": ignore_case,
            "allow_hidden": list(self._root.allow_hidden),
            "timeout": self._search_timeout,
        }
        process = await _run_scan(json.dumps(query).encode())
        whole_lines = process.stdout.split(b"\n")[:-1]
        found = "\n".join(json.loads(line) for line in whole_lines)
        if b"Timeout (" in process.stderr:
            raise ToolError(
                f"The search was ended after {self._search_timeout:g} s. Narrow it, or simplify "
                "the pattern: nested repeats such as (a+)+ can take for ever. "
                f"Found so far:\n{found or 'nothing'}"
            )
        if process.returncode == scan.EXIT_BAD_PATTERN and found:
            raise ToolError(found)
        process.check_returncode()
        return found

    def write_file(
        self, path: str, content: str, version: str = "", *, ctx: Context | None = None
    ) -> str:
        """Create a text file, with any missing folders, or replace all of its content.

        Before you replace a file, read it, and wait to see the result.

        Args:
            path: Relative to the root folder.
            version: The version of the file that you replace, if a result has told you one.
        """
        known = KnownVersions.of(ctx)
        with explained("write", path):
            file = self._root.resolve(path)
            self._root.check_writable(file)
            file.parent.mkdir(parents=True, exist_ok=True)
            with disk.locked(file):
                old = disk.load_if_present(file)
                new = replace_content(old or b"", content)
                self._root.check_content(file, new)
                if old is None and known.forget(file):
                    raise ValueError(
                        "it has been deleted since you read it. If it should exist, write it again"
                    )
                # Nothing can be lost from an empty file, or from one that stays as it is.
                if ctx and old and old != new:
                    known.check_replaceable(
                        file, version_of(old), claimed=version, reply=ctx.reply_number
                    )
                disk.save(file, new, replacing=old)
        new_version = version_of(new)
        known.note_write(file, new_version)
        return f"Wrote {len(new)} bytes." + self._version_note(known, file, new_version)

    def edit_file(
        self,
        path: str,
        old_text: Annotated[str, Field(min_length=1)],
        new_text: str,
        replace_all: bool = False,
        *,
        ctx: Context | None = None,
    ) -> str:
        """Replace a piece of a text file.

        Args:
            path: Relative to the root folder.
            old_text: Exactly as in the file. It must occur once, unless replace_all is set.
        """
        known = KnownVersions.of(ctx)
        with explained("edit", path):
            file = self._root.resolve(path)
            self._root.check_writable(file)
            # An edit starts from what the file holds now, so it keeps the changes of others.
            with disk.locked(file):
                old = disk.load(file)
                new, count = replace_text(old, old_text, new_text, replace_all=replace_all)
                self._root.check_content(file, new)
                disk.save(file, new, replacing=old)
        new_version = version_of(new)
        known.note_edit(file, before=version_of(old), after=new_version)
        occurrences = "1 occurrence" if count == 1 else f"{count} occurrences"
        return f"Replaced {occurrences}." + self._version_note(known, file, new_version)

    def _version_note(self, known: KnownVersions, file: Path, version: str) -> str:
        """A line that lets the model prove later which version it knew.

        A write that waits for approval may run after a reload, when `ctx.memory` is empty. Reading
        again would only lead to another approval and another reload, so the call carries the proof.
        """
        if self._tells_versions and known.is_current(file, version):
            return f"\n[To replace this file, give version={version}.]"
        return ""


async def _run_scan(query: bytes) -> CompletedProcess[bytes]:
    """Run `scan` as a program. Cancellation kills it."""
    finished = []

    async def run() -> None:
        command = [sys.executable, "-I", "-S", scan.__file__]
        finished.append(await anyio.run_process(command, input=query, check=False))

    # After a native cancel `run_process` waits for its process. The group turns that cancel into
    # anyio's own, which kills it.
    with lone_exception():
        async with anyio.create_task_group() as group:
            group.start_soon(run)
    return finished[0]
