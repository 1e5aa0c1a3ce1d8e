"""What the engines have in common."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from .. import Conversation, Decision
from .._journal.content import Prompt
from ..events import Event
from ._snapshot import TurnSnapshot

IfBusy: TypeAlias = Literal["reject", "queue", "steer", "interrupt"]
Definitions: TypeAlias = Sequence[Mapping[str, Any]]


class RunsLike(Protocol):
    """The type of code that takes `fanloop.runs.Runs` or `fanloop.temporal.Runs`."""

    async def start(
        self,
        id: str,
        prompt: Prompt | None = None,
        *,
        prompt_id: str | None = None,
        rewind: int | None = None,
        if_entries: int | None = None,
        priority: int | None = None,
        tenant: str | None = None,
        if_busy: IfBusy | None = None,
        client_tools: Definitions | None = None,
    ) -> None:
        """Store a prompt and queue its turn. With no prompt, resume the last turn."""

    def watch(
        self, id: str, after: str | None = None
    ) -> AsyncGenerator[tuple[str, Event | TurnSnapshot]]:
        """Each event of the turn with its cursor, until the turn stops."""

    async def send(self, id: str, text: Prompt, *, prompt_id: str | None = None) -> None:
        """Steer the turn."""

    async def approve(
        self, id: str, call_id: str, *, by: str | None = None, input: dict[str, Any] | None = None
    ) -> None:
        """Let a pending call run, perhaps with other arguments."""

    async def deny(self, id: str, call_id: str, reason: str = "", *, by: str | None = None) -> None:
        """Refuse a pending call."""

    async def answer(self, id: str, call_id: str, value: Any, *, by: str | None = None) -> None:
        """Answer a question, or give the result of an external call."""

    async def time_out(self, id: str, call_id: str, *, by: str | None = None) -> None:
        """End a wait now as its deadline would."""

    async def decide(
        self, id: str, *decisions: Decision, client_tools: Definitions | None = None
    ) -> None:
        """Record several decisions, all or none."""

    async def cancel(self, id: str) -> None:
        """End the turn, whether it is queued, running or paused."""

    async def wait(self, id: str) -> Conversation:
        """The conversation, once its turn has stopped."""

    async def read(self, id: str) -> Conversation:
        """The conversation as it is now."""
