"""Temporary files that hold the whole of an output, of which the model gets only the ends.

One process keeps them all in one folder, so tools that were made apart need no wiring. The folder
cannot be listed and the names cannot be guessed, so a conversation reaches only the files that it
was told of.
"""

import atexit
import os
import secrets
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ._common import cause_of

_FILE_BYTES = 32 * 2**20  # as much as `search_files` reads
_TOTAL_BYTES = 512 * 2**20
_MAX_FILES = 1000
_MAX_AGE = 86_400
_PREFIX = ".fanloop-output-"  # hidden, in case the file tools' root is the temporary folder
_UNLISTABLE = 0o300


class KeptFile:
    """Owns one output on its way to a file. There is no file until the first `save`."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._unsaved = bytearray()
        self._size = 0
        self._failure: str | None = None

    @property
    def unsaved_bytes(self) -> int:
        return len(self._unsaved)

    def add(self, data: bytes) -> None:
        self._unsaved += data[: max(_FILE_BYTES - self._size, 0)]
        self._size += len(data)

    def save(self) -> None:
        """Write what has been added. This blocks. A failure is not raised, but told by `note`."""
        data = self._unsaved
        self._unsaved = bytearray()
        if self._failure:
            return
        try:
            self._path = self._path or _folder.create_file()
            _folder.append(self._path, data)
        except OSError as error:
            self._failure = cause_of(error)

    def note(self) -> str:
        """A line that tells the model where the saved output is.

        It must begin the result, whose middle an agent's limits may cut further.
        """
        if self._failure:
            return f"[The middle could not be kept: {self._failure}.]"
        part = (
            "All of it is" if self._size <= _FILE_BYTES else f"Its first {_FILE_BYTES >> 20} MB are"
        )
        return f"[{part} in {self._path} for you to read or search.]"


def kept_folder() -> Path | None:
    """The folder of this process's files, once it has one. This blocks."""
    return _folder.existing_path()


def find_kept(given: str) -> Path | None:
    """The kept file at this path, or `None` for any other path. Raises if it has been removed."""
    path = Path(given)
    if not (path.is_absolute() and path.parent.name.startswith(_PREFIX)):
        return None
    if not _folder.holds(path):
        raise ValueError("that output is no longer kept")
    return path


@dataclass
class _Record:
    created: float
    size: int = 0


class _Folder:
    """Owns one process's folder, and keeps it within its bounds. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._path: Path | None = None
        self._owner = 0
        self._files: dict[Path, _Record] = {}  # oldest first

    def existing_path(self) -> Path | None:
        """A cleaner of temporary files may remove the folder, and another user take its name."""
        with suppress(OSError):
            if self._path and self._path.lstat().st_uid == self._owner:
                return self._path
        return None

    def holds(self, path: Path) -> bool:
        return path in self._files and path.parent == self.existing_path()

    def create_file(self) -> Path:
        with self._lock:
            path = (self.existing_path() or self._create()) / f"{secrets.token_hex(10)}.txt"
            path.touch(0o600, exist_ok=False)
            self._files[path] = _Record(time.time())
        return path

    def append(self, path: Path, data: bytearray) -> None:
        with open(path, "r+b") as file:  # unlike "a", this does not bring a removed file back
            file.seek(0, os.SEEK_END)
            file.write(data)
        with self._lock:
            if record := self._files.get(path):
                record.size += len(data)
            self._remove_oldest()

    def remove(self) -> None:
        if path := self.existing_path():
            _remove_folder(path)

    def forget(self) -> None:
        """A forked process leaves its parent's folder alone, and makes its own."""
        self._lock = threading.Lock()
        self._path = None
        self._files = {}

    def _create(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        path.chmod(_UNLISTABLE)
        self._owner = path.stat().st_uid
        self._path = path
        self._files = {}
        for other in path.parent.glob(f"{_PREFIX}*"):  # as a process leaves when it is killed
            with suppress(OSError):
                status = other.lstat()
                is_ours = status.st_uid == self._owner and not other.is_symlink()
                if is_ours and status.st_mtime < time.time() - _MAX_AGE:
                    _remove_folder(other)
        return path

    def _remove_oldest(self) -> None:
        total = sum(record.size for record in self._files.values())
        for path, record in list(self._files.items()):
            has_room = total <= _TOTAL_BYTES and len(self._files) <= _MAX_FILES
            if has_room and record.created > time.time() - _MAX_AGE:
                return
            path.unlink(missing_ok=True)
            del self._files[path]
            total -= record.size


def _remove_folder(path: Path) -> None:
    path.chmod(0o700)
    shutil.rmtree(path, ignore_errors=True)


_folder = _Folder()
atexit.register(_folder.remove)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_folder.forget)
