"""Whatever the model's stream does, no answer is wrong, no side effect repeats, and the conversation stays sendable."""

import anyio
import pytest
from rig import assert_paired, both_transports, eventually, rig
from support import assert_each_extends_the_last, contents, of_type, results, unmarked

from fanloop import (
    ContextOverflow,
    LimitReached,
    Limits,
    ModelUnavailable,
    Refused,
    ReplyCutOff,
    Retry,
    UnexpectedStop,
    tool,
)
from fanloop.testing import PING, Failure, Fault, Reply, ScriptedModel, call, text, thinking, within

SEARCH = {
    "type": "server_tool_use",
    "id": "srvtoolu_1",
    "name": "web_search",
    "input": {"query": "tides"},
}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
TWICE = Retry(attempts=2, first_delay=0.001)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    async def pay(amount: int = 1) -> str:
        paid.append(amount)
        return "paid"

    return pay


def shown(events):
    """The text on the screen of a consumer that heeds `reply_discarded`."""
    kept = []
    for event in events:
        if event.type == "text_delta":
            kept.append(event)
        elif event.type == "reply_discarded":
            kept = [delta for delta in kept if delta.round != event.round]
    return "".join(delta.text for delta in kept)


@both_transports
@pytest.mark.parametrize("fault", [Failure(529), Failure(500), Fault.CUT, Fault.END], ids=str)
async def test_a_reply_that_fails_after_a_whole_call_is_retried_and_pays_once(
    transport, fault, pay, paid
):
    events, usage = [], {"input_tokens": 100}

    async def until_it_is_seen():
        await eventually(lambda: of_type(events, "text_delta"))

    failed = Reply("Paying.", call("pay", amount=1), "And", until_it_is_seen, fault, usage=usage)
    steps = (
        failed,
        Reply("Again. ", call("pay", amount=2), usage=usage),
        Reply("Done.", usage=usage),
    )
    async with rig(*steps, tools=[pay], transport=transport) as (agent, model):
        result = await agent.run("go", on_event=events.append)
    assert paid == [2]
    assert model.requests[0] == model.requests[1]
    assert shown(events) == "Again. Done."
    assert of_type(events, "reply_discarded")[0].retry_in > 0
    assert (result.usage.requests, result.usage.input_tokens) == (3, 300)
    assert result.conversation.usage == result.usage
    assert_paired(events)


@both_transports
async def test_a_read_that_started_early_is_stopped_and_forgotten_with_its_reply(transport):
    started, events = anyio.Event(), []

    @tool(read_only=True)
    async def look(wait: bool) -> str:
        started.set()
        await anyio.sleep(60 * wait)
        return "seen"

    first, second = ({**call("look", wait=wait), "id": "same"} for wait in (True, False))
    steps = Reply(first, "And", started.wait, Fault.CUT), second, "done"
    async with rig(*steps, tools=[look], transport=transport) as (agent, model):
        await agent.run("go", on_event=events.append)
    assert [event.outcome for event in of_type(events, "tool_finished")] == ["discarded", "ok"]
    assert contents(model.requests[2]) == ["seen"]
    assert_paired(events)


@both_transports
@pytest.mark.parametrize("fault", [Fault.CUT, Fault.END])
async def test_a_stream_that_stops_early_is_never_an_answer(transport, fault):
    broken = [
        fault,
        Reply(fault),
        Reply(within("The answer is 42 or", fault, after=1)),
        Reply("It is 4", fault),
    ]
    retry, events = Retry(attempts=4, first_delay=0.001), []
    async with rig(*broken, "It is 42.", transport=transport, retry=retry) as (agent, _):
        with pytest.raises(ModelUnavailable) as raised:
            await agent.run("go", on_event=events.append)
        assert shown(events) == raised.value.result.text == ""
        assert (await agent.run(conversation=raised.value.result.conversation)).text == "It is 42."


@both_transports
async def test_a_stop_reason_without_message_stop_is_accepted(transport, pay, paid):
    steps = Reply(call("pay"), message_stop=False), Reply("done", message_stop=False)
    async with rig(*steps, tools=[pay], transport=transport) as (agent, model):
        assert (await agent.run("go")).text == "done"
    assert (len(model.requests), paid) == (2, [1])


