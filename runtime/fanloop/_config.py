"""An agent's settings, checked and prepared once for all its runs."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from ._calls.toolbox import Toolbox
from ._emitter import Observer
from ._journal.content import Block, as_blocks, encodable, storable
from ._journal.late_results import WAIT_TOOL
from ._journal.media import CLOUD_IMAGE_CHARS, IMAGE_CHARS
from ._output import AnswerCheck, OutputParser, Validator, output_format
from ._request.client import Client
from ._request.encode import EncodedSettings
from ._request.middleware import ModelMiddleware
from ._request.pricing import price
from ._settings import Budget, Limits, Retry, check_standing, require_at_least
from ._tools.context import ToolMiddleware
from ._tools.given import AnyTool, Definition, ToolSource, as_tool, is_read_only, name_of
from ._tools.tool import Tool

_NOT_PARAMS = {
    **{name: f"use Agent({name}=...)" for name in ("model", "tools", "system", "max_tokens")},
    **dict.fromkeys(("messages", "stream", "compaction"), "the loop manages the history"),
    "thread": "use Agent(thread=True)",
    **dict.fromkeys(
        ("extra_headers", "extra_query", "extra_body", "timeout"), "it is no field of the request"
    ),
    **dict.fromkeys(
        ("workspace_id", "user_profile_id"),
        "it is a header, so put it in the client's headers",
    ),
}
_NO_BUDGET = Budget()
_DEFAULT_LIMITS = Limits()
_DEFAULT_RETRY = Retry()


@dataclass(frozen=True, kw_only=True, slots=True)
class RunConfig:
    """Owns the settings of an agent. It never changes, so any number of runs can share it.

    Attributes:
        settings: The system prompt, the tools and the other request fields.
        unforced_settings: The same with a free `tool_choice`, if `settings` forces a call.
        original_tools: The definitions that the agent had before any `replace`.
        is_third_party: The client is Bedrock's or Vertex's, which lack some features.
    """

    model: str
    client: Any
    settings: EncodedSettings
    unforced_settings: EncodedSettings | None
    toolbox: Toolbox
    original_tools: Sequence[Definition]
    is_third_party: bool = False
    output: OutputParser | None
    answer_check: AnswerCheck | None
    uses_threads: bool
    priority: int
    tenant: str | None
    max_rounds: int
    budget: Budget
    limits: Limits
    retry: Retry
    model_middleware: Sequence[ModelMiddleware]
    observers: Sequence[Observer]

    @property
    def models(self) -> tuple[str, ...]:
        """Every model that a run may ask, those of sub-agents included."""
        nested = [name for each in self.toolbox.tools.values() for name in each.subagent_models]
        return (self.model, *self.retry.fallback_models, *nested)

    @property
    def tools_with_effects(self) -> list[str]:
        """The names of the tools that may change something, whether here or on the server."""
        tools = [*self.toolbox.all_tools.values(), *map(as_tool, self.toolbox.from_sources())]
        names = [
            each.name if isinstance(each, Tool) else each.get("name") or str(each.get("type"))
            for each in tools
            if not is_read_only(each) and each != WAIT_TOOL
        ]
        if self.settings.params.get("mcp_servers"):
            names.append("mcp_servers")
        return names

    def with_client(self, client: Any) -> "RunConfig":
        """The same settings, within the limits of that client's platform."""
        if not _is_bedrock_or_vertex(client):
            return replace(self, client=client)
        toolbox = replace(self.toolbox, image_chars=CLOUD_IMAGE_CHARS)
        return replace(
            self, client=client, toolbox=toolbox, uses_threads=False, is_third_party=True
        )

    def with_toolbox(self, toolbox: Toolbox) -> "RunConfig":
        """The same settings with the tools that a run has come to have."""
        settings = self.settings.with_tools(toolbox.definitions)
        unforced = _unforced(settings)
        forced = unforced and settings.params["tool_choice"].get("name")
        if unforced and forced and forced not in toolbox.all_tools:
            settings, unforced = unforced, None  # the tool to be called has gone
        return replace(self, toolbox=toolbox, settings=settings, unforced_settings=unforced)

    def settings_after(self, called: Set[str]) -> EncodedSettings:
        """A forced `tool_choice` holds until the turn has made the call, or it would never end."""
        if self.unforced_settings is None:
            return self.settings
        choice = self.settings.params["tool_choice"]
        is_obeyed = choice.get("name") in called if choice["type"] == "tool" else called - {"wait"}
        return self.unforced_settings if is_obeyed else self.settings

    def forces_a_call(self, settings: EncodedSettings) -> bool:
        return self.unforced_settings is not None and settings is self.settings

    def check_read_only(self, caller: str) -> None:
        """Raise unless this agent may work inside a `read_only` tool, which may run twice."""
        if names := self.tools_with_effects:
            raise ValueError(
                f"Tool {caller!r} cannot be read_only while its sub-agent has tools that may have "
                f"side effects: {', '.join(names)}. Take read_only off, or mark those tools so too."
            )

    def check_deps(self, deps: object) -> None:
        if deps is not None:
            return
        if self.answer_check and self.answer_check.needs_deps:
            raise TypeError("validate takes deps. Pass deps=... to every run, a resume included.")
        for each in self.toolbox.tools.values():
            if each.needs_deps:
                raise TypeError(
                    f"Tool {each.name!r} takes deps. Pass deps=... to every run, a resume included."
                )


