"""Absolute paths as strings, since `Path` objects would add milliseconds to each command."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

_MAX_LINKS = 40  # as many as Linux follows


def is_within(path: str, *folders: str) -> bool:
    """Whether `path` is one of the folders, or lies below one."""
    return any(path == each or path.startswith(each.rstrip("/") + "/") for each in folders)


def parents(path: str) -> Iterator[str]:
    """The folders above `path`, nearest first, without `/`."""
    while path := path.rpartition("/")[0]:
        yield path


def link_target(path: str) -> str | None:
    """What the link at `path` says, or `None` if there is no link."""
    with suppress(OSError):
        return os.readlink(path)
    return None


def follow(path: str) -> tuple[str | None, dict[str, str]]:
    """Where `path` leads, or `None` if to nothing, and each link on the way with its target."""
    links: dict[str, str] = {}
    real = ""
    names = path.split("/")[::-1]
    followed = 0
    while names and followed <= _MAX_LINKS:
        name = names.pop()
        if name in ("", "."):
            continue
        step = real.rpartition("/")[0] if name == ".." else f"{real}/{name}"
        if target := link_target(step):
            links[step] = target
            followed += 1
            names += target.split("/")[::-1]
            step = "" if target.startswith("/") else real
        real = step
    exists = followed <= _MAX_LINKS and os.path.exists(real)
    return real if exists else None, links


def entries(folder: str) -> list[os.DirEntry[str]]:
    """What a folder holds. It is nothing if the folder cannot be listed."""
    with suppress(OSError), os.scandir(folder) as found:
        return list(found)
    return []


def stamp(paths: Iterable[str]) -> list[tuple[int, int, int] | None]:
    """A value that changes when one of these files does."""
    stamps: list[tuple[int, int, int] | None] = []
    for path in paths:
        try:
            status = os.stat(path)
            stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
        except OSError:
            stamps.append(None)
    return stamps
