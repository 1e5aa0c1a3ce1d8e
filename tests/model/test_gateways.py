"""Streams as gateways send them. Each is one reply in another form, and the SDK is the witness."""

import json

import anyio
import pytest
from rig import assert_paired, both_transports, rig
from support import contents, of_type

from fanloop import ModelReply, tool
from fanloop.testing import Reply, ScriptedModel, call, text

CITATION = {"type": "char_location", "cited_text": "Pay."}
CONTENT = [
    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
    {"type": "text", "text": "Paying 😀.", "citations": [CITATION]},
    {"type": "tool_use", "id": "a", "name": "pay", "input": {"amount": 25}},
]
MESSAGE = {"type": "message", "role": "assistant", "content": [], "usage": {"input_tokens": 7}}


def start(index, **block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def delta(index, kind, **fields):
    fields["type"] = f"{kind}_delta"
    return {"type": "content_block_delta", "index": index, "delta": fields}


def stop(index):
    return {"type": "content_block_stop", "index": index}


OPENING = {"type": "message_start", "message": MESSAGE}
REASON = {
    "type": "message_delta",
    "delta": {"stop_reason": "tool_use"},
    "usage": {"output_tokens": 9},
}
END = {"type": "message_stop"}
THOUGHT = [
    start(0, type="thinking", thinking="", signature=""),
    delta(0, "thinking", thinking="Hm."),
    delta(0, "signature", signature="s"),
    stop(0),
]
WORDS = [
    start(1, type="text", text=""),
    delta(1, "text", text="Paying "),
    delta(1, "text", text="😀."),
    delta(1, "citations", citation=CITATION),
    stop(1),
]
CALL = [
    start(2, type="tool_use", id="a", name="pay", input={}),
    delta(2, "input_json", partial_json='{"amount": 2'),
    delta(2, "input_json", partial_json="5}"),
    stop(2),
]
BLOCKS = [*THOUGHT, *WORDS, *CALL]
EVENTS = [OPENING, *BLOCKS, REASON, END]


def sse(events, form="event: {type}\ndata: {data}\n\n"):
    frames = (form.format(type=event["type"], data=json.dumps(event)) for event in events)
    return "".join(frames).encode()


def between(noise):
    return b"".join(noise + sse([event]) for event in EVENTS) + noise


def changed(old, new):
    assert old.encode() in sse(EVENTS)
    return sse(EVENTS).replace(old.encode(), new.encode())


def only(*kinds):
    return [event for event in EVENTS if event["type"].endswith(kinds)]


def renumbered(number, kinds=("start", "delta", "stop")):
    return sse(
        event | {"index": number(event["index"])}
        if "index" in event and event["type"].endswith(kinds)
        else event
        for event in EVENTS
    )


STARTS = [THOUGHT[0], WORDS[0], CALL[0]]
DELTAS = only("block_delta")
STOPS = only("block_stop")
CLOSED = [event for pair in zip(STARTS, STOPS, strict=True) for event in pair]

THE_SDK_READS = {
    "as the API": sse(EVENTS),
    "late deltas": sse([OPENING, *CLOSED, *DELTAS, REASON, END]),
    "deltas after the reason": sse([OPENING, *CLOSED, REASON, *DELTAS, END]),
    "deltas after the end": sse([OPENING, *CLOSED, REASON, END, *DELTAS]),
    "a block after the end": sse([OPENING, *THOUGHT, *WORDS, REASON, END, *CALL]),
    "a stop after each delta": sse(
        [OPENING, *STARTS, *(e for d in DELTAS for e in (d, stop(d["index"]))), REASON, END]
    ),
    "no stops": sse([OPENING, *STARTS, *DELTAS, REASON]),
    "no reason": sse([OPENING, *BLOCKS, END]),
    "a null reason": changed('"stop_reason": "tool_use"', '"stop_reason": null'),
    "the reason after the end": sse([OPENING, *BLOCKS, END, REASON]),
    "two openings": sse([OPENING, *EVENTS]),
    "an opening for each block": sse([OPENING, *THOUGHT, OPENING, *WORDS, OPENING, *CALL, END]),
    "starts numbered zero": renumbered(lambda index: 0, ("start",)),
    "starts numbered from one": renumbered(lambda index: index + 1, ("start",)),
    "starts with no number": renumbered(lambda index: None, ("start",)),
    "the last block as -1": renumbered(lambda index: -1, ("delta", "stop")),
    "carriage returns": sse(EVENTS).replace(b"\n", b"\r"),
    "data before the name": sse(EVENTS, "data:{data}\nid: 1\nevent:{type}\n\n"),
    "data on many lines": between(b"data: ok\n\n").replace(b', "', b',\ndata: "'),
    "text with no name": between(b"data: keep-alive\n\n"),
    "values with no name": between(b"data: null\n\ndata: 1\n\ndata: []\n\ndata:\n\n"),
    "pings with an id": between(b"event: ping\nid: 1\ndata: {ping\ndata: pong\n\n"),
    "pings named last": between(b"data: ping\nevent: ping\n\n"),
    "warnings": between(b'event: warning\ndata: {"type": "warning", "error": "Slow."}\n\n'),
    "an error after the reason": sse(EVENTS[:-1]) + b'data: {"error": "Log is full."}\n\n',
    "an empty delta": sse([OPENING, *THOUGHT, *WORDS[:2], delta(1, "text", text=""), *EVENTS[7:]]),
    "a delta with no type": sse([*EVENTS[:2], THOUGHT[1] | {"delta": {}}, *EVENTS[2:]]),
    "empty fields": changed('"signature": "s"', '"signature": "s", "thinking": ""'),
    "null fields": changed('"text": ""}', '"text": "", "tool_use_id": null}'),
    "odd fields": changed('"role"', '"container": {}, "model": 5, "role"'),
    "numbers beyond JSON": changed('"output_tokens": 9', '"cost": NaN, "rate": 1e999'),
    "counts that are none": changed('"output_tokens": 9', '"output_tokens": "n/a"'),
    "a lone surrogate": changed('"role"', '"id": "\\udc00", "role"'),
    "an emoji in two deltas": changed("Paying ", "Paying \\ud83d").replace(b"\\ud83d\\u", b"\\u"),
}
THE_SDK_FAILS = {
    "no names": sse(EVENTS, "data: {data}\n\n") + b"data: [DONE]\n\n",
    "one name": sse(EVENTS, "event: message\ndata: {data}\n\n"),
    "no types": b"".join(
        b"event: %b\ndata: %b\n\n" % (e["type"].encode(), json.dumps(e | {"type": None}).encode())
        for e in EVENTS
    ),
    "no blank lines": sse([{"type": "ping"}, *EVENTS], "event: {type}\ndata: {data}\n")
    + b"event: done\ndata: [DONE]\n",
    "a byte order mark": b"\xef\xbb\xbf" + sse(EVENTS, "data: {data}\n\n"),
    "unknown events of text": between(b"event: status\ndata: working\n\n"),
    "numbered from one": renumbered(lambda index: index + 1),
    "all numbered zero": renumbered(lambda index: 0),
    "no numbers": renumbered(lambda index: None),
    "a call that starts twice": sse([OPENING, *THOUGHT, *WORDS, *CALL[:2], CALL[0], *EVENTS[12:]]),
    "the message twice": sse(EVENTS * 2),
    "one message": json.dumps(
        MESSAGE | {"content": CONTENT, "stop_reason": "tool_use"}, indent=1
    ).encode(),
}


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("name", THE_SDK_READS)
async def test_the_sdk_reads_the_reply(name):
    request = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "go"}]}
    async with ScriptedModel(THE_SDK_READS[name]).client().beta.messages.stream(**request) as reply:
        thought, words, use = (await reply.get_final_message()).content
    joined = words.text.encode("utf-16", "surrogatepass").decode("utf-16")
    assert (thought.signature, joined, use.input) == ("s", "Paying 😀.", {"amount": 25})


