"""What listeners see of a reply, what is kept of it, and what the next request asks for."""

import anthropic
import anyio
import pytest
from api_rules import image
from support import MODEL, Held, contents, noting, of_type, reloaded, said, scripted

from fanloop import (
    Agent,
    Budget,
    Conversation,
    InvalidOutput,
    LimitReached,
    ModelReply,
    Refused,
    ReplyCutOff,
    UnexpectedStop,
    passes_replies,
    tool,
)
from fanloop.testing import Fault, Reply, ScriptedModel, call, text, thinking
from fanloop.web import SSEResponse


def shown(events):
    """The last round's text, as a listener who honours withdrawals has it."""
    so_far = ""
    for event in events:
        if event.type == "text_delta":
            so_far += event.text
        elif event.type == "reply_discarded":
            so_far = ""
    return so_far


@pytest.mark.parametrize(
    "pieces",
    [
        ["It rains.", " ", "It is cold."],
        ["\n", "One", "\n\n", " ", "two", "", "\t"],
        ["One", "\u00a0", "two", "\u2003"],
    ],
)
async def test_white_space_between_text_blocks_is_kept(pieces):
    agent, model = scripted(pieces, "More.")
    result = await agent.run("Go.")
    await agent.run("And?", conversation=reloaded(result.conversation))
    history = "".join(block["text"] for block in model.requests[1]["messages"][1]["content"])
    assert result.text == history == "".join(pieces)


@pytest.mark.parametrize("reason", ["end_turn", "stop_sequence"])
async def test_a_whole_call_runs_whatever_its_reply_is_labelled(reason):
    ran = []
    booking = Reply("Booking it now.", call("book"), stop_reason=reason)
    agent, _ = scripted(booking, "Booked.", tools=[noting("book", ran)])
    assert ((await agent.run("Go.")).text, ran) == ("Booked.", ["book"])


def forcing(choice, *steps, respond=None, tools):
    """As `scripted`, on a model that takes a forced `tool_choice`."""
    model = ScriptedModel(*steps, respond=respond)
    params = {"tool_choice": choice}
    return Agent("claude-sonnet-5", client=model.client(), tools=tools, params=params), model


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "file"}])
async def test_a_forced_choice_holds_until_each_turn_has_obeyed_it(choice):
    def respond(request):
        return "Filed." if request["tool_choice"]["type"] == "auto" else call("file")

    ran = []
    agent, _ = forcing(choice, respond=respond, tools=[noting("file", ran, approval=True)])
    conversation = Conversation()
    for turn in (1, 2):
        [pending] = (await agent.run("Go.", conversation=conversation)).pending
        await conversation.approve(pending.id)
        conversation = reloaded(conversation)
        assert (await agent.run(conversation=conversation)).text == "Filed."
        assert len(ran) == turn


async def test_a_forced_call_that_was_cut_off_is_forced_again():
    choice = {"type": "tool", "name": "file"}
    cut = Reply({**call("file"), "input": '{"te'}, stop_reason="max_tokens")
    agent, model = forcing(choice, cut, call("file"), "Filed.", tools=[noting("file", [])])
    await agent.run("Go.")
    assert [each["tool_choice"]["type"] for each in model.requests] == ["tool", "tool", "auto"]


@pytest.mark.parametrize("first", ['["a"]', Reply("[1,", stop_reason="schema_enforcement_failed")])
async def test_a_typed_answer_that_is_asked_for_again_is_withdrawn(first):
    events = []
    agent, _ = scripted(first, "[1]", output=list[int])
    assert (await agent.run("Go.", on_event=events.append)).output == [1]
    assert shown(events) == "[1]"


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(stop_reason="refusal"), Refused),
        (Reply("[1", stop_reason="max_tokens"), ReplyCutOff),
        (Reply("[1]", stop_reason="odd"), UnexpectedStop),
        (Reply("No list."), InvalidOutput),
    ],
)
async def test_an_error_about_a_reply_carries_its_request_id(reply, error):
    events = []
    agent, _ = scripted(respond=lambda _: reply, output=list[int])
    with pytest.raises(error) as raised:
        await agent.run("Go.", on_event=events.append)
    request_id = of_type(events, "request_finished")[-1].request_id
    assert raised.value.request_id == request_id and request_id in str(raised.value)


