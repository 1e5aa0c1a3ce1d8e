"""What serving and tracing add to a round's CPU: `python -m benchmarks.service`.

Each workload runs in a route under uvicorn, in a process of its own, with the model and the client in two others.
The baseline is a route that awaits `agent.run()` and returns the text. The variants take turns, and each figure is
the median of its turns. Tracing is the real SDK with its batch processor, whose exporter drops the spans.
"""

import argparse
import json
import random
import socket
import statistics
import sys
import time
import urllib.request
import uuid
from dataclasses import asdict

from .report import table
from .rig import Rig
from .workloads import MODEL, WORKLOADS, Shape, filler

# An instant model's deltas arrive joined. In `trickle` each comes alone, as Claude's do, and costs a write of its own.
SHAPES = WORKLOADS | {"trickle": Shape(rounds=2, calls=4, text_deltas=60, delta_delay=0.001)}
VARIANTS = {
    "run": "`agent.run()` in a route",
    "sse": "`SSEResponse`",
    "sse-all": "`SSEResponse`, arguments and results shown",
    "agui": "`AGUIResponse`",
    "agui-all": "`AGUIResponse`, arguments and results shown",
    "traced": "`agent.run()` with `Tracing`",
}
PROOF = {"run": b"lorem", "traced": b"lorem", "sse": b'"outcome":"answered"', "agui": b'"success"'}


def serve():
    import asyncio

    import uvicorn
    from ag_ui.core import RunAgentInput
    from fastapi import FastAPI
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    from fanloop import Agent, Conversation, tool
    from fanloop.otel import Tracing
    from fanloop.web import AGUIResponse, Show, SSEResponse

    class Dropping(SpanExporter):
        def export(self, spans):
            return SpanExportResult.SUCCESS

    @tool(read_only=True)
    async def work(seconds: float, size: int, note: str) -> str:
        """Return some text."""
        return filler(size)

    traces = TracerProvider()
    traces.add_span_processor(BatchSpanProcessor(Dropping()))
    tracing = Tracing(
        tracer_provider=traces, meter_provider=MeterProvider([InMemoryMetricReader()])
    )
    agent = Agent(MODEL, tools=[work], max_rounds=1000)
    traced = Agent(MODEL, tools=[work], max_rounds=1000, observers=[tracing])
    app = FastAPI()

    @app.post("/{variant}")
    async def route(variant: str, body: RunAgentInput):
        prompt, show = (
            body.messages[0].content,
            Show(arguments="all" in variant, results="all" in variant),
        )
        if variant.startswith("sse"):
            return SSEResponse(agent, prompt, show=show)
        if variant.startswith("agui"):
            return AGUIResponse(agent, body, conversation=Conversation(), show=show)
        return (await (traced if variant == "traced" else agent).run(prompt)).text

    @app.get("/cpu")
    async def cpu():
        traces.force_flush()
        return time.process_time()

    async def main():
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
        serving = asyncio.create_task(server.serve([listener]))
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        server.should_exit = True
        await serving

    asyncio.run(main())


def measure(url, variant, shape, laps):
    """Milliseconds of the service's CPU for each model request."""
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    trial, before = uuid.uuid4().hex, json.load(fetch(f"{url}/cpu"))
    for lap in range(laps):
        prompt = json.dumps({"trial": trial, "lap": lap, "conversation": 0, "shape": asdict(shape)})
        body = {
            "threadId": "t",
            "runId": "r",
            "messages": [{"id": "m", "role": "user", "content": prompt}],
        }
        headers = {"content-type": "application/json"}
        answer = fetch(
            urllib.request.Request(f"{url}/{variant}", json.dumps(body).encode(), headers)
        ).read()
        if PROOF[variant.removesuffix("-all")] not in answer[-500:]:
            sys.exit(f"{variant} did not finish its run: {answer[-500:]!r}")
    return (json.load(fetch(f"{url}/cpu")) - before) * 1000 / laps / (shape.rounds + 1)


def cell(turns, variant):
    """The plain route's cost, or another variant's over it within a turn."""
    if variant == "run":
        return f"{statistics.median(turn['run'] for turn in turns):.2f} ms"
    return f"{statistics.median(turn[variant] / turn['run'] for turn in turns):.2f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        default=["small", "round", "wide", "trickle"],
        help=", ".join(SHAPES),
    )
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    columns = []
    with Rig(strict=False) as rig:
        url = rig.read(rig.start(sys.executable, "service", "--serve")).strip()
        for name in arguments.workloads:
            shape = SHAPES[name].tiny() if arguments.tiny else SHAPES[name]
            turns = 1 if arguments.tiny else 11
            laps = (
                max(1, 160 // (shape.rounds * (shape.calls + 8)))
                if shape.instant and not arguments.tiny
                else 1
            )
            # In a fixed order, the periodic full garbage collection would land on the same variant in every turn.
            orders = [
                random.Random(turn).sample(list(VARIANTS), len(VARIANTS))
                for turn in range(turns + 1)
            ]
            taken = [{each: measure(url, each, shape, laps) for each in order} for order in orders]
            columns.append(taken[1:])  # the first turn warms up
    rows = [
        [title, *(cell(turns, variant) for turns in columns)] for variant, title in VARIANTS.items()
    ]
    print(table(["CPU a round", *arguments.workloads], rows))


if __name__ == "__main__":
    serve() if "--serve" in sys.argv else main()
