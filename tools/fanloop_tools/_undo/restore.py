"""Reverses a turn's changes, and keeps what anybody else has changed."""

import errno
import io
import os
import stat
import tarfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .._common import cause_of
from .disk import Disk
from .git import Git, blob_id
from .scan import REPOSITORY
from .versions import Change, Step, Version

_CHANGED_SINCE = "it has been changed since"


@dataclass(kw_only=True)
class Undone:
    """What `Undo.take_back` did. Paths are from the root, and a folder's ends in a slash.

    Attributes:
        restored: What is again as it was before the turn.
        removed: What the turn had created.
        merged: The files that have lost the turn's changes, and have kept somebody else's.
        left: What the turn changed and could not be taken back, each with the reason.
        unwatched: Folders that undo does not look into. The turn may have changed what they hold.
        gap: Why some of the turn's changes are not known at all, if that is so.
        backup: A tar file of all that was removed or overwritten. It outlasts the `Undo`.
    """

    restored: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    merged: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    unwatched: list[str] = field(default_factory=list)
    gap: str | None = None
    backup: Path | None = None


class _Edit(NamedTuple):
    """What is to become of one path."""

    now: Version | None
    wanted: Version | None
    is_merged: bool

    @property
    def keeps_folder(self) -> bool:
        return bool(self.now and self.now.is_folder and self.wanted and self.wanted.is_folder)


class _Left(Exception):
    """A path stays as it is, for this reason."""


