"""`fanloop.Client` over TLS on loopback: trust, proxies, redirects, gzip, pooling and flow."""

import contextvars
import json
import zlib
from contextlib import asynccontextmanager

import anyio
import pycurl
import pytest
from network_support import authority, listening, listening_with_tls, over_tls, relay
from rig import eventually, on
from support import MODEL, QUICK, contents, of_type

from fanloop import (
    Agent,
    Client,
    LimitReached,
    Limits,
    ModelUnavailable,
    RequestRejected,
    Retry,
    tool,
)
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call

pytestmark = on("asyncio", "uvloop", "trio")
ONCE = Retry(attempts=1)
SECRETS = {"api_key": "dummy-secret", "headers": {"x-gateway": "other-secret"}}


@pytest.fixture(autouse=True)
def trusted(tmp_path, monkeypatch):
    authority().cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))


def agent_at(url, **settings):
    return Agent(MODEL, client=Client(base_url=url, **SECRETS), **{"retry": ONCE, **settings})


def event(kind, **fields):
    return f"data: {json.dumps({'type': kind, **fields})}\n\n".encode()


def delta(text):
    return event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})


OPENING = event("message_start", message={"model": MODEL}) + event(
    "content_block_start", index=0, content_block={"type": "text", "text": ""}
)
ENDING = event("message_delta", delta={"stop_reason": "end_turn"}) + event("message_stop")


def raw_server(write_body, *, status=200, gzip=False):
    """Answers with whatever `write_body(send)` sends, each piece flushed by itself."""

    async def handle(stream):
        compressor = zlib.compressobj(wbits=31)

        async def send(data, flush=zlib.Z_SYNC_FLUSH):
            if gzip:
                data = compressor.compress(data) + compressor.flush(flush)
            if data:
                await stream.send(b"%x\r\n%b\r\n" % (len(data), data))

        await stream.receive()
        encoding = b"content-encoding: gzip\r\n" * gzip
        await stream.send(
            b"HTTP/1.1 %d \r\n%btransfer-encoding: chunked\r\n\r\n" % (status, encoding)
        )
        await write_body(send)
        await send(b"", zlib.Z_FINISH)
        await stream.send(b"0\r\n\r\n")
        async for _ in stream:
            pass

    return listening_with_tls(handle)


async def test_tenants_share_one_connection_and_each_sends_its_own_key():
    model = ScriptedModel(respond=lambda request: "done")
    async with over_tls(model) as front:
        for tenant in "abc":
            client = Client(api_key=f"dummy-{tenant}", base_url=front.url, headers={tenant: "1"})
            assert (await Agent(MODEL, client=client).run("go")).text == "done"
    assert len(front.connections) == 1
    for tenant, headers in zip("abc", model.headers, strict=True):
        assert headers["authorization"] == f"Bearer dummy-{tenant}"
        assert headers.keys() & set("abc") == {tenant}


@pytest.mark.parametrize("flaw", ["another name", "another authority", "no such file"])
async def test_a_bad_certificate_gets_no_request(flaw, monkeypatch):
    if flaw == "another authority":
        monkeypatch.delenv("SSL_CERT_FILE")
        monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    if flaw == "no such file":
        monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    model = ScriptedModel("done")
    async with over_tls(model, "other.test" if flaw == "another name" else "127.0.0.1") as front:
        with pytest.raises(RequestRejected, match=r"certificate.*SSL_CERT_FILE") as raised:
            await agent_at(front.url, retry=QUICK).run("go")
    assert (model.requests, raised.value.result.usage.requests) == ([], 1)


@pytest.fixture
def like_schannel(monkeypatch):
    """By libcurl's source, its build for Windows refuses these options with any value."""

    class Curl(pycurl.Curl):
        def setopt(self, option, value):
            if option in (pycurl.CAPATH, pycurl.PROXY_CAPATH):
                raise pycurl.error(pycurl.E_NOT_BUILT_IN, "")
            super().setopt(option, value)

    monkeypatch.setattr(pycurl, "Curl", Curl)


async def test_a_file_of_authorities_needs_no_support_for_folders(like_schannel, monkeypatch):
    monkeypatch.setenv("SSL_CERT_DIR", "unused")
    async with over_tls(ScriptedModel("done")) as front:
        assert (await agent_at(front.url).run("go")).text == "done"


