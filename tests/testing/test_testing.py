"""The scripted model, as the real SDK sees it."""

import json
from contextlib import aclosing, asynccontextmanager

import anthropic
import anyio
import httpx2
import pytest
from api_rules import request, result, use, user

from fanloop.testing import (
    PING,
    Failure,
    Fault,
    Reply,
    ScriptedModel,
    call,
    text,
    thinking,
    within,
)


async def ask(client, body=None):
    async with client.beta.messages.stream(**body or request()) as stream:
        return await stream.get_final_message()


async def read(client, seen):
    """Append each line of one response to `seen`."""
    async with (
        client.messages.with_streaming_response.create(**request(), stream=True) as response,
        aclosing(response.http_response.aiter_lines()) as lines,
    ):
        async for line in lines:
            if line.startswith("data: "):
                seen.append(json.loads(line[6:]))
    return seen


async def until(condition):
    with anyio.fail_after(10):
        while not condition():
            await anyio.sleep(0.001)


@pytest.fixture(params=["in process", "loopback"])
def connect(request):
    @asynccontextmanager
    async def connect(model, **options):
        if request.param == "in process":
            yield model.client(max_retries=0, **options)
        else:
            async with model.serve() as url, model.client(url, max_retries=0, **options) as client:
                yield client

    return connect


async def test_steps_answer_in_order_and_requests_are_recorded(connect):
    model = ScriptedModel(
        ["Looking.", call("weather", city="Tromsø"), call("weather", name="Lima")], "Lima."
    )
    async with connect(model) as client:
        first = await ask(client)
        calls = first.content[1:]
        body = request(user("Hi"), first.to_param(), user(*(result(each.id) for each in calls)))
        second = await client.messages.create(**body)
        with pytest.raises(anthropic.BadRequestError, match="no step is left for request 3"):
            await ask(client)
    assert [each.input for each in calls] == [{"city": "Tromsø"}, {"name": "Lima"}]
    assert (first.stop_reason, second.stop_reason, second.content[0].text) == (
        "tool_use",
        "end_turn",
        "Lima.",
    )
    assert 0 < first.usage.input_tokens < second.usage.input_tokens
    assert [len(each["messages"]) for each in model.requests] == [1, 3]
    assert "anthropic-version" in model.headers[1]
    assert (len(model.rejected), model.open_responses) == (1, 0)


async def test_any_block_arrives_as_it_was_scripted():
    citation = {
        "type": "web_search_result_location",
        "cited_text": "x",
        "url": "u",
        "encrypted_index": "e",
    }
    blocks = [
        {"type": "compaction", "content": "So far", "encrypted_content": "abc"},
        {**thinking("Let me think about that at length."), "signature": "foreign"},
        {
            "type": "server_tool_use",
            "id": "s",
            "name": "web_search",
            "input": {"query": "the weather in Oslo"},
        },
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {**text("It rains, as it so often does."), "citations": [citation]},
        use(),
    ]
    model = ScriptedModel(
        Reply(*blocks, stop_reason="pause_turn", container="box", usage={"output_tokens": 7})
    )
    message = await ask(model.client())
    assert [block.to_dict() for block in message.content] == blocks
    assert (message.stop_reason, message.container.id, message.usage.output_tokens) == (
        "pause_turn",
        "box",
        7,
    )


async def test_unknown_blocks_come_whole_and_raw_input_comes_verbatim():
    model = ScriptedModel(
        Reply({"type": "new", "x": 1}, use(input='{"a": '), delta_size=4, message_stop=False)
    )
    events = await read(model.client(), [])
    assert events[1]["content_block"] == {"type": "new", "x": 1}
    assert [e["delta"]["partial_json"] for e in events if e["type"] == "content_block_delta"] == [
        '{"a"',
        ": ",
    ]
    assert events[-1]["type"] == "message_delta"


async def test_respond_computes_steps_after_the_script():
    async def echo(body):
        return body["messages"][0]["content"][0]["text"].upper()

    model = ScriptedModel(lambda body: body["model"], respond=echo, record=False)
    client = model.client()
    answers = [(await ask(client, request(user(word)))).content[0].text for word in "abc"]
    assert answers == ["claude-sonnet-5-6", "B", "C"]
    assert model.requests == []


async def test_a_mistake_in_the_script_is_named():
    with pytest.raises(TypeError, match="42 cannot be part of a reply"):
        ScriptedModel(42)
    with pytest.raises(anthropic.BadRequestError, match=r"The script raised KeyError\('nope'\)"):
        await ask(ScriptedModel(lambda body: body["nope"]).client())


