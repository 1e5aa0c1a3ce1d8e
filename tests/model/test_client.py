"""`fanloop.Client`: what it sends, what it takes from the environment, and what it refuses."""

import contextvars
import gc
import logging
import traceback
import weakref

import anyio
import pytest
from support import MODEL

from fanloop import Agent, Client, RequestRejected
from fanloop.testing import Failure, ScriptedModel


async def headers_sent(*, params=None, **settings):
    model = ScriptedModel("done")
    async with model.serve() as url:
        await Agent(MODEL, client=Client(base_url=url, **settings), params=params).run("go")
    return model.headers[0]


@pytest.mark.parametrize(
    ("settings", "credentials"),
    [
        ({"api_key": "dummy\n"}, {"authorization": "Bearer dummy"}),
        ({"headers": {"X-Api-Key": "dummy"}}, {"x-api-key": "dummy"}),
        ({"api_key": "no", "headers": {"Authorization": "Basic a"}}, {"authorization": "Basic a"}),
    ],
)
async def test_with_credentials_it_takes_none_from_the_environment(
    settings, credentials, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "ambient")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "ambient")
    monkeypatch.setenv("ANTHROPIC_PROFILE", "ambient")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "x-gateway: ambient")
    headers = await headers_sent(**settings)
    assert headers.items() >= credentials.items()
    assert "ambient" not in str(headers)


@pytest.mark.parametrize("variable", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"])
async def test_without_credentials_it_takes_the_environments(variable, monkeypatch):
    monkeypatch.setenv(variable, "dummy")
    headers = await headers_sent(headers={"x-team": "blue"})
    assert (headers["authorization"], headers["x-team"]) == ("Bearer dummy", "blue")


async def test_its_headers_are_sent_as_given_and_its_betas_join_the_agents():
    given = {"Anthropic-Beta": "theirs", "User-Agent": "mine", "x-empty": ""}
    headers = await headers_sent(api_key="dummy", headers=given, params={"betas": ["ours"]})
    expected = {"anthropic-beta": "theirs,ours", "user-agent": "mine", "x-empty": ""}
    assert headers.items() >= expected.items()


async def test_a_beta_cannot_add_a_header():
    with pytest.raises(ValueError, match="betas"):
        await headers_sent(api_key="dummy", params={"betas": ["a\r\nx-other: 1"]})


async def test_a_bad_base_url_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "no scheme")
    with pytest.raises(RequestRejected, match="ANTHROPIC_BASE_URL"):
        await Agent(MODEL, client=Client(api_key="dummy")).run("go")


async def test_its_secrets_are_in_no_repr_error_or_log(caplog):
    caplog.set_level(logging.DEBUG)
    secret = "dummy-secret"
    async with ScriptedModel(Failure(401)).serve() as url:
        client = Client(api_key=secret, base_url=url, headers={"x-gateway": secret})
        agent = Agent(MODEL, client=client)
        with pytest.raises(RequestRejected, match="Check the API key") as raised:
            await agent.run("go")
    shown = [client, client.settings, agent, traceback.format_exception(raised.value), caplog.text]
    assert secret not in repr(shown)


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"api_key": " "}, ValueError, "empty"),
        ({"api_key": b"secret"}, TypeError, "string"),
        ({"api_key": "secret\r\nx-other: 1"}, ValueError, "one line"),
        ({"api_key": "secret\u200b"}, ValueError, "ASCII"),
        ({"headers": [("a", "secret")]}, TypeError, "mapping"),
        ({"headers": {"a": None}}, TypeError, "strings"),
        ({"headers": {"a": "secret\nx-other: 1"}}, ValueError, "'a'.*one line"),
        ({"headers": {"a": "secret\0"}}, ValueError, "printable"),
        ({"headers": {"a: secret": "1"}}, ValueError, "name"),
        ({"headers": {"Content-Length": "1"}}, ValueError, "HTTP library"),
        ({"base_url": "localhost:8000"}, ValueError, "http://"),
        ({"base_url": "file:///secret"}, ValueError, "http://"),
        ({"base_url": "http://localhost:secret"}, ValueError, "host"),
        ({"base_url": "http://localhost/a\r\nb"}, ValueError, "control"),
        ({"base_url": "http://me:secret@localhost"}, ValueError, "password"),
        ({"base_url": "http://localhost?key=secret"}, ValueError, "query"),
    ],
)
def test_a_bad_setting_is_refused_without_being_quoted(settings, error, cause):
    with pytest.raises(error, match=cause) as raised:
        Client(**settings)
    assert "secret" not in str(raised.value)


async def test_no_request_has_the_key_the_headers_or_the_body_of_an_earlier_one():
    model = ScriptedModel("one", "two")
    async with model.serve() as url:
        first = Agent(MODEL, client=Client("dummy-ada", url, {"x-tenant": "ada"}))
        second = Agent(MODEL, client=Client(base_url=url, headers={"x-api-key": "dummy-bob"}))
        answers = [await first.run("I am ada. " * 100), await second.run("I am bob.")]
    assert [answer.text for answer in answers] == ["one", "two"]
    assert "dummy-ada" in str(model.headers[0])
    assert "dummy-ada" not in str(model.headers[1]) and "x-tenant" not in model.headers[1]
    assert "I am ada" not in str(model.requests[1])


async def test_the_connections_keep_no_context_variable_of_a_request():
    class Secret:
        pass

    secrets = weakref.WeakSet()
    variable = contextvars.ContextVar("secret")

    async def converse(url):
        variable.set(Secret())
        secrets.add(variable.get())
        await Agent(MODEL, client=Client("dummy", url)).run("go")

    async with ScriptedModel("one", "two").serve() as url:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(converse, url)
        await Agent(MODEL, client=Client("dummy", url)).run("go")
        await anyio.wait_all_tasks_blocked()
        gc.collect()
        assert not secrets


def test_a_request_needs_no_epoll(monkeypatch, anyio_backend):
    """gevent's patches take it out of `select`, even on Linux."""

    async def converse():
        async with ScriptedModel("one").serve() as url:
            monkeypatch.delattr("select.epoll", raising=False)
            return await Agent(MODEL, client=Client("dummy", url)).run("go")

    assert anyio.run(converse, backend=anyio_backend).text == "one"