async def test_a_folder_of_authorities_that_libcurl_cannot_use_is_named(like_schannel, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv("SSL_CERT_DIR", "authorities")
    async with over_tls(ScriptedModel()) as front:
        with pytest.raises(RequestRejected, match="SSL_CERT_DIR"):
            await agent_at(front.url).run("go")


@asynccontextmanager
async def proxy(monkeypatch, *, status=200):
    """Sets HTTPS_PROXY to a proxy that reaches only loopback, and gives what it was asked."""
    asked = []

    async def tunnel(stream):
        asked.append((await stream.receive()).decode())
        await stream.send(b"HTTP/1.1 %d \r\n\r\n" % status)
        if status == 200:
            await relay(stream, int(asked[-1].split()[1].rpartition(":")[2]))

    async with listening(tunnel) as port:
        for name in ("https_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:proxy-password@127.0.0.1:{port}")
        yield asked


@pytest.mark.parametrize("is_exempt", [False, True])
async def test_a_proxy_is_used_unless_exempt_and_sees_no_secret(is_exempt, monkeypatch):
    model = ScriptedModel("done")
    async with over_tls(model) as front, proxy(monkeypatch) as asked:
        if is_exempt:
            monkeypatch.setenv("NO_PROXY", front.url.removeprefix("https://"))
        assert (await agent_at(front.url).run("go")).text == "done"
    assert len(asked) == (not is_exempt)
    assert all("Proxy-Authorization" in each and "secret" not in each for each in asked)
    assert "proxy-authorization" not in model.headers[0]


async def test_a_proxy_that_refuses_is_named_without_its_password(monkeypatch):
    async with over_tls(ScriptedModel()) as front, proxy(monkeypatch, status=407):
        with pytest.raises(ModelUnavailable, match="407") as raised:
            await agent_at(front.url, retry=QUICK).run("go")
    assert "password" not in str(raised.value)


def redirect(url, status=307):
    return Failure(status, headers={"location": url})


async def test_a_redirect_keeps_the_headers_for_their_own_origin_alone():
    elsewhere = ScriptedModel("done")
    async with over_tls(elsewhere) as there:
        model = ScriptedModel(
            redirect("/new/v1/messages", 308), redirect(f"{there.url}/v1/messages")
        )
        async with over_tls(model) as here:
            assert (await agent_at(here.url).run("go")).text == "done"
    assert model.requests == elsewhere.requests * 2
    assert model.headers[0] == model.headers[1] and "other-secret" in str(model.headers[1])
    assert "secret" not in str(elsewhere.headers)


@pytest.mark.parametrize("kind", ["plain http", "file", "no URL", "302", "endless"])
async def test_a_redirect_that_cannot_be_followed_is_an_error(kind):
    elsewhere = ScriptedModel("done")
    async with elsewhere.serve() as plain:
        targets = {"plain http": f"{plain}/v1/messages", "file": "file:///x", "no URL": "https://["}
        target = targets.get(kind, "/v1/messages")
        model = ScriptedModel(respond=lambda _: redirect(target, 302 if kind == "302" else 307))
        async with over_tls(model) as front:
            with pytest.raises(RequestRejected, match=r"307 or 308|over 10 times"):
                await agent_at(front.url).run("go")
    assert (elsewhere.requests, len(model.requests)) == ([], 11 if kind == "endless" else 1)


async def test_gzip_is_decoded_as_it_comes():
    seen = anyio.Event()

    async def write_body(send):
        await send(OPENING + delta("one"))
        await seen.wait()
        await send(delta(" two") + ENDING)

    async with raw_server(write_body, gzip=True) as url:
        agent = agent_at(url, observers=[lambda event: event.type == "text_delta" and seen.set()])
        assert (await agent.run("go")).text == "one two"


@pytest.mark.parametrize("status", [200, 400])
async def test_an_endless_body_of_gzip_is_cut_off(status):
    async def write_body(send):
        while True:
            await send(b": nothing\n\n" * 20_000)

    async with raw_server(write_body, status=status, gzip=True) as url:
        with pytest.raises(LimitReached if status == 200 else RequestRejected):
            await agent_at(url, limits=Limits(reply_bytes=100_000)).run("go")


async def test_a_slow_consumer_holds_the_server_back_and_loses_nothing():
    piece = "x" * 50_000
    sent = 0
    is_blocked = anyio.Event()

    async def write_body(send):
        async def notice_blocking():
            before = None
            while before != sent:
                before = sent
                await anyio.sleep(0.05)
            is_blocked.set()

        nonlocal sent
        await send(OPENING)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(notice_blocking)
            while not is_blocked.is_set():
                await send(delta(piece))
                sent += 1
        await send(ENDING)

    async with raw_server(write_body) as url:
        agent = agent_at(url, limits=Limits(event_buffer=1, reply_bytes=50_000_000))
        shown = 0
        async with agent.stream("go") as run:
            async for each in run:
                if each.type == "text_delta":
                    await is_blocked.wait()
                    shown += len(each.text)
    assert shown == len(run.result.text) == sent * len(piece)


async def test_a_cancel_drops_its_connection_keeps_its_text_and_spares_other_runs():
    release = anyio.Event()
    model = ScriptedModel(Reply("Slow", release.wait, " answer"), Reply("So far", Fault.SILENCE))
    async with over_tls(model) as front, agent_at(front.url).stream("go") as spared:
        while (await anext(spared)).type != "text_delta":
            pass
        async with agent_at(front.url).stream("go") as run:
            async for each in run:
                if each.type == "text_delta":
                    run.cancel()
        assert (run.result.outcome, run.result.text) == ("cancelled", "So far")
        assert await eventually(lambda: model.open_responses == 1)
        release.set()
        assert [each async for each in spared][-1].outcome == "answered"


@pytest.mark.parametrize("count", [1, 20])
async def test_stale_connections_use_up_no_attempt_and_a_long_body_is_sent_again_whole(count):
    all_asked = anyio.Event()
    prompt = "long " * 100_000

    def respond(request):
        if len(model.requests) == count:
            all_asked.set()
        return Reply(all_asked.wait, "done")

    model = ScriptedModel(respond=respond)
    async with over_tls(model) as front:
        async with anyio.create_task_group() as runs:
            for _ in range(count):
                runs.start_soon(agent_at(front.url).run, "go")
        front.forgotten.update(front.connections)
        assert (await agent_at(front.url).run(prompt)).text == "done"
    assert len(front.connections) == len(model.requests) == count + 1
    assert model.requests[-1]["messages"][0]["content"][0]["text"] == prompt


@pytest.mark.slow
async def test_a_pooled_connection_that_drops_late_counts_as_an_attempt():
    async def hang_up_late(request):
        await anyio.sleep(2.1)
        await anyio.aclose_forcefully(front.connections[0])
        return "lost"

    model = ScriptedModel("done", hang_up_late, "never")
    async with over_tls(model) as front:
        await agent_at(front.url).run("go")
        with pytest.raises(ModelUnavailable, match="no response"):
            await agent_at(front.url).run("go")
    assert len(model.requests) == 2


async def test_early_calls_and_observers_have_their_own_runs_variables_and_may_use_anyio():
    tenant = contextvars.ContextVar("tenant")
    started = {name: anyio.Event() for name in "ab"}
    observed = []

    @tool(read_only=True)
    async def whose() -> str:
        started[tenant.get()].set()
        return tenant.get()

    def observe(event):
        if event.type == "text_delta":
            observed.append((event.text, tenant.get(), anyio.current_time() > 0))

    def respond(request):
        name = request["messages"][0]["content"][0]["text"]
        if len(request["messages"]) > 1:
            return name
        return Reply(call("whose"), name, started[name].wait)

    async def run_as(name):
        tenant.set(name)
        await agent_at(front.url, tools=[whose], observers=[observe]).run(name)

    model = ScriptedModel(respond=respond)
    async with over_tls(model) as front, anyio.create_task_group() as runs:
        for name in "ab":  # at once, so that each also drives the other's socket
            runs.start_soon(run_as, name)
    answers = [request for request in model.requests if len(request["messages"]) > 1]
    for request in answers:
        assert contents(request) == [request["messages"][0]["content"][0]["text"]]
    assert sorted(observed) == [("a", "a", True)] * 2 + [("b", "b", True)] * 2


async def test_what_a_read_raises_reaches_its_own_attempt():
    events = []
    model = ScriptedModel(Reply("Hm", b"data: {damaged\n\n", Fault.SILENCE), "done")
    async with over_tls(model) as front:
        result = await agent_at(front.url, retry=QUICK).run("go", on_event=events.append)
    assert result.text == "done"
    assert [each.reason for each in of_type(events, "reply_discarded")] == ["the stream broke"]
