"""What a run reports. Events are frozen, and `to_dict()` and `to_json()` serialise them. Durations are seconds."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from ._usage import Usage

RunOutcome: TypeAlias = Literal["answered", "paused", "cancelled", "failed"]
CallOutcome: TypeAlias = Literal["ok", "error", "timeout", "interrupted", "discarded"]


@dataclass(frozen=True)
class PendingCall:
    """A call that waits for `approve` or `deny` (kind `approval`), or for `answer` (kind `external`)."""

    id: str
    name: str
    input: dict[str, Any]
    kind: Literal["approval", "external"]


class CallTiming(Struct, frozen=True, gc=False):
    """One call of a round. It began to run `start` seconds into the round, after `queued` seconds of waiting."""

    call_id: str
    name: str
    outcome: CallOutcome
    start: float
    queued: float
    duration: float


class _Event(Struct, frozen=True):
    run_id: str
    seq: int
    round: int
    time: float

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready fields. `value` and `exception` are for the application alone, and are left out."""
        fields = msgspec.structs.asdict(self)
        fields.pop("value", None)
        fields.pop("exception", None)
        if "event" in fields:
            fields["event"] = fields["event"].to_dict()
        return msgspec.to_builtins({"type": fields["type"], **fields})  # type: ignore[no-any-return]

    def to_json(self) -> str:
        return msgspec.json.encode(self.to_dict()).decode()


class RunStarted(_Event, frozen=True):
    model: str
    type: Literal["run_started"] = "run_started"


class RoundStarted(_Event, frozen=True):
    type: Literal["round_started"] = "round_started"


class RequestStarted(_Event, frozen=True):
    """One attempt at a model request."""

    model: str
    attempt: int
    type: Literal["request_started"] = "request_started"


class RequestFinished(_Event, frozen=True):
    """`model` is the one that replied. An attempt that failed has an `error` and no `stop_reason`."""

    model: str
    reply_id: str | None
    stop_reason: str | None
    usage: Usage
    duration: float
    error: str | None
    type: Literal["request_finished"] = "request_finished"


class TextDelta(_Event, frozen=True):
    text: str
    type: Literal["text_delta"] = "text_delta"


class ThinkingDelta(_Event, frozen=True):
    text: str
    type: Literal["thinking_delta"] = "thinking_delta"


class ReplyDiscarded(_Event, frozen=True):
    """Forget this round's deltas so far. `retry_in` is set when the request will be tried again."""

    reason: str
    retry_in: float | None
    type: Literal["reply_discarded"] = "reply_discarded"


class ToolStarted(_Event, frozen=True):
    call_id: str
    name: str
    input: dict[str, Any]
    type: Literal["tool_started"] = "tool_started"


class ToolProgress(_Event, frozen=True):
    call_id: str
    name: str
    data: Any
    type: Literal["tool_progress"] = "tool_progress"


class ToolFinished(_Event, frozen=True):
    """`content` is what the model gets; `value` is what the tool returned, uncut."""

    call_id: str
    name: str
    outcome: CallOutcome
    is_error: bool
    content: str | list[dict[str, Any]]
    queued: float
    duration: float
    attempts: int
    value: Any
    exception: BaseException | None
    type: Literal["tool_finished"] = "tool_finished"


class RoundFinished(_Event, frozen=True):
    """Where the round's time went: until the kept reply's `first_token`, then `streaming`, then `tool_wait`."""

    stop_reason: str | None
    duration: float
    first_token: float
    streaming: float
    tool_wait: float
    calls: tuple[CallTiming, ...]
    usage: Usage
    type: Literal["round_finished"] = "round_finished"


class HistoryCompacted(_Event, frozen=True):
    """The first `replaced` messages gave way to a summary."""

    replaced: int
    summary: str
    type: Literal["history_compacted"] = "history_compacted"


class SubagentEvent(_Event, frozen=True):
    """An event of a run that was started inside the call `call_id`."""

    call_id: str
    event: "Event"
    type: Literal["subagent_event"] = "subagent_event"


class RunPaused(_Event, frozen=True):
    pending: tuple[PendingCall, ...]
    type: Literal["run_paused"] = "run_paused"


class RunFinished(_Event, frozen=True):
    """Always the last event. `error` is the name of the exception's class."""

    outcome: RunOutcome
    usage: Usage
    duration: float
    error: str | None
    exception: BaseException | None
    type: Literal["run_finished"] = "run_finished"


Event: TypeAlias = (
    RunStarted
    | RoundStarted
    | RequestStarted
    | RequestFinished
    | TextDelta
    | ThinkingDelta
    | ReplyDiscarded
    | ToolStarted
    | ToolProgress
    | ToolFinished
    | RoundFinished
    | HistoryCompacted
    | SubagentEvent
    | RunPaused
    | RunFinished
)
