"""In what order `fanloop.runs.Runs` takes turns, and which worker takes them."""

from collections import Counter
from contextlib import AsyncExitStack

import anyio
import pytest
from runs_support import Gate, payer
from services import sql
from support import MODEL, scripted

from fanloop import Agent, ConversationBusy
from fanloop._request.admission.gate import Applicant
from fanloop.runs import Runs
from fanloop.testing import Failure, RateLimits, Reply, ScriptedModel, call


async def order_of(store, ids):
    """The order in which a worker with room for one turn takes these."""
    agent, _ = scripted(respond=lambda _: "Done.")
    order = []

    async def run(id, conversation):
        order.append(id)
        await agent.run(conversation=conversation)

    async with Runs(store, run, max_turns=1) as runs:
        for id in ids:
            await runs.wait(id)
    return order


class Holder:
    """Keeps each turn for ever, and counts those of each worker."""

    def __init__(self, expected):
        self.taken = []
        self.has_all = anyio.Event()
        self._expected = expected

    def worker(self, store, name="", **options):
        async def run(id, conversation):
            self.taken.append((name, id))
            if len(self.taken) == self._expected:
                self.has_all.set()
            await anyio.sleep_forever()

        return Runs(store, run, grace=0, **options)


async def test_a_higher_priority_goes_first(new_store):
    priorities = {"low": -1, "old": None, "new": 0, "high": 2}
    async with new_store() as store:
        for id, priority in priorities.items():
            await Runs(store, None).start(id, "Go.", priority=priority)
        assert await order_of(store, priorities) == ["high", "old", "new", "low"]


@pytest.mark.parametrize(("max_turns", "jobs"), [(1, 1), (2, 1), (4, 3), (10, 8)])
async def test_background_turns_leave_a_fifth_of_a_worker_to_the_others(new_store, max_turns, jobs):
    holder = Holder(max_turns)
    questions = ["plain", "urgent"][: max_turns - jobs]
    async with new_store() as store, holder.worker(store, max_turns=max_turns) as runs:
        for number in range(12):
            await runs.start(f"job{number}", "Go.", priority=-1)
        while len(holder.taken) < jobs:
            await anyio.sleep(0.001)
        for priority, id in enumerate(questions):
            await runs.start(id, "Go.", priority=priority)
        with anyio.fail_after(10):
            await holder.has_all.wait()
        [queue] = await store.queues()
    assert {id for _, id in holder.taken[jobs:]} == set(questions)
    assert (queue.queued, queue.running) == (12 - jobs, max_turns)


async def test_a_queued_background_prompt_does_not_keep_the_place_of_the_turn_before(new_store):
    agent, _ = scripted("A.", "B.")
    taken = []

    async def run(id, conversation):
        taken.append(id)
        if id.startswith("job"):
            await anyio.sleep_forever()
        await agent.run(conversation=conversation)

    async with new_store() as store, Runs(store, run, max_turns=10, grace=0) as runs:
        for number in range(8):
            await runs.start(f"job{number}", "Go.", priority=-1)
        while len(taken) < 8:
            await anyio.sleep(0.001)
        elsewhere = Runs(store, None, queue="elsewhere")
        await elsewhere.start("a", "1")
        await runs.start("a", "2", priority=-1, if_busy="queue")
        await sql(new_store, "UPDATE @last_turns SET queue = 'default'")
        with anyio.fail_after(10):
            while "a" not in taken or (await store.summary("a")).status != "queued":
                await anyio.sleep(0.001)
    assert taken.count("a") == 1


async def test_a_last_try_does_not_wait_behind_one_that_has_no_place(new_store):
    holder = Holder(2)
    async with new_store() as store, holder.worker(store, max_turns=2, attempts=2) as runs:
        await runs.start("job", "Go.", priority=-1)
        while not holder.taken:
            await anyio.sleep(0.001)
        elsewhere = Runs(store, None, queue="elsewhere")
        await elsewhere.start("lost job", "Go.", priority=-1)
        await elsewhere.start("lost question", "Go.")
        lose = "SET tries = 1, queue = 'default' WHERE queue = 'elsewhere'"
        await sql(new_store, f"UPDATE @last_turns {lose}")
        with anyio.fail_after(10):
            await holder.has_all.wait()
    assert holder.taken[1] == ("", "lost question")


