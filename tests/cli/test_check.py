"""`fanloop check`, against the scripted model and against endpoints that misbehave."""

import base64
import itertools
import json
import os
import re
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from check_support import gateway, obey, when, without
from cli_support import assert_inert, fanloop

from fanloop import Usage
from fanloop.lowlevel import list_price
from fanloop.testing import Failure, Fault, RateLimits, Reply, call, thinking

FEATURES = [
    "replies",
    "limit headers",
    "cache",
    "keeping it warm",
    "tool rounds",
    "threads",
    "thinking",
    "background calls",
    "typed output",
]
LIMITS = RateLimits(requests=4000, input_tokens=2_000_000, output_tokens=400_000)
KEY = "sk-ant-api03-Zq7wXv2LmN8pRt4YbC6d"
WITHOUT = "does without"


@pytest.fixture
def endpoint(serve, monkeypatch):
    """Serves a model that does as it is asked, behind a gateway if there is an edit to make."""
    with ExitStack() as stack:

        def endpoint(*steps, edit=None, edit_response=None, **options):
            model = serve(*steps, **{"respond": obey, "rate_limits": LIMITS, **options})
            if edit or edit_response:
                upstream = os.environ["ANTHROPIC_BASE_URL"]
                proxy = gateway(upstream, edit or without(), edit_response or str)
                monkeypatch.setenv("ANTHROPIC_BASE_URL", stack.enter_context(proxy))
            return model

        yield endpoint


def check(*args):
    """The exit code, the report, and the verdicts that are not "works"."""
    code, out, err = fanloop("check", "--json", *args)
    assert out, err
    report = json.loads(out)
    assert list(report["features"]) == FEATURES
    verdicts = {name: each["verdict"] for name, each in report["features"].items()}
    return code, report, {name: each for name, each in verdicts.items() if each != "works"}


def billed(model):
    return Usage(**{name: model.totals[name] for name in vars(Usage()) if name != "requests"})


def test_everything_works_on_the_scripted_model(endpoint):
    model = endpoint()
    code, out, err = fanloop("check")
    assert (code, err) == (0, "")
    assert out.splitlines()[1] == "It will spend at most $0.08 at list prices."
    assert re.findall(r"^(\w[\w ]+?) +works ", out, re.MULTILINE) == FEATURES
    assert "4,000 requests" in out
    assert f"for {billed(model).total_tokens:,} tokens in 15 requests." in out
    assert model.rejected == []
    assert [each["max_tokens"] for each in model.refreshes] == [0]
    assert [each["thread"]["type"] for each in model.requests if "thread" in each] == [
        "create",
        "continue",
    ]
    assert '"status": "running"' in json.dumps(model.requests)


@pytest.mark.parametrize(
    ("name", "lacks"),
    [
        ("claude-opus-5-6", {}),
        ("claude-haiku-5-5", {}),
        ("claude-haiku-4-5", {"background calls": WITHOUT}),
        ("claude-opus-4-6", {"background calls": WITHOUT}),
    ],
)
def test_other_models_fit_the_limit_with_their_own_least_prefix(endpoint, name, lacks):
    model = endpoint()
    code, report, verdicts = check("--model", name)
    assert (code, verdicts) == (0, lacks)
    assert report["spent"] == pytest.approx(list_price(name, billed(model)))


def test_a_gateways_name_for_a_model_that_needs_a_long_prefix(endpoint):
    endpoint(edit=lambda body: body | {"model": "claude-haiku-4-5"})
    code, report, verdicts = check("--model", "house-model")
    assert (code, verdicts) == (0, {"background calls": WITHOUT})
    assert (report["unit"], report["limit"]) == ("tokens", 50_000)


# Verdicts


def refusing(is_refused, status=400, message=None):
    return lambda body: Failure(status, message=message) if is_refused(body) else body


def is_refresh(body):
    return body["max_tokens"] == 0


def thinking_type(body):
    return body.get("thinking", {}).get("type")


def emptying(is_emptied):
    """An edit that loses the content of some results."""

    def edit(body):
        for message in body["messages"]:
            for block in message["content"]:
                if block["type"] == "tool_result" and is_emptied(block):
                    block["content"] = "Done."
        return body

    return edit


