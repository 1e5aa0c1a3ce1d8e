"""Tool definitions."""

import copy
import inspect
import re
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    Unpack,
    overload,
)

from typing_extensions import TypeVar

from .._conversation.content import plain
from .._settings import require_at_least
from .context import Call, Context
from .sdk_tools import SdkTool, adapt
from .signature import innermost, read_signature

Deps = TypeVar("Deps", contravariant=True, default=object)
Function = TypeVar("Function", covariant=True, bound=Callable[..., Any], default=Callable[..., Any])
D = TypeVar("D")
R = TypeVar("R")
P = ParamSpec("P")

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


class ToolOptions(TypedDict, total=False):
    timeout: float | None
    read_only: bool
    idempotent: bool
    exclusive: bool
    group: Hashable | None
    limit: int | None
    retries: int
    approval: bool | Callable[[Call], bool]
    external: bool
    params: Mapping[str, Any] | None


class _Definition(ToolOptions, total=False):
    name: str | None
    description: str | None
    schema: Mapping[str, Any] | None


class Tool(Generic[Deps, Function]):
    """A function that the model may call. Make one with `@tool`; it can still be called directly."""

    def __init__(
        self,
        function: Function,
        *,
        name: str | None = None,
        description: str | None = None,
        schema: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        exclusive: bool = False,
        group: Hashable | None = None,
        limit: int | None = None,
        retries: int = 0,
        approval: bool | Callable[[Call], bool] = False,
        external: bool = False,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        given: dict[str, Any] = {}
        original: Any = function
        if isinstance(inner := inspect.unwrap(getattr(function, "func", function)), Tool):
            raise TypeError(
                f"{inner.name!r} is a tool already. Put @tool outermost, or wrap its `.function`."
            )
        if hasattr(function, "to_dict") and hasattr(function, "call"):
            function, given = adapt(function)  # type: ignore[assignment]
            exclusive |= (
                "input_schema" not in given
            )  # built-in tools, such as memory, expect to run in order
        elif not callable(function):
            raise TypeError(
                f"A tool is a function, an SDK tool or a server tool's dict, not {function!r}. Unpack a list with *, "
                "use agent.as_tool(...) for an agent, and server.tools for an MCP server."
            )
        source = innermost(function)
        if __name__ in repr(getattr(source, "__annotations__", {}).get("return")):
            raise TypeError(
                f"{source.__name__} makes tools, and is none itself. Call it: {source.__name__}(...)."
            )
        self.name: str = name or given.get("name") or getattr(source, "__name__", "")
        if self.name == "__call__":
            self.name = type(function).__name__
        check_name(self.name)
        require_at_least(0.001, timeout=timeout)
        require_at_least(1, limit=limit)
        require_at_least(0, retries=retries)
        if retries and not (idempotent or read_only):
            raise ValueError(
                f"Tool {self.name!r} has retries, which could repeat a side effect. Set idempotent=True."
            )
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise TypeError(
                f"Tool {self.name!r} is a generator. Return its result, and report with ctx.progress()."
            )
        if inspect.iscoroutinefunction(approval):
            raise TypeError(f"The approval predicate of tool {self.name!r} must be a plain `def`.")

        self.function = function
        self.timeout, self.limit, self.retries = timeout, limit, retries
        self.read_only, self.idempotent, self.exclusive = (
            read_only,
            idempotent or read_only,
            exclusive,
        )
        self.group = group
        self.approval, self.external = approval, external
        self.__doc__ = source.__doc__
        self._is_async = inspect.iscoroutinefunction(source)
        self._signature = read_signature(function, self.name, raw=schema is not None or bool(given))
        # An SDK tool checks its input itself, too late for a predicate.
        behind = getattr(original, "func", None) if given and callable(approval) else None
        self._judged = read_signature(behind, self.name, raw=False) if behind else self._signature
        self._needs_deps = self._signature.needs_deps
        self._origin = self  # shared with bound copies, so that they share `limit`
        self._models: tuple[str, ...] = ()  # of a sub-agent, for a money budget to check
        if not given:
            given = {"description": self._signature.description}
            given["input_schema"] = self._signature.schema if schema is None else schema
        given |= {
            "name": self.name,
            **({"description": description} if description else {}),
            **(params or {}),
        }
        self.definition: dict[str, Any] = plain(
            {key: value for key, value in given.items() if value != ""}
        )

    @property
    def __call__(self) -> Function:
        return self.function

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[Deps]":
        if instance is None or not self._signature.needs_self:
            return self
        bound: Tool[Deps] = copy.copy(self)
        bound.function = partial(self.function, instance)
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def check_name(name: object) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name a tool. Use 1 to 128 of a-z, A-Z, 0-9, _ and -: tool(f, name='...')."
        )


class _Plain(Protocol):
    """A function or method. `Callable` would also match a `Tool`, and so turn off the check of deps."""

    @property
    def __name__(self) -> str: ...


ToolLike: TypeAlias = Tool[D] | _Plain | partial[Any] | SdkTool | Mapping[str, Any]


# mypy infers a mixed list of tools as `list[object]`, and so loses their deps, unless one item's type is a union.
# These two exist only to make `Tool` such a union.
class _Tool(Tool[Deps, Function]): ...


class _Twin(Tool[Deps, Function]): ...


Made: TypeAlias = _Tool[Deps, Function] | _Twin[Deps, Function]


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[Concatenate[Context[D], P], R], /
    ) -> Made[D, Callable[Concatenate[Context[D], P], R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Made[object, Callable[P, R]]: ...


@overload
def tool(
    function: Callable[Concatenate[Context[D], P], R], /, **options: Unpack[_Definition]
) -> Made[D, Callable[Concatenate[Context[D], P], R]]: ...
@overload
def tool(
    function: Callable[P, R], /, **options: Unpack[_Definition]
) -> Made[object, Callable[P, R]]: ...
@overload
def tool(function: SdkTool, /, **options: Unpack[_Definition]) -> Made: ...
@overload
def tool(**options: Unpack[_Definition]) -> _Decorator: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a tool of a function. Its schema comes from the signature and the docstring.

    A tool that declares nothing is taken to have side effects. docs/tools.md describes the options.
    """
    return partial(Tool, **options) if function is None else Tool(function, **options)
