"""The scripted model holds message threads as the API does."""

import anthropic
import anyio
import pytest
from api_rules import (
    HI,
    IMAGE,
    THREAD_ERRORS,
    THREADS,
    continuing,
    definition,
    marked,
    request,
    user,
)

from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call

CREATE = {"type": "create"}


async def send(model, body, betas=(THREADS,)):
    options = {"headers": {"anthropic-beta": ",".join(betas)}}
    client = model.client(max_retries=0)
    return await client.post("/v1/messages", body=body, cast_to=object, options=options)


async def error_of(model, body, **options):
    with pytest.raises(anthropic.APIStatusError) as raised:
        await send(model, body, **options)
    return raised.value.status_code, raised.value.error_code


async def test_a_continue_brings_only_what_is_new_and_old_markers_do_not_count():
    seen = []
    model = ScriptedModel(respond=lambda body: seen.append(body) or "Yes")
    marks = user(marked(), marked(), marked())
    reply = await send(model, request(marks, system="S", tools=[definition()], thread=CREATE))
    for messages in ([marks], [marks]):
        reply = await send(model, continuing(reply, messages=messages, max_tokens=7))
    assert (seen[-1]["system"], seen[-1]["tools"]) == ("S", [definition()])
    assert [message["role"] for message in seen[-1]["messages"]] == [
        *["user", "assistant"] * 2,
        "user",
    ]


@pytest.mark.parametrize(("fields", "status", "error_code"), THREAD_ERRORS)
async def test_a_refused_continue_leaves_its_thread_as_it_was(fields, status, error_code):
    model = ScriptedModel("One", "Two")
    reply = await send(model, request(thread=CREATE))
    assert await error_of(model, continuing(reply, **fields)) == (status, error_code)
    assert (await send(model, continuing(reply)))["content"][0]["text"] == "Two"


async def test_the_set_of_betas_is_fixed_and_must_name_threads():
    model = ScriptedModel("One", "Two")
    assert await error_of(model, request(thread=CREATE), betas=["a"]) == (400, None)
    more = continuing(await send(model, request(thread=CREATE), betas=[THREADS, "a"]))
    assert await error_of(model, more) == (400, "thread_fingerprint_mismatch")
    await send(model, more, betas=["a", THREADS])


async def test_a_reply_is_continued_once_but_a_failed_try_does_not_count():
    arrived = anyio.Event()
    release = anyio.Event()

    async def hold(body):
        arrived.set()
        await release.wait()
        return "Two"

    model = ScriptedModel("One", Failure(529), Reply("Tw", Fault.CUT), hold)
    more = continuing(await send(model, request(thread=CREATE)))
    assert await error_of(model, more) == (529, None)
    with pytest.raises(anthropic.APIConnectionError):
        await send(model, more)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send, model, more)
        await arrived.wait()
        assert await error_of(model, more) == (400, "thread_continue_in_flight")
        release.set()
    assert await error_of(model, more) == (400, "thread_already_continued")


async def test_a_reply_that_broke_off_cannot_be_continued():
    model = ScriptedModel(Reply("One", Fault.END))
    body = request(thread=CREATE, betas=[THREADS], stream=True)
    start, *_ = [event async for event in await model.client().beta.messages.create(**body)]
    assert await error_of(model, continuing({"id": start.message.id})) == (404, "thread_not_found")


@pytest.mark.parametrize(
    "first",
    [
        Reply("No", stop_reason="refusal"),
        Reply(call("f"), stop_reason="max_tokens"),
        Reply("Hi", usage={"iterations": [{"type": "fallback_message"}]}),
    ],
)
async def test_some_replies_end_their_thread(first):
    model = ScriptedModel(first)
    more = continuing(await send(model, request(thread=CREATE)))
    assert await error_of(model, more) == (404, "thread_not_found")


async def test_a_thread_lasts_five_minutes_from_its_last_request_and_takes_a_second_image():
    model = ScriptedModel(respond=lambda body: "Yes")
    reply = await send(model, request(user(IMAGE), thread=CREATE))
    for message in (HI, user(IMAGE)):
        model.advance(290)
        reply = await send(model, continuing(reply, messages=[message]))
    model.advance(300)
    assert await error_of(model, continuing(reply)) == (404, "thread_not_found")


async def test_a_server_may_refuse_all_threads():
    model = ScriptedModel("Yes", threads=False)
    assert await error_of(model, request(thread=CREATE)) == (400, "thread_unsupported_request")
    assert (await send(model, request()))["content"][0]["text"] == "Yes"