class Restorer:
    """Owns one undo: its plan, the contents that it needs, and its report."""

    def __init__(self, root: Path, git: Git) -> None:
        self._disk = Disk(root)
        self._git = git
        self._contents: dict[str, bytes] = {}
        self._plan: dict[str, _Edit] = {}  # each folder before what it holds
        self._undone = Undone()

    def restore(self, steps: Sequence[Step], backup: Path) -> Undone:
        """This blocks. If it raises, no file has been changed."""
        changes = _by_path(steps)
        versions = (version for each in changes.values() for pair in each for version in pair)
        self._contents = self._git.load(each.blob for each in versions if each and each.blob)
        for path in sorted(changes):
            before, after = changes[path][-1]
            with self._or_leave(path, after or before):
                self._plan_for(path, changes[path])
        self._back_up(backup)
        self._apply()
        return self._undone

    def _plan_for(self, path: str, changes: list[Change]) -> None:
        for version in (version for change in changes for version in change):
            if version and version.uncopied:
                raise _Left(_why_uncopied(version))
        now, data = self._disk.read(path)
        if now and changes[-1][1] is None and not self._disk.was_spelt_so(path):
            now = None  # the turn has renamed `a` to `A`, on a disk that ignores case
        if now and now.blob:
            self._contents[now.blob] = data
        wanted = now
        for before, after in reversed(changes):
            wanted = self._reverse(wanted, before, after)
        if wanted != now:
            self._plan[path] = _Edit(now, wanted, is_merged=wanted != changes[0][0])

    def _reverse(
        self, now: Version | None, before: Version | None, after: Version | None
    ) -> Version | None:
        """`now`, without the change from `before` to `after`."""
        if now in (before, after):
            return before
        if not (now and before and after) or now.uncopied:
            raise _Left(_CHANGED_SINCE)
        if not all(stat.S_ISREG(each.mode) for each in (now, before, after)):
            raise _Left(_CHANGED_SINCE)
        ours, base, theirs = (self._contents[each.blob] for each in (now, after, before))
        if base in (ours, theirs):  # one side has changed only the permissions
            data: bytes | None = theirs if base == ours else ours
        else:
            data = self._git.merge(ours, base, theirs)
        if data is None:
            raise _Left(f"{_CHANGED_SINCE}, in the same place")
        blob = blob_id(data)
        self._contents[blob] = data
        mode = before.mode if now.mode == after.mode else now.mode
        return now._replace(mode=mode, blob=blob, size=len(data))

    def _back_up(self, backup: Path) -> None:
        """Undo cannot tell who changed a file while a tool ran, so it destroys no content."""
        files = {path: edit.now for path, edit in self._plan.items() if edit.now and edit.now.blob}
        if not files:
            return
        backup.touch(0o600)
        with tarfile.open(backup, "w") as archive:
            for path, version in files.items():
                data = self._contents[version.blob]
                member = tarfile.TarInfo(path)
                member.mode = stat.S_IMODE(version.mode)
                member.mtime = int(time.time())
                if stat.S_ISLNK(version.mode):
                    member.type = tarfile.SYMTYPE
                    member.linkname = os.fsdecode(data)
                else:
                    member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        self._undone.backup = backup

    def _apply(self) -> None:
        edits = list(self._plan.items())
        for path, (now, _, _) in edits:
            if now and now.is_folder:  # the turn may have made it read-only
                with suppress(OSError):
                    self._disk.set_attributes(path, now._replace(mode=now.mode | stat.S_IRWXU))
        for path, edit in reversed(edits):
            with self._or_leave(path, edit.now):
                self._clear(path, edit)
        for path, edit in list(self._plan.items()):
            with self._or_leave(path, edit.wanted):
                self._fill(path, edit)
        for path, edit in reversed(edits):
            final = edit.wanted if path in self._plan else edit.now
            if final and final.is_folder:
                with self._or_leave(path, final):
                    self._disk.set_attributes(path, final)
        for path, (now, wanted, is_merged) in self._plan.items():
            if wanted is None:
                self._undone.removed.append(_shown(path, now))
            elif is_merged:
                self._undone.merged.append(_shown(path, wanted))
            else:
                self._undone.restored.append(_shown(path, wanted))

    def _clear(self, path: str, edit: _Edit) -> None:
        """Remove what cannot be replaced by one rename."""
        now, wanted, _ = edit
        if now is None or edit.keeps_folder:
            return
        if now.is_folder:
            self._disk.remove(path, now)
        elif wanted is None or wanted.is_folder:
            self._expect(path, now)
            self._disk.remove(path, now)

    def _fill(self, path: str, edit: _Edit) -> None:
        now, wanted, _ = edit
        if wanted is None or edit.keeps_folder:
            return
        if wanted.is_folder:
            self._disk.make_folder(path)
        else:
            self._expect(path, None if now and now.is_folder else now)
            self._disk.write(path, wanted, self._contents[wanted.blob])

    def _expect(self, path: str, version: Version | None) -> None:
        """An editor may have saved the file since the plan was made."""
        if self._disk.read(path)[0] != version:
            raise _Left(_CHANGED_SINCE)

    @contextmanager
    def _or_leave(self, path: str, version: Version | None) -> Iterator[None]:
        """If the block fails, take the path out of the plan and report why."""
        try:
            yield
        except (_Left, OSError) as error:
            self._plan.pop(path, None)
            self._undone.left.setdefault(_shown(path, version), _why_failed(error))


def _by_path(steps: Sequence[Step]) -> dict[str, list[Change]]:
    """Each path's changes in order. Two with nobody else's change between them become one."""
    joined: dict[str, list[Change]] = {}
    for step in steps:
        for path, (before, after) in step.items():
            changes = joined.setdefault(path, [])
            if changes and changes[-1][1] == before:
                before = changes.pop()[0]
            if before != after:
                changes.append((before, after))
    return {path: changes for path, changes in joined.items() if changes}


def _shown(path: str, version: Version | None) -> str:
    return f"{path}/" if version and version.is_folder else path


def _why_uncopied(version: Version) -> str:
    if not version.is_folder:
        return "it has no copy, as it is large, unreadable, special or an open database"
    if version.uncopied.startswith(REPOSITORY):
        return "undo never changes a repository, so commits and checkouts stay"
    return "it has no copy, as it is large and ignored, or unreadable"


def _why_failed(error: Exception) -> str:
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "its folder is gone"
    if isinstance(error, OSError) and error.errno == errno.ENOTEMPTY:
        return "it holds other files"
    return cause_of(error)