@both_transports
@pytest.mark.parametrize("name", THE_SDK_READS | THE_SDK_FAILS)
async def test_each_form_gives_the_same_reply_in_one_attempt(name, transport):
    body, replies = (THE_SDK_READS | THE_SDK_FAILS)[name], []

    async def keep(request, next):
        replies.append(await next(request))
        return ModelReply([text("done")])

    split = [body[place : place + 2] for place in range(0, len(body), 2)]
    async with rig(body, split, transport=transport, model_middleware=[keep]) as (agent, _):
        await agent.run("go")
        await agent.run("go")
    assert [(reply.content, reply.usage.input_tokens) for reply in replies] == [(CONTENT, 7)] * 2


@pytest.mark.parametrize("read_only", [False, True])
async def test_late_pieces_are_shown_and_the_tool_gets_its_input(read_only):
    paid, events = [], []

    @tool(read_only=read_only)
    async def pay(amount: int = 1) -> None:
        paid.append(amount)

    after = [start(3, type="text", text=""), stop(3)]
    pieces = [sse([event]) for event in (OPENING, *CLOSED, *after, *DELTAS, REASON, END)]
    async with rig(pieces, "", tools=[pay]) as (agent, _):
        await agent.run("go", on_event=events.append)
    assert paid == [25]
    assert "".join(event.text for event in of_type(events, "text_delta")) == "Paying 😀."
    assert_paired(events)


