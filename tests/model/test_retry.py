"""One retry policy: backoff, `retry-after`, what runs learn from each other, and fallback models."""

import random
import socket
from collections import Counter
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from itertools import groupby, pairwise

import anyio
import pytest
import trio
from rig import assert_paired, both_transports, rig
from support import MODEL, QUICK, of_type
from trio.testing import MockClock

from fanloop import Agent, Conversation, ModelUnavailable, RequestRejected, Retry
from fanloop.testing import Failure, Fault, Reply, ScriptedModel, call, thinking


def always(step):
    return ScriptedModel(respond=lambda request: step)


def on_a_virtual_clock(model, work, *args, **settings):
    """What `work(agent, *args)` gave, and after how long. Only trio can skip the default settings' minutes."""

    async def main():
        client = model.client()
        # A client's first request waits for a thread, which the clock would take for silence.
        await client.messages.count_tokens(model=MODEL, messages=[])
        clock.autojump_threshold = 0
        return await work(Agent(MODEL, client=client, **settings), *args)

    clock = MockClock()
    return trio.run(main, clock=clock), clock.current_time()


async def many(agent, count):
    """How each of `count` runs at once ended."""
    endings = Counter()

    async def one():
        try:
            endings[(await agent.run("go")).text] += 1
        except ModelUnavailable:
            endings["unavailable"] += 1

    async with anyio.create_task_group() as tasks:
        for _ in range(count):
            tasks.start_soon(one)
    return endings


async def first_delay(failure, transport, **settings):
    async with (
        rig(failure, transport=transport, retry=Retry(**settings)) as (agent, _),
        agent.stream("go") as run,
    ):
        async for event in run:
            if event.type == "reply_discarded":
                return event.retry_in


@both_transports
async def test_every_passing_failure_is_retried(transport):
    failures = [Fault.CUT]  # first, since on a pooled connection libcurl itself sends again
    failures += [Failure(status) for status in (408, 409, 429, 500, 502, 503, 504, 529)]
    failures += [Reply(Failure(status)) for status in (429, 500, 504, 529)]
    failures += [
        Failure(400, headers={"x-should-retry": "true"}),
        b"<html>Bad gateway</html>",
    ]
    retry, events = Retry(attempts=len(failures) + 1, first_delay=0.001, max_delay=0.002), []
    async with rig(*failures, "done", transport=transport, retry=retry) as (agent, _):
        assert (await agent.run("go", on_event=events.append)).text == "done"
    assert [event.attempt for event in of_type(events, "request_started")] == list(
        range(1, len(failures) + 2)
    )
    assert_paired(events)


@both_transports
@pytest.mark.parametrize("mid_stream", [False, True])
@pytest.mark.parametrize("status", [400, 401, 402, 403, 404])
async def test_a_lasting_failure_is_not_retried_and_names_its_cause(status, mid_stream, transport):
    failure = Failure(status, message="the cause")
    model = always(Reply("Hm", failure) if mid_stream else failure)
    retry = Retry(fallback_models=["spare"])
    async with rig(model=model, transport=transport, retry=retry) as (agent, _):
        with pytest.raises(RequestRejected, match=f"{status}.*the cause") as raised:
            await agent.run("go")
    assert (raised.value.status, len(model.requests)) == (status, 1)


@both_transports
async def test_the_server_may_forbid_a_retry(transport):
    async with rig(Failure(500, headers={"x-should-retry": "false"}), transport=transport) as (
        agent,
        _,
    ):
        with pytest.raises(RequestRejected, match="500"):
            await agent.run("go")


@both_transports
@pytest.mark.parametrize(
    "failure", [Failure(429, retry_after=0.001), Failure(529), Fault.CUT], ids=["429", "529", "cut"]
)
async def test_there_is_one_retry_layer(failure, transport):
    async with rig(model=always(failure), transport=transport) as (agent, model):
        with pytest.raises(ModelUnavailable) as raised:
            await agent.run("go")
    assert len(model.requests) == raised.value.result.usage.requests == QUICK.attempts


async def test_there_is_one_retry_layer_through_a_client_with_middleware():
    async def passes(request, call_next):
        return await call_next(request)

    model = always(Failure(529))
    with pytest.raises(ModelUnavailable):
        await Agent(
            MODEL, client=model.client(max_retries=5, middleware=[passes]), retry=QUICK
        ).run("go")
    assert len(model.requests) == QUICK.attempts


