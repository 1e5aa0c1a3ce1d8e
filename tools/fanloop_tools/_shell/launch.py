"""The three ways to start a command: as it is, through a user's function, or under bubblewrap."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import anyio

from fanloop import Context, ToolError

from .._common import cause_of
from .._sandbox import Bubblewrap, Sandbox, Scratch

Wrapper = Callable[[list[str]], Sequence[str | os.PathLike[str]]]


def not_started(error: Exception) -> ToolError:
    return ToolError(f"The command was not started: {cause_of(error)}.")


class Launch:
    """Owns what one command needs around its run, which takes place inside `async with`.

    Attributes:
        argv: What to run, once the block is entered.
        note: What the model should be told, once the block is left.
    """

    stdin = subprocess.DEVNULL
    note = ""

    def __init__(self, argv: list[str]) -> None:
        self.argv = argv

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        pass


class Launcher:
    """Starts commands as they are."""

    description = ""

    def launch(self, argv: list[str], ctx: Context | None) -> Launch:
        return Launch(argv)


def launcher_for(sandbox: bool | Sandbox | Wrapper, cwd: Path, env: Mapping[str, str]) -> Launcher:
    if sandbox is False:
        return Launcher()
    if sandbox is True:
        sandbox = Sandbox()
    if isinstance(sandbox, Sandbox):
        return _Confining(Bubblewrap(cwd, sandbox, env))
    if callable(sandbox) and not isinstance(sandbox, type):
        return _Wrapping(sandbox)
    raise TypeError(f"sandbox takes True, False, a Sandbox(...) or a function, not {sandbox!r}.")


class _Wrapping(Launcher):
    description = (
        "Commands run in a sandbox, which may limit files and the network. If a limit is in the "
        "way, say so."
    )

    def __init__(self, wrap: Wrapper) -> None:
        self._wrap = wrap

    def launch(self, argv: list[str], ctx: Context | None) -> Launch:
        # A container may keep its shell in another folder than this machine does.
        return _Wrapped([os.path.basename(argv[0]), *argv[1:]], self._wrap)


class _Wrapped(Launch):
    def __init__(self, argv: list[str], wrap: Wrapper) -> None:
        super().__init__(argv)
        self._wrap = wrap

    async def __aenter__(self) -> None:
        argv = await anyio.to_thread.run_sync(self._wrap, self.argv)
        if not (isinstance(argv, list | tuple) and argv):
            raise TypeError(f"The sandbox function must return a list of arguments, not {argv!r}.")
        self.argv = [os.fspath(each) for each in argv]


class _Confining(Launcher):
    def __init__(self, bubblewrap: Bubblewrap) -> None:
        self.description = bubblewrap.describe()
        self._bubblewrap = bubblewrap
        self._scratch_of_direct_calls = Scratch()
        self._key = f"{__name__}.{os.urandom(8).hex()}"  # two tools share no private folder

    def launch(self, argv: list[str], ctx: Context | None) -> Launch:
        if ctx is None:
            return _Confined(argv, self._bubblewrap, self._scratch_of_direct_calls)
        return _Confined(argv, self._bubblewrap, ctx.memory.setdefault(self._key, Scratch()))


class _Confined(Launch):
    stdin = subprocess.PIPE

    def __init__(self, argv: list[str], bubblewrap: Bubblewrap, scratch: Scratch) -> None:
        super().__init__(argv)
        self._bubblewrap = bubblewrap
        self._scratch = scratch

    async def __aenter__(self) -> None:
        try:
            self._confined = await anyio.to_thread.run_sync(
                self._bubblewrap.confine, self.argv, self._scratch
            )
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise not_started(error) from error
        self.argv = self._confined.argv

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            self.note = await anyio.to_thread.run_sync(self._bubblewrap.release, self._confined)
