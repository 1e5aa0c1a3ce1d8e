"""What each store adds to a round, beside LangGraph's SQLite checkpointer, and how the stores scale.

    python -m benchmarks.stores [--postgres DSN]

Durability is the same: SQLite in WAL mode with synchronous=FULL, and each step on disk before the next begins, which
LangGraph calls durability="sync". Tools have side effects. The files are in the temporary folder, so set TMPDIR to a
real disk. A round's time is taken by the server, from one request to the next.
"""

import argparse
import gc
import json
import os
import sys
import tempfile
import time
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from itertools import count, pairwise
from statistics import median
from types import SimpleNamespace

import anyio

from . import trial
from .report import table
from .rig import Rig, peers_python
from .workloads import MAX_TOKENS, MODEL, WORKLOADS, Setup, Shape, filler

# fanloop and LangGraph are imported where they are used, since each lives in an environment without the other.

SHAPES = {
    "10 rounds of 1 call": Shape(rounds=10),
    "10 rounds of 8 calls": WORKLOADS["round"],
    "40 rounds of 4 calls, 2 kB results": Shape(rounds=40, calls=4, result_bytes=2000),
}
PEER = "LangGraph, SQLite"


def fanloop_contender(stored, dsn):
    from fanloop import Agent

    from .contenders import ours
    from .databases import empty_database

    @asynccontextmanager
    async def connect(setup):
        async with AsyncExitStack() as stack:
            yield (
                await stack.enter_async_context(stack.enter_context(empty_database(dsn))())
                if stored
                else None
            )

    def build(store, tools, setup):
        agent = Agent(MODEL, tools=tools, max_tokens=MAX_TOKENS)

        async def converse(prompt):
            if store is None:
                return (await agent.run(prompt)).text
            async with store.open(uuid.uuid4().hex) as conversation:
                return (await agent.run(prompt, conversation=conversation)).text

        return converse

    return SimpleNamespace(connect=connect, define=ours.define, build=build)


def langgraph_contender(stored, dsn):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    from .contenders import langgraph_agent

    @asynccontextmanager
    async def connect(setup):
        with tempfile.TemporaryDirectory() as folder:
            async with (
                langgraph_agent.connect(setup) as client,
                AsyncSqliteSaver.from_conn_string(f"{folder}/a") as db,
            ):
                await db.conn.execute("PRAGMA synchronous = FULL")
                yield client, db if stored else None

    def build(connected, tools, setup):
        client, saver = connected
        model = ChatAnthropic(
            model=MODEL, max_tokens=MAX_TOKENS, async_client=client, streaming=True
        )
        agent, options = (
            create_agent(model, tools, checkpointer=saver),
            {"durability": "sync"} if stored else {},
        )

        async def converse(prompt):
            start = {"messages": [{"role": "user", "content": prompt}]}
            state = await agent.ainvoke(
                start, {"configurable": {"thread_id": uuid.uuid4().hex}}, **options
            )
            return state["messages"][-1].text

        return converse

    return SimpleNamespace(connect=connect, define=langgraph_agent.define, build=build)


def serve_trials(contender):
    for job in map(json.loads, sys.stdin):
        module = contender(job["stored"], job["dsn"])
        print(
            json.dumps(
                trial.run(module, Setup(early=False), Shape(**job["shape"]), job["seconds"])
            ),
            flush=True,
        )


