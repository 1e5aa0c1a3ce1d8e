"""What a request asks of its conversation, and where the events of its response come from."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from .. import Conversation, Decision, Event
from .._journal.calls import split_pending_id
from ..runs import TurnSnapshot
from ._show import Show

FeedItem: TypeAlias = tuple[str | None, Event | TurnSnapshot]  # with its cursor, if it has one
Write: TypeAlias = Callable[[Sequence[FeedItem]], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class Submission:
    """What a request asks for, whatever the protocol. An empty one follows the last turn.

    Attributes:
        rewind: The index of the prompt that `prompt` replaces.
        steering: What the model is told along with the decisions.
        tools: The client's own, which the turn gets. `None` leaves it those that it has.
        after: The cursor of the last event that the client has.
        show: What the client may see. A feed may leave out the rest.
    """

    prompt: Any = None
    prompt_id: str | None = None
    rewind: int | None = None
    decisions: Sequence[Decision] = ()
    steering: Sequence[dict[str, Any]] = ()
    tools: list[dict[str, Any]] | None = None
    after: str | None = None
    show: Show = field(default_factory=Show)

    @property
    def answers_a_question(self) -> bool:
        """The tool that has asked must yet run on, unlike one whose answer is its result."""
        answers = (each for each in self.decisions if each.kind == "answer")
        return any(split_pending_id(each.call_id)[1] is not None for each in answers)


class Feed(Protocol):
    """A turn's events, for one response.

    All but `relay` and `stop` is called in the request's task. Its methods raise `HTTPException`
    for a request that they refuse.
    """

    async def open(self, stack: AsyncExitStack) -> None:
        """Take what must be held until `stack` is closed."""

    async def read(self) -> Conversation:
        """The conversation as it is now, which is empty if it is new."""

    async def start(self, submission: Submission, stack: AsyncExitStack) -> None:
        """Check the whole submission, and only then record it."""

    async def relay(self, write: Write) -> Sequence[FeedItem]:
        """Hand the events to `write` until they end, those that are ready together in one call.

        Returns the last ones instead, if the client must not hear them until `stack` is closed.
        """

    @property
    def is_spent(self) -> bool:
        """There is no event to send: the turn is over, or another response has its run."""

    def stop(self) -> None:
        """The client has gone, or the server is going. The events come to an end."""

    async def finish(self) -> None:
        """Wait for what was started, once nobody reads the events."""
