"""The last event of an AG-UI run."""

from collections import Counter

from ag_ui import core as ag

from .._show import View
from .browser_calls import BrowserTools

_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}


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
        return self._browser_tools.answers(name=call["name"], kind=call["kind"], via=call["via"])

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
    is_approval = call["kind"] == "approval"
    subject = " for ".join([call["name"], *reversed(call["via"])])
    return ag.Interrupt(
        id=call["id"],
        tool_call_id=call["id"],
        reason="tool_call" if is_approval else "fanloop:external",
        message=f"Run {subject}?" if is_approval else f"Waiting for {subject}.",
        response_schema=_APPROVAL_SCHEMA if is_approval else None,
        metadata={"fanloop": {"via": call["via"]}} if call["via"] else None,
    )