async def test_the_turns_of_a_background_agent_leave_a_fifth_too(new_store):
    gate = Gate()
    agent, model = scripted(*[Reply(gate, "Done.")] * 4, "At once.", priority=-1)
    async with new_store() as store, Runs(store, agent, max_turns=5, grace=0) as runs:
        for number in range(6):
            await Runs(store, None).start(f"job{number}", "Go.")
        while len(model.requests) < 4:
            await anyio.sleep(0.001)
        await runs.start("one more job", "Go.")
        await runs.start("question", "Go.", priority=1)
        with anyio.fail_after(10):
            assert agent.output_of(await runs.wait("question")) == "At once."


async def test_background_turns_are_not_left_to_a_worker_that_has_no_place_for_them(
    new_store, monkeypatch
):
    monkeypatch.setattr("fanloop.runs._sharing._PATIENCE", 1e6)
    small = Holder(4)
    large = Holder(20)
    async with new_store() as store, small.worker(store, max_turns=5) as runs:
        for number in range(24):
            await runs.start(str(number), "Go.", priority=-1)
        await small.has_all.wait()
        async with new_store() as other, large.worker(other):
            with anyio.fail_after(10):
                await large.has_all.wait()
        assert len(small.taken) == 4


async def test_background_turns_are_no_reason_to_leave_a_turn_to_another_worker(
    new_store, monkeypatch
):
    monkeypatch.setattr("fanloop.runs._sharing._PATIENCE", 1e6)
    holder = Holder(7)
    async with new_store() as store, holder.worker(store) as runs:
        for number in range(6):
            await runs.start(f"job{number}", "Go.", priority=-1)
        while len(holder.taken) < 6:
            await anyio.sleep(0.001)
        await sql(new_store, "INSERT INTO @workers VALUES ('default', 'idle', 500, 1e12, 0)")
        await Runs(store, None).start("job6", "Go.", priority=-1)
        await Runs(store, None).start("question", "Go.")
        with anyio.fail_after(10):
            await holder.has_all.wait()
    assert [id for _, id in holder.taken[6:]] == ["question"]


async def test_tenants_take_turns_even_if_one_look_cannot_see_them_all(new_store, monkeypatch):
    monkeypatch.setattr("fanloop.runs._worker._AT_ONCE", 2)
    ids = [tenant + number for tenant in "abcdé" for number in "12"]
    async with new_store() as store:
        for id in ids:
            await Runs(store, None).start(id, "Go.", tenant=id[0])
        assert [id[1] for id in await order_of(store, ids)] == ["1"] * 5 + ["2"] * 5


async def test_tenants_share_a_worker_evenly(new_store):
    holder = Holder(7)
    async with new_store() as store:
        for id in [*(f"a{n}" for n in range(8)), *(f"b{n}" for n in range(8)), "c"]:
            await Runs(store, None).start(id, "Go.", tenant=id[0])
        async with holder.worker(store, max_turns=7):
            await holder.has_all.wait()
    assert Counter(id[0] for _, id in holder.taken) == {"a": 3, "b": 3, "c": 1}


async def test_idle_workers_share_new_turns(new_store):
    holder = Holder(30)
    async with AsyncExitStack() as stack:
        for name in "xyz":
            store = await stack.enter_async_context(new_store())
            runs = await stack.enter_async_context(holder.worker(store, name))
        while len(await sql(new_store, "SELECT 1 FROM @workers")) < 3:
            await anyio.sleep(0.001)
        for number in range(30):
            await runs.start(str(number), "Go.")
        await holder.has_all.wait()
    counts = Counter(name for name, _ in holder.taken)
    assert min(counts[name] for name in "xyz") >= 6


