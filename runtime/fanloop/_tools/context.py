"""What a tool, its approval predicate and tool middleware know of a call."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Any, Generic

import msgspec
from typing_extensions import TypeVar

Deps_co = TypeVar("Deps_co", covariant=True, default=object)


class Context(Generic[Deps_co]):
    """A tool gets this through a parameter of this type, which the model does not see.

    To call a tool directly, as in a unit test, pass `Context(deps)`.

    Attributes:
        deps: What was passed to `run` or `stream`.
        call_id: The same after a resume, so it serves as an idempotency key.
        memory: A dict that all calls of one conversation share, for state under a key of the
            tool's own. It is not stored, so it is empty again when the conversation is loaded.
        reply_number: Equal for the calls of one reply, none of which has seen another's result.
            Like `memory`, it starts afresh when the conversation is loaded.
    """

    __slots__ = ("_report", "call_id", "deps", "memory", "reply_number")

    def __init__(
        self,
        deps: Deps_co,
        call_id: str = "call",
        report: Callable[[Any], object] | None = None,
        memory: dict[Hashable, Any] | None = None,
        reply_number: int | None = None,
    ) -> None:
        self.deps = deps
        self.call_id = call_id
        self.memory = {} if memory is None else memory
        self.reply_number = reply_number
        self._report = report

    def progress(self, data: Any) -> None:
        """Emit `tool_progress`.

        It never blocks, works from any thread, and keeps the latest when the consumer lags.
        """
        if self._report:
            self._report(data)


class Call(msgspec.Struct, frozen=True):
    """One call of a tool.

    Attributes:
        input: A copy of the model's arguments.
        toolset: The family of the SDK's toolset, such as `browser`, if `name` is a member of one.
    """

    id: str
    name: str
    input: dict[str, Any]
    run_id: str
    deps: Any
    toolset: str | None = None

    def replace(self, **changes: Any) -> "Call":
        """A copy with some fields changed."""
        return msgspec.structs.replace(self, **changes)


ToolNext = Callable[[Call], Awaitable[Any]]
ToolMiddleware = Callable[[Call, ToolNext], Awaitable[Any]]
