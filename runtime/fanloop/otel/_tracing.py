"""The spans and metrics of runs: `Agent(observers=[Tracing()])`.

All `gen_ai.` names follow version 1.41.0 of the semantic conventions.

A run and each of its calls have a task, and so a context, of their own. A span made current there
stays current until that task ends, and is inherited by the tool's threads and sub-agents.
"""

from dataclasses import dataclass, field
from typing import Any

import msgspec
import opentelemetry.propagate  # noqa: F401  (now, and not on the event loop at the first request)
from opentelemetry import context, metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from .. import Event, Usage, events

Attributes = dict[str, Any]

_SCHEMA_URL = "https://opentelemetry.io/schemas/1.41.0"
_SECONDS_BUCKETS = [0.01 * 2**power for power in range(14)]
_QUEUE_BUCKETS = [0, *(0.01 * 2**power for power in range(20))]
_TOKEN_BUCKETS = [4**power for power in range(14)]
_CANCELLATIONS = ("CancelledError", "Cancelled")
_AGENT_NAME = context.create_key("fanloop.agent_name")


@dataclass(slots=True)
class _Operation:
    """A run, request or call whose span is open. `labels` also go on its metrics."""

    span: Span
    labels: Attributes
    context: context.Context
    context_token: Any = None


@dataclass(slots=True)
class _ServerCall:
    """A call that the API runs. Its span is never current, as nothing of it runs here."""

    operation: _Operation
    started: events.ServerToolStarted


@dataclass(slots=True)
class _TracedRun:
    """A run in progress, and what is open inside it.

    Attributes:
        queued: The seconds for which the requests of its finished rounds have waited.
        queued_in_round: Those for which the attempts that this round has sent have waited.
    """

    operation: _Operation
    queued: float = 0
    queued_in_round: float = 0
    request: _Operation | None = None
    calls: dict[str, _Operation] = field(default_factory=dict)
    server_calls: dict[str, _ServerCall] = field(default_factory=dict)


