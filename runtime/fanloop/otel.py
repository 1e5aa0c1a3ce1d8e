"""OpenTelemetry spans and metrics, after the GenAI semantic conventions: `Agent(observers=[Tracing()])`.

A run and each of its calls have a task, and so a context, of their own. A span made current there stays current until
that task ends, and is inherited by the tool's threads and sub-agents.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from . import Event, Usage, events

__all__ = ["Tracing"]

_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4**power for power in range(14)]
_CANCELLED = ("CancelledError", "Cancelled")
_AGENT_NAME = context.create_key("fanloop.agent_name")


@dataclass(slots=True)
class _Open:
    """A span that has started, with the labels for its metrics."""

    span: Span
    labels: dict[str, str]
    context: context.Context
    token: Any = None
    children: dict[str | None, "_Open"] = field(
        default_factory=dict
    )  # calls by id, and the request


class Tracing:
    """An observer that records each run, model request and call. One serves any number of agents.

    Args:
        agent_name: Names the top run. A sub-agent is named after its tool.
        provider_name: Who serves the model: `anthropic`, `aws.bedrock` or `gcp.vertex_ai`.
        tool_content: Also record each call's arguments and result.
        tracer_provider, meter_provider: By default the global ones.
    """

    traces_requests = True

    def __init__(
        self,
        agent_name: str | None = None,
        *,
        provider_name: str = "anthropic",
        tool_content: bool = False,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._agent_name, self._provider_name, self._tool_content = (
            agent_name,
            provider_name,
            tool_content,
        )
        self._providers = tracer_provider, meter_provider
        self._tracer = trace.get_tracer("fanloop", tracer_provider=tracer_provider)
        histogram = metrics.get_meter("fanloop", meter_provider=meter_provider).create_histogram
        self._tokens = histogram(
            "gen_ai.client.token.usage",
            "{token}",
            "Tokens used",
            explicit_bucket_boundaries_advisory=_TOKENS,
        )
        self._durations = histogram(
            "gen_ai.client.operation.duration",
            "s",
            "Time taken",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        self._runs: dict[str, _Open] = {}

    def __eq__(self, other: object) -> bool:
        """A sub-agent drops an observer that equals one of its parent's, and so makes no span twice."""
        return isinstance(other, Tracing) and self._providers == other._providers

    def __hash__(self) -> int:
        return hash(self._providers)

    def __call__(self, event: Event) -> None:
        if event.type == "run_started":
            self._start_run(event)
        elif (run := self._runs.get(event.run_id)) is None:
            return
        elif event.type == "tool_started":
            self._start_call(run, event)
        elif event.type == "tool_finished" and (call := run.children.pop(event.call_id, None)):
            self._finish_call(call, event)
        elif event.type == "request_started":
            self._start_request(run, event)
        elif event.type == "request_finished" and (request := run.children.pop(None, None)):
            self._finish_request(request, event)
        elif event.type == "run_finished":
            del self._runs[event.run_id]
            self._finish(
                run,
                event.duration,
                event.error,
                {"fanloop.outcome": event.outcome, **_counts(event.usage)},
            )

    def _start_run(self, event: events.RunStarted) -> None:
        labels = self._labels("invoke_agent", event.model)
        if name := context.get_value(_AGENT_NAME) or self._agent_name:
            labels["gen_ai.agent.name"] = str(name)
        title = f"invoke_agent {name or ''}".strip()
        self._runs[event.run_id] = self._start(
            title, context.get_current(), labels, {"fanloop.run.id": event.run_id}
        )

    def _start_request(self, run: _Open, event: events.RequestStarted) -> None:
        details = {
            "gen_ai.request.stream": True,
            "fanloop.round": event.round,
            "fanloop.attempt": event.attempt,
        }
        # Under the current span and not the run's, as middleware may have opened one between them.
        run.children[None] = self._start(
            f"chat {event.model}",
            context.get_current(),
            self._labels("chat", event.model),
            details,
            SpanKind.CLIENT,
        )

    def _finish_request(self, request: _Open, event: events.RequestFinished) -> None:
        context.detach(request.token)
        details: dict[str, Any] = {}
        if event.reply_id:
            request.labels["gen_ai.response.model"] = details["gen_ai.response.model"] = event.model
            details |= {"gen_ai.response.id": event.reply_id, **_counts(event.usage)}
            for kind in ("input", "output"):
                labels = {**request.labels, "gen_ai.token.type": kind}
                self._tokens.record(details[f"gen_ai.usage.{kind}_tokens"], labels, request.context)
        if event.stop_reason:
            details["gen_ai.response.finish_reasons"] = [event.stop_reason]
        self._finish(
            request, event.duration, None if event.error in _CANCELLED else event.error, details
        )

    def _start_call(self, run: _Open, event: events.ToolStarted) -> None:
        labels = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": event.name}
        details = {
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": "function",
            "fanloop.round": event.round,
        }
        if self._tool_content:
            details["gen_ai.tool.call.arguments"] = msgspec.json.encode(event.input).decode()
        # Under the run's span and not the current one, which for an early start is the request's.
        parent = context.set_value(_AGENT_NAME, event.name, run.context)
        run.children[event.call_id] = self._start(
            f"execute_tool {event.name}", parent, labels, details
        )

    def _finish_call(self, call: _Open, event: events.ToolFinished) -> None:
        details: dict[str, Any] = {
            "fanloop.outcome": event.outcome,
            "fanloop.queued": event.queued,
            "fanloop.attempts": event.attempts,
        }
        if self._tool_content:
            text = (
                event.content
                if isinstance(event.content, str)
                else msgspec.json.encode(event.content).decode()
            )
            details["gen_ai.tool.call.result"] = text
        error = {"error": type(event.exception).__name__, "timeout": "timeout"}.get(event.outcome)
        self._finish(call, event.duration, error, details)

    def _labels(self, operation: str, model: str) -> dict[str, str]:
        return {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": self._provider_name,
            "gen_ai.request.model": model,
        }

    def _start(
        self,
        title: str,
        parent: context.Context,
        labels: dict[str, str],
        details: dict[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> _Open:
        span = self._tracer.start_span(title, parent, kind, labels | details)
        current = trace.set_span_in_context(span, parent)
        return _Open(span, labels, current, context.attach(current))

    def _finish(
        self, opened: _Open, duration: float, error: str | None, details: dict[str, Any]
    ) -> None:
        """Of an error only the type is recorded: its message may hold anything."""
        if error:
            opened.labels["error.type"] = details["error.type"] = error
            opened.span.set_status(StatusCode.ERROR)
        opened.span.set_attributes(details)
        opened.span.end()
        self._durations.record(duration, opened.labels, opened.context)


def _counts(usage: Usage) -> dict[str, int]:
    """The conventions count cached tokens as input, which the API does not."""
    return {
        "gen_ai.usage.input_tokens": usage.total_tokens - usage.output_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_input_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_creation_input_tokens,
    }
