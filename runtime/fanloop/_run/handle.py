"""A run as its caller holds it: the events that come out of it, and how it ended."""

import inspect
import math
from collections.abc import AsyncIterator, Callable, Iterable
from time import time
from typing import Any, Generic, Self

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from .._config import RunConfig, amendment
from .._conversation import Conversation
from .._errors import LimitReached, StoreError
from .._event_loop import EventLoop, wait_through_cancellation
from .._journal.content import Prompt
from .._journal.entries import Entry
from .._journal.journal import Journal
from .._journal.media import prompt_blocks
from .._outbox import Outbox
from .._request.compaction import check_can_compact
from .._turn import commands
from .._turn.decisions import Decision
from .._turn.supervisor import DEFAULT_GRACE
from ..events import Event
from .nesting import config_inside_a_call, enclosing_call, identify
from .result import Out, Result
from .task import RunTask
from .text_stream import TextStream

OnEvent = Callable[[Event], object]


class Run(Generic[Out]):
    """A run in progress: `async with agent.stream(...) as run`, then `async for event in run`.

    Leaving the block, for any reason, cancels the run and waits until its tools have cleaned up.
    A `RunError` is raised once, by the `async for`, after the last event.

    Attributes:
        conversation: The one that it updates.
    """

    def __init__(
        self,
        config: RunConfig,
        prompt: Prompt | None,
        conversation: Conversation | None,
        deps: Any,
        on_event: OnEvent | None,
        *,
        is_streamed: bool,
        only_compacts: bool = False,
    ) -> None:
        if not isinstance(conversation, Conversation | None):
            raise TypeError(
                "conversation takes a Conversation: Conversation.from_messages(messages) for a "
                "list, or what `async with store.open(id)` gives."
            )
        if not only_compacts:
            config.check_deps(deps)
        self.conversation = Conversation() if conversation is None else conversation
        self._continues = conversation is not None
        self._prompt = None if prompt is None else prompt_blocks(prompt, config.toolbox.image_chars)
        self._config = config
        self._amend = amendment.get()
        self._deps = deps
        self._on_event = on_event
        self._is_streamed = is_streamed
        self._only_compacts = only_compacts
        self._task: RunTask | None = None
        self._wants: Callable[[Event], bool] | None = None

    @property
    def result(self) -> Result[Out]:
        """How the run ended. Raises `RuntimeError` until it has."""
        if self._task is None or self._task.result is None:
            raise RuntimeError(
                "The run has not ended. Read `result` after its `async for` or its `async with`."
            )
        return self._task.result

    @property
    def buffered(self) -> int:
        """How many events can be read without waiting, so that they can be written out together."""
        self._entered()
        return len(self._outbox.events)

    @property
    def text_stream(self) -> AsyncIterator[str]:
        """The text of the replies as it comes. Iterate this in place of the events.

        A blank line parts two replies, and `[Starting again.]` follows text that is withdrawn.
        """
        return TextStream(self)

    def send(self, text: Prompt, *, id: str | None = None) -> None:
        """Steer: the model reads `text` in its next request. Storing it begins at once.

        If the run pauses, fails or is cancelled first, the text waits in the conversation. It also
        waits while a call that the API runs is unfinished, as the API then takes only results.

        Text whose `id` the conversation has already is ignored, so a delivery can be repeated.
        Raises `RuntimeError` once the run has ended.
        """
        self._entered().steer(prompt_blocks(text, self._config.toolbox.image_chars), id)

    def decide(self, *decisions: Decision) -> None:
        """Decide pending calls while the run works on, as after a `calls_pending` event.

        Raises `ValueError` as `Conversation.decide` does, and `RuntimeError` once the run has
        ended, when the conversation takes the decisions.
        """
        self._entered().decide(decisions)

    def add_tools(self, *tools: Any) -> None:
        """Give the model more tools, from its next request on and in this conversation only.

        Each is one of the agent's tools that is hidden or was removed, or its name, and that lasts.
        Or it is a new function, which is lost when the conversation is loaded again.
        `tool_left_out` is then logged, and its calls are refused until it is added again.

        A rewind takes the change back. A call that has not started is refused once its tool is
        redefined, though an approval outlasts a deploy that redefines one of the agent's own.

        Raises `ValueError`, and adds none, if a name is unknown, or is that of another tool, or if
        a `read_only` sub-agent would get a tool with side effects.
        """
        with self._entered().changing_tools() as present:
            present.add(tools)

    def remove_tools(self, *tools: Any) -> None:
        """Take tools away from this conversation, for good. Give the tools, or their names.

        Their calls that have not started are refused, and those that are running go on. One that
        waits for an external result still takes it.
        """
        with self._entered().changing_tools() as present:
            present.remove(tools)

    def cancel(self) -> None:
        """Stop the run now. Its events end with `run_finished`, and nothing is raised."""
        self._entered().cancel()

    def suspend(self, grace: float = DEFAULT_GRACE) -> None:
        """Stop the run so that another can carry its turn on, as a process does that shuts down.

        Calls with side effects that are running get `grace` seconds to finish, and no others
        begin. The outcome is `suspended`, and the conversation stays `unfinished`.
        """
        self._entered().suspend(grace)

    async def __aenter__(self) -> Self:
        if self._task:
            raise RuntimeError("A run can be entered once. Call agent.stream() again.")
        turn = self.conversation.turn
        if self._only_compacts:
            check_can_compact(turn.journal)
        elif self._prompt is None and not turn.journal.history.messages:
            raise ValueError("There is nothing to run: give a prompt, or a conversation to resume.")
        await checkpoint_if_cancelled()
        loop = await EventLoop.current()
        caller = enclosing_call(loop)
        config = config_inside_a_call(self._config, loop)
        if caller and self._prompt and not self._continues:
            caller.open_subagents().add(turn, self._prompt, identify(config, self._deps, caller))

        limits = self._config.limits
        if self._is_streamed:
            self._outbox = Outbox(loop, limits.event_buffer, limits.consumer_timeout)
        else:  # the loop keeps in step with `on_event`, as if it awaited each call
            self._outbox = Outbox(loop, size=0, patience=math.inf)
        self._outbox.wants = self._wants
        task = RunTask(
            config=self._amend(config) if self._amend else config,
            client=config.client,
            conversation=self.conversation,
            deps=self._deps,
            loop=loop,
            outbox=self._outbox,
            caller=caller,
            is_read=self._is_streamed or self._on_event is not None,
            continues=self._continues,
            only_compacts=self._only_compacts,
        )
        task.start(self._opening(turn.journal))
        self._task = task
        if turn.supervisor:
            turn.supervisor.on_run(self)
        return self

    def _opening(self, journal: Journal) -> Iterable[Entry]:
        """The command with which the run begins."""
        # A new conversation has turns only if it is a sub-agent's, whose call runs again.
        is_found_again = bool(journal.turns) and not self._continues
        if self._prompt and not is_found_again:
            return commands.prompt(journal, self._prompt, time())
        hit_a_limit = journal.ending is not None and journal.ending.error == LimitReached.__name__
        # A resume gives a fresh allowance, which only a person may do.
        if self._only_compacts or (is_found_again and hit_a_limit):
            return ()
        return commands.resume(journal)

    def __aiter__(self) -> Self:
        self._entered()
        return self

    async def __anext__(self) -> Event:
        outbox = self._outbox
        while (event := outbox.take()) is None:
            if outbox.is_closed:
                raise self._entered().take_error() or StopAsyncIteration
            await outbox.arrival()
        if self._on_event:
            await self._notify(self._on_event, event)
        return event

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        task = self._entered()
        if not task.ended.is_set():
            task.stop()
            await wait_through_cancellation(task.ended)
        if self._on_event and self._outbox.events:
            # `on_event` has seen things start, so it also gets the events that end them.
            with anyio.move_on_after(self._config.limits.cleanup_grace, shield=True):
                while self._outbox.events:
                    await self._notify(self._on_event, self._outbox.events.popleft())
        error = task.take_error()
        if kind is None and isinstance(error, StoreError):
            raise error  # lost data must not pass in silence because the consumer left early

    def _entered(self) -> RunTask:
        if self._task is None:
            raise RuntimeError("Enter the run first: `async with agent.stream(...) as run`.")
        return self._task

    async def _notify(self, on_event: OnEvent, event: Event) -> None:
        try:
            outcome = on_event(event)
            if inspect.isawaitable(outcome):
                await outcome
        except Exception:
            self._on_event = None
            self.cancel()
            raise


def spare_deltas(run: Run[Any], wants: Callable[[Event], bool]) -> None:
    """Before a run is entered, say which deltas its consumer has a use for.

    `wants` gets an empty delta as each block begins. If no listener wants it, the block's deltas
    are never made.
    """
    run._wants = wants  # noqa: SLF001
