"""What a run reports.

Events are frozen, and `to_dict()` and `to_json()` serialise them. Durations are seconds. Each has
these fields besides its own:

- `type`, which is its class's name in snake case, such as `text_delta`;
- `run_id`, and `seq`, its place among that run's events, from 0;
- `round`, from 1, or 0 before the first;
- `time`, in Unix seconds.

A run, round, request or call that starts also finishes, for as long as you listen. A `read_only`
call may start before `request_finished`, and a call that never starts has no events. After a crash,
a call whose outcome is unknown has a `tool_finished` alone, with the outcome `interrupted`.

One event may hold several of the API's deltas. A block's first delta, the first after a silence, a
call's start and a reply's end never wait to be joined. A slow listener never counts against a
tool's timeout or the stream's.
"""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct

from ._usage import Usage

RunOutcome: TypeAlias = Literal["answered", "paused", "cancelled", "suspended", "failed"]
CallOutcome: TypeAlias = Literal["ok", "error", "timeout", "interrupted", "discarded", "paused"]
MissCause: TypeAlias = Literal[
    "expired",
    "model_changed",
    "system_or_tools_changed",
    "settings_changed",
    "messages_changed",
    "unknown",
]


@dataclass(frozen=True)
class PendingCall:
    """A call that waits for somebody's decision.

    One of kind `approval` waits for `approve`, and the other kinds for `answer`. All take `deny`.

    Attributes:
        id: What a decision calls it. That is the call's id, but each question has one of its own.
        via: Whose call it is: the names of the sub-agents' tools that lead to it, outermost first.
        info: The text of a question, or the `info` of the `Deferred` that the tool has returned.
        expires_at: Its deadline, in Unix seconds.
        schema: The JSON schema of a question's answer, or of the `input` that `approve` takes.
        for_client: Its tool is one that a client has brought, and none of the agent's.
    """

    id: str
    name: str
    input: dict[str, Any]
    kind: Literal["approval", "external", "question"]
    via: tuple[str, ...] = ()
    info: Any = None
    expires_at: float | None = None
    schema: dict[str, Any] | None = None
    for_client: bool = False

    @property
    def call_id(self) -> str:
        """The id of the tool's call, as its events and the transcript have it."""
        return self.id.rpartition("-q")[0] if self.kind == "question" else self.id


class CallTiming(Struct, frozen=True, gc=False):
    """One call of a round.

    It began to run `start` seconds into the round, after `queued` seconds of waiting. A call
    from the background belongs to the round in which it ends, so its `start` is negative.
    """

    call_id: str
    name: str
    outcome: CallOutcome
    start: float
    queued: float
    duration: float


class _Event(Struct, frozen=True):
    """The fields that every event begins with.

    A frequent event that holds only strings and numbers has `gc=False`, since it is in no cycle.
    """

    run_id: str
    seq: int
    round: int
    time: float

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON, without `value` and `exception`, which may hold secrets."""
        fields = msgspec.structs.asdict(self)
        fields.pop("value", None)
        fields.pop("exception", None)
        if "event" in fields:
            fields["event"] = fields["event"].to_dict()
        return msgspec.to_builtins({"type": fields["type"], **fields})  # type: ignore[no-any-return]

    def to_json(self) -> str:
        """What `to_dict` gives, as JSON text."""
        return msgspec.json.encode(self.to_dict()).decode()


class RunStarted(_Event, frozen=True, gc=False):
    """Always the first event. `model` is the one that the agent asks first."""

    model: str
    type: Literal["run_started"] = "run_started"


class RoundStarted(_Event, frozen=True, gc=False):
    """A round begins: one reply of the model, and the calls in it."""

    type: Literal["round_started"] = "round_started"


class RequestStarted(_Event, frozen=True, gc=False):
    """An attempt at a model request is sent.

    Attributes:
        attempt: It counts from 1 for each model.
        queued: How long it has waited: at a rate limit, for a prefix to be cached, or for a
            connection.
    """

    model: str
    attempt: int
    queued: float = 0
    type: Literal["request_started"] = "request_started"


class RequestFinished(_Event, frozen=True):
    """An attempt has ended, in whatever way.

    Attributes:
        model: The model that replied, as the server names it.
        reply_id: The id of the reply's message, if one began.
        stop_reason: `None` if the attempt failed.
        usage: What this attempt used, even if it failed.
        error: Why it failed, in a few words that hold nothing private.
        request_id: The server's `request-id`, which Anthropic's support asks for.
        usd: Its cost at list prices. `None` without the `prices` extra, or with no known price.
    """

    model: str
    reply_id: str | None
    stop_reason: str | None
    usage: Usage
    duration: float
    error: str | None
    request_id: str | None = None
    usd: float | None = None
    type: Literal["request_finished"] = "request_finished"


class TextDelta(_Event, frozen=True, gc=False):
    """More of the reply's text. A later `reply_discarded` may withdraw it."""

    text: str
    type: Literal["text_delta"] = "text_delta"


class ThinkingDelta(_Event, frozen=True, gc=False):
    """More of the model's thinking. A later `reply_discarded` may withdraw it."""

    text: str
    type: Literal["thinking_delta"] = "thinking_delta"


class ToolInputDelta(_Event, frozen=True, gc=False):
    """More of a call's input, as JSON text. A later `reply_discarded` may withdraw the call."""

    call_id: str
    name: str
    text: str
    type: Literal["tool_input_delta"] = "tool_input_delta"