@both_transports
@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"retry-after": "20"}, 20, 30),
        ({"Retry-After-Ms": "20000", "retry-after": "1"}, 20, 30),
        ({"retry-after": "3000"}, 60, 60),
        *[
            ({"retry-after": odd}, 0.1, 0.25)
            for odd in ("0", "-5", "nan", "soon", "Thu, 01 Jan 1970 00:00:00 GMT")
        ],
    ],
    ids=["seconds", "ms", "under an hour", "zero", "negative", "nan", "word", "past"],
)
async def test_retry_after_is_obeyed_up_to_a_cap(headers, least, most, transport):
    assert least <= await first_delay(Failure(429, headers=headers), transport) <= most


@both_transports
@pytest.mark.parametrize("form", ["seconds", "date"])
async def test_a_retry_after_of_hours_ends_the_run_or_takes_the_fallback_at_once(form, transport):
    tomorrow = format_datetime(datetime.now(UTC) + timedelta(days=1), usegmt=True)
    failure = Failure(429, headers={"retry-after": "86400" if form == "seconds" else tomorrow})
    model = ScriptedModel(respond=lambda request: failure if request["model"] == MODEL else "spare")
    async with rig(model=model, transport=transport, retry=Retry()) as (agent, _):
        with pytest.raises(ModelUnavailable, match="24 hours") as raised:
            await agent.run("go")
        spared = await agent.replace(retry=Retry(fallback_models=["second"])).run("go")
    assert raised.value.retry_after == pytest.approx(86400, rel=0.01)
    assert (spared.text, len(model.requests)) == ("spare", 3)


def test_backoff_grows_to_its_cap_with_jitter_and_is_really_waited():
    def gaps():
        times = []
        on_a_virtual_clock(
            ScriptedModel(
                respond=lambda request: times.append(trio.current_time()) or Failure(500)
            ),
            many,
            1,
        )
        return [later - earlier for earlier, later in pairwise(times)]

    assert gaps() != gaps()
    for gap, ceiling in zip(gaps(), [0.25, 0.5, 1, 2, 4, *[8] * 22], strict=True):
        assert ceiling / 2 <= gap <= ceiling


