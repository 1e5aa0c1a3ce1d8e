"""Many runs with faults in a fifth of all replies and calls, through the default client. Nothing may break or grow.

    python -m benchmarks.soak [--runs 10000] [--backend asyncio|uvloop|trio] [--tiny]

The scripted model runs in a process of its own, so the memory, tasks and descriptors are fanloop's. They are counted
between waves of runs. Delays and time limits are shortened. The exit status is 1 if a check fails.
"""

import argparse
import asyncio
import gc
import hashlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import resource
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import anyio

from fanloop import Agent, Context, Conversation, Limits, Retry, RunError, tool
from fanloop.testing import (
    Failure,
    Fault,
    Reply,
    ScriptedModel,
    call,
    check_request,
    thinking,
    within,
)

from .report import counted, faults

FAULT_RATE = 0.2
CANCEL_RATE = 0.05
ROUNDS = 2
WAVES = 10
AT_ONCE = 100
HTTP_FAULTS = [Failure(500), Failure(529), Failure(429, retry_after=0.005), Fault.CUT]
STREAM_FAULTS = [
    Fault.CUT,
    Fault.END,
    Fault.SILENCE,
    Fault.PINGS,
    Failure(529),
    b"data: {damaged\n\n",
]
BAD_STOPS = ["max_tokens", "refusal"]
CALL_FAULTS = [
    "raises",
    "cancels",
    "hangs",
    "lingers",
    "huge",
    "surrogate",
    "bad JSON",
    "bad argument",
    "unknown",
]


class Script:
    """The model's side: it draws the faults, and judges each request."""

    def __init__(self):
        self.counts = Counter()
        self._luck, self._keys, self._histories = random.Random(0), itertools.count(), {}

    def __call__(self, request):
        messages = request["messages"]
        # A note may come first, once a refused turn has been withdrawn.
        texts = (block["text"] for block in messages[0]["content"])
        prompt = next(text for text in texts if text.startswith(("Task", "report")))
        if prompt == "report":
            return json.dumps(self.counts)
        self._judge(prompt, request)
        self.counts["replies"] += 1
        faulty = self._luck.random() < FAULT_RATE
        self.counts["faulty replies"] += faulty
        rounds = sum(message["content"][0]["type"] == "tool_result" for message in messages)
        calls = [
            self._call(doomed=faulty)
            for _ in range(self._luck.randint(1, 4) if rounds < ROUNDS else 0)
        ]
        parts = [thinking("Let me see."), "Here is what I have so far.", *calls]
        if not faulty:
            return Reply(*parts)
        fault = self._luck.choice([*HTTP_FAULTS, *[[each] for each in STREAM_FAULTS], *BAD_STOPS])
        if isinstance(fault, list):
            place = self._luck.randrange(len(parts))
            parts[place] = within(parts[place], *fault, after=1)
            return Reply(*parts)
        return Reply(*parts, stop_reason=fault) if isinstance(fault, str) else fault

    def _call(self, doomed):
        fault = self._luck.choice(CALL_FAULTS) if self._luck.random() < FAULT_RATE else ""
        self.counts.update({"calls": 1, "faulty calls": bool(fault)})
        name = self._luck.choice(["read", "read", "write", "write_alone", "write_in_thread"])
        changes = {
            "bad JSON": {"input": '{"key": '},
            "bad argument": {"input": {}},
            "unknown": {"name": "nothing"},
        }
        return call(name, key=next(self._keys), doomed=doomed, fault=fault) | changes.get(fault, {})

    def _judge(self, prompt, request):
        try:
            check_request(request)
        except ValueError:
            self.counts["invalid requests"] += 1
        history = [digest(message) for message in request["messages"]]
        last, self._histories[prompt] = self._histories.get(prompt, []), history
        self.counts["requests that edit the last"] += history[: len(last)] != last


def digest(message):
    blocks = [
        {key: value for key, value in block.items() if key != "cache_control"}
        for block in message["content"]
    ]
    return hashlib.sha256(json.dumps(blocks).encode()).digest()


async def serve(parent):
    async with ScriptedModel(respond=Script(), record=False, strict=False).serve() as url:
        parent.send(url)
        with suppress(EOFError):
            await anyio.to_thread.run_sync(parent.recv)


def outcome(fault):
    if fault == "raises":
        raise OSError("injected")
    if fault == "cancels":
        raise asyncio.CancelledError
    return {"huge": "x" * 100_000, "surrogate": "\ud800"}.get(fault, "fine")


async def read(key: int, doomed: bool, fault: str) -> str:
    try:
        await anyio.sleep(60 if fault in ("hangs", "lingers") else 0)
        return outcome(fault)
    finally:
        if fault == "lingers":
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.1)


async def write(ctx: Context[list], key: int, doomed: bool, fault: str) -> str:
    ctx.deps.append((key, doomed))
    ctx.progress(key)
    return await read(key, doomed, fault)


def write_in_thread(ctx: Context[list], key: int, doomed: bool, fault: str) -> str:
    ctx.deps.append((key, doomed))
    time.sleep(0.2 if fault in ("hangs", "lingers") else 0)
    return outcome(fault)


