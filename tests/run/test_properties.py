"""Random replies, tools, faults and cancel points; and random damage to a stream.

FANLOOP_EXAMPLES sets how many examples each test draws.
"""

import asyncio
import copy
import json
import os
import re
from collections import Counter
from contextlib import suppress
from itertools import count, pairwise

import anyio
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from rig import BACKENDS, assert_paired, rig
from support import MODEL, assert_each_extends_the_last, of_type, unmarked

from fanloop import Agent, Context, Conversation, Limits, Retry, RunError, ToolError, tool
from fanloop.testing import PING, Failure, Fault, Reply, ScriptedModel, call, text, thinking, within

EXAMPLES = int(os.getenv("FANLOOP_EXAMPLES", "25"))
RETRY = Retry(attempts=3, first_delay=0, max_retry_after=0.001)
WRITERS = ("write", "write_alone", "write_in_thread", "write_if_approved")
BACKGROUND = ("write_behind", "write_alone_behind", "read_behind", "wait")
VALUES = {
    "text": "fine",
    "none": None,
    "blank": " ",
    "surrogate": "\ud800",
    "bytes": b"\xff",
    "large": "x" * 5000,
}
ERRORS = {
    "raises": OSError,
    "refuses": ToolError,
    "times out": TimeoutError,
    "cancels": asyncio.CancelledError,
}

words = st.sampled_from(["", " ", "Hello", "Grüße aus 東京 😀, in more than one delta"])
calls = st.tuples(
    st.sampled_from([*WRITERS, *BACKGROUND, "read", "read", "unknown"]),
    st.sampled_from(
        [*VALUES, *ERRORS, "hangs", "lingers", "reports", "bad JSON", "bad argument", "same id"]
    ),
    st.integers(0, 6),
)
blocks = st.one_of(
    calls,
    calls,
    calls,
    words.map(text),
    words.map(thinking),
    st.sampled_from(["search", "searched"]),
)
stop_reasons = st.sampled_from(
    [None] * 12
    + [
        "end_turn",
        "tool_use",
        "max_tokens",
        "pause_turn",
        "refusal",
        "schema_enforcement_failed",
        "new",
    ]
)
faults = st.sampled_from(
    [Fault.CUT, Fault.END, Fault.SILENCE, Fault.PINGS, Failure(529), Failure(400), b"data: {\n\n"]
)
replies = st.tuples(
    st.lists(blocks, max_size=6),
    stop_reasons,
    st.one_of(
        st.none(), st.none(), st.tuples(faults, st.integers(0, 6), st.none() | st.integers(0, 3))
    ),
)
steps = st.one_of(
    *[replies] * 5,
    st.sampled_from([Failure(500), Failure(429, retry_after=1), Failure(400), Fault.CUT]),
)
# Each is one run: how it begins, what its caller does to it, and after how many events and further checkpoints.
runs = st.tuples(
    st.sampled_from(["prompt", "resume", "reload"]),
    st.sampled_from(["nothing", "cancel", "leave", "cancel scope", "steer", "steer and cancel"]),
    st.integers(0, 25),
    st.integers(0, 8),
)


async def pause(checkpoints):
    for _ in range(checkpoints):
        await anyio.lowlevel.checkpoint()


def make_tools(effects, *, with_background):
    def end(behaviour):
        if behaviour in ERRORS:
            raise ERRORS[behaviour]
        return VALUES.get(behaviour)

    async def read(ctx: Context, key: int, behaviour: str, checkpoints: int) -> object:
        try:
            await pause(checkpoints)
            for number in range(100 if behaviour == "reports" else 0):
                ctx.progress(number)
            if behaviour in ("hangs", "lingers"):
                await anyio.sleep_forever()
            return end(behaviour)
        finally:
            if behaviour == "lingers":
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.004 * checkpoints)

    async def write(ctx: Context, key: int, behaviour: str, checkpoints: int) -> object:
        effects.append(key)
        return await read(ctx, key, behaviour, checkpoints)

    def write_in_thread(key: int, behaviour: str, checkpoints: int) -> object:
        effects.append(key)
        return end(behaviour)

    behind = [
        tool(write, name="write_behind", background_after=0),
        tool(write, name="write_alone_behind", background_after=0.002, exclusive=True),
        tool(read, name="read_behind", background_after=0, read_only=True),
    ]
    return [
        *(behind if with_background else []),
        tool(read, read_only=True, retries=1),
        tool(write, limit=2),
        tool(write, name="write_alone", exclusive=True),
        tool(write, name="write_if_approved", approval=True),
        write_in_thread,
    ]


