"""Streams and errors that real servers sent. They are not part of the project, and are read from beside it."""

import json
import os
import random
from itertools import pairwise
from pathlib import Path

import pytest
from rig import assert_paired, both_transports, rig
from support import assert_each_extends_the_last, of_type, scripted

from fanloop import (
    ContextOverflow,
    Conversation,
    ModelReply,
    ModelUnavailable,
    Refused,
    ReplyCutOff,
    RequestRejected,
    Retry,
    tool,
)
from fanloop.testing import Failure, ScriptedModel, text

FOLDER = Path(__file__).resolve().parents[3] / "shared" / "recordings"
STREAMS = sorted(FOLDER.glob("*/*.sse"))
# The SDK passes these off as whole.
CUT_INPUT = {"sdk-incomplete-partial-json-response", "max-tokens-in-tool"}
ERRORS = {"max_tokens": ReplyCutOff, "refusal": Refused}

if not FOLDER.is_dir() and os.getenv("CI") != "true":
    pytest.skip(f"the recordings are not at {FOLDER}", allow_module_level=True)

each_stream = pytest.mark.parametrize("path", STREAMS, ids=lambda path: path.stem)


def test_the_recordings_are_there():
    listed = {
        json.loads(line)["file"] for line in (FOLDER / "index.jsonl").read_bytes().splitlines()
    }
    assert listed and listed < {path.name for path in STREAMS}


def split(body):
    """At arbitrary bytes, inside the first multi-byte characters, and inside the first CRLFs."""
    cuts = set(random.Random(len(body)).sample(range(1, len(body)), 60))
    cuts.update([place for place, byte in enumerate(body) if byte & 0xC0 == 0x80][:30])
    cuts.update([place + 1 for place, byte in enumerate(body[:-1]) if byte == 13][:12])
    edges = [0, *sorted(cuts), len(body)]
    return [body[start:end] for start, end in pairwise(edges)]


def forms(body):
    crlf = body.replace(b"\n", b"\r\n")
    return [[body], split(body), [crlf], split(crlf)]


async def by_the_sdk(body):
    request = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "go"}]}
    async with ScriptedModel(body).client().beta.messages.stream(**request) as stream:
        message = await stream.get_final_message()
    return without_nulls(message.to_dict(mode="json", warnings=False))


def without_nulls(value):
    """The SDK's models do not tell a null from a missing field."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


async def replay(pieces, tools=(), transport="in process"):
    """The reply as middleware saw it, the first run's events and error, and the model after one more prompt."""
    replies, events, error = [], [], None

    async def watch(request, next):
        replies.append(await next(request))
        return replies[-1]

    model = ScriptedModel(pieces, respond=lambda request: "done")
    async with rig(model=model, tools=tools, model_middleware=[watch], transport=transport) as (
        agent,
        _,
    ):
        conversation = Conversation()
        try:
            await agent.run("go", conversation=conversation, on_event=events.append)
        except (Refused, ReplyCutOff) as raised:
            error = type(raised)
        conversation = Conversation.from_json(conversation.to_json())
        assert (await agent.run("And then?", conversation=conversation)).text == "done"
    assert_paired(events)
    assert not [event for event in of_type(events, "request_finished") if event.error]
    return replies[0], events, error, model


def assert_equal(reply, expected, path):
    content, blocks = without_nulls(reply.content), [dict(block) for block in expected["content"]]
    if path.stem in CUT_INPUT:
        assert "not valid JSON" in content[-1].pop("input")
        del blocks[-1]["input"]
    assert content == blocks
    assert (reply.stop_reason, reply.model) == (expected["stop_reason"], expected["model"])
    assert without_nulls([reply.container, reply.stop_details]) == [
        expected.get("container"),
        expected.get("stop_details"),
    ]
    usage = expected["usage"]
    apart = [
        part
        for part in usage.get("iterations", ())
        if part["type"] in ("compaction", "advisor_message")
    ]
    for name in (
        "input_tokens",
        "output_tokens",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
    ):
        assert getattr(reply.usage, name) == sum(part.get(name, 0) for part in [usage, *apart])