async def test_a_server_that_is_not_there_is_named_without_the_key(monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-secret")
        with pytest.raises(ModelUnavailable, match="connection") as raised:
            await Agent(MODEL, retry=Retry(attempts=2, first_delay=0.001)).run("go")
    assert "dummy-secret" not in f"{raised.value} {raised.value.__cause__!r}"


async def test_a_redirect_to_another_server_is_followed_without_the_key(monkeypatch):
    elsewhere = ScriptedModel("done")
    async with elsewhere.serve() as there:
        model = ScriptedModel(Failure(307, headers={"location": f"{there}/v1/messages"}))
        async with model.serve() as here:
            monkeypatch.setenv("ANTHROPIC_BASE_URL", here)
            monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy-secret")
            assert (await Agent(MODEL).run("go")).text == "done"
    assert elsewhere.requests == model.requests
    assert "dummy-secret" in str(model.headers)
    assert "dummy-secret" not in str(elsewhere.headers)


@both_transports
@pytest.mark.slow
async def test_200_runs_against_five_at_a_time_all_finish_without_a_storm(transport):
    model = ScriptedModel(
        respond=lambda request: Reply("done", first_token=0.02), max_concurrent=5, retry_after=0.05
    )
    async with rig(model=model, transport=transport, retry=Retry(), rejects=True) as (agent, _):
        assert await many(agent, 200) == {"done": 200}
    # The first wave is sent before anybody can know better.
    assert len(model.requests) == 200 and len(model.rejected) < 300


@pytest.mark.parametrize(("seconds", "retry_after"), [(0.5, 1), (10, 0), (10, 1), (30, 1)])
@pytest.mark.slow
def test_the_same_holds_at_real_speeds(seconds, retry_after):
    def respond(request):
        return Reply("done", first_token=seconds * luck.uniform(0.5, 1.5))

    luck, model = (
        random.Random(0),
        ScriptedModel(respond=respond, max_concurrent=5, retry_after=retry_after),
    )
    endings, took = on_a_virtual_clock(model, many, 200)
    assert endings == {"done": 200}
    assert len(model.rejected) < 400
    assert took < 2 * (200 * seconds / 5)


async def test_a_new_run_does_not_wait_out_the_retry_after_of_another():
    async with (
        rig(Failure(429, retry_after=60), "same client") as (agent, model),
        agent.stream("first") as first,
    ):
        while (await anext(first)).type != "reply_discarded":
            pass
        assert (await agent.run("second")).text == "same client"
        assert len(model.requests) == 2


def test_runs_cancelled_in_the_queue_hold_nobody_up():
    first_request = trio.Event()
    release = trio.Event()

    def respond(request):
        first_request.set()
        return Reply(release.wait, "done")

    model = ScriptedModel(respond=respond, max_concurrent=1, retry_after=0.01)

    async def work(agent):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(many, agent, 20)
            await first_request.wait()
            await anyio.sleep(0.05)  # long enough for the retries to have used up their tokens
            assert len(model.rejected) >= 19
            tasks.cancel_scope.cancel()
        release.set()
        assert await many(agent, 20) == {"done": 20}

    on_a_virtual_clock(model, work, retry=QUICK)
    assert not model.open_responses


def test_in_an_outage_every_run_ends_and_the_client_recovers_after_it():
    step = Failure(529)
    model = ScriptedModel(respond=lambda request: step)
    retry = Retry(attempts=8, first_delay=0.001, max_delay=0.002)

    async def work(agent):
        nonlocal step
        assert await many(agent, 100) == {"unavailable": 100}
        assert len(model.requests) < 100 * retry.attempts / 2
        step = "done"
        assert await many(agent, 100) == {"done": 100}

    on_a_virtual_clock(model, work, retry=retry)
    assert not (model.open_responses or model.rejected)


async def test_real_connections_recover_after_an_outage():
    step = Failure(529)
    model = ScriptedModel(respond=lambda request: step)
    retry = Retry(attempts=8, first_delay=0.001, max_delay=0.002)
    async with rig(model=model, transport="loopback", retry=retry) as (agent, _):
        assert await many(agent, 100) == {"unavailable": 100}
        step = "done"
        assert await many(agent, 100) == {"done": 100}


@pytest.mark.parametrize(
    "failure",
    [Failure(529), Failure(429, retry_after=30), Reply(Failure(529))],
    ids=["529", "429", "mid-stream"],
)
def test_an_outage_ends_100_runs_about_as_soon_as_one_and_without_a_storm(failure):
    _, alone = on_a_virtual_clock(always(failure), many, 1)
    endings, together = on_a_virtual_clock(model := always(failure), many, 100)
    assert endings == {"unavailable": 100}
    assert together < 5 * alone
    assert len(model.requests) < 400


@pytest.mark.parametrize("failure", [Failure(500), Failure(529), Reply(Failure(529)), Fault.CUT])
def test_two_minutes_of_outage_are_ridden_out_without_a_storm_and_recovery_is_prompt(failure):
    def respond(request):
        is_down = 1 <= trio.current_time() < 116
        return failure if is_down else Reply("done", first_token=0.5)

    async def crowd(agent):
        await agent.run("before")
        await trio.sleep_until(1)
        return await many(agent, 100)

    model = ScriptedModel(respond=respond)
    endings, took = on_a_virtual_clock(model, crowd)
    assert endings == {"done": 100}
    assert took < 116 + 8
    assert len(model.requests) < 400


def test_a_run_begun_after_an_outage_does_not_queue_behind_its_victims():
    async def work(agent):
        async with trio.open_nursery() as tasks:
            tasks.start_soon(many, agent, 30)
            await trio.sleep(30)
            await agent.run("go")
            return trio.current_time()

    model = ScriptedModel(respond=lambda _: Failure(529) if trio.current_time() < 30 else "done")
    assert on_a_virtual_clock(model, work)[0] == 30


@pytest.mark.parametrize("fallback_models", [(), ["second"]])
@pytest.mark.parametrize("stumbles", [0, 1])
def test_one_tenants_rejections_cost_another_nothing(stumbles, fallback_models):
    own_failures = [Failure(500)] * stumbles

    def respond(request):
        if request["messages"][0]["content"][0]["text"] == "go":
            return Failure(429, retry_after=1)
        return own_failures.pop() if own_failures else Reply(request["model"], first_token=0.3)

    async def work(agent):
        async with trio.open_nursery() as tasks:
            tasks.start_soon(many, agent, 12)
            await trio.sleep(10)
            return (await agent.run("healthy")).text, trio.current_time() - 10

    retry = Retry(fallback_models=fallback_models)
    (served_by, took), _ = on_a_virtual_clock(ScriptedModel(respond=respond), work, retry=retry)
    assert served_by == MODEL
    assert took < 0.31 + 0.25 * stumbles


@pytest.mark.parametrize(("retry", "requests"), [(Retry(), 8), (Retry(attempts=12), 12)])
def test_billed_replies_that_break_are_not_retried_for_two_minutes(retry, requests):
    model = always(Reply("Hm", Fault.CUT, usage={"input_tokens": 150_000}))
    assert on_a_virtual_clock(model, many, 1, retry=retry)[0] == {"unavailable": 1}
    assert len(model.requests) == requests


def test_an_address_that_only_hangs_up_is_given_a_few_seconds():
    async def one_run(agent):
        with pytest.raises(ModelUnavailable, match="never answered"):
            await agent.run("go")

    assert on_a_virtual_clock(always(Fault.CUT), one_run)[1] < 8


def test_an_outage_that_one_run_would_outlast_loses_none_of_100():
    model = ScriptedModel(
        respond=lambda request: Failure(529) if trio.current_time() < 10 else "done"
    )
    assert on_a_virtual_clock(model, many, 100)[0] == {"done": 100}


def test_a_server_that_turns_away_one_request_in_five_loses_no_run_and_serves_them_together():
    luck = random.Random(0)
    model = ScriptedModel(
        respond=lambda _: Failure(529) if luck.random() < 0.2 else Reply("done", first_token=5)
    )
    endings, took = on_a_virtual_clock(model, many, 100)
    assert endings == {"done": 100}
    assert took < 60


def falling_back(*models):
    return Retry(first_delay=0.001, max_delay=0.002, fallback_models=models)


@both_transports
@pytest.mark.parametrize(
    "failure", [Failure(529), Reply("Hm", Failure(529)), Fault.CUT], ids=["529", "mid", "cut"]
)
async def test_fallback_models_take_over_in_order_and_the_next_run_starts_afresh(
    failure, transport
):
    paid, down, events = [], {MODEL, "second"}, []

    async def pay() -> None:
        paid.append(1)

    def respond(request):
        if request["model"] in down:
            return failure
        return [thinking("Hm."), call("pay")] if len(request["messages"]) == 1 else request["model"]

    model, retry = ScriptedModel(respond=respond), falling_back("second", "third")
    async with rig(model=model, tools=[pay], retry=retry, transport=transport) as (agent, _):
        result = await agent.run("go", on_event=events.append)
        down.clear()
        assert (await agent.run("again", conversation=result.conversation)).text == MODEL
    assert (result.text, paid) == ("third", [1])
    assert [name for name, _ in groupby(each["model"] for each in model.requests)] == [
        MODEL,
        "second",
        "third",
        MODEL,
    ]
    assert_paired(events)


async def test_one_overload_is_no_reason_to_fall_back():
    async with rig(Failure(529), "done", retry=falling_back("second")) as (agent, model):
        await agent.run("go")
    assert [request["model"] for request in model.requests] == [MODEL, MODEL]


async def test_when_every_model_is_down_the_run_can_be_resumed_later():
    step, conversation = Failure(529), Conversation()
    async with rig(
        model=ScriptedModel(respond=lambda request: step), retry=falling_back("second")
    ) as (agent, _):
        with pytest.raises(ModelUnavailable, match="529"):
            await agent.run("go", conversation=conversation)
        step = "done"
        assert (await agent.run(conversation=conversation)).text == "done"


def test_200_runs_fall_back_without_each_trying_the_overloaded_model_in_full():
    model = ScriptedModel(
        respond=lambda request: Failure(529) if request["model"] == MODEL else "done"
    )
    endings, _ = on_a_virtual_clock(model, many, 200, retry=Retry(fallback_models=["second"]))
    assert endings == {"done": 200}
    assert not model.rejected
    assert Counter(request["model"] for request in model.requests)[MODEL] < 400


@pytest.mark.parametrize(
    "failure", [Failure(529), Failure(429, retry_after=30)], ids=["529", "429"]
)
def test_runs_fall_back_at_once_while_the_model_is_known_to_be_down_and_return_when_it_is_up(
    failure,
):
    def respond(request):
        return (
            failure if request["model"] == MODEL and trio.current_time() < 300 else request["model"]
        )

    async def a_run_every_ten_seconds(agent):
        served = []
        while (began := trio.current_time()) < 400:
            served.append((began, (await agent.run("go")).text, trio.current_time() - began))
            await trio.sleep(10)
        return served

    retry = Retry(fallback_models=["second"])
    served, _ = on_a_virtual_clock(
        ScriptedModel(respond=respond), a_run_every_ten_seconds, retry=retry
    )
    assert max(took for _, _, took in served[1:]) < 2
    assert {model for began, model, _ in served if began > 350} == {MODEL}