@pytest.mark.parametrize(
    ("block", "cause"), [(call("f", when=object()), "unsupported"), ({"type": "text"}, "KeyError")]
)
async def test_a_block_that_cannot_be_sent_is_named_and_not_retried(block, cause):
    with pytest.raises(anthropic.BadRequestError, match=f"The script raised .*{cause}"):
        await ask(ScriptedModel(block, "The next step.").client())


async def test_recorded_bytes_are_sent_in_their_pieces():
    pieces = [b"event: pi", b'ng\ndata: {"type": "ping"}', b"\n\n"]
    client = ScriptedModel(pieces).client()
    async with client.messages.with_streaming_response.create(**request(), stream=True) as response:
        assert [piece async for piece in response.http_response.aiter_raw()] == pieces


async def test_holds_stop_the_stream_between_and_within_blocks(connect):
    first, second, seen = anyio.Event(), anyio.Event(), []
    model = ScriptedModel(
        Reply("Hi", first.wait, within(call("f", a="b" * 40), second.wait, after=1))
    )
    async with connect(model) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(read, client, seen)
        for gate, count, last in (
            (first, 4, "content_block_stop"),
            (second, 6, "content_block_delta"),
        ):
            await until(lambda count=count: len(seen) >= count)
            await anyio.wait_all_tasks_blocked()
            assert (len(seen), seen[-1]["type"], model.open_responses) == (count, last, 1)
            gate.set()
    assert seen[-1]["type"] == "message_stop"


def test_pacing_keeps_its_schedule():
    import trio.testing

    async def main():
        await ask(
            ScriptedModel(Reply("x" * 100, first_token=30, delta_delay=2, delta_size=10)).client()
        )
        return trio.current_time()

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) == 50


async def test_a_failure_is_an_http_error_or_an_error_event(connect):
    model = ScriptedModel(
        Failure(429, retry_after=3, headers={"x-a": "b"}), Reply("Hi", Failure(529), "never")
    )
    async with connect(model) as client:
        with pytest.raises(anthropic.RateLimitError) as limited:
            await ask(client)
        with pytest.raises(anthropic.APIStatusError) as overloaded:
            await ask(client)
    assert (
        limited.value.response.headers["retry-after"],
        limited.value.response.headers["x-a"],
    ) == ("3", "b")
    assert (overloaded.value.status_code, overloaded.value.type) == (200, "overloaded_error")


async def test_every_response_has_a_request_id(connect):
    model = ScriptedModel(Failure(500), Failure(400, headers={"Request-Id": "mine"}), "Hi")
    async with connect(model) as client:
        ids = []
        for body in (request(), request(), request(user(" "))):
            with pytest.raises(anthropic.APIStatusError) as raised:
                await ask(client, body)
            assert raised.value.request_id == raised.value.body["request_id"]
            ids.append(raised.value.request_id)
        response = await client.messages.with_raw_response.create(**request())
        ids.append(response.headers["request-id"])
    assert len(set(ids)) == 4 and ids[1] == "mine"


async def test_a_reply_can_come_from_a_fallback_model():
    iterations = [{"type": "fallback_message", "model": "other", "output_tokens": 3}]
    model = ScriptedModel(Reply("Hi", model="other", usage={"iterations": iterations}))
    start, *_, delta, _ = await read(model.client(), [])
    assert start["message"]["model"] == "other"
    assert "iterations" not in start["message"]["usage"]
    assert delta["usage"]["iterations"] == iterations


async def test_a_stream_can_be_cut_or_end_early(connect):
    model = ScriptedModel(
        Fault.CUT, Reply(within("Hi", Fault.CUT)), Reply("Hi", PING, Fault.END, "never")
    )
    async with connect(model) as client:
        with pytest.raises(anthropic.APIConnectionError):
            await ask(client)
        with pytest.raises(anthropic.APIConnectionError):
            await read(client, seen := [])
        assert seen[-1]["type"] == "content_block_start"
        assert (await read(client, []))[-1]["type"] == "ping"
    assert model.open_responses == 0


@pytest.mark.parametrize("step", [Fault.SILENCE, Reply("Hi", Fault.SILENCE)])
async def test_silence_meets_the_clients_timeout(connect, step):
    model = ScriptedModel(step)
    async with connect(model, timeout=httpx2.Timeout(10, read=0.05)) as client:
        with pytest.raises(anthropic.APITimeoutError):
            await ask(client)
        await until(lambda: model.open_responses == 0)