@each_stream
async def test_a_recording_gives_the_sdks_reply_and_a_valid_next_request(path):
    body = path.read_bytes()
    expected, ran = await by_the_sdk(body), []
    calls = [block for block in expected["content"] if block["type"] == "tool_use"]

    async def anything(**arguments):
        ran.append(arguments)
        return "fine"

    tools = [
        tool(anything, name=name, schema={"type": "object"})
        for name in {block["name"] for block in calls}
    ]
    for pieces in forms(body):
        ran.clear()
        reply, events, error, _ = await replay(pieces, tools)
        assert_equal(reply, expected, path)
        assert (
            "".join(event.text for event in of_type(events, "text_delta") if event.round == 1)
            == reply.text
        )
        assert ran == (
            [block["input"] for block in calls] if reply.stop_reason == "tool_use" else []
        )
        assert error is (None if path.stem in CUT_INPUT else ERRORS.get(reply.stop_reason))


@each_stream
async def test_with_no_middleware_the_answer_is_what_was_streamed(path):
    body = path.read_bytes()
    events = []
    agent, _ = scripted(split(body), respond=lambda request: "It  goes on. ")
    try:
        result = await agent.run("go", on_event=events.append)
    except (Refused, ReplyCutOff) as error:
        assert error.result.conversation.status == "failed"
        return
    deltas = [each for each in of_type(events, "text_delta") if each.round == result.rounds]
    assert result.text == "".join(each.text for each in deltas)
    if result.rounds == 1:
        blocks = (await by_the_sdk(body))["content"]
        assert result.text == "".join(each["text"] for each in blocks if each["type"] == "text")
        assert result.conversation.transcript()[1].text == result.text


async def test_every_recording_reads_the_same_through_the_default_client():
    replies, waiting = [], []

    async def keep(request, next):
        replies.append(await next(request))
        return ModelReply([text("done")])

    model = ScriptedModel(respond=lambda request: waiting.pop())
    async with rig(model=model, model_middleware=[keep], transport="loopback") as (agent, _):
        for path in STREAMS:
            body = path.read_bytes()
            waiting.append(split(body.replace(b"\n", b"\r\n")))
            await agent.run("go")
            assert_equal(replies.pop(), await by_the_sdk(body), path)


@pytest.mark.parametrize(
    "name", sorted({path.stem[:-2] for path in STREAMS if path.stem.endswith("-turn02")})
)
async def test_the_turns_of_a_recorded_conversation_extend_each_other(name):
    turns = [path.read_bytes() for path in STREAMS if path.stem.startswith(name)]
    model = ScriptedModel(*turns, respond=lambda request: "done")
    async with rig(model=model) as (agent, _):
        result = await agent.run("go")
        await agent.run("And then?", conversation=result.conversation)
    assert len(model.requests) > len(turns)
    assert_each_extends_the_last(model.requests)


def recorded_errors():
    lines = (FOLDER / "errors.jsonl").read_bytes().splitlines() if FOLDER.is_dir() else []
    return [(row["status"], row["body"]["error"]) for row in map(json.loads, lines)]


@both_transports
@pytest.mark.parametrize(("status", "error"), recorded_errors())
async def test_a_recorded_error_is_named_and_only_a_rate_limit_is_retried(status, error, transport):
    model = ScriptedModel(respond=lambda request: Failure(status, error["type"], error["message"]))
    async with rig(
        model=model, transport=transport, retry=Retry(attempts=2, first_delay=0.001)
    ) as (agent, _):
        with pytest.raises(ModelUnavailable if status == 429 else RequestRejected) as raised:
            await agent.run("go")
    assert error["message"][:200] in str(raised.value)
    assert len(model.requests) == (2 if status == 429 else 1)


@both_transports
async def test_llama_cpps_context_overflow_is_recognised(transport):
    error = json.loads((FOLDER / "llama.cpp" / "context-overflow.400.json").read_bytes())["error"]
    async with rig(
        Failure(error["code"], error["type"], error["message"]), transport=transport
    ) as (agent, _):
        with pytest.raises(ContextOverflow, match="3022 tokens"):
            await agent.run("go")
