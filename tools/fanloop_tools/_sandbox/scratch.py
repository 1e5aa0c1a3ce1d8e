"""The sandbox's own files: each conversation's private folders, and the stand-ins for secrets."""

import atexit
import os
import queue
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress

from .paths import entries

if sys.platform != "win32":
    import fcntl

_PREFIX = ".fanloop-sandbox-"


class Scratch:
    """Owns a temporary folder, which is made on demand and removed once this object is dropped."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._path = ""

    def path(self) -> str:
        """This blocks. The folder is made anew if a cleaner of temporary files has removed it."""
        with self._lock:
            area = _area.path()
            if not (os.path.dirname(self._path) == area and os.path.isdir(self._path)):
                self._path = tempfile.mkdtemp(dir=area)
                weakref.finalize(self, _area.discard, self._path)
            return self._path

    def folder(self, name: str) -> str:
        path = f"{self.path()}/{name}"
        os.makedirs(path, exist_ok=True)
        return path

    def file(self, name: str, data: bytes) -> str:
        """The path of a file with this name, which is given `data` if it does not exist."""
        path = f"{self.path()}/{name}"
        with self._lock, suppress(FileExistsError), open(path, "xb") as file:
            file.write(data)
        return path


class _Area:
    """Owns the folder that holds all of one process's scratch folders.

    The process keeps it locked, so that another can tell when a killed process has left it behind.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """A forked process leaves its parent's folder alone, and makes its own."""
        self._lock = threading.Lock()
        self._path = ""
        self._handle = -1
        self._unwanted: queue.SimpleQueue[str] = queue.SimpleQueue()

    def path(self) -> str:
        with self._lock:
            if not self._exists():
                self._create()
            return self._path

    def discard(self, path: str) -> None:
        """Have a thread remove a folder, since the garbage collector may be on the event loop."""
        if os.path.dirname(path) == self._path:
            self._unwanted.put(path)

    def remove(self) -> None:
        if self._exists():
            _remove(self._path)

    def _exists(self) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.lstat(self._path), os.fstat(self._handle))
        return False

    def _create(self) -> None:
        if not self._path:
            threading.Thread(target=self._keep_removing, name=__name__, daemon=True).start()
        self._path = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
        self._handle = os.open(self._path, os.O_RDONLY)
        fcntl.flock(self._handle, fcntl.LOCK_SH)
        for entry in entries(os.path.dirname(self._path)):
            if entry.name.startswith(_PREFIX) and _is_abandoned(entry.path):
                self._unwanted.put(entry.path)

    def _keep_removing(self) -> None:
        while True:
            with suppress(OSError):
                _remove(self._unwanted.get())


def _is_abandoned(path: str) -> bool:
    with suppress(OSError):
        handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            # An empty folder may be so new that its process has yet to lock it.
            if os.fstat(handle).st_uid == os.geteuid() and os.listdir(handle):
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
        finally:
            os.close(handle)
    return False


def _remove(path: str) -> None:
    """Unlike `shutil.rmtree`, these programs cope with closed folders and with any depth."""
    script = 'chmod -R u+rwX "$0"; rm -rf "$0"'
    subprocess.run(["/bin/sh", "-c", script, path], env={}, stderr=subprocess.DEVNULL)


_area = _Area()
atexit.register(_area.remove)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_area.forget)
