"""How events reach a client, as a server sees it through ASGI."""

import json

import anyio
import pytest
from ag_ui.core import RunAgentInput
from agui_support import body, user
from sse_starlette.sse import AppStatus
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from support import on_a_virtual_clock, scripted
from web_support import problems, text_of

from fanloop import Conversation
from fanloop.events import TextDelta
from fanloop.testing import Fault, Reply, call
from fanloop.web import AGUIResponse, Show, SSEResponse


class Client:
    """Takes `delay` seconds over each part of the body."""

    def __init__(self, delay=0):
        self.delay = delay
        self.status = None
        self.headers = []
        self.body = b""
        self.is_complete = False

    async def get(self, response):
        """Returns how long the response took."""
        began = anyio.current_time()
        await response({"type": "http", "method": "POST", "headers": []}, self.receive, self.send)
        return anyio.current_time() - began

    async def receive(self):
        await anyio.sleep_forever()

    async def send(self, message):
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = message["headers"]
            return
        await anyio.sleep(self.delay)
        self.body += message["body"]
        self.is_complete = not message.get("more_body")

    @property
    def events(self):
        lines = self.body.decode().splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]


class Recital:
    """An application's own `RunsLike`. Each step is a text, seconds of silence or an exception."""

    def __init__(self, *steps, cursor="c"):
        self.steps = steps
        self.cursor = cursor
        self.is_closed = False

    async def watch(self, id, after=None):
        task = anyio.get_current_task().id
        try:
            for number, step in enumerate(self.steps):
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, str):
                    yield f"{self.cursor}{number}", TextDelta("run", number, 1, 0, step)
                else:
                    await anyio.sleep(step)
        finally:
            self.is_closed = anyio.get_current_task().id == task


def watching(runs, **options):
    return SSEResponse(runs, conversation="c", **options)


@on_a_virtual_clock
async def test_neither_silence_nor_slow_reading_adds_up_to_the_send_timeout():
    client = Client(delay=9)
    await client.get(watching(Recital(*"abc", 100, *"de"), send_timeout=10))
    assert (text_of(client.events), client.is_complete) == ("abcde", True)
    assert b"\n: ping" in client.body and b"id: c5\n" in client.body


@on_a_virtual_clock
async def test_the_send_timeout_counts_from_the_send_that_is_stuck():
    class Stalls(Client):
        async def send(self, message):
            if b'"b"' in message.get("body", b""):
                await anyio.sleep_forever()

    runs = Recital("a", 7, "b", "c")
    assert await Stalls().get(watching(runs, send_timeout=10, ping=3)) == pytest.approx(17)
    assert runs.is_closed


@on_a_virtual_clock
async def test_a_send_that_fails_cancels_the_run(caplog):
    class Gone(Client):
        async def send(self, message):
            if b"Half" in message.get("body", b""):
                raise ConnectionResetError

    agent, _ = scripted(Reply("Half", Fault.SILENCE))
    conversation = Conversation()
    assert await Gone().get(SSEResponse(agent, "go", conversation=conversation)) < 1
    assert (conversation.status, problems(caplog)) == ("cancelled", [])


@on_a_virtual_clock
async def test_a_shutdown_lets_a_watchers_send_finish(monkeypatch):
    class Interrupted(Client):
        async def send(self, message):
            if b'"b"' in message.get("body", b""):
                monkeypatch.setattr(AppStatus, "should_exit", True)
            await super().send(message)

    client = Interrupted(delay=0.8)
    runs = Recital(*"abc")
    await client.get(watching(runs))
    assert (text_of(client.events), client.is_complete, runs.is_closed) == ("ab", True, True)


@on_a_virtual_clock
async def test_the_status_waits_a_second_for_the_watch(caplog):
    with pytest.raises(HTTPException, match="404"):
        await Client().get(watching(Recital(0.9, KeyError())))
    for steps, status in [((0.9,), 204), ((1.1,), 200), ((1.1, KeyError()), 200)]:
        client = Client()
        await client.get(watching(Recital(*steps)))
        assert (client.status, client.is_complete) == (status, True)
    assert not problems(caplog)


@on_a_virtual_clock
@pytest.mark.parametrize("turns", range(4))
async def test_a_refusal_as_the_status_falls_due_is_an_error_or_a_stream_but_not_both(turns):
    class Refuses:
        async def watch(self, id, after=None):
            await anyio.sleep_until(began + 1)
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            raise KeyError(id)
            yield

    client = Client()
    began = anyio.current_time()
    try:
        await client.get(watching(Refuses()))
    except HTTPException:
        assert client.status is None
    else:
        assert (client.status, client.is_complete) == (200, True)


