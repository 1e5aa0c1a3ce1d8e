"""`Tool` and `@tool`: a function, how the model is told of it, and the rules for running it."""

import copy
import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import (
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeGuard,
    Unpack,
    overload,
)

from typing_extensions import TypeVar

from .._journal.content import plain
from .._schema import tool_input
from .._schema.strict import strict_schema
from .._settings import require_at_least
from .context import Call, Context
from .sdk_tools import SdkTool, as_function
from .signature import Signature, UntypedSignature, innermost, typed_signature
from .toolsets import Toolset, toolset_function

Deps = TypeVar("Deps", contravariant=True, default=object)
Function = TypeVar("Function", covariant=True, bound=Callable[..., Any], default=Callable[..., Any])
D = TypeVar("D")
R = TypeVar("R")
P = ParamSpec("P")

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


class ToolOptions(TypedDict, total=False):
    """The options of `Tool` that also apply to a sub-agent or to all of a server's tools."""

    timeout: float | None
    background_after: float | None
    overlap_in_background: bool
    read_only: bool
    idempotent: bool
    exclusive: bool
    group: Hashable | None
    limit: int | None
    retries: int
    approval: bool | Callable[[Call], bool]
    external: bool
    expires_after: float | None
    hidden: bool
    params: Mapping[str, Any] | None


class _AllOptions(ToolOptions, total=False):
    """The keywords of `Tool`."""

    name: str | None
    description: str | None
    schema: Mapping[str, Any] | None


