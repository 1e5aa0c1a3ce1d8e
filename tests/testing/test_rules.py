"""The scripted model refuses what the API refuses, and nothing else."""

import copy
from contextlib import nullcontext

import anthropic
import pytest
from api_rules import (
    ACCEPTED,
    ACCEPTED_IF_GENUINE,
    ASYNC,
    BROWSER,
    HI,
    LATE,
    MEBIBYTE,
    REFUSED,
    assistant,
    definition,
    image,
    request,
    result,
    use,
    user,
)

from fanloop.testing import Failure, Reply, ScriptedModel, check_request, text, thinking


async def ask(client, body=None):
    async with client.beta.messages.stream(**body or request()) as stream:
        return await stream.get_final_message()


@pytest.mark.parametrize(("message", "body"), REFUSED, ids=[message for message, _ in REFUSED])
def test_what_the_api_refuses_is_refused(message, body):
    with pytest.raises(ValueError, match=message):
        check_request(body)


@pytest.mark.parametrize("body", ACCEPTED + ACCEPTED_IF_GENUINE)
async def test_what_the_api_accepts_is_answered(body):
    assert (await ask(ScriptedModel("Yes").client(), body)).content[0].text == "Yes"


async def test_a_server_without_async_tools_refuses_the_wait_tool():
    client = ScriptedModel("Yes", async_tools=False).client()
    for body in (request(tools=ASYNC), request(*LATE, tools=[definition()])):
        with pytest.raises(anthropic.BadRequestError):
            await ask(client, body)
    assert (await ask(client, request(tools=[definition()]))).content[0].text == "Yes"
    with pytest.raises(ValueError, match="not available"):
        check_request(request(tools=ASYNC), platform="bedrock")


async def test_a_gateway_that_ignores_async_tools_fails_at_the_first_late_result():
    model = ScriptedModel(respond=str, async_tools="ignored")
    seen = (await ask(model.client(), request(*LATE[:3], tools=ASYNC))).content[0].text
    assert "wait" not in seen and "running" not in seen
    assert model.requests[0]["tools"] == ASYNC
    with pytest.raises(anthropic.BadRequestError, match="unexpected `tool_use_id`"):
        await ask(model.client(), request(*LATE, tools=ASYNC))


async def test_the_old_beta_for_streaming_is_refused_beside_a_toolset():
    body = request(tools=[BROWSER], betas=["fine-grained-tool-streaming-2025-05-14"])
    with pytest.raises(anthropic.BadRequestError, match="excludes the beta"):
        await ask(ScriptedModel("Yes").client(), body)


async def test_a_refused_request_uses_no_step_unless_checks_are_off():
    model, orphan = ScriptedModel("Hi"), request(user(result()))
    with pytest.raises(anthropic.BadRequestError, match="unexpected `tool_use_id`"):
        await ask(model.client(), orphan)
    assert (model.requests, len(model.rejected)) == ([], 1)
    assert (await ask(model.client())).content[0].text == "Hi"
    assert (await ask(ScriptedModel("Hi", strict=False).client(), orphan)).content[0].text == "Hi"


async def test_thinking_is_bound_to_what_came_before_it():
    start = request(
        {"role": "user", "content": "Hi"},
        system="Be brief.",
        tools=[definition("f"), definition("g")],
    )
    reply = await ask(ScriptedModel([thinking("Hm."), "Hello"]).client(), start)
    thought = reply.content[0].to_dict()
    body = {**start, "messages": [user("Hi"), assistant(thought, "Hello"), user("More")]}

    harmless = copy.deepcopy(body) | {
        "system": [text("Be brief.")],
        "tools": start["tools"][::-1],
        "model": "other",
    }
    harmless["messages"][0]["content"][0]["cache_control"] = {"type": "ephemeral"}
    check_request(harmless)
    for edit in (
        {"system": "Be long."},
        {"tools": [definition("f")]},
        {"messages": [user("Hey"), *body["messages"][1:]]},
        {"messages": [user("Hi"), assistant({**thought, "thinking": "Ha."}), user("More")]},
    ):
        with pytest.raises(ValueError, match="Invalid `signature`"):
            check_request(body | edit)
        check_request(
            body
            | edit
            | {"thinking": {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}}
        )


