"""The only changes that the sandbox itself makes to a project, after a command has ended."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import names


def set_aside(path: str) -> str | None:
    """Give an entry a name that nothing runs, and return that name, or `None` if this fails.

    It is not removed, since the user may have made it while the command ran.
    """
    parent, name = os.path.split(path)
    new_name = f"{name[:50]}{names.SET_ASIDE}{secrets.token_hex(4)}"
    try:
        with _opened(parent) as folder:
            if not os.access(folder, os.W_OK):
                os.chmod(folder, os.stat(folder).st_mode | stat.S_IWUSR)
            os.rename(f"{folder}/{name}", f"{folder}/{new_name}")
    except OSError:
        return None
    return new_name


def reopen(closed: str) -> None:
    """Let a folder be searched, if it is this user's."""
    with suppress(OSError), _opened(closed) as folder:
        os.chmod(folder, os.stat(folder).st_mode | stat.S_IRUSR | stat.S_IXUSR)


def is_like_mount_point(path: str) -> bool:
    """Whether this is a file such as bubblewrap makes to mount on: empty and read-only."""
    with suppress(OSError):
        status = os.lstat(path)
        return status.st_size == 0 and status.st_mode == stat.S_IFREG | 0o444
    return False


def remove_mount_point(path: str) -> None:
    """If a file went just before it was masked, as a journal does, bubblewrap has made one."""
    if is_like_mount_point(path):
        parent, name = os.path.split(path)
        with suppress(OSError), _opened(parent) as folder:
            os.unlink(f"{folder}/{name}")


@contextmanager
def _opened(folder: str) -> Iterator[str]:
    """A path to this very folder, which another command cannot turn aside with a link."""
    handle = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        path = f"/proc/self/fd/{handle}"
        if os.readlink(path) != folder:
            raise FileNotFoundError(folder)
        yield path
    finally:
        os.close(handle)