async def test_turns_that_a_dead_worker_was_left_are_taken(new_store, monkeypatch):
    monkeypatch.setattr("fanloop.runs._sharing._PATIENCE", 0.01)
    holder = Holder(8)
    async with new_store() as store, holder.worker(store) as runs:
        await sql(new_store, "INSERT INTO @workers VALUES ('default', 'dead', 500, 1e12, 0)")
        for number in range(8):
            await runs.start(str(number), "Go.")
        await holder.has_all.wait()
    assert len({id for _, id in holder.taken}) == 8


async def until_counted(store, expected):
    """Wait until these are each queue's running turns, and those of them at a rate limit."""
    with anyio.fail_after(10):
        while expected != {q.name: (q.running, q.rate_limited) for q in await store.queues()}:
            await anyio.sleep(0.005)


async def test_any_process_sees_how_many_turns_wait_at_a_rate_limit(new_store, monkeypatch):
    monkeypatch.setattr("fanloop.runs._worker._REPORT_SECONDS", 0.005)
    model = ScriptedModel(respond=lambda _: "Done.", rate_limits=RateLimits(requests=1))
    limited = Agent(MODEL, client=model.client())
    await limited.run("Use the limit up.")
    calls = [call("read", task="A"), call("read", task="B")]
    lead, _ = scripted(calls, tools=[limited.as_tool("read", "Reads.")])

    async def run(id, conversation):
        if id == "busy":
            await anyio.sleep_forever()
        await (lead if id == "lead" else limited).run(conversation=conversation)

    async with (
        new_store() as operator,
        new_store() as store,
        Runs(store, run, grace=0) as runs,
        Runs(store, run, grace=0, queue="other") as other,
    ):
        for id in "lead", "plain", "busy":
            await runs.start(id, "Go.")
        await other.start("elsewhere", "Go.")
        await until_counted(operator, {"default": (3, 2), "other": (1, 1)})
        await sql(new_store, "INSERT INTO @workers VALUES ('default', 'dead', 500, 1e12, 9)")
        await runs.cancel("plain")
        await until_counted(operator, {"default": (2, 1), "other": (1, 1)})


async def test_a_turn_that_waits_out_a_rejection_counts_as_at_a_rate_limit(new_store, monkeypatch):
    monkeypatch.setattr("fanloop.runs._worker._REPORT_SECONDS", 0.005)
    failures = [Failure(status, retry_after=50) for status in (529, 429)]
    model = ScriptedModel(*failures)
    agent = Agent(MODEL, client=model.client())
    async with new_store() as store, Runs(store, agent, grace=0) as runs:
        for id in "ab":
            await runs.start(id, "Go.")
        await until_counted(store, {"default": (2, 1)})


async def test_the_standing_of_a_turn_holds_for_its_requests(engine, runs, monkeypatch):
    seen = []

    def applicant(standing, *rest):
        seen.append((standing.priority, standing.tenant))
        return Applicant(standing, *rest)

    monkeypatch.setattr("fanloop._request.model.Applicant", applicant)
    pay, _ = payer(approval=True)
    agent, _ = scripted(call("pay", amount=1), "Paid.", "B.", "C.", tools=[pay], tenant="own")
    await runs.start("a", "Pay.", priority=3, tenant="acme")
    with pytest.raises(ConversationBusy, match="priority"):
        await runs.start("a", priority=4)
    await runs.start("a", "2", priority=-1, if_busy="queue")
    async with engine.worker(agent):
        await runs.approve("a", (await runs.wait("a")).pending[0].id)
        await runs.wait("a")
        await runs.start("a", "3")
        await runs.wait("a")
    assert seen == [(3, "acme"), (3, "acme"), (-1, "own"), (0, "own")]


async def test_a_jobs_conversation_has_its_cost_with_that_of_its_subagents(new_store):
    reader, _ = scripted("Read.")
    lead, _ = scripted(call("read", task="A"), "Done.", tools=[reader.as_tool("read", "Reads.")])
    async with new_store() as store, Runs(store, lead) as runs:
        await runs.start("a", "Go.")
        job = await runs.wait("a")
        costs = [charge.usd for charge in job.charges()]
        assert len(costs) == 3 and all(costs)
        assert job.usd == pytest.approx(sum(costs)) == (await store.summary("a")).usd
