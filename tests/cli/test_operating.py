"""`fanloop turns`, on stores that programs and workers have written."""

import json
import re
import socket
import sys
import time
from datetime import datetime
from pathlib import Path
from uuid import uuid4

import anyio
import pytest
from cli_support import DEFUSED, HOSTILE, assert_inert, fanloop
from services import address, sql, store_maker
from support import MODEL, scripted

from fanloop import Agent, Context, Conversation, Retry, tool
from fanloop.runs import Runs
from fanloop.sync import SyncStore
from fanloop.testing import Failure, RateLimits, ScriptedModel, call


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def new_store(request, tmp_path, monkeypatch):
    with store_maker(request.param, tmp_path) as make:
        monkeypatch.setenv("FANLOOP_STORE", str(make.args[0]))
        yield make


@tool(approval=True)
def refund(order: int, note: str = "") -> str:
    return f"refunded {order}"


@tool(external=True)
def lookup(key: str) -> str: ...


@tool(idempotent=True)
async def book(ctx: Context) -> str:
    seats = await ctx.ask("How many seats?", int, expires_after=3600)
    return f"{seats + 1} for {await ctx.ask(HOSTILE)}"


def work(new_store, id, prompt, *steps, **options):
    """Have a worker of the queue `mail` take a turn until it stops. Gives the conversation."""

    async def run():
        agent, _ = scripted(*steps, tools=[refund, lookup, book], **options)
        async with new_store() as store, Runs(store, agent, queue="mail") as runs:
            if prompt:
                await runs.start(id, prompt)
            with anyio.fail_after(20):
                return await runs.wait(id)

    return anyio.run(run)


def add(new_store, id, conversation):
    async def run():
        async with new_store() as store:
            await store.add(id, conversation)

    anyio.run(run)


def turns(*arguments):
    code, out, err = fanloop("turns", *arguments)
    assert code == 0, err
    return out


def listed(*arguments):
    return [json.loads(line) for line in turns("list", "--json", *arguments).splitlines()]


def test_a_listing_has_each_status_cost_error_and_wait(new_store):
    work(new_store, "ada/1", "Refund.", call("refund", order=7))
    work(new_store, "ada/2", "Hello.", Failure(401))
    work(new_store, "bob/1", "Hello.", "Hi.")
    _, answered, failed, paused = turns("list").splitlines()
    assert re.fullmatch(r"bob/1 +answered +[-\d]+ [:\d]+[+-]\d\d:\d\d +\$0\.\d{4}", answered)
    assert re.fullmatch(r"ada/2 +failed .* RequestRejected", failed)
    assert re.fullmatch(r"ada/1 +paused .* approval: refund", paused)
    assert [each["id"] for each in listed("--status", "failed", "--newer", "1h")] == ["ada/2"]
    assert [each["id"] for each in listed("--prefix", "ada/", "--offset", "1")] == ["ada/1"]
    assert turns("list", "--older", "1h") == "No conversation matches.\n"
    assert turns("expire", "--older", "1h") == "Deleted 0 conversations.\n"
    assert turns("expire", "--older", "1h", "--dry-run") == "No conversation matches.\n"
    assert turns("expire", "--older", "0s", "--dry-run").splitlines()[1:] == [answered, failed]
    assert turns("expire", "--older", "0s") == "Deleted 2 conversations.\n"
    assert turns("cancel", "ada/1") == "ada/1 is cancelled.\n"


def test_decisions_reach_the_turns_own_queue_and_are_drawn_after_its_events_have_gone(new_store):
    calls = [call("refund", order=7), call("refund", order=8), call("lookup", key="k")]
    first, second, third = work(new_store, "a", "Refund.", Failure(529), calls).pending
    assert f'{first.id}  approval: refund\n    input: {{"order": 7}}' in turns("show", "a")
    turns("approve", "a", first.id, "--input", '{"order": 70}', "--by", "ada")
    turns("deny", "a", second.id, "Too old.", "--by", "bob")
    assert turns("answer", "a", third.id, "[1, 2]", "--json", "--by", "cy") == "a is queued.\n"
    assert re.search(r"mail +1 +0 +0 +[\d.]+ m?s", turns("queues"))

    conversation = work(new_store, "a", None, "Done.")
    said = json.dumps(conversation.messages)
    assert "refunded 70" in said and "Too old." in said and "[1,2]" in said.replace(" ", "")
    assert "Done." in turns("follow", "a")
    assert json.loads(turns("follow", "a", "--json").splitlines()[-1])["outcome"] == "answered"

    anyio.run(sql, new_store, "UPDATE @last_turns SET first = 0, head = 0, length = 0")
    shown = turns("show", "a")
    assert shown == turns("follow", "a").removesuffix("a is answered.\n")
    for part in ("approval decided by ada", "approval decided by bob", "external decided by cy"):
        assert part in shown
    assert re.search(r"model .*═.* 529", shown) and "retry wait" in shown
    assert re.search(r"refund .*·.* approval\n", shown) and "Round 2" in shown
    usd = sum(charge.usd or 0 for charge in conversation.charges())
    assert re.search(rf"Time: .*retries .*people and jobs .* Cost: \${usd:.4f}\.", shown)
    assert json.loads(turns("show", "a", "--json"))["usd"] == pytest.approx(usd)


