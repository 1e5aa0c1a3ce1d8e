"""A real Temporal and a real PostgreSQL. Run as a script, this file is a worker to be killed."""

import asyncio
import os
import sys
import uuid
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from services import Child, address, empty_schema
from support import contents, scripted

from fanloop import Retry, tool
from fanloop.stores import ConversationBusy, PostgresStore, StoreError
from fanloop.testing import Failure, Reply, call

pytest.importorskip("temporalio")

from temporalio.client import Client, WorkflowFailureError, WorkflowHistory
from temporalio.exceptions import CancelledError
from temporalio.worker import Replayer

from fanloop.temporal import Runs, create_worker

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "temporal_refunds.py"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def dsn():
    with empty_schema() as dsn:
        yield dsn


@pytest.fixture
async def rig(dsn):
    server, queue = address("FANLOOP_TEST_TEMPORAL"), uuid.uuid4().hex
    client = await Client.connect(server)
    async with PostgresStore(dsn) as store:

        @asynccontextmanager
        async def worker(agent, store=store):
            def run(id, conversation):
                return agent.run(conversation=conversation)

            throttle = timedelta(seconds=0.1)
            async with create_worker(
                client, store, queue, run, max_heartbeat_throttle_interval=throttle
            ):
                with anyio.fail_after(60):
                    yield

        runs = Runs(client, store, queue, heartbeat_timeout=3)
        yield SimpleNamespace(
            client=client, store=store, runs=runs, worker=worker, where=(server, dsn, queue)
        )


def gated_agent(*steps, **settings):
    paid = []

    @tool(approval=True)
    async def pay(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    @tool(external=True)
    def ask() -> str: ...

    return *scripted(*steps, tools=[pay, ask], **settings), paid


def last_text(conversation):
    return conversation.messages[-1]["content"][-1]["text"]


async def history(handle):
    return b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)


async def test_the_history_holds_ids_however_large_the_conversation(rig):
    async def fetch() -> str:
        return "private " * 20_000

    id, runs = "any \0 text \ud800 " + "\xe9" * 900, rig.runs
    agent, model, _ = gated_agent(call("ask"), "A private answer.", "Again.")
    async with rig.worker(agent):
        await runs.start(id, "private " * 400_000)
        [waiting] = (await runs.wait(id)).pending
        await runs.answer(id, waiting.id, await fetch())
        assert (await agent.run(conversation=await runs.wait(id))).text == "A private answer."
        assert b"private" not in await history(runs.handle(id))
        await runs.start(id, "More.")
        assert last_text(await runs.wait(id)) == "Again."
    assert contents(model.requests[1]) == [await fetch()]


async def test_approvals_denials_and_answers_are_messages(rig):
    agent, model, paid = gated_agent(
        [call("pay", amount=1), call("pay", amount=2), call("ask")], "Done."
    )
    runs = rig.runs
    async with rig.worker(agent):
        await runs.start("a", "Go.")
        one, two, question = (each.id for each in (await runs.wait("a")).pending)
        with pytest.raises(ValueError, match="unknown or already decided"):
            await runs.approve("a", "toolu_other")
        with pytest.raises(ValueError, match=r"use answer\(\)"):
            await runs.approve("a", question)
        outcomes = await asyncio.gather(
            runs.approve("a", one), runs.approve("a", one), return_exceptions=True
        )
        assert sorted(type(outcome).__name__ for outcome in outcomes) == ["NoneType", "ValueError"]
        assert len((await runs.wait("a")).pending) == 2 and paid == [1]
        await asyncio.gather(runs.deny("a", two, "Too much."), runs.answer("a", question, {"n": 1}))
        assert last_text(await runs.wait("a")) == "Done."
        with pytest.raises(ValueError, match="no run in progress"):
            await runs.approve("a", two)
    assert contents(model.requests[1]) == [
        "paid 1",
        "Denied by the user. Too much.",
        '{"n":1}',
    ] and paid == [1]


async def test_more_waiters_and_decisions_than_temporal_takes_at_once(rig):
    (agent, _, paid), runs = (
        gated_agent([call("pay", amount=n) for n in range(15)], "Done."),
        rig.runs,
    )
    async with rig.worker(agent):
        await runs.start("a", "Go.")
        paused, *_ = await asyncio.gather(*(runs.wait("a") for _ in range(15)))
        await asyncio.gather(*(runs.approve("a", each.id) for each in paused.pending))
        assert last_text(await runs.wait("a")) == "Done." and sorted(paid) == list(range(15))


async def test_a_worker_that_shuts_down_hands_its_run_on(rig):
    began = anyio.Event()

    async def stuck() -> None:
        began.set()
        await anyio.sleep_forever()

    agent, model = scripted(call("stuck"), "Done.", tools=[stuck])
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        await began.wait()
    async with rig.worker(agent):
        assert last_text(await rig.runs.wait("a")) == "Done."
    assert "may have taken effect" in contents(model.requests[1])[0]


