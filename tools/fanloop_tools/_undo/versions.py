"""What a path holds at one time, and how that is read without following a link."""

import os
import stat
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from .git import blob_id

MAX_FILE_BYTES = 32 * 2**20  # as much as the file tools change
_DATABASE_SUFFIXES = ("-wal", "-shm", "-journal")


class Version(NamedTuple):
    """A file, a link or a folder. Two that are equal hold the same.

    Attributes:
        mode: Its type and permissions.
        blob: The id of a file's content, or of a link's target.
        uncopied: Set for what has no copy. It tells one state of that from another.
    """

    mode: int
    user: int
    group: int
    blob: str = ""
    size: int = 0
    uncopied: str = ""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


Change: TypeAlias = tuple[Version | None, Version | None]
"""A path before and after. `None` means that nothing was there."""

Step: TypeAlias = dict[str, Change]
"""What changed between two points, by the path from the root."""


def read_version(
    path: str, status: os.stat_result, folder: int | None = None
) -> tuple[Version, bytes]:
    """The version and the content of what `status` describes, at `path` from the open `folder`."""
    version = Version(status.st_mode, status.st_uid, status.st_gid)
    if version.is_folder:
        return version, b""
    try:
        data = _read(path, status, folder)
    except OSError:
        data = None
    if data is None:
        return uncopied_version(status), b""
    return version._replace(blob=blob_id(data), size=len(data)), data


def uncopied_version(status: os.stat_result) -> Version:
    state = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Version(status.st_mode, status.st_uid, status.st_gid, uncopied=state)


def database_files(path: str) -> list[str]:
    """A file, and those that SQLite keeps beside it."""
    return [path, *(path + suffix for suffix in _DATABASE_SUFFIXES)]


def is_open_database(path: str, status: os.stat_result, exists: Callable[[str], bool]) -> bool:
    """Whether a file belongs to an SQLite database that is in use.

    Replacing such a file would damage the database, and even reading it would drop the locks that
    this process has on it.
    """
    if not stat.S_ISREG(status.st_mode):
        return False
    if path.endswith(_DATABASE_SUFFIXES) and exists(path.rpartition("-")[0]):
        return True
    return exists(f"{path}-wal") or exists(f"{path}-journal")


def _read(path: str, status: os.stat_result, folder: int | None) -> bytes | None:
    if stat.S_ISLNK(status.st_mode):
        return os.fsencode(os.readlink(path, dir_fd=folder))
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_FILE_BYTES:
        return None
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        # A folder on the way may have been swapped for a link since the listing.
        if not os.path.samestat(os.fstat(descriptor), status):
            return None
        with open(descriptor, "rb", closefd=False) as file:
            data = file.read(status.st_size + 1)
    finally:
        os.close(descriptor)
    return data if len(data) == status.st_size else None