AGENT = Agent(
    "claude-sonnet-5-6",
    tools=[
        tool(read, read_only=True, retries=1),
        write,
        tool(write, name="write_alone", exclusive=True),
        write_in_thread,
    ],
    tool_timeout=0.1,
    retry=Retry(first_delay=0.002, max_delay=0.05),
    limits=Limits(result_chars=5000, idle_timeout=0.7, reply_timeout=1, cleanup_grace=0.05),
)


async def converse(number, counts):
    """One run. If it is cancelled or ends in an error, its conversation must still reach an answer."""
    luck, conversation, effects = random.Random(number), Conversation(), []
    cancel_at = luck.randrange(25) if luck.random() < CANCEL_RATE else None
    # The script knows a history by its first prompt, which any of these may come to be.
    prompts = [None if attempt % 2 else f"Task {number}.{attempt}" for attempt in range(11)]
    for prompt in prompts:
        edges = Counter()
        try:
            async with AGENT.stream(prompt, conversation=conversation, deps=effects) as run:
                async for event in run:
                    kind, _, edge = event.type.partition("_")
                    edges[kind] += (edge == "started") - (edge == "finished")
                    if event.seq == cancel_at:
                        cancel_at = None
                        run.cancel()
        except RunError as error:
            counts[f"endings in {type(error).__name__}"] += 1
        counts["unpaired events"] += any(edges.values())
        counts["cancellations"] += run.result.outcome == "cancelled"
        if run.result.outcome == "answered":
            break
    else:
        counts["lost runs"] += 1
    counts["side effects"] += len(effects)
    counts["repeated side effects"] += len(effects) - len(set(effects))
    counts["side effects of discarded replies"] += sum(doomed for _, doomed in effects)


class Sample(NamedTuple):
    """What the process holds after a wave."""

    peak_mib: int
    blocks: int
    tasks: int
    descriptors: int


async def wave(numbers, counts):
    async def work():
        for number in numbers:
            await converse(number, counts)

    async with anyio.create_task_group() as tasks:
        for _ in range(AT_ONCE):
            tasks.start_soon(work)
    await anyio.sleep(0.3)  # for the tools that were left behind to end
    gc.collect()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (
        2**20 if sys.platform == "darwin" else 2**10
    )
    return Sample(
        peak,
        sys.getallocatedblocks(),
        len(anyio.get_running_tasks()),
        len(os.listdir("/dev/fd")),
    )


def section(runs, seconds, counts, checks, samples):
    first, last = samples[0], samples[-1]
    return (
        f"{runs:,} runs took {seconds:.0f} s, with {counted(dict(sorted(counts.items())))}. "
        f"From the first wave to the last, peak memory went from {first.peak_mib} to {last.peak_mib} MiB, "
        f"and live heap blocks from {first.blocks:,} to {last.blocks:,}. "
        f"At most {max(sample.descriptors for sample in samples)} descriptors stayed open."
        f"\n\n{faults(checks)}"
    )


async def soak(runs, waves):
    counts, samples, began = Counter(), [], time.perf_counter()
    tasks, descriptors = len(anyio.get_running_tasks()), len(os.listdir("/dev/fd"))
    for start, end in itertools.pairwise(runs * number // waves for number in range(waves + 1)):
        samples.append(await wave(iter(range(start, end)), counts))
        print(f"After {end:,} runs: {counted(samples[-1]._asdict())}", file=sys.stderr)
    counts.update(json.loads((await Agent(AGENT.model).run("report")).text))

    # The first half fills caches and pools. A pooled connection or an idle thread may be there or not.
    (early_peak, early_blocks, *_), (peak, blocks, *_) = samples[(waves - 1) // 2], samples[-1]
    checks = {
        name: counts.pop(name, 0)
        for name in (
            "lost runs",
            "invalid requests",
            "requests that edit the last",
            "repeated side effects",
            "side effects of discarded replies",
            "unpaired events",
        )
    }
    checks["waves that left a task"] = sum(sample.tasks > tasks for sample in samples)
    checks["waves that left more descriptors than the pool"] = sum(
        sample.descriptors > descriptors + AT_ONCE + 10 for sample in samples
    )
    checks["rises of memory in the second half"] = int(
        blocks > 1.05 * early_blocks or peak > 1.1 * early_peak
    )
    print(section(runs, time.perf_counter() - began, counts, checks, samples))
    return any(checks.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--backend", choices=["asyncio", "uvloop", "trio"], default="asyncio")
    parser.add_argument("--tiny", action="store_true", help="200 runs, for CI")
    args = parser.parse_args()
    logging.getLogger("fanloop").setLevel(logging.CRITICAL)  # each injected fault would be logged
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        del os.environ[name]

    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(
        target=anyio.run, args=(serve, theirs), daemon=True
    )
    server.start()
    theirs.close()
    with ours:
        os.environ.update(
            ANTHROPIC_BASE_URL=ours.recv(), ANTHROPIC_API_KEY="dummy", no_proxy="127.0.0.1"
        )
        backend = "trio" if args.backend == "trio" else "asyncio"
        options = {"use_uvloop": True} if args.backend == "uvloop" else {}
        size = (200, 2) if args.tiny else (args.runs, WAVES)
        failed = anyio.run(soak, *size, backend=backend, backend_options=options)
    server.join()
    sys.exit(failed)


if __name__ == "__main__":
    main()