def make_step(step, keys, may_run):
    """Each call gets a key of its own. Those of a reply that ends well, and for the sake of its calls, may run."""
    if not isinstance(step, tuple):
        return step
    drawn, stop_reason, fault = step
    parts = []
    for block, key in zip(drawn, keys, strict=False):
        if isinstance(block, tuple):
            name, behaviour, checkpoints = block
            changes = {
                "bad JSON": {"input": '{"key": '},
                "bad argument": {"input": {}},
                "same id": {"id": "same"},
            }
            parts.append(
                call(name, key=key, behaviour=behaviour, checkpoints=checkpoints)
                | changes.get(behaviour, {})
            )
            if fault is None and stop_reason in (None, "tool_use", "end_turn"):
                may_run.add(key)
        elif isinstance(block, str):
            parts.append(
                {
                    "type": "server_tool_use",
                    "id": f"srvtoolu_{key}",
                    "name": "web_search",
                    "input": {},
                }
            )
            if block == "searched":
                parts.append(
                    {
                        "type": "web_search_tool_result",
                        "tool_use_id": f"srvtoolu_{key}",
                        "content": [],
                    }
                )
        else:
            parts.append(block)
    if fault:
        what, place, after = fault
        if after is not None and place < len(parts):
            parts[place] = within(parts[place], what, after=after)
        else:
            parts.insert(place, what)
    return Reply(*parts, stop_reason=stop_reason)


async def drive(agent, conversation, prompt, action, after, checkpoints):
    with suppress(RunError), anyio.CancelScope() as scope:
        async with agent.stream(prompt, conversation=conversation) as run:
            async for event in run:
                if event.seq != after:
                    continue
                await pause(checkpoints)
                if "steer" in action:
                    with suppress(RuntimeError):  # it may have ended meanwhile
                        run.send("And this.")
                if action == "leave":
                    break
                if "cancel" in action:
                    (scope if action == "cancel scope" else run).cancel()


async def check_scenario(script, plan, transport, parallel, buffer, with_background):
    effects, may_run, keys, events, conversation = [], set(), count(), [], Conversation()
    pending = [make_step(step, keys, may_run) for step in script]
    model = ScriptedModel(respond=lambda request: pending.pop(0) if pending else "done")
    quick = {"idle_timeout": 0.1, "reply_timeout": 0.15, "cleanup_grace": 0.01}
    options = {
        "tools": make_tools(effects, with_background=with_background),
        "observers": [events.append],
        "transport": transport,
        "model": model,
    }
    limits = Limits(result_chars=1000, event_buffer=buffer, **quick)
    async with rig(
        limits=limits, retry=RETRY, tool_timeout=0.02, max_parallel_calls=parallel, **options
    ) as (agent, _):
        for begin, *interference in plan:
            if begin == "reload":
                conversation = Conversation.from_json(conversation.to_json())
            for waiting in conversation.pending[:2]:
                await conversation.approve(waiting.id)
            events.clear()
            resumes = begin != "prompt" and conversation.messages
            await drive(agent, conversation, None if resumes else "Go.", *interference)
            assert_paired(events)
            assert events[-1].usage.requests == len(of_type(events, "request_started"))
            assert Conversation.from_json(conversation.to_json()).messages == conversation.messages
        pending.clear()
        patient = Agent(MODEL, client=model.client(), tools=agent.tools)
        assert (await patient.run("Finish.", conversation=conversation)).text == "done"
    assert set(effects) <= may_run
    assert max(Counter(effects).values(), default=1) == 1
    # The history is rewritten only for a server call that never finished, or for what was refused.
    kinds = {json.loads(entry)["type"] for entry in conversation.entries}
    replies = [step for step in script if isinstance(step, tuple)]
    if with_background and "400" in repr(script):
        return  # that may mean a lack of async tools, so the request is tried without them
    if "restart" in kinds:
        assert any("search" in blocks for blocks, _, _ in replies)
    elif kinds & {"rewind", "revision"}:
        assert any(stop == "refusal" for _, stop, _ in replies) or "400" in repr(script)
    elif "backgrounded" in kinds:
        # A late result goes before the words of a request that had no reply.
        for before, after in pairwise(unmarked(each["messages"]) for each in model.requests):
            replied = max((n for n, m in enumerate(before) if m["role"] == "assistant"), default=0)
            assert after[: replied + 1] == before[: replied + 1]
    else:
        assert_each_extends_the_last(model.requests)


