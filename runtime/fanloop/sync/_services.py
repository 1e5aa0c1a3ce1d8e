"""A store and an engine as sync code uses them. Each method is the async one, waited for."""

from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractContextManager, closing
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from .. import Conversation
from .._sync.calls import call, enter, iterate
from ..events import Event
from ..runs import TurnSnapshot
from ..runs._caller import Caller, watch_in_batches
from ..stores import Store
from ._opening import Opening

P = ParamSpec("P")
T = TypeVar("T")


class _SyncService:
    """Uses an async service. Its `with` blocks may overlap, and the last to end closes it."""

    def __init__(self, service: Any, base: Opening | None = None) -> None:
        self._service = service
        self._opening = Opening.of(service, base)
        self._blocks: list[object] = []  # a user of the opening for each `with` block

    def __enter__(self) -> Self:
        block = object()
        self._opening.join(block)
        self._blocks.append(block)
        return self

    def __exit__(self, *_: object) -> None:
        self._opening.leave(self, self._blocks.pop())

    def close(self) -> None:
        """Close it now, and not when the process exits. The next use opens it again."""
        self._opening.leave(self, *self._blocks)

    def _open(self) -> Any:
        self._opening.use(self)
        return self._service


def _waited_for(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[_SyncService, P], T]:
    @wraps(method)
    def waited_for(self: _SyncService, /, *args: P.args, **kwargs: P.kwargs) -> T:
        value: T = call(getattr(self._open(), method.__name__), *args, **kwargs)
        return value

    return waited_for


class SyncStore(_SyncService):
    """A store for sync code. Any thread can use it, and it can be a module's global.

    It opens at its first use in each process, or when it is entered with `with`. It closes when the
    block is left, at `close`, or when the process exits.
    """

    def __init__(self, store: Store) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"SyncStore takes a SQLiteStore or a PostgresStore, not {store!r}.")
        super().__init__(store)

    def open(self, id: str) -> AbstractContextManager[Conversation]:
        """Hold a conversation in a `with` block, as `Store.open` does, to give it to `run_sync`."""
        return enter(self._open().open(id))

    read = _waited_for(Store.read)
    add = _waited_for(Store.add)
    list = _waited_for(Store.list)
    summary = _waited_for(Store.summary)
    queues = _waited_for(Store.queues)
    delete = _waited_for(Store.delete)
    expire = _waited_for(Store.expire)
    expirable = _waited_for(Store.expirable)


class SyncRuns(_SyncService):
    """Either `Runs` for sync code. Any thread can use it, and it can be a module's global.

    It opens and closes as a `SyncStore` does, with its store. While it is open, this process is a
    worker, unless `runs` only calls.
    """

    def __init__(self, runs: Caller) -> None:
        if not isinstance(runs, Caller):
            raise TypeError(f"SyncRuns takes a Runs, as in Runs(store, agent), not {runs!r}.")
        super().__init__(runs, Opening.of(runs.store))

    def watch(
        self, id: str, after: str | None = None
    ) -> Generator[tuple[str, Event | TurnSnapshot]]:
        """Each event of the last turn with its cursor, as `Runs.watch` gives them."""
        with closing(iterate(watch_in_batches(self._open(), id, after))) as batches:
            for batch in batches:
                yield from batch

    start = _waited_for(Caller.start)
    send = _waited_for(Caller.send)
    approve = _waited_for(Caller.approve)
    deny = _waited_for(Caller.deny)
    answer = _waited_for(Caller.answer)
    time_out = _waited_for(Caller.time_out)
    decide = _waited_for(Caller.decide)
    cancel = _waited_for(Caller.cancel)
    wait = _waited_for(Caller.wait)
    read = _waited_for(Caller.read)
    queued_prompts = _waited_for(Caller.queued_prompts)
