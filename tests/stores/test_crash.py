"""Real processes, killed and stopped. Run as a script, this file is the victim."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from services import Child, address
from support import contents, scripted

from fanloop import stores, tool
from fanloop.testing import call

pytestmark = pytest.mark.slow


def make_tools(ran, wait):
    def make(name, finishes=False, **options):
        async def work() -> str:
            ran(name)
            if not finishes:
                await wait()
            return f"{name} by {os.getpid()}"

        return tool(name=name, **options)(work)

    return [
        make("quick", finishes=True),
        make("charge"),
        make("upsert", idempotent=True),
        make("look", read_only=True),
    ]


async def victim(kind, where, scene):
    async def wait_for_the_test():
        print("asking", flush=True)
        await anyio.to_thread.run_sync(sys.stdin.readline)

    tools = make_tools(lambda name: print(name, flush=True), anyio.sleep_forever)
    reply = (
        [call(each.name) for each in tools]
        if scene == "tools"
        else [wait_for_the_test, call("charge")]
    )
    async with getattr(stores, kind)(where, lease=1) as store, store.open("a") as conversation:
        try:
            await scripted(reply, tools=tools)[0].run("Go.", conversation=conversation)
        except stores.StoreError as error:
            print(error, flush=True)


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def test_after_sigkill_each_call_is_kept_run_again_or_called_unknown(new_store):
    ran = []
    agent, model = scripted(
        "Done.", tools=make_tools(ran.append, anyio.lowlevel.checkpoint), system="A new release."
    )
    async with (
        new_store() as store,
        Child(__file__, new_store.func.__name__, *new_store.args, "tools") as child,
    ):
        assert {await child.line() for _ in range(4)} == {"quick", "charge", "upsert", "look"}
        while b'"result"' not in (await store.read("a")).entries[-1]:
            await anyio.sleep(0.01)
        with pytest.raises(stores.ConversationBusy):
            await store.open("a").__aenter__()
        await child.kill()
        async with store.open("a") as conversation:
            assert (await agent.run(conversation=conversation)).text == "Done."
    quick, charge, upsert, look = contents(model.requests[0])
    assert quick == f"quick by {child.process.pid}" and "outcome of this call is unknown" in charge
    assert (upsert, look, ran) == (
        f"upsert by {os.getpid()}",
        f"look by {os.getpid()}",
        ["upsert", "look"],
    )


async def test_a_frozen_holder_wakes_to_find_that_it_may_not_act(new_store):
    async with (
        new_store(timeout=1) as store,
        Child(__file__, new_store.func.__name__, *new_store.args, "") as child,
    ):
        assert await child.line() == "asking"
        while True:
            child.process.send_signal(signal.SIGSTOP)
            try:
                async with store.open("a") as conversation:
                    await scripted("Mine now.")[0].run(conversation=conversation)
                break
            except (stores.StoreError, stores.ConversationBusy):
                # It froze in the middle of a renewal, and so holds SQLite's lock.
                child.process.send_signal(signal.SIGCONT)
                await anyio.sleep(0.03)
        child.process.send_signal(signal.SIGCONT)
        await child.process.stdin.send(b"\n")
        assert "lease was lost" in await child.line()
        assert (await store.read("a")).entries == conversation.entries


def test_random_stops_and_racing_approvals():
    command = [
        sys.executable,
        "-m",
        "benchmarks.crash",
        "--tiny",
        "--postgres-bin",
        address("FANLOOP_TEST_POSTGRES_BIN"),
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    table = " ".join(done.stdout.split())  # without the padding of its columns
    assert done.returncode == 0, table
    assert "| SQLite | 4 | 2 | 2 |" in table and "| PostgreSQL | 4 | 2 | 2 |" in table


if __name__ == "__main__":
    anyio.run(victim, *sys.argv[1:])