@pytest.mark.parametrize(("platform", "limit"), [("anthropic", 10), ("bedrock", 5), ("vertex", 5)])
def test_the_limit_for_an_image_depends_on_the_platform(platform, limit):
    check_request(request(user(image(limit * MEBIBYTE))), platform=platform)
    too_large = result(content=[image(limit * MEBIBYTE + 4)])
    with pytest.raises(ValueError, match=f"image exceeds {limit} MB maximum"):
        check_request(request(HI, assistant(use()), user(too_large)), platform=platform)


@pytest.mark.parametrize(
    "path", ["/model/m/invoke", "/projects/p/publishers/anthropic/models/m:rawPredict"]
)
async def test_a_clouds_path_brings_its_limits(path):
    body = request(user(image(6 * MEBIBYTE)))
    with pytest.raises(anthropic.BadRequestError, match="exceeds 5 MB"):
        await ScriptedModel("Hi").client().post(path, body=body, cast_to=object)


FILE = {"type": "document", "source": {"type": "file", "file_id": "it"}}
LINK = {"type": "image", "source": {"type": "url", "url": "it"}}
URLS_OFF = Failure(403, error_code="organization_media_urls_disabled")


@pytest.mark.parametrize(
    ("body", "failure", "status", "error_code"),
    [
        (request(user(FILE), assistant("x"), HI), None, 404, None),
        (request(user({"type": "container_upload", "file_id": "it"})), None, 404, None),
        (request(user(FILE)), Failure(404, error_code="file_expired"), 404, "file_expired"),
        (request(user(LINK)), URLS_OFF, 403, "organization_media_urls_disabled"),
        (request(container="it"), None, 404, None),
        (request(container={"id": "it"}), Failure(500), 500, None),
    ],
)
async def test_what_was_removed_fails_each_request_that_refers_to_it(
    body, failure, status, error_code
):
    model = ScriptedModel("Before", "After")
    client = model.client(max_retries=0)
    await ask(client, body)
    model.remove("it", failure)
    for _ in range(2):
        with pytest.raises(anthropic.APIStatusError) as raised:
            await ask(client, body)
        assert (raised.value.status_code, raised.value.error_code) == (status, error_code)
    assert (await ask(client, request(user("it")))).content[0].text == "After"


async def test_dead_links_are_listed_by_their_places():
    model = ScriptedModel("Hi")
    model.remove("it")
    body = request(user("x", LINK), assistant(use()), user(result(content=[LINK])))
    with pytest.raises(anthropic.BadRequestError) as raised:
        await ask(model.client(), body)
    assert raised.value.error_code == "media_download_failed"
    assert raised.value.details.paths == ["messages.0.content.1", "messages.2.content.0.content.0"]


@pytest.mark.parametrize(
    ("model", "is_refused"),
    [
        ("eu.anthropic.claude-sonnet-4-6-v1:0", True),
        ("claude-opus-4-5@20251101", False),
        ("claude-sonnet-4-20250514", False),
        ("claude-3-7-sonnet-latest", False),
        ("a-local-model", False),
    ],
)
def test_a_prefill_is_judged_by_the_model_however_its_name_is_spelt(model, is_refused):
    with pytest.raises(ValueError, match="prefill") if is_refused else nullcontext():
        check_request(request(HI, assistant("It is"), model=model))


async def test_a_reply_that_was_paused_is_no_prefill():
    client = ScriptedModel(Reply("So far", stop_reason="pause_turn"), "Yes").client()
    await ask(client)
    with pytest.raises(anthropic.BadRequestError, match="prefill"):
        await ask(client, request(HI, assistant("Other words")))
    assert (await ask(client, request(HI, assistant("So far")))).content[0].text == "Yes"


def test_the_claude_api_takes_a_larger_body_than_the_clouds():
    body = request(user("x" * 33_000_000))
    check_request(body)
    with pytest.raises(ValueError, match="30 MB"):
        check_request(body, platform="vertex")
