"""What is particular to Temporal, on real servers. tests/runs has what holds on every engine.

Run as a script, this file is a worker to be killed.
"""

import asyncio
import os
import re
import sys
import uuid
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from services import Child, address, empty_schema
from support import contents, results, scripted, until

from fanloop import Budget, Context, Deferred, LimitReached, Retry, tool
from fanloop.stores import ConversationBusy, PostgresStore, SQLiteStore, StoreError
from fanloop.testing import Failure, Reply, call
from fanloop.web import SSEResponse

pytest.importorskip("temporalio")

from temporalio.activity import info
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.workflowservice.v1 import PauseActivityRequest, UnpauseActivityRequest
from temporalio.client import (
    Client,
    WorkflowFailureError,
    WorkflowHistory,
    WorkflowUpdateFailedError,
)
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import Replayer

from fanloop.temporal import Runs, create_worker
from fanloop.temporal._workflow import AgentWorkflow

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "temporal_refunds.py"
FIRST_RELEASE = "68b9326"
SECOND_RELEASE = "75020ab"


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
        async def worker(run, **options):
            options["max_heartbeat_throttle_interval"] = timedelta(seconds=0.1)
            async with create_worker(client, store, queue, run, **options):
                with anyio.fail_after(60):
                    yield

        runs = Runs(client, store, queue, heartbeat_timeout=3)
        yield SimpleNamespace(
            client=client,
            store=store,
            queue=queue,
            runs=runs,
            worker=worker,
            where=(server, dsn, queue),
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


def stuck_agent(**options):
    """An agent whose tool hangs the first time, an event for that, and the ids of the calls."""
    began = anyio.Event()
    call_ids = []

    @tool(**options)
    async def charge(ctx: Context[None]) -> str:
        call_ids.append(ctx.call_id)
        if not began.is_set():
            began.set()
            await anyio.sleep_forever()
        return "charged"

    return *scripted(call("charge"), "Done.", tools=[charge]), began, call_ids


async def update(runs, id, **decision):
    """Decide as a program in another language does."""
    await runs.handle(id).execute_update("decide", decision)


async def cause_of_failure(runs, id):
    with pytest.raises(WorkflowFailureError) as raised:
        await runs.handle(id).result()
    return raised.value.cause


async def history(handle):
    return b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)


def run_activity_of(rig, id):
    """The fields by which `temporal activity` names the activity that runs a turn."""
    execution = WorkflowExecution(workflow_id=rig.runs.handle(id).id)
    return {"namespace": rig.client.namespace, "execution": execution, "type": "fanloop.run"}


async def pause_activity(rig, id):
    request = PauseActivityRequest(**run_activity_of(rig, id))
    await rig.client.workflow_service.pause_activity(request)


async def unpause_activity(rig, id):
    request = UnpauseActivityRequest(**run_activity_of(rig, id))
    await rig.client.workflow_service.unpause_activity(request)


async def until_activity(rig, id, condition):
    with anyio.fail_after(15):
        while True:
            description = (await rig.runs.handle(id).describe()).raw_description
            if any(map(condition, description.pending_activities)):
                return
            await anyio.sleep(0.02)


def is_paused(activity):
    return activity.state == PendingActivityState.PENDING_ACTIVITY_STATE_PAUSED


async def unpack(release, folder):
    """The path from which the code of an earlier release can be imported."""
    archive = await anyio.run_process(["git", "archive", release, "runtime"], cwd=ROOT)
    await anyio.run_process(["tar", "-x", "-C", folder], input=archive.stdout)
    return folder / "runtime"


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


async def test_a_time_out_is_an_update(rig):
    async def nap() -> Deferred:
        return Deferred(expires_after=86_400, default="awake")

    agent, model = scripted(call("nap"), "Done.", tools=[nap])
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        [pending] = (await rig.runs.wait("a")).pending
        await update(rig.runs, "a", call_id=pending.id, kind="time_out")
        await rig.runs.handle("a").result()
    assert contents(model.requests[1]) == ["awake"]