amendment: ContextVar[Callable[[RunConfig], RunConfig] | None] = ContextVar(
    "fanloop_amendment", default=None
)
"""Changes the settings of every run that begins in this context, as a cassette does."""


def build_config(
    *,
    model: str,
    tools: Sequence[AnyTool | ToolSource],
    system: str | Sequence[Mapping[str, Any]] | None,
    client: Any,
    output: Any,
    validate: Validator | None,
    max_tokens: int,
    max_rounds: int,
    tool_timeout: float | None,
    max_parallel_calls: int,
    budget: Budget | None,
    limits: Limits | None,
    retry: Retry | None,
    model_middleware: Sequence[ModelMiddleware],
    tool_middleware: Sequence[ToolMiddleware],
    observers: Sequence[Observer],
    thread: bool,
    priority: int,
    tenant: str | None,
    params: Mapping[str, Any] | None,
) -> RunConfig:
    """Check the arguments of `Agent`. Raises `TypeError` or `ValueError`, and names the fix."""
    _check_types(model=model, client=client, budget=budget, limits=limits, retry=retry)
    if any(map(inspect.iscoroutinefunction, observers)):
        raise TypeError(
            "An observer is a plain `def`. For an async listener, use run(on_event=...)."
        )
    require_at_least(
        1, max_tokens=max_tokens, max_rounds=max_rounds, max_parallel_calls=max_parallel_calls
    )
    require_at_least(0.001, tool_timeout=tool_timeout)
    check_standing(priority, tenant)

    fields = {"max_tokens": max_tokens, **_request_fields(params)}
    parser = None
    if output not in (str, None):
        parser, answer_format = output_format(output)
        fields["output_config"] = {**fields.get("output_config", {}), "format": answer_format}
    fixed = [each for each in tools if isinstance(each, Tool | dict)]
    runnable = {each.name: each for each in fixed if isinstance(each, Tool)}
    has_wait = any(each.background_after is not None for each in runnable.values())
    sources = [each for each in tools if not isinstance(each, Tool | dict)]
    toolbox = Toolbox(
        all_tools=_by_name(fixed, has_wait=has_wait),
        tools=runnable,
        sources=sources,
        may_change=bool(sources) or any(each.hidden for each in runnable.values()),
        timeout=tool_timeout or math.inf,
        max_parallel=max_parallel_calls,
        middleware=tuple(tool_middleware),
        image_chars=IMAGE_CHARS,
        has_wait=has_wait,
    )
    settings = EncodedSettings(_system_prompt(system), toolbox.definitions, fields)

    config = RunConfig(
        model=model,
        client=None,
        settings=settings,
        unforced_settings=_unforced(settings),
        toolbox=toolbox,
        original_tools=settings.tools,
        output=parser,
        answer_check=None if validate is None else AnswerCheck.of(validate),
        uses_threads=thread,
        priority=priority,
        tenant=tenant,
        max_rounds=max_rounds,
        budget=budget or _NO_BUDGET,
        limits=limits or _DEFAULT_LIMITS,
        retry=retry or _DEFAULT_RETRY,
        model_middleware=tuple(model_middleware),
        observers=tuple(observers),
    )
    if config.budget.usd is not None:
        for name in config.models:
            price(name, {})
    return config if client is None else config.with_client(client)


