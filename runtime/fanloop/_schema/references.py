"""The `$ref`s inside one schema."""

from collections.abc import Iterable
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

Schema: TypeAlias = dict[str, Any]
Path: TypeAlias = tuple[str, ...]
"""The keys that lead from the top of a schema to one of its parts."""


def path_of(reference: str) -> Path | None:
    """Where a reference such as `#/$defs/Place` points, or None if it is no JSON pointer."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    keys = unquote(reference).split("/")[1:]
    return tuple(key.replace("~1", "/").replace("~0", "~") for key in keys)


def reference_to(path: Iterable[str]) -> str:
    """The inverse of `path_of`."""
    keys = (key.replace("~", "~0").replace("/", "~1") for key in path)
    return quote("/".join(["#", *keys]), safe="#/$")


def resolve(reference: str, root: Schema) -> Any:
    """The part of `root` that a reference points to."""
    path = path_of(reference)
    if path is None:
        raise ValueError(f"the reference {reference!r} is not a path inside the schema")
    target: Any = root
    try:
        for key in path:
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"the reference {reference!r} points to nothing") from None
    return target