@pytest.mark.parametrize(
    "transport", ["in process", pytest.param("loopback", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=EXAMPLES)
@given(
    script=st.lists(steps, min_size=1, max_size=6),
    plan=st.lists(runs, min_size=1, max_size=3),
    parallel=st.sampled_from([1, 2, 64]),
    buffer=st.sampled_from([1, 1024]),
    with_background=st.sampled_from([True, True, False]),
)
def test_no_scenario_loses_a_run_repeats_an_effect_or_poisons_a_conversation(
    backend, transport, script, plan, parallel, buffer, with_background
):
    name, options = BACKENDS[backend]
    anyio.run(
        check_scenario,
        script,
        plan,
        transport,
        parallel,
        buffer,
        with_background,
        backend=name,
        backend_options=options,
    )


async def sound_stream():
    search = {
        "type": "server_tool_use",
        "name": "web_search",
        "id": "srvtoolu_1",
        "input": {"query": "é"},
    }
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    cited = {**text("Grüße 😀"), "citations": [{"type": "web_search_result_location", "url": "u"}]}
    calls = [
        {**call(name, word="é"), "id": name, "caller": {"type": "direct"}}
        for name in ("look", "note")
    ]
    reply = Reply(
        {**thinking("Hm."), "signature": "s"}, PING, search, found, cited, *calls, container="box"
    )
    request = {
        "model": MODEL,
        "max_tokens": 1,
        "messages": [{"role": "user", "content": "go"}],
        "stream": True,
    }
    async with (
        ScriptedModel(reply).client().messages.with_streaming_response.create(**request) as response
    ):
        return re.sub(rb"msg_\w+", b"msg_1", await response.read())


SOUND = anyio.run(sound_stream)
LINES = SOUND.splitlines(keepends=True)
places = st.integers(0, len(SOUND))
junk = st.binary(max_size=6) | st.sampled_from(
    [b"\n", b"\r", b"\n\n", b'"', b"\\ud800", b"data:", b"[" * 5000]
)
odd_values = st.sampled_from(
    [
        None,
        True,
        -1,
        7,
        1e300,
        "",
        " ",
        "text",
        "tool_use",
        "tool_result",
        "thinking",
        "fallback",
        [],
        [1],
        {},
        {"a": 1},
    ]
)


def slots(value):
    """Every place in a JSON value, as its container and key."""
    for key in (
        list(value)
        if isinstance(value, dict)
        else range(len(value))
        if isinstance(value, list)
        else ()
    ):
        yield value, key
        yield from slots(value[key])


@st.composite
def damaged_streams(draw):
    events = [json.loads(line[5:]) for line in LINES if line.startswith(b"data:")]
    harms = draw(
        st.lists(
            st.sampled_from(["value", "value", "field", "event", "bytes"]), min_size=1, max_size=3
        )
    )
    for harm in harms:
        if harm in ("value", "field"):
            container, key = draw(st.sampled_from(list(slots(events))))
            if harm == "value":
                container[key] = copy.deepcopy(draw(odd_values))
            else:
                del container[key]
        elif harm == "event":
            events.insert(
                draw(st.integers(0, len(events))), copy.deepcopy(draw(st.sampled_from(events)))
            )
    body = b"".join(
        b"data: %b\n\n" % json.dumps(event, ensure_ascii=False).encode() for event in events
    )
    for _ in range(harms.count("bytes")):
        start = draw(places)
        body = body[:start] + draw(junk) + body[start + draw(st.sampled_from([0, 1, 40, 10_000])) :]
    edges = [0, *sorted(draw(st.lists(places, max_size=8))), len(body)]
    return [body[start:end] for start, end in pairwise(edges)]


async def check_damage(pieces):
    noted, events, conversation = [], [], Conversation()

    async def note(ctx: Context, word: str) -> None:
        noted.append(ctx.call_id)

    tools = [note, tool(lambda **_: None, name="look", schema={}, read_only=True)]
    model = ScriptedModel(pieces, respond=lambda request: "done")
    async with rig(model=model, tools=tools, retry=RETRY, rejects=True) as (agent, _):
        with suppress(RunError):
            await agent.run("go", conversation=conversation, on_event=events.append)
        conversation = Conversation.from_json(conversation.to_json())
        assert (await agent.run("Again.", conversation=conversation)).text == "done"
    # Some servers want unsigned thinking back, so it is sent until one has refused it.
    assert model.rejected in ([], ["messages.1: a `thinking` block needs its signature"])
    assert len(noted) == len(set(noted))
    assert_paired(events)
    assert all(json.loads(event.to_json()) for event in events)


@settings(max_examples=4 * EXAMPLES)
@given(pieces=damaged_streams())
@example(pieces=[SOUND.replace(b'"caller":{"type":"direct"}', b'"caller":"direct"')])
@example(pieces=[SOUND.replace(b'"signature":"s"', b'"signature":true')])
@example(pieces=[SOUND.replace(b'"signature":"s"', b'"signature":""')])
@example(pieces=[SOUND.replace(b'"container":{', b'"container":"","was":{')])
@example(pieces=[SOUND.replace(b'"web_search_tool_result"', b'"tool_result"')])
@example(pieces=[SOUND.replace(b"srvtoolu_1", b"srvtoolu 1")])
def test_a_damaged_stream_gives_a_reply_or_a_typed_error_and_never_hangs(anyio_backend, pieces):
    anyio.run(check_damage, pieces, backend=anyio_backend)