async def test_approvals_denials_and_answers_are_updates(rig):
    agent, model, paid = gated_agent(
        [call("pay", amount=1), call("pay", amount=2), call("ask")], "Done."
    )
    runs = rig.runs

    async def refusal(**decision):
        try:
            await update(runs, "a", **decision)
        except WorkflowUpdateFailedError as error:
            assert error.cause.type == "BadDecision"
            return error.cause.message
        return ""

    async with rig.worker(agent):
        await runs.start("a", "Go.")
        one, two, question = (each.id for each in (await runs.wait("a")).pending)
        assert await runs.handle("a").execute_update("settled") is True
        assert "is unknown" in await refusal(call_id="other", kind="approve")
        assert "use answer()" in await refusal(call_id=question, kind="approve")
        assert "approve, deny, answer or time_out" in await refusal(call_id=one, kind="allow")
        assert "has no deadline" in await refusal(call_id=one, kind="time_out")
        rivals = [refusal(call_id=one, kind="approve") for _ in range(2)]
        accepted, refused = sorted(await asyncio.gather(*rivals))
        assert not accepted and "already decided" in refused
        assert len((await runs.wait("a")).pending) == 2 and paid == [1]
        await asyncio.gather(
            update(runs, "a", call_id=two, kind="deny", value="Too much."),
            update(runs, "a", call_id=question, kind="answer", value={"n": 1}),
        )
        assert last_text(await runs.wait("a")) == "Done."
        with pytest.raises(ValueError, match="already decided"):
            await runs.approve("a", two)
        await runs.handle("a").result()
    assert contents(model.requests[1]) == ["paid 1", "Denied by the user. Too much.", '{"n":1}']
    assert paid == [1]


async def test_a_call_of_a_sub_agent_is_approved_on_another_worker(rig):
    clerk, model, paid = gated_agent(call("pay", amount=1), "It is paid.")
    agent, _ = scripted(call("clerk", task="Pay."), "Done.", tools=[clerk.as_tool("clerk", "Pay.")])
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        [waiting] = (await rig.runs.wait("a")).pending
    async with rig.worker(agent):
        await update(rig.runs, "a", call_id=waiting.id, kind="approve")
        assert last_text(await rig.runs.wait("a")) == "Done."
    assert (waiting.via, paid, len(model.requests)) == (("clerk",), [1], 2)


async def test_an_update_names_its_author_edits_a_call_and_learns_why_a_call_is_closed(rig):
    @tool(external=True, expires_after=0.01)
    def soon() -> str: ...

    gated, _, paid = gated_agent()
    agent, model = scripted(
        call("soon"), call("pay", amount=9), "Done.", tools=[*gated.tools, soon]
    )
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        conversation = await until(rig.runs, "a", lambda c: [p.name for p in c.pending] == ["pay"])
        await rig.runs.handle("a").execute_update("settled")
        [expired] = results(model.requests[1])
        approval = {"call_id": conversation.pending[0].id, "kind": "approve"}
        refused = [
            ({"call_id": expired["tool_use_id"], "kind": "answer", "value": 1}, "closed.*in time"),
            ({**approval, "by": 7}, "by"),
            ({**approval, "input": "all"}, "input"),
        ]
        for decision, reason in refused:
            with pytest.raises(WorkflowUpdateFailedError) as raised:
                await update(rig.runs, "a", **decision)
            assert raised.value.cause.type == "BadDecision"
            assert re.search(reason, raised.value.cause.message)
        await update(rig.runs, "a", **approval, by="Grace", input={"amount": 5})
        assert "Grace" in (await rig.runs.wait("a")).to_json() and paid == [5]


async def test_an_update_answers_a_question_that_keeps_its_run(rig):
    async def book(ctx: Context[None]) -> str:
        return await ctx.ask("Which seat?")

    agent, model = scripted(call("book"), "Done.", tools=[book])
    async with rig.worker(agent, max_concurrent_activities=1, grace=0):  # the run has the only slot
        await rig.runs.start("a", "Go.")
        [question] = (await until(rig.runs, "a", lambda c: c.pending)).pending
        with anyio.fail_after(10):
            with pytest.raises(WorkflowUpdateFailedError) as raised:
                await update(rig.runs, "a", call_id="other", kind="answer", value="7A")
            assert raised.value.cause.type == "BadDecision"
            await update(rig.runs, "a", call_id=question.id, kind="answer", value="7A")
        await rig.runs.handle("a").result()
    await Replayer(workflows=[AgentWorkflow]).replay_workflow(
        await rig.runs.handle("a").fetch_history()
    )
    assert contents(model.requests[1]) == ["7A"]


async def test_a_deadline_is_a_timer_that_outlasts_continuing_as_new_and_replays(rig):
    async def nap() -> Deferred:
        return Deferred(expires_after=5, default="awake")

    agent, model = scripted(call("nap"), "Done.", tools=[nap])
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        handle = rig.runs.handle("a")
        assert await handle.execute_update("settled")
        first = (await handle.describe()).run_id
        await asyncio.gather(*(handle.signal("resume") for _ in range(100)))
        await handle.result()
        assert (await handle.describe()).run_id != first
    assert contents(model.requests[1]) == ["awake"]
    replayer = Replayer(workflows=[AgentWorkflow])
    last = await handle.fetch_history()
    assert any(event.HasField("timer_fired_event_attributes") for event in last.events)
    await replayer.replay_workflow(last)
    earlier = rig.client.get_workflow_handle(handle.id, run_id=first)
    await replayer.replay_workflow(await earlier.fetch_history())


