"""One suite for both stores."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

import anyio
import pytest
from services import connect, sql
from support import assert_each_extends_the_last, contents, scripted

from fanloop import Conversation, tool
from fanloop.stores import ConversationBusy, SQLiteStore, StoreError
from fanloop.testing import call, thinking

AWKWARD = "nul \0 line \n \r \u2028 quote ' \" \\ %s %(a)s ; -- \ufeff \U0001f600 \xff"


@asynccontextmanager
async def locked(new_store):
    """Another program keeps the store from appending."""
    opened, prefix = await anyio.to_thread.run_sync(connect, new_store)
    with opened as connection:
        lock = "BEGIN; LOCK fanloop_appends IN EXCLUSIVE MODE" if prefix else "BEGIN IMMEDIATE"
        await anyio.to_thread.run_sync(connection.execute, lock)
        yield
        await anyio.to_thread.run_sync(connection.execute, "ROLLBACK")


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return Conversation.from_messages(
        {"role": role, "content": text} for role, text in zip(roles, texts, strict=False)
    )


def payer(**options):
    paid = []

    @tool(**options)
    async def pay(amount: int) -> str:
        paid.append(amount)
        return f"paid {amount}"

    return pay, paid


async def test_a_conversation_carries_on_in_another_store(new_store):
    pay, paid = payer()
    agent, model = scripted([thinking("hm"), call("pay", amount=1)], "Paid.", "Yes.", tools=[pay])
    async with new_store() as store, store.open("a") as first:
        await agent.run("Pay.", conversation=first)
    async with new_store() as store, store.open("a") as second:
        assert (second.entries, second.messages, second.usage) == (
            first.entries,
            first.messages,
            first.usage,
        )
        assert (await agent.run(conversation=second)).text == "Paid."
        assert (await agent.run("Sure?", conversation=second)).text == "Yes."
    assert paid == [1] and len(model.requests) == 3
    assert_each_extends_the_last(model.requests)


async def test_it_resumes_under_another_system_prompt_and_other_tools(store):
    pay, paid = payer(approval=True)
    before, _ = scripted([thinking("hm"), call("pay", amount=1)], tools=[pay], system="Old.")
    after, model = scripted("Done.", system="New.")
    async with store.open("a") as conversation:
        await conversation.approve(
            (await before.run("Pay.", conversation=conversation)).pending[0].id
        )
    async with store.open("a") as conversation:
        assert (await after.run(conversation=conversation)).text == "Done."
    assert "no tool named 'pay'" in contents(model.requests[0])[0]
    assert "thinking" not in json.dumps(model.requests[0]["messages"]) and not paid


async def test_any_text_survives(store):
    async def echo(text: str) -> str:
        return text + "\ud800" + "x" * 100_000

    agent, _ = scripted([AWKWARD, call("echo", text=AWKWARD)], AWKWARD, tools=[echo])
    async with store.open("a") as conversation:
        await agent.run(AWKWARD + "\udfff", conversation=conversation)
    messages = (await store.read("a")).messages
    assert messages == conversation.messages
    assert (
        messages[1]["content"][1]["input"] == {"text": AWKWARD}
        and messages[-1]["content"][0]["text"] == AWKWARD
    )


async def test_any_text_is_an_id_of_its_own(store):
    scattered = "".join(chr(33 + n * n * 7919 % 9973 % 94) for n in range(2000))
    ids = [
        AWKWARD,
        "a",
        "A",
        "a ",
        "a\0",
        "a\0b",
        "%",
        "_",
        "../a",
        "\ud800",
        "\ud801",
        "\xe9",
        "e\u0301",
        scattered,
    ]
    for number, id in enumerate(ids):
        await store.add(id, chat(f"number {number}"))
    for number, id in enumerate(ids):
        assert (await store.read(id)).messages[0]["content"][0]["text"] == f"number {number}"
    assert sorted(each.id for each in await store.list()) == sorted(ids)
    assert [each.id for each in await store.list("%")] == ["%"]
    assert {each.id for each in await store.list("a\0")} == {"a\0", "a\0b"}


@pytest.mark.parametrize(
    ("id", "error"), [("", ValueError), ("\xe9" * 1001, ValueError), (7, TypeError)]
)
async def test_a_bad_id_is_refused(store, id, error):
    with pytest.raises(error, match="conversation's id"):
        await store.add(id, chat("Hi."))


async def test_list_gives_the_latest_first(store):
    for id in ("u1/a", "u2/b", "u1/c"):
        await store.add(id, chat("Hi."))
    async with store.open("u1/a") as conversation, store.open("still empty"):
        await scripted("Hello.")[0].run(conversation=conversation)
        listed = await store.list()
    assert [(each.id, each.entries) for each in listed] == [("u1/a", 3), ("u1/c", 1), ("u2/b", 1)]
    assert abs((datetime.now(UTC) - listed[0].updated).total_seconds()) < 600
    assert [each.id for each in await store.list("u1/")] == ["u1/a", "u1/c"]
    assert await store.list(limit=1, offset=1) == listed[1:2]
    with pytest.raises(ValueError, match="limit"):
        await store.list(limit=-1)


@pytest.mark.parametrize("many", [2**63, 10**30, float("inf")])
async def test_list_takes_a_limit_and_an_offset_of_any_size(store, many):
    await store.add("a", chat("Hi."))
    assert len(await store.list(limit=many)) == 1
    assert await store.list(limit=many, offset=many) == []


@pytest.mark.parametrize(
    ("make", "cause"), [(lambda: 10**5000, "digits"), (lambda: b"\xff", "base64")]
)
async def test_a_prompt_that_cannot_be_stored_is_refused_and_spoils_nothing(store, make, cause):
    block = {"type": "text", "text": "Hi.", "extra": make()}
    with pytest.raises(ValueError, match=cause):
        Conversation.from_messages([{"role": "user", "content": [block]}])
    largest = block | {"extra": 1 - 10**4299}
    async with store.open("a") as conversation:
        with pytest.raises(ValueError, match=cause):
            await conversation.add_prompt([block])
        await conversation.add_prompt([largest])
    assert (await store.read("a")).messages == [{"role": "user", "content": [largest]}]


async def test_delete_leaves_nothing(store, new_store):
    await store.add("a", chat("Hi."))
    async with store.open("never used"):
        pass
    assert (await store.delete("a"), await store.delete("a")) == (True, False)
    with pytest.raises(KeyError):
        await store.read("a")
    assert await sql(new_store, "SELECT 1 FROM @entries UNION SELECT 1 FROM @journals") == []


async def test_add_takes_a_paused_conversation_and_never_overwrites(store):
    pay, paid = payer(approval=True)
    agent, _ = scripted(call("pay", amount=1), "Paid.", tools=[pay])
    await store.add("a", Conversation.from_json((await agent.run("Pay.")).conversation.to_json()))
    with pytest.raises(ValueError, match="already exists"):
        await store.add("a", chat("Other."))
    with pytest.raises(TypeError, match="from_messages"):
        await store.add("b", [{"role": "user", "content": "Hi."}])
    async with store.open("a") as conversation:
        await conversation.approve(conversation.pending[0].id)
        assert (await agent.run(conversation=conversation)).text == "Paid."
    assert paid == [1]


async def test_each_decision_may_come_through_another_store(new_store):
    pay, paid = payer(approval=True)

    @tool(external=True)
    def ask(question: str) -> str: ...

    calls = [call("pay", amount=1), call("pay", amount=2), call("ask", question="Why?")]
    agent, model = scripted(calls, "Done.", tools=[pay, ask])
    async with new_store() as store, store.open("a") as conversation:
        one, two, question = (
            each.id for each in (await agent.run("Go.", conversation=conversation)).pending
        )
    decisions = [
        lambda c: c.approve(two),
        lambda c: c.answer(question, {"a": 1}),
        lambda c: c.deny(one, "Too much."),
    ]
    for left, decide in zip((2, 1, 0), decisions, strict=True):
        async with new_store() as store, store.open("a") as conversation:
            await decide(conversation)
        async with new_store() as store, store.open("a") as conversation:
            with pytest.raises(ValueError, match="already decided"):
                await decide(conversation)
            assert len((await agent.run(conversation=conversation)).pending) == left
    assert contents(model.requests[1]) == [
        "Denied by the user. Too much.",
        "paid 2",
        '{"a":1}',
    ] and paid == [2]


async def test_a_new_prompt_denies_what_waited_in_the_store(store):
    pay, paid = payer(approval=True)
    agent, model = scripted(call("pay", amount=1), "Fine.", tools=[pay])
    for prompt in ("Pay.", "Never mind."):
        async with store.open("a") as conversation:
            await agent.run(prompt, conversation=conversation)
    assert (
        "Not run" in contents(model.requests[1])[0]
        and not paid
        and not (await store.read("a")).pending
    )


async def test_steering_and_results_outlive_a_cancel(store):
    async def stuck() -> None:
        await anyio.sleep_forever()

    agent, model = scripted(call("stuck"), "Done.", tools=[stuck])
    async with (
        store.open("a") as conversation,
        agent.stream("Go.", conversation=conversation) as run,
    ):
        async for event in run:
            if event.type == "tool_started":
                run.send("And hurry.")
                break
    async with store.open("a") as conversation:
        await agent.run(conversation=conversation)
    result, steering = model.requests[1]["messages"][-1]["content"]
    assert result["is_error"] and steering["text"] == "And hurry."


async def test_a_start_is_stored_before_its_call_runs_and_starts_share_an_append(store, new_store):
    seen = []

    async def look(n: int) -> str:
        seen.append(
            [json.loads(entry)["type"] for entry in (await store.read("a")).entries].count(
                "started"
            )
        )
        return "ok"

    agent, _ = scripted([call("look", n=n) for n in range(20)], "Done.", tools=[look])
    async with store.open("a") as conversation:
        await agent.run("Go.", conversation=conversation)
    assert seen == [20] * 20
    assert await sql(new_store, "SELECT position FROM @entries ORDER BY position LIMIT 3") == [
        (0,),
        (1,),
        (23,),
    ]


@pytest.mark.slow
async def test_a_conversation_has_one_holder(new_store):
    async with new_store(lease=2) as one, new_store(lease=2) as other:
        await one.add("a", chat("Hi."))
        async with one.open("a"):
            for store in (one, other):
                with pytest.raises(ConversationBusy, match="'a'"):
                    await store.open("a").__aenter__()
                with pytest.raises(ConversationBusy):
                    await store.delete("a")
                assert (await store.read("a")).messages
        async with other.open("a") as conversation:
            assert conversation.messages


@pytest.mark.slow
async def test_a_lease_is_kept_while_the_event_loop_is_blocked(new_store):
    async def try_to_open():
        await anyio.sleep(1.2)
        async with new_store(lease=1) as other, other.open("a"):
            pass

    async with new_store(lease=1) as store, store.open("a"):
        with ThreadPoolExecutor() as pool:
            attempt = pool.submit(anyio.run, try_to_open)
        assert isinstance(attempt.exception(), ConversationBusy)


@pytest.mark.slow
async def test_racing_stores_never_hold_one_conversation_together(new_store):
    agent, _ = scripted(respond=lambda request: "Yes.")
    ids, holders = ["a", "b", "c"], set()

    async def converse(store, id):
        while True:
            with suppress(ConversationBusy):
                async with store.open(id) as conversation:
                    assert id not in holders
                    holders.add(id)
                    await agent.run("Again?", conversation=conversation)
                    return holders.remove(id)

    async def race(order):
        async with new_store() as store, anyio.create_task_group() as tasks:
            for id in order:
                tasks.start_soon(converse, store, id)

    async with anyio.create_task_group() as tasks:
        for order in [ids, ids[::-1]] * 2:
            tasks.start_soon(race, order)
    async with new_store() as store:
        assert [len((await store.read(id)).messages) for id in ids] == [8, 8, 8]


async def test_a_holder_that_lost_its_lease_starts_no_side_effect(new_store):
    pay, paid = payer()
    async with new_store(lease=1000) as one, new_store() as other:

        async def lose_the_lease():
            await sql(new_store, "UPDATE @leases SET expires = 0")
            async with other.open("a"):
                pass

        agent, _ = scripted([lose_the_lease, call("pay", amount=1)], tools=[pay])
        async with one.open("a") as conversation:
            with pytest.raises(StoreError, match="lease was lost") as raised:
                await agent.run("Pay.", conversation=conversation)
        assert raised.value.result.outcome == "failed" and not paid
        assert len((await other.read("a")).entries) == 1


async def test_only_an_open_conversation_can_change(store):
    pay, paid = payer(approval=True)
    agent, model = scripted(call("pay", amount=1), tools=[pay])
    async with store.open("a") as ended:
        await agent.run("Pay.", conversation=ended)
    entries = ended.entries
    async with store.open("a"):
        for conversation, why in (
            (ended, "block has ended"),
            (await store.read("a"), r"store\.read"),
        ):
            with pytest.raises(StoreError, match=why):
                await conversation.approve(conversation.pending[0].id)
            with pytest.raises(StoreError, match=why):
                await agent.run("More.", conversation=conversation)
    assert (await store.read("a")).entries == entries and len(model.requests) == 1 and not paid


async def test_a_store_works_only_inside_its_block_and_frees_its_leases(new_store):
    store = new_store(lease=1000)
    with pytest.raises(StoreError, match="async with"):
        await store.list()
    async with store:
        with pytest.raises(RuntimeError, match="already open"):
            await store.__aenter__()
        with pytest.raises(StoreError, match="another event loop"):
            await anyio.to_thread.run_sync(anyio.run, store.list)
        await store.add("a", chat("Hi."))
        conversation = await (left_open := store.open("a")).__aenter__()
    with pytest.raises(StoreError, match="not open"):
        await scripted()[0].run("More.", conversation=conversation)
    async with new_store() as other, other.open("a"):
        await left_open.__aexit__(None, None, None)


async def test_a_failing_store_stops_the_run_before_the_side_effect(store, new_store):
    pay, paid = payer()
    agent, _ = scripted(
        [lambda: sql(new_store, "ALTER TABLE @journals RENAME TO gone"), call("pay", amount=1)],
        call("pay", amount=2),
        "Paid.",
        tools=[pay],
    )
    async with store.open("a") as conversation:
        with pytest.raises(StoreError, match=r"could not save conversation 'a'.*journals"):
            await agent.run("Pay.", conversation=conversation)
    assert not paid
    await sql(new_store, "ALTER TABLE gone RENAME TO @journals")
    async with store.open("a") as conversation:
        assert (await agent.run(conversation=conversation)).text == "Paid." and paid == [2]


@pytest.mark.slow
async def test_a_stuck_database_times_out_and_its_lease_is_released_later(new_store):
    agent, model = scripted()
    async with new_store(timeout=0.5, lease=2) as store, store.open("keeps the store renewing"):
        await store.add("a", chat("Hi."))
        conversation = await (opened := store.open("a")).__aenter__()
        async with locked(new_store):
            with pytest.raises(StoreError, match=r"timeout=0.5|locked"):
                await agent.run("More.", conversation=conversation)
            await opened.__aexit__(None, None, None)
        assert not model.requests
        async with new_store() as other:
            with anyio.fail_after(30):
                while await sql(
                    new_store,
                    "SELECT 1 FROM @journals WHERE length > 0 AND holder IS NOT NULL",
                ):
                    await anyio.sleep(0.05)
            assert await other.delete("a")


async def test_a_cancelled_open_leaves_no_lease(store, new_store, anyio_backend):
    await store.add("a", chat("Hi."))

    async def hold():
        async with store.open("a"):
            await anyio.sleep_forever()

    for delay in (0, 0.0001, 0.0003, 0.001, 0.002, 0.005):
        with anyio.move_on_after(delay):
            await hold()
        if anyio_backend == "asyncio":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(hold(), delay)
        assert await sql(new_store, "SELECT holder FROM @journals") == [(None,)]


@pytest.mark.slow
async def test_hundreds_are_open_at_once_with_no_thread_each(store):
    agent, _ = scripted(respond=lambda request: request["messages"][0]["content"][0]["text"])
    count, opened, all_open = 600, [], anyio.Event()
    threads = threading.active_count()

    async def converse(id):
        async with store.open(id) as conversation:
            opened.append(id)
            if len(opened) == count:
                assert threading.active_count() <= threads
                all_open.set()
            await all_open.wait()
            if id.endswith("00"):
                await agent.run(id, conversation=conversation)
        if not id.endswith("00"):
            await store.add(id, chat(id, id))

    async with anyio.create_task_group() as tasks:
        for number in range(count):
            tasks.start_soon(converse, f"{number:03}")
    assert len(await store.list()) == count
    for id in ("000", "299", "599"):
        assert (await store.read(id)).messages[-1]["content"][0]["text"] == id


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM @entries WHERE position = 1",
        "DELETE FROM @entries",
        "UPDATE @entries SET position = -position",
    ],
)
async def test_a_damaged_conversation_is_refused_by_name_and_can_be_deleted(
    store, new_store, damage
):
    async with store.open("hurt") as conversation:
        await scripted("Hello.")[0].run("Hi.", conversation=conversation)
    await sql(new_store, damage)
    await store.add("whole", chat("Hi."))
    for use in (store.read("hurt"), store.open("hurt").__aenter__()):
        with pytest.raises(StoreError, match="'hurt': it is damaged"):
            await use
    assert (await store.read("whole")).messages and await store.delete("hurt")


async def test_a_newer_format_is_refused(store, new_store):
    newer = (
        "PRAGMA user_version = 4"
        if new_store.func is SQLiteStore
        else "UPDATE @format SET version = 4"
    )
    await sql(new_store, newer)
    with pytest.raises(StoreError, match=r"format version 4, .* reads versions 1 to 3"):
        await new_store().__aenter__()


@pytest.mark.parametrize(
    "setting", [{"lease": 0}, {"lease": float("inf")}, {"timeout": -1}, {"timeout": "1"}]
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        SQLiteStore("unused.db", **setting)


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_journal_of_many_pieces_opens_whole_and_its_damage_is_found(store, new_store):
    async with store.open("a") as conversation:
        for megabytes in (9, 0, 3, 3, 3, 0):
            await conversation.add_prompt("Hi." + "x" * megabytes * 2**20)
    assert (await store.read("a")).entries == conversation.entries
    await sql(new_store, "DELETE FROM @entries WHERE position = 0")
    with pytest.raises(StoreError, match="it is damaged"):
        await store.read("a")


async def test_a_cancelled_write_leaves_the_conversation_and_the_store_in_step(
    store, anyio_backend
):
    async with store.open("a") as conversation:
        for delay in (0, 0.0001, 0.0003, 0.001, 0.002):
            with anyio.move_on_after(delay):
                await conversation.add_prompt("One.")
            if anyio_backend == "asyncio":
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await conversation.add_prompt("Two.")
            await conversation.add_prompt("Three.")
            assert (await store.read("a")).entries == conversation.entries


async def test_a_write_that_is_too_large_is_refused_and_stores_nothing(store, monkeypatch):
    monkeypatch.setattr("fanloop.stores._open_store.MAX_APPEND_BYTES", 1000)
    with pytest.raises(StoreError, match="one write takes at most 1,000 bytes"):
        await store.add("a", chat("x" * 1000))
    assert await store.list() == []
    await store.add("a", chat("Small."))
