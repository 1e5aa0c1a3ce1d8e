"""The private folders that hold the copies: each open `Undo`'s, and those kept for later."""

import hashlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .._common import holds_home
from .git import UndoError

if sys.platform != "win32":
    import fcntl

_KEPT = "kept-"
_BACKUP = "backup-"
_MAX_KEPT = 20
_MAX_AGE = 14 * 86_400


@contextmanager
def private_folder(root: Path, name: str | None) -> Iterator[Path]:
    """A folder that this process alone holds. One with no name is removed afterwards."""
    parent = _parent(root)
    if name is None:
        folder = parent / f"open-{secrets.token_hex(6)}"
    else:
        folder = parent / (_KEPT + hashlib.sha256(os.fsencode(f"{root}\0{name}")).hexdigest()[:20])
    with ExitStack() as stack:
        with _locked(parent, waits=True):  # or another process could sweep the new folder away
            folder.mkdir(0o700, exist_ok=True)
            try:
                stack.enter_context(_locked(folder, waits=False))
            except BlockingIOError:
                raise UndoError("Another undo with this name is open on the folder.") from None
            os.utime(folder)
            _sweep(parent)
        if name is None:
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def new_backup(folder: Path) -> Path:
    """A path for one undo's backup. It lies beside the private `folder`, and so outlasts that."""
    return folder.with_name(f"{_BACKUP}{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.tar")


def _parent(root: Path) -> Path:
    if holds_home(root):
        raise UndoError("Undo does not copy your home folder or one above it. Use a project's.")
    cache = os.environ.get("XDG_CACHE_HOME", "")
    cache = os.path.realpath(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"))
    parent = Path(cache, "fanloop", "undo")
    if parent.is_relative_to(root):
        raise UndoError(
            f"Undo's copies would be in {parent}, where the agent can change them. "
            "Set XDG_CACHE_HOME to a folder outside the project."
        )
    parent.mkdir(0o700, parents=True, exist_ok=True)
    return parent


def _sweep(parent: Path) -> None:
    """Remove the old folders and backups, and the folders that killed processes have left."""
    changed = {}
    for path in parent.iterdir():
        with suppress(FileNotFoundError):  # its process has just removed it
            changed[path] = path.lstat().st_mtime
    oldest_first = sorted(changed, key=changed.__getitem__)
    recent = [path for path in oldest_first if changed[path] > time.time() - _MAX_AGE]
    for prefix in (_KEPT, _BACKUP):
        for path in [path for path in recent if path.name.startswith(prefix)][-_MAX_KEPT:]:
            del changed[path]
    for path in changed:
        with suppress(OSError):
            if path.name.startswith(_BACKUP):
                path.unlink()
            else:
                with _locked(path, waits=False):
                    shutil.rmtree(path)


@contextmanager
def _locked(folder: Path, *, waits: bool) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
