"""Decides whether a call must wait for somebody before it runs."""

from collections.abc import Iterable
from functools import partial
from logging import ERROR
from time import time
from typing import Any, TypeAlias

import anyio

from .._errors import ToolError
from .._journal.calls import CallState, OpenCall
from .._journal.entries import Waiting, WaitsFor, deadline
from .._log import log
from .._tools.context import Call
from .._tools.tool import Tool
from .environment import Environment

Ruling: TypeAlias = WaitsFor | ToolError | None
"""What a call waits for, or why it fails at once. With `None` it runs."""


async def rule_on_new_calls(
    environment: Environment, calls: Iterable[OpenCall]
) -> dict[str, Ruling]:
    """A ruling for each new call of a tool with `approval` or `external`, by the call's id."""
    rulings = {}
    for call in calls:
        if call.state is not CallState.NEW or call.problem:
            continue
        tool = environment.tools.toolbox.tool_for(call.block)
        if tool and tool.is_gated:
            rulings[call.id] = await _rule(environment, tool, environment.call(call.block))
    return rulings


def after_approval(tool: Tool[Any]) -> WaitsFor | None:
    """What a call waits for that has its approval, or needs none."""
    return "external" if tool.external else None


def wait_at_gate(
    environment: Environment, call_id: str, tool: Tool[Any], kind: WaitsFor
) -> Waiting:
    """The entry with which a call begins to wait before it runs."""
    now = time()
    return Waiting(
        call_id,
        kind,
        now,
        expires_at=deadline(now, tool.expires_after),
        schema=tool.definition.get("input_schema") if kind == "approval" else None,
        for_client=tool.is_from_client,
        tool=environment.tools.fingerprint(tool),
    )


async def _rule(environment: Environment, tool: Tool[Any], call: Call) -> Ruling:
    check = partial(_needs_approval, tool, call)
    try:
        # A predicate, or a validator of a sync tool's arguments, may query a database.
        if callable(tool.approval) or not tool.is_async:
            with anyio.fail_after(environment.tools.toolbox.timeout_of(tool)):
                needs_approval = await environment.loop.run_in_thread(check)
        else:
            needs_approval = check()
    except ToolError as error:  # nobody is asked about a call with wrong arguments
        return ToolError(str(error) or "The call was refused.")
    except Exception as error:  # a broken predicate leaves the call to a person
        fields = {"run_id": call.run_id, "call_id": call.id, "tool": tool.name}
        log(ERROR, "approval_check_failed", error, **fields)
        needs_approval = bool(tool.approval)
    return "approval" if needs_approval else after_approval(tool)


def _needs_approval(tool: Tool[Any], call: Call) -> bool:
    # A predicate judges what the tool would get, not how the model spelt it.
    arguments = tool.judged_signature.validate(call.input)
    if callable(tool.approval):
        return bool(tool.approval(call.replace(input=arguments)))
    return tool.approval