async def test_a_new_prompt_wakes_a_paused_run_and_denies_its_calls(rig):
    agent, _, paid = gated_agent(call("pay", amount=1), "Fine.")
    with pytest.raises(KeyError):
        await rig.runs.start("a")
    async with rig.worker(agent):
        await rig.runs.start("a", "Pay.")
        await rig.runs.wait("a")
        await rig.runs.start("a", "Never mind.")
        assert last_text(await rig.runs.wait("a")) == "Fine." and not paid


async def test_cancel_stops_the_tools_and_the_run_can_be_resumed(rig):
    began, cleaned, runs = anyio.Event(), [], rig.runs

    async def stuck() -> None:
        try:
            began.set()
            await anyio.sleep_forever()
        finally:
            cleaned.append(True)

    agent, model = scripted(call("stuck"), "Done.", tools=[stuck])
    async with rig.worker(agent):
        await runs.start("a", "Go.")
        await began.wait()
        with pytest.raises(ConversationBusy):
            await runs.start("a", "Meanwhile.")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(runs.wait("a"), 0.1)
        await runs.cancel("a")
        assert cleaned and (await rig.store.read("a")).messages[-1]["content"][0]["is_error"]
        with pytest.raises(WorkflowFailureError) as raised:
            await runs.wait("a")
        assert isinstance(raised.value.cause, CancelledError) and len(model.requests) == 1
        await runs.start("a")
        assert last_text(await runs.wait("a")) == "Done." and cleaned == [True]
        await runs.cancel("a")
        await runs.cancel("never started")


async def test_a_cancelled_pause_takes_no_approval_until_it_is_resumed(rig):
    (agent, _, paid), runs = gated_agent(call("pay", amount=1), "Paid."), rig.runs
    async with rig.worker(agent):
        await runs.start("a", "Pay.")
        [waiting] = (await runs.wait("a")).pending
        await runs.cancel("a")
        with pytest.raises(ValueError, match="no run in progress"):
            await runs.approve("a", waiting.id)
    await runs.start("a")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(runs.wait("a"), 0.1)
    approval = asyncio.create_task(
        runs.approve("a", waiting.id)
    )  # it reaches the workflow before its first run
    async with rig.worker(agent):
        await approval
        assert last_text(await runs.wait("a")) == "Paid." and paid == [1]


async def test_an_outage_is_retried_from_the_journal(rig):
    agent, model, paid = gated_agent(
        call("pay", amount=1), Failure(529), "Paid.", retry=Retry(attempts=1)
    )
    async with rig.worker(agent):
        await rig.runs.start("a", "Pay.")
        await rig.runs.approve("a", (await rig.runs.wait("a")).pending[0].id)
        assert last_text(await rig.runs.wait("a")) == "Paid."
    assert paid == [1] and model.requests[1]["messages"] == model.requests[2]["messages"]


async def test_a_decision_that_was_stored_by_a_failed_attempt_succeeds(rig, dsn):
    class FailsOnce(PostgresStore):
        armed = False

        @asynccontextmanager
        async def open(self, id):
            async with super().open(id) as conversation:
                yield conversation
            if self.armed:
                self.armed = False
                raise StoreError("as if the worker had died here")

    agent, _, paid = gated_agent(call("pay", amount=1), "Paid.")
    async with FailsOnce(dsn) as store, rig.worker(agent, store):
        await rig.runs.start("a", "Pay.")
        [waiting] = (await rig.runs.wait("a")).pending
        store.armed = True
        await rig.runs.approve("a", waiting.id)
        assert last_text(await rig.runs.wait("a")) == "Paid." and paid == [1] and not store.armed


@pytest.mark.parametrize(
    ("step", "kind"),
    [(Failure(401), "RequestRejected"), (Reply("No.", stop_reason="refusal"), "Refused")],
)
async def test_what_a_retry_cannot_mend_is_not_retried(rig, step, kind):
    agent, model = scripted(step)
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        with pytest.raises(WorkflowFailureError) as raised:
            await rig.runs.wait("a")
    assert (raised.value.cause.type, raised.value.cause.non_retryable, len(model.requests)) == (
        kind,
        True,
        1,
    )


async def test_a_guardrails_exception_is_not_retried(rig):
    async def guard(request, next):
        await next(request)
        raise PermissionError

    agent, model = scripted("Bad.", model_middleware=[guard])
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        with pytest.raises(WorkflowFailureError) as raised:
            await rig.runs.wait("a")
    assert (raised.value.cause.type, raised.value.cause.non_retryable, len(model.requests)) == (
        "PermissionError",
        True,
        1,
    )


