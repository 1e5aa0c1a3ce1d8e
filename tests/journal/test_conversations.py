"""Pausing, steering and resuming."""

import dataclasses
import enum
import json

import anyio
import pytest
from anthropic import beta_async_tool
from support import MODEL, assert_each_extends_the_last, contents, of_type, scripted, unmarked

from fanloop import (
    Agent,
    Conversation,
    ConversationBusy,
    PendingCall,
    RequestRejected,
    StoreError,
    tool,
)
from fanloop.testing import Failure, Reply, ScriptedModel, call, thinking


def named(name, id=None, **input):
    return {**call(name, **input), "id": id or name}


def bank(ran, **options):
    """One tool for each keyword, with those options. Each notes its run in `ran`."""

    def make(name):
        async def work(amount: int = 0):
            ran.append(name)
            return f"{name} {amount}"

        return tool(work, name=name, **options[name])

    return [make(name) for name in options]


def moved(conversation):
    return Conversation.from_json(conversation.to_json())


async def test_siblings_run_first_and_partial_decisions_pause_again():
    ran, events = [], []
    tools = bank(
        ran, pay={"approval": True}, look={}, ask={"external": True}, wipe={"approval": True}
    )
    calls = [named("pay", amount=5), named("look"), named("ask"), named("wipe")]
    agent, model = scripted(calls, "Done.", tools=tools)
    result = await agent.run("Go", on_event=events.append)

    assert ran == ["look"]
    schema = tools[0].definition["input_schema"]
    assert result.pending[0] == PendingCall("pay", "pay", {"amount": 5}, "approval", schema=schema)
    assert [(each.id, each.kind) for each in result.pending[1:]] == [
        ("ask", "external"),
        ("wipe", "approval"),
    ]
    assert list(of_type(events, "run_paused")[0].pending) == result.pending
    for name in ("text", "output"):
        with pytest.raises(RuntimeError, match=r"pay.*ask.*wipe"):
            getattr(result, name)

    conversation = moved(result.conversation)
    conversation.pending[0].input["amount"] = 5000
    await conversation.approve("pay")
    assert [each.id for each in (await agent.run(conversation=conversation)).pending] == [
        "ask",
        "wipe",
    ]
    await conversation.answer("ask", {"colour": "red"})
    await conversation.deny("wipe", "Too risky.")
    assert (await agent.run(conversation=moved(conversation))).text == "Done."
    assert ran == ["look", "pay"]
    assert contents(model.requests[1]) == [
        "pay 5",
        "look 0",
        '{"colour":"red"}',
        "Denied by the user. Too risky.",
    ]


async def test_calls_behind_a_gated_exclusive_call_wait_for_it():
    ran = []
    tools = bank(
        ran,
        before={},
        write={"approval": True, "exclusive": True},
        after={},
        gated={"approval": True},
    )
    agent, _ = scripted([named(each.name) for each in tools], "Done.", tools=tools)
    conversation = (await agent.run("Go")).conversation
    assert [each.id for each in conversation.pending] == ["write", "gated"]
    await conversation.approve("gated")
    await agent.run(conversation=conversation)
    assert ran == ["before"]
    await conversation.approve("write")
    await agent.run(conversation=conversation)
    assert ran == ["before", "write", "after", "gated"]


async def test_a_predicate_sees_validated_input_and_fails_closed():
    ran = []
    tools = bank(
        ran,
        pay={"approval": lambda call: call.input["amount"] == 900},
        odd={"approval": lambda _: 1 / 0},
    )
    calls = [
        named("pay", "small", amount=1),
        named("pay", "spelt", amount="900"),
        named("pay", "bad", amount="x"),
    ]
    agent, _ = scripted([*calls, named("odd")], tools=tools)
    assert [each.id for each in (await agent.run("Go")).pending] == ["spelt", "odd"]
    assert ran == ["pay"]


async def test_a_new_prompt_denies_what_still_waits():
    ran = []
    agent, model = scripted(named("pay"), "Fine.", tools=bank(ran, pay={"approval": True}))
    conversation = (await agent.run("Go")).conversation
    result = await agent.run("Never mind", conversation=conversation)
    denial, prompt = model.requests[1]["messages"][-1]["content"]
    assert (ran, result.pending, denial["is_error"], prompt["text"]) == ([], [], True, "Never mind")


async def test_a_wrong_decision_is_a_clear_error():
    tools = bank([], pay={"approval": True}, ask={"external": True})
    agent, _ = scripted([named("pay"), named("ask")], tools=tools)
    conversation = (await agent.run("Go")).conversation
    with pytest.raises(ValueError, match=r"use approve\(\)"):
        await conversation.answer("pay", 1)
    with pytest.raises(ValueError, match=r"use answer\(\)"):
        await conversation.approve("ask")
    with pytest.raises(ValueError, match="unknown"):
        await conversation.approve("other")
    await conversation.approve("pay")
    with pytest.raises(ValueError, match="already decided"):
        await conversation.deny("pay")
    async with agent.stream(conversation=conversation):
        with pytest.raises(ConversationBusy):
            await conversation.add_prompt("More")


