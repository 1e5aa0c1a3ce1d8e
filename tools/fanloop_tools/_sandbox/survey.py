"""Finds the entries of a project that need protection, at any depth."""

import errno
import os
import stat
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from .._files.scan import is_hidden
from . import names

# A second change within one tick of a file system's clock leaves a folder's time as it was.
_TICK_NS = 2 * 10**9


@dataclass
class Findings:
    """Paths, by what is there.

    Attributes:
        hidden: Hidden files and folders. The search does not enter them.
        bare: Git's own folders under a visible name.
        environments: Python's virtual environments under a visible name.
        closed: Folders that cannot be searched.
    """

    hidden: list[str] = field(default_factory=list)
    bare: list[str] = field(default_factory=list)
    environments: list[str] = field(default_factory=list)
    sockets: list[str] = field(default_factory=list)
    closed: list[str] = field(default_factory=list)

    def add(self, other: "Findings") -> None:
        for kind, paths in vars(other).items():
            getattr(self, kind).extend(paths)


# A folder's inode and time of change, its subfolders, and what else it holds of note.
_Listing = tuple[tuple[int, int] | None, list[str], Findings | None]


class Survey:
    """Owns the latest listing of each folder, so that a search costs one `stat` for most of them.

    It searches `tops`, enters none of `skipped` on the way, and follows no link. One thread may use
    it at a time.
    """

    def __init__(
        self, tops: Iterable[str], skipped: Iterable[str], allow_hidden: Collection[str], home: str
    ) -> None:
        self._tops = list(tops)
        self._skipped = set(skipped)
        self._allow_hidden = allow_hidden
        self._home = home
        self._listings: dict[str, _Listing] = {}

    def search(self) -> Findings:
        found = Findings()
        settled = time.time_ns() - _TICK_NS
        listings: dict[str, _Listing] = {}
        folders = list(self._tops)
        for folder in folders:
            if folder in listings or folder in self._skipped:
                continue
            try:
                status = os.lstat(folder)
                # Unlike the time of modification, a command cannot set this time back.
                version = (status.st_ino, status.st_ctime_ns)
                listing = self._listings.get(folder)
                if listing is None or listing[0] != version:
                    if not stat.S_ISDIR(status.st_mode):
                        continue
                    listing = (version if version[1] < settled else None, *self._list(folder))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                    found.closed.append(folder)
                continue
            listings[folder] = listing
            folders += listing[1]
            if listing[2]:
                found.add(listing[2])
        self._listings = listings
        return found

    def _list(self, folder: str) -> tuple[list[str], Findings | None]:
        with os.scandir(f"{folder}/.") as listed:  # the dot needs the right to enter the folder
            entries = {entry.name: entry for entry in listed}
        subfolders = []
        found = Findings()
        for name, entry in entries.items():
            path = f"{folder}/{name}"
            is_file = entry.is_file(follow_symlinks=False)
            is_folder = entry.is_dir(follow_symlinks=False)
            # In the home folder, a name such as .gradle has settings and tokens, not a cache.
            if is_folder and names.is_work_folder(name) and folder != self._home:
                continue
            if is_hidden(name, self._allow_hidden):
                if not (is_file and names.is_plain_file(name)):
                    found.hidden.append(path)
            elif is_folder:
                subfolders.append(path)
            elif not is_file and stat.S_ISSOCK(_mode(entry)):
                found.sockets.append(path)
        is_git = "commondir" in entries or ("objects" in entries and "refs" in entries)
        if is_git and "HEAD" in entries and ".git" not in self._allow_hidden:
            found.bare.append(folder)
        if "pyvenv.cfg" in entries:
            found.environments.append(folder)
        return subfolders, found if any(vars(found).values()) else None


def _mode(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat(follow_symlinks=False).st_mode
    except OSError:
        return 0
