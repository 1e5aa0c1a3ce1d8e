"""`Cassette`: chooses between recording and replay, and reads and writes the file."""

import functools
import inspect
import os
from collections.abc import Callable, Coroutine
from contextvars import ContextVar, Token
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar, get_args

from anyio import to_thread

from ..._config import amendment
from .player import Player, RunTools
from .recorder import Recorder
from .tape import Tape

P = ParamSpec("P")
R = TypeVar("R")


class _Block(NamedTuple):
    deck: Recorder | Player
    token: Token[Any]


_block: ContextVar[_Block | None] = ContextVar("fanloop_cassette", default=None)


class Cassette:
    """Records the runs in a block to a file, and from then on replays them, offline and strictly.

    Use it as `async with Cassette(path):`, or as a decorator of an async test. It covers every run
    that begins in the block, in whichever task, and with whatever client, sub-agents included.

    A replay raises `CassetteMismatch` for a request that was not recorded, and at the end of the
    block for one that did not come. Each block replays from the start, so one cassette can serve
    many tasks at once. A recording is saved only if its block ends with no exception.

    Args:
        path: The file. It holds requests, replies and results, but no header or key.
        record: True always records, and False always replays. By default it records if there is no
            such file.
        paced: Replay each reply, and each call that is not run, in the time that it took.
        run_tools: Which calls a replay really runs: "all", only the "read_only" ones, or "none".
            The others get their recorded results.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        record: bool | None = None,
        paced: bool = False,
        run_tools: RunTools = "all",
    ) -> None:
        if run_tools not in get_args(RunTools):
            raise ValueError(f"run_tools takes one of {get_args(RunTools)}, not {run_tools!r}.")
        self.path = Path(path)
        self._record = record
        self._paced = paced
        self._run_tools = run_tools
        self._tape: Tape | None = None

    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]]
    ) -> Callable[P, Coroutine[Any, Any, R]]:
        """Make each call of an async function a block of this cassette."""
        if not inspect.iscoroutinefunction(function):
            raise TypeError(
                "A Cassette decorates an `async def`. In other code, put `async with "
                "Cassette(...):` around the runs."
            )

        @functools.wraps(function)
        async def inside(*args: P.args, **kwargs: P.kwargs) -> R:
            async with self:
                return await function(*args, **kwargs)

        return inside

    async def load(self) -> None:
        """Read the file, which the first replay does otherwise. Cancellation waits for the read.

        Raises:
            OSError: There is no such file, or it cannot be read.
            ValueError: It is no cassette.
        """
        self._tape = await to_thread.run_sync(Tape.load, self.path)

    async def __aenter__(self) -> Self:
        if _block.get():
            raise RuntimeError("Another cassette's block is open, and covers these runs already.")
        deck = await self._open_deck()
        _block.set(_Block(deck, amendment.set(deck)))
        return self

    async def __aexit__(self, _: object, error: BaseException | None, *__: object) -> None:
        block = _block.get()
        assert block is not None
        deck = block.deck
        amendment.reset(block.token)
        _block.set(None)
        if isinstance(deck, Recorder):
            if error is None:
                await to_thread.run_sync(lambda: deck.tape().save(self.path))
                self._tape = None
        elif error is None:
            deck.check_complete()
        elif isinstance(error, Exception) and deck.mismatch and deck.mismatch is not error:
            raise deck.mismatch  # it is the cause of whatever has gone wrong since

    async def _open_deck(self) -> Recorder | Player:
        if self._record:
            return Recorder()
        if self._tape is None:
            try:
                await self.load()
            except FileNotFoundError:
                if self._record is None:
                    return Recorder()
                raise
        assert self._tape is not None
        return Player(self._tape, name=str(self.path), paced=self._paced, run_tools=self._run_tools)