def compare(databases, options):
    shapes = {"tiny": Shape(rounds=2)} if options.tiny else SHAPES
    with Rig(strict=False) as rig:
        ours = rig.start(sys.executable, "stores", "--worker", "fanloop")
        rows = {f"fanloop, {name}": (ours, dsn) for name, dsn in databases.items()}
        if not options.tiny:
            rows[PEER] = rig.start(peers_python(), "stores", "--worker", "langgraph"), None

        def measure(worker, dsn, shape, stored):
            job = {
                "stored": stored,
                "dsn": dsn,
                "shape": asdict(shape),
                "seconds": 0 if options.tiny else 0.2,
            }
            print(json.dumps(job), file=worker.stdin)
            return json.loads(rig.read(worker))

        lines = []
        for title, shape in shapes.items():
            pairs = {name: [] for name in rows}
            for _ in range(1 if options.tiny else options.repeats):
                for name, row in rows.items():
                    pairs[name].append((measure(*row, shape, False), measure(*row, shape, True)))
            lines.append([title, *map(cell, pairs.values())])
        print(table(["ms a round: in memory + the store (its CPU)", *rows], lines))


def cell(pairs):
    """Each pair is a trial in memory and one with the store."""

    def added(figure):
        return median(stored[figure] - bare[figure] for bare, stored in pairs)

    in_memory = median(bare["mean_ms"] for bare, _ in pairs)
    return f"{in_memory:.2f} + {added('mean_ms'):.2f} ({added('cpu_ms'):.2f})"


def instant_agent(rounds, asked):
    """Rounds of 4 calls with 500-byte results. Middleware answers, so that a long history costs no request time."""
    from fanloop import Agent, ModelReply

    ids = count()

    async def work(note: str) -> str:
        return filler(500)

    async def reply(request, next_):
        asked.append(time.perf_counter())
        text = {"type": "text", "text": filler(160)}
        if request.round > rounds:
            return ModelReply([text], "end_turn")
        call = {"type": "tool_use", "name": "work", "input": {"note": filler(110)}}
        return ModelReply(
            [text, *({**call, "id": f"toolu_{next(ids):024}"} for _ in range(4))], "tool_use"
        )

    return Agent(MODEL, tools=[work], model_middleware=[reply], max_rounds=rounds + 1)


async def seconds_to_open(store, id):
    times = []
    for _ in range(5):
        gc.collect()
        began = time.perf_counter()
        async with store.open(id):
            times.append(time.perf_counter() - began)
    return median(times)


async def scale(new_store, rounds, conversations):
    async def converse(agent, id):
        async with store.open(id) as conversation:
            await agent.run("Go.", conversation=conversation)

    async with new_store() as store:
        await converse(instant_agent(rounds, asked := []), "long")
        times, tenth = [b - a for a, b in pairwise(asked)], rounds // 10
        longer = await instant_agent(10 * rounds, []).run("Go.")
        await store.add("longer", longer.conversation)
        del longer  # or every garbage collection while opening would walk it too
        opens = [await seconds_to_open(store, id) for id in ("long", "longer")]
        agent, began = instant_agent(3, []), time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for number in range(conversations):
                tasks.start_soon(converse, agent, str(number))
        batch = (time.perf_counter() - began) / conversations
    return median(times[:tenth]), median(times[-tenth:]), *opens, batch


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--postgres",
        metavar="DSN",
        default=os.getenv("FANLOOP_TEST_POSTGRES"),
        help="a test server",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tiny", action="store_true", help="small sizes, and no LangGraph")
    parser.add_argument("--worker", choices=["fanloop", "langgraph"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return serve_trials(
            fanloop_contender if options.worker == "fanloop" else langgraph_contender
        )

    from .databases import databases, empty_database

    compare(chosen := databases(options.postgres), options)
    rounds, conversations = (20, 10) if options.tiny else (1000, 2000)
    print(
        f"\n| store | a round among the first {rounds // 10}, ms | among the last of {rounds:,}, ms "
        f"| opening those {rounds:,} rounds, ms | opening {10 * rounds:,}, ms "
        f"| {conversations:,} at once, 3 rounds each: total ms a conversation |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, dsn in chosen.items():
        with empty_database(dsn) as new_store:
            figures = anyio.run(scale, new_store, rounds, conversations)
        print(
            f"| {name} | {' | '.join(f'{1e3 * seconds:.2f}' for seconds in figures)} |", flush=True
        )


if __name__ == "__main__":
    main()
