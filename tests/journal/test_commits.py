"""What is stored when, and what a failing or slow store does to a turn."""

import asyncio
import json

import anyio
import pytest
from support import Disk, Held, contents, finish, noting, on_a_virtual_clock, said, scripted

from fanloop import (
    Budget,
    Conversation,
    InvalidOutput,
    LimitReached,
    Limits,
    StoreError,
    passes_replies,
    tool,
)
from fanloop.testing import Failure, Fault, Reply, call


def types(entries):
    return [json.loads(entry)["type"] for entry in entries]


class SlowDisk(Disk):
    """While `is_held`, a write is committed at once, but its answer waits for `release`."""

    def __init__(self):
        super().__init__()
        self.is_held = False
        self.is_writing = anyio.Event()
        self.release = anyio.Event()

    async def append(self, position, entries):
        await super().append(position, entries)
        if self.is_held:
            self.is_writing.set()
            await self.release.wait()


class FailingDisk(Disk):
    def __init__(self):
        super().__init__()
        self.is_down = False
        self.has_failed = anyio.Event()

    async def append(self, position, entries):
        if self.is_down:
            self.has_failed.set()
            raise ConnectionError
        await super().append(position, entries)


CHANGES = {
    "approve": lambda conversation: conversation.approve(conversation.pending[0].id),
    "deny": lambda conversation: conversation.deny(conversation.pending[0].id),
    "prompt": lambda conversation: conversation.add_prompt("Never mind."),
    "send": lambda conversation: conversation.send("Hurry."),
    "cancel": lambda conversation: conversation.cancel(),
    "rewind": lambda conversation: conversation.rewind(),
}


async def paused_on(disk):
    agent, _ = scripted(call("pay"), "Done.", tools=[noting("pay", [], approval=True)])
    return agent, (await agent.run("Go.", conversation=disk.open())).conversation


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("change", CHANGES)
async def test_a_native_cancellation_does_not_split_a_commit(change):
    disk = SlowDisk()
    agent, conversation = await paused_on(disk)
    disk.is_held = True
    task = asyncio.create_task(CHANGES[change](conversation))
    await disk.is_writing.wait()
    task.cancel()
    await anyio.wait_all_tasks_blocked()
    disk.release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert conversation.entries == disk.entries
    assert (await agent.run("Go on.", conversation=conversation)).text == "Done."


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_timeout_in_middleware_does_not_split_a_write():
    disk = SlowDisk()

    @passes_replies
    async def impatient(request, next):
        try:
            async with asyncio.timeout(None) as timeout:
                disk.is_held = True
                expiring = asyncio.create_task(disk.is_writing.wait())
                expiring.add_done_callback(lambda _: timeout.reschedule(0))
                return await next(request)
        except TimeoutError:
            disk.release.set()
            return await next(request)

    agent, _ = scripted(Failure(500), respond=lambda _: "Done.", model_middleware=[impatient])
    result = await agent.run("Go.", conversation=disk.open())
    assert result.conversation.entries == disk.entries


@pytest.mark.parametrize("change", CHANGES)
async def test_a_change_that_the_store_refuses_is_not_in_memory_either(change):
    disk = FailingDisk()
    _, conversation = await paused_on(disk)
    disk.is_down = True
    with pytest.raises(StoreError):
        await CHANGES[change](conversation)
    assert (conversation.entries, conversation.status) == (disk.entries, "paused")
    disk.is_down = False
    await CHANGES[change](conversation)
    assert conversation.entries == disk.entries


@pytest.mark.parametrize("nesting", ["none", "as_tool", "by hand"])
async def test_a_failing_store_lets_a_side_effect_that_is_half_done_finish(nesting):
    disk = FailingDisk()
    steps = []
    debited = anyio.Event()

    async def transfer() -> str:
        steps.append("debit")
        debited.set()
        await disk.has_failed.wait()
        await anyio.wait_all_tasks_blocked()
        steps.append("credit")
        disk.is_down = False
        return "Moved."

    async def other() -> str:
        await debited.wait()
        disk.is_down = True
        return "Done."

    agent, _ = scripted([call("transfer"), call("other")], "Done.", tools=[transfer, other])
    child = agent

    async def by_hand(task: str) -> str:
        return (await child.run(task)).text

    if nesting != "none":
        helpers = {"as_tool": child.as_tool("child", "H."), "by hand": tool(by_hand, name="child")}
        agent, _ = scripted(call("child", task="Go."), "Done.", tools=[helpers[nesting]])
    with pytest.raises(StoreError):
        await agent.run("Go.", conversation=disk.open())
    assert steps == ["debit", "credit"]
    assert b"Moved." in b"".join(disk.entries)


@on_a_virtual_clock
async def test_a_failing_store_waits_for_a_side_effect_only_for_its_grace():
    disk = FailingDisk()
    held = Held("transfer")
    agent, _ = scripted(call("transfer"), tools=[held.tool], tool_timeout=None)
    async with agent.stream("Go.", conversation=disk.open()) as run:
        await held.began.wait()
        began = anyio.current_time()
        disk.is_down = True
        run.send("Hurry.")
        with pytest.raises(StoreError):
            await finish(run)
    assert anyio.current_time() - began == pytest.approx(20)


