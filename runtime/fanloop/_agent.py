"""An agent: settings, checked once, and the ways to start a run."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, Unpack, overload

from typing_extensions import TypeForm

from ._calls.batch import Toolbox
from ._calls.context import Context, ToolMiddleware
from ._calls.tool import Deps, Made, Tool, ToolLike, ToolOptions, check_name, tool
from ._conversation.content import as_blocks, encodable, plain
from ._conversation.conversation import Conversation
from ._errors import RunError, ToolError
from ._model.model import ModelMiddleware
from ._model.request import Setup
from ._output import output_format
from ._pricing import price
from ._result import Out, Result
from ._run import OnEvent, Run
from ._scope import Observer
from ._settings import Budget, Limits, Retry, require_at_least

if TYPE_CHECKING:
    import anthropic as sdk

    Client: TypeAlias = (
        sdk.AsyncAnthropic
        | sdk.AsyncAnthropicBedrock
        | sdk.AsyncAnthropicBedrockMantle
        | sdk.AsyncAnthropicVertex
    )

Prompt: TypeAlias = str | Sequence[str | Mapping[str, Any]]

_NOT_PARAMS = {
    **{name: f"use Agent({name}=...)" for name in ("model", "tools", "system", "max_tokens")},
    **dict.fromkeys(("messages", "stream", "thread", "compaction"), "the loop manages the history"),
    **dict.fromkeys(
        ("extra_headers", "extra_query", "extra_body", "timeout"), "it is no field of the request"
    ),
    **dict.fromkeys(
        ("workspace_id", "user_profile_id"),
        "it is a header, so put it in the client's default_headers",
    ),
}


class Agent(Generic[Deps, Out]):
    """Settings only. One agent serves any number of runs at once, and its limits are per run.

    docs/reference.md describes each setting.
    """

    def __init__(
        self,
        model: str,
        *,
        tools: Iterable[ToolLike[Deps]] = (),
        system: str | Sequence[Mapping[str, Any]] | None = None,
        client: "Client | None" = None,
        output: TypeForm[Out] = str,  # type: ignore[assignment]
        max_tokens: int = 32_000,
        max_rounds: int = 50,
        tool_timeout: float | None = 120,
        max_parallel_calls: int = 64,
        budget: Budget | None = None,
        limits: Limits | None = None,
        retry: Retry | None = None,
        model_middleware: Sequence[ModelMiddleware] = (),
        tool_middleware: Sequence[ToolMiddleware] = (),
        observers: Sequence[Observer] = (),
        params: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(model, str) or not model:
            raise TypeError(
                f"model takes a model's name, not {model!r}. For several, use Retry(fallback_models=...)."
            )
        if client is not None and not hasattr(client, "__aenter__"):
            raise TypeError(
                "client takes an async SDK client, as AsyncAnthropic() or model.client() gives."
            )
        for name, value, kind in (
            ("budget", budget, Budget),
            ("limits", limits, Limits),
            ("retry", retry, Retry),
        ):
            if not isinstance(value, kind | None):
                raise TypeError(f"{name} takes a fanloop.{kind.__name__}(...), not {value!r}.")
        if any(map(inspect.iscoroutinefunction, observers)):
            raise TypeError(
                "An observer is a plain `def`. For an async listener, use run(on_event=...)."
            )
        require_at_least(
            1, max_tokens=max_tokens, max_rounds=max_rounds, max_parallel_calls=max_parallel_calls
        )
        require_at_least(0.001, tool_timeout=tool_timeout)
        fields: dict[str, Any] = plain(params or {})
        for name in fields.keys() & _NOT_PARAMS:
            raise ValueError(f"params cannot hold {name!r}: {_NOT_PARAMS[name]}.")
        if isinstance(fields.get("betas"), str):
            fields["betas"] = [fields["betas"]]
        self._output = None
        if output not in (str, None):
            self._output, schema = output_format(output)  # type: ignore[arg-type]
            fields["output_config"] = {**fields.get("output_config", {}), "format": schema}

        runnable, definitions = _collect(tools)
        self.model = model
        self.tools: Sequence[Tool[Deps]] = tuple(runnable.values())
        self._needs_deps = next((each.name for each in self.tools if each._needs_deps), None)
        self._client, self._max_rounds = client, max_rounds
        self._budget, self._limits, self._retry = (
            budget or _NO_BUDGET,
            limits or _LIMITS,
            retry or _RETRY,
        )
        self._model_middleware, self._observers = tuple(model_middleware), tuple(observers)
        self._toolbox = Toolbox(
            runnable, tool_timeout or math.inf, max_parallel_calls, tuple(tool_middleware)
        )
        system = (
            (encodable(system) if system.strip() else None)
            if isinstance(system, str)
            else as_blocks(system or [])
        )
        self._setup = Setup(system, definitions, {"max_tokens": max_tokens, **fields})
        self._models = (
            model,
            *self._retry.fallback_models,
            *(name for each in self.tools for name in each._models),
        )
        if self._budget.usd is not None:
            for name in self._models:
                price(name, {})

    @overload
    async def run(
        self: "Agent[None, Out]",
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        on_event: OnEvent | None = None,
    ) -> Result[Out]: ...
    @overload
    async def run(
        self,
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        deps: Deps,
        on_event: OnEvent | None = None,
    ) -> Result[Out]: ...
    async def run(
        self,
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> Result[Out]:
        """Run until the model has answered or a call waits for somebody. With no prompt, resume `conversation`.

        `on_event`, sync or async, gets each event in order; an exception from it ends the run and is raised as it is.
        Raises a `RunError` for any other end. When cancelled, it first lets tools clean up and records their results.
        """
        async with Run(self, prompt, conversation, deps, on_event, streamed=False) as run:
            async for _ in run:
                pass
        return run.result

    @overload
    def stream(
        self: "Agent[None, Out]",
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        on_event: OnEvent | None = None,
    ) -> Run[Out]: ...
    @overload
    def stream(
        self,
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        deps: Deps,
        on_event: OnEvent | None = None,
    ) -> Run[Out]: ...
    def stream(
        self,
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> Run[Out]:
        """As `run`, for `async with`. The `Run` yields events, can be steered and cancelled, and has the `result`."""
        return Run(self, prompt, conversation, deps, on_event, streamed=True)

    def check_deps(self, deps: object) -> None:
        """Raise `TypeError` if a tool needs deps and `deps` is `None`, as starting a run would."""
        if deps is None and self._needs_deps:
            raise TypeError(
                f"Tool {self._needs_deps!r} takes deps. Pass deps=... to every run, a resume included."
            )

    def as_tool(self, name: str, description: str, **options: Unpack[ToolOptions]) -> "Made[Deps]":
        """This agent as a tool of another. Each call is a new conversation, with the parent's deps and budget."""
        if gated := [each.name for each in self.tools if each.approval or each.external]:
            raise ValueError(
                f"A sub-agent cannot pause, but {', '.join(gated)} may. Give such tools to the top agent, or ask for "
                "approval of the whole sub-agent with as_tool(approval=True)."
            )
        if options.get("read_only") and (
            writing := [each.name for each in self.tools if not each.read_only]
        ):
            raise ValueError(
                f"The sub-agent cannot be read_only while {', '.join(writing)} may have side effects."
            )

        async def delegate(ctx: Context[Any], task: str) -> Any:
            """
            Args:
                task: What to do, with all that is needed for it. The agent sees nothing else of this conversation.
            """
            try:
                return (await self.run(task.strip() or "(no task was given)", deps=ctx.deps)).output
            except RunError as error:
                so_far = f" Its last words: {error.result.text}" if error.result.text else ""
                raise ToolError(
                    f"The sub-agent stopped with {type(error).__name__}.{so_far}"
                ) from error

        options.setdefault("timeout", math.inf)
        made = tool(delegate, name=name, description=description, **options)
        made._models, made._needs_deps = self._models, self._needs_deps is not None
        return made


