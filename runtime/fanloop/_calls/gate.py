"""Decides whether a call must wait for somebody before it runs."""

from logging import ERROR
from typing import Any

from .._errors import ToolError
from .._journal.entries import WaitsFor
from .._log import log
from .._tools.context import Call
from .._tools.tool import Tool


def waits_for(tool: Tool[Any], call: Call, *, is_approved: bool) -> WaitsFor | None:
    """Raises `ToolError` for wrong arguments, since nobody is asked about such a call."""
    needs_approval = bool(tool.approval) and not is_approved
    try:
        # A predicate judges what the tool would get, not how the model spelt it.
        arguments = tool.judged_signature.validate(call.input)
        if needs_approval and callable(tool.approval):
            needs_approval = tool.approval(call.replace(input=arguments))
    except ToolError:
        raise
    except Exception as error:  # a broken predicate leaves the call to a person
        fields = {"run_id": call.run_id, "call_id": call.id, "tool": tool.name}
        log(ERROR, "approval_check_failed", error, **fields)
    if needs_approval:
        return "approval"
    return "external" if tool.external else None
