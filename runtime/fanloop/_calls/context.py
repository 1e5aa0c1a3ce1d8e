"""What a tool, its approval predicate and tool middleware know of a call."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic

import msgspec
from typing_extensions import TypeVar

Deps_co = TypeVar("Deps_co", covariant=True, default=object)


class Context(Generic[Deps_co]):
    """A tool gets this through a parameter of this type, which the model does not see.

    `call_id` is the same after a resume, so it serves as an idempotency key. To call a tool directly, as in a unit
    test, pass `Context(deps)`.
    """

    __slots__ = ("_report", "call_id", "deps")

    def __init__(
        self, deps: Deps_co, call_id: str = "call", report: Callable[[Any], object] | None = None
    ) -> None:
        self.deps, self.call_id, self._report = deps, call_id, report

    def progress(self, data: Any) -> None:
        """Emit `tool_progress`. It never blocks, works from any thread, and keeps the latest when the consumer lags."""
        if self._report:
            self._report(data)


class Call(msgspec.Struct, frozen=True):
    """One call of a tool. `input` is a copy of the model's arguments."""

    id: str
    name: str
    input: dict[str, Any]
    run_id: str
    deps: Any

    def replace(self, **changes: Any) -> "Call":
        return msgspec.structs.replace(self, **changes)


ToolNext = Callable[[Call], Awaitable[Any]]
ToolMiddleware = Callable[[Call, ToolNext], Awaitable[Any]]