def _collect(tools: Iterable[Any]) -> tuple[dict[str, Tool[Any]], tuple[dict[str, Any], ...]]:
    """The tools that run here, by name, and the definitions of all."""
    runnable: dict[str, Tool[Any]] = {}
    definitions: dict[object, dict[str, Any]] = {}
    if not isinstance(tools, Iterable):
        raise TypeError(f"tools takes a list: [{tools!r}].")
    for given in tools:
        if isinstance(given, Mapping):
            if "input_schema" in (definition := plain(given)):
                raise TypeError(
                    f"Tool {given.get('name')!r} has no function to run. Use tool(function, schema=...)."
                )
        else:
            made = given if isinstance(given, Tool) else Tool(given)
            if made._signature.needs_self and made._origin is made:
                raise TypeError(
                    f"Tool {made.name!r} is a method. Take it from an instance, not from the class."
                )
            runnable[made.name], definition = made, made.definition
        if "name" in definition:
            check_name(definition["name"])
        if (name := definition.get("name", len(definitions))) in definitions:
            raise ValueError(
                f"Two tools are named {name!r}. Rename one with tool(function, name='...')."
            )
        definitions[name] = definition
    return runnable, tuple(definitions.values())


_NO_BUDGET, _LIMITS, _RETRY = Budget(), Limits(), Retry()
