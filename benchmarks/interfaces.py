"""What each feature costs through each interface: `python -m benchmarks.interfaces`.

The model streams from another process, one delta at a time. A figure is the CPU of a whole turn, in
a process that has been warmed up. Each interface has its own, and they run side by side, since they
mostly wait. The web responses are called as ASGI applications; `benchmarks.service` times them
under a real server.
"""

import argparse
import gc
import json
import multiprocessing
import os
import pty
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import anyio
from ag_ui.core import RunAgentInput

from fanloop import Conversation
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.web import AGUIResponse, Show, SSEResponse
from fanloop_tools import cli

from . import scenarios
from .rig import Rig

SHOW = Show(arguments=True, results=True, progress=True, subagent_text=True)


@asynccontextmanager
async def new_runs(agent):
    with tempfile.TemporaryDirectory() as folder:
        async with SQLiteStore(Path(folder, "store.db")) as store, Runs(store, agent) as runs:
            yield runs


async def body_of(response):
    parts = []

    async def send(message):
        parts.append(message.get("body", b""))

    await response({"type": "http", "method": "POST", "headers": []}, anyio.sleep_forever, send)
    return b"".join(parts)


async def through_run(agent, prompt):
    assert (await agent.run(prompt)).outcome == "answered"


async def through_stream(agent, prompt):
    async with agent.stream(prompt) as run:
        async for _ in run:
            pass
    assert run.result.outcome == "answered"


async def through_sse(agent, prompt):
    body = await body_of(SSEResponse(agent, prompt, show=SHOW))
    assert b'"outcome":"answered"' in body[-500:], body[-500:]


async def through_agui(agent, prompt):
    message = {"id": "m", "role": "user", "content": prompt}
    request = RunAgentInput(thread_id="t", run_id="r", messages=[message])
    body = await body_of(AGUIResponse(agent, request, conversation=Conversation(), show=SHOW))
    assert b'"success"' in body.rpartition(b"data:")[2], body[-500:]


async def through_runs(agent, prompt):
    async with new_runs(agent) as runs:
        await runs.start("c", prompt)
        async for _, event in runs.watch("c"):
            last = event
    assert last.outcome == "answered", last


def in_python(converse, scenario, prompt):
    anyio.run(converse, getattr(scenarios, scenario), prompt)


def by_command(scenario, prompt, *options):
    """The command has a terminal, whose other end `cat` reads."""
    screen, terminal = pty.openpty()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.Popen(["cat"], stdin=screen, **quiet)  # it ends when the terminal is closed
    os.dup2(terminal, 1)
    os.close(terminal)
    os.close(screen)
    os.environ["TERM"] = "xterm"
    sys.argv = ["fanloop", "run", prompt, "--agent", f"{scenarios.__name__}:{scenario}", *options]
    try:
        cli.main()
    except SystemExit as ending:
        if ending.code:
            raise


INTERFACES = {
    "`run`": partial(in_python, through_run),
    "`stream`": partial(in_python, through_stream),
    "SSE": partial(in_python, through_sse),
    "AG-UI": partial(in_python, through_agui),
    "`Runs`": partial(in_python, through_runs),
    "command, JSON": lambda scenario, prompt: by_command(scenario, prompt, "--json"),
    "command, terminal": by_command,
}


def prompt_for(scenario, size, pace):
    return json.dumps({"scenario": scenario, "size": size, "pace": pace, "trial": uuid.uuid4().hex})


def measure(interface, names, sizes, pace, pipe):
    """Sends, for each scenario, the milliseconds of CPU at each size."""
    for scenario in names:
        interface(scenario, prompt_for(scenario, size=20, pace=0))
        figures = []
        for size in sizes:
            gc.collect()
            began = time.process_time()
            interface(scenario, prompt_for(scenario, size, pace))
            figures.append(1e3 * (time.process_time() - began))
        pipe.send(figures)


@contextmanager
def started(interface, names, sizes, pace):
    """Gives the pipe from which the interface's figures come."""
    ours, theirs = multiprocessing.Pipe()
    arguments = (interface, names, sizes, pace, theirs)
    fork = multiprocessing.get_context("fork").Process(target=measure, args=arguments)
    fork.start()
    theirs.close()
    try:
        yield ours
    finally:
        fork.kill()  # it shares the server's input, which must close for the server to end
        fork.join()


def next_cell(title, pipe):
    try:
        return " / ".join(f"{figure:,.0f}" for figure in pipe.recv())
    except EOFError:
        sys.exit(f"{title} has failed; its error is above")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=", ".join(scenarios.SCENARIOS))
    parser.add_argument("--sizes", type=int, nargs="+", default=[60, 600], help="in deltas")
    parser.add_argument("--pace", type=float, default=0.015, help="seconds before each delta")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(scenarios.SCENARIOS):
        parser.error(f"unknown scenario {', '.join(unknown)}")
    sizes = [20] if options.tiny else options.sizes
    pace = 0 if options.tiny else options.pace

    title = (
        f"CPU in ms for {' / '.join(f'{size:,}' for size in sizes)} deltas, {1e3 * pace:g} ms apart"
    )
    print(f"| {title} | {' | '.join(INTERFACES)} |\n|---|{'--:|' * len(INTERFACES)}", flush=True)
    with Rig(strict=False) as rig, ExitStack() as forks:
        os.environ.clear()
        os.environ.update(rig.env)
        names = options.scenarios or list(scenarios.SCENARIOS)
        pipes = {
            title: forks.enter_context(started(each, names, sizes, pace))
            for title, each in INTERFACES.items()
        }
        for scenario in names:
            cells = " | ".join(next_cell(title, pipe) for title, pipe in pipes.items())
            print(f"| {scenarios.SCENARIOS[scenario]} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
