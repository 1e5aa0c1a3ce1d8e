"""Every async client of the SDK behaves as its user configured it."""

import json
import re

import anthropic
import anyio
import httpx2
import pytest
from anyio.abc import SocketAttribute
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import MODEL, QUICK, contents

from fanloop import Agent, RequestRejected, tool
from fanloop.testing import Failure, Reply, ScriptedModel, call

AWS = {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1"}
CLIENTS = {
    "direct": (anthropic.AsyncAnthropic, {"api_key": "dummy"}),
    "bedrock": (anthropic.AsyncAnthropicBedrock, AWS),
    "mantle": (anthropic.AsyncAnthropicBedrockMantle, AWS),
    "aws": (anthropic.AsyncAnthropicAWS, {**AWS, "workspace_id": "dummy"}),
    "vertex": (
        anthropic.AsyncAnthropicVertex,
        {"access_token": "dummy", "region": "us-east5", "project_id": "p"},
    ),
    "foundry": (anthropic.AsyncAnthropicFoundry, {"api_key": "dummy"}),
}


async def echo(word: str):
    return word


@pytest.mark.parametrize("name", CLIENTS)
async def test_each_client_runs_a_round_with_one_layer_of_retries(name, no_blocking_calls):
    no_blocking_calls.deactivate()  # botocore reads its stream's schema from disk, once, inside the SDK
    kind, options = CLIENTS[name]
    model = ScriptedModel(Failure(500), Reply("Hm", Failure(529)), call("echo", word="é"), "Done.")
    async with (
        model.serve() as url,
        kind(base_url=url, default_headers={"x-team": "blue"}, **options) as client,
    ):
        agent = Agent(
            MODEL, client=client, tools=[echo], retry=QUICK, params={"betas": ["new-2027"]}
        )
        result = await agent.run("Go")

    assert (result.text, result.usage.requests, len(model.requests)) == ("Done.", 4, 4)
    assert contents(model.requests[3]) == ["é"]
    assert model.headers[3]["x-team"] == "blue"
    assert "new-2027" in (
        model.requests[3].get("anthropic_beta") or model.headers[3]["anthropic-beta"]
    )


async def test_every_client_sends_the_same_bytes(no_blocking_calls):
    no_blocking_calls.deactivate()
    odd = {"z": [1e16, -1e-7, 0.00001, 1.5e300, 0.1, 2**70], "a": 'é😀\u2028\x7f\x1f"1e5,\\'}
    params = {"service_tier": "auto", "metadata": {"user_id": "u"}}
    measure = tool(lambda **_: odd, name="measure", schema={"type": "object", "default": odd})

    async def body_from(kind, **options):
        bodies = []

        async def keep(request):
            bodies.append(request.content)

        model = ScriptedModel({**call("measure", **odd), "id": "a"}, "Done.")
        http = httpx2.AsyncClient(verify=False, event_hooks={"request": [keep]})
        async with model.serve() as url, kind(base_url=url, http_client=http, **options) as client:
            await Agent(MODEL, client=client, system="Hi.", tools=[measure], params=params).run(
                "Go"
            )
        for field in (rb'"model":"[^"]*",', rb'"stream":true,', rb',"anthropic_version":"[^"]*"'):
            bodies[1] = re.sub(field, b"", bodies[1])
        return bodies[1]

    async def pass_on(request, call_next):
        return await call_next(request)

    plain = await body_from(anthropic.AsyncAnthropic, api_key="dummy")
    assert await body_from(anthropic.AsyncAnthropic, api_key="dummy", middleware=[pass_on]) == plain
    for kind, options in CLIENTS.values():
        assert await body_from(kind, **options) == plain


async def test_sdk_middleware_sees_and_changes_the_body_and_a_new_key_is_used():
    async def tag(request, call_next):
        return await call_next(
            request.copy(body={**request.json, "metadata": {"user_id": request.json["model"]}})
        )

    model = ScriptedModel("One.", "Two.")
    client = model.client(middleware=[tag])
    agent = Agent(MODEL, client=client)
    await agent.run("Go")
    client.api_key = "rotated"
    await agent.run("Go")
    assert model.requests[0]["metadata"] == {"user_id": MODEL}
    assert model.headers[1]["authorization"] == "Bearer rotated"


@pytest.mark.parametrize(
    "anyio_backend", ["asyncio"]
)  # on trio, that middleware leaves its own generators unclosed
async def test_the_sdks_refusal_fallback_middleware_takes_effect(anyio_backend):
    refusal = Reply(
        stop_reason="refusal", stop_details={"type": "refusal", "fallback_credit_token": "token"}
    )
    model = ScriptedModel(refusal, "Rescued.")
    client = model.client(
        middleware=[anthropic.BetaRefusalFallbackMiddleware([{"model": "claude-opus-4-8"}])]
    )
    with anthropic.BetaFallbackState():
        assert (await Agent(MODEL, client=client).run("Go")).text == "Rescued."
    assert model.requests[1]["model"] == "claude-opus-4-8"


async def test_the_sdks_own_span_survives():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    await Agent(
        MODEL, client=ScriptedModel("Done.").client(open_telemetry={"tracer_provider": provider})
    ).run("Go")
    assert [span.name for span in exporter.get_finished_spans()] == ["anthropic.messages.create"]


async def test_params_and_betas_join_the_clients_own():
    model = ScriptedModel("Done.")
    client = model.client(default_headers={"anthropic-beta": "theirs"})
    params = {
        "betas": ["ours"],
        "context_management": {"edits": []},
        "thinking": {"type": "adaptive"},
    }
    await Agent(MODEL, client=client, params=params).run("Go")
    assert model.headers[0]["anthropic-beta"] == "theirs,ours"
    assert (
        model.requests[0].items()
        >= {"context_management": {"edits": []}, "thinking": {"type": "adaptive"}}.items()
    )
    assert not client.is_closed()


async def test_an_http_hook_may_read_the_response_first():
    async def read(response):
        await response.aread()

    model = ScriptedModel("Done.")
    http = httpx2.AsyncClient(verify=False, event_hooks={"response": [read]})
    async with model.serve() as url, model.client(url, http_client=http) as client:
        assert (await Agent(MODEL, client=client).run("Go")).text == "Done."


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_one_agent_with_the_default_client_serves_several_event_loops(backend, monkeypatch):
    agent, prompt = Agent(MODEL), "large " * 400_000

    async def main():
        model = ScriptedModel("Done.")
        async with model.serve() as url:
            monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
            monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
            assert (await agent.run(prompt)).text == "Done."
        assert prompt in json.dumps(model.requests[0])

    anyio.run(main, backend=backend)
    anyio.run(main, backend=backend)


async def test_a_missing_key_is_one_clear_error():
    client = ScriptedModel().client()
    client.api_key = None
    with pytest.raises(RequestRejected, match="Set ANTHROPIC_API_KEY"):
        await Agent(MODEL, client=client).run("Go")


async def test_the_default_client_takes_a_late_key_and_lets_custom_headers_win(
    monkeypatch, tmp_path
):
    model = ScriptedModel("Done.")
    async with model.serve() as url:
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        with pytest.raises(RequestRejected, match="Set ANTHROPIC_API_KEY"):
            await Agent(MODEL).run("Go")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "authorization: Bearer gateway")
        await Agent(MODEL).run("Go")
    assert model.headers[0]["authorization"] == "Bearer gateway" and "dummy" not in repr(
        model.headers
    )


