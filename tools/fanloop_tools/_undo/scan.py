"""Lists everything under the root, but for git's own folders and the large ignored ones."""

import os
import stat
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .git import Git, UndoError

REPOSITORY = "repository"
_PARTS_OF_REPOSITORY = {"HEAD", "objects", "refs"}
_MAX_ENTRIES = 200_000
_MAX_IGNORED_ENTRIES = 1000
_MAX_IGNORED_BYTES = 32 * 2**20


class TooLarge(UndoError):
    """The root holds more than is worth listing around each call."""


class Listing(NamedTuple):
    """The root at one time, by the path from the root.

    Attributes:
        closed: The folders among `entries` whose contents are not listed. For a repository,
            the text begins with `REPOSITORY`, and changes with each commit or checkout.
    """

    entries: dict[str, os.stat_result]
    closed: dict[str, str]


class Scanner:
    """Owns git's verdicts on which folders are ignored.

    A folder keeps its verdict for as long as it exists, whatever becomes of `.gitignore`.
    """

    def __init__(
        self, root: Path, git: Git, excluded: Collection[str], closing: threading.Event
    ) -> None:
        self._root = root
        self._git = git
        self._excluded = excluded
        self._closing = closing
        self._is_ignored: dict[str, bool] = {}
        self._large_inodes: set[int] = set()  # by which a large folder is known after a rename

    def scan(self) -> Listing:
        """This blocks. It goes level by level, so that one git process judges many folders."""
        listing = Listing({}, {})
        is_ignored: dict[str, bool] = {}
        level = self._list("", self._root.stat(), listing)
        while level:
            is_ignored |= self._judge(level, listing)
            below = []
            for folder in level:
                status = listing.entries[folder]
                if is_ignored[folder] or status.st_ino in self._large_inodes:
                    self._list_if_small(folder, status, listing)
                else:
                    below += self._list(folder, status, listing)
            level = below
        self._is_ignored = is_ignored
        self._large_inodes = {listing.entries[folder].st_ino for folder in listing.closed}
        return listing

    def _judge(self, folders: list[str], listing: Listing) -> dict[str, bool]:
        new = [folder for folder in folders if folder not in self._is_ignored]
        ignored = self._git.ignored(new) if new and not _has_pipe_for_rules(listing) else set()
        return {folder: self._is_ignored.get(folder, folder in ignored) for folder in folders}

    def _list_if_small(self, top: str, status: os.stat_result, listing: Listing) -> None:
        inside = Listing({}, {})
        folders = self._list(top, status, inside, limit=_MAX_IGNORED_ENTRIES)
        while folders and len(inside.entries) <= _MAX_IGNORED_ENTRIES:
            folder = folders.pop()
            folders += self._list(folder, inside.entries[folder], inside, _MAX_IGNORED_ENTRIES)
        size = sum(each.st_size for each in inside.entries.values())
        if len(inside.entries) > _MAX_IGNORED_ENTRIES or size > _MAX_IGNORED_BYTES:
            listing.closed[top] = "large"
        else:
            listing.entries.update(inside.entries)
            listing.closed.update(inside.closed)

    def _list(
        self, folder: str, status: os.stat_result, listing: Listing, limit: int = _MAX_ENTRIES
    ) -> list[str]:
        """Add a folder's entries until there are over `limit`. Returns the folders to go into."""
        if self._closing.is_set():
            raise UndoError("Undo was closed.")
        prefix = f"{folder}/" if folder else ""
        found = _read_folder(f"{self._root}/{folder}", status, limit - len(listing.entries) + 1)
        if found is None and not folder:
            raise UndoError(f"{self._root} cannot be read.")
        if found is None:
            listing.closed[folder] = "unreadable"
            return []
        if folder and _PARTS_OF_REPOSITORY.issubset(name for name, _ in found):  # a bare one
            listing.closed[folder] = _state_of_repository(self._root / folder)
            return []
        below = []
        for name, each in found:
            path = prefix + name
            if path in self._excluded:
                continue
            listing.entries[path] = each
            if stat.S_ISDIR(each.st_mode) and name.lower() == ".git":
                listing.closed[path] = _state_of_repository(self._root / path)
            elif stat.S_ISDIR(each.st_mode):
                below.append(path)
        if len(listing.entries) > _MAX_ENTRIES:
            raise TooLarge(f"The folder has over {_MAX_ENTRIES:,} files that git does not ignore.")
        return below


def _read_folder(
    path: str, status: os.stat_result, limit: int
) -> list[tuple[str, os.stat_result]] | None:
    """`None` if the folder cannot be read, or is no longer the one that `status` describes."""
    found: list[tuple[str, os.stat_result]] = []
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        if not os.path.samestat(os.fstat(descriptor), status):
            return None
        with os.scandir(descriptor) as entries:
            for entry in entries:
                try:
                    found.append((entry.name, entry.stat(follow_symlinks=False)))
                except FileNotFoundError:  # it has just been removed
                    continue
                if len(found) >= limit:
                    break
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return found


def _has_pipe_for_rules(listing: Listing) -> bool:
    """Git would wait for ever to open a `.gitignore` that is a pipe."""
    return any(
        stat.S_ISFIFO(status.st_mode) and path.endswith(".gitignore")
        for path, status in listing.entries.items()
    )


def _state_of_repository(folder: Path) -> str:
    """The length of the log of HEAD. Unlike the folder's times, `git status` leaves that alone."""
    with suppress(OSError):
        return f"{REPOSITORY} {(folder / 'logs/HEAD').lstat().st_size}"
    return REPOSITORY