async def test_a_deadline_that_was_set_through_the_store_is_noticed(rig):
    async def nap() -> Deferred:
        return Deferred(expires_after=0.5, default="awake")

    agent, model = scripted("Hello.", call("nap"), "Done.", tools=[nap])
    async with rig.worker(agent, keep_events=0):  # which makes its chores frequent
        await rig.runs.start("a", "Hello.")
        await rig.runs.handle("a").result()
        async with rig.store.open("a") as conversation:
            await agent.run("Nap.", conversation=conversation)
        await until(rig.runs, "a", lambda c: c.status == "answered")
    assert contents(model.requests[2]) == ["awake"]


@pytest.mark.parametrize("how", ["cancel", "terminate"])
async def test_ending_a_workflow_ends_one_turn_and_keeps_the_queued_prompt(rig, how):
    agent, _, began, _ = stuck_agent()
    async with rig.worker(agent, grace=0, keep_events=0):
        await rig.runs.start("a", "Go.")
        await began.wait()
        await rig.runs.start("a", "Next.", if_busy="queue")
        await getattr(rig.runs.handle("a"), how)()
        assert (await rig.runs.wait("a")).status == "answered"


async def test_prompts_that_leave_no_pause_still_continue_as_new(rig):
    agent, model = scripted(respond=lambda _: "Done.")
    for number in range(20):
        await rig.runs.start("a", str(number), if_busy="queue")
    first = (await rig.runs.handle("a").describe()).run_id
    async with rig.worker(agent):
        await rig.runs.handle("a").result()
    assert (await rig.runs.handle("a").describe()).run_id != first and len(model.requests) == 20


async def test_the_web_serves_a_turn_and_its_approval(rig):
    agent, _, paid = gated_agent(call("pay", amount=1), "Paid.")

    async def body(response):
        chunks = []

        async def send(message):
            chunks.append(message.get("body", b""))

        await response({"type": "http", "method": "POST", "headers": []}, anyio.sleep_forever, send)
        return b"".join(chunks).decode()

    async with rig.worker(agent):
        assert "run_paused" in await body(SSEResponse(rig.runs, "Pay.", conversation="a"))
        [waiting] = (await rig.runs.read("a")).pending
        approving = SSEResponse(rig.runs, conversation="a", approvals={waiting.id: True})
        assert '"answered"' in await body(approving)
    assert paid == [1]


async def test_many_callers_wait_and_decide_at_once(rig):
    (agent, _, paid), runs = (
        gated_agent([call("pay", amount=n) for n in range(15)], "Done."),
        rig.runs,
    )
    async with rig.worker(agent):
        await runs.start("a", "Go.")
        paused, *_ = await asyncio.gather(*(runs.wait("a") for _ in range(15)))
        await asyncio.gather(*(runs.approve("a", each.id) for each in paused.pending))
        assert last_text(await runs.wait("a")) == "Done." and sorted(paid) == list(range(15))


async def test_a_side_effect_that_outlasts_the_grace_is_not_repeated(rig):
    agent, model, began, call_ids = stuck_agent()
    async with rig.worker(agent, graceful_shutdown_timeout=timedelta(seconds=0.01)):
        await rig.runs.start("a", "Go.")
        await began.wait()
    assert (await rig.runs.read("a")).status == "unfinished"
    async with rig.worker(agent):
        assert last_text(await rig.runs.wait("a")) == "Done."
    assert "may have taken effect" in contents(model.requests[1])[0] and len(call_ids) == 1


async def test_after_a_shutdown_an_idempotent_call_runs_again_and_queued_calls_start(rig):
    stuck, _, began, call_ids = stuck_agent(idempotent=True, exclusive=True)

    async def mail() -> str:
        return "mailed"

    agent, model = scripted([call("charge"), call("mail")], "Done.", tools=[*stuck.tools, mail])
    runs = Runs(rig.client, rig.store, rig.queue, attempts=1)  # handing on is no attempt
    async with rig.worker(agent, grace=0.01):
        await runs.start("a", "Go.")
        await began.wait()
    async with rig.worker(agent):
        assert last_text(await runs.wait("a")) == "Done."
    assert contents(model.requests[1]) == ["charged", "mailed"]
    assert len(call_ids) == 2 and len(set(call_ids)) == 1


