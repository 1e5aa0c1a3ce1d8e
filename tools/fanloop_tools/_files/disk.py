"""Changes a file on the disk: one writer at a time, and all of the change or none."""

import errno
import os
import secrets
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from .scan import MAX_FILE_BYTES, MAX_FILE_SIZE

if sys.platform != "win32":
    import fcntl

_writing = threading.Lock()


@contextmanager
def locked(file: Path) -> Iterator[None]:
    """Keep other file tools from changing `file`, in this process and, where it can, in others.

    `exclusive` orders only the calls of one run.
    """
    with ExitStack() as stack:
        if sys.platform != "win32":
            # The lock is on the folder, since a write swaps the file for another. Some network
            # file systems have no such lock.
            with suppress(OSError):
                folder = os.open(file.parent, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)
        stack.enter_context(_writing)
        yield


def load(file: Path) -> bytes:
    """All of a file that is small enough to be changed."""
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"it is over {MAX_FILE_SIZE}")
    return file.read_bytes()


def load_if_present(file: Path) -> bytes | None:
    """As `load`, but `None` for a file that does not exist."""
    try:
        return load(file)
    except FileNotFoundError:
        return None


def save(file: Path, data: bytes, *, replacing: bytes | None) -> None:
    """Put `data` in place of the content `replacing`, which is `None` for a new file.

    A reader, or a crash, finds the old file or the new one, and never a part.
    """
    exists = replacing is not None
    if exists and not os.access(file, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only")  # a rename would not notice
    draft = file.with_name(f".{secrets.token_hex(8)}.tmp")
    # The draft of an existing file is private until it has that file's permissions.
    opener = partial(os.open, mode=0o600 if exists else 0o666)
    try:
        with open(draft, "xb", opener=opener) as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if exists:
            _copy_attributes(file, draft)
        # Other programs, such as an editor, take no lock, and the disk may have been slow.
        if load_if_present(file) != replacing:
            raise ValueError("another program has just changed it. Read it again")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _copy_attributes(file: Path, draft: Path) -> None:
    if sys.platform != "win32":
        status = file.stat()
        # Apart, since a user who may not give a file away may still set its group.
        with suppress(PermissionError):
            os.chown(draft, -1, status.st_gid)
        with suppress(PermissionError):
            os.chown(draft, status.st_uid, -1)
    shutil.copystat(file, draft)
    os.utime(draft)  # `copystat` also copied the old times, which would mislead a build tool