async def test_a_start_is_stored_before_its_call_runs_also_while_a_reply_streams():
    disk = SlowDisk()
    first = Held("first", background_after=0, exclusive=True)
    ran = []
    second = noting("second", ran, background_after=0, exclusive=True)

    async def meanwhile():
        disk.is_held = True
        first.release.set()
        await disk.is_writing.wait()
        await anyio.wait_all_tasks_blocked()
        ran.append(types(disk.writes[-1]))
        disk.release.set()

    steps = [call("first"), call("second")], [meanwhile, "Waiting."]
    agent, _ = scripted(*steps, respond=lambda _: "Done.", tools=[first.tool, second])
    await agent.run("Go.", conversation=disk.open())
    assert ran == [["result", "started"], "second"]


async def test_all_that_a_request_holds_is_stored_before_it_is_sent():
    disk = Disk()
    stored = []

    def respond(request):
        stored.append(disk.crash().messages)
        return "Done."

    agent, model = scripted(Reply("Half", stop_reason="max_tokens"), respond=respond)
    with pytest.raises(Exception, match="max_tokens"):
        await agent.run("Go.", conversation=disk.open())
    await agent.run(conversation=disk.open())
    assert "Carry on" in said(model.requests[-1])
    assert "Carry on" in json.dumps(stored[-1])


async def test_a_failed_attempt_is_charged_in_the_store_before_the_next():
    disk = Disk()
    charges = []

    def respond(request):
        charges.append(len(disk.crash().charges()))
        return ["So", Fault.CUT] if len(charges) < 3 else "Done."

    await scripted(respond=respond)[0].run("Go.", conversation=disk.open())
    assert charges == [0, 1, 2]


@pytest.mark.parametrize(
    "entries",
    [
        ['"type":"decision","approved":true'],
        ['"type":"waiting","kind":"approval"', '"type":"started"'],
        ['"type":"waiting","kind":"approval"', '"type":"waiting","kind":"external"'],
        ['"type":"started"', '"type":"waiting","kind":"approval"'],
    ],
)
def test_a_journal_in_which_a_call_skips_a_state_is_damaged(entries):
    opening = [
        b'{"type":"input","content":[{"type":"text","text":"Go."}],"source":"prompt"}',
        b'{"type":"reply","stop_reason":"tool_use",'
        b'"content":[{"type":"tool_use","id":"a","name":"pay","input":{}}]}',
    ]
    with pytest.raises(ValueError, match="cannot become"):
        Conversation.from_entries([*opening, *(f'{{"id":"a",{e}}}'.encode() for e in entries)])


async def test_a_rewind_gives_the_earlier_turn_back_what_it_had_used():
    costly = Reply(call("pay"), usage={"input_tokens": 900, "output_tokens": 0})
    more = Reply(call("look"), usage={"input_tokens": 200, "output_tokens": 0})
    tools = [noting("pay", [], approval=True), noting("look", [])]
    agent, _ = scripted(costly, more, "Done.", tools=tools, budget=Budget(tokens=1000))
    conversation = (await agent.run("Go.")).conversation
    await conversation.add_prompt("Never mind.")
    await conversation.rewind()
    with pytest.raises(LimitReached, match="1100 tokens"):
        await agent.run(conversation=conversation)


async def test_a_rewind_takes_steering_along_that_was_not_yet_delivered():
    agent, model = scripted("One.", "Two.")
    conversation = (await agent.run("First.")).conversation
    await conversation.add_prompt("Second.")
    await conversation.send("A secret.")
    await conversation.rewind()
    assert conversation.status == "answered"
    await agent.run("Third.", conversation=conversation)
    assert "secret" not in said(model.requests[-1])


async def test_repairs_are_counted_afresh_after_a_round_of_calls():
    settings = {"output": list[int], "tools": [noting("look", [])], "limits": Limits(repairs=1)}
    wrong = "No JSON."
    agent, model = scripted(wrong, call("look"), wrong, wrong, **settings)
    with pytest.raises(InvalidOutput):
        await agent.run("Go.")
    assert len(model.requests) == 4


@pytest.mark.parametrize("removed", ["the sub-agent", "its tool"])
async def test_an_approved_call_whose_tool_has_gone_is_closed(removed):
    ran = []
    child, _ = scripted(call("pay"), "Gone.", tools=[noting("pay", ran, approval=True)])
    agent, model = scripted(
        call("child", task="Go."), "Done.", tools=[child.as_tool("child", "H.")]
    )
    conversation = (await agent.run("Go.")).conversation
    await conversation.approve(conversation.pending[0].id)
    left = [] if removed == "the sub-agent" else [child.replace(tools=[]).as_tool("child", "H.")]
    await agent.replace(tools=left).run(conversation=conversation)
    [outer] = [item for item in conversation.transcript() if item.type == "call"]
    [inner] = [item for item in outer.subagent if item.type == "call"]
    assert inner.state == ("not_run" if removed == "the sub-agent" else "error")
    assert not ran and contents(model.requests[-1])