async def test_a_new_prompt_wakes_a_paused_run_and_denies_its_calls(rig):
    agent, _, paid = gated_agent(call("pay", amount=1), "Fine.")
    with pytest.raises(KeyError):
        await rig.runs.start("a")
    async with rig.worker(agent):
        await rig.runs.start("a", "Pay.")
        await rig.runs.wait("a")
        await rig.runs.start("a", "Never mind.")
        assert last_text(await rig.runs.wait("a")) == "Fine." and not paid


async def test_cancelling_the_workflow_stops_the_tools_and_the_turn_can_be_resumed(rig):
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
        await runs.handle("a").cancel()
        assert isinstance(await cause_of_failure(runs, "a"), CancelledError)
        conversation = await runs.read("a")
        assert cleaned and conversation.messages[-1]["content"][0]["is_error"]
        assert conversation.status == "cancelled" and len(model.requests) == 1
        await runs.start("a")
        assert last_text(await runs.wait("a")) == "Done." and cleaned == [True]
        await runs.cancel("a")
        await runs.cancel("never started")


@pytest.mark.parametrize("through", ["runs", "temporal"])
async def test_a_cancelled_pause_ends_its_workflow_and_takes_no_approval(rig, through):
    agent, _, paid = gated_agent(call("pay", amount=1))
    runs = rig.runs
    async with rig.worker(agent):
        await runs.start("a", "Pay.")
        [waiting] = (await runs.wait("a")).pending
        await runs.handle("a").execute_update("settled")
        if through == "runs":
            await runs.cancel("a")
            await runs.handle("a").result()
        else:
            await runs.handle("a").cancel()
            assert isinstance(await cause_of_failure(runs, "a"), CancelledError)
    with pytest.raises(ValueError, match="the turn was cancelled"):
        await runs.approve("a", waiting.id)
    assert (await runs.read("a")).status == "cancelled" and not paid


@pytest.mark.parametrize("attempts", [1, 100])
async def test_a_paused_activity_holds_its_turn_until_it_is_unpaused(rig, attempts):
    agent, model, began, call_ids = stuck_agent(idempotent=True)
    runs = Runs(rig.client, rig.store, rig.queue, attempts=attempts)
    async with rig.worker(agent, grace=0):
        await runs.start("a", "Go.")
        await began.wait()
        await pause_activity(rig, "a")
        await until_activity(rig, "a", is_paused)
        assert (await runs.read("a")).status == "unfinished"
        assert (len(model.requests), len(call_ids)) == (1, 1)
        await unpause_activity(rig, "a")
        assert last_text(await runs.wait("a")) == "Done."
    assert contents(model.requests[1]) == ["charged"]


async def test_a_pause_that_is_lifted_during_the_grace_fails_no_turn(rig):
    began = anyio.Event()
    calls = []

    async def run(id, conversation):
        calls.append(id)
        try:
            if not began.is_set():
                began.set()
                await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await unpause_activity(rig, id)
        await scripted("Done.")[0].run(conversation=conversation)

    runs = Runs(rig.client, rig.store, rig.queue, attempts=1)
    async with rig.worker(run, grace=0):
        await runs.start("a", "Go.")
        await began.wait()
        await pause_activity(rig, "a")
        assert (await runs.wait("a")).status == "answered" and len(calls) == 2


async def test_a_held_turn_can_be_cancelled_and_the_next_is_not_held(rig):
    agent, _, began, _ = stuck_agent()
    async with rig.worker(agent, grace=0):
        await rig.runs.start("a", "Go.")
        await began.wait()
        await pause_activity(rig, "a")
        await until_activity(rig, "a", is_paused)
        await rig.runs.cancel("a")
        assert (await rig.runs.read("a")).status == "cancelled"
        await rig.runs.start("a", "Next.")
        assert last_text(await rig.runs.wait("a")) == "Done."


@pytest.mark.parametrize("if_busy", [None, "interrupt"])
async def test_a_turn_that_ends_in_a_retrys_wait_leaves_the_next_all_its_attempts(rig, if_busy):
    agent, _ = scripted("Done.")
    delays = [timedelta(hours=1), timedelta(milliseconds=1)]

    async def run(id, conversation):
        if delays:
            raise ApplicationError("Not now.", next_retry_delay=delays.pop(0))
        await agent.run(conversation=conversation)

    runs = Runs(rig.client, rig.store, rig.queue, attempts=2)
    async with rig.worker(run):
        await runs.start("a", "Go.")
        await until_activity(rig, "a", lambda activity: activity.attempt == 2)
        if not if_busy:
            await runs.cancel("a")
        await runs.start("a", "Next.", if_busy=if_busy)
        with anyio.fail_after(15):
            assert last_text(await runs.wait("a")) == "Done."