class Tracing:
    """An observer that records each run, model request and call. One serves any number of agents.

    It holds a run's open spans from `run_started` to `run_finished`, and nothing afterwards.

    A `chat` span begins when its request is sent, and may overlap the calls that it asked for. A
    background call has one span, from its `round` to its `last_round`. A call whose sub-agent waits
    for approval ends with the outcome `paused`, and gets a new span in the run that resumes it. A
    call that the API runs has the `tool.type` `extension`, and lasts from when its input has
    streamed until its result has. A cancelled run or a pause is no failure. An attempt that did
    not wait counts as 0 in `fanloop.request.queued`.

    The names are those of version 1.41.0 of the GenAI conventions, as the schema URL declares.
    Later versions rename some, so the SDK's own spans say `cache_write` for `cache_creation`.

    Args:
        agent_name: Names the top run. A sub-agent is named after its tool.
        provider_name: Who serves the model: `anthropic`, `aws.bedrock` or `gcp.vertex_ai`.
        tool_content: Also record each call's arguments and result.
        tracer_provider, meter_provider: By default the global ones.
    """

    traces_requests = True  # so the SDK's own span for a request is left out

    def __init__(
        self,
        agent_name: str | None = None,
        *,
        provider_name: str = "anthropic",
        tool_content: bool = False,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        self._agent_name = agent_name
        self._provider_name = provider_name
        self._tool_content = tool_content
        self._tracer = trace.get_tracer(
            "fanloop", tracer_provider=tracer_provider, schema_url=_SCHEMA_URL
        )
        meter = metrics.get_meter("fanloop", meter_provider=meter_provider, schema_url=_SCHEMA_URL)
        self._tokens = meter.create_histogram(
            "gen_ai.client.token.usage",
            unit="{token}",
            description="Tokens used",
            explicit_bucket_boundaries_advisory=_TOKEN_BUCKETS,
        )
        self._durations = meter.create_histogram(
            "gen_ai.client.operation.duration",
            unit="s",
            description="Time taken",
            explicit_bucket_boundaries_advisory=_SECONDS_BUCKETS,
        )
        self._waits = meter.create_histogram(
            "fanloop.request.queued",
            unit="s",
            description="Time for which a request waited to be sent",
            explicit_bucket_boundaries_advisory=_QUEUE_BUCKETS,
        )
        self._runs: dict[str, _TracedRun] = {}
        self.providers = (tracer_provider, meter_provider)

    def __eq__(self, other: object) -> bool:
        """A sub-agent drops an observer that equals its parent's, and so makes no span twice."""
        return isinstance(other, Tracing) and self.providers == other.providers

    def __hash__(self) -> int:
        return hash(self.providers)

    def __call__(self, event: Event) -> None:
        """Record one event."""
        if event.type == "run_started":
            self._runs[event.run_id] = _TracedRun(self._start_run(event))
            return
        run = self._runs.get(event.run_id)
        if run is None:
            return
        match event.type:
            case "tool_started":
                run.calls[event.call_id] = self._start_call(run.operation, event)
            case "tool_finished" if event.call_id in run.calls:
                self._finish_call(run.calls.pop(event.call_id), event)
            case "tool_backgrounded" if event.call_id in run.calls:
                span = run.calls[event.call_id].span
                span.add_event("fanloop.backgrounded", {"fanloop.round": event.round})
            case "server_tool_started":
                run.server_calls[event.call_id] = self._start_server_call(run.operation, event)
            case "server_tool_finished" if event.call_id in run.server_calls:
                self._finish_server_call(run.server_calls.pop(event.call_id), event)
            case "reply_discarded":
                for call_id, call in list(run.server_calls.items()):
                    if call.started.round == event.round:
                        self._abandon(run.server_calls.pop(call_id), "discarded", event.time)
            case "request_started":
                run.queued_in_round += event.queued
                self._record_wait(event.model, event.queued, event)
                run.request = self._start_request(event)
            case "request_finished" if run.request:
                self._finish_request(run.request, event)
                run.request = None
            case "round_finished":
                self._finish_round(run, event)
            case "cache_refreshed":
                self._record_refresh(run.operation, event)
            case "cache_missed":
                run.operation.span.add_event("fanloop.cache_missed", _describe_miss(event))
            case "run_finished":
                del self._runs[event.run_id]
                for call in run.server_calls.values():
                    self._abandon(call, "interrupted", event.time)
                # Not as `gen_ai.usage`, which backends add up over all the spans of a trace.
                totals = _token_counts(event.usage, "fanloop.usage")
                details = {"fanloop.outcome": event.outcome, "fanloop.queued": run.queued, **totals}
                self._finish(run.operation, event.duration, event.error, details)

    def _start_run(self, event: events.RunStarted) -> _Operation:
        title = "invoke_agent"
        labels = self._labels("invoke_agent") | {"gen_ai.request.model": event.model}
        if name := context.get_value(_AGENT_NAME) or self._agent_name:
            title = f"invoke_agent {name}"
            labels["gen_ai.agent.name"] = str(name)
        details = {"fanloop.run.id": event.run_id}
        return self._start(title, labels, details, parent=context.get_current())

    def _start_request(self, event: events.RequestStarted) -> _Operation:
        labels = self._labels("chat") | {"gen_ai.request.model": event.model}
        details = {
            "gen_ai.request.stream": True,
            "fanloop.round": event.round,
            "fanloop.attempt": event.attempt,
            "fanloop.queued": event.queued,
        }
        # Under the current span and not the run's, as middleware may have opened one between them.
        parent = context.get_current()
        title = f"chat {event.model}"
        return self._start(title, labels, details, parent=parent, kind=SpanKind.CLIENT)

    def _finish_request(self, request: _Operation, event: events.RequestFinished) -> None:
        context.detach(request.context_token)
        details: Attributes = {}
        if event.reply_id:
            request.labels["gen_ai.response.model"] = event.model
            details["gen_ai.response.id"] = event.reply_id
            details |= self._count_tokens(event.usage, request.labels, request.context)
        if event.request_id:
            details["fanloop.request.id"] = event.request_id
        if event.usd is not None:
            details["fanloop.usd"] = event.usd
        if event.stop_reason:
            details["gen_ai.response.finish_reasons"] = [event.stop_reason]
        error = None if event.error in _CANCELLATIONS else event.error
        self._finish(request, event.duration, error, details)

    def _count_tokens(
        self, usage: Usage, labels: Attributes, span_context: context.Context
    ) -> Attributes:
        """Add a request's tokens to the metric, and give them as attributes for its span."""
        counts = _token_counts(usage, "gen_ai.usage")
        for kind in ("input", "output"):
            tokens = counts[f"gen_ai.usage.{kind}_tokens"]
            self._tokens.record(tokens, labels | {"gen_ai.token.type": kind}, span_context)
        return counts

    def _finish_round(self, run: _TracedRun, event: events.RoundFinished) -> None:
        unsent = round(event.queued - run.queued_in_round, 6)
        if unsent > 0 and event.stop_reason is None:  # the run has ended in the queue
            self._record_wait(run.operation.labels["gen_ai.request.model"], unsent, event)
        run.queued += event.queued
        run.queued_in_round = 0

    def _record_wait(self, model: str, seconds: float, ending: Event) -> None:
        """Record a request's time in the queue, which lasted until the event `ending`."""
        labels = {"gen_ai.provider.name": self._provider_name, "gen_ai.request.model": model}
        self._waits.record(seconds, labels)
        if seconds:
            attributes = labels | {"fanloop.round": ending.round}
            began = _nanoseconds(ending.time - seconds)
            span = self._tracer.start_span(
                f"queue {model}", attributes=attributes, start_time=began
            )
            span.end(_nanoseconds(ending.time))

    def _record_refresh(self, run: _Operation, event: events.CacheRefreshed) -> None:
        """It has an operation of its own, so that the count and times of `chat` are of replies."""
        labels = self._labels("refresh_cache") | {"gen_ai.request.model": event.model}
        title = f"refresh_cache {event.model}"
        began = _nanoseconds(event.time - event.duration)
        span = self._tracer.start_span(title, run.context, SpanKind.CLIENT, start_time=began)
        refresh = _Operation(span, labels, context=trace.set_span_in_context(span, run.context))
        details = self._count_tokens(event.usage, labels, refresh.context)
        if event.usd is not None:
            details["fanloop.usd"] = event.usd
        self._finish(refresh, event.duration, None, details)

    def _start_call(self, run: _Operation, event: events.ToolStarted) -> _Operation:
        labels, details = self._describe_call(event, "function")
        # Under the run's span and not the current one, which for an early start is the request's.
        parent = context.set_value(_AGENT_NAME, event.name, run.context)
        return self._start(f"execute_tool {event.name}", labels, details, parent=parent)

    def _finish_call(self, call: _Operation, event: events.ToolFinished) -> None:
        details: Attributes = {
            "fanloop.outcome": event.outcome,
            "fanloop.last_round": event.round,
            "fanloop.queued": event.queued,
            "fanloop.attempts": event.attempts,
        }
        if self._tool_content and event.outcome != "paused":
            details["gen_ai.tool.call.result"] = _as_text(event.content)
        error = None
        if event.outcome == "error":
            error = type(event.exception).__name__
        elif event.outcome == "timeout":
            error = "timeout"
        self._finish(call, event.duration, error, details)

    def _start_server_call(self, run: _Operation, event: events.ServerToolStarted) -> _ServerCall:
        labels, details = self._describe_call(event, "extension")
        title = f"execute_tool {event.name}"
        span = self._tracer.start_span(title, run.context, SpanKind.INTERNAL, labels | details)
        operation = _Operation(span, labels, context=trace.set_span_in_context(span, run.context))
        return _ServerCall(operation, event)

    def _finish_server_call(self, call: _ServerCall, event: events.ServerToolFinished) -> None:
        details: Attributes = {
            "fanloop.outcome": "error" if event.is_error else "ok",
            "fanloop.last_round": event.round,
        }
        if self._tool_content:
            details["gen_ai.tool.call.result"] = _as_text(event.content)
        error = "server_tool_error" if event.is_error else None
        self._finish(call.operation, event.time - call.started.time, error, details)

    def _abandon(self, call: _ServerCall, outcome: events.CallOutcome, time: float) -> None:
        """End the span of a call whose result this run will not get."""
        self._finish(call.operation, time - call.started.time, None, {"fanloop.outcome": outcome})

    def _describe_call(
        self, event: events.ToolStarted | events.ServerToolStarted, tool_type: str
    ) -> tuple[Attributes, Attributes]:
        """Its labels, and its span's further attributes."""
        labels = self._labels("execute_tool") | {"gen_ai.tool.name": event.name}
        details = {
            "gen_ai.tool.call.id": event.call_id,
            "gen_ai.tool.type": tool_type,
            "fanloop.round": event.round,
        }
        if self._tool_content:
            details["gen_ai.tool.call.arguments"] = _as_text(event.input)
        return labels, details

    def _labels(self, operation: str) -> Attributes:
        """What the conventions require of every metric."""
        return {"gen_ai.operation.name": operation, "gen_ai.provider.name": self._provider_name}

    def _start(
        self,
        title: str,
        labels: Attributes,
        details: Attributes,
        *,
        parent: context.Context,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> _Operation:
        """Start a span, and make it current."""
        span = self._tracer.start_span(title, parent, kind, labels | details)
        current = trace.set_span_in_context(span, parent)
        return _Operation(span, labels, context=current, context_token=context.attach(current))

    def _finish(
        self, operation: _Operation, duration: float, error: str | None, details: Attributes
    ) -> None:
        """Of an error only the type is recorded: its message may hold anything."""
        if error:
            operation.labels["error.type"] = error
            operation.span.set_status(StatusCode.ERROR)
        operation.span.set_attributes(operation.labels | details)
        operation.span.end()
        self._durations.record(duration, operation.labels, operation.context)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)


def _describe_miss(miss: events.CacheMissed) -> Attributes:
    details: Attributes = {
        "fanloop.round": miss.round,
        "fanloop.cache_miss.cause": miss.cause,
        "fanloop.cache_miss.tokens": miss.tokens,
    }
    if miss.usd is not None:
        # Not as `fanloop.usd`, since the request's own includes it.
        details["fanloop.cache_miss.usd"] = miss.usd
    return details


def _token_counts(usage: Usage, prefix: str) -> Attributes:
    """The conventions count cached tokens as input, which the API does not."""
    return {
        f"{prefix}.input_tokens": usage.total_tokens - usage.output_tokens,
        f"{prefix}.output_tokens": usage.output_tokens,
        f"{prefix}.cache_read.input_tokens": usage.cache_read_input_tokens,
        f"{prefix}.cache_creation.input_tokens": usage.cache_creation_input_tokens,
    }
