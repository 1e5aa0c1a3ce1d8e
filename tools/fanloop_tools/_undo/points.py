"""Takes undo points: copies what has changed since the last one, and says what that was."""

import os
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from .git import Git, UndoError
from .scan import Listing, Scanner
from .versions import Step, Version, is_open_database, read_version, uncopied_version

_MAX_BYTES = 512 * 2**20
_SMALL_FILE_BYTES = 2**20  # larger files may fill only half of the room
_CLOCK_TICK_NS = 2 * 10**9  # of the file systems with the coarsest times


class Points:
    """Owns the root's versions as of the last point.

    Attributes:
        versions: By the path from the root.
    """

    def __init__(self, root: Path, git: Git, scanner: Scanner, closing: threading.Event) -> None:
        self._root = root
        self._git = git
        self._scanner = scanner
        self._closing = closing
        self._listing = Listing({}, {})
        self._taken_at = 0
        self.versions: dict[str, Version] = {}

    @property
    def unwatched(self) -> list[str]:
        """The folders that the last point did not look into, other than those named `.git`."""
        return [path for path in self._listing.closed if os.path.basename(path).lower() != ".git"]

    def take(self) -> Step:
        """The changes since the last point. This blocks. A failure leaves that point in force."""
        began = time.time_ns()
        listing = self._scanner.scan()
        gone = self.versions.keys() - listing.entries.keys()
        fresh: dict[str, Version] = {}
        self._git.store(self._read(self._suspects(listing), gone, listing, into=fresh))

        step: Step = {path: (self.versions.pop(path), None) for path in gone}
        for path, version in fresh.items():
            if self.versions.get(path) != version:
                step[path] = (self.versions.get(path), version)
        self.versions |= fresh
        # What lies in a folder that either point did not look into has neither come nor gone.
        closed = tuple(f"{path}/" for path in self._listing.closed.keys() ^ listing.closed.keys())
        self._listing = listing
        self._taken_at = began
        return {path: change for path, change in step.items() if not path.startswith(closed)}

    def _suspects(self, listing: Listing) -> set[str]:
        """The paths that may have changed. No program can set a file's `ctime` back."""
        earlier = self._listing.entries
        # A file that changed just before the last point could change again with the same times.
        settled = self._taken_at - _CLOCK_TICK_NS
        suspects = {
            path
            for path, now in listing.entries.items()
            if (then := earlier.get(path)) is None
            or then.st_ctime_ns != now.st_ctime_ns
            or then.st_ctime_ns > settled
            or then.st_ino != now.st_ino
            or then.st_mtime_ns != now.st_mtime_ns
            or then.st_size != now.st_size
        }
        return suspects | listing.closed.keys() | (self._listing.closed.keys() & listing.entries)

    def _read(
        self, paths: set[str], gone: set[str], listing: Listing, *, into: dict[str, Version]
    ) -> Iterator[tuple[str, bytes]]:
        """The contents to store. The smallest come first, so that the most files have a copy."""
        exists = listing.entries.__contains__
        used = sum(version.size for version in self.versions.values())
        used -= sum(self.versions[path].size for path in paths | gone if path in self.versions)
        for path in sorted(paths, key=lambda path: listing.entries[path].st_size):
            if self._closing.is_set():
                raise UndoError("Undo was closed.")
            status = listing.entries[path]
            if path in listing.closed:
                into[path] = uncopied_version(status)._replace(uncopied=listing.closed[path])
            elif _fits(status, used) and not is_open_database(path, status, exists):
                version, data = read_version(f"{self._root}/{path}", status)
                into[path] = version
                used += version.size
                if version.blob:
                    yield version.blob, data
            else:
                into[path] = uncopied_version(status)


def _fits(status: os.stat_result, used: int) -> bool:
    room = _MAX_BYTES if status.st_size <= _SMALL_FILE_BYTES else _MAX_BYTES // 2
    return stat.S_ISDIR(status.st_mode) or used + status.st_size <= room