async def test_a_turn_that_temporal_never_heard_of_is_picked_up(rig, monkeypatch):
    async def unreachable(*arguments, **options):
        raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(rig.client, "start_workflow", unreachable)
        await rig.runs.start("a", "Go.")
    async with rig.worker(scripted("Done.")[0], keep_events=0):  # which makes its chores frequent
        assert last_text(await rig.runs.wait("a")) == "Done."


async def test_terminating_the_workflow_cancels_its_turn(rig):
    agent, model, began, _ = stuck_agent()
    async with rig.worker(agent, grace=0, keep_events=0):
        await rig.runs.start("a", "Go.")
        await began.wait()
        await rig.runs.handle("a").terminate()
        assert (await rig.runs.wait("a")).status == "cancelled" and len(model.requests) == 1


@pytest.mark.parametrize("limit", [{"max_rounds": 3}, {"budget": Budget(tokens=2500)}])
async def test_a_limit_covers_the_turn_across_pauses_and_attempts(rig, limit):
    def respond(request):
        return Reply(call("pay", amount=1), usage={"input_tokens": 1000})

    agent, model, _ = gated_agent(respond=respond, **limit)
    failures = ["before the second run"]

    async def run(id, conversation):
        at_once = timedelta(milliseconds=1)
        if model.requests and failures:
            raise ApplicationError(failures.pop(), next_retry_delay=at_once)
        try:
            await agent.run(conversation=conversation)
        except LimitReached:
            raise ApplicationError("Please retry.", next_retry_delay=at_once) from None

    async with rig.worker(run):
        await rig.runs.start("a", "Go.")
        while (conversation := await rig.runs.wait("a")).status == "paused":
            await rig.runs.approve("a", conversation.pending[0].id)
        assert (await cause_of_failure(rig.runs, "a")).non_retryable
    assert (conversation.error, len(model.requests), failures) == ("LimitReached", 3, [])


async def test_what_follows_the_answer_is_retried_without_a_request(rig):
    agent, model = scripted("Done.")
    answers = []

    async def run(id, conversation):
        answers.append((await agent.run(conversation=conversation)).text)
        if len(answers) == 1:
            raise ApplicationError("No mail server.", next_retry_delay=timedelta(milliseconds=1))

    async with rig.worker(run):
        await rig.runs.start("a", "Go.")
        assert (await rig.runs.wait("a")).status == "answered"
    assert answers == ["Done.", "Done."] and len(model.requests) == 1


async def test_the_last_attempt_fails_the_turn_and_start_resumes_it(rig):
    agent, _ = scripted("Done.")
    failures = [OSError("The disk is full.")]

    async def run(id, conversation):
        if failures:
            raise failures.pop()
        await agent.run(conversation=conversation)

    async with Runs(rig.client, rig.store, rig.queue, run, attempts=1) as runs:
        await runs.start("a", "Go.")
        assert (await runs.wait("a")).error == "OSError"
        await runs.start("a")  # perhaps before the workflow has heard of the failure
        with anyio.fail_after(10):
            assert last_text(await runs.wait("a")) == "Done."


async def test_an_outage_is_retried_from_the_journal(rig):
    agent, model, paid = gated_agent(
        call("pay", amount=1), Failure(529), "Paid.", retry=Retry(attempts=1)
    )
    async with rig.worker(agent):
        await rig.runs.start("a", "Pay.")
        await rig.runs.approve("a", (await rig.runs.wait("a")).pending[0].id)
        assert last_text(await rig.runs.wait("a")) == "Paid."
    assert paid == [1] and model.requests[1]["messages"] == model.requests[2]["messages"]


async def until_timer(rig, id):
    """Wait until the workflow has done all that it was told, and has set a timer."""
    with anyio.fail_after(10):
        while True:
            events = (await rig.runs.handle(id).fetch_history()).events
            if events[-1].HasField("timer_started_event_attributes"):
                return events[-1].timer_started_event_attributes.start_to_fire_timeout.seconds
            await anyio.sleep(0.02)


async def test_an_outage_uses_up_no_attempt(rig):
    agent, _ = scripted(Failure(529), "Done.", retry=Retry(attempts=1))
    async with Runs(rig.client, rig.store, rig.queue, agent, attempts=1) as runs:
        await runs.start("a", "Go.")
        assert (await runs.wait("a")).status == "answered"


