"""`Agent(thread=True)`, against the scripted model's rules for message threads."""

import pytest
from support import MODEL, of_type, unmarked

from fanloop import Agent, ModelReply, Refused, RequestRejected, Retry
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, text, thinking

SYSTEM = "Be exact. " * 2000


async def look():
    return "Seen."


def threaded(*steps, model_options=None, **settings):
    """The agent, its model, and the whole history that the model had for each reply."""
    histories = []

    def keeping(step):
        def respond(request):
            if not isinstance(step, Failure):
                histories.append(unmarked(request["messages"]))
            return step

        return respond

    model = ScriptedModel(*map(keeping, steps), **model_options or {})
    settings = {"system": SYSTEM, "tools": [look], "retry": Retry(first_delay=0), **settings}
    return Agent(MODEL, client=model.client(), thread=True, **settings), model, histories


def kinds(model):
    return [request.get("thread", {}).get("type") for request in model.requests]


async def test_only_what_is_new_is_sent_and_the_cache_is_still_read():
    search = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}
    steps = (
        [thinking("Hm."), call("look")],
        Reply(search, stop_reason="pause_turn"),
        [found, "One."],
    )
    agent, model, histories = threaded(*steps, "Two.")
    events = []
    result = await agent.run("Go", on_event=events.append)
    await agent.run("More", conversation=result.conversation, on_event=events.append)

    assert kinds(model) == ["create", "continue", "continue", "continue"] and not model.rejected
    assert [len(request["messages"]) for request in model.requests] == [1, 1, 0, 1]
    assert not any({"system", "tools"} & request.keys() for request in model.requests[1:])
    assert histories[-1] == result.conversation.messages[:-1]
    assert all(e.usage.cache_read_input_tokens for e in of_type(events, "request_finished")[1:])


async def test_it_is_off_by_default():
    agent, model, _ = threaded("Done.")
    await agent.replace(thread=False).run("Go")
    assert kinds(model) == [None] and "anthropic-beta" not in model.headers[0]


@pytest.mark.parametrize(
    ("status", "code", "then"),
    [
        (404, "thread_not_found", "create"),
        (400, "thread_already_continued", "create"),
        (400, "thread_continue_in_flight", "create"),
        (400, "thread_fingerprint_mismatch", "create"),
        (400, "thread_unsupported_request", None),
        (400, None, None),
    ],
)
async def test_each_error_falls_back_without_loss(status, code, then):
    steps = call("look"), Failure(status, error_code=code), call("look"), "Done."
    agent, model, histories = threaded(*steps)
    result = await agent.run("Go")
    assert kinds(model) == ["create", "continue", then, then and "continue"]
    assert histories[-1] == result.conversation.messages[:-1]


async def test_a_thread_that_is_lost_twice_in_a_row_is_given_up():
    lost = Failure(404, error_code="thread_not_found")
    agent, model, _ = threaded(call("look"), lost, call("look"), lost, call("look"), "Done.")
    await agent.run("Go")
    assert kinds(model) == ["create", "continue", "create", "continue", None, None]


async def test_a_server_without_threads_is_asked_once():
    agent, model, _ = threaded(call("look"), "Done.", model_options={"threads": False})
    assert (await agent.run("Go")).text == "Done."
    assert (kinds(model), len(model.rejected)) == ([None, None], 1)


async def test_an_answer_from_a_gateway_that_ignores_threads_is_not_used():
    amnesic = Reply("Who are you?", usage={"input_tokens": 9, "cache_read_input_tokens": 0})
    agent, model, _ = threaded("One.", amnesic, "Two.")
    conversation = (await agent.run("Go")).conversation
    assert (await agent.run("More", conversation=conversation)).text == "Two."
    assert kinds(model) == ["create", "continue", None]


async def test_an_error_that_is_not_the_threads_is_raised_and_threads_go_on():
    unknown = Failure(404, message="model: nope")
    agent, model, _ = threaded(unknown, unknown, "Done.")
    with pytest.raises(RequestRejected, match="nope") as raised:
        await agent.run("Go")
    await agent.run(conversation=raised.value.result.conversation)
    assert kinds(model) == ["create", None, "create"]


async def test_a_broken_stream_loses_and_repeats_nothing():
    agent, _, histories = threaded(call("look"), Reply("Do", Fault.CUT), "Done.")
    result = await agent.run("Go")
    assert histories[-1] == result.conversation.messages[:-1]


async def test_a_wide_round_goes_on_with_its_thread():
    agent, model, _ = threaded([call("look")] * 30, "Done.")
    await agent.run("Go")
    assert kinds(model) == ["create", "continue"]


@pytest.mark.parametrize("cause", ["refusal", "middleware", "repair", "setup", "rewind", "wide"])
async def test_a_history_that_differs_from_the_servers_starts_a_new_thread(cause):
    async def rewrite(request, next):
        reply = await next(request)
        return ModelReply([text("Other.")]) if reply.text == "One." else reply

    first = {
        "refusal": Reply("No.", stop_reason="refusal"),
        "repair": {**call("look"), "input": '{"a": '},
        "wide": ["And.", call("look")] * 12,
    }.get(cause, "One.")
    middleware = [rewrite] if cause == "middleware" else []
    agent, model, histories = threaded(first, "Two.", model_middleware=middleware)
    try:
        conversation = (await agent.run("Go")).conversation
    except Refused as error:
        conversation = error.result.conversation
    if cause == "rewind":
        await conversation.rewind()
    if len(model.requests) == 1:
        agent = agent.replace(system="New.") if cause == "setup" else agent
        await agent.run("More", conversation=conversation)
    assert kinds(model) == ["create", "create"]
    assert histories[-1] == conversation.messages[:-1]


async def test_a_prompt_so_long_that_the_count_would_prove_nothing_goes_with_its_history():
    agent, model, _ = threaded("One.", "Two.")
    conversation = (await agent.run("Go")).conversation
    await agent.run(SYSTEM * 2, conversation=conversation)
    assert kinds(model) == ["create", "create"]


async def test_a_system_prompt_may_have_all_the_cache_markers():
    system = [{**text(SYSTEM), "cache_control": {"type": "ephemeral"}}] * 4
    agent, model, _ = threaded(call("look"), "Done.", system=system)
    await agent.run("Go")
    assert kinds(model) == ["create", "continue"] and not model.rejected


async def test_a_wide_round_stays_on_its_thread_when_there_is_no_cache_to_lose():
    agent, model, _ = threaded([call("look")] * 12, "Done.", params={"cache_control": None})
    await agent.run("Go")
    assert kinds(model) == ["create", "continue"]


async def test_a_summary_reads_what_the_thread_has_cached_and_writes_nothing():
    agent, model, _ = threaded(*["word " * 500] * 3, "A summary.")
    conversation = (await agent.run("One")).conversation
    for prompt in ("Two", "Three"):
        await agent.run(prompt, conversation=conversation)
    written = model.totals["cache_creation_input_tokens"]
    events = []
    assert await agent.compact(conversation, on_event=events.append) == "A summary."

    [request] = of_type(events, "request_finished")
    assert request.usage.cache_read_input_tokens == written > 0
    assert request.usage.cache_creation_input_tokens == 0
    assert kinds(model) == ["create", "continue", "continue", None]
