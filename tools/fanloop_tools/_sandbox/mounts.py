"""Collects what a command sees of the file system, and words it for bubblewrap."""

import os
from contextlib import suppress
from typing import Literal, NamedTuple

from .paths import follow, link_target, parents


class _Mount(NamedTuple):
    kind: Literal["read", "write", "private", "stand-in", "blank", "passing", "link"]
    source: str = ""
    is_pinned: bool = True


class Mounts:
    """Owns one mount for each path. A later one replaces an earlier one, and a deeper one wins.

    The folders between a writable folder and a mount inside it are pinned: they are mounted on
    themselves, so that they cannot be renamed. Otherwise a command could carry a secret off to a
    place that is not searched, or put a link where the next command's mount will go.
    """

    def __init__(self) -> None:
        self._mounts: dict[str, _Mount] = {}

    def __contains__(self, path: str) -> bool:
        return path in self._mounts

    def copy(self) -> "Mounts":
        other = Mounts()
        other._mounts = dict(self._mounts)
        return other

    def show(self, real: str, *, writable: bool = False) -> None:
        """Show a path that has no link in it."""
        self._mounts[real] = _Mount("write" if writable else "read", real)

    def reveal(self, path: str, *, writable: bool = False) -> None:
        """Show what `path` leads to, if anything, and the links by which it gets there."""
        real, links = follow(path)
        if real:
            self.add_links(links)
            self.show(real, writable=writable)

    def add_links(self, links: dict[str, str]) -> None:
        for path, target in links.items():
            self._mounts[path] = _Mount("link", target)

    def private(self, path: str, folder: str) -> None:
        """Put a writable folder of the sandbox's own at `path`."""
        self._mounts[path] = _Mount("private", folder)

    def stand_in(self, path: str, file: str, *, pinned: bool = True) -> None:
        """Put another file at `path`, read-only."""
        self._mounts[path] = _Mount("stand-in", file, pinned)

    def blank(self, path: str, *, pinned: bool = True, marker: str = "") -> None:
        """Put a read-only folder at `path`, which holds nothing, or only the file `marker`."""
        self._mounts[path] = _Mount("blank", marker, pinned)

    def close(self, folder: str) -> None:
        """Make a folder read-only if it is a mere way to a mount, where writes would vanish."""
        if folder != "/" and folder not in self._mounts and not self.shows(folder):
            self.blank(folder)

    def shows(self, path: str) -> bool:
        """Whether the real file at `path` is in view."""
        return self._kind_at(path) in ("read", "write")

    def is_writable(self, path: str) -> bool:
        """Whether the real file at `path` can be changed."""
        return self._kind_at(path) == "write"

    def arguments(self) -> list[str]:
        for path, mount in sorted(self._mounts.items()):
            self._fit(path, mount)
        arguments = []
        blanks = []
        for path, (kind, source, _) in sorted(self._mounts.items()):
            if kind in _OPTIONS:
                arguments += [_OPTIONS[kind], source, path]
                continue
            arguments += ["--tmpfs", path]
            if source:
                arguments += ["--ro-bind", source, f"{path}/hidden-by-the-sandbox"]
            if kind == "blank":
                blanks += ["--remount-ro", path]  # last, once the mounts inside it are made
        return arguments + blanks

    def _fit(self, path: str, mount: _Mount) -> None:
        """Drop a mount that adds nothing, or add those that keep it in its place."""
        holder = self._holder(path)
        if holder is None:
            return
        outer = self._mounts[holder]
        between = [each for each in parents(path) if len(each) > len(holder)]
        is_real = outer.kind in ("read", "write")
        if (is_real and mount.kind == "link") or outer.kind == mount.kind == "read":
            del self._mounts[path]
        elif outer.kind == "write" and mount.is_pinned:
            for folder in between:
                self.show(folder, writable=True)
        elif outer.kind == "private":
            # A private folder outlasts the command, and bubblewrap would follow a link in it. So
            # the way to a deeper mount leads through a folder that passes with the command.
            first = between[-1] if between else path
            leftover = outer.source + first.removeprefix(holder)
            if link_target(leftover):
                with suppress(FileNotFoundError):
                    os.unlink(leftover)
            if between:
                self._mounts.setdefault(first, _Mount("passing"))

    def _kind_at(self, path: str) -> str | None:
        holder = path if path in self._mounts else self._holder(path)
        return self._mounts[holder].kind if holder else None

    def _holder(self, path: str) -> str | None:
        return next((each for each in parents(path) if each in self._mounts), None)


# A path that has gone since it was seen is passed over. A mask never is.
_OPTIONS = {
    "read": "--ro-bind-try",
    "write": "--bind-try",
    "private": "--bind",
    "stand-in": "--ro-bind",
    "link": "--symlink",
}