@pytest.mark.parametrize("then", ["start", "cancel", "cancel the workflow"])
async def test_a_turn_sleeps_for_as_long_as_the_api_asks(rig, then):
    agent, model = scripted(Failure(429, retry_after=7200), "Done.", retry=Retry(attempts=1))
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        assert await until_timer(rig, "a") > 7000
        await rig.runs.send("a", "And this.")
        assert await until_timer(rig, "a") > 7000
        assert (await rig.store.summary("a")).status == "sleeping" and len(model.requests) == 1
        if then == "cancel the workflow":
            await rig.runs.handle("a").cancel()
            assert isinstance(await cause_of_failure(rig.runs, "a"), CancelledError)
        else:
            await getattr(rig.runs, then)("a")
            await rig.runs.handle("a").result()
    assert (await rig.runs.read("a")).status == ("answered" if then == "start" else "cancelled")


async def test_an_outage_that_outlasts_retry_for_fails_the_turn(rig):
    agent, model = scripted(respond=lambda _: Failure(529), retry=Retry(attempts=1))
    async with rig.worker(agent, retry_for=0.1):
        await rig.runs.start("a", "Go.")
        assert (await cause_of_failure(rig.runs, "a")).type == "ModelUnavailable"
    assert (await rig.runs.read("a")).status == "failed" and len(model.requests) == 2


async def test_a_prompt_behind_a_cancelled_pause_needs_no_earlier_workflow(rig):
    agent, _, _ = gated_agent(call("ask"), "Done.")
    async with rig.worker(agent, keep_events=0):  # which makes its chores frequent
        await rig.runs.start("a", "Go.")
        await rig.runs.handle("a").execute_update("settled")
        await rig.runs.handle("a").terminate()
        await rig.runs.start("a", "Next.", if_busy="queue")
        await rig.runs.cancel("a")
        assert (await rig.runs.wait("a")).status == "answered"


async def test_a_terminated_turn_can_be_resumed_through_the_store_alone(rig, monkeypatch):
    agent, _, began, _ = stuck_agent()
    async with rig.worker(agent, grace=0, keep_events=0):
        await rig.runs.start("a", "Go.")
        await began.wait()
        await rig.runs.handle("a").terminate()
        assert (await rig.runs.wait("a")).status == "cancelled"
        monkeypatch.setattr(rig.runs, "_wake", lambda _: anyio.sleep(0))  # as the command line
        await rig.runs.start("a")
        assert (await rig.runs.wait("a")).status == "answered"


async def test_a_queued_prompt_is_run_by_the_task_queue_that_it_was_given_to(rig):
    agent, model = scripted(respond=lambda _: "From the first queue.")
    other_agent, _ = scripted(respond=lambda _: "From the other queue.")
    other = Runs(rig.client, rig.store, rig.queue + "-other", other_agent, keep_events=0)
    await rig.runs.start("a", "Go.")
    await other.start("a", "Next.", if_busy="queue")
    async with rig.worker(agent):
        await rig.runs.handle("a").result()
        assert len(model.requests) == 1
        async with other:
            assert last_text(await other.wait("a")) == "From the other queue."


async def test_a_turn_with_a_higher_priority_gets_a_worker_first(rig):
    order = []
    may_go_on = anyio.Event()
    agent, _ = scripted(respond=lambda _: "Done.")

    async def run(id, conversation):
        order.append(id)
        await may_go_on.wait()
        await agent.run(conversation=conversation)

    # The last to start may reach the server's line late, so their places are not checked.
    priorities = {"first": 0, "low": -9, "urgent": 9} | {f"usual {n}": 0 for n in range(8)}
    async with rig.worker(run, max_concurrent_activities=1):
        for id, priority in priorities.items():
            await rig.runs.start(id, "Go.", priority=priority)
            await until_activity(rig, id, lambda _: order)
        may_go_on.set()
        for id in priorities:
            await rig.runs.wait(id)
    assert order.index("urgent") < order.index("low")


async def test_each_turn_of_a_workflow_has_its_own_priority_and_tenant(rig):
    given = []
    agent, _ = scripted(respond=lambda _: "Done.")

    async def run(id, conversation):
        given.append(info().priority)
        await agent.run(conversation=conversation)

    for number in range(20):  # enough to continue as new
        lane = {"priority": number % 2, "tenant": f"private {number % 3}" * 50}
        await rig.runs.start("a", "Go.", if_busy="queue", **lane)
    async with rig.worker(run):
        await rig.runs.handle("a").result()
    assert [each.priority_key for each in given] == [3, 2] * 10
    keys = [each.fairness_key for each in given]
    assert keys == (keys[:3] * 7)[:20] and len(set(keys)) == 3
    assert b"private" not in await history(rig.runs.handle("a"))


