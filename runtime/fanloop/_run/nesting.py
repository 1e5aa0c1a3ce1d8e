"""What follows for a run from being started inside a tool."""

from dataclasses import replace

import anyio

from .._calls.execution import Execution, Phase, current_execution
from .._calls.subagents import Identity, short_hash
from .._config import RunConfig
from .._event_loop import EventLoop
from .._request.client import Client
from .._tools.signature import innermost


def enclosing_call(loop: EventLoop) -> Execution | None:
    """The call that the current task works for, which makes a new run its sub-agent."""
    call = open_call()
    # A sync tool's thread may run an event loop of its own, and can share no state with the call's.
    return call if call and call.environment.loop.native is loop.native else None


def config_inside_a_call(config: RunConfig, loop: EventLoop) -> RunConfig:
    """The settings of a run that begins now. Raises `ValueError` if it must not begin here.

    An agent with no client uses its parent's, so a tenant's text never goes out on another key.
    Likewise for its priority and its tenant.
    """
    call = open_call()
    if call is None:
        return config
    if call.tool and call.tool.read_only:
        if not call.tool.is_subagent:  # `as_tool` has checked its own agent already
            config.check_read_only(call.tool.name)
        config = replace(config, toolbox=replace(config.toolbox, is_read_only=True))
    standing = call.environment.standing
    if standing.priority or standing.tenant is not None:
        tenant = standing.tenant if config.tenant is None else config.tenant
        config = replace(config, priority=config.priority or standing.priority, tenant=tenant)
    client = call.environment.client
    if config.client is not None or client is None:
        return config
    if not (isinstance(client, Client) or enclosing_call(loop)):
        raise ValueError(
            "This run has an event loop of its own, and so cannot use the SDK client of the agent "
            "whose tool started it. Give its agent a client, or await it in an async tool."
        )
    return config.with_client(client)


def identify(config: RunConfig, deps: object, caller: Execution) -> Identity | None:
    """Who a sub-agent is. The tool that `as_tool` makes has only one, which needs no identity."""
    if caller.tool and caller.tool.is_subagent:
        return None
    tools = config.toolbox.tools
    functions = [each.function for each in tools.values()]
    code = sorted(getattr(innermost(each), "__qualname__", "") for each in functions)
    settings = config.settings
    middleware = (*config.model_middleware, *config.toolbox.middleware)
    sources = map(id, config.toolbox.sources)
    check = config.answer_check.function if config.answer_check else None
    return Identity(
        hash=short_hash([config.model, settings.fingerprint, settings.params, code]),
        setup=settings.fingerprint,
        tool_names=tools.keys(),
        objects=(id(config.client), id(deps), check, *functions, *middleware, *sources),
        task=caller.starter_of(anyio.get_current_task().id),
    )


def open_call() -> Execution | None:
    """The call that the current task or thread works for, on whatever event loop."""
    call = current_execution.get()
    # A task that outlives its call still has that call's context.
    return None if call is None or call.phase is Phase.SETTLED else call
