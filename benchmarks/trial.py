"""One measured run of one contender, checked to have done the whole job."""

import contextlib
import gc
import json
import os
import resource
import statistics
import sys
import time
import urllib.request
import uuid
from dataclasses import asdict, replace

import anyio

from .workloads import DELTA_SIZE, STRAGGLER_RESULT, Shape, filler, percentile

WARM_UP = Shape(rounds=2, calls=2)


def functions(setup, ran):
    """The tool that the model calls, and as many idle ones as the setup asks for."""

    def make(name):
        async def work(seconds: float, size: int, note: str) -> str:
            if seconds:
                await anyio.sleep(seconds)
            next(ran)
            return filler(size)

        def work_sync(seconds: float, size: int, note: str) -> str:
            if seconds:
                time.sleep(seconds)
            next(ran)
            return filler(size)

        function = work_sync if setup.sync else work
        function.__name__ = function.__qualname__ = name
        function.__doc__ = (
            "Wait, then return some text.\n\nArgs:\n"
            "    seconds: How long to wait.\n    size: How much text to return.\n    note: Ignored.\n"
        )
        return function

    return [make("work"), *(make(f"idle_{n}") for n in range(1, setup.tools))]


def straggler(shape):
    """The tool of the one slow call. A contender that can is told to wait no longer than usual."""

    async def straggle(seconds: float) -> str:
        """Take a long time.

        Args:
            seconds: How long.
        """
        await anyio.sleep(seconds)
        return STRAGGLER_RESULT

    straggle.background_after = shape.tool_time
    return straggle


async def laps(converse, shape, seconds=0.0):
    """Run the shape's conversations, again and again for `seconds`. Returns the trial's id and the number of laps."""
    trial, lap, end = uuid.uuid4().hex, 0, time.perf_counter() + seconds
    fields, expected = asdict(shape), filler(shape.text_deltas * DELTA_SIZE)

    async def one(conversation):
        if shape.start_within:
            await anyio.sleep(shape.start_within * conversation / shape.conversations)
        prompt = {"trial": trial, "lap": lap, "conversation": conversation, "shape": fields}
        answer = await converse(json.dumps({**prompt, "document": filler(shape.prompt_bytes)}))
        if answer.strip() != expected.strip():
            raise RuntimeError(f"The final text is wrong: {answer[:200]!r}")

    while not lap or time.perf_counter() < end:
        if shape.conversations == 1:
            await one(0)
        else:
            async with anyio.create_task_group() as tasks:
                for conversation in range(shape.conversations):
                    tasks.start_soon(one, conversation)
        lap += 1
    return trial, lap


async def measure(module, setup, shape, seconds=0.0, delay=0.0, around=contextlib.nullcontext):
    ran = iter(range(sys.maxsize))  # `next` is atomic, so threads can count with it.
    tools = functions(setup, ran) + ([straggler(shape)] if shape.straggler else [])
    if shape.wire != "plain":
        variable = "BENCHMARK_LINK_URL" if shape.wire == "link" else "BENCHMARK_TLS_URL"
        os.environ["ANTHROPIC_BASE_URL"] = os.environ[variable]
        os.environ["SSL_CERT_FILE"] = os.environ["BENCHMARK_AUTHORITY"]
    async with module.connect(setup) as client:
        converse = module.build(client, [module.define(each, setup) for each in tools], setup)
        await laps(converse, replace(WARM_UP, wire=shape.wire), seconds / 10)
        gc.collect()
        await anyio.sleep(delay)
        ran_before, memory, cpu = next(ran), peak_memory(), time.process_time()
        began = time.perf_counter()
        with around():
            trial, count = await laps(converse, shape, seconds)
        cpu, peak = time.process_time() - cpu, peak_memory()
        wall = time.perf_counter() - began
        served = server_report(trial, os.environ["BENCHMARK_PLAIN_URL"])
    conversations, latencies = count * shape.conversations, served["latencies"]
    rounds, calls = conversations * shape.rounds, next(ran) - ran_before - 1
    if (len(latencies), calls) != (rounds, rounds * shape.calls):
        raise RuntimeError(
            f"Ran {len(latencies)} of {rounds} rounds and {calls} of {rounds * shape.calls} calls"
        )
    return {
        "cpu_ms": 1e3 * cpu / (rounds + conversations),
        "total_s": wall / count,
        "mean_ms": 1e3 * statistics.fmean(latencies),
        "p50_ms": 1e3 * percentile(latencies, 0.5),
        "p99_ms": 1e3 * percentile(latencies, 0.99),
        "peak_mb": peak / 1e6,
        "conversation_kb": (peak - memory) / 1e3 / shape.conversations,
        "server_load": served["server_load"],
        "sent_mb": served["bytes_received"] / 1e6 / conversations,
    }


def run(module, setup, *args, **options):
    backend = "trio" if setup.loop == "trio" else "asyncio"
    loop_options = {"use_uvloop": True} if setup.loop == "uvloop" else {}
    return anyio.run(
        lambda: measure(module, setup, *args, **options),
        backend=backend,
        backend_options=loop_options,
    )


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def server_report(trial, url):
    messages = [{"role": "user", "content": json.dumps({"report": trial})}]
    body = json.dumps({"model": "report", "max_tokens": 32_000, "messages": messages}).encode()
    with urllib.request.urlopen(f"{url}/v1/messages", body) as response:
        return json.loads(json.load(response)["content"][0]["text"])
