"""Tracing, with the real OpenTelemetry SDK."""

import anthropic
import anyio
import pytest
from cache_support import at_a_limit, with_a_long_call, with_a_miss
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics
from opentelemetry.trace import SpanKind, StatusCode
from support import MODEL, QUICK, of_type, on_a_virtual_clock, scripted
from web_support import FOUND, SEARCH, WEB_SEARCH

from fanloop import Agent, Client, RequestRejected, ToolError, tool
from fanloop.otel import Tracing
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, thinking

CHAT = f"chat {MODEL}"


class Recorder:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.traces = TracerProvider(shutdown_on_exit=False)
        self.traces.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.span = self.traces.get_tracer("application").start_as_current_span

    def tracing(self, *name, **options):
        return [Tracing(*name, tracer_provider=self.traces, meter_provider=self.meters, **options)]

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def paths(self):
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}

        def path(span):
            return f"{path(spans[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, spans.values()))

    def points(self, name):
        scopes = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [
            p
            for scope in scopes
            for each in scope.metrics
            if each.name == name
            for p in each.data.data_points
        ]

    def everything(self):
        return "".join(span.to_json() for span in self.exporter.get_finished_spans()) + str(
            self.reader.get_metrics_data()
        )


@pytest.fixture
def otel(caplog):
    yield Recorder()
    # The SDK reports a bad attribute or a context that is detached out of order only in its log.
    assert not [
        record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")
    ]


async def test_spans_nest_across_concurrent_calls_threads_and_subagents(otel):
    arrived = {"a": anyio.Event(), "b": anyio.Event()}

    async def meet(me: str, other: str) -> str:
        arrived[me].set()
        await arrived[other].wait()
        with otel.span(f"inside {me}"):
            return me

    def blocking() -> str:
        with otel.span("in a thread"):
            return "done"

    helper, _ = scripted(
        call("blocking"), "Helped.", tools=[blocking], observers=otel.tracing("its own")
    )
    tools = [
        tool(meet, name="a", read_only=True),
        tool(meet, name="b"),
        helper.as_tool("helper", "Helps."),
    ]
    calls = [call("a", me="a", other="b"), call("b", me="b", other="a"), call("helper", task="go")]
    agent, _ = scripted(calls, "Done.", tools=tools, observers=otel.tracing("desk"))
    with otel.span("route") as route:
        await agent.run("go")
        assert trace.get_current_span() is route
    top = "route > invoke_agent desk"
    sub = f"{top} > execute_tool helper > invoke_agent helper"
    assert otel.paths() == sorted(
        [
            *("route", top, sub, f"{top} > execute_tool helper"),
            *[f"{top} > {CHAT}", f"{sub} > {CHAT}"] * 2,
            *(
                f"{top} > execute_tool {name}{below}"
                for name in "ab"
                for below in ("", f" > inside {name}")
            ),
            *(f"{sub} > execute_tool blocking{below}" for below in ("", " > in a thread")),
        ]
    )


async def test_concurrent_runs_have_a_trace_each(otel):
    async def noop() -> None: ...

    agent, _ = scripted(
        respond=lambda request: "Done." if len(request["messages"]) > 1 else call("noop"),
        tools=[noop],
        observers=otel.tracing(),
    )
    async with anyio.create_task_group() as group:
        for _ in range(10):
            group.start_soon(agent.run, "go")
    traces = [span.context.trace_id for span in otel.exporter.get_finished_spans()]
    assert [traces.count(each) for each in set(traces)] == [4] * 10


async def test_a_call_still_starts_while_its_reply_streams(otel):
    ran = anyio.Event()

    @tool(read_only=True)
    async def early() -> None:
        ran.set()

    agent, _ = scripted(
        Reply(call("early"), "More.", ran.wait), "Done.", tools=[early], observers=otel.tracing()
    )
    with anyio.fail_after(10):
        await agent.run("go")
    assert otel.named("execute_tool early")[0].start_time < otel.named(CHAT)[0].end_time
    assert "invoke_agent > execute_tool early" in otel.paths()


@pytest.mark.parametrize("sdk_middleware", [False, True])
async def test_a_request_has_one_span_though_the_sdk_traces_too(otel, sdk_middleware):
    async def passing(request, call_next):
        return await call_next(request)

    options = {
        "open_telemetry": {"tracer_provider": otel.traces},
        "middleware": [passing] * sdk_middleware,
    }
    client = ScriptedModel("One.", "Two.").client(**options)
    await Agent(MODEL, client=client).run("go")
    assert len(otel.paths()) == 1  # the SDK's own
    otel.exporter.clear()
    await Agent(MODEL, client=client, observers=otel.tracing()).run("go")
    assert otel.paths() == ["invoke_agent", f"invoke_agent > {CHAT}"]


