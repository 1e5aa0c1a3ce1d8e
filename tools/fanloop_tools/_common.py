"""What the file tools and the shell tool both need."""

import os
from pathlib import Path


def existing_folder(given: str | os.PathLike[str]) -> Path:
    """The folder's absolute path, without links. Raises `NotADirectoryError` if there is none."""
    path = Path(os.path.realpath(os.path.expanduser(given)))
    if not path.is_dir():
        raise NotADirectoryError(f"{path} is not a folder.")
    return path


def cause_of(error: Exception) -> str:
    """Why something failed, for the model. It omits the absolute path that an `OSError` names."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)
