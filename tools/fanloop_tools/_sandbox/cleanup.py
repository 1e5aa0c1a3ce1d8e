"""The only changes that the sandbox itself makes to a project, after a command has ended."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import names


def set_aside(path: str, root: str) -> str | None:
    """Move an entry to where nothing runs it, and return its new path, or `None` if this fails.

    It is not removed, since the user may have made it while the command ran. It goes into one
    folder that git ignores, so that a secret is not committed under its new name, and so that the
    folder that held it can still be removed.
    """
    parent, name = os.path.split(path)
    origin = os.fsencode(os.path.relpath(path, root)).replace(b"/", b"%")
    label = origin[-200:].decode(errors="ignore")
    new_name = f"{label}{names.SET_ASIDE}-{secrets.token_hex(4)}"
    shelf = f"{root}/{names.SET_ASIDE}"
    try:
        with _opened(parent) as folder:
            if not os.access(folder, os.W_OK):
                os.chmod(folder, os.stat(folder).st_mode | stat.S_IWUSR)
            os.rename(f"{folder}/{name}", f"{folder}/{new_name}")
            # The new name is safe by itself, should the entry be read-only or on another disk.
            with suppress(OSError):
                _shelve(f"{folder}/{new_name}", shelf)
                return f"{shelf}/{new_name}"
    except OSError:
        return None
    return f"{parent}/{new_name}"


def _shelve(path: str, shelf: str) -> None:
    os.makedirs(shelf, exist_ok=True)
    with _opened(shelf) as folder:
        with suppress(FileExistsError), open(f"{folder}/.gitignore", "x") as file:
            file.write("*\n")
        os.rename(path, f"{folder}/{os.path.basename(path)}")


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
    """If a file went just before it was masked, bubblewrap has made one."""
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