def on_many_accounts(is_moved):
    """An edit after which a request finds nothing in the cache."""
    numbers = itertools.count()

    def edit(body):
        is_cache_trial = "Cache test" in json.dumps(body)
        return body | {"system": str(next(numbers))} if is_cache_trial and is_moved(body) else body

    return edit


def losing_input(body):
    is_due = len(body["messages"]) == 1 and "lockers 1 and 2" in json.dumps(body)
    return call("look_up") if is_due else obey(body)


def waiting_at_once(body):
    is_due = len(body["messages"]) == 1 and "locker 1, once" in json.dumps(body)
    return [call("look_up", locker=1), call("wait")] if is_due else obey(body)


BAD_SIGNATURE = "messages.1.content.0: Invalid `signature` in `thinking` block"
NO_CACHE = {"cache": WITHOUT, "keeping it warm": WITHOUT}
CASES = {
    "no limit headers": ({"rate_limits": None}, {"limit headers": WITHOUT}, "probes for the rate"),
    "markers are dropped": ({"edit": without("cache_control")}, NO_CACHE, "full price"),
    "the cache is never read": (
        {"edit": on_many_accounts(lambda body: True)},
        {"cache": "failed", "keeping it warm": "unsettled"},
        "never read",
    ),
    "the cache misses once": (
        {"edit": on_many_accounts(lambda body: len(body["messages"]) == 3)},
        {},
        "A later request read",
    ),
    "a refresh is refused": (
        {"edit": refusing(is_refresh)},
        {"keeping it warm": WITHOUT},
        "refuses max_tokens 0",
    ),
    "a refresh breaks": (
        {"edit": refusing(is_refresh, 500)},
        {"keeping it warm": "failed"},
        "HTTP 500",
    ),
    "a refresh misses": (
        {"edit": on_many_accounts(is_refresh)},
        {"keeping it warm": "failed"},
        "missed the cache",
    ),
    "a refresh draws a reply": (
        {"edit": lambda body: body | {"max_tokens": body["max_tokens"] or 4096}},
        {"keeping it warm": "failed"},
        "pays for a reply",
    ),
    "tools are dropped": (
        {"edit": without("tools")},
        {"tool rounds": "failed", "thinking": "unsettled", "background calls": "unsettled"},
        "drops tools",
    ),
    "the model makes no call": (
        {"respond": when("lockers 1 and 2", "No.")},
        {"tool rounds": "unsettled"},
        "did not call it",
    ),
    "input is lost": (
        {"respond": losing_input},
        {"tool rounds": "failed"},
        "empty or broken",
    ),
    "calls are lost": (
        {"respond": when("lockers 1 and 2", Reply("Looking.", stop_reason="tool_use"))},
        {"tool rounds": "failed"},
        "held none",
    ),
    "results are dropped": (
        {"edit": emptying(lambda block: "status" not in block)},
        {"tool rounds": "failed"},
        "drops the result",
    ),
    "the model ignores a result": (
        {"respond": when("lockers 1 and 2", "No idea.", after=1)},
        {"tool rounds": "unsettled"},
        "did not repeat its code",
    ),
    "the model calls for ever": (
        {"respond": when("lockers 1 and 2", call("look_up", locker=1))},
        {"tool rounds": "unsettled"},
        "went on for too long",
    ),
    "the model declines": (
        {"respond": when("lockers 1 and 2", Reply("No.", stop_reason="refusal"))},
        {"tool rounds": "unsettled"},
        "declined",
    ),
    "threads are refused": ({"threads": False}, {"threads": WITHOUT}, "refuses threads"),
    "threads are ignored": ({"edit": without("thread")}, {"threads": WITHOUT}, "ignores threads"),
    "threads break": (
        {"edit": refusing(lambda body: "thread" in body, 403)},
        {"threads": "failed"},
        "RequestRejected",
    ),
    "the model forgets": (
        {"respond": when("What is my locker", "No idea.")},
        {"threads": "unsettled"},
        "counted the thread's history",
    ),
    "thinking is ignored": ({"edit": without("thinking")}, {"thinking": WITHOUT}, "no thinking"),
    "thinking is refused": ({"edit": refusing(thinking_type)}, {"thinking": "failed"}, "Both"),
    "signatures are damaged": (
        {"edit": refusing(lambda body: '"signature"' in json.dumps(body), message=BAD_SIGNATURE)},
        {"thinking": WITHOUT},
        "refuses its own thinking",
    ),
    "the model does not think": (
        {"respond": when("remainder", "Six.")},
        {"thinking": "unsettled"},
        "did not think",
    ),
    "the model only thinks": (
        {"respond": when("remainder", [thinking("Hm."), "Six."])},
        {"thinking": "unsettled"},
        "none went back",
    ),
    "async tools are refused": ({"async_tools": False}, {"background calls": WITHOUT}, "holds"),
    "async tools are ignored": ({"async_tools": "ignored"}, {"background calls": WITHOUT}, "holds"),
    "the model waits in the reply that calls": (
        {"respond": waiting_at_once},
        {"background calls": "unsettled"},
        "no result was late",
    ),
    "late results are dropped": (
        {
            "edit": emptying(lambda block: block.get("status") == "completed"),
            "respond": when("Done.", "No idea."),
        },
        {"background calls": "failed"},
        "drops the late result",
    ),
    "the format is ignored": (
        {"edit": without("output_config")},
        {"typed output": WITHOUT},
        "asks for a repair",
    ),
    "no repair helps": (
        {"respond": when("6 times 7", "It is 42.")},
        {"typed output": "failed"},
        "InvalidOutput",
    ),
    "the format is refused": (
        {"edit": refusing(lambda body: "output_config" in body, message="No such field")},
        {"typed output": "failed"},
        "No such field",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_misbehaving_endpoint_or_model_gets_its_verdict(endpoint, case):
    options, expected, words = CASES[case]
    endpoint(**options)
    code, report, verdicts = check()
    assert verdicts == expected
    assert words in json.dumps(report["features"])
    found = set(verdicts.values())
    assert code == (16 if "failed" in found else 17 if "unsettled" in found else 0)


def test_an_older_model_thinks_with_a_budget(endpoint):
    endpoint(edit=refusing(lambda body: thinking_type(body) == "adaptive"))
    _, report, verdicts = check("--model", "claude-sonnet-4-5")
    assert "thinking" not in verdicts
    assert "type enabled" in report["features"]["thinking"]["detail"]


@pytest.mark.slow
def test_an_endpoint_that_hangs_on_a_feature_fails_it_and_is_then_left_alone(endpoint):
    endpoint(respond=when("Padding", Fault.SILENCE))
    code, report, verdicts = check("--timeout", "1.5", "--max-usd", "1")
    assert (code, verdicts["cache"], verdicts["tool rounds"]) == (16, "failed", "failed")
    assert "raise --timeout" in report["features"]["cache"]["detail"]
    assert report["features"]["typed output"]["detail"].startswith("Not tried")
    assert report["unreported_at_most"] > 0


def test_a_passing_overload_fails_nothing(endpoint):
    endpoint(Failure(529))
    assert check()[::2] == (0, {})


@pytest.mark.slow
def test_a_refresh_that_meets_a_rate_limit_is_waited_for(endpoint):
    refreshes = itertools.count()
    endpoint(edit=refusing(lambda body: is_refresh(body) and next(refreshes) == 0, 429))
    assert check()[::2] == (0, {})


@pytest.mark.slow
def test_a_lasting_overload_says_nothing_against_a_feature(endpoint):
    endpoint(edit=refusing(lambda body: is_refresh(body) or "output_config" in body, 529))
    code, report, verdicts = check("--timeout", "2")
    assert (code, verdicts) == (17, {"keeping it warm": "unsettled", "typed output": "unsettled"})
    assert "too busy" in report["features"]["typed output"]["detail"]


# The limit


def using(tokens, body):
    """As `obey`, with a reply that counts so many tokens."""
    step = obey(body)
    parts = step if isinstance(step, list) else [step]
    return Reply(*parts, usage={"output_tokens": tokens})


@pytest.mark.parametrize("limit", [0.02, 0.03, 0.045, 0.06])
def test_the_bill_stays_within_the_limit_however_long_the_replies(endpoint, limit):
    model = endpoint(respond=lambda body: using(body["max_tokens"], body))
    code, report, _ = check("--max-usd", str(limit))
    assert code == 17
    assert "Raise --max-usd" in json.dumps(report)
    assert limit / 3 < list_price("claude-sonnet-5-6", billed(model)) <= limit


@pytest.mark.parametrize("name", ["claude-sonnet-5-6", "claude-fable-5-2", "claude-haiku-5-5"])
def test_the_limit_has_room_for_thinking_long_tool_prompts_and_more_tokens_a_word(endpoint, name):
    def respond(body):
        return using(700 if body.get("thinking") and len(body["messages"]) == 1 else 300, body)

    def lengthen(body):
        for each in body.get("tools", [])[:1]:
            each["description"] += " and so on" * 200 * len(body["tools"])
        return body

    def count_more(text):
        return re.sub(r'(?<=input_tokens":) ?\d+', lambda count: str(int(count[0]) * 7 // 5), text)

    endpoint(respond=respond, edit=lengthen, edit_response=count_more)
    assert check("--model", name)[::2] == (0, {})


def test_replies_without_counts_are_charged_at_their_worst(endpoint):
    model = endpoint(edit_response=lambda text: re.sub(r'(_tokens": ?)\d+', r"\g<1>0", text))
    _, report, verdicts = check("--model", "house-model")
    assert verdicts["replies"] == WITHOUT
    assert report["spent"] == 0
    assert billed(model).total_tokens < report["unreported_at_most"] <= 50_000


def test_a_broken_reply_is_not_retried_beyond_the_limit(endpoint):
    model = endpoint(respond=lambda body: Reply("O", Fault.CUT))
    code, _, err = fanloop("check", "--max-usd", "0.015")
    assert (code, len(model.requests)) == (17, 1)
    assert "could have gone over the limit" in err


def test_a_request_whose_connection_is_dropped_counts_towards_the_limit(endpoint):
    requests = itertools.count()

    def hang_up_at_first(text):
        return None if next(requests) == 1 else text

    model = endpoint(edit_response=hang_up_at_first)
    _, report, _ = check()
    bill = list_price("claude-sonnet-5-6", billed(model))
    assert report["spent"] < bill <= report["spent"] + report["unreported_at_most"]


def test_a_clients_middleware_sends_no_requests_of_its_own(endpoint):
    model = endpoint()
    Path("own.py").write_text(
        "from anthropic import AsyncAnthropic, BetaAutoResumeMiddleware\n"
        "async def sign(request, call_next):\n"
        "    return await call_next(request.copy(headers={**request.headers, 'x-sign': 'a'}))\n"
        "client = AsyncAnthropic(middleware=[BetaAutoResumeMiddleware(max_resumes=3), sign])\n"
    )
    assert check("--client", "own:client")[::2] == (0, {})
    assert not any("resumption" in each for each in model.requests)
    assert all("x-sign" in each for each in model.headers)


def test_the_limit_is_stated_first_and_nothing_is_sent_if_nothing_fits(endpoint):
    model = endpoint()
    code, out, _ = fanloop("check", "--max-usd", "0.001")
    assert (code, model.requests) == (17, [])
    assert "at most $0.001 " in out


# The endpoint


def test_a_wrong_key_fails_once(endpoint, monkeypatch):
    model = endpoint(respond=lambda body: Failure(401, message=f"No key like {KEY[::-1]}"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    code, _, err = fanloop("check")
    assert (code, len(model.requests)) == (9, 1)
    assert err == (
        "fanloop: Nothing could be checked. "
        "The endpoint refused the credentials (401). Check the API key.\n"
    )


def test_a_dead_endpoint_fails_once(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        code, out, err = fanloop("check", "--base-url", url)
    assert code == 8
    assert "replies" not in out
    assert err.count("\n") == 1
    assert "Check the base URL" in err


def test_only_the_client_and_the_model_of_an_agent_are_used(endpoint, monkeypatch):
    model = endpoint()
    url = os.environ["ANTHROPIC_BASE_URL"]
    Path("shop.py").write_text(
        "from fanloop import Agent, Client\n"
        "from kit import delete\n"
        f"client = Client(api_key='own-key', base_url={url!r})\n"
        "agent = Agent('claude-opus-5-6', client=client, system='Private.', tools=[delete])\n"
    )
    assert check("--agent", "shop:agent")[::2] == (0, {})
    assert {each["model"] for each in model.requests} == {"claude-opus-5-6"}
    assert {each["authorization"] for each in model.headers} == {"Bearer own-key"}
    assert not re.search("Private|delete", json.dumps(model.requests))


CLOUDS = {
    "Bedrock": (
        "aws_region='us-east-1', aws_access_key='AKIADUMMY', aws_secret_key='dummy'",
        "us.anthropic.claude-sonnet-5-6",
        {"threads": WITHOUT, "background calls": WITHOUT},
    ),
    "Vertex": (
        "region='global', project_id='p', access_token='dummy'",
        "claude-sonnet-5-6",
        {"threads": WITHOUT},
    ),
}


@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_clouds_client(endpoint, cloud, no_blocking_calls):
    no_blocking_calls.deactivate()  # botocore reads its stream's schema from disk
    settings, name, lacks = CLOUDS[cloud]
    endpoint()
    url = os.environ["ANTHROPIC_BASE_URL"]
    Path("cloud.py").write_text(
        f"import anthropic\nclient = anthropic.AsyncAnthropic{cloud}(base_url={url!r}, {settings})"
    )
    assert check("--client", "cloud:client", "--model", name)[::2] == (0, lacks)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--agent", "kit:a", "--base-url", "http://127.0.0.1"], "Give only one"),
        (["--client", "kit:delete"], "--client takes a fanloop.Client"),
        (["--max-usd", "nan"], "--max-usd takes"),
        (["--timeout", "0"], "--timeout takes"),
        (["--model", "house-model", "--max-usd", "1"], "no price is known"),
    ],
)
def test_bad_options_send_nothing(endpoint, args, words):
    model = endpoint()
    code, _, err = fanloop("check", *args)
    assert (code, model.requests) == (2, [])
    assert words in err


# Secrets

SECRETS = [KEY, "blue team", "hunter2", "sesame"]
ECHO = (
    f"Bad\x1b[2J request: {KEY}, {KEY[:-4]}, sk-...{KEY[-4:]}, {KEY.encode().hex()}, "
    f"{base64.b64encode(KEY.encode()).decode()}, x-team=blue team, blue%20team, "
    "me:hunter2, ?pass=sesame, Bearer fresh"
)
CLIENTS = {
    "the environment": "Client()",
    "Client": f"Client(api_key={KEY!r}, headers={{'x-team': 'blue team', 'a': 'hunter2', "
    "'b': 'sesame'})",
    "the SDK": f"AsyncAnthropic(api_key={KEY!r}, default_headers={{'x-team': 'blue team'}}, "
    "base_url=URL.replace('//', '//me:hunter2@'), default_query={'pass': 'sesame'})",
}


@pytest.mark.parametrize("options", [[], ["--json"]])
@pytest.mark.parametrize("words", ["", "6 times 7"], ids=["at once", "later"])
@pytest.mark.parametrize("source", CLIENTS)
def test_no_secret_that_a_server_echoes_is_shown(endpoint, monkeypatch, source, words, options):
    endpoint(respond=when(words, Failure(403, message=ECHO)))
    url = os.environ["ANTHROPIC_BASE_URL"]
    if source == "the environment":
        monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "x-team: blue team\nb: sesame")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url.replace("//", "//me:hunter2@"))
    Path("own.py").write_text(
        "from anthropic import AsyncAnthropic\nfrom fanloop import Client\n"
        f"URL = {url!r}\nclient = {CLIENTS[source]}"
    )
    _, out, err = fanloop("check", "--client", "own:client", *options)
    shown = " ".join((out + err).split())
    assert "request: ***" in shown
    assert "Bearer ***" in shown
    assert_inert(out + err)
    for secret in [*SECRETS, "blue%20", KEY[13:19], KEY[-4:], KEY.encode().hex()[:12], "c2stYW50"]:
        assert secret not in shown


@pytest.mark.parametrize(
    "spelling", ["me:hunter2@{host}/?key=sesame", "{host}/t42sesame", "{host}/?key=hunter2@sesame"]
)
def test_of_a_url_only_the_host_is_shown(endpoint, monkeypatch, spelling):
    endpoint(edit=lambda body: Failure(404, message=f"No route for {spelling.format(host='')}"))
    host = os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://{spelling.format(host=host)}")
    _, out, err = fanloop("check")
    assert "No route for" in err
    assert not re.search("hunter2|sesame", out + err)
