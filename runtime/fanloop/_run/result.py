"""What a run leaves behind."""

from dataclasses import dataclass, field
from typing import Any, Generic

from typing_extensions import TypeVar

from .._conversation import Conversation
from .._usage import Usage
from ..events import PendingCall, RunOutcome

Out = TypeVar("Out", covariant=True, default=str)


@dataclass(frozen=True, slots=True, kw_only=True)
class Result(Generic[Out]):
    """How a run ended.

    Attributes:
        usage: What this run and its sub-agents used.
        usd: What they cost at list prices. `None` without the `prices` extra, or if a model has no
            known price.
        rounds: How many this run had.
        pending: The calls that wait for a decision or an answer.
        last_answer: `text` is what the model said when a limit forced it to stop.
        citations: The sources of the answer, in its order and in the API's form.
    """

    outcome: RunOutcome
    conversation: Conversation
    usage: Usage
    usd: float | None
    rounds: int
    pending: list[PendingCall]
    last_answer: bool
    citations: list[dict[str, Any]]
    _text: str = field(repr=False)
    _output: Any = field(repr=False)

    @property
    def text(self) -> str:
        """The last reply's text: the answer, or as much as came before a failure or a cancel.

        Raises `RuntimeError` if the run is paused.
        """
        if self.outcome == "paused":
            calls = ", ".join(f"{call.name} ({call.id}, {call.kind})" for call in self.pending)
            raise RuntimeError(
                f"The run is paused on {calls}. "
                "Approve, deny or answer each on result.conversation, then run it again."
            )
        return self._text

    @property
    def output(self) -> Out:
        """The validated answer: an instance of the agent's `output` type, or else the text.

        Raises `RuntimeError` if there is none.
        """
        has_last_answer = self.last_answer and self._output is not None
        if self.outcome != "answered" and not has_last_answer:
            raise RuntimeError(
                f"No output: the outcome is {self.outcome!r}, "
                f"with {len(self.text)} characters of text."
            )
        output: Out = self._output
        return output
