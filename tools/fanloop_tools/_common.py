"""What several of the ready-made tools need."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fanloop import ToolError


def existing_folder(given: str | os.PathLike[str]) -> Path:
    """The folder's absolute path, without links. Raises `NotADirectoryError` if there is none."""
    path = Path(os.path.realpath(os.path.expanduser(given)))
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is not a folder.")
    return path


def folders_to_top(root: Path) -> list[Path]:
    """`root`, then each folder above it up to its repository's top. Outside one, only `root`."""
    folders = [root, *root.parents]
    for count, folder in enumerate(folders, 1):
        # Any user can put a `.git` and instructions in a shared folder, such as `/tmp`.
        if folder.stat().st_mode & stat.S_ISVTX:
            break
        if os.path.lexists(folder / ".git"):  # a file, in a worktree or a submodule
            return folders[:count]
    return [root]


def holds_home(folder: Path) -> bool:
    """Whether a folder, given without links, is the user's home or lies above it."""
    return Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(folder)


def cause_of(error: Exception) -> str:
    """Why something failed, for the model. It omits the absolute path that an `OSError` names."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)


@contextmanager
def explained(verb: str, path: str) -> Iterator[None]:
    """Tell the model why a call failed, but not where the root is."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ToolError(f"Cannot {verb} {path[:200]!r}: {cause_of(error)}.") from error