async def test_what_a_replaced_model_wrote_before_a_fallback_is_not_sent_back():
    fallback = {"type": "fallback", "from": {"model": MODEL}, "to": {"model": "claude-opus-4-8"}}
    connector = {"type": "connector_text", "text": "Narration.", "signature": "s"}
    agent, model = scripted([thinking("Hm."), connector, fallback, "Done."], "More.")
    await agent.run("And?", conversation=(await agent.run("Go.")).conversation)
    kinds = [block["type"] for block in model.requests[1]["messages"][1]["content"]]
    assert kinds == ["fallback", "text"]


# Guardrails


async def no_promises(request, next):
    reply = await next(request)
    return ModelReply([text("Ask support.")]) if "guarantee" in str(reply.content) else reply


async def rejects_promises(request, next):
    if "guarantee" in (await next(request)).text:
        raise PermissionError


@pytest.mark.parametrize("guardrail", [no_promises, rejects_promises])
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_browser_never_gets_what_a_guardrail_turns_down(guardrail):
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    agent, _ = scripted("I guarantee it.", model_middleware=[guardrail])
    await SSEResponse(agent, "Go.")(
        {"type": "http", "method": "POST", "headers": []}, anyio.sleep_forever, send
    )
    body = b"".join(sent)
    assert b"run_finished" in body and b"guarantee" not in body
    assert (b"Ask support." in body) == (guardrail is no_promises)