@both_transports
@pytest.mark.parametrize(
    "silence", [Fault.SILENCE, Reply(within("Hello", Fault.SILENCE))], ids=["first", "later"]
)
@pytest.mark.slow
async def test_silence_is_retried(transport, silence):
    events = []
    async with rig(silence, "done", transport=transport, limits=Limits(idle_timeout=0.3)) as (
        agent,
        _,
    ):
        assert (await agent.run("go", on_event=events.append)).text == "done"
    assert "idle_timeout" in of_type(events, "reply_discarded")[0].reason


@both_transports
@pytest.mark.slow
async def test_pings_are_not_silence(transport):
    pings = [lambda: anyio.sleep(0.01), PING] * 50
    async with rig(Reply(*pings, "done"), transport=transport, limits=Limits(idle_timeout=0.4)) as (
        agent,
        _,
    ):
        assert (await agent.run("go")).usage.requests == 1


@both_transports
@pytest.mark.slow
async def test_pings_for_ever_meet_the_replys_deadline(transport):
    model, limits = (
        ScriptedModel(respond=lambda request: Reply("Hm", Fault.PINGS)),
        Limits(reply_timeout=0.1),
    )
    async with rig(model=model, transport=transport, limits=limits, retry=TWICE) as (agent, _):
        with pytest.raises(ModelUnavailable, match="reply_timeout"):
            await agent.run("go")


@pytest.mark.parametrize(
    "noise",
    [
        b": keep-alive\n\n",
        b"event: ping\n\n",
        b"event: ping\ndata: {}\n\n",
        b"event: ping\ndata: ping\n\n",
        b'event: news\ndata: {"type": "news"}\n\n',
        b"retry: 3000\nid: 7\n\n",
    ],
)
async def test_a_gateways_keep_alives_and_unknown_events_are_passed_over(noise):
    async with rig(Reply(noise, within("done", noise), noise)) as (agent, _):
        assert (await agent.run("go")).text == "done"


@both_transports
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.slow
async def test_a_slow_consumer_is_neither_a_stall_nor_a_tools_time(transport, streamed):
    limit, events = 0.3, []

    @tool(timeout=limit)
    async def work() -> str:
        await anyio.lowlevel.checkpoint()
        return "fine"

    async def dawdle(event):
        events.append(event)
        if event.type in ("text_delta", "tool_started") and len(of_type(events, event.type)) == 1:
            await anyio.sleep(1.2 * limit)

    limits = Limits(idle_timeout=limit, reply_timeout=limit, event_buffer=1)
    steps = Reply("a", "b", "c", call("work"), delta_delay=0.002), "done"
    async with rig(*steps, tools=[work], limits=limits, transport=transport) as (agent, model):
        if streamed:
            async with agent.stream("go") as run:
                async for event in run:
                    await dawdle(event)
        else:
            await agent.run("go", on_event=dawdle)
    assert not of_type(events, "reply_discarded")
    assert contents(model.requests[1]) == ["fine"]


@pytest.mark.parametrize("fragment", ['{"amount": 10', '{"amount": 10}', "{", ""])
@pytest.mark.parametrize("read_only", [False, True])
async def test_a_call_cut_by_max_tokens_never_runs_and_may_be_made_again(
    fragment, read_only, pay, paid
):
    cut = Reply({**call("pay"), "input": fragment}, stop_reason="max_tokens")
    async with rig(
        cut, call("pay", amount=1000), "done", tools=[tool(pay, read_only=read_only)]
    ) as (agent, model):
        await agent.run("go")
    [told] = results(model.requests[1])
    assert told["is_error"] and "max_tokens" in told["content"]
    assert paid == [1000]


async def test_a_call_that_is_cut_every_time_ends_the_run(pay, paid):
    cut = Reply({**call("pay"), "input": '{"amount": 10'}, stop_reason="max_tokens")
    async with rig(cut, cut, cut, "done", tools=[pay]) as (agent, _):
        with pytest.raises(ReplyCutOff, match="max_tokens") as raised:
            await agent.run("go")
        await agent.run("Try less.", conversation=raised.value.result.conversation)
    assert paid == []