def client_for(kind, url):
    async def passing(request, call_next):
        return await call_next(request)

    if kind == "libcurl":
        return Client(api_key="dummy", base_url=url)
    if kind == "signed":
        keys = {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1"}
        return anthropic.AsyncAnthropicAWS(base_url=url, workspace_id="w", **keys)
    middleware = [passing] * (kind == "sdk middleware")
    return anthropic.AsyncAnthropic(api_key="dummy", base_url=url, middleware=middleware)


@pytest.mark.parametrize("propagates", [True, False])
@pytest.mark.parametrize("kind", ["libcurl", "sdk", "sdk middleware", "signed"])
async def test_each_attempt_sends_the_context_of_its_own_span(otel, kind, propagates, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY_PROPAGATION", str(propagates))
    model = ScriptedModel(Failure(529), "One.", "Two.", "Untraced.")
    async with model.serve() as url:
        client = await anyio.to_thread.run_sync(client_for, kind, url)
        for _ in range(2):  # the second on the connection of the first
            await Agent(MODEL, client=client, retry=QUICK, observers=otel.tracing()).run("go")
        await Agent(MODEL, client=client).run("go")
        if kind != "libcurl":
            await client.close()
    spans = [span.context for span in otel.named(CHAT)]
    expected = [f"00-{span.trace_id:032x}-{span.span_id:016x}" * propagates for span in spans]
    assert [headers.get("traceparent", "")[:-3] for headers in model.headers] == [*expected, ""]
    assert not any("traceparent" in headers["authorization"] for headers in model.headers)


async def test_a_backend_that_adds_up_a_traces_usage_counts_each_token_once(otel):
    usage = {"input_tokens": 900, "output_tokens": 100}
    helper = scripted(Reply("Helped.", usage=usage))[0].as_tool("helper", "Helps.")
    steps = Reply(call("helper", task="go"), usage=usage), Reply("Done.", usage=usage)
    await scripted(*steps, tools=[helper], observers=otel.tracing())[0].run("go")
    counts = [
        count
        for span in otel.exporter.get_finished_spans()
        for name, count in span.attributes.items()
        if name.startswith("gen_ai.usage.")
    ]
    assert sum(counts) == 3000


async def test_attributes_and_metrics_follow_the_conventions(otel):
    usage = {
        "input_tokens": 10,
        "output_tokens": 5,
        "cache_read_input_tokens": 100,
        "cache_creation_input_tokens": 20,
    }

    async def noop() -> None: ...

    steps = Reply({**call("noop"), "id": "x"}, usage=usage), Reply("Done.", usage=usage)
    await scripted(*steps, tools=[noop], observers=otel.tracing("desk"))[0].run("go")
    [run], chat, [noop_span] = (
        otel.named("invoke_agent desk"),
        otel.named(CHAT)[0],
        otel.named("execute_tool noop"),
    )
    assert (run.kind, chat.kind, noop_span.kind) == (
        SpanKind.INTERNAL,
        SpanKind.CLIENT,
        SpanKind.INTERNAL,
    )
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": MODEL,
        "gen_ai.response.model": MODEL,
        "gen_ai.response.finish_reasons": ("tool_use",),
        "gen_ai.usage.input_tokens": 130,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 100,
        "gen_ai.usage.cache_creation.input_tokens": 20,
    }
    assert {name: chat.attributes[name] for name in expected} == expected
    assert (run.attributes["gen_ai.agent.name"], run.attributes["fanloop.usage.input_tokens"]) == (
        "desk",
        260,
    )
    assert (
        noop_span.attributes["gen_ai.tool.name"],
        noop_span.attributes["gen_ai.tool.call.id"],
    ) == ("noop", "x")
    tokens = {
        p.attributes["gen_ai.token.type"]: p.sum for p in otel.points("gen_ai.client.token.usage")
    }
    durations = {
        p.attributes["gen_ai.operation.name"]: p
        for p in otel.points("gen_ai.client.operation.duration")
    }
    assert tokens == {"input": 260, "output": 10}
    assert {name: point.count for name, point in durations.items()} == {
        "invoke_agent": 1,
        "chat": 2,
        "execute_tool": 1,
    }
    assert durations["invoke_agent"].sum > durations["chat"].sum > 0


@pytest.mark.parametrize("tool_content", [False, True])
async def test_failures_are_recorded_by_type_and_content_only_when_asked_for(otel, tool_content):
    async def echo(text: str) -> str:
        return "private result"

    async def refuse() -> str:
        raise ToolError("private refusal")

    async def crash() -> str:
        raise OSError("SECRET exception")

    @tool(timeout=0.001)
    async def hang() -> None:
        await anyio.sleep_forever()

    calls = call("echo", text="private argument"), call("refuse"), call("crash"), call("hang")
    agent, _ = scripted(
        Failure(529, message="SECRET overload"),
        [thinking("SECRET thought"), "SECRET words", *calls],
        Failure(400, message="SECRET rejection"),
        system="SECRET system",
        tools=[echo, refuse, crash, hang],
        observers=otel.tracing(tool_content=tool_content),
    )
    with pytest.raises(RequestRejected):
        await agent.run("SECRET prompt")
    recorded = otel.everything()
    assert "SECRET" not in recorded
    assert [f"private {kind}" in recorded for kind in ("argument", "result", "refusal")] == [
        tool_content
    ] * 3
    spans = otel.exporter.get_finished_spans()
    errors = {
        span.name: span.attributes["error.type"]
        for span in spans
        if span.status.status_code is StatusCode.ERROR
    }
    assert errors == {
        "execute_tool refuse": "ToolError",
        "execute_tool crash": "OSError",
        "execute_tool hang": "timeout",
        CHAT: "RequestRejected",
        "invoke_agent": "RequestRejected",
    }
    assert [
        (span.attributes["fanloop.attempt"], span.status.is_ok) for span in otel.named(CHAT)[:2]
    ] == [
        (1, False),
        (2, True),
    ]


async def test_a_cancelled_run_ends_every_span_and_is_no_error(otel):
    @tool(read_only=True)
    async def hang() -> None:
        await anyio.sleep_forever()

    agent, _ = scripted(
        Reply(call("hang"), "More.", Fault.SILENCE), tools=[hang], observers=otel.tracing()
    )
    async with agent.stream("go") as run:
        async for event in run:
            if event.type == "tool_started":
                break
    assert otel.paths() == [
        "invoke_agent",
        f"invoke_agent > {CHAT}",
        "invoke_agent > execute_tool hang",
    ]
    assert all(span.status.is_ok for span in otel.exporter.get_finished_spans())
    assert otel.named("invoke_agent")[0].attributes["fanloop.outcome"] == "cancelled"


async def test_without_an_sdk_a_run_is_unchanged():
    assert (await scripted("Hello.", observers=[Tracing()])[0].run("go")).text == "Hello."


async def test_every_name_is_of_the_one_version_that_is_declared(otel):
    """The published package has the GenAI names as they were at 1.41, when they moved elsewhere."""

    async def noop() -> None: ...

    observers = otel.tracing("desk", tool_content=True)
    await scripted(call("noop"), "Done.", tools=[noop], observers=observers)[0].run("go")
    spans = otel.exporter.get_finished_spans()
    [meter] = otel.reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = [point for metric in meter.metrics for point in metric.data.data_points]
    names = {name for each in [*spans, *points] for name in each.attributes}
    names |= {metric.name for metric in meter.metrics}
    published = [*vars(gen_ai_attributes).values(), *vars(gen_ai_metrics).values()]
    assert [name for name in names if name.startswith("gen_ai.") and name not in published] == []
    assert all("gen_ai.provider.name" in point.attributes for point in points)
    declared = {meter.schema_url, *(span.instrumentation_scope.schema_url for span in spans)}
    assert declared == {"https://opentelemetry.io/schemas/1.41.0"}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # trio may start the call a round later
async def test_a_background_call_has_one_span_across_rounds(otel, anyio_backend):
    finish = anyio.Event()

    @tool(background_after=0)
    async def job() -> str:
        await finish.wait()
        return "built"

    async def let_it_finish():
        finish.set()

    steps = call("job"), Reply("Meanwhile.", let_it_finish), "Done."
    await scripted(*steps, tools=[job], observers=otel.tracing())[0].run("Go")
    [span] = otel.named("execute_tool job")
    assert span.attributes["fanloop.round"] == 1 < span.attributes["fanloop.last_round"]
    assert [event.name for event in span.events] == ["fanloop.backgrounded"]
    assert span.start_time < otel.named(CHAT)[1].start_time < span.end_time


async def test_a_servers_call_has_a_span_even_if_its_result_never_comes(otel):
    steps = Reply(SEARCH, "x", Fault.CUT), Reply(SEARCH, stop_reason="pause_turn"), [FOUND, "Wet."]
    await scripted(*steps, tools=[WEB_SEARCH], observers=otel.tracing())[0].run("Go")
    lost, found = (span.attributes for span in otel.named("execute_tool web_search"))
    assert (lost["fanloop.outcome"], found["fanloop.outcome"]) == ("discarded", "ok")
    assert (found["gen_ai.tool.type"], found["fanloop.last_round"]) == ("extension", 2)
    assert set(otel.paths()) == {
        "invoke_agent",
        f"invoke_agent > {CHAT}",
        "invoke_agent > execute_tool web_search",
    }
    assert "SECRET" not in otel.everything()


async def test_a_call_that_pauses_is_no_failure_and_has_no_result(otel):
    @tool(approval=True)
    async def pay() -> str: ...

    clerk = scripted(call("pay"), tools=[pay])[0].as_tool("clerk", "Pays.")
    observers = otel.tracing(tool_content=True)
    await scripted(call("clerk", task="Pay"), tools=[clerk], observers=observers)[0].run("Go")
    [span] = otel.named("execute_tool clerk")
    assert span.attributes["fanloop.outcome"] == "paused" and span.status.is_ok
    assert "gen_ai.tool.call.result" not in span.attributes


async def test_a_requests_span_has_its_id_and_its_cost(otel):
    events = []
    await scripted("Hello.", observers=[*otel.tracing(), events.append])[0].run("Hi")
    [request] = [event for event in events if event.type == "request_finished"]
    [span] = otel.named(CHAT)
    assert span.attributes["fanloop.request.id"] == request.request_id
    assert span.attributes["fanloop.usd"] == request.usd > 0


@on_a_virtual_clock
async def test_time_in_the_queue_has_a_span_of_its_own_before_the_request(otel):
    seen = []
    await at_a_limit(observers=otel.tracing())[0].run("go", on_event=seen.append)
    waits = [event.queued for event in of_type(seen, "request_started")]
    assert waits[0] == 0 < waits[1]
    [queue], [run] = otel.named(f"queue {MODEL}"), otel.named("invoke_agent")
    assert queue.parent.span_id == run.context.span_id
    assert (queue.end_time - queue.start_time) / 1e9 == pytest.approx(waits[1], abs=1e-5)
    assert queue.end_time <= otel.named(CHAT)[1].start_time
    assert [span.attributes["fanloop.queued"] for span in otel.named(CHAT)] == waits
    [point] = otel.points("fanloop.request.queued")
    assert (point.count, point.sum, run.attributes["fanloop.queued"]) == (2, waits[1], waits[1])


@on_a_virtual_clock
async def test_a_run_that_ends_in_the_queue_shows_its_wait(otel):
    with anyio.move_on_after(10):
        await at_a_limit(observers=otel.tracing())[0].run("go")
    assert (len(otel.named(CHAT)), len(otel.named(f"queue {MODEL}"))) == (1, 1)
    [point] = otel.points("fanloop.request.queued")
    assert point.count == 2 and point.sum > 0


@on_a_virtual_clock
async def test_a_sub_agents_refreshes_are_counted_once_and_as_no_chat(otel):
    helper, model = with_a_long_call()
    tools = [helper.as_tool("helper", "Helps.")]
    agent, _ = scripted(call("helper", task="go"), "Done.", tools=tools, observers=otel.tracing())
    result = await agent.run("go")
    refresh = f"invoke_agent > execute_tool helper > invoke_agent helper > refresh_cache {MODEL}"
    assert otel.paths().count(refresh) == len(model.refreshes) == 2
    assert len(otel.named(CHAT)) == 4

    def total(name):
        return sum(span.attributes.get(name, 0) for span in otel.exporter.get_finished_spans())

    tokens = total("gen_ai.usage.input_tokens") + total("gen_ai.usage.output_tokens")
    assert tokens == result.usage.total_tokens
    assert sum(point.sum for point in otel.points("gen_ai.client.token.usage")) == tokens
    assert total("fanloop.usd") == pytest.approx(result.usd)


async def test_a_cache_miss_is_an_event_of_the_runs_span(otel):
    seen = []
    await with_a_miss(observers=otel.tracing())[0].run("go", on_event=seen.append)
    [miss], [event] = of_type(seen, "cache_missed"), otel.named("invoke_agent")[0].events
    assert event.name == "fanloop.cache_missed" and miss.usd > 0
    assert event.attributes == {
        "fanloop.round": 2,
        "fanloop.cache_miss.cause": "unknown",
        "fanloop.cache_miss.tokens": miss.tokens,
        "fanloop.cache_miss.usd": miss.usd,
    }