class Tool(Generic[Deps, Function]):
    """A function that the model may call. Make one with `@tool`; it can still be called directly.

    A tool holds no state of a run, so agents and runs can share it. A definition that the API
    would refuse raises `TypeError` or `ValueError` here, and never reaches a request.

    The model sees the docstring's opening text and the descriptions of the parameters, but no other
    section, nor what a partial has bound. An argument's name is 1 to 64 of `a-z`, `A-Z`, `0-9`,
    `_`, `.` and `-`. A sync function runs with the run's context variables, in a thread that is
    counted apart from the application's own pool.

    The `close` of an SDK tool is never called. Runs that share a toolset take turns, one reply at a
    time, and other tools overlap its actions.

    Args:
        function: A function, method, partial or callable object, or an SDK tool or toolset.
        name: Instead of the function's name.
        description: Instead of the docstring's prose.
        schema: A JSON schema instead of the signature. The function gets the arguments as
            keywords, unchecked unless the tool is strict. It is converted to draft 2020-12. The API
            allows no `anyOf`, `oneOf` or `allOf` at the top level, so their properties are listed
            together, and the rule moves into the description.
        timeout: Seconds for one attempt, instead of the agent's `tool_timeout`. Time in a queue
            does not count, nor does a wait for somebody.
        background_after: Seconds for which a round waits for a call. The model then goes on, and
            gets the result later. A reply that ends the turn before then is not the answer: the run
            waits for the result, and asks again.
        overlap_in_background: A call in the background holds back no call of a later reply, even
            if one of the two is exclusive. It cannot be combined with `group`.
        read_only: It has no side effects, so it may start while the reply still streams. It waits
            if it has `approval` or `external`, if an earlier call of the reply could not, or if
            model middleware judges replies. Should the reply break off, the call is cancelled, and
            may run again for the next attempt. It implies `idempotent`.
        idempotent: Running it twice does no harm, so it may be retried, and run again on resume.
            A call runs again only if its tool made this promise when it began, and still does.
        exclusive: It overlaps no other call of its group. It also waits for an earlier call that
            is pending, and holds back later calls while it is pending itself.
        group: The calls among which `exclusive` holds. By default, that is all of them. It is any
            hashable value. A group's exclusive calls also take turns across a run's sub-agents.
        limit: The most calls at once, across all runs of an event loop. A call lends its slot to
            calls of the same tool beneath it, so that sub-agents cannot deadlock.
        retries: Further attempts after a timeout, or an exception other than `ToolError`.
        approval: Whether a call waits for a person, or a function that decides for each call.
            That runs in a thread, once the reply has ended. Nobody is asked about a call whose
            arguments are invalid.
        external: The run pauses, and the result is supplied from outside.
        expires_after: Seconds for which a call waits for its approval, or for its external result.
            A tool with both gets the full time for each. A run of `Runs` that is still working ends
            any wait half a second late, so that a decision on its way still counts.
        hidden: The model gets it only once `add_tools` has added it to the conversation.
        params: Further fields of the definition, such as `{"strict": True}`. For the API, a
            strict schema's objects are closed and its bounds become descriptions. The arguments are
            still checked here against the whole schema.

    Attributes:
        definition: The tool's entry in a request's `tools`.
        subagent_tools: The tools of the agent behind it, if `Agent.as_tool` made it.
    """

    def __init__(
        self,
        function: Function,
        *,
        name: str | None = None,
        description: str | None = None,
        schema: Mapping[str, Any] | None = None,
        timeout: float | None = None,
        background_after: float | None = None,
        overlap_in_background: bool = False,
        read_only: bool = False,
        idempotent: bool = False,
        exclusive: bool = False,
        group: Hashable | None = None,
        limit: int | None = None,
        retries: int = 0,
        approval: bool | Callable[[Call], bool] = False,
        external: bool = False,
        expires_after: float | None = None,
        hidden: bool = False,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        _refuse_non_tools(function)
        self._given: object = function
        definition: dict[str, Any] = {}
        sdk_tool = None
        self.toolset = function if _is_toolset(function) else None
        if self.toolset:
            definition = dict(self.toolset.to_dict())
            function = toolset_function(self.toolset)  # type: ignore[assignment]
            name = self.toolset.toolset_name
            exclusive = True
            group = self.toolset
        elif _is_sdk_tool(function):
            sdk_tool = function
            definition = dict(sdk_tool.to_dict())
            function = as_function(sdk_tool)  # type: ignore[assignment]
            if "input_schema" not in definition:
                exclusive = True  # Built-in tools, such as memory, expect to run in order.
        source = innermost(function)

        self.name: str = name or definition.get("name") or _name_of(function)
        check_name(self.name)
        require_at_least(0.001, timeout=timeout)
        require_at_least(1, limit=limit)
        require_at_least(0, retries=retries, background_after=background_after)
        require_at_least(0, expires_after=expires_after)
        if external and timeout is not None and not callable(approval):
            raise ValueError(
                f"Tool {self.name!r} is external, so it never runs and would ignore its timeout. "
                "Give its wait a deadline with expires_after."
            )
        if expires_after is not None and not (approval or external):
            raise ValueError(
                f"Tool {self.name!r} has expires_after, but neither approval nor external. Use "
                "timeout, or give expires_after to the Deferred or the ctx.ask() that waits."
            )
        if background_after is not None and definition and "input_schema" not in definition:
            raise ValueError(
                f"Tool {self.name!r} is built into the API, which lets only custom tools go to the "
                "background. Leave background_after out."
            )
        if overlap_in_background and group is not None:
            raise ValueError(f"Tool {self.name!r} cannot have overlap_in_background and a group.")
        if retries and not (idempotent or read_only):
            raise ValueError(
                f"Tool {self.name!r} has retries, which could repeat a side effect. "
                "Set idempotent=True."
            )
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise TypeError(
                f"Tool {self.name!r} is a generator. "
                "Return its result, and report with ctx.progress()."
            )
        if inspect.iscoroutinefunction(approval):
            raise TypeError(f"The approval predicate of tool {self.name!r} must be a plain `def`.")

        self.function = function
        self.timeout = timeout
        self.background_after = background_after
        self.overlap_in_background = overlap_in_background
        self.read_only = read_only
        self.idempotent = idempotent or read_only
        self.exclusive = exclusive
        self.group = group
        self.limit = limit
        self.retries = retries
        self.approval = approval
        self.external = external
        self.expires_after = expires_after
        self.hidden = hidden
        self.__doc__ = source.__doc__

        overrides: dict[str, Any] = {} if self.toolset else {"name": self.name}
        if description:
            overrides["description"] = description
        overrides.update(params or {})
        if not definition and schema is None:
            self.signature, self.definition = _define_from_annotations(function, overrides)
        else:
            if schema is not None:
                definition["input_schema"] = schema
            self.signature, self.definition = _define_from_schema(function, definition | overrides)

        # What an approval predicate sees. An SDK tool converts its input itself, too late for that.
        self.judged_signature = self.signature
        if callable(approval) and hasattr(sdk_tool, "func"):
            self.judged_signature = typed_signature(sdk_tool.func, self.name)  # type: ignore[union-attr]
        self.is_async = inspect.iscoroutinefunction(source)
        self.needs_deps = self.signature.needs_deps
        self.origin = self  # Bound copies keep this, so that they share `limit`.
        self.subagent_models: tuple[str, ...] = ()  # For a money budget to check.
        self.subagent_tools: Sequence[Tool[Any]] = ()
        self.is_from_client = False

    def bind(
        self, call: Call, context: Callable[[], Context[Any]]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments with which `function` serves a call. Raises `ToolError` for wrong input."""
        return ([call], {}) if self.toolset else self.signature.bind(call.input, context)

    def is_made_of(self, given: object) -> bool:
        """Whether `given` is the function or the SDK's tool behind it, or this same bound tool."""
        if not isinstance(given, Tool):
            return self._given == given
        mine, theirs = (getattr(each.function, "args", ()) for each in (self, given))
        return given.origin is self.origin and list(map(id, mine)) == list(map(id, theirs))

    @property
    def is_subagent(self) -> bool:
        """Whether `Agent.as_tool` made it. All that it does is then in its own journal."""
        return bool(self.subagent_models)

    @property
    def is_gated(self) -> bool:
        """Whether a call may have to wait for somebody."""
        return bool(self.approval or self.external)

    @property
    def is_resumable(self) -> bool:
        """Whether a call that was cut short can run again without repeating a side effect."""
        return self.idempotent or self.is_subagent

    @property
    def __call__(self) -> Function:
        """The function itself, so that a direct call keeps its signature for type checkers."""
        return self.function

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[Deps]":
        """Binds a decorated method to its instance."""
        if instance is None or not self.signature.needs_self:
            return self
        bound: Tool[Deps] = copy.copy(self)
        bound.function = partial(self.function, instance)
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


def check_name(name: object) -> None:
    """Raises `ValueError` for a tool name that the API refuses."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"{name!r} cannot name a tool. "
            "Use 1 to 128 of a-z, A-Z, 0-9, _ and -: tool(f, name='...')."
        )


def _is_toolset(given: object) -> TypeGuard[Toolset]:
    return hasattr(given, "toolset_name") and hasattr(given, "tool_result")


def _is_sdk_tool(given: object) -> TypeGuard[SdkTool]:
    return hasattr(given, "to_dict") and hasattr(given, "call")


def _refuse_non_tools(given: Any) -> None:
    """Names the fix for the things that get passed as a tool by mistake."""
    wrapped = inspect.unwrap(getattr(given, "func", given))
    if isinstance(wrapped, Tool):
        raise TypeError(
            f"{wrapped.name!r} is a tool already. Put @tool outermost, or wrap its `.function`."
        )
    if _is_sdk_tool(given):
        return
    if not callable(given):
        raise TypeError(
            f"A tool is a function, an SDK tool or a server tool's dict, not {given!r}. Unpack a "
            "list with *, and use agent.as_tool(...) for an agent."
        )
    source = innermost(given)
    returns = getattr(source, "__annotations__", {}).get("return")
    if __name__ in repr(returns):  # It returns one of this module's types, or a list of them.
        raise TypeError(
            f"{source.__name__} makes tools, and is none itself. Call it: {source.__name__}(...)."
        )


def _name_of(function: Callable[..., Any]) -> str:
    name = getattr(innermost(function), "__name__", "")
    return type(function).__name__ if name == "__call__" else name


def _define_from_annotations(
    function: Callable[..., Any], overrides: dict[str, Any]
) -> tuple[Signature, dict[str, Any]]:
    signature = typed_signature(function, overrides["name"])
    fields = {"description": signature.description, "input_schema": signature.schema}
    return signature, _finish_definition(fields | overrides)


def _define_from_schema(
    function: Callable[..., Any], fields: dict[str, Any]
) -> tuple[Signature, dict[str, Any]]:
    check = None
    if "input_schema" in fields:  # A built-in tool has none.
        with _blaming_the_schema(fields["name"]):
            schema = tool_input.repair(plain(fields["input_schema"]))
            fields = fields | {"input_schema": tool_input.as_plain_object(schema)}
            if fields.get("strict"):
                # The API enforces only a part of the schema, and strict promises all of it.
                check = tool_input.checker(schema)
    signature = UntypedSignature(function, check)
    if "input_schema" in fields and "description" not in fields:
        fields = {"description": signature.description} | fields
    return signature, _finish_definition(fields)


def _finish_definition(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields as JSON data of the tool's own, with the schema narrowed if the tool is strict."""
    definition: dict[str, Any] = plain({key: value for key, value in fields.items() if value != ""})
    if "input_schema" in definition:
        schema = definition["input_schema"]
        with _blaming_the_schema(definition["name"]):
            tool_input.check_argument_names(schema)
            if definition.get("strict"):
                # At the top level, no `properties` is the usual way to say "no arguments".
                schema.setdefault("properties", {})
                definition["input_schema"] = strict_schema(schema, subject="its input")
    return definition


@contextmanager
def _blaming_the_schema(tool_name: str) -> Iterator[None]:
    refusal = f"Tool {tool_name!r} has a schema that the API would refuse"
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{refusal}: {error}.") from None
    except RecursionError:
        raise ValueError(f"{refusal}: it is nested too deeply, or includes itself.") from None


class _Named(Protocol):
    """A function or method. `Callable` would match a `Tool` too, and so not check its deps."""

    @property
    def __name__(self) -> str: ...


ToolLike: TypeAlias = Tool[D] | _Named | partial[Any] | SdkTool | Toolset | Mapping[str, Any]


# mypy infers a mixed list of tools as `list[object]`, and so loses their deps, unless one item's
# type is a union. These two classes are never instantiated: they make `@tool` return such a union.
class _Either(Tool[Deps, Function]): ...


class _Or(Tool[Deps, Function]): ...


Made: TypeAlias = _Either[Deps, Function] | _Or[Deps, Function]
"""A `Tool`, as type checkers see the result of `@tool`."""


class _Decorator(Protocol):
    """What `tool(**options)` returns. It takes the type of the deps from a leading `Context`."""

    @overload
    def __call__(
        self, function: Callable[Concatenate[Context[D], P], R], /
    ) -> Made[D, Callable[Concatenate[Context[D], P], R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Made[object, Callable[P, R]]: ...


@overload
def tool(
    function: Callable[Concatenate[Context[D], P], R], /, **options: Unpack[_AllOptions]
) -> Made[D, Callable[Concatenate[Context[D], P], R]]: ...
@overload
def tool(
    function: Callable[P, R], /, **options: Unpack[_AllOptions]
) -> Made[object, Callable[P, R]]: ...
@overload
def tool(function: SdkTool | Toolset, /, **options: Unpack[_AllOptions]) -> Made: ...
@overload
def tool(**options: Unpack[_AllOptions]) -> _Decorator: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Make a tool of a function. Its schema comes from the signature and the docstring.

    Use it as `@tool`, `@tool(timeout=5)` or `tool(function, name="...")`. `Tool` describes the
    options. A tool that declares nothing is taken to have side effects.

    What the function returns reaches the model as follows:

    - A `str` is text. A blank one is quoted, as the API refuses blank text.
    - `None`, numbers, lists, dicts, models and dataclasses become JSON.
    - An iterator, a query such as Django's `QuerySet`, an array or a data frame gives all its data,
      as a list, or as CSV for a table. An iterator or a query may have a million items, and is read
      on a sync tool's own thread. Reading counts towards the timeout.
    - `bytes` are an image if they are one, text if they are UTF-8, and otherwise base64.
    - The content blocks `text`, `image`, `document`, `search_result` and `tool_reference` pass,
      alone or in a list with strings. One that the API would refuse becomes an explanation.
    - Any other object gives its `str`. If that would be only a display form, such as
      `<Response [200]>`, the result is an error that says what to return.
    """
    return partial(Tool, **options) if function is None else Tool(function, **options)