def test_waiting_calls_are_listed_by_their_own_age_whatever_has_come_since(new_store, monkeypatch):
    async def steer():
        async with new_store() as store:
            await Runs(store, None).send("old", "Any news?")

    with monkeypatch.context() as patch:
        patch.setattr("fanloop._calls.gate.time", lambda: time.time() - 7200)
        [old] = work(new_store, "old", "Refund.", call("refund", order=7)).pending
    job, question = work(new_store, "new", "Go.", [call("lookup", key="k"), call("book")]).pending
    anyio.run(steer)

    assert turns("waiting", "--older", "3h") == "No waiting call matches.\n"
    _, first, second, third = turns("waiting").splitlines()
    assert re.fullmatch(rf'old +{old.id} +approval +2\.0 h +never +refund {{"order": 7}}', first)
    assert re.fullmatch(rf"new +{job.id} +external .* never +lookup .*", second)
    assert re.fullmatch(rf'new +{question.id} +question .* min +book .*"How many seats\?"', third)
    for options, expected in [
        (["--older", "1h"], [old]),
        (["--kind", "question"], [question]),
        (["--prefix", "n"], [job, question]),
    ]:
        lines = turns("waiting", "--json", *options).splitlines()
        assert [json.loads(line)["call"]["id"] for line in lines] == [each.id for each in expected]


def test_a_call_is_listed_while_its_turn_is_queued(new_store):
    calls = [call("refund", order=7), call("refund", order=8)]
    first, second = work(new_store, "a", "Refund.", calls).pending
    assert turns("approve", "a", first.id).startswith("a is queued")
    assert json.loads(turns("waiting", "--json"))["call"]["id"] == second.id


def test_a_damaged_conversation_stops_neither_a_listing_nor_a_retry(new_store):
    for id in "a", "b":
        work(new_store, f"{id}/failed", "Hello.", Failure(401))
        work(new_store, f"{id}/paused", "Refund.", call("refund", order=7))
        if id == "a":
            anyio.run(sql, new_store, "UPDATE @journals SET checksum = 1")
    code, out, err = fanloop("turns", "waiting", "--json")
    assert (code, json.loads(out)["id"]) == (12, "b/paused") and "'a/paused'" in err
    code, out, err = fanloop("turns", "retry", "--failed")
    assert (code, out) == (15, "b/failed is queued.\n") and "'a/failed'" in err


def test_a_preview_of_an_expiry_leaves_out_what_is_open(new_store):
    for id in "open", "closed":
        work(new_store, id, "Hello.", "Hi.")
    with SyncStore(new_store()) as store, store.open("open"):
        lines = turns("expire", "--older", "0s", "--dry-run").splitlines()
    assert [line.split()[0] for line in lines] == ["id", "closed"]


def test_a_waiting_call_of_a_subagent_is_listed(new_store):
    inner, _ = scripted(call("refund", order=7), tools=[refund])
    agent, _ = scripted(call("helper", task="Go."), tools=[inner.as_tool("helper", "Helps.")])
    conversation = anyio.run(agent.run, "Go.").conversation
    add(new_store, "a", conversation)
    [inner_call] = [item for item in conversation.transcript()[-1].subagent if item.type == "call"]
    waiting = json.loads(turns("waiting", "--json"))
    assert waiting["call"]["via"] == ["helper"]
    since = datetime.fromisoformat(waiting["since"]).timestamp()
    assert since == pytest.approx(inner_call.waits[0].time, abs=1e-5, rel=0)


def test_a_cancel_names_the_jobs_that_it_leaves_running(new_store):
    calls = [call("lookup", key="k"), call("refund", order=7), call("refund", order=8)]
    turns("deny", "a", work(new_store, "a", "Go.", calls).pending[-1].id)  # so it is queued
    assert turns("cancel", "a").splitlines() == [
        "a is cancelled.",
        'This does not stop the job of lookup {"key": "k"}',
    ]


