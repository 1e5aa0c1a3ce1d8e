"""What admission hears of each attempt, and what a request decides of its own body."""

import anyio
import pytest
from rig import both_transports, eventually, rig
from support import MODEL, QUICK

from fanloop import Agent, Client
from fanloop._request.admission import Permit
from fanloop._request.model import Model
from fanloop.testing import Failure


@pytest.fixture
def heard(monkeypatch):
    """The arguments of each `begin` and `end` of a permit, in order."""
    calls = []

    def spy(name):
        method = getattr(Permit, name)

        def record(permit, *arguments):
            calls.append(arguments)
            method(permit, *arguments)

        monkeypatch.setattr(Permit, name, record)

    spy("begin")
    spy("end")
    return calls


@both_transports
async def test_it_hears_the_headers_and_the_usage_of_failures_and_successes(transport, heard):
    async with rig(Failure(429, retry_after=0), "done", transport=transport) as (agent, _):
        result = await agent.run("go")
    (refusal, refusal_headers), (wasted, failure), (success, headers), (used, error) = heard
    assert (refusal, float(refusal_headers["retry-after"]), failure.status) == (429, 0, 429)
    assert (success, error) == (200, None)
    assert dict(headers)["content-type"].startswith("text/event-stream")
    assert "retry-after" not in headers
    assert wasted + used == result.usage


@pytest.mark.parametrize("status", [200, 529])
async def test_it_hears_the_headers_before_any_of_the_body(status, heard):
    async def answer(stream):
        async with stream:
            await stream.receive()
            await stream.send(b"HTTP/1.1 %d X\r\nX-Left: 7\r\ncontent-length: 9\r\n\r\n" % status)
            await anyio.sleep_forever()

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    port = listener.extra(anyio.abc.SocketAttribute.local_port)
    client = Client(api_key="dummy", base_url=f"http://127.0.0.1:{port}")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, answer)
        tasks.start_soon(Agent(MODEL, client=client, retry=QUICK).run, "go")
        assert await eventually(lambda: heard)
        tasks.cancel_scope.cancel()
    assert (heard[0][0], heard[0][1]["x-left"]) == (status, "7")


@both_transports
async def test_a_request_has_its_own_stream_and_max_tokens(transport, monkeypatch):
    ask = Model.ask

    def ask_briefly(model, request):
        return ask(model, request.replace(is_streamed=False, max_tokens=50))

    monkeypatch.setattr(Model, "ask", ask_briefly)
    async with rig("done", transport=transport) as (agent, model):
        assert (await agent.run("go")).text == "done"
    assert [(each["stream"], each["max_tokens"]) for each in model.requests] == [(False, 50)]