async def test_pings_go_on_until_the_client_leaves_and_others_are_turned_away(connect):
    model, seen = ScriptedModel(Reply(Fault.PINGS), "Hi", max_concurrent=1, retry_after=2), []
    async with connect(model) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read, client, seen)
            await until(lambda: seen.count({"type": "ping"}) >= 3)
            with pytest.raises(anthropic.RateLimitError) as limited:
                await ask(client)
            tasks.cancel_scope.cancel()
        await until(lambda: model.open_responses == 0)
        assert (await ask(client)).content[0].text == "Hi"
    assert limited.value.response.headers["retry-after"] == "2"


@pytest.mark.slow
async def test_oversized_requests_are_refused():
    client = ScriptedModel("Hi", context_window=100).client()
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 100 maximum"
    ):
        await ask(client, request(user("x" * 500)))
    with pytest.raises(anthropic.APIStatusError, match="request_too_large"):
        await ask(client, request(user("x" * 128_000_000)))


async def test_loopback_keeps_connections_alive_and_sends_a_chunk_for_each_event():
    model, body = ScriptedModel("One", "Two"), json.dumps(request(stream=True)).encode()
    head = b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % len(body)
    async with (
        model.serve() as url,
        await anyio.connect_tcp("127.0.0.1", httpx2.URL(url).port) as connection,
    ):
        for word in (b"One", b"Two"):
            await connection.send(head + body)
            received = b""
            while not received.endswith(b"0\r\n\r\n"):
                received += await connection.receive()
            chunks = received.partition(b"\r\n\r\n")[2].split(b"\r\n")[1:-2:2]
            assert [chunk.count(b"event: ") for chunk in chunks] == [1] * 6
            assert word in received


async def test_large_bodies_cross_the_socket_whole():
    model = ScriptedModel(
        respond=lambda body: Reply(*body["messages"][0]["content"], delta_size=1_000_000)
    )
    async with model.serve() as url, model.client(url) as client:
        assert (await ask(client, request(user("x" * 8_000_000)))).content[
            0
        ].text == "x" * 8_000_000


async def test_an_exception_leaves_serve_as_it_is():
    with pytest.raises(KeyError):
        async with ScriptedModel().serve():
            raise KeyError


async def test_the_client_ignores_the_environment(connect, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway: private\nAuthorization: private")
    model, elsewhere = ScriptedModel("Hi"), ScriptedModel()
    async with elsewhere.serve() as url:
        for name in ("ANTHROPIC_BASE_URL", "http_proxy", "all_proxy"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("no_proxy", "")
        async with connect(model) as client:
            await ask(client)
    assert "private" not in str(model.headers)
    assert elsewhere.rejected == []


@pytest.mark.parametrize(
    "make",
    [
        lambda url, **options: anthropic.AsyncAnthropicBedrock(
            base_url=url, api_key="x", aws_region="r", **options
        ),
        lambda url, **options: anthropic.AsyncAnthropicVertex(
            base_url=url, access_token="x", region="r", project_id="p", **options
        ),
        lambda url, **options: anthropic.AsyncAnthropicFoundry(
            base_url=f"{url}/anthropic", api_key="x", **options
        ),
    ],
    ids=["bedrock", "vertex", "foundry"],
)
async def test_cloud_clients_are_served(make):
    model = ScriptedModel(call("f", city="Oslo"))
    async with (
        model.serve() as url,
        make(url, http_client=httpx2.AsyncClient(verify=False, trust_env=False)) as client,
    ):
        message = await ask(client)
    assert (message.model, message.content[0].input) == ("claude-sonnet-5-6", {"city": "Oslo"})


async def test_the_sdks_runner_continues_a_thread():
    @anthropic.beta_async_tool
    async def double(n: int) -> str:
        """Double a number."""
        return str(2 * n)

    model = ScriptedModel(
        [thinking("Hm."), call("double", n=2)],
        lambda body: f"{len(body['messages'])} {len(body['tools'])}",
    )
    final = await model.client().beta.messages.tool_runner(**request(), tools=[double]).until_done()
    assert final.content[0].text == "3 1"
    assert (model.requests[1]["thread"]["type"], len(model.requests[1]["messages"])) == (
        "continue",
        1,
    )
    options = {"headers": {"anthropic-beta": model.headers[1]["anthropic-beta"]}}
    with pytest.raises(anthropic.BadRequestError) as spent:
        await model.client().post(
            "/v1/messages", body=model.requests[1], cast_to=object, options=options
        )
    assert spent.value.error_code == "thread_already_continued"
