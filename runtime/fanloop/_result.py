"""What a run leaves behind."""

from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from ._conversation.conversation import Conversation
from ._usage import Usage
from .events import PendingCall, RunOutcome

Out = TypeVar("Out", covariant=True, default=str)


@dataclass(frozen=True, slots=True)
class Result(Generic[Out]):
    """How a run ended. `usage` covers this run and its sub-agents, as does `usd` under a money budget.

    `last_answer` marks `text` as what the model said when a limit forced it to stop.
    """

    outcome: RunOutcome
    conversation: Conversation
    usage: Usage
    usd: float | None
    rounds: int
    pending: list[PendingCall]
    last_answer: bool
    _text: str = field(repr=False)
    _output: Any = field(repr=False)

    @property
    def text(self) -> str:
        """The text of the last reply: the answer, or what there was of it when the run failed or was cancelled."""
        if self.outcome == "paused":
            calls = ", ".join(f"{call.name} ({call.id}, {call.kind})" for call in self.pending)
            raise RuntimeError(
                f"The run is paused on {calls}. Approve, deny or answer each on result.conversation, then run it again."
            )
        return self._text

    @property
    def output(self) -> Out:
        """The validated answer: an instance of the agent's `output` type, or else the text."""
        if self.outcome != "answered" and not (self.last_answer and self._output is not None):
            raise RuntimeError(
                f"No output: the outcome is {self.outcome!r}, with {len(self.text)} characters of text."
            )
        return self._output  # type: ignore[no-any-return]