@pytest.mark.parametrize("prompt", [None, "Go on."])
async def test_text_cut_by_max_tokens_is_an_error_that_holds_the_text(prompt):
    async with rig(Reply("The answer is", stop_reason="max_tokens"), "42", max_tokens=7) as (
        agent,
        _,
    ):
        with pytest.raises(ReplyCutOff, match=r"Raise.*max_tokens") as raised:
            await agent.run("go")
        assert (raised.value.result.text, raised.value.result.outcome) == (
            "The answer is",
            "failed",
        )
        assert (await agent.run(prompt, conversation=raised.value.result.conversation)).text == "42"


@pytest.mark.parametrize(
    ("stop_reason", "blocks", "rest"),
    [
        ("pause_turn", [text("Searching."), SEARCH], [FOUND]),
        (
            "compaction",
            [{"type": "compaction", "content": "So far.", "encrypted_content": "x"}],
            [],
        ),
    ],
)
async def test_a_paused_reply_is_sent_back_unchanged_with_its_container(
    stop_reason, blocks, rest, pay
):
    steps = Reply(*blocks, stop_reason=stop_reason, container="box"), [*rest, call("pay")], "done"
    async with rig(*steps, tools=[pay]) as (agent, model):
        assert (await agent.run("go")).text == "done"
    assert model.requests[1]["messages"][-1] == {"role": "assistant", "content": blocks}
    assert [request.get("container") for request in model.requests] == [None, "box", "box"]
    assert_each_extends_the_last(model.requests)


@pytest.mark.parametrize("stop_reason", ["pause_turn", "compaction"])
async def test_pauses_for_ever_meet_the_round_limit(stop_reason):
    async with rig(*[Reply("Wait.", stop_reason=stop_reason)] * 3, "done", max_rounds=3) as (
        agent,
        _,
    ):
        with pytest.raises(LimitReached, match="max_rounds") as raised:
            await agent.run("go")
        assert (
            await agent.run("Well?", conversation=raised.value.result.conversation)
        ).text == "done"


@pytest.mark.parametrize("prompt", [None, "Go on."])
@pytest.mark.parametrize(
    ("stop_reason", "error"),
    [
        ("refusal", Refused),
        ("model_context_window_exceeded", ContextOverflow),
        ("out_of_coffee", UnexpectedStop),
    ],
)
async def test_a_bad_stop_with_a_call_is_its_own_error_and_runs_nothing(
    stop_reason, error, prompt, pay, paid
):
    reply, events = Reply(thinking("Hm."), call("pay"), SEARCH, "So", stop_reason=stop_reason), []
    async with rig(reply, "done", tools=[pay]) as (agent, _):
        with pytest.raises(error) as raised:
            await agent.run("go", on_event=events.append)
        assert (
            await agent.run(prompt, conversation=raised.value.result.conversation)
        ).text == "done"
    assert type(raised.value) is error
    assert paid == []
    assert_paired(events)


async def test_an_empty_text_block_is_never_sent_back(pay):
    async with rig([text(""), thinking("Hm."), text("\n\n"), call("pay")], "done", tools=[pay]) as (
        agent,
        model,
    ):
        await agent.run("go")
    assert [block["type"] for block in model.requests[1]["messages"][1]["content"]] == [
        "thinking",
        "tool_use",
    ]


@pytest.mark.parametrize(
    "empty", [Reply(), Reply(""), Reply(stop_reason="tool_use")], ids=["none", "blank", "no call"]
)
async def test_a_reply_with_no_content_is_an_empty_answer(empty, pay):
    async with rig(call("pay"), empty, "done", tools=[pay]) as (agent, model):
        result = await agent.run("go")
        assert result.text == ""
        await agent.run("Hello?", conversation=result.conversation)
    assert unmarked(model.requests[2]["messages"][-1]["content"][-1]) == text("Hello?")
    assert_each_extends_the_last(model.requests)
