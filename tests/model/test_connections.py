"""Real connections on loopback: refused, untrusted and stale ones, and a changed environment."""

import os
import socket
import sys
from contextlib import asynccontextmanager, suppress
from functools import partial

import anthropic
import anyio
import pycurl
import pytest
from network_support import listening, over_tls, relay
from support import MODEL, QUICK

from fanloop import Agent, Client, ModelUnavailable, RequestRejected, Retry
from fanloop.testing import Failure, Reply, ScriptedModel


@pytest.fixture(params=["default", "httpx", "aiohttp"])
def agent_at(request, anyio_backend_name, monkeypatch):
    """Makes an agent for a URL, with each kind of client."""
    if request.param == "aiohttp" and anyio_backend_name == "trio":
        pytest.skip("aiohttp needs asyncio")

    def make_client():
        if request.param == "httpx":
            return anthropic.AsyncAnthropic()
        return anthropic.AsyncAnthropic(http_client=anthropic.DefaultAioHttpClient())

    @asynccontextmanager
    async def agent_at(url, **settings):
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        if request.param == "default":
            yield Agent(MODEL, **settings)
        else:
            async with await anyio.to_thread.run_sync(make_client) as client:
                yield Agent(MODEL, client=client, **settings)

    return agent_at


async def test_an_address_that_has_never_answered_fails_at_once(agent_at):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        async with agent_at(f"http://{address}", retry=Retry(fallback_models=["spare"])) as agent:
            with pytest.raises(ModelUnavailable, match=f"never answered.*{address}") as raised:
                await agent.run("go")
    assert raised.value.result.usage.requests == 1


async def test_an_address_that_has_answered_is_waited_for(agent_at):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
    retry = Retry(attempts=4, first_delay=0.001)
    async with agent_at(f"http://127.0.0.1:{port}", retry=retry) as agent:
        async with ScriptedModel("done").serve(port):
            await agent.run("go")
        with pytest.raises(ModelUnavailable, match="gave no reply") as raised:
            await agent.run("go")
    assert raised.value.result.usage.requests >= 4


async def test_an_untrusted_certificate_fails_at_once(agent_at):
    async with over_tls(ScriptedModel()) as front, agent_at(front.url) as agent:
        with pytest.raises(RequestRejected, match=r"certificate.*SSL_CERT_FILE") as raised:
            await agent.run("go")
    assert raised.value.result.usage.requests == 1


async def test_twenty_stale_connections_use_up_no_attempt(agent_at):
    all_connected = anyio.Event()
    connections = []
    stale = set()

    async def forgetful_proxy(client):
        """Like a router that has forgotten a connection, it hangs up only when that is used."""
        connections.append(client)
        if len(connections) == 20:
            all_connected.set()
        await relay(client, int(url.rpartition(":")[2]), is_forgotten=stale.__contains__)

    model = ScriptedModel(respond=lambda request: Reply(all_connected.wait, "done"))
    async with (
        model.serve() as url,
        listening(forgetful_proxy) as port,
        agent_at(f"http://127.0.0.1:{port}", retry=Retry(attempts=1)) as agent,
    ):
        async with anyio.create_task_group() as runs:
            for _ in range(20):
                runs.start_soon(agent.run, "go")
        stale.update(connections)
        result = await agent.run("go")
    assert (result.text, len(connections)) == ("done", 21)
    assert result.usage.requests > 1


@pytest.mark.skipif(sys.platform != "linux", reason="the options have other names elsewhere")
async def test_a_silent_connection_is_probed_as_the_sdk_probes_it():
    def keepalive_towards(port):
        names = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT)
        for fd in map(int, os.listdir("/dev/fd")):
            with suppress(OSError), socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as copy:
                if copy.getpeername() == ("127.0.0.1", port):
                    is_on = copy.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
                    return is_on, *(copy.getsockopt(socket.IPPROTO_TCP, name) for name in names)

    found = []
    for kind in (Client, anthropic.AsyncAnthropic):
        async with ScriptedModel("done").serve() as url:
            client = await anyio.to_thread.run_sync(partial(kind, api_key="dummy", base_url=url))
            await Agent(MODEL, client=client).run("go")
            found.append(keepalive_towards(int(url.rpartition(":")[2])))
    await client.close()
    assert found[0] == found[1] and found[0][0]


@pytest.mark.slow
async def test_a_server_that_moves_is_found_within_seconds(monkeypatch):
    async with ScriptedModel("done").serve() as url:
        port = url.rpartition(":")[2]
        # With the plus sign, libcurl keeps this for as long as it would a name server's answer.
        old_addresses = [f"+localhost:{port}:127.0.0.2"]

        class Curl(pycurl.Curl):
            def setopt(self, option, value):
                if option == pycurl.URL and old_addresses:
                    super().setopt(pycurl.RESOLVE, [old_addresses.pop()])
                super().setopt(option, value)

        monkeypatch.setattr(pycurl, "Curl", Curl)
        agent = Agent(MODEL, client=Client(api_key="dummy", base_url=f"http://localhost:{port}"))
        with pytest.raises(ModelUnavailable):
            await agent.run("go")
        await anyio.sleep(2)
        assert (await agent.run("go")).text == "done"


async def test_the_default_client_follows_a_new_key_and_a_new_address(monkeypatch):
    first = ScriptedModel(Failure(401), "first")
    second = ScriptedModel("second")
    agent = Agent(MODEL, retry=QUICK)
    async with first.serve() as here, second.serve() as there:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", here)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-old")
        with pytest.raises(RequestRejected, match="401"):
            await agent.run("go")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-new")
        assert (await agent.run("go")).text == "first"
        monkeypatch.setenv("ANTHROPIC_BASE_URL", there)
        assert (await agent.run("go")).text == "second"
    keys = [headers["authorization"] for headers in first.headers]
    assert keys == ["Bearer dummy-old", "Bearer dummy-new"]


async def test_a_new_key_does_not_cut_a_reply_under_the_old_one(monkeypatch):
    release = anyio.Event()
    model = ScriptedModel(Reply("Old", release.wait, " key"), "New key")
    agent = Agent(MODEL, retry=Retry(attempts=1))
    async with model.serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-old")
        async with agent.stream("go") as run:
            while (await anext(run)).type != "text_delta":
                pass
            monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-new")
            assert (await agent.run("go")).text == "New key"
            release.set()
            events = [event async for event in run]
    assert events[-1].outcome == "answered"
