"""An agent: settings, checked once, and the ways to start a run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, Unpack, cast, overload

from typing_extensions import TypeForm

from ._config import build_config
from ._conversation import Conversation
from ._emitter import Observer
from ._journal.content import Prompt
from ._output import Validator
from ._request.client import Client
from ._request.middleware import ModelMiddleware
from ._run.answers import InvalidAnswer, parse_answer
from ._run.handle import OnEvent, Run
from ._run.result import Out, Result
from ._settings import Budget, Limits, Retry
from ._sync.run import SyncRun, run_to_its_end
from ._tools.context import ToolMiddleware
from ._tools.given import ToolSource, as_tool, as_tools, name_of
from ._tools.subagent import subagent_tool
from ._tools.tool import Deps, Made, Tool, ToolLike, ToolOptions

if TYPE_CHECKING:
    import anthropic as sdk

    AnyClient: TypeAlias = (
        Client
        | sdk.AsyncAnthropic
        | sdk.AsyncAnthropicBedrock
        | sdk.AsyncAnthropicBedrockMantle
        | sdk.AsyncAnthropicVertex
    )


class Agent(Generic[Deps, Out]):
    """A model, its tools and the settings for running them.

    It holds no state of a run, so one agent serves any number of runs at once, on any event loop.
    A setting that is wrong raises `TypeError` or `ValueError` here.

    Args:
        model: The model's name.
        tools: Functions, `Tool` objects, the SDK's tools, server tools as dicts, and sources of
            tools, such as an MCP server.
        system: The system prompt, as text or as text blocks.
        client: A `fanloop.Client`, or an async client of the SDK. The default is `Client()`, which
            reads the `ANTHROPIC_*` variables for each request. Every client sends the same bytes,
            apart from the fields that Bedrock and Vertex add or move into the URL.
        output: The type of the answer, such as a pydantic model, a dataclass, a list or a union.
            A union that is recursive or very large is asked for as `{"final_answer": ...}`, which
            shows in the result's `text`, but not in its `output`.
        validate: Checks an answer. It is sync or async, gets the output and, if it has a second
            parameter, the deps, and raises `ValueError(reason)` to have the model mend the answer.
            A sync one runs in a thread. An answer whose check has failed or was cut short is never
            recorded as final, so a resume asks for it again.
        max_tokens: The most tokens in one reply.
        max_rounds: The most replies in one turn.
        tool_timeout: Seconds for one call, for tools that set none. `None` means no limit.
        max_parallel_calls: The most calls that one run has running at once.
        budget: What one turn may spend.
        limits: Bounds on a run's memory and time.
        retry: How a failed request is tried again.
        model_middleware: Async functions around each request. The first is outermost. After an
            exception from one, a resume tries the same request again. A new prompt instead takes
            the place of what was blocked, which then never reaches the model.
        tool_middleware: Async functions around each call. The first is outermost. Their `next`
            validates the input, and returns the tool's own value, uncut.
        observers: Plain functions that get each event of each run, and of its sub-agents.
        thread: Let the API keep the history for a few minutes, so that each request holds only what
            is new. Such a thread is not eligible for zero data retention.
        priority: Where requests must wait, a higher one goes first. A sub-agent that has none gets
            its parent's, and so it is with `tenant`.
        tenant: Whose requests these are. Tenants of one priority share a rate limit evenly.
        params: Further fields of each request, such as `thinking`.
    """

    def __init__(
        self,
        model: str,
        *,
        tools: Iterable[ToolLike[Deps] | ToolSource] = (),
        system: str | Sequence[Mapping[str, Any]] | None = None,
        client: "AnyClient | None" = None,
        output: TypeForm[Out] = str,  # type: ignore[assignment]
        validate: Validator | None = None,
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
        thread: bool = False,
        priority: int = 0,
        tenant: str | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        self._arguments: dict[str, Any] = {
            "model": model,
            "tools": as_tools(tools),
            "system": system,
            "client": client,
            "output": output,
            "validate": validate,
            "max_tokens": max_tokens,
            "max_rounds": max_rounds,
            "tool_timeout": tool_timeout,
            "max_parallel_calls": max_parallel_calls,
            "budget": budget,
            "limits": limits,
            "retry": retry,
            "model_middleware": model_middleware,
            "tool_middleware": tool_middleware,
            "observers": observers,
            "thread": thread,
            "priority": priority,
            "tenant": tenant,
            "params": params,
        }
        self._config = build_config(**self._arguments)

    @property
    def model(self) -> str:
        """The name of the model that is asked first."""
        return self._config.model

    @property
    def client(self) -> "AnyClient | None":
        """The client that it was given, or `None` if it has the default."""
        client: AnyClient | None = self._config.client
        return client

    @property
    def priority(self) -> int:
        """That of its requests, and of a turn under `Runs` that was given none."""
        return self._config.priority

    @property
    def limits(self) -> Limits:
        """Its bounds on a run's memory and time. Use them to change one with `replace`."""
        return self._config.limits

    @property
    def tools(self) -> Sequence[Tool[Deps]]:
        """The tools that run in this process, so not the server's. Its sources are read now."""
        toolbox = self._config.toolbox
        tools = dict(toolbox.all_tools)
        for each in map(as_tool, toolbox.from_sources()):
            tools.setdefault(name_of(each), each)
        return tuple(each for each in tools.values() if isinstance(each, Tool))

    @property
    def definitions(self) -> Sequence[Tool[Deps] | Mapping[str, Any] | ToolSource]:
        """All its tools and sources, the server's tools as dicts. Add to it with `replace`."""
        tools: Sequence[Tool[Deps] | Mapping[str, Any] | ToolSource] = self._arguments["tools"]
        return tools

    @property
    def tool_middleware(self) -> Sequence[ToolMiddleware]:
        """The functions around each call, the outermost first. Add to them with `replace`."""
        return self._config.toolbox.middleware

    def replace(self, **settings: Any) -> Self:
        """A copy with other values for some of the constructor's arguments.

        It is cheap enough to make for each request, as for a tenant's system prompt or budget.
        """
        if unknown := sorted(settings.keys() - self._arguments.keys()):
            known = ", ".join(self._arguments)
            raise TypeError(f"An agent has no setting {unknown[0]!r}. It has: {known}.")
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))  # a subclass may have attributes, and another constructor
        Agent.__init__(copy, **(self._arguments | settings))
        copy._config = replace(copy._config, original_tools=self._config.original_tools)
        return copy

    def check_deps(self, deps: object) -> None:
        """Raise `TypeError` if a tool needs deps and `deps` is `None`, as starting a run would."""
        self._config.check_deps(deps)

    def output_of(self, conversation: Conversation) -> Out:
        """A conversation's last answer as this agent's `output` type, as for a turn of `Runs`.

        It makes no request, and does not call `validate` again.

        Raises:
            RuntimeError: The last turn is not answered.
            ValueError: The answer does not fit the type.
        """
        if not isinstance(conversation, Conversation):
            given = type(conversation).__name__
            raise TypeError(f"output_of takes a Conversation, as from runs.wait(id), not {given}.")
        if conversation.status != "answered":
            raise RuntimeError(f"No output: the conversation's status is {conversation.status!r}.")
        answer = conversation.turn.journal.last_reply
        try:
            output: Out = parse_answer(answer, self._config.output, self._config.settings.params)
        except InvalidAnswer as problem:
            raise ValueError(str(problem)) from problem.__cause__
        return output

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
        """Run until the model has answered, or a call waits for somebody.

        When cancelled, it first lets the tools clean up, and records what became of them.

        Args:
            prompt: Text, or a list of text and content blocks. `None` resumes `conversation`.
                If its turn is answered already, you get that result with no request.
            conversation: Updated in place. By default a new one.
            deps: What tools get as `Context.deps`.
            on_event: Sync or async. It gets each event in order, and the run keeps in step with
                it, so no side effect starts ahead of it. An exception from it ends the run, and is
                raised as it is.

        Raises:
            RunError: The run ended in any other way.
        """
        run: Run[Out] = Run(self._config, prompt, conversation, deps, on_event, is_streamed=False)
        async with run:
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
        """As `run`, for `async with`. The `Run` yields events, and can be steered and cancelled."""
        return Run(self._config, prompt, conversation, deps, on_event, is_streamed=True)

    @overload
    def run_sync(
        self: "Agent[None, Out]",
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        on_event: OnEvent | None = None,
    ) -> Result[Out]: ...
    @overload
    def run_sync(
        self,
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        deps: Deps,
        on_event: OnEvent | None = None,
    ) -> Result[Out]: ...
    def run_sync(
        self,
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> Result[Out]:
        """As `run`, for sync code. The run works on an event loop that all threads share.

        `on_event` is called in this thread, so it may block. An exception in this thread, such as
        Ctrl-C, cancels the run, and is raised once the tools have cleaned up.

        Inside a sync tool, the run is a sub-agent. Once that tool's call is cancelled or has timed
        out, this raises `asyncio.CancelledError`. Inside an async tool it raises `RuntimeError`.
        """
        if on_event is None:
            return run_to_its_end(lambda: self.run(prompt, conversation=conversation, deps=deps))
        make = partial(Run[Out], self._config, prompt, conversation, deps, is_streamed=False)
        with SyncRun(make, on_event) as run:
            for _ in run:
                pass
        return run.result

    @overload
    def stream_sync(
        self: "Agent[None, Out]",
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        on_event: OnEvent | None = None,
    ) -> SyncRun[Out]: ...
    @overload
    def stream_sync(
        self,
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        deps: Deps,
        on_event: OnEvent | None = None,
    ) -> SyncRun[Out]: ...
    def stream_sync(
        self,
        prompt: Prompt | None = None,
        *,
        conversation: Conversation | None = None,
        deps: Any = None,
        on_event: OnEvent | None = None,
    ) -> SyncRun[Out]:
        """As `stream`, for `with` and `for`. What `run_sync` says applies here too."""
        make = partial(Run[Out], self._config, prompt, conversation, deps, is_streamed=True)
        return SyncRun(make, on_event)

    async def compact(
        self, conversation: Conversation, *, deps: Any = None, on_event: OnEvent | None = None
    ) -> str:
        """Replace the older part of a conversation with a summary now, and return that summary.

        It is empty if there is nothing to replace. When this fails or is cancelled, the history
        stays as it was.

        Args:
            deps: For model middleware, which sees the request.

        Raises:
            ValueError: The turn waits for a call, or its last request was blocked or refused.
            RunError: No whole summary came.
        """
        run: Run[Out] = Run(
            self._config, None, conversation, deps, on_event, is_streamed=True, only_compacts=True
        )
        async with run:
            return "".join([e.summary async for e in run if e.type == "history_compacted"])

    def as_tool(self, name: str, description: str, **options: Unpack[ToolOptions]) -> "Made[Deps]":
        """This agent as a tool of another, with the one parameter `task`.

        Each call is a new conversation, which nests in the parent's and has the parent's deps. It
        has no timeout unless `options` give one.

        `read_only=True` is refused unless all of this agent's tools are read-only, those that the
        server runs included. `retries` no longer apply once it has started a side effect. If it
        uses its parent's client for a cloud, its model must have that cloud's name.

        Its own budget or `max_rounds` gives the parent an error result. A limit from above does
        not: that is the budget of an agent above it, a `LimitReached` that middleware raises under
        a name of its own, or under `Runs` an outage of the API. The call then stays open for a
        resume, the round's other calls finish, and the top run raises that error.
        """
        if options.get("read_only"):
            self._config.check_read_only(name)
        made = subagent_tool(
            lambda task, deps: self.run(task, deps=deps),
            name=name,
            description=description,
            options=options,
            tools=tuple(self._config.toolbox.tools.values()),
            models=self._config.models,
        )
        return cast("Made[Deps]", made)
