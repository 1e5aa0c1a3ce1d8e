"""Reads and changes paths under the root. No link is followed, so nothing outside is reached."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from .versions import Version, is_open_database, read_version, uncopied_version


class Disk:
    """The root's files. Every method blocks, and raises `OSError` if it cannot do its job."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._names: dict[str, set[str]] = {}

    def read(self, path: str) -> tuple[Version | None, bytes]:
        """What is at `path` now, and its content."""
        try:
            with self._parent(path) as (folder, name):
                status = os.lstat(name, dir_fd=folder)
                if is_open_database(name, status, partial(_exists, folder)):
                    return uncopied_version(status), b""
                return read_version(name, status, folder)
        except (FileNotFoundError, NotADirectoryError):  # the second also for a link on the way
            return None, b""

    def was_spelt_so(self, path: str) -> bool:
        """Whether each name in `path` is exactly one that its folder had when first asked about."""
        above, _, name = path.rpartition("/")
        if above not in self._names:
            with self._parent(path) as (folder, _):
                self._names[above] = set(os.listdir(folder))
        return name in self._names[above] and (not above or self.was_spelt_so(above))

    def remove(self, path: str, version: Version) -> None:
        """Remove a file, a link or an empty folder."""
        with self._parent(path) as (folder, name):
            (os.rmdir if version.is_folder else os.unlink)(name, dir_fd=folder)

    def make_folder(self, path: str) -> None:
        """It is private until `set_attributes`."""
        with self._parent(path) as (folder, name):
            os.mkdir(name, 0o700, dir_fd=folder)

    def set_attributes(self, path: str, version: Version) -> None:
        """Give a folder the owner and the permissions of `version`."""
        with self._parent(f"{path}/") as (folder, _):
            _set_attributes(folder, version)

    def write(self, path: str, version: Version, data: bytes) -> None:
        """Put a file or a link in place at once. A hard link to the old file keeps its content."""
        draft = f".{secrets.token_hex(8)}.tmp"
        with self._parent(path) as (folder, name):
            try:
                if stat.S_ISLNK(version.mode):
                    os.symlink(data, draft, dir_fd=folder)
                else:
                    opener = partial(os.open, mode=0o600, dir_fd=folder)
                    with open(draft, "xb", opener=opener) as file:
                        file.write(data)
                        file.flush()
                        _set_attributes(file.fileno(), version)
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with suppress(OSError):
                    os.unlink(draft, dir_fd=folder)
                raise

    @contextmanager
    def _parent(self, path: str) -> Iterator[tuple[int, str]]:
        """The open folder that holds `path`, and the name in it."""
        *steps, name = path.split("/")
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        folder = os.open(self._root, flags)
        try:
            for step in steps:
                outer = folder
                folder = os.open(step, flags, dir_fd=outer)
                os.close(outer)
            yield folder, name
        finally:
            os.close(folder)


def _exists(folder: int, name: str) -> bool:
    try:
        os.lstat(name, dir_fd=folder)
    except OSError:
        return False
    return True


def _set_attributes(descriptor: int, version: Version) -> None:
    # Apart, since a user who may not give a file away may still set its group.
    with suppress(OSError):
        os.fchown(descriptor, -1, version.group)
    with suppress(OSError):
        os.fchown(descriptor, version.user, -1)
    os.fchmod(descriptor, stat.S_IMODE(version.mode))