async def test_nothing_of_a_reply_is_seen_or_run_before_every_middleware_has_passed_it():
    @passes_replies
    async def logs(request, next):
        return await next(request)

    ran = []
    events = []
    reply = [
        thinking("A guarantee?"),
        call("look", text="guarantee"),
        {**SEARCH, "input": {"query": "guarantee"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
        "I guarantee it.",
        anyio.wait_all_tasks_blocked,
    ]
    agent, _ = scripted(
        [*reply, Fault.CUT],
        reply,
        tools=[noting("look", ran, read_only=True)],
        model_middleware=[logs, no_promises],
    )
    result = await agent.run("Go.", on_event=events.append)
    assert "guarantee" not in str(events) + result.conversation.to_json()
    assert (shown(events), ran) == ("Ask support.", [])


async def test_a_cancel_keeps_no_text_that_a_guardrail_has_not_passed():
    agent, _ = scripted(["I guarantee it.", anyio.sleep_forever], model_middleware=[no_promises])
    async with agent.stream("Go.") as run:
        async for event in run:
            if event.type == "request_started":
                await anyio.wait_all_tasks_blocked()
                run.cancel()
    assert "guarantee" not in run.result.text + run.conversation.to_json()


async def test_middleware_that_passes_replies_keeps_live_deltas_and_early_starts():
    @passes_replies
    async def logs(request, next):
        return await next(request)

    look = Held("look", read_only=True)
    agent, _ = scripted(
        [call("look"), "Live.", anyio.sleep_forever], tools=[look.tool], model_middleware=[logs]
    )
    async with agent.stream("Go.") as run:
        await look.began.wait()
        while (event := await anext(run)).type != "text_delta":
            pass
        assert event.text == "Live."


# Cache markers


def marks_messages(request):
    return "cache_control" in said(request)


async def test_messages_are_marked_for_the_cache_only_where_a_later_request_can_read_them():
    agent, model = scripted(respond=lambda _: "Fine.")
    await agent.run("Go.")
    await agent.run("Go.", conversation=Conversation())
    await agent.replace(tools=[noting("look", [])]).run("Go.")
    assert list(map(marks_messages, model.requests)) == [False, True, True]


async def test_a_last_answer_writes_nothing_to_the_cache():
    agent, model = scripted(
        call("look"),
        "So far.",
        tools=[noting("look", [])],
        max_rounds=1,
        budget=Budget(last_answer=True),
    )
    with pytest.raises(LimitReached):
        await agent.run("Go.", conversation=Conversation())
    assert list(map(marks_messages, model.requests)) == [True, False]


# Prompts and images


@pytest.mark.parametrize("depth", [100, 600, 100_000])
async def test_a_deep_prompt_is_refused_before_it_is_stored(depth):
    nested = []
    for _ in range(depth):
        nested = [nested]
    conversation = Conversation()
    with pytest.raises(ValueError, match="nested"):
        await scripted()[0].run([{**text("Go."), "more": nested}], conversation=conversation)
    assert conversation.status == "empty"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_only_bedrock_and_vertex_stop_an_image_at_five_megabytes():
    large = image(5 * 2**20 + 400)
    agent, model = scripted(call("photo"), "Seen.", tools=[tool(lambda: large, name="photo")])
    await agent.run("Go.")
    assert contents(model.requests[1]) == [[large]]
    with pytest.raises(ValueError, match="over the limit"):
        agent.stream([image(10 * 2**20 + 400)])
    for client in (
        anthropic.AsyncAnthropicBedrock(aws_access_key="a", aws_secret_key="b", aws_region="r"),
        anthropic.AsyncAnthropicVertex(region="r", project_id="p", access_token="dummy"),
    ):
        async with client:
            with pytest.raises(ValueError, match="over the limit"):
                agent.replace(client=client).stream([large])


@pytest.mark.parametrize("external", [False, True])
async def test_code_execution_gets_a_note_in_place_of_an_image(external):
    code = {"type": "server_tool_use", "id": "s1", "name": "code_execution", "input": {}}
    caller = {"type": "code_execution_20260120", "tool_id": "s1"}
    photo = tool(lambda: ["A cat.", image()], name="photo", external=external)
    agent, model = scripted(
        Reply(code, {**call("photo"), "caller": caller}, container="box"),
        "Done.",
        tools=[photo, {"type": "code_execution_20260120", "name": "code_execution"}],
    )
    result = await agent.run("Go.")
    if external:
        await result.conversation.answer(result.pending[0].id, photo())
        await agent.run(conversation=result.conversation)
    words, note = contents(model.requests[1])[0]
    assert words == text("A cat.") and "image left out" in note["text"]


# Imported histories

USE = {"type": "tool_use", "id": "t1", "name": "look", "input": {}}
RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": "Seen."}
SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}


def message(role, *blocks, **fields):
    return {
        "role": role,
        "content": [text(b) if isinstance(b, str) else b for b in blocks],
        **fields,
    }


async def test_an_import_keeps_what_the_api_accepts():
    history = [
        message("user", "Go."),
        message("system", "Be brief.", clear_at="never"),
        message("assistant", USE),
        message("user", {**RESULT, "cache_control": {"type": "ephemeral", "ttl": "1h"}}),
        message("assistant", "Done."),
    ]
    conversation = reloaded(Conversation.from_messages(history))
    assert (conversation.messages, conversation.status) == (history, "answered")
    agent, model = scripted("More.", tools=[noting("look", [])])
    await agent.run("And?", conversation=conversation)
    assert model.requests[0]["messages"][:5] == history


@pytest.mark.parametrize(
    "ending",
    [
        [],
        [message("system", "Be brief.")],
        [message("assistant", "Looking.", USE)],
        [message("assistant", USE), message("user", RESULT)],
        [message("assistant", "Searching.", SEARCH)],
        [message("assistant", {**thinking("Hm."), "signature": "s"})],
    ],
)
async def test_an_imported_turn_that_is_unfinished_goes_on(ending):
    conversation = Conversation.from_messages([message("user", "Go."), *ending])
    assert conversation.status == "unfinished"
    assert (await scripted("Done.")[0].run(conversation=conversation)).text == "Done."
