"""Programs for `test_descriptors.py`, each run in a process of its own. They print what they count."""

import asyncio
import gc
import json
import os
import resource
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module

import anyio
import trio
import uvloop

from fanloop import Agent, Conversation, Limits, Retry
from fanloop._request import connection_limit

MODEL = "claude-sonnet-5-6"


def count_open():
    return len(os.listdir("/dev/fd"))


def run(backend, job, ending="shutdown"):
    if backend == "trio":
        return trio.run(job)
    new_loop = uvloop.new_event_loop if backend == "uvloop" else asyncio.new_event_loop
    if ending == "shutdown":
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(job())
    loop = new_loop()
    loop.run_until_complete(job())
    if ending == "close":
        loop.close()


def burst(backend):
    """More streams than descriptors, of which the application holds some, and then quiet."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    import_module("fanloop._request.transports.curl")  # first, so that libcurl keeps the real value
    connection_limit.IDLE_SECONDS = 0.2
    agent = Agent(MODEL, retry=Retry(attempts=1), limits=Limits(idle_timeout=5))
    answers = []

    async def ask():
        answers.append((await agent.run("slow")).text)
        os.close(os.open(os.devnull, os.O_RDONLY))

    async def job():
        for _ in range(100):
            os.open(os.devnull, os.O_RDONLY)
        before = count_open()
        async with anyio.create_task_group() as runs:
            for _ in range(300):
                runs.start_soon(ask)
        with anyio.move_on_after(10):
            while count_open() > before + 3:  # libcurl keeps two for itself, and the pool an epoll
                await anyio.sleep(0.05)
        is_closed = count_open() <= before + 3
        await ask()
        return answers.count("done"), is_closed

    return run(backend, job)


def shortage(backend):
    """The application takes every descriptor, and frees them when a request is retried."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    agent = Agent(MODEL, retry=Retry(first_delay=0.01))
    held = []
    reasons = []

    def free(event):
        if event.type == "reply_discarded":
            reasons.append(event.reason)
            while held:
                os.close(held.pop())

    async def job():
        async with agent.stream("hang") as first:  # it keeps the only connection
            while (await anext(first)).type != "text_delta":
                pass
            with suppress(OSError):
                while True:
                    held.append(os.open(os.devnull, os.O_RDONLY))
            return (await agent.run("go", on_event=free)).text, reasons

    return run(backend, job)


def nested(backend):
    """More runs than connections, and each one's `on_event` awaits another run in mid-stream."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    agent = Agent(MODEL)
    answers = []

    async def moderate(event):
        if event.type == "text_delta" and event.text == "first":
            await agent.run("go")

    async def ask():
        answers.append((await agent.run("in parts", on_event=moderate)).outcome)

    async def job():
        with anyio.move_on_after(10):
            async with anyio.create_task_group() as runs:
                for _ in range(40):
                    runs.start_soon(ask)
        return answers.count("answered")

    return run(backend, job)


def regrowth(backend):
    """How many streams are open at once, after a shortage at the event loop's first request."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    agent = Agent(MODEL)
    streaming = set()

    async def job():
        held = [os.open(os.devnull, os.O_RDONLY) for _ in range(240 - count_open())]
        await agent.run("go")
        for each in held:
            os.close(each)
        with anyio.move_on_after(5) as scope:

            def count(event):
                if event.type == "text_delta":
                    streaming.add(event.run_id)
                    if len(streaming) == 40:
                        scope.cancel()

            async with anyio.create_task_group() as runs:
                for _ in range(40):
                    runs.start_soon(partial(agent.run, "hang", on_event=count))
        return len(streaming)

    return run(backend, job)


def loops(backend, ending):
    """The descriptors that three more event loops leave, after a first."""
    agent = Agent(MODEL)
    left_open = []

    async def events():
        async with agent.stream("hang") as stream:
            async for event in stream:
                yield event

    async def job():
        if ending == "drop" and len(counts) % 2:
            # The connections are then younger than the loop's state, and are finalised before it.
            gc.disable()
            await Conversation().cancel()
            gc.collect(0)
        async with anyio.create_task_group() as runs:
            for _ in range(20):
                runs.start_soon(agent.run, "go")
        if ending == "shutdown":
            left_open.append(events())
            while (await anext(left_open[-1])).type != "text_delta":
                pass
            await agent.run("go")

    counts = []
    for _ in range(4):
        run(backend, job, ending)
        gc.enable()
        if ending == "drop" or "ANTHROPIC_AUTH_TOKEN" in os.environ:
            gc.collect()
            gc.collect()
        counts.append(count_open())
    return counts[-1] - counts[0]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