class ServerToolStarted(_Event, frozen=True):
    """The API begins a call of its own, such as a web search."""

    call_id: str
    name: str
    input: dict[str, Any]
    type: Literal["server_tool_started"] = "server_tool_started"


class ServerToolFinished(_Event, frozen=True):
    """The result of a server's call has come, perhaps in a later round than its start."""

    call_id: str
    name: str
    is_error: bool
    content: Any
    type: Literal["server_tool_finished"] = "server_tool_finished"


class Citation(_Event, frozen=True):
    """A source for the text that is streaming, in the API's form."""

    citation: dict[str, Any]
    type: Literal["citation"] = "citation"


class PartialOutput(_Event, frozen=True):
    """A typed answer as far as it has come. It is not final until the run has answered.

    It comes each time that the answer has grown by about 3%, and less often if that is long and
    arrives in a burst.

    Attributes:
        data: As JSON data.
        value: As the output type, once all required fields have begun, and otherwise `None`. It is
            not serialised.
    """

    data: Any
    value: Any
    type: Literal["partial_output"] = "partial_output"


class ReplyDiscarded(_Event, frozen=True):
    """Forget this round's deltas so far.

    `retry_in` is set when the request will be tried again. It is the least wait: a retry may then
    have to queue behind others.
    """

    reason: str
    retry_in: float | None
    type: Literal["reply_discarded"] = "reply_discarded"


class ToolStarted(_Event, frozen=True):
    """A call begins to run, with the `input` that the model gave it."""

    call_id: str
    name: str
    input: dict[str, Any]
    type: Literal["tool_started"] = "tool_started"


class ToolProgress(_Event, frozen=True):
    """A running call has reported `data`."""

    call_id: str
    name: str
    data: Any
    type: Literal["tool_progress"] = "tool_progress"


class ToolBackgrounded(_Event, frozen=True):
    """The round goes on without this call. Its `tool_finished` comes in a later one.

    If a summary replaces the call meanwhile, or another agent takes the conversation over, the
    model gets the result as labelled text.
    """

    call_id: str
    name: str
    type: Literal["tool_backgrounded"] = "tool_backgrounded"


class ToolFinished(_Event, frozen=True):
    """A call has ended. These events come in the order of finishing, not of calling.

    Attributes:
        outcome: `ok`, `error` or `timeout`; `discarded` if it started early and its reply was not
            kept; `interrupted` if the run was stopped; `paused` if a sub-agent inside it waits for
            somebody. In the last two cases, it may start again on a resume.
        content: What the model gets.
        queued: How long the call waited for its turn.
        attempts: How often the tool was run.
        value: What the tool returned, uncut. It is not serialised.
        exception: What the tool raised. It is not serialised.
    """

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
    """A round has ended, and this is where its time went.

    Attributes:
        queued: The time for which its requests waited to be sent.
        first_token: The rest of the time until the kept reply began.
        streaming: From then until the reply was whole.
        tool_wait: From then until the last call had ended.
    """

    stop_reason: str | None
    duration: float
    first_token: float
    streaming: float
    tool_wait: float
    calls: tuple[CallTiming, ...]
    usage: Usage
    queued: float = 0
    type: Literal["round_finished"] = "round_finished"


class CacheRefreshed(_Event, frozen=True):
    """A request with no reply has kept the history in the prompt cache, during a long call.

    It is no round, and has no request events. At a rate limit it waits its turn, and is dropped if
    that comes too late. Its fields are those of `RequestFinished`.
    """

    model: str
    usage: Usage
    duration: float
    usd: float | None
    type: Literal["cache_refreshed"] = "cache_refreshed"


class CacheMissed(_Event, frozen=True):
    """A request has paid again for `tokens` that the last one had left in the prompt cache.

    A miss after a summary, a rewind, or a pause that outlasted the cache is not reported.

    Attributes:
        cause: The likely one. `messages_changed` means that model middleware may have edited them.
        usd: What the miss has cost at list prices, if those are known.
    """

    cause: MissCause
    tokens: int
    usd: float | None
    type: Literal["cache_missed"] = "cache_missed"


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


class CallsPending(_Event, frozen=True):
    """Calls wait for somebody while others still run, so the run has not paused.

    That happens beside a call in the background, and when a tool that is not `idempotent` asks a
    question. Decide with `run.decide`. The run pauses only once nothing runs, so never while such a
    question is open.
    """

    pending: tuple[PendingCall, ...]
    type: Literal["calls_pending"] = "calls_pending"


class RunPaused(_Event, frozen=True):
    """The run stops until somebody decides on the `pending` calls."""

    pending: tuple[PendingCall, ...]
    type: Literal["run_paused"] = "run_paused"


class TurnSleeping(_Event, frozen=True):
    """Under `Runs`, the model could not be reached, and the turn is tried again later.

    Attributes:
        error: The name of the exception's class.
        retry_in: The seconds until the next try.
    """

    error: str
    retry_in: float
    type: Literal["turn_sleeping"] = "turn_sleeping"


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
    | ToolInputDelta
    | ServerToolStarted
    | ServerToolFinished
    | Citation
    | PartialOutput
    | ReplyDiscarded
    | ToolStarted
    | ToolProgress
    | ToolBackgrounded
    | ToolFinished
    | RoundFinished
    | CacheRefreshed
    | CacheMissed
    | HistoryCompacted
    | SubagentEvent
    | CallsPending
    | RunPaused
    | TurnSleeping
    | RunFinished
)
