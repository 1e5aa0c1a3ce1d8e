"""Decides which paths the model may use."""

import errno
import json
import os
import re
import stat
import sys
from collections.abc import Iterable
from pathlib import Path

from .._common import existing_folder
from . import scan

_MAX_PATH_CHARS = 4096
_MAX_PATH_DEPTH = 256
# What git accepts at the start of a repository's HEAD: a branch, or a commit.
_GIT_HEAD = re.compile(rb"ref:|[0-9a-fA-F]{40}")


class Root:
    """The folder to which the file tools are confined, and the hidden names that they may use.

    It never changes. Each check looks at the disk afresh, and refuses with a `ValueError` or an
    `OSError` whose text is meant for the model.
    """

    def __init__(self, folder: str | os.PathLike[str], allow_hidden: Iterable[str]) -> None:
        if isinstance(allow_hidden, str):
            raise TypeError(f"allow_hidden takes a list of names, as in [{allow_hidden!r}].")
        self.path = existing_folder(folder)
        self.allow_hidden = frozenset(allow_hidden)
        for name in self.allow_hidden:
            if not (isinstance(name, str) and re.fullmatch(r"\.[^/\\*]+", name)):
                raise ValueError(
                    "allow_hidden takes whole names of hidden files and folders, such as "
                    f"'.github', with no slash or wildcard, not {name!r}."
                )
        # Each search runs this code, and nobody is asked to approve a search.
        own_code = (Path(each).resolve() for each in (sys.prefix, sys.base_prefix, scan.__file__))
        self.own_code = [path for path in own_code if self.path in path.parents]

    def resolve(self, given: str) -> Path:
        """The model's path without links or `..`: a regular file, a folder, or nothing yet."""
        if len(given) > _MAX_PATH_CHARS or given.count("/") > _MAX_PATH_DEPTH:
            raise ValueError("the path is too long")
        spelt = self._as_stored(self.path / given)
        path = Path(os.path.realpath(spelt))
        if not path.is_relative_to(self.path):
            raise ValueError("it is outside the root folder")
        # At a loop of links `realpath` gives up, and leaves the links after it unresolved.
        if Path(os.path.realpath(path)) != path:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        # Before the file is looked for, so that a refusal does not tell whether it exists.
        if self._passes_hidden(spelt) or self._passes_hidden(path):
            raise ValueError("it leads to a hidden file or folder that the user has not allowed")
        try:
            mode = path.stat().st_mode
        except FileNotFoundError:
            return path
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise ValueError("it is not a regular file")  # opening a pipe would wait for ever
        return path

    def check_writable(self, file: Path) -> None:
        """Refuse a resolved path at which a write could turn a harmless command into another."""
        if any(file.is_relative_to(path) for path in self.own_code):
            raise ValueError("it is part of the program that runs these tools")
        for step in (file, *file.parents):
            if not step.is_relative_to(self.path):
                break
            # `tar` or `rsync` on `*` would take such a name for an option that runs a command.
            if step.name.startswith("-") and not step.exists():
                raise ValueError("a new name may not begin with '-', as a command's options do")
            if ".git" not in self.allow_hidden and _is_git_folder(step):
                raise ValueError("it is among a git repository's own files")

    def check_content(self, file: Path, data: bytes) -> None:
        """Refuse to make a folder into a bare repository, whose `config` git would then obey."""
        makes_repository = file.name.upper() == "HEAD" and _GIT_HEAD.match(data)
        if makes_repository and ".git" not in self.allow_hidden:
            raise ValueError("git would take its folder for a repository")

    def _as_stored(self, spelt: Path) -> Path:
        """`spelt`, with each name that does not exist replaced by the one that looks the same."""
        if os.path.lexists(spelt):
            return spelt
        stored = Path(spelt.anchor)
        for name in spelt.parts[1:]:
            stored /= self._stored_name(stored, name)
        return stored

    def _stored_name(self, parent: Path, name: str) -> str:
        folder = Path(os.path.realpath(parent))
        if os.path.lexists(folder / name):
            return name
        # A refusal must not tell what a closed folder holds.
        is_hidden = self._passes_hidden(parent) or self._passes_hidden(folder)
        is_unresolved = Path(os.path.realpath(folder)) != folder  # as after a loop of links
        if is_hidden or is_unresolved or not folder.is_relative_to(self.path):
            return name
        try:
            entries = scan.visible_entries(str(folder), self.allow_hidden)
        except OSError:
            return name
        looks = scan.as_it_looks(name)
        alike = [entry.name for entry in entries if scan.as_it_looks(entry.name) == looks]
        if len(alike) > 1:
            raise ValueError(f"several names look the same. Give one exactly: {json.dumps(alike)}")
        return alike[0] if alike else name

    def _passes_hidden(self, path: Path) -> bool:
        """Whether `path` has a hidden name inside the root. The root's own path may have any."""
        return any(
            step.name != ".."
            and scan.is_hidden(step.name, self.allow_hidden)
            and Path(os.path.realpath(step.parent)).is_relative_to(self.path)
            for step in (path, *path.parents)
        )


def _is_git_folder(path: Path) -> bool:
    """Git knows its folder by what it holds, so a bare repository's may have any name."""
    head = path / "HEAD"
    if os.path.islink(head) and os.readlink(head).startswith("refs/"):
        return True  # an old form, which git accepts even if the link leads nowhere
    if not os.path.isfile(head):
        return False
    with open(head, "rb") as file:
        return _GIT_HEAD.match(file.read(40)) is not None
