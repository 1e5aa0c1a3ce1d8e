"""The last event of an AG-UI run."""

from collections import Counter
from datetime import UTC, datetime
from typing import Any

from ag_ui import core as ag

from .._show import View
from .browser_calls import BrowserTools

_LAST_DATE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Ending:
    """Owns what is known of how the turn stands. One AG-UI run may span several workers' runs.

    Attributes:
        status: As a conversation's. It is `unfinished` while a run is going, or is being handed on.
    """

    def __init__(self, request: ag.RunAgentInput, browser_tools: BrowserTools) -> None:
        self.status = "unfinished"
        self._request = request
        self._browser_tools = browser_tools
        self._last: View = {}
        self._pending: list[View] = []
        self._tokens: Counter[str] = Counter()

    def follow(self, view: View) -> None:
        match view["type"]:
            case "run_started":
                self.status = "unfinished"
                self._pending = []
            case "run_paused":
                self._pending = view["pending"]
            case "run_finished":
                self.status = "unfinished" if view["outcome"] == "suspended" else view["outcome"]
                self._last = view
                usage = view.get("usage", {})
                self._tokens.update({key: usage[key] for key in usage if key.endswith("_tokens")})
            case "turn_snapshot":
                self.status = view["status"]
                self._last = view
                self._pending = view["pending"]

    def interrupt(self, pending: list[View]) -> None:
        """End the AG-UI run on these calls, although the turn's own run goes on."""
        self.status = "paused"
        self._pending = pending

    def event(self) -> ag.BaseEvent:
        usage = [self._token_usage()] if self._tokens else None
        if self.status == "failed":
            error = self._last["error"]
            message = self._last.get("message", f"The run failed with {error}.")
            return ag.RunErrorEvent(message=message, code=error, usage=usage)
        return ag.RunFinishedEvent(
            thread_id=self._request.thread_id,
            run_id=self._request.run_id,
            outcome=self._outcome(),
            usage=usage,
        )

    def _outcome(self) -> ag.RunFinishedOutcome:
        if self.status == "cancelled":
            return ag.RunFinishedCancelledOutcome()
        interrupts = [_interrupt(call) for call in self._pending if not self._is_for_browser(call)]
        if interrupts:
            return ag.RunFinishedInterruptOutcome(interrupts=interrupts)
        call_ids = [call["id"] for call in self._pending]
        return ag.RunFinishedSuccessOutcome(pending_tool_call_ids=call_ids or None)

    def _is_for_browser(self, call: View) -> bool:
        return self._browser_tools.answers(id=call["id"], name=call["name"], kind=call["kind"])

    def _token_usage(self) -> ag.TokenUsage:
        """AG-UI counts cached tokens as input, which the API does not."""
        tokens = self._tokens
        cache_read = tokens["cache_read_input_tokens"]
        cache_write = tokens["cache_creation_input_tokens"]
        input_tokens = tokens["input_tokens"] + cache_read + cache_write
        return ag.TokenUsage(
            input_tokens=input_tokens,
            output_tokens=tokens["output_tokens"],
            total_tokens=input_tokens + tokens["output_tokens"],
            cached_input_tokens=cache_read,
            cache_write_input_tokens=cache_write,
        )


def _interrupt(call: View) -> ag.Interrupt:
    subject = " for ".join([call["name"], *reversed(call["via"])])
    details = {"via": call["via"]} if call["via"] else {}
    if call["kind"] == "approval":
        reason = "tool_call"
        message = f"Run {subject}?"
        schema = _approval_schema(call.get("schema"))
    elif call["kind"] == "question":
        reason = "input_required"
        message = call["info"]
        schema = call["schema"]
    else:
        reason = "fanloop:external"
        message = f"Waiting for {subject}."
        schema = None
        if "info" in call:
            details["info"] = call["info"]
    return ag.Interrupt(
        id=call["id"],
        tool_call_id=call.get("call_id", call["id"]),
        reason=reason,
        message=message,
        response_schema=schema,
        expires_at=_date(call["expires_at"]) if "expires_at" in call else None,
        metadata={"fanloop": details} if details else None,
    )


def _approval_schema(arguments: dict[str, Any] | None) -> dict[str, Any]:
    """`editedArgs` among the properties tells a front end that it may offer to edit."""
    properties = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["approved"],
        "additionalProperties": False,
    }
    if arguments is not None:
        properties["editedArgs"] = {key: arguments[key] for key in arguments if key != "$defs"}
        if "$defs" in arguments:  # a `$ref` is resolved from the root
            schema["$defs"] = arguments["$defs"]
    return schema


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(min(seconds, _LAST_DATE), UTC).isoformat(timespec="milliseconds")
