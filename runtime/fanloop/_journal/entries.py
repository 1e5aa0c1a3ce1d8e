"""The journal's entries. This is the stored format, which docs/format.md describes.

A change here needs a new version. Each version only adds to the last, so the entries of all decode
with these types. `at` is Unix time, and 0 where version 1 did not record it.
"""

import math
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from .._usage import Usage
from .content import Block, Content, Message

VERSION = 3

WaitsFor: TypeAlias = Literal["approval", "external", "question"]
Failure: TypeAlias = Literal["error", "timeout", "denied", "not_run", "unknown"]


class _Entry(
    Struct, frozen=True, tag=str.lower, omit_defaults=True, forbid_unknown_fields=True, gc=False
):
    """An entry holds only data and is in no cycle, so the garbage collector need not walk it."""


class Input(_Entry, frozen=True):
    """Blocks for the model. A prompt begins a turn. `id` is the caller's name for it."""

    content: list[Block]
    source: Literal["prompt", "steering", "runtime"]
    at: float = 0
    id: str | None = None


class Steering(_Entry, frozen=True):
    """The user's words, sent while a request may be in flight. They wait for a `Delivery`."""

    content: list[Block]
    at: float = 0
    id: str | None = None


class Delivery(_Entry, frozen=True):
    """What has waited for a moment between two requests now joins the history."""


class Reply(_Entry, frozen=True):
    """The model's blocks. Each `tool_use` among them opens a call.

    Attributes:
        usage: Version 1 counted spending here. Now each request has a `Spent`.
        setup: A hash of the system prompt and the tools.
        problems: Why a call's input was unusable, by the call's id.
        tools: The request's `tools`, where later requests must repeat them and could not know them.
        repeats_tools: In place of `tools`, if those are the last that a reply has recorded.
        tool_changes: The blocks of a system message with which the request ended.
    """

    content: list[Block]
    stop_reason: str
    usage: Usage | None = None
    setup: str = ""
    container: dict[str, Any] | None = None
    problems: dict[str, str] = {}
    at: float = 0
    tools: list[dict[str, Any]] | None = None
    repeats_tools: bool = False
    tool_changes: tuple[Block, ...] = ()


Choice: TypeAlias = bool | str
"""Whether the model gets the tool of some name, or the key of an added function of that name."""


class Selection(_Entry, frozen=True):
    """Code has added tools to the conversation, or removed them. Other names stay as they were."""

    choices: dict[str, Choice]


class ClientTools(_Entry, frozen=True):
    """The tools that a client answers, until the next prompt. `None` repeats the last ones."""

    definitions: list[dict[str, Any]] | None = None


class ServerStarted(_Entry, frozen=True):
    """The server runs a tool with side effects, for a reply that is still streaming."""

    tool: str


class Lost(_Entry, frozen=True):
    """The server ran these tools for a reply that is not in the history. `note` tells the model."""

    tools: list[str]
    note: list[Block]


class Spent(_Entry, frozen=True):
    """The cost of one request.

    Attributes:
        call_id: The call inside which a sub-agent made the request, if one did.
        refresh: The request only kept the prompt cache warm.
        queued: Seconds for which it waited to be sent, as at a rate limit.
        error: Why it gave no reply, if it gave none.
        summed: `usage` counts the input more than once, so it does not tell the history's size.
    """

    usage: Usage
    usd: float | None = None
    model: str = ""
    request_id: str | None = None
    call_id: str | None = None
    duration: float = 0
    at: float = 0
    refresh: bool = False
    queued: float = 0
    error: str | None = None
    summed: bool = False


class Worked(_Entry, frozen=True):
    """Seconds of work since the last such entry, for a time budget."""

    seconds: float


class Waiting(_Entry, frozen=True):
    """The call waits for somebody.

    Attributes:
        info: A question's text, or what a tool has said of the job that it handed off.
        default: The call's result once `expires_at` has come. Without one, that is an error.
        schema: Of a question's answer, or of the arguments that an approval may give.
        for_client: Its tool is one of the `ClientTools`.
        tool: A hash of its tool's definition, if the call has not run and that is not the agent's.
    """

    id: str
    kind: WaitsFor
    at: float = 0
    info: Any = None
    expires_at: float | None = None
    default: Content | None = None
    schema: dict[str, Any] | None = None
    for_client: bool = False
    tool: str | None = None


class Verdict(_Entry, frozen=True, tag="decision"):
    """The call was approved, or denied. A denial is followed by its `CallResult`.

    Attributes:
        input: The arguments that it runs with, in place of the model's.
    """

    id: str
    approved: bool
    at: float = 0
    by: str | None = None
    input: dict[str, Any] | None = None


class Answered(_Entry, frozen=True):
    """The call's question has its answer, or else a `refusal` that says why it gets none.

    Attributes:
        early: There was no question. `value` is the call's result, should its tool defer that.
    """

    id: str
    value: Any = None
    refusal: str | None = None
    at: float = 0
    by: str | None = None
    expired: bool = False
    early: bool = False


