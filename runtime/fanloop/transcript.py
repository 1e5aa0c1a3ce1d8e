"""The items of `conversation.transcript()`: what happened, for a screen.

Times are Unix seconds, and `None` where they were not recorded, as in an imported history.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

CallState: TypeAlias = Literal[
    "requested",
    "waiting",
    "started",
    "interrupted",
    "ok",
    "error",
    "timeout",
    "denied",
    "not_run",
    "unknown",
]


@dataclass(frozen=True, kw_only=True)
class UserItem:
    """The user's words.

    Attributes:
        turn: The index of the prompt that this is, or steers. `rewind` takes it.
        id: The name that the caller gave to it, if any.
    """

    type: Literal["user"] = "user"
    source: Literal["prompt", "steering"]
    text: str
    content: list[dict[str, Any]]
    turn: int
    id: str | None
    time: float | None


@dataclass(frozen=True, kw_only=True)
class ReplyItem:
    """A reply of the model, which ended at `time`. Its calls follow as items of their own."""

    type: Literal["reply"] = "reply"
    text: str
    thinking: str
    citations: list[dict[str, Any]]
    stop_reason: str | None
    duration: float | None
    time: float | None


@dataclass(frozen=True, kw_only=True)
class CallItem:
    """A call, in the state that the journal knows.

    Attributes:
        state: Without a result, a call is `requested` (queued, or read-only and running),
            `waiting` for somebody, `started`, or `interrupted` until a resume. The other states
            are final. `denied` means that somebody refused it, `not_run` that it was closed before
            it began, and `unknown` that it may have taken effect.
        waits_for: `approval`, `external` or `question`, while it waits.
        content: Its result, as the model got it.
        on_server: The API ran it, as it does a web search.
        in_background: The model went on without waiting for it.
        subagent: The transcript of what sub-agents did inside it.
        time: When it started.
    """

    type: Literal["call"] = "call"
    id: str
    name: str
    input: dict[str, Any]
    state: CallState = "requested"
    waits_for: Literal["approval", "external", "question"] | None = None
    content: str | list[dict[str, Any]] | None = None
    on_server: bool = False
    in_background: bool = False
    subagent: tuple["Item", ...] = ()
    duration: float | None = None
    time: float | None = None


@dataclass(frozen=True, kw_only=True)
class EndItem:
    """The turn ended here without an answer. `error` is the name of the exception's class."""

    type: Literal["end"] = "end"
    outcome: Literal["cancelled", "failed"]
    error: str | None
    time: float | None


Item: TypeAlias = UserItem | ReplyItem | CallItem | EndItem
