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


SpanKind: TypeAlias = Literal[
    "busy",
    "queue",
    "admission",
    "request",
    "refresh",
    "retry",
    "sleep",
    "failure",
]


@dataclass(frozen=True, kw_only=True)
class Span:
    """A stretch of a turn's time, from `time` on, that went to something other than its calls.

    Attributes:
        kind: The turn waited while its conversation was `busy`, in the `queue` for a worker, or for
            `admission` at a rate limit. It made an attempt at a `request`, or a `refresh` of the
            prompt cache. It waited for a `retry`, or took a `sleep` through an outage. A `failure`
            is the moment when it failed, and stays when the turn is resumed.
        duration: For a sleep that has not ended, how long it is to last.
        error: Why an attempt or the turn failed, or why the turn slept. `message` has the words.
        usd: What a request cost, or `None` if its price is not known.
    """

    kind: SpanKind
    time: float
    duration: float
    error: str | None = None
    message: str | None = None
    usd: float | None = 0.0


@dataclass(frozen=True, kw_only=True)
class CallWait:
    """The time for which a call waited for a person or a job, from `time` on.

    Attributes:
        kind: As `PendingCall.kind`.
        duration: `None` while it lasts.
        by: Who decided or answered, if they were named.
    """

    kind: str
    time: float
    duration: float | None = None
    by: str | None = None


@dataclass(frozen=True, kw_only=True)
class UserItem:
    """The user's words.

    Attributes:
        turn: The index of the prompt that this is, or steers. `rewind` takes it.
        id: The name that the caller gave to it, if any.
        spans: For a prompt, where the time of its turn went, in order. Calls have their own times.
    """

    type: Literal["user"] = "user"
    source: Literal["prompt", "steering"]
    text: str
    content: list[dict[str, Any]]
    turn: int
    id: str | None
    time: float | None
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ReplyItem:
    """A reply of the model, which ended at `time`. Its calls follow as items of their own.

    Attributes:
        usd: What the turn's requests have cost since its last reply, or `None` if that is unknown.
    """

    type: Literal["reply"] = "reply"
    text: str
    thinking: str
    citations: list[dict[str, Any]]
    stop_reason: str | None
    duration: float | None
    time: float | None
    usd: float | None = None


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
        waits: Each time that it waited for somebody.
        usd: What its sub-agents have cost, or `None` if that is unknown.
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
    waits: tuple[CallWait, ...] = ()
    usd: float | None = 0.0


@dataclass(frozen=True, kw_only=True)
class EndItem:
    """The turn ended here without an answer. `error` names the exception's class.

    Attributes:
        message: The exception's own words, which were not written for an end user.
    """

    type: Literal["end"] = "end"
    outcome: Literal["cancelled", "failed"]
    error: str | None
    time: float | None
    message: str | None = None


Item: TypeAlias = UserItem | ReplyItem | CallItem | EndItem