@pytest.mark.parametrize("path", ["", "/", "/gateway/a%20b"])
async def test_the_default_client_asks_as_the_sdk_does(monkeypatch, path):
    seen = []

    async def note(stream):
        async with stream:
            line, *fields = (
                (await stream.receive()).split(b"\r\n\r\n")[0].decode().lower().split("\r\n")
            )
            wanted = ("authorization", "x-api-key", "anthropic-", "content-type", "host")
            seen.append({line, *(field for field in fields if field.startswith(wanted))})
            await stream.send(b"HTTP/1.1 403 No\r\ncontent-length: 0\r\nconnection: close\r\n\r\n")
            async for _ in stream:
                pass

    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as group,
    ):
        group.start_soon(listener.serve, note)
        monkeypatch.setenv(
            "ANTHROPIC_BASE_URL",
            f"http://127.0.0.1:{listener.extra(SocketAttribute.local_port)}{path}",
        )
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy\n")
        async with await anyio.to_thread.run_sync(anthropic.AsyncAnthropic) as theirs:
            for client in (None, theirs):
                with pytest.raises(RequestRejected, match="403"):
                    await Agent(MODEL, client=client, params={"betas": ["new-2027"]}).run("Go")
        group.cancel_scope.cancel()
    assert seen[0] == seen[1] and len(seen[0]) == 6