async def test_steering_follows_the_rounds_results():
    async def work():
        run.send("Also Quito")

    agent, model = scripted(call("work"), "Done.", tools=[work])
    async with agent.stream("Go") as run:
        async for _ in run:
            pass
    result, steering = model.requests[1]["messages"][-1]["content"]
    assert (result["type"], steering["text"]) == ("tool_result", "Also Quito")


async def test_steering_during_the_answer_starts_another_round_and_after_the_end_raises():
    agent, model = scripted("First.", "Second.")
    async with agent.stream("Go") as run:
        async for event in run:
            if event.type == "text_delta" and event.round == 1:
                run.send("Again")
    assert run.result.text == "Second."
    assert_each_extends_the_last(model.requests)
    with pytest.raises(RuntimeError, match="has ended"):
        run.send("Late")


@pytest.mark.parametrize("ending", ["paused", "cancelled"])
async def test_steering_outlives_the_run(ending):
    async def work():
        run.send("Keep this")
        if ending == "cancelled":
            run.cancel()

    agent, model = scripted(
        [named("pay"), call("work")], "Done.", tools=[work, *bank([], pay={"approval": True})]
    )
    async with agent.stream("Go") as run:
        async for _ in run:
            pass
    assert run.result.outcome == ending
    conversation = moved(run.conversation)
    await conversation.approve("pay")
    await agent.run(conversation=conversation)
    assert model.requests[1]["messages"][-1]["content"][-1]["text"] == "Keep this"


SEARCH = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}


async def test_steering_waits_for_an_unfinished_server_call():
    async def work():
        run.send("Also Quito")

    agent, model = scripted([call("work"), SEARCH], [FOUND, "First."], "Second.", tools=[work])
    async with agent.stream("Go") as run:
        async for _ in run:
            pass
    assert ["Also Quito" in json.dumps(request) for request in model.requests] == [
        False,
        False,
        True,
    ]
    assert run.result.text == "Second."


async def test_a_new_prompt_drops_an_unfinished_server_call():
    agent, model = scripted([named("pay"), SEARCH], "Done.", tools=bank([], pay={"approval": True}))
    await agent.run("Stop that", conversation=(await agent.run("Go")).conversation)
    assert "Stop that" in json.dumps(model.requests[1]) and "srv" not in json.dumps(
        model.requests[1]
    )


@pytest.mark.parametrize("change", ["none", "system", "tools", "import"])
async def test_a_changed_setup_resumes_without_the_old_thinking(change):
    model = ScriptedModel([thinking("Hm."), "One."], "Two.")
    conversation = (await Agent(MODEL, client=model.client(), system="Old").run("Go")).conversation
    conversation = (
        Conversation.from_messages(conversation.messages)
        if change == "import"
        else moved(conversation)
    )
    system, tools = (
        "New" if change in ("system", "import") else "Old",
        bank([], a={}) if change == "tools" else [],
    )
    await Agent(MODEL, client=model.client(), system=system, tools=tools).run(
        "More", conversation=conversation
    )
    assert ("Hm." in json.dumps(model.requests[1])) == (change == "none")
    assert len(model.rejected) == (change == "import")


async def test_from_messages_keeps_a_valid_history_as_it_is():
    agent, _ = scripted([thinking("Hm."), named("a")], "Done.", tools=bank([], a={}))
    messages = (await agent.run("Go")).conversation.messages
    assert Conversation.from_messages(messages).messages == messages


async def test_each_prefix_of_a_journal_resumes_without_repeating_a_side_effect():
    def respond(request):
        return "Done." if len(request["messages"]) > 1 else [named("once"), named("again")]

    options = {"once": {}, "again": {"idempotent": True}}
    agent, _ = scripted(respond=respond, tools=bank([], **options))
    entries = (await agent.run("Go")).conversation.entries
    for length in range(1, len(entries) + 1):
        ran, kept = (
            [],
            [(entry["type"], entry.get("id")) for entry in map(json.loads, entries[:length])],
        )
        agent, _ = scripted(respond=respond, tools=bank(ran, **options))
        result = await agent.run(conversation=Conversation.from_entries(entries[:length]))
        assert ("once" in ran) == (("started", "once") not in kept)
        assert ("again" in ran) == (("result", "again") not in kept)
        unknown = ("started", "once") in kept and ("result", "once") not in kept
        assert (
            "outcome of this call is unknown" in json.dumps(result.conversation.messages)
        ) == unknown


async def test_no_side_effect_runs_unless_its_start_was_saved():
    async def append(position, entries):
        if any(b'"started"' in entry for entry in entries):
            raise OSError("disk full")

    ran = []
    agent, _ = scripted(named("pay"), tools=bank(ran, pay={}))
    with pytest.raises(StoreError, match="disk full"):
        await agent.run("Go", conversation=Conversation.from_entries([], append=append))
    assert ran == []


