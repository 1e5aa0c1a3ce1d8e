"""A run as a sync caller holds it."""

import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from functools import partial, wraps
from time import monotonic
from typing import Any, Concatenate, Generic, ParamSpec, Self

from .._run.handle import OnEvent, Run
from .._run.result import Out, Result
from .._run.text_stream import TextPicker
from ..events import Event
from .calls import call
from .job import Give, Job, call_to_nest_in

P = ParamSpec("P")

_LARGEST_BATCH = 256
_QUICK_SECONDS = 0.05  # a consumer that takes longer over a batch gets its events one by one


def _on_its_loop(
    method: Callable[Concatenate[Run[Any], P], None],
) -> Callable[Concatenate["SyncRun[Any]", P], None]:
    @wraps(method)
    def on_its_loop(self: "SyncRun[Any]", /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._entered().run_beside(partial(method, self._run, *args, **kwargs))

    return on_its_loop


class SyncRun(Generic[Out]):
    """A `Run` for sync code: `with agent.stream_sync(...) as run`, then `for event in run`.

    Leaving the block, for any reason, cancels the run and waits until its tools have cleaned up.
    One thread iterates, and any thread can steer, decide and cancel.

    Attributes:
        conversation: The one that it updates, from another thread while the run works.
    """

    def __init__(self, make: Callable[[OnEvent], Run[Out]], on_event: OnEvent | None) -> None:
        # As the run's own `on_event`, this also gets the events that follow an early exit.
        self._unread: deque[Event] = deque()
        self._run = make(self._unread.append)
        self.conversation = self._run.conversation
        self._on_event = on_event
        self._job: Job[None] | None = None
        self._is_leaving = False

    @property
    def result(self) -> Result[Out]:
        """How the run ended. Raises `RuntimeError` until it has."""
        return self._run.result

    @property
    def text_stream(self) -> Iterator[str]:
        """The text of the replies as it comes, as in `Run.text_stream`."""
        return filter(None, map(TextPicker().pick, self))

    send = _on_its_loop(Run.send)
    decide = _on_its_loop(Run.decide)
    add_tools = _on_its_loop(Run.add_tools)
    remove_tools = _on_its_loop(Run.remove_tools)
    cancel = _on_its_loop(Run.cancel)
    suspend = _on_its_loop(Run.suspend)

    def __enter__(self) -> Self:
        if self._job:
            raise RuntimeError("A run can be entered once. Call agent.stream_sync() again.")
        self._job = Job(self._hand_events_over, call=call_to_nest_in())
        try:
            next(self._job)
            return self
        except BaseException:  # even one that lands just after the run has begun
            self._job.stop()
            raise

    def __iter__(self) -> Self:
        self._entered()
        return self

    def __next__(self) -> Event:
        if not self._unread:
            next(self._entered())
        event = self._unread.popleft()
        if self._on_event:
            self._notify(self._on_event, event)
        return event

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        job = self._entered()
        try:
            self._is_leaving = True
            if kind is None and not job.is_inherited:
                job.finish()  # unlike a cancellation, this lets the run raise a `StoreError`
        finally:
            job.stop()
            if not job.is_inherited:
                self._notify_of_the_rest()

    def _notify_of_the_rest(self) -> None:
        while self._on_event and self._unread:
            self._notify(self._on_event, self._unread.popleft())

    def _entered(self) -> Job[None]:
        if self._job is None:
            raise RuntimeError("Enter the run first: `with agent.stream_sync(...) as run`.")
        return self._job

    def _notify(self, on_event: OnEvent, event: Event) -> None:
        try:
            outcome = on_event(event)
            if inspect.isawaitable(outcome):
                call(lambda: outcome)
        except Exception as error:
            self._on_event = None
            self.cancel()
            if isinstance(error, StopIteration):  # it would pass for the end of the events
                raise RuntimeError("on_event raised StopIteration.") from error
            raise

    async def _hand_events_over(self, give: Give[None]) -> None:
        """Events that are ready together cross to the thread together, which costs far less.

        The run sees its consumer's progress only between batches, so those of a slow one are small.
        """
        async with self._run as run:
            await give(None)
            size = 1
            while not self._is_leaving and await anext(run, None) is not None:
                for _ in range(min(run.buffered, size - 1)):
                    await anext(run)
                given_at = monotonic()
                await give(None)
                is_quick = monotonic() - given_at < _QUICK_SECONDS
                size = min(size * 4, _LARGEST_BATCH) if is_quick else 1


def run_to_its_end(run: Callable[[], Awaitable[Result[Out]]]) -> Result[Out]:
    """Wait for a run whose events nobody reads, so that none is made or crosses to this thread."""
    result: Result[Out] = Job[None](lambda _: run(), call=call_to_nest_in()).finish()
    return result