@pytest.mark.parametrize(
    ("table", "message"), [("entries", "damaged"), ("conversations", "share one store")]
)
async def test_a_damaged_or_missing_conversation_is_not_retried(rig, dsn, table, message):
    import psycopg

    await rig.runs.start("a", "Go.")
    async with await psycopg.AsyncConnection.connect(dsn) as connection:
        await connection.execute(f"DELETE FROM fanloop_{table}")
    async with rig.worker(scripted()[0]):
        with pytest.raises(WorkflowFailureError) as raised:
            await rig.runs.wait("a")
    assert raised.value.cause.non_retryable and message in raised.value.cause.message


async def test_a_long_history_continues_as_new(rig):
    pauses, runs = 8, rig.runs
    agent, _, paid = gated_agent(*(call("pay", amount=n) for n in range(pauses)), "Done.")
    async with rig.worker(agent):
        await runs.start("a", "Go.")
        first = (await runs.handle("a").describe()).run_id
        while pending := (await runs.wait("a")).pending:
            await runs.approve("a", pending[0].id)
    # .ci/services has the server suggest it after 100 events.
    assert (await runs.handle("a").describe()).run_id != first and paid == list(range(pauses))


async def test_a_paused_workflow_of_the_first_release_replays(rig):
    """That release wrote the history, with an approval, a denial and an answer. Never renew it."""
    text = await anyio.Path(__file__).with_name("paused-v1.json").read_text()
    worker = create_worker(rig.client, rig.store, "replay", lambda id, conversation: None)
    replayer = Replayer(workflows=worker.config()["workflows"])
    result = await replayer.replay_workflow(WorkflowHistory.from_json("order", text))
    assert result.replay_failure is None


async def doomed_worker(server, dsn, queue):
    async def charge() -> str:
        print("charging", flush=True)
        await anyio.sleep_forever()

    @tool(approval=True)
    async def pay() -> str:
        print("paying", flush=True)
        return "paid"

    def respond(request):
        last = request["messages"][-1]["content"][0]
        return f"{os.getpid()}: {last['content']}" if "content" in last else call(last["text"])

    await scripted("Its first request imports the SDK, which would hold up heartbeats.")[0].run(
        "Go."
    )
    agent, _ = scripted(respond=respond, tools=[charge, pay])
    async with PostgresStore(dsn, lease=1) as store:
        worker = create_worker(
            await Client.connect(server),
            store,
            queue,
            lambda id, conversation: agent.run(conversation=conversation),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        )
        print("ready", flush=True)
        await worker.run()


async def first_to_speak(*children):
    lines = {asyncio.create_task(child.line()): child for child in children}
    [done], waiting = await asyncio.wait(lines, return_when=asyncio.FIRST_COMPLETED)
    for task in waiting:
        task.cancel()
    await asyncio.wait(waiting)
    return lines[done], done.result()


async def test_workers_are_killed_inside_a_tool_and_during_a_pause(rig):
    runs = rig.runs
    async with Child(__file__, *rig.where) as one, Child(__file__, *rig.where) as two:
        assert [await one.line(), await two.line()] == ["ready", "ready"]
        await runs.start("pause", "pay")
        [waiting] = (await runs.wait("pause")).pending
        await runs.start("tool", "charge")
        victim, line = await first_to_speak(one, two)
        await victim.kill()
        survivor = two if victim is one else one
        with anyio.fail_after(60):  # it would never end if the other ran the tool again
            answer = last_text(await runs.wait("tool"))
        assert line == "charging" and answer.startswith(
            f"{survivor.process.pid}: Interrupted: the outcome"
        )

    approval = asyncio.create_task(
        runs.approve("pause", waiting.id)
    )  # while there is no worker at all
    async with Child(__file__, *rig.where) as one, Child(__file__, *rig.where) as two:
        assert [await one.line(), await two.line()] == ["ready", "ready"]
        with anyio.fail_after(60):
            await approval
            payer, line = await first_to_speak(one, two)
            assert (line, last_text(await runs.wait("pause"))) == (
                "paying",
                f"{payer.process.pid}: paid",
            )


async def test_the_example(rig):
    server, dsn, queue = rig.where
    example = EXAMPLE, "--temporal", server, "--postgres", dsn, "--task-queue", queue
    async with Child(*example, "worker") as worker:
        async with Child(*example, "ask", "order-7", "Refund order 7.") as asker:
            assert await asker.line() == "waiting for approval: refund {'order': 7, 'cents': 1250}"
        async with Child(*example, "approve", "order-7") as approver:
            assert await approver.line() == "Done: 1250 cents are on their way."
        assert (await worker.line()).startswith("refunding order 7")


if __name__ == "__main__":
    asyncio.run(doomed_worker(*sys.argv[1:]))