@both_transports
@pytest.mark.parametrize("late", ['{"page": 2}', '{"page": '])
async def test_a_read_that_started_without_a_late_piece_is_not_kept(late, transport):
    started, events = anyio.Event(), []

    @tool(read_only=True)
    async def look(page: int = 1) -> str:
        started.set()
        return f"page {page}"

    piece = sse([delta(0, "input_json", partial_json=late)])
    steps = Reply(call("look"), "And", started.wait, piece), "done", "done"
    async with rig(*steps, tools=[look], transport=transport) as (agent, model):
        await agent.run("go", on_event=events.append)
    assert "page 1" not in json.dumps(model.requests)
    if late.endswith("}"):
        assert contents(model.requests[1]) == ["page 2"]
    assert_paired(events)


@pytest.mark.parametrize(
    "body",
    [
        sse([OPENING, *BLOCKS, *EVENTS]),
        sse([OPENING, *BLOCKS, *EVENTS[1:]]),
        renumbered(lambda index: None).replace(sse([REASON, END]), b"") * 2 + sse([REASON, END]),
        sse([OPENING, *BLOCKS[:-3], END]),
        sse([OPENING, *BLOCKS[:-3], delta(1, "input_json", partial_json="{}"), REASON, END]),
        sse([OPENING | {"message": MESSAGE | {"stop_reason": "end_turn"}}, *BLOCKS[:-3]]),
        changed('"5}"', '"5'),
        changed('"input": {}', '"input": {"amount": NaN}').replace(b"partial_json", b"nothing"),
    ],
    ids=[
        "restart",
        "replay",
        "no numbers",
        "no stop",
        "other block",
        "early reason",
        "cut event",
        "NaN",
    ],
)
async def test_a_call_that_may_be_cut_or_doubled_never_runs(body):
    paid = []

    async def pay(amount: int | None = 1) -> None:
        paid.append(amount)

    async with rig(body, "done", tools=[pay]) as (agent, _):
        assert (await agent.run("go")).text == "done"
    assert paid == []


@pytest.mark.parametrize("result", ["tool_result", "web_search_tool_result"])
async def test_a_gateways_own_search_leaves_a_history_that_can_be_sent(result):
    blocks = [
        start(0, type="server_tool_use", id="search:0", name="web_search", input={}),
        start(1, type=result, tool_use_id="search:0", content=[]),
        start(2, type="text", text="Found."),
    ]
    async with rig(sse([OPENING, *blocks, REASON, END]), "done") as (agent, _):
        first = await agent.run("go")
        second = await agent.run("And?", conversation=first.conversation)
    assert (first.text, second.text) == ("Found.", "done")
