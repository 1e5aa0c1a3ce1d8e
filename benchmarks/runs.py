"""What `Runs` costs beside a plain stored run, how late a watcher hears, and what idle ones cost.

    python -m benchmarks.runs [--postgres DSN]

The turns are those of the `live` workload: 200 at once, over TLS and at a real pace. A plain
run opens its conversation and reads its own events. CPU is that of the Python processes named, with
all their threads, and without PostgreSQL's. A watcher's delay runs from the time in an event until
the watcher has it. Idle watchers follow turns that a worker in another process holds.
"""

import argparse
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from statistics import median, quantiles

import anyio

from fanloop import Agent, Client
from fanloop.runs import Runs

from .databases import databases, empty_database
from .workloads import LIVE, MODEL


async def work(seconds: float, size: int, note: str) -> str:
    """Do a piece of work."""
    await anyio.sleep(seconds)
    return "x" * size


@contextmanager
def model_server():
    command = [sys.executable, "-m", "benchmarks.server"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        variables = json.loads(server.stdout.readline())
        os.environ["SSL_CERT_FILE"] = variables["BENCHMARK_AUTHORITY"]
        yield variables["BENCHMARK_TLS_URL"]


async def for_each_turn(shape, converse):
    """The seconds of CPU that this process takes for `converse(id, prompt)` on all the turns."""
    trial = uuid.uuid4().hex
    gc.collect()
    began = time.process_time()
    async with anyio.create_task_group() as tasks:
        for number in range(shape.conversations):
            prompt = {"trial": trial, "lap": 0, "conversation": number, "shape": asdict(shape)}
            tasks.start_soon(converse, f"{trial}/{number}", json.dumps(prompt))
            await anyio.sleep(shape.start_within / shape.conversations)
    return time.process_time() - began


async def plain_runs(store, agent, shape):
    async def converse(id, prompt):
        async with (
            store.open(id) as conversation,
            agent.stream(prompt, conversation=conversation) as run,
        ):
            async for _ in run:
                pass
        assert run.result.outcome == "answered"

    return await for_each_turn(shape, converse)


async def watched_turns(runs, shape):
    """Seconds of CPU, and each event's delay."""
    delays = []

    async def converse(id, prompt):
        await runs.start(id, prompt)
        async for _, event in runs.watch(id):
            delays.append(time.time() - event.time)
        assert event.outcome == "answered", event

    return await for_each_turn(shape, converse), delays


async def call_and_watch(new_store, shape):
    async with new_store() as store:
        return await watched_turns(Runs(store, None), shape)


async def watch_idly(new_store, ids, seconds):
    """The share of a core that watchers take while nothing happens."""
    async with new_store() as store, anyio.create_task_group() as tasks:
        runs = Runs(store, None)
        for id in ids:
            tasks.start_soon(runs.wait, id)
        await anyio.sleep(seconds / 3)
        await runs.read(ids[0])  # behind the watchers' first reads
        began = time.process_time()
        await anyio.sleep(seconds)
        share = (time.process_time() - began) / seconds
        tasks.cancel_scope.cancel()
    return share


async def measure(new_store, url, other_process, options):
    async def elsewhere(*arguments):
        return await anyio.to_thread.run_sync(other_process.submit(anyio.run, *arguments).result)

    shape = LIVE.tiny() if options.tiny else LIVE
    agent = Agent(MODEL, tools=[work], client=Client(api_key="dummy", base_url=url))
    async with new_store() as store:
        await plain_runs(store, agent, LIVE.tiny())
        plain = []
        watched = []
        for _ in range(options.repeats):
            plain.append(await plain_runs(store, agent, shape))
            async with Runs(store, agent) as runs:
                cpu, _ = await watched_turns(runs, shape)
            watched.append(cpu)

        async with Runs(store, agent):
            began = time.process_time()
            watchers_cpu, delays = await elsewhere(call_and_watch, new_store, shape)
            apart = watchers_cpu + time.process_time() - began

        ids = [f"idle/{number}" for number in range(5 if options.tiny else 1000)]
        async with Runs(store, lambda *_: anyio.sleep_forever(), grace=0, max_turns=1000) as runs:
            async with anyio.create_task_group() as tasks:
                for id in ids:
                    tasks.start_soon(runs.start, id, "Wait.")
            idle = await elsewhere(watch_idly, new_store, ids, 0.1 if options.tiny else 4)

    rounds = shape.conversations * (shape.rounds + 1)
    return [
        f"{1e3 * median(plain) / rounds:.1f}",
        f"{median(watched) / median(plain):.2f}x",
        f"{apart / median(plain):.2f}x",
        f"{1e3 * median(delays):.0f}",
        f"{1e3 * quantiles(delays, n=100)[-1]:.0f}",
        f"{idle:.1%}",
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--postgres", metavar="DSN", default=os.getenv("FANLOOP_TEST_POSTGRES"))
    parser.add_argument("--repeats", type=int, default=1, help="of the comparison of CPU")
    parser.add_argument("--tiny", action="store_true", help="small sizes")
    options = parser.parse_args()

    print(
        "| store | CPU of a plain round, ms | `Runs` and watchers in one process | in two, together "
        "| delay in the other process: median, ms | p99, ms | 1,000 idle watchers, of a core |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")
    context = multiprocessing.get_context("spawn")
    with model_server() as url, ProcessPoolExecutor(1, context) as other_process:
        for name, dsn in databases(options.postgres).items():
            with empty_database(dsn) as new_store:
                figures = anyio.run(measure, new_store, url, other_process, options)
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