def _by_name(tools: Iterable[AnyTool], *, has_wait: bool) -> dict[str, AnyTool]:
    named = {}
    for each in tools:
        name = name_of(each)
        if name == "wait" and has_wait:
            raise ValueError(
                "With background_after, the runtime adds a tool named 'wait' itself. "
                "Leave yours out, or rename it with tool(function, name='...')."
            )
        if name in named:
            raise ValueError(
                f"Two tools are named {name!r}. Rename one with tool(function, name='...')."
            )
        named[name] = each
    return named


def _check_types(*, model: object, client: object, **groups: object) -> None:
    if not isinstance(model, str) or not model:
        raise TypeError(
            f"model takes a model's name, not {model!r}. "
            "For several, use Retry(fallback_models=...)."
        )
    if client is not None and not (isinstance(client, Client) or hasattr(client, "__aenter__")):
        raise TypeError(
            "client takes a fanloop.Client, or an async SDK client such as AsyncAnthropic()."
        )
    for name, kind in (("budget", Budget), ("limits", Limits), ("retry", Retry)):
        if not isinstance(groups[name], kind | None):
            raise TypeError(f"{name} takes a fanloop.{kind.__name__}(...), not {groups[name]!r}.")


def _request_fields(params: Mapping[str, Any] | None) -> dict[str, Any]:
    fields: dict[str, Any] = storable(params or {}, "params")
    for name in fields.keys() & _NOT_PARAMS:
        raise ValueError(f"params cannot hold {name!r}: {_NOT_PARAMS[name]}.")
    if isinstance(fields.get("betas"), str):
        fields["betas"] = [fields["betas"]]
    return fields


def _system_prompt(system: Any) -> str | list[Block] | None:
    if isinstance(system, str):
        return encodable(system) if system.strip() else None
    given = system if isinstance(system, Iterable) and not isinstance(system, Mapping) else [system]
    parts = [part for part in given if part is not None]
    if any(callable(part) or inspect.isawaitable(part) for part in parts):
        raise TypeError(
            "system takes text or text blocks, not a function. Call it first: for a prompt that "
            "differs from run to run, use agent.replace(system=...)."
        )
    blocks = as_blocks(parts, "system")
    if not all(isinstance(block, dict) for block in blocks):
        raise TypeError(f"system takes text or text blocks, not {type(system).__name__}.")
    return blocks


def _unforced(settings: EncodedSettings) -> EncodedSettings | None:
    choice = settings.params.get("tool_choice")
    if not isinstance(choice, dict) or choice.get("type") not in ("any", "tool"):
        return None
    kept = {key: value for key, value in choice.items() if key != "name"}
    return settings.with_params(tool_choice={**kept, "type": "auto"})


def _is_bedrock_or_vertex(client: object) -> bool:
    # By name, so that the SDK need not be imported.
    names = [kind.__name__ for kind in type(client).__mro__]
    return any("Bedrock" in name or "Vertex" in name for name in names)
