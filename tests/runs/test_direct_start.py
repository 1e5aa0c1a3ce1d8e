"""A turn that is started in a lone worker's process goes to that worker with its lease."""

from contextvars import ContextVar

import anyio
import pytest
from runs_support import Gate, until_alone, words
from support import scripted

from fanloop.runs import Runs

user = ContextVar("user", default=None)


@pytest.fixture
def one_look(monkeypatch, short_intervals):
    """A worker looks at the line only when it is woken."""
    monkeypatch.setattr("fanloop.runs._worker._LOOK_SECONDS", 3600)


class Work:
    """Answers each turn, the long one once its gate is open, and notes whose context it has."""

    def __init__(self):
        self.gate = Gate()
        self.began = []

    async def __call__(self, id, conversation):
        self.began.append((id, user.get()))
        if id == "long":
            await self.gate()
        agent, _ = scripted("Done.")
        await agent.run(conversation=conversation)


async def keep_busy(runs, work):
    await runs.start("long", "Go.")
    await work.gate.reached.wait()
    await until_alone(runs.store)


async def test_it_needs_no_look_and_gets_nothing_of_its_callers_context(
    new_store, one_look, monkeypatch
):
    work = Work()
    async with new_store() as store, Runs(store, work, grace=0) as runs:
        await keep_busy(runs, work)
        monkeypatch.setattr("fanloop.runs._worker.Worker.wake", lambda _: None)
        user.set("ada")
        await runs.start("a", "Go.")
        with anyio.fail_after(20):
            assert words(await runs.wait("a")) == ["Go.", "Done."]
        async with store.open("a") as conversation:
            assert conversation.status == "answered"
    assert work.began == [("long", None), ("a", None)]


async def test_it_keeps_to_max_turns_and_to_priorities(new_store, one_look):
    work = Work()
    async with new_store() as store, Runs(store, work, max_turns=1) as runs:
        await keep_busy(runs, work)
        await runs.start("low", "Go.")
        await runs.start("high", "Go.", priority=1)
        work.gate.open()
        await runs.wait("low")
    assert [id for id, _ in work.began] == ["long", "high", "low"]


async def test_a_worker_that_stops_at_once_leaves_the_turn_to_the_next(new_store, one_look):
    work = Work()
    async with new_store() as store:
        async with Runs(store, work, grace=0) as runs:
            await keep_busy(runs, work)
            await runs.start("a", "Go.")
        async with Runs(store, work, grace=0) as runs:
            with anyio.fail_after(20):
                assert words(await runs.wait("a")) == ["Go.", "Done."]
