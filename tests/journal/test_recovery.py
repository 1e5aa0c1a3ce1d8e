"""Nothing in a history blocks its conversation for good, and what was withdrawn never returns."""

from contextlib import suppress

import anyio
import pytest
from support import Disk, contents, finish, noting, reloaded, said, scripted

from fanloop import (
    ContextOverflow,
    Conversation,
    ModelReply,
    Refused,
    RequestRejected,
    Retry,
    RunError,
    tool,
)
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, text, thinking

TOO_LONG = Failure(400, message="prompt is too long: 9 tokens > 8 maximum")
REFUSAL = Reply(stop_reason="refusal")
FILE = {"type": "document", "source": {"type": "file", "file_id": "file_gone"}}
OTHER_FILE = {"type": "document", "source": {"type": "file", "file_id": "file_kept"}}
URL = "https://example.com/gone.png"
LINK = {"type": "image", "source": {"type": "url", "url": URL}}
CODE_EXECUTION = {"type": "code_execution_20260120", "name": "code_execution"}


class Blocked(Exception):
    pass


async def guardrail(request, next):
    if request.purpose == "reply" and "SECRET" in str(request.messages[-1]):
        raise Blocked
    return await next(request)


async def turned_down(how, *steps):
    """A conversation whose prompt SECRET was blocked or refused, and what goes on with it."""
    first = [REFUSAL] if how is Refused else []
    middleware = [guardrail] if how is Blocked else []
    agent, model = scripted(*first, *steps, respond=lambda _: "Fine.", model_middleware=middleware)
    conversation = Conversation()
    with pytest.raises(how):
        await agent.run("SECRET", conversation=conversation)
    model.requests.clear()
    return agent, model, reloaded(conversation)


each_way = pytest.mark.parametrize("how", [Blocked, Refused])


# Withdrawn prompts


@each_way
async def test_a_prompt_that_was_turned_down_returns_by_no_summary_and_no_rewind(how):
    agent, model, conversation = await turned_down(how, "One.", "Two.", TOO_LONG)
    for prompt in ("First.", "Second.", "Third."):
        await agent.run(prompt, conversation=conversation)
    await conversation.rewind(0)
    await agent.run("Anew.", conversation=reloaded(conversation))
    assert len(model.requests) == 6
    assert "SECRET" not in str(model.requests) + str(conversation.transcript())


@each_way
async def test_a_prompt_that_was_turned_down_does_not_return_by_steering(how):
    agent, model, conversation = await turned_down(how)
    await conversation.send("Hello.")
    await agent.run(conversation=conversation)
    assert "Hello." in said(model.requests[0]) and "SECRET" not in str(model.requests)


@each_way
async def test_a_prompt_that_was_turned_down_does_not_return_by_an_export(how):
    agent, model, conversation = await turned_down(how)
    await conversation.add_prompt("Hello.")
    await agent.run(conversation=Conversation.from_messages(conversation.messages))
    assert "SECRET" not in str(model.requests)


async def test_a_prompt_that_was_refused_does_not_return_after_a_resume_that_failed():
    agent, model, conversation = await turned_down(Refused, Failure(400))
    with pytest.raises(RequestRejected):
        await agent.run(conversation=conversation)
    await agent.run("Hello.", conversation=conversation)
    assert "SECRET" not in said(model.requests[-1])


async def test_blocked_steering_goes_and_the_turns_work_stays():
    agent, model = scripted(
        call("pay"),
        "Fine.",
        TOO_LONG,
        respond=lambda _: "Fine.",
        tools=[noting("pay", [], approval=True)],
        model_middleware=[guardrail],
    )
    conversation = (await agent.run("Go.")).conversation
    await conversation.approve(conversation.pending[0].id)
    await conversation.send("SECRET")
    with pytest.raises(Blocked):
        await agent.run(conversation=conversation)
    for prompt in ("First.", "Second."):
        await agent.run(prompt, conversation=conversation)
    assert "SECRET" not in str(model.requests)
    assert "Go." in said(model.requests[1]) and "tool_result" in said(model.requests[1])


