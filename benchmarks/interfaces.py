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

from fanloop import Conversation, Decision, sync
from fanloop._sync.background import background
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.web import AGUIResponse, Show, SSEResponse
from fanloop_tools import cli

from . import scenarios
from .report import listed, table
from .rig import Rig

SHOW = Show(arguments=True, results=True, progress=True, subagent_text=True, edits=True)
EDIT = {"number": -1}
ANSWER = 2
NEED_A_PERSON = ("jobs", "deadlines", "questions")  # no option of the command decides these


@asynccontextmanager
async def new_store():
    with tempfile.TemporaryDirectory() as folder:
        async with SQLiteStore(Path(folder, "store.db")) as store:
            yield store


async def settle(pending, decide):
    """Decide each call by itself, as webhooks and people do, or let its deadline pass."""
    for each in pending:
        if each.expires_at:
            await anyio.sleep(max(each.expires_at - time.time(), 0))
        elif each.kind == "approval":
            await decide(Decision(each.id, "approve", input=EDIT))
        else:
            await decide(Decision(each.id, "answer", ANSWER))


async def settle_jobs(conversation):
    """Settle what is the server's. Returns the calls that are left to the browser."""
    pending = conversation.pending
    await settle([each for each in pending if each.kind == "external"], conversation.decide)
    return [each for each in pending if each.kind != "external"]


async def body_of(response):
    parts = []

    async def send(message):
        parts.append(message.get("body", b""))

    await response({"type": "http", "method": "POST", "headers": []}, anyio.sleep_forever, send)
    return b"".join(parts)


async def through_run(agent, prompt, conversation=None):
    result = await agent.run(prompt, conversation=conversation)
    if result.pending:
        await settle(result.pending, result.conversation.decide)
        result = await agent.run(conversation=result.conversation)
    assert result.outcome == "answered"


async def through_stream(agent, prompt, conversation=None):
    async with agent.stream(prompt, conversation=conversation) as run:
        async for _ in run:
            pass
    if run.result.pending:
        await settle(run.result.pending, run.result.conversation.decide)
        await through_stream(agent, None, run.result.conversation)
    else:
        assert run.result.outcome == "answered"


async def through_store(agent, prompt):
    async with new_store() as store, store.open("c") as conversation:
        await through_run(agent, prompt, conversation)


async def through_sse(agent, prompt):
    conversation = Conversation()
    respond = partial(SSEResponse, agent, conversation=conversation, show=SHOW)
    body = await body_of(respond(prompt))
    if conversation.pending:
        left = await settle_jobs(conversation)
        edits = {each.id: EDIT for each in left if each.kind == "approval"}
        answers = {each.id: ANSWER for each in left if each.kind == "question"}
        approvals = dict.fromkeys(edits, True)
        body = await body_of(respond(approvals=approvals, edits=edits, answers=answers))
    assert b'"outcome":"answered"' in body[-500:], body[-500:]


async def through_agui(agent, prompt):
    conversation = Conversation()

    def respond(**fields):
        message = {"id": "m", "role": "user", "content": prompt}
        request = RunAgentInput(thread_id="t", messages=[message], **fields)
        return AGUIResponse(agent, request, conversation=conversation, show=SHOW)

    body = await body_of(respond(run_id="1"))
    if pending := conversation.pending:
        await settle_jobs(conversation)
        entries = {
            "approval": {"status": "resolved", "payload": {"approved": True, "editedArgs": EDIT}},
            "question": {"status": "resolved", "payload": ANSWER},
            "external": {"status": "cancelled"},
        }
        resume = [{"interruptId": each.id, **entries[each.kind]} for each in pending]
        body = await body_of(respond(run_id="2", resume=resume))
    assert b'"success"' in body.rpartition(b"data:")[2], body[-500:]
    assert conversation.status == "answered"


async def through_runs(agent, prompt):
    async with new_store() as store, Runs(store, agent) as runs:
        await runs.start("c", prompt)
        cursor = None
        while True:
            async for reached, _ in runs.watch("c", after=cursor):
                cursor = reached
            conversation = await runs.wait("c")
            if not conversation.pending:
                break
            await settle(conversation.pending, partial(runs.decide, "c"))
            await anyio.sleep(0.1)  # so that a worker can see a deadline pass
        assert conversation.status == "answered"


def in_python(converse, scenario, prompt):
    anyio.run(converse, getattr(scenarios, scenario), prompt)


def through_stream_sync(scenario, prompt, conversation=None):
    with getattr(scenarios, scenario).stream_sync(prompt, conversation=conversation) as run:
        list(run)
    if run.result.pending:
        sync.call(settle, run.result.pending, run.conversation.decide)
        through_stream_sync(scenario, None, run.conversation)
    else:
        assert run.result.outcome == "answered"