@on_a_virtual_clock
async def test_a_response_with_no_content_keeps_the_applications_headers():
    response = watching(Recital())
    response.set_cookie("a", "1")
    response.set_cookie("b", "2")
    client = Client()
    await client.get(response)
    assert client.status == 204
    assert [value[:3] for name, value in client.headers if name == b"set-cookie"] == [
        b"a=1",
        b"b=2",
    ]


@on_a_virtual_clock
async def test_a_shutdown_grace_of_none_lets_the_run_finish(monkeypatch):
    monkeypatch.setattr(AppStatus, "should_exit", True)
    agent, _ = scripted(Reply("abc", delta_delay=10, delta_size=1))
    client = Client()
    await client.get(SSEResponse(agent, "go", shutdown_grace=None))
    assert (text_of(client.events), client.is_complete) == ("abc", True)


async def test_a_watch_that_fails_ends_its_stream(caplog):
    client = Client()
    await client.get(watching(Recital("a", OSError())))
    assert (text_of(client.events), client.is_complete) == ("a", True)
    assert "watch_failed" in caplog.text


async def test_a_cursor_cannot_forge_an_event():
    client = Client()
    with pytest.raises(ValueError, match="cursor"):
        await client.get(watching(Recital("a", cursor="\ndata: 1\n\n")))
    assert not client.events


@pytest.mark.parametrize("protocol", ["sse", "agui"])
async def test_no_text_ends_a_line_even_for_splitlines(protocol):
    text = "é\x85\u2028\u2029\x0b\x1c\r\ndata: 1"
    agent, _ = scripted(text)
    client = Client()
    if protocol == "sse":
        await client.get(SSEResponse(agent, "go"))
    else:
        request = RunAgentInput.model_validate(body(user("go")))
        await client.get(AGUIResponse(agent, request, conversation=Conversation()))
    assert "".join(each.get("text") or each.get("delta", "") for each in client.events) == text


def looking_up(**settings):
    def look(city: str):
        return "sunny"

    return scripted(Reply("Wait.", call("look", city="Oslo")), "Sunny.", tools=[look], **settings)[
        0
    ]


def input_of(deltas):
    return json.loads("".join(deltas) or "null")


@pytest.mark.parametrize(("arguments", "shown"), [(False, None), (["look"], {"city": "Oslo"})])
async def test_an_observer_gets_the_input_that_a_client_may_not_see(arguments, shown):
    seen = []
    client = Client()
    agent = looking_up(observers=[seen.append])
    await client.get(SSEResponse(agent, "go", show=Show(arguments=arguments)))
    assert input_of(e.text for e in seen if e.type == "tool_input_delta") == {"city": "Oslo"}
    assert input_of(e["text"] for e in client.events if e["type"] == "tool_input_delta") == shown


@pytest.mark.parametrize(("arguments", "shown"), [(False, None), (["look"], {"city": "Oslo"})])
async def test_input_that_nobody_would_see_makes_no_event(arguments, shown):
    client = Client()
    await client.get(SSEResponse(looking_up(), "go", show=Show(arguments=arguments)))
    assert input_of(e["text"] for e in client.events if e["type"] == "tool_input_delta") == shown
    assert [each["seq"] for each in client.events] == list(range(len(client.events)))
    assert text_of(client.events) == "Wait.Sunny."


@pytest.mark.parametrize("method", ["POST", "HEAD"])
async def test_a_response_has_a_streams_headers_and_runs_its_background_task(method):
    agent, _ = scripted("Hello.")
    sent = []

    async def send(message):
        sent.append(message)

    response = SSEResponse(agent, "go")
    response.headers["x-mine"] = "1"
    response.background = BackgroundTask(send, "background")
    await response({"type": "http", "method": method, "headers": []}, anyio.sleep_forever, send)
    start, *parts, last = sent
    assert dict(start["headers"]) == {
        b"cache-control": b"no-store",
        b"connection": b"keep-alive",
        b"content-type": b"text/event-stream; charset=utf-8",
        b"x-accel-buffering": b"no",
        b"x-mine": b"1",
    }
    assert (last, parts[-1].get("more_body", False)) == ("background", False)
    assert any(b"Hello" in part["body"] for part in parts) == (method == "POST")


@on_a_virtual_clock
async def test_a_ping_of_zero_sends_none():
    client = Client()
    await client.get(watching(Recital("a", 100, "b"), ping=0))
    assert (text_of(client.events), b": ping" in client.body) == ("ab", False)
