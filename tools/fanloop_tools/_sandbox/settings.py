"""What a user may allow a sandboxed command."""

import os
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sandbox:
    """What commands may do beyond the defaults, for `shell_tool(cwd, sandbox=...)`.

    By default, a command may read `/usr`, the harmless parts of `/etc`, the folders on `PATH` with
    the libraries beside them, and the Python of the project's virtual environments. It has a
    loopback of its own. Its `/tmp` and home folder belong to its conversation, and last until that
    is rewound or leaves memory. It sees only its own processes, and all of them, daemons too, end
    with the call or with this program. It may read a file of long output whose path it was told.

    Git's hooks, the folder that `core.hooksPath` names, the files that git's settings include, what
    a hidden link leads to, and bare repositories are read-only under any name. A folder that holds
    a protected entry cannot be moved or removed. A file enters or leaves it as it would another
    disk, so `mv` works but a bare `rename` fails. Git's settings are shown without credentials. If
    `cwd` is a subfolder of a repository, git still shows the whole history. An untracked hidden
    folder that git would list holds one empty file, `hidden-by-the-sandbox`.

    A new `app/.envrc` is set aside as `.set-aside/app%.envrc.set-aside-1a2b3c4d`, once every
    command that could have made it has ended. Data such as `.env`, databases and swap files stay,
    and so does what you check out with git meanwhile.

    Attributes:
        read: More files and folders that they may read. A relative path starts at `cwd`.
            A path inside `cwd` becomes read-only. Hidden files in these folders stay closed.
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