def in_sync_python(scenario, prompt):
    """Like the others, each turn pays for an event loop and a connection of its own."""
    through_stream_sync(scenario, prompt)
    background().close()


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
    sys.argv += ["--approve", "refund"] * (scenario == "approvals")
    try:
        cli.main()
    except SystemExit as ending:
        if ending.code:
            raise


INTERFACES = {
    "`run`": partial(in_python, through_run),
    "`stream`": partial(in_python, through_stream),
    "`stream_sync`": in_sync_python,
    "stored": partial(in_python, through_store),
    "SSE": partial(in_python, through_sse),
    "AG-UI": partial(in_python, through_agui),
    "`Runs`": partial(in_python, through_runs),
    "command, JSON": lambda scenario, prompt: by_command(scenario, prompt, "--json"),
    "command, terminal": by_command,
}


def prompt_for(scenario, size, pace):
    return json.dumps({"scenario": scenario, "size": size, "pace": pace, "trial": uuid.uuid4().hex})


def measure(title, names, sizes, pace, pipe):
    """Sends, for each scenario, the milliseconds of CPU at each size."""
    interface = INTERFACES[title]
    for scenario in names:
        figures = []
        if not (title.startswith("command") and scenario in NEED_A_PERSON):
            interface(scenario, prompt_for(scenario, size=20, pace=0))
            for size in sizes:
                gc.collect()
                began = time.process_time()
                interface(scenario, prompt_for(scenario, size, pace))
                figures.append(1e3 * (time.process_time() - began))
        pipe.send(figures)


@contextmanager
def started(title, names, sizes, pace):
    """Gives the pipe from which the interface's figures come."""
    ours, theirs = multiprocessing.Pipe()
    arguments = (title, names, sizes, pace, theirs)
    fork = multiprocessing.get_context("fork").Process(target=measure, args=arguments)
    fork.start()
    theirs.close()
    try:
        yield ours
    finally:
        fork.kill()  # it shares the server's input, which must close for the server to end
        fork.join()


def next_figures(title, pipe):
    try:
        return pipe.recv()
    except EOFError:
        sys.exit(f"{title} has failed; its error is above")


def measure_all(titles, sizes, pace):
    """The figures by scenario and interface. `titles` has those of the scenarios, by name."""
    results = {}
    with ExitStack() as forks:
        pipes = {
            title: forks.enter_context(started(title, titles, sizes, pace)) for title in INTERFACES
        }
        for scenario in titles.values():
            results[scenario] = {title: next_figures(title, pipe) for title, pipe in pipes.items()}
            cells = [" / ".join(f"{ms:,.0f}" for ms in each) for each in results[scenario].values()]
            print(scenario, *cells, sep=" | ", file=sys.stderr)
    return results


def section(unit, sizes, results):
    """The largest size, the first scenario at the smallest too, and what outgrew its size."""

    def row(label, figures, index):
        return [label, *(f"{each[index]:,.0f}" if each else "-" for each in figures.values())]

    rows = [row(scenario, figures, -1) for scenario, figures in results.items()]
    first = next(iter(results.values()))
    header = [f"CPU in ms for {sizes[-1]:,} {unit}", *first]
    if len(sizes) == 1:
        return table(header, rows)
    rows.insert(1, row(f"The same for {sizes[0]:,}", first, 0))
    steep = [
        f'"{scenario}" through {title} ({each[-1] / each[0]:.0f}x)'
        for scenario, figures in results.items()
        for title, each in figures.items()
        if each and each[-1] / each[0] > sizes[-1] / sizes[0]
    ]
    growth = f"From {sizes[0]:,} to {sizes[-1]:,}, {listed(steep) or 'none'} outgrew the size."
    return f"{table(header, rows)}\n\n{growth}"


def main():
    known = scenarios.STREAMS | scenarios.CALLS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=", ".join(known))
    parser.add_argument("--sizes", type=int, nargs="+", help="in deltas or in calls")
    parser.add_argument("--pace", type=float, default=0.015, help="seconds before each delta")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(known):
        parser.error(f"unknown scenario {', '.join(unknown)}")
    chosen = options.scenarios or known
    given_sizes = [20] if options.tiny else options.sizes
    pace = 0 if options.tiny else options.pace
    tables = [
        (f"deltas, {1e3 * pace:g} ms apart", scenarios.STREAMS, [40, 400], pace),
        ("calls in one reply", scenarios.CALLS, [20, 200], 0),
    ]
    with Rig(strict=False) as rig:
        os.environ.clear()
        os.environ.update(rig.env)
        for unit, titles, usual_sizes, delay in tables:
            if titles := {name: title for name, title in titles.items() if name in chosen}:
                sizes = sorted(given_sizes or usual_sizes)
                print(section(unit, sizes, measure_all(titles, sizes, delay)), end="\n\n")


if __name__ == "__main__":
    main()