async def test_a_decision_that_was_stored_by_a_failed_attempt_succeeds(rig, monkeypatch):
    failures = ["as if the worker had died here"]

    async def decide_and_fail(self, id, *decisions):
        await decide(self, id, *decisions)
        raise StoreError(failures.pop())

    decide = Runs.decide
    monkeypatch.setattr("fanloop.runs._caller.Caller.decide", decide_and_fail)
    agent, _, paid = gated_agent(call("pay", amount=1), "Paid.")
    async with rig.worker(agent):
        await rig.runs.start("a", "Pay.")
        [waiting] = (await rig.runs.wait("a")).pending
        await update(rig.runs, "a", call_id=waiting.id, kind="approve")
        assert last_text(await rig.runs.wait("a")) == "Paid." and paid == [1] and not failures


@pytest.mark.parametrize(
    ("step", "kind"),
    [(Failure(401), "RequestRejected"), (Reply("No.", stop_reason="refusal"), "Refused")],
)
async def test_what_a_retry_cannot_mend_is_not_retried(rig, step, kind):
    agent, model = scripted(step)
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        assert (await rig.runs.wait("a")).error == kind
        cause = await cause_of_failure(rig.runs, "a")
    assert (cause.type, cause.non_retryable, len(model.requests)) == (kind, True, 1)


async def test_a_guardrails_exception_is_not_retried(rig):
    async def guard(request, next):
        await next(request)
        raise PermissionError

    agent, model = scripted("Bad.", model_middleware=[guard])
    async with rig.worker(agent):
        await rig.runs.start("a", "Go.")
        assert (await rig.runs.wait("a")).error == "PermissionError"
        cause = await cause_of_failure(rig.runs, "a")
    assert (cause.type, cause.non_retryable, len(model.requests)) == ("PermissionError", True, 1)


async def test_a_damaged_conversation_is_not_retried(rig, dsn):
    import psycopg

    await rig.runs.start("a", "Go.")
    async with await psycopg.AsyncConnection.connect(dsn) as connection:
        await connection.execute("UPDATE fanloop_journals SET checksum = 1")
    async with rig.worker(scripted()[0]):
        cause = await cause_of_failure(rig.runs, "a")
        last = [event async for _, event in rig.runs.watch("a")][-1]
    assert cause.non_retryable and "damaged" in cause.message
    assert (last.outcome, last.error) == ("failed", "StoreError")


async def test_a_worker_on_another_store_is_reported(rig, tmp_path):
    await rig.runs.start("a", "Go.")
    other = SQLiteStore(tmp_path / "other.db")
    async with other, Runs(rig.client, other, rig.queue, scripted()[0]):
        with pytest.raises(WorkflowFailureError) as raised:
            await rig.runs.wait("a")
    assert raised.value.cause.non_retryable and "share one store" in raised.value.cause.message


async def test_a_long_history_continues_as_new(rig):
    pauses, runs = 10, rig.runs
    agent, _, paid = gated_agent(*(call("pay", amount=n) for n in range(pauses)), "Done.")
    async with rig.worker(agent):
        await runs.start("a", "Go.")
        first = (await runs.handle("a").describe()).run_id
        while pending := (await runs.wait("a")).pending:
            await runs.handle("a").execute_update("settled")
            await runs.approve("a", pending[0].id)
    # .ci/services has the server suggest it after 100 events.
    assert (await runs.handle("a").describe()).run_id != first and paid == list(range(pauses))


@pytest.mark.parametrize("name", ["paused-v1", "paused-v2", "running-v2"])
async def test_a_workflow_of_an_earlier_release_replays(rig, name):
    """The releases of formats 1 and 2 wrote these histories. Never renew them."""
    text = await anyio.Path(__file__).with_name(f"{name}.json").read_text()
    worker = create_worker(rig.client, rig.store, "replay", lambda id, conversation: None)
    replayer = Replayer(workflows=worker.config()["workflows"])
    result = await replayer.replay_workflow(WorkflowHistory.from_json("order", text))
    assert result.replay_failure is None


