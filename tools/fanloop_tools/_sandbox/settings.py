"""What a user may allow a sandboxed command."""

import os
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """What commands may do beyond the defaults, for `shell_tool(cwd, sandbox=...)`.

    Attributes:
        read: More files and folders that they may read. A relative path starts at `cwd`.
        write: More files and folders that they may read and change.
        network: Whether they may use this machine's network, its loopback servers included.
        allow_hidden: Names such as `.github` that they may read and change, at any depth.
    """

    read: Sequence[str | os.PathLike[str]] = ()
    write: Sequence[str | os.PathLike[str]] = ()
    network: bool = False
    allow_hidden: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("read", "write", "allow_hidden"):
            given = getattr(self, name)
            if isinstance(given, str | os.PathLike):
                raise TypeError(f"{name} takes a list, as in [{os.fspath(given)!r}].")
            object.__setattr__(self, name, tuple(given))
        if not isinstance(self.network, bool):
            raise TypeError(
                f"network is True or False, not {self.network!r}. Single hosts cannot be allowed."
            )