def test_all_failed_turns_are_retried_though_one_cannot_be(new_store):
    add(new_store, "a/0", work(new_store, "b/1", "Hello.", Failure(401)))
    for id in "a/1", "a/2":
        work(new_store, id, "Hello.", Failure(401))
    work(new_store, "a/3", "Hello.", "Hi.")
    code, out, err = fanloop("turns", "retry", "--failed", "--prefix", "a/", "--newer", "1h")
    assert (code, out) == (15, "a/1 is queued.\na/2 is queued.\n")
    assert "'a/0' has never been in a queue" in err and "1 of 3" in err
    assert turns("retry", "--failed", "--queue", "mail") == "b/1 is queued.\na/0 is queued.\n"
    assert turns("retry", "--failed") == "No failed turn matches.\n"


def test_a_user_who_has_no_name_can_decide(new_store, monkeypatch):
    for name in "LOGNAME", "USER", "LNAME", "USERNAME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 2**31 - 2)
    [pending] = work(new_store, "a", "Refund.", call("refund", order=7)).pending
    assert turns("approve", "a", pending.id) == "a is queued.\n"


def test_each_question_is_shown_with_what_it_takes_and_answered_once(new_store):
    [first] = work(new_store, "a", "Book.", call("book")).pending
    shown = turns("show", "a")
    assert re.search(rf"{first.call_id}-q1  question: book, expires in \d+ min\n", shown)
    assert "How many seats?" in shown and 'answer: {"type": "integer"}' in shown
    code, _, err = fanloop("turns", "answer", "a", first.id, "2")
    assert code == 2 and "cannot take this answer" in err
    turns("answer", "a", first.id, "2", "--json")
    [second] = work(new_store, "a", None).pending
    assert_inert(turns("show", "a"))
    assert "already decided" in fanloop("turns", "answer", "a", first.id, "2", "--json")[2]
    turns("answer", "a", second.id, "7")
    assert "3 for 7" in json.dumps(work(new_store, "a", None, "Done.").messages)


def test_a_sleeper_shows_its_cause_its_time_so_far_and_the_prompts_behind_it(new_store):
    async def fall_asleep():
        agent, _ = scripted(Failure(429, retry_after=7200), retry=Retry(attempts=1))
        async with new_store() as store, Runs(store, agent, queue="mail") as runs:
            await runs.start("a", "Go.")
            with anyio.fail_after(20):
                while (await store.summary("a")).status != "sleeping":
                    await anyio.sleep(0.005)
            await runs.start("a", HOSTILE, if_busy="queue")

    anyio.run(fall_asleep)
    shown = turns("show", "a")
    assert_inert(shown)
    assert re.search(r"asleep .*> +[\d.]+ m?s ModelUnavailable", shown)
    assert re.search(r"retries [\d.]+ m?s", shown) and "HTTP 429" in shown
    assert re.search(rf"next prompt: .*{re.escape(DEFUSED)}", shown)
    assert len(json.loads(turns("show", "a", "--json"))["queued_prompts"]) == 1
    assert turns("cancel", "a") == "a is queued.\n"
    work(new_store, "a", None, "Hi.")
    shown = turns("show", "a", "--all")
    assert re.search(r"retries [\d.]+ m?s", shown) and "turn before" in shown


def test_following_a_turn_tells_why_it_sleeps(new_store, monkeypatch):
    monkeypatch.setattr("fanloop.runs._sleeps._FIRST_DELAY", 0.002)
    work(new_store, "a", "Go.", Failure(500), "Done.", retry=Retry(attempts=1))
    assert re.search(r"Asleep for [\d.]+ ms: ModelUnavailable\n", turns("follow", "a"))


def test_a_failed_turn_shows_why_and_is_retried_in_its_queue(new_store):
    message = work(new_store, "a", "Hello.", Failure(401)).error_message
    assert f"a is failed (RequestRejected).\n  {message}\n" in turns("show", "a")
    assert turns("retry", "a") == "a is queued.\n"
    assert work(new_store, "a", None, "Hi.").status == "answered"
    assert "RequestRejected" in turns("show", "a")


@pytest.mark.slow
@pytest.mark.parametrize("new_store", ["postgres"], indirect=True)
def test_a_temporal_worker_takes_up_a_decision_and_a_retry(new_store):
    from temporalio.client import Client

    from fanloop import temporal

    async def run(*arguments):
        command = [sys.executable, "-m", "fanloop_tools.cli", "turns", *arguments]
        await anyio.run_process(command)

    async def main():
        agent, _ = scripted(call("refund", order=7), Failure(401), "Done.", tools=[refund])
        client = await Client.connect(address("FANLOOP_TEST_TEMPORAL"))
        async with (
            new_store() as store,
            temporal.Runs(client, store, uuid4().hex, agent, keep_events=0.4) as runs,
        ):
            with anyio.fail_after(60):
                await runs.start("a", "Refund.")
                await run("approve", "a", (await runs.wait("a")).pending[0].id)
                assert (await runs.wait("a")).status == "failed"
                await run("retry", "a")
                assert (await runs.wait("a")).status == "answered"

    anyio.run(main)


