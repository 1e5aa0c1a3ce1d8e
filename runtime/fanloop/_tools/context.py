"""What a tool, its approval predicate and tool middleware know of a call."""

from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, Generic, Protocol, overload

import msgspec
from typing_extensions import TypeVar

Deps_co = TypeVar("Deps_co", covariant=True, default=object)
Answer = TypeVar("Answer")


class ToolSelector(Protocol):
    """Changes the tools of one conversation."""

    def add(self, given: Iterable[Any]) -> None: ...

    def remove(self, given: Iterable[Any]) -> None: ...


class Context(Generic[Deps_co]):
    """A tool gets this through a parameter of this type, which the model does not see.

    To call a tool directly, as in a unit test, pass `Context(deps)`. Put the parameter first, and
    mypy checks its type against the run's `deps`.

    Attributes:
        deps: What was passed to `run` or `stream`.
        call_id: The same after a resume, so it serves as an idempotency key.
        conversation_id: The conversation's id in its store, or `None` without one. In a sub-agent,
            it is that of the conversation above, through which its calls are answered.
        memory: A dict that all calls of one conversation share, for state under a key of the
            tool's own. It is not stored, so it is empty again when the conversation is loaded.
        reply_number: Equal for the calls of one reply, none of which has seen another's result.
            Like `memory`, it starts afresh when the conversation is loaded.
    """

    __slots__ = (
        "_ask",
        "_report",
        "_tools",
        "call_id",
        "conversation_id",
        "deps",
        "memory",
        "reply_number",
    )

    def __init__(
        self,
        deps: Deps_co,
        call_id: str = "call",
        report: Callable[[Any], object] | None = None,
        memory: dict[Hashable, Any] | None = None,
        reply_number: int | None = None,
        ask: Callable[[str, Any, float | None], Awaitable[Any]] | None = None,
        tools: ToolSelector | None = None,
        conversation_id: str | None = None,
    ) -> None:
        self.deps = deps
        self.call_id = call_id
        self.conversation_id = conversation_id
        self.memory = {} if memory is None else memory
        self.reply_number = reply_number
        self._report = report
        self._ask = ask
        self._tools = tools

    @overload
    async def ask(self, question: str, *, expires_after: float | None = None) -> str: ...
    @overload
    async def ask(
        self, question: str, type: type[Answer], *, expires_after: float | None = None
    ) -> Answer: ...
    @overload
    async def ask(self, question: str, type: Any, *, expires_after: float | None = None) -> Any: ...
    async def ask(
        self, question: str, type: Any = str, *, expires_after: float | None = None
    ) -> Any:
        """Ask a person, and return the answer as a `type`.

        An `idempotent` or `read_only` tool ends here and its run pauses. It is run again once the
        answer has come, and gets that when it asks in the same words. Any other tool keeps its run
        waiting, and that time does not count towards its timeout. The timeout of a call above it
        and `Budget(seconds=...)` run on. If a shutdown outlasts its grace, the outcome is unknown.

        An answer that fits the schema but that pydantic refuses, such as a date that does not
        exist, has the question asked again.

        Raises `ToolError` if the question is denied, or has no answer after `expires_after` s.
        In the second case, its `__cause__` is a `TimeoutError`.
        """
        if self._ask is None:
            raise RuntimeError("Only a tool that an agent has called can ask.")
        return await self._ask(question, type, expires_after)

    def add_tools(self, *tools: Any) -> None:
        """Give the model more tools, as `Run.add_tools` does. It works from any thread.

        In a sub-agent, it changes that sub-agent's conversation.
        """
        if self._tools:
            self._tools.add(tools)

    def remove_tools(self, *tools: Any) -> None:
        """Take tools away, as `Run.remove_tools` does. It works from any thread."""
        if self._tools:
            self._tools.remove(tools)

    def progress(self, data: Any) -> None:
        """Emit `tool_progress`.

        It never blocks, works from any thread, and keeps the latest 32 when the consumer lags.
        """
        if self._report:
            self._report(data)


class Call(msgspec.Struct, frozen=True):
    """One call of a tool.

    Attributes:
        input: A copy of the model's arguments. An approval predicate gets them as the tool would,
            with enums, models and defaults.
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