async def test_a_turn_that_is_refused_half_way_leaves_only_the_names_of_its_side_effects():
    agent, model = scripted(
        "One.",
        call("write", text="SECRET"),
        REFUSAL,
        respond=lambda _: "Fine.",
        tools=[noting("write", [])],
    )
    conversation = (await agent.run("First.")).conversation
    with pytest.raises(Refused):
        await agent.run("Write SECRET.", conversation=conversation)
    await agent.run("Hello.", conversation=conversation)
    assert "write(): done" in said(model.requests[-1])
    assert "SECRET" not in said(model.requests[-1])
    await conversation.rewind(0)
    await agent.run("Anew.", conversation=reloaded(conversation))
    assert "write(" in said(model.requests[-1]) and "SECRET" not in said(model.requests[-1])


async def test_blocked_prompts_do_not_make_the_journal_grow_with_the_history():
    agent, _ = scripted("Long. " * 10_000, model_middleware=[guardrail])
    conversation = (await agent.run("Go.")).conversation
    size = len(conversation.to_json())
    for _ in range(20):
        with pytest.raises(Blocked):
            await agent.run("SECRET", conversation=conversation)
    assert len(conversation.to_json()) - size < 20 * 500


# Things that are gone


@pytest.mark.parametrize("place", ["prompt", "result"])
@pytest.mark.parametrize(
    ("block", "reference", "failure"),
    [
        (FILE, "file_gone", None),
        (FILE, "file_gone", Failure(404, message="It is gone.", error_code="file_expired")),
        (FILE, "file_gone", Failure(410, message="File file_gone was deleted")),
        (FILE, "file_gone", Failure(403, message="No access to file_gone")),
        (LINK, URL, None),
        (LINK, URL, Failure(403, error_code="organization_media_urls_disabled")),
        (LINK, URL, Failure(400, error_code="organization_url_fetch_disabled")),
    ],
)
async def test_what_is_gone_is_left_out_and_the_turn_goes_on(block, reference, failure, place):
    fetch = tool(lambda: block if place == "result" else "Nothing.", name="fetch")
    agent, model = scripted(call("fetch"), respond=lambda _: "Fine.", tools=[fetch])
    conversation = (await agent.run(["Read.", block] if place == "prompt" else "Go.")).conversation
    model.remove(reference, failure)
    assert (await agent.run("And?", conversation=conversation)).text == "Fine."
    assert "left out" in said(model.requests[-1])
    rejections = len(model.rejected)
    await agent.run("More.", conversation=reloaded(conversation))
    assert len(model.rejected) == rejections


async def test_only_the_file_that_is_gone_is_left_out():
    agent, model = scripted(respond=lambda _: "Fine.")
    conversation = (await agent.run(["Read.", FILE, OTHER_FILE])).conversation
    model.remove("file_gone")
    await agent.run("And?", conversation=conversation)
    assert "file_kept" in said(model.requests[-1])


@pytest.mark.parametrize("status", [400, 404, 409, 422, 500])
async def test_a_rejection_that_names_no_cause_does_not_last(status):
    agent, model = scripted(respond=lambda _: "Fine.", retry=Retry(attempts=1))
    conversation = (await agent.run(["Read.", FILE])).conversation
    model.remove("file_gone", Failure(status, message="No."))
    for _ in range(2):
        with suppress(RunError):
            await agent.run("And?", conversation=conversation)
    assert conversation.status == "answered"


async def test_whoever_sends_a_file_that_is_gone_hears_of_it_and_can_go_on():
    agent, model = scripted(respond=lambda _: "Fine.")
    model.remove("file_gone")
    conversation = Conversation()
    with pytest.raises(RequestRejected, match="file_gone") as raised:
        await agent.run(["Read.", FILE], conversation=conversation)
    assert "model's name" not in str(raised.value)
    assert (await agent.run("Hello.", conversation=conversation)).text == "Fine."