async def test_a_prompt_after_a_cancelled_request_never_edits_what_was_sent():
    asked = anyio.Event()

    async def hang():
        asked.set()
        await anyio.sleep_forever()

    agent, model = scripted(Reply(hang), "Done.")
    async with agent.stream("Go") as run:
        await asked.wait()
    await agent.run("Instead", conversation=run.conversation)
    assert_each_extends_the_last(model.requests)
    assert unmarked(model.requests[1]["messages"][-1]["content"]) == [
        {"type": "text", "text": "Instead"}
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-5], "not a conversation"),
        (lambda text: "[]", "not a conversation"),
        (lambda text: text.replace('"version":3', '"version":4'), "version 4"),
        (lambda text: text.replace('"type":"reply"', '"type":"other"'), "Entry 2 .* damaged"),
    ],
)
async def test_from_json_names_what_is_wrong(damage, message):
    agent, _ = scripted("Done.")
    text = (await agent.run("Go")).conversation.to_json()
    with pytest.raises(ValueError, match=message):
        Conversation.from_json(damage(text))
    saved_by_an_editor = "\ufeff" + json.dumps(json.loads(text), indent=2).replace("\n", "\r\n")
    assert Conversation.from_json(saved_by_an_editor.encode()).to_json() == text


class Stage(enum.Enum):
    TEST = "test"
    LIVE = "live"


async def test_a_predicate_sees_what_the_function_would_get(caplog):
    async def deploy(stage: Stage): ...

    @beta_async_tool
    async def remove(recursive: bool = True): ...

    tools = [
        tool(deploy, approval=lambda call: call.input["stage"] is Stage.LIVE),
        tool(remove, approval=lambda call: call.input["recursive"] is True),
        tool(deploy, name="typo", approval=lambda call: call.input["stgae"]),
    ]
    calls = [
        named("deploy", stage="live"),
        named("remove"),
        named("remove", "spelt", recursive="true"),
    ]
    agent, _ = scripted(
        [*calls, named("deploy", "safe", stage="test"), named("typo", stage="test")], tools=tools
    )
    assert [each.id for each in (await agent.run("Go")).pending] == [
        "deploy",
        "remove",
        "spelt",
        "typo",
    ]
    assert "approval_check_failed" in caplog.text and "stgae" in caplog.text


async def test_an_exclusive_call_does_not_overtake_one_that_waits():
    ran = []
    tools = bank(ran, backup={"approval": True}, look={}, wipe={"exclusive": True})
    agent, _ = scripted([named(each.name) for each in tools], "Done.", tools=tools)
    result = await agent.run("Go")
    assert json.loads(json.dumps(dataclasses.asdict(result.pending[0])))["name"] == "backup"
    await result.conversation.approve("backup")
    await agent.run(conversation=result.conversation)
    assert ran == ["look", "backup", "wipe"]


@pytest.mark.parametrize("source", ["prompt", "result"])
async def test_a_file_that_the_api_rejects_does_not_block_later_prompts(source):
    gone = {"type": "image", "source": {"type": "url", "url": "https://gone.example/a.png"}}

    async def fetch():
        return gone

    def respond(request):
        if "gone.example" in json.dumps(request):
            return Failure(
                400, message="Unable to download the file. Please verify the URL and try again."
            )
        return "Done." if "Never mind" in json.dumps(request) else call("fetch")

    agent, model = scripted(respond=respond, tools=[fetch])
    with pytest.raises(RequestRejected) as raised:
        await agent.run([gone, "My question"] if source == "prompt" else "My question")
    assert (
        await agent.run("Never mind", conversation=moved(raised.value.result.conversation))
    ).text == "Done."
    assert "My question" in json.dumps(model.requests[-1]) and "image left out" in json.dumps(
        model.requests[-1]
    )


async def test_a_container_goes_only_where_a_server_tool_may_use_it():
    model = ScriptedModel(Reply("One.", container="box"), "Two.", "Three.")
    coder = Agent(
        MODEL,
        client=model.client(),
        tools=[{"type": "code_execution_20250825", "name": "code_execution"}],
    )
    conversation = (await coder.run("Go")).conversation
    await coder.run("More", conversation=conversation)
    await Agent(MODEL, client=model.client()).run("Else", conversation=conversation)
    assert [request.get("container") for request in model.requests] == [None, "box", None]


@pytest.mark.parametrize(("id", "error"), [(7, TypeError), ("\ud800", ValueError)])
async def test_an_id_that_could_not_be_read_back_is_refused_and_nothing_is_recorded(id, error):
    agent, _ = scripted("done")
    conversation = Conversation()
    async with agent.stream("go", conversation=conversation) as run:
        with pytest.raises(error, match="A message's id"):
            run.send("more", id=id)
        async for _ in run:
            pass
    stored = conversation.to_json()
    for method in (conversation.add_prompt, conversation.send):
        with pytest.raises(error, match="A message's id"):
            await method("more", id=id)
    assert conversation.to_json() == stored
    assert Conversation.from_json(stored).status == "answered"
