"""`Cassette`: chooses between recording and replay, and reads and writes the file."""

import functools
import inspect
import os
from collections.abc import Callable
from contextvars import ContextVar, Token
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast, get_args

from anyio import to_thread

from ..._config import amendment
from .player import Player, RunTools
from .recorder import TapeRecorder
from .tape import Tape

F = TypeVar("F", bound=Callable[..., Any])


class _Block(NamedTuple):
    deck: TapeRecorder | Player
    token: Token[Any]


_block: ContextVar[_Block | None] = ContextVar("fanloop_cassette", default=None)


class Cassette:
    """Records the runs in a block to a file, and from then on replays them, offline and strictly.

    Use it as the decorator of a test, or with `with` or `async with`. It covers every run that
    begins in the block, in whichever task, and with whatever client, sub-agents included. On an
    `async def`, pytest still needs a mark such as `@pytest.mark.anyio`.

    A replay raises `CassetteMismatch` for a request that was not recorded, and at the end of the
    block for one that did not come. Each block replays from the start, so one cassette can serve
    many tasks at once. A recording is saved only if its block ends with no exception.

    Cache markers are not compared, and no run in the block refreshes the prompt cache. An error
    that a retry mended is not recorded. A block that makes no request is an error.

    Args:
        path: The file. It holds requests, replies and results, but no header or key. In a
            decorator, a relative path starts at the folder of the function's file.
        record: True always records, and False always replays. By default it records if there is no
            such file.
        paced: Replay each reply, and each call that is not run, in the time that it took.
        run_tools: Which calls a replay really runs: "all", only the "read_only" ones, or "none".
            The others get their recorded results, and skip tool middleware.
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

    def __call__(self, function: F) -> F:
        """Make each call of `function`, which is sync or async, a block of this cassette."""
        # From the working folder, a test that is run elsewhere would record afresh, and pass.
        cassette = Cassette(
            _folder_of(function) / self.path,
            record=self._record,
            paced=self._paced,
            run_tools=self._run_tools,
        )

        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with cassette:
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def in_async_block(*args: Any, **kwargs: Any) -> Any:
            async with cassette:
                return await function(*args, **kwargs)

        return cast(F, in_async_block if inspect.iscoroutinefunction(function) else in_block)

    async def load(self) -> None:
        """Read the file, which the first replay does otherwise. Cancellation waits for the read.

        Raises:
            OSError: There is no such file, or it cannot be read.
            ValueError: It is no cassette.
        """
        self._tape = await to_thread.run_sync(Tape.load, self.path)

    def __enter__(self) -> Self:
        self._begin(self._tape or self._find_tape())
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if recorder := self._end(error):
            self._save(recorder)

    async def __aenter__(self) -> Self:
        self._begin(self._tape or await to_thread.run_sync(self._find_tape))
        return self

    async def __aexit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if recorder := self._end(error):
            await to_thread.run_sync(self._save, recorder)

    def _find_tape(self) -> Tape | None:
        """The tape to replay, or `None` if the block is to be recorded."""
        if self._record or (self._record is None and not self.path.exists()):
            return None
        self._tape = Tape.load(self.path)
        return self._tape

    def _begin(self, tape: Tape | None) -> None:
        if _block.get():
            raise RuntimeError("Another cassette's block is open, and covers these runs already.")
        deck: TapeRecorder | Player
        if tape is None or self._record:
            deck = TapeRecorder()
        else:
            deck = Player(tape, name=str(self.path), paced=self._paced, run_tools=self._run_tools)
        _block.set(_Block(deck, amendment.set(deck)))

    def _end(self, error: BaseException | None) -> TapeRecorder | None:
        """Check a replay, or give the recorder whose tape is to be saved."""
        block = _block.get()
        assert block is not None
        deck = block.deck
        amendment.reset(block.token)
        _block.set(None)
        if isinstance(deck, TapeRecorder):
            if error is None:
                return deck
            if self._record is None and isinstance(error, Exception):
                error.add_note(f"There is no cassette {self.path}, so these runs were live.")
        elif error is None:
            deck.check_complete()
        elif isinstance(error, Exception) and deck.mismatch and deck.mismatch is not error:
            raise deck.mismatch  # it is the cause of whatever has gone wrong since
        return None

    def _save(self, recorder: TapeRecorder) -> None:
        tape = recorder.tape()
        if not tape.exchanges:
            # An empty cassette would pass for ever, while the runs that it misses stay live.
            raise RuntimeError(
                f"No request was made in the block of {self.path}, so nothing is recorded. A run "
                "must begin in the block, or in a task or an event loop that is started there."
            )
        tape.save(self.path)
        self._tape = None


def _folder_of(function: Callable[..., Any]) -> Path:
    """That of the function's file, or the working folder if it has none, as in a notebook."""
    file = getattr(inspect.unwrap(function), "__globals__", {}).get("__file__")
    return Path(file).parent if file else Path()