class Started(_Entry, frozen=True):
    """From here on, the call may have had its side effect.

    Attributes:
        repeatable: Its tool promised that running it again is safe. A later release of the tool
            cannot make that promise for this call. Versions 1 and 2 did not record it.
    """

    id: str
    at: float = 0
    repeatable: bool | None = None


class Backgrounded(_Entry, frozen=True):
    """The model is told that the call is still running. Its `CallResult` joins a later request."""

    id: str
    content: str


class Suspended(_Entry, frozen=True):
    """The run was stopped, and a resume will run this call.

    Attributes:
        content: Its result, should a new prompt come instead.
        unstarted: It never began, in spite of its `Started`.
    """

    id: str
    content: str
    unstarted: bool = False


class CallResult(_Entry, frozen=True, tag="result"):
    """Closes the call.

    Attributes:
        failure: The kind of error, where it is more than that of the tool.
        by: Who answered or denied it.
        expired: Its wait reached its deadline.
    """

    id: str
    content: Content
    is_error: bool = False
    failure: Failure = "error"
    duration: float = 0
    at: float = 0
    by: str | None = None
    expired: bool = False


class Nested(_Entry, frozen=True):
    """An entry of a sub-agent's journal. `key` tells apart the sub-agents of the call `id`."""

    id: str
    key: str
    entry: "Entry"


class Restart(_Entry, frozen=True):
    """The history now begins with `messages` in place of the first `replaced`.

    The rest lose their signed thinking, which is bound to all that came before it.
    """

    reason: Literal["import", "compaction", "setup", "unfinished", "withdrawn"]
    messages: list[Message] = []
    replaced: int = 0


class Revision(_Entry, frozen=True):
    """What was turned down, or would be, is taken out or put another way.

    `messages` has the new content of each message that changes, by its index. One that is left
    empty goes.
    """

    reason: Literal["withdrawn", "rejected", "thinking", "container", "background"]
    messages: dict[int, list[Block]] = {}


class Rewind(_Entry, frozen=True):
    """Back to before the prompt with this index.

    Attributes:
        note: It goes ahead of the next prompt.
        withdraws: The turn was turned down, so not even its calls' inputs may be quoted later.
    """

    prompt: int
    note: list[Block] = []
    withdraws: bool = False


class Ended(_Entry, frozen=True):
    """The run ended before its turn did. `error` names an exception, and `message` is its text."""

    outcome: Literal["cancelled", "failed"]
    error: str | None = None
    at: float = 0
    message: str | None = None


class Resumed(_Entry, frozen=True):
    """A turn that had ended goes on."""


class Queued(_Entry, frozen=True):
    """A prompt that waits for the turn to end. The `Input` with its `id` begins its own turn.

    Attributes:
        queue, priority, tenant: Those of its turn, under `Runs`.
        interrupts: It has cancelled the turn, and goes ahead of the prompts that did not.
    """

    content: list[Block]
    id: str
    queue: str
    priority: int = 0
    tenant: str = ""
    interrupts: bool = False
    at: float = 0


class Waited(_Entry, frozen=True):
    """The turn was due for `seconds`, until a worker took it at `at`."""

    seconds: float
    at: float


class Slept(_Entry, frozen=True):
    """From `at`, the turn sleeps for up to `seconds`, since its model could not be reached."""

    error: str
    message: str
    seconds: float
    at: float


Entry: TypeAlias = (
    Input
    | Steering
    | Delivery
    | Reply
    | Selection
    | ClientTools
    | ServerStarted
    | Lost
    | Spent
    | Worked
    | Waiting
    | Verdict
    | Answered
    | Started
    | Backgrounded
    | Suspended
    | CallResult
    | Nested
    | Restart
    | Revision
    | Rewind
    | Ended
    | Resumed
    | Queued
    | Waited
    | Slept
)


def unnest(entry: Entry) -> tuple[tuple[str, ...], Entry]:
    """The ids of the calls that an entry stands in, outermost first, and the entry itself."""
    path: tuple[str, ...] = ()
    while isinstance(entry, Nested):
        path += (entry.id,)
        entry = entry.entry
    return path, entry


def calls_in(entries: Iterable[Entry]) -> set[str]:
    """The ids of the calls that some decisions or expiries concern, and of the calls above them."""
    ids: set[str] = set()
    for path, entry in map(unnest, entries):
        if isinstance(entry, Verdict | Answered | CallResult):
            ids.update(path, [entry.id])
    return ids


def deadline(now: float, seconds: float | None) -> float | None:
    """The `expires_at` of a wait that begins now. JSON has no infinity."""
    return None if seconds is None or seconds == math.inf else now + seconds


def check_input_id(id: object, name: str) -> None:
    """Raise for an id that an entry could not be read back with. `name` begins the message."""
    if not isinstance(id, str | None):
        raise TypeError(f"{name} takes a str, not {type(id).__name__}.")
    if id and not id.isprintable():
        raise ValueError(f"{name} takes printable text, not {id[:50]!r}.")