async def test_what_the_first_release_left_paused_goes_on(dsn, tmp_path):
    """That release's own code writes the workflows and the store, which has format 1."""
    runtime = await unpack(FIRST_RELEASE, tmp_path)
    server = address("FANLOOP_TEST_TEMPORAL")
    queue = uuid.uuid4().hex
    script = Path(__file__).with_name("first_release.py")
    async with Child(script, runtime, server, dsn, queue) as old:
        assert await old.line() == "paused"

    agent, model, paid = gated_agent(respond=lambda _: "Both are paid.")
    client = await Client.connect(server)
    async with PostgresStore(dsn) as store, Runs(client, store, queue, agent) as runs:
        for id in ("method", "update"):
            workflow = await runs.handle(id).describe()
            [(cursor, snapshot)] = [pair async for pair in runs.watch(id)]
            [waiting] = snapshot.pending
            if id == "method":
                await runs.approve(id, waiting.id)
            else:
                await update(runs, id, call_id=waiting.id, kind="approve")
            events = [event async for _, event in runs.watch(id, cursor)]
            assert events[-1].outcome == "answered"
            assert contents(model.requests[-1]) == ["paid 1", "paid 2"]
            await runs.handle(id).result()
            assert (await runs.handle(id).describe()).run_id == workflow.run_id
    assert paid == [2, 2]


async def test_what_the_second_release_left_paused_or_running_goes_on(dsn, tmp_path):
    """That release's own code writes the workflows and the store, which has format 2."""
    runtime = await unpack(SECOND_RELEASE, tmp_path)
    server = address("FANLOOP_TEST_TEMPORAL")
    queue = uuid.uuid4().hex
    script = Path(__file__).with_name("second_release.py")
    async with Child(script, server, dsn, queue, path=runtime) as old:
        assert Path(await old.line()).is_relative_to(runtime)
        cursor = await old.line()

    agent, model, paid = gated_agent(respond=lambda _: "Done.")
    client = await Client.connect(server)
    async with PostgresStore(dsn) as store, Runs(client, store, queue, agent) as runs:
        workflows = {id: await runs.handle(id).describe() for id in ("paused", "running")}
        with anyio.fail_after(60):
            events = [event async for _, event in runs.watch("running", cursor)]
            assert events[-1].outcome == "answered"
            kept, interrupted = contents(model.requests[-1])
            assert kept == "paid 1" and "may have taken effect" in interrupted and not paid

            [waiting] = (await runs.wait("paused")).pending
            await update(runs, "paused", call_id=waiting.id, kind="approve")
            assert last_text(await runs.wait("paused")) == "Done."
            assert contents(model.requests[-1]) == ["paid 1", "paid 2"] and paid == [2]

            for id, workflow in workflows.items():
                await runs.handle(id).result()
                assert (await runs.handle(id).describe()).run_id == workflow.run_id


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
        worker = create_worker(await Client.connect(server), store, queue, agent)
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

    await runs.approve("pause", waiting.id)  # while there is no worker at all
    async with Child(__file__, *rig.where) as one, Child(__file__, *rig.where) as two:
        assert [await one.line(), await two.line()] == ["ready", "ready"]
        with anyio.fail_after(60):
            payer, line = await first_to_speak(one, two)
            assert (line, last_text(await runs.wait("pause"))) == (
                "paying",
                f"{payer.process.pid}: paid",
            )


async def test_a_turn_that_keeps_losing_its_worker_is_given_up(rig):
    runs = Runs(rig.client, rig.store, rig.queue, heartbeat_timeout=2, attempts=1)
    async with Child(__file__, *rig.where) as doomed:
        assert await doomed.line() == "ready"
        await runs.start("a", "charge")
        assert await doomed.line() == "charging"
    async with rig.worker(scripted()[0]):
        last = [event async for _, event in runs.watch("a")][-1]
    assert (last.outcome, last.error) == ("failed", "WorkerLost")


async def test_a_queued_prompt_follows_a_turn_that_is_given_up(rig):
    runs = Runs(rig.client, rig.store, rig.queue, heartbeat_timeout=2, attempts=1)
    async with Child(__file__, *rig.where) as doomed:
        assert await doomed.line() == "ready"
        await runs.start("a", "charge")
        assert await doomed.line() == "charging"
        await runs.start("a", "Next.", if_busy="queue")
    async with rig.worker(scripted("Done.")[0]):
        await runs.handle("a").result()
    assert last_text(await runs.read("a")) == "Done."


async def test_the_example(rig):
    server, dsn, queue = rig.where
    example = EXAMPLE, "--temporal", server, "--postgres", dsn, "--task-queue", queue
    async with Child(*example, "worker") as worker:
        async with Child(*example, "ask", "order-7", "Refund order 7.") as asker:
            assert await asker.line() == "waiting for approval: refund {'order': 7, 'cents': 1250}"
        async with Child(*example, "approve", "order-7") as approver:
            assert await approver.line() == "Done: 1250 cents are on their way."
        assert (await worker.line()).startswith("refunding order 7")
        worker.process.terminate()
        assert await worker.process.wait() == 0


if __name__ == "__main__":
    asyncio.run(doomed_worker(*sys.argv[1:]))
