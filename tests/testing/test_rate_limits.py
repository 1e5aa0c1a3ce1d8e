"""The scripted model meters requests and tokens by the documented rules."""

from datetime import datetime
from email.utils import parsedate_to_datetime

import anthropic
import anyio
import pytest
from api_rules import MARKER, OLDER, request, user
from support import on_a_virtual_clock

from fanloop.testing import Failure, RateLimits, Reply, ScriptedModel, text


def metered(*steps, reply="Yes", **limits):
    return ScriptedModel(*steps, respond=lambda body: reply, rate_limits=RateLimits(**limits))


def of_tokens(count, **fields):
    """A request of just under so many tokens, nearly all of which can be cached."""
    return request(user(text("word" * (count - 100)) | MARKER), **fields)


def writing(tokens, *, seconds):
    return Reply("x" * 10, delta_size=1, delta_delay=seconds / 10, usage={"output_tokens": tokens})


async def send(model, body=None):
    """The whole response, whatever its status. Each request has a client of its own."""
    messages = model.client(max_retries=0).messages
    try:
        async with messages.with_streaming_response.create(**body or request()) as response:
            await response.read()
            return response.http_response
    except anthropic.APIStatusError as error:
        return error.response


async def statuses(model, *bodies):
    return [(await send(model, body)).status_code for body in bodies]


def header(response, name):
    return response.headers[f"anthropic-ratelimit-{name}"]


async def remaining(model, kind):
    return int(header(await send(model, request(max_tokens=0)), f"{kind}-remaining"))


@on_a_virtual_clock
async def test_a_429_uses_no_step_and_says_when_to_come_back():
    model = metered("One", "Two", "Three", requests=2)
    assert await statuses(model, None, None) == [200, 200]
    refused = await send(model)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "30")
    assert refused.json()["error"]["type"] == "rate_limit_error"
    assert header(refused, "requests-remaining") == "0"
    assert "2 requests per minute" in model.rejected[0]

    assert await statuses(model, request(model=OLDER)) == [200]
    assert (model.totals["requests"], model.totals["rejected"]) == (3, 1)
    await anyio.sleep(29)
    assert await statuses(model, None) == [429]
    model.advance(1)
    assert await statuses(model, None, None) == [200, 429]


@on_a_virtual_clock
@pytest.mark.parametrize("stream", [True, False])
async def test_headers_are_a_rounded_snapshot_from_admission(stream):
    reply = Reply("Yes", first_token=10)
    model = metered(reply=reply, requests=60, input_tokens=60_000, output_tokens=6000)
    response = await send(model, of_tokens(20_400, stream=stream))
    kinds = ("requests", "input-tokens", "output-tokens", "tokens")
    assert [int(header(response, f"{kind}-limit")) for kind in kinds] == [60, 60_000, 6000, 66_000]
    left = [int(header(response, f"{kind}-remaining")) for kind in kinds]
    assert left == [59, 40_000, 6000, 46_000]
    reset = datetime.fromisoformat(header(response, "input-tokens-reset"))
    assert (reset - parsedate_to_datetime(response.headers["date"])).total_seconds() in (10, 11)
    assert "retry-after" not in response.headers


@on_a_virtual_clock
@pytest.mark.parametrize(("estimate_cached", "third"), [(False, 200), (True, 429)])
async def test_cached_input_is_free_at_least_once_the_response_begins(estimate_cached, third):
    model = metered(input_tokens=10_000, estimate_cached=estimate_cached)
    assert await statuses(model, of_tokens(4000), of_tokens(4000)) == [200, 200]
    assert await remaining(model, "input-tokens") == 6000
    assert await statuses(model, of_tokens(3000), of_tokens(4000)) == [200, third]


@on_a_virtual_clock
@pytest.mark.parametrize(("overdraw", "expected"), [(False, [429, 200]), (True, [200, 429])])
async def test_a_request_larger_than_the_bucket(overdraw, expected):
    model = metered(input_tokens=1000, overdraw=overdraw)
    assert await statuses(model, of_tokens(2000), None) == expected


@on_a_virtual_clock
async def test_output_is_debited_as_it_is_produced_and_may_overdraw():
    model = metered(writing(12_000, seconds=20), output_tokens=6000)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send, model, request(max_tokens=12_000))
        await anyio.sleep(4)
        assert await remaining(model, "output-tokens") == 4000
    assert (await send(model)).headers["retry-after"] == "41"


@on_a_virtual_clock
async def test_output_counts_in_full_when_the_script_is_slow_to_give_it():
    async def late(body):
        await anyio.sleep(10)
        assert await remaining(model, "output-tokens") == 6000
        return writing(4000, seconds=5)

    model = metered(late, output_tokens=6000)
    await send(model)
    assert await remaining(model, "output-tokens") == 2000


@on_a_virtual_clock
async def test_a_dropped_reply_produces_no_more_and_a_failure_costs_no_input():
    model = metered(
        writing(12_000, seconds=20), Failure(500), input_tokens=9000, output_tokens=6000
    )
    with anyio.move_on_after(10):
        await send(model)
    await anyio.sleep(10)
    assert await remaining(model, "output-tokens") == 2000
    assert await statuses(model, of_tokens(5000)) == [500]
    assert await remaining(model, "input-tokens") == 9000


@on_a_virtual_clock
async def test_max_tokens_is_reserved_until_the_response_ends():
    model = metered(writing(1000, seconds=1), output_tokens=6000, reserve_max_tokens=True)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send, model, request(max_tokens=4000))
        await anyio.sleep(0.5)
        assert await statuses(model, request(max_tokens=4000)) == [429]
    assert await remaining(model, "output-tokens") == 5000


async def test_without_headers_nothing_tells_of_the_limit():
    model = metered(requests=1, headers=False)
    responses = [await send(model), await send(model)]
    assert [response.status_code for response in responses] == [200, 429]
    for response in responses:
        assert not [name for name in response.headers if "ratelimit" in name or "retry" in name]


@on_a_virtual_clock
@pytest.mark.parametrize(("count_rejections", "last"), [(False, 200), (True, 429)])
async def test_whether_a_429_uses_up_a_request(count_rejections, last):
    model = metered(requests=1, input_tokens=1000, count_rejections=count_rejections)
    assert await statuses(model, of_tokens(2000), None) == [429, last]


@on_a_virtual_clock
@pytest.mark.parametrize(("per_second", "third"), [(False, 200), (True, 429)])
async def test_whether_requests_are_limited_by_the_second(per_second, third):
    model = metered(requests=120, per_second=per_second)
    assert await statuses(model, None, None, None) == [200, 200, third]
    await anyio.sleep(0.5)
    assert await statuses(model, None) == [200]


@on_a_virtual_clock
async def test_the_ramp_limit_rises_a_step_a_minute_and_decays():
    model = metered(input_tokens=10_000, ramp=0.2)

    async def admitted_in_a_minute():
        count = 0
        while (response := await send(model, request(user("word" * 1000)))).status_code == 200:
            count += 1
        assert response.json()["error"]["details"]["error_code"] == "ramp_limit_exceeded"
        await anyio.sleep(int(response.headers["retry-after"]))
        return count

    assert [await admitted_in_a_minute() for _ in range(3)] == [2, 4, 6]
    await anyio.sleep(600)
    assert await admitted_in_a_minute() == 2


@pytest.mark.parametrize("limits", [{"requests": 0}, {"input_tokens": "many"}, {"ramp": 2}])
def test_a_senseless_limit_is_refused(limits):
    with pytest.raises(ValueError, match=f"{next(iter(limits))} must be"):
        RateLimits(**limits)