def test_a_conversation_of_no_queue_is_left_to_its_program(new_store):
    agent, _ = scripted(call("refund", order=7), tools=[refund])
    conversation = anyio.run(agent.run, "Refund.").conversation
    add(new_store, "a", conversation)
    assert "when its program resumes it" in turns("approve", "a", conversation.pending[0].id)
    assert "--queue" in fanloop("turns", "retry", "a")[2]
    assert [(each["status"], each["queue"]) for each in listed()] == [("unfinished", None)]
    turns("retry", "a", "--queue", "mail")
    assert work(new_store, "a", None, "Done.").status == "answered"


def test_text_from_outside_stays_text(new_store):
    steps = [HOSTILE, call("refund", order=1, note=HOSTILE)]
    [pending] = work(new_store, HOSTILE, HOSTILE, steps).pending
    outputs = [turns("list"), turns("list", "--json"), turns("waiting"), turns("waiting", "--json")]
    for command in ("show", "follow"):
        outputs += [turns(command, HOSTILE), turns(command, HOSTILE, "--json")]
    outputs += [turns("deny", HOSTILE, pending.id, HOSTILE), turns("show", HOSTILE)]
    for output in outputs:
        assert_inert(output)
        assert DEFUSED in output


@pytest.mark.slow
def test_a_running_turn_is_shown_with_the_count_at_a_rate_limit(new_store, monkeypatch):
    monkeypatch.setattr("fanloop.runs._worker._REPORT_SECONDS", 0.005)
    model = ScriptedModel(respond=lambda _: "Done.", rate_limits=RateLimits(requests=1))
    agent = Agent(MODEL, client=model.client())

    async def run():
        await agent.run("Use the limit up.")
        async with new_store() as store, Runs(store, agent, grace=0) as runs:
            await runs.start("a", "Go.")
            with anyio.fail_after(10):
                while not any(queue.rate_limited for queue in await store.queues()):
                    await anyio.sleep(0.005)
            command = [sys.executable, "-m", "fanloop_tools.cli", "turns", "show", "a"]
            return (await anyio.run_process(command)).stdout.decode()

    shown = anyio.run(run)
    assert "a is running.\n  Running turns of its queue at a rate limit: 1 of 1.\n" in shown
    assert "No time is recorded" not in shown


def test_a_history_with_no_times_is_shown(new_store):
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    add(new_store, "a", Conversation.from_messages(messages * 2))
    assert turns("show", "a", "--all").count("No time is recorded") == 2


@pytest.mark.parametrize("new_store", ["sqlite"], indirect=True)
def test_bad_input_is_named_and_changes_nothing(new_store):
    [pending] = work(new_store, "a", "Refund.", call("refund", order=7)).pending
    before = listed()
    for arguments, problem in [
        (["show", "b"], "no conversation 'b'"),
        (["follow", "b"], "no conversation 'b'"),
        (["cancel", "b"], "no conversation 'b'"),
        (["approve", "b", pending.id], "no conversation 'b'"),
        (["approve", "a", "other"], "'other' is unknown"),
        (["approve", "a", pending.id, "--input", "{"], "--input is not JSON"),
        (["approve", "a", pending.id, "--input", "null"], "--input takes a JSON object"),
        (["answer", "a", pending.id, "yes"], "'approval'"),
        (["retry", "a"], "is paused"),
        (["retry"], "either an ID or --failed"),
        (["retry", "a", "--failed"], "either an ID or --failed"),
        (["retry", "a", "--newer", "1h"], "go with --failed"),
        (["list", "--status", "faild"], "'faild'"),
        (["expire", "--older", "30"], "'30' is no age"),
        (["expire"], "--older"),
        (["list", "--store", "typo.db"], "no file typo.db"),
    ]:
        code, out, err = fanloop("turns", *arguments)
        assert (code, out) == (2, "") and problem in err
    assert listed() == before and not Path("typo.db").exists()


def test_a_password_never_shows():
    password = "hunter" + "2"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        url = f"postgresql://me:{password}@127.0.0.1:{port}/shop"
        for arguments in [
            ["--store", url],
            ["--store", f"host=127.0.0.1 port={port} password={password}"],
            ["--store", url.replace("postgresql", "postgresql+asyncpg")],
            ["--store", url.replace("me:", "me:a/")],
            ["--store", url.removeprefix("postgresql://")],
            ["--store", "a.db", url],
            ["--store", "a.db", f"password={password}"],
        ]:
            code, out, err = fanloop("turns", "list", *arguments)
            assert code in (2, 12) and err and password not in out + err