async def test_a_rejection_that_is_not_about_the_history_takes_nothing_from_it():
    agent, _ = scripted("Fine.", respond=lambda _: Failure(400, message="The file API is off."))
    conversation = (await agent.run(["Read.", FILE])).conversation
    for _ in range(3):
        with pytest.raises(RequestRejected):
            await agent.run("And?", conversation=conversation)
    assert FILE in conversation.messages[0]["content"]


@pytest.mark.parametrize("failure", [None, Failure(500)])
async def test_a_container_is_sent_until_it_is_refused(failure):
    expired = {"id": "box_1", "expires_at": "2020-01-01T00:00:00Z"}
    agent, model = scripted(
        Reply("One.", container=expired), respond=lambda _: "Fine.", tools=[CODE_EXECUTION]
    )
    conversation = (await agent.run("Go.")).conversation
    await agent.run("And?", conversation=conversation)
    assert model.requests[-1]["container"] == "box_1"
    model.remove("box_1", failure)
    await agent.run("More.", conversation=conversation)
    assert "container is gone" in said(model.requests[-1])
    rejections = len(model.rejected)
    await agent.run("Last.", conversation=reloaded(conversation))
    assert "container" not in model.requests[-1] and len(model.rejected) == rejections


async def test_an_outage_does_not_cost_the_container():
    agent, _ = scripted(
        Reply("One.", container="box_1"), respond=lambda _: Failure(500), tools=[CODE_EXECUTION]
    )
    conversation = (await agent.run("Go.")).conversation
    with pytest.raises(RunError):
        await agent.run("And?", conversation=conversation)
    agent, model = scripted("Two.", tools=[CODE_EXECUTION])
    await agent.run(conversation=conversation)
    assert model.requests[0]["container"] == "box_1"


@pytest.mark.parametrize("attempts", [1, 2])
async def test_a_short_outage_costs_neither_a_file_nor_the_container(attempts):
    steps = [Reply("One.", container="box_1"), *[Failure(500)] * attempts]
    agent, model = scripted(
        *steps,
        respond=lambda _: "Fine.",
        tools=[CODE_EXECUTION],
        retry=Retry(attempts=attempts, first_delay=0),
    )
    conversation = (await agent.run(["Read.", FILE])).conversation
    with suppress(RunError):
        await agent.run("And?", conversation=conversation)
    await agent.run("More.", conversation=conversation)
    assert (
        "file_gone" in said(model.requests[-1]) and model.requests[-1].get("container") == "box_1"
    )


# Summaries


@pytest.mark.parametrize("reason", ["max_tokens", "server_timeout", "pause_turn"])
async def test_a_summary_that_was_cut_off_is_never_used(reason):
    cut = Reply("Paid: A1, A2 and", stop_reason=reason)
    agent, model = scripted("One.", TOO_LONG, cut, "Paid: A1, A2 and A3.", "Two.", max_tokens=100)
    conversation = (await agent.run("Go.")).conversation
    await agent.run("And?", conversation=conversation)
    assert "A2 and A3." in said(model.requests[-1])
    assert model.requests[3]["max_tokens"] > model.requests[2]["max_tokens"] >= 4096


async def test_with_no_whole_summary_the_history_stays():
    agent, _ = scripted("One.", TOO_LONG, respond=lambda _: Reply("Cut", stop_reason="max_tokens"))
    conversation = (await agent.run("Go.")).conversation
    with pytest.raises(ContextOverflow):
        await agent.run("And?", conversation=conversation)
    assert "One." in str(conversation.messages) and "Cut" not in str(conversation.messages)


@pytest.mark.parametrize(
    "failure",
    [
        Failure(400, message="This model's maximum context length is 9000 tokens"),
        Failure(400, error_code="document_text_limit_exceeded"),
        Failure(400, error_code="request_json_values_limit_exceeded"),
    ],
)
async def test_each_way_of_saying_too_large_leads_to_a_summary(failure):
    agent, model = scripted("One.", failure, "A summary.", "Two.")
    await agent.run("And?", conversation=(await agent.run("Go.")).conversation)
    assert "A summary." in said(model.requests[-1])


