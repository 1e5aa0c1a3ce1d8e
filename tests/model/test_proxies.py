"""`fanloop.Client` takes the way that the SDK takes, under the same proxy settings."""

import os
from contextlib import suppress
from functools import partial

import anthropic
import anyio
import httpx2
import pytest
from network_support import listening
from rig import on
from support import MODEL

from fanloop import Agent, Client, ModelUnavailable, RequestRejected, Retry
from fanloop._request.transports.proxies import Proxies

REFUSAL = b"HTTP/1.1 400 \r\ncontent-length: 0\r\nconnection: close\r\n\r\n"


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


async def ask(url):
    agent = Agent(MODEL, client=Client(api_key="dummy", base_url=url), retry=Retry(attempts=1))
    await agent.run("go")


@on("asyncio")
@pytest.mark.parametrize(
    ("settings", "way"),
    [
        ("HTTP_PROXY=http://{proxy} NO_PROXY=other.test,*", "direct"),
        ("HTTP_PROXY=http://{proxy} NO_PROXY=http://localhost:{port}", "direct"),
        ("HTTP_PROXY=http://{proxy} NO_PROXY=all://localhost", "direct"),
        ("HTTP_PROXY=http://{proxy} NO_PROXY=https://localhost", "proxy"),
        ("HTTP_PROXY=http://{proxy} NO_PROXY=.localhost", "proxy"),
        ("HTTP_PROXY=http://{proxy} NO_PROXY=localhost.", "proxy"),
        ("HTTP_PROXY=http://{proxy} NO_PROXY=localhost no_proxy=", "proxy"),
        ("HTTP_PROXY=http://me:p@ss@{proxy}", "proxy"),
        ("HTTP_PROXY=http://me%40corp:p%2F:ü@{proxy}/path", "proxy"),
        ("HTTP_PROXY=http://me@{proxy}", "proxy"),
        ("ALL_PROXY={proxy}", "proxy"),
        ("HTTPS_PROXY={proxy}", "direct"),
    ],
)
async def test_a_request_arrives_where_the_sdks_does(settings, way, monkeypatch, anyio_backend):
    arrivals = []

    async def note(place, stream):
        lines = (await stream.receive()).decode().splitlines()
        arrivals.append((place, [line for line in lines if line.startswith("Proxy-Auth")]))
        await stream.send(REFUSAL)
        async for _ in stream:
            pass

    async with (
        listening(partial(note, "direct")) as port,
        listening(partial(note, "proxy")) as proxy,
    ):
        for setting in settings.format(proxy=f"127.0.0.1:{proxy}", port=port).split():
            monkeypatch.setenv(*setting.split("="))
        url = f"http://localhost:{port}"
        async with anthropic.AsyncAnthropic(api_key="dummy", base_url=url) as sdk:
            with suppress(anthropic.BadRequestError):
                await sdk.post("/v1/messages", cast_to=object)
        with suppress(RequestRejected, ModelUnavailable):
            await ask(url)
    assert [place for place, _ in arrivals] == [way, way]
    assert arrivals[0] == arrivals[1]


ENTRIES = """
    * a.test .a.test *.a.test *a.test A.TEST b.a.test est a.test. a.test:443 a.test:8443 a.test/path
    localhost localhost:8443 http:// https:// http://a.test https://a.test https://a.test:443
    https://a.test:8443/ https://*.a.test https://*a.test all://a.test all://*:8443
    10.1.2.3 10.1.2.3:8443 10.0.0.0/8 10.1.2.9/24 10.9.0.0/16 2.3 ::1 https://[::1]:8443
"""
HOSTS = "a.test B.a.test ba.test a.test. localhost a.localhost 10.1.2.3 [::1]"


@pytest.mark.parametrize("entry", ENTRIES.split())
def test_no_proxy_exempts_what_it_exempts_for_the_sdk(entry, monkeypatch):
    """Nothing is sent: each side is asked for its choice."""
    monkeypatch.setenv("HTTP_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", f"other.test, {entry} ,")
    urls = [
        f"{scheme}://{host}{port}/v1/messages"
        for scheme in ("http", "https")
        for host in HOSTS.split()
        for port in ("", ":443", ":8443")
    ]
    with anthropic.DefaultHttpxClient(verify=False) as sdk:
        choose, no_proxy = sdk._transport_for_url, sdk._transport  # noqa: SLF001
        direct = [url for url in urls if choose(httpx2.URL(url)) is no_proxy]
    proxies = Proxies()
    assert [url for url in urls if not proxies.choose(url)] == direct


@pytest.mark.parametrize(("given", "port"), [("proxy.test", 80), ("https://proxy.test", 443)])
def test_a_proxy_without_a_port_has_that_of_its_scheme(given, port, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", given)
    assert Proxies().choose("https://a.test").endswith(f"://proxy.test:{port}")


async def test_a_socks_proxy_gets_the_servers_name_to_look_up(monkeypatch):
    asked = []

    async def socks(stream):
        await stream.receive()
        await stream.send(b"\x05\x00")
        asked.append(await stream.receive())

    async with listening(socks) as port:
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{port}")
        with anyio.fail_after(10), pytest.raises(ModelUnavailable):
            await ask(f"http://localhost:{port}")
    assert b"localhost" in asked[0]


async def test_a_malformed_proxy_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://localhost:secret/word@127.0.0.1:1")
    with pytest.raises(RequestRejected, match="HTTP_PROXY") as raised:
        await ask("http://127.0.0.1:1")
    assert "secret" not in str(raised.value)
