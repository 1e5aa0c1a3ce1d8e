"""The round-latency report for your own agent, at its own endpoint.

Unlike the rest of the suite, this uses the agent's client and the environment as they are. It runs the agent's real
tools, and spends real tokens if the endpoint is real.
"""

import argparse
import json
import pkgutil
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

import anyio

from fanloop import Agent, RunError

from .report import number, table
from .workloads import percentile


def figures(event):
    """One round, in seconds. Its ideal is the same reply and calls, with no call queued and no gap after the last."""
    reply = event.first_token + event.streaming
    # A call that started after the reply could have started at its end, but not sooner.
    ideal = max(
        [reply, *(min(call.start - call.queued, reply) + call.duration for call in event.calls)]
    )
    return {
        "round": event.duration,
        "ideal": ideal,
        "over the ideal": event.duration - ideal,
        "time to first token": event.first_token,
        "streaming": event.streaming,
        "waiting on tools after the reply": event.tool_wait,
    }


async def measure(agent, prompt, deps, runs, conversations):
    seconds, endings = defaultdict(list), Counter()

    async def converse():
        for _ in range(runs):
            try:
                async with agent.stream(prompt, deps=deps) as run:
                    async for event in run:
                        if event.type == "round_finished":
                            for name, value in figures(event).items():
                                seconds[name].append(value)
                            for call in event.calls:
                                seconds[f"call of {call.name!r}"].append(call.duration)
                                seconds["call queued"].append(call.queued)
                endings["paused" if run.result.pending else "answered"] += 1
            except RunError as error:
                endings[type(error).__name__] += 1
                print(repr(error), file=sys.stderr)

    cpu = time.process_time()
    async with anyio.create_task_group() as tasks:
        for _ in range(conversations):
            tasks.start_soon(converse)
    return {"cpu_s": time.process_time() - cpu, "endings": endings, "seconds": seconds}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.own", description=__doc__)
    parser.add_argument("agent", help="where the agent is, as module:name")
    parser.add_argument("prompt")
    parser.add_argument("--deps", help="the deps to pass, as module:name")
    parser.add_argument("--runs", type=int, default=3, help="runs, one after another (default 3)")
    parser.add_argument(
        "--conversations", type=int, default=1, help="such series at once (default 1)"
    )
    parser.add_argument("--json", type=Path, help="file for every measured time")
    options = parser.parse_args()
    if min(options.runs, options.conversations) < 1:
        parser.error("--runs and --conversations must be at least 1")
    try:
        agent, deps = (
            pkgutil.resolve_name(name) if name else None for name in (options.agent, options.deps)
        )
    except (ImportError, AttributeError, ValueError) as error:
        parser.error(f"{error}. Name it as module:name, with its folder on PYTHONPATH")
    if not isinstance(agent, Agent):
        parser.error(f"{options.agent} is a {type(agent).__name__}, not a fanloop Agent")

    import anthropic  # noqa: F401 (so that its import is not timed as part of the first round)

    data = anyio.run(measure, agent, options.prompt, deps, options.runs, options.conversations)
    rows = [
        [
            name,
            str(len(values)),
            *(number(1e3 * percentile(values, share)) for share in (0.5, 0.99)),
        ]
        for name, values in data["seconds"].items()
    ]
    print(table(["", "Count", "p50, ms", "p99, ms"], rows))
    print(
        f"\nCPU a round, tools included: {number(1e3 * data['cpu_s'] / max(len(data['seconds']['round']), 1))} ms"
    )
    print("Runs: " + ", ".join(f"{count} {ending}" for ending, count in data["endings"].items()))
    if options.json:
        options.json.write_text(json.dumps(data) + "\n")
    sys.exit(any(ending not in ("answered", "paused") for ending in data["endings"]))


if __name__ == "__main__":
    main()