# Thinking with no signature


async def test_unsigned_thinking_is_sent_back_until_a_server_refuses_it():
    unsigned = {**thinking("Hm."), "signature": ""}
    tools = [noting("look", [])]
    agent, _ = scripted(tools=tools)
    lenient = ScriptedModel([unsigned, call("look")], "One.", strict=False)
    conversation = (await agent.replace(client=lenient.client()).run("Go.")).conversation
    assert lenient.requests[1]["messages"][1]["content"][0]["thinking"] == "Hm."
    agent, strict = scripted("Two.", tools=tools)
    assert (await agent.run("And?", conversation=conversation)).text == "Two."
    assert len(strict.rejected) == 1 and "Hm." not in said(strict.requests[0])


# Calls that the server ran for a reply which is not kept

SERVER_CALLS = [
    {"type": "mcp_tool_use", "id": "m1", "name": "wire", "server_name": "bank", "input": {}},
    {"type": "server_tool_use", "id": "s1", "name": "bash_code_execution", "input": {}},
]
each_server_call = pytest.mark.parametrize("block", SERVER_CALLS, ids=lambda block: block["type"])


def assert_told(request, block):
    assert f"you had called: {block['name']}. That may have taken effect" in said(request)


@each_server_call
@pytest.mark.parametrize("fault", [Fault.CUT, Fault.END, Failure(529)])
async def test_a_retry_tells_of_the_servers_calls_in_the_lost_reply(block, fault):
    agent, model = scripted([block, fault], [thinking("Hm."), "Done."], "More.")
    conversation = (await agent.run("Go.")).conversation
    await agent.run("And?", conversation=reloaded(conversation))
    assert_told(model.requests[1], block)
    assert said(model.requests[2]).count("you had called") == 1 and not model.rejected


@each_server_call
@pytest.mark.parametrize("reason", ["refusal", "max_tokens", "pause_turn", "end_turn", "odd"])
async def test_a_new_prompt_tells_of_a_servers_call_that_never_finished(block, reason):
    agent, model = scripted(Reply("So", block, stop_reason=reason), "Done.", max_rounds=1)
    conversation = Conversation()
    with suppress(RunError):
        await agent.run("Go.", conversation=conversation)
    await agent.run("And?", conversation=reloaded(conversation))
    assert block["name"] in said(model.requests[1])


@each_server_call
async def test_a_reply_that_middleware_replaced_still_tells_of_the_servers_calls(block):
    async def replace(request, next):
        await next(request)
        return ModelReply([text("Replaced.")])

    agent, model = scripted(block, respond=lambda _: "Done.", model_middleware=[replace])
    result = await agent.run("Go.")
    await agent.run("And?", conversation=result.conversation)
    assert_told(model.requests[-1], block)


@each_server_call
@pytest.mark.parametrize("narration", [[], ["Wiring it."]])
@pytest.mark.parametrize("stop", ["cancel", "suspend", "crash"])
async def test_a_resume_tells_of_the_servers_calls_in_a_reply_that_was_stopped(
    block, narration, stop
):
    disk = Disk()
    sent = anyio.Event()

    async def hold():
        await anyio.wait_all_tasks_blocked()
        sent.set()
        await anyio.sleep_forever()

    agent, model = scripted([*narration, block, hold], "Done.")
    async with agent.stream("Go.", conversation=disk.open()) as run:
        await sent.wait()
        if stop != "crash":
            getattr(run, stop)()
            await finish(run)
        conversation = disk.crash()
    await agent.run(conversation=conversation)
    assert_told(model.requests[1], block)


@pytest.mark.parametrize("cancels", [False, True])
async def test_an_external_call_with_no_answer_may_have_been_acted_on(cancels):
    agent, model = scripted(call("ship"), "Done.", tools=[noting("ship", [], external=True)])
    conversation = (await agent.run("Go.")).conversation
    if cancels:
        await conversation.cancel()
    await agent.run("Never mind.", conversation=conversation)
    assert "may have" in contents(model.requests[1])[0]
