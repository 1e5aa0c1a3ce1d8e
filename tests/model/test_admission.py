"""At a rate limit turns wait, in an order that we choose. All of it runs in virtual time."""

import cProfile
import gc
import itertools
import random
import re
from collections import Counter

import anyio
import pytest
from support import MODEL, of_type, on_a_virtual_clock, said

from fanloop import Agent, Budget, Client, LimitReached, Limits, ModelUnavailable, Retry, RunError
from fanloop.testing import Failure, RateLimits, Reply, ScriptedModel, call


def prompt_of(request):
    return request["messages"][0]["content"][0]["text"]


async def read() -> str:
    return "word " * 2000


class Limited:
    """A metered model whose turns have `rounds` calls. `served` has each request's prompt."""

    def __init__(self, rounds=0, **limits):
        self.served = []
        self.ended = {}

        def respond(request):
            self.served.append(prompt_of(request)[:20])
            is_done = len(request["messages"]) > 2 * rounds
            return Reply("Done." if is_done else call("read"), first_token=1)

        self.model = ScriptedModel(respond=respond, rate_limits=RateLimits(**limits), record=False)
        self.agent = self.new_agent()

    def new_agent(self):
        return Agent(MODEL, tools=[read], client=self.model.client())

    async def run(self, prompt, agent=None, **settings):
        await (agent or self.agent).replace(**settings).run(prompt)
        self.ended[prompt[:20]] = anyio.current_time()

    async def flood(self, count, name="batch", agent=None, **settings):
        async def one(number):
            await self.run(f"{name} {number}", agent, **settings)

        async with anyio.create_task_group() as tasks:
            for number in range(count):
                tasks.start_soon(one, number)


@on_a_virtual_clock
async def test_below_the_limit_nothing_waits():
    api = Limited(rounds=2, requests=100, input_tokens=200_000, output_tokens=40_000)
    events = []
    api.agent = api.agent.replace(observers=[events.append])
    began = anyio.current_time()
    await api.flood(20)
    assert anyio.current_time() - began == pytest.approx(3)
    assert {event.queued for event in of_type(events, "round_finished")} == {0}


@on_a_virtual_clock
@pytest.mark.parametrize(
    ("limits", "ideal"), [({"requests": 30}, 180), ({"input_tokens": 30_000}, 340)]
)
async def test_a_flood_is_answered_at_the_limit_with_hardly_a_rejection(limits, ideal):
    api = Limited(rounds=2, **limits)
    await api.agent.run("learn")
    await anyio.sleep(60)
    began = anyio.current_time()
    await api.flood(40, retry=Retry(attempts=2))
    assert len(api.model.rejected) <= 2
    assert anyio.current_time() - began < ideal * 1.15


@on_a_virtual_clock
@pytest.mark.parametrize("headers", [True, False])
@pytest.mark.slow
async def test_clients_that_know_nothing_of_each_other_answer_every_turn(headers):
    api = Limited(rounds=2, input_tokens=20_000, headers=headers)
    async with anyio.create_task_group() as tasks:
        for name in "abc":
            tasks.start_soon(api.flood, 15, name, api.new_agent())
    assert len(api.ended) == 45


@on_a_virtual_clock
async def test_the_wait_is_a_part_of_its_own():
    api = Limited(requests=1)
    await api.agent.run("first")
    events = []
    await api.agent.run("second", on_event=events.append)
    [started] = of_type(events, "request_started")
    [round] = of_type(events, "round_finished")
    assert round.queued == started.queued > 0
    parts = round.queued + round.first_token + round.streaming + round.tool_wait
    assert parts == pytest.approx(round.duration)


@on_a_virtual_clock
async def test_only_a_budget_or_a_cancel_ends_the_wait_and_neither_holds_up_the_line():
    api = Limited(requests=1)
    await api.agent.run("first")
    with pytest.raises(LimitReached, match="seconds"):
        await api.run("budgeted", budget=Budget(seconds=5))
    with anyio.move_on_after(5):
        await api.run("cancelled")
    await api.flood(30)  # half an hour
    assert len(api.served) == 31 and not api.model.rejected


@on_a_virtual_clock
@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_higher_priority_goes_first_and_sub_agents_inherit_it(is_nested):
    api = Limited(requests=20)
    await api.agent.run("learn")
    urgent = api.agent
    if is_nested:
        lead = ScriptedModel(call("child", task="urgent"), "Done.")
        urgent = Agent(MODEL, tools=[urgent.as_tool("child", "Helps.")], client=lead.client())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(api.flood, 60)
        await anyio.sleep(30)
        began = anyio.current_time()
        await api.run("urgent", urgent, priority=1)
        assert anyio.current_time() - began == pytest.approx(1)


@on_a_virtual_clock
async def test_ordinary_work_leaves_room_for_urgent_work_in_another_process():
    api = Limited(requests=20)
    await api.agent.run("learn")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(api.flood, 60)
        await anyio.sleep(30)
        await api.run("urgent", api.new_agent(), priority=1)
    assert not api.model.rejected


@on_a_virtual_clock
async def test_tenants_share_by_tokens():
    api = Limited(input_tokens=20_000)
    await api.agent.run("learn")

    async def flood(tenant, words, count):
        async with anyio.create_task_group() as tasks:
            for number in range(count):
                prompt = f"{tenant} {number} " + "word " * words
                tasks.start_soon(api.agent.replace(tenant=tenant).run, prompt)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(flood, "large", 4000, 40)
        await anyio.sleep(20)
        api.served.clear()
        tasks.start_soon(flood, "small", 800, 80)
        await anyio.sleep(180)
        tasks.cancel_scope.cancel()
    counts = Counter(prompt.split()[0] for prompt in api.served)
    assert counts["small"] / counts["large"] == pytest.approx(5, rel=0.3)


@on_a_virtual_clock
async def test_the_oldest_turn_goes_first():
    api = Limited(rounds=3, requests=6)
    await api.agent.run("learn")
    async with anyio.create_task_group() as tasks:
        for name in "abcd":
            tasks.start_soon(api.run, name)
            await anyio.sleep(0.1)
    assert list(api.ended) == list("abcd")
    assert api.ended["b"] - api.ended["a"] > 25  # they did not take turns


@on_a_virtual_clock
async def test_many_tenants_do_not_let_each_others_caches_go_cold():
    api = Limited(rounds=3, requests=6)
    events = []
    await api.agent.run("learn")
    async with anyio.create_task_group() as tasks:
        for number in range(40):
            agent = api.agent.replace(tenant=str(number), observers=[events.append])
            tasks.start_soon(agent.run, f"turn {number}")
    assert not of_type(events, "cache_missed")


@on_a_virtual_clock
@pytest.mark.parametrize("headers", [True, False])
async def test_a_request_that_is_larger_than_the_bucket_holds_up_nobody_and_ends(headers):
    api = Limited(input_tokens=10_000, headers=headers)
    await api.agent.run("learn")

    async def too_large():
        with pytest.raises(ModelUnavailable, match="429"):
            await api.run("word " * 20_000)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(too_large)
        for _ in range(20):
            await anyio.sleep(5)
            began = anyio.current_time()
            await api.run("small")
            assert anyio.current_time() - began == pytest.approx(1)


async def test_one_keys_limit_holds_up_no_other_key():
    empty = {
        "anthropic-ratelimit-requests-limit": "1",
        "anthropic-ratelimit-requests-remaining": "0",
    }
    model = ScriptedModel(Failure(429, retry_after=50, headers=empty), "Served.")
    async with model.serve() as url, Agent(MODEL, client=Client("a", url)).stream("Go") as full:
        while (await anext(full)).type != "reply_discarded":
            pass
        assert (await Agent(MODEL, client=Client("b", url)).run("Go")).text == "Served."


@pytest.mark.parametrize("limit", ["0", "-1", "soon", "9" * 400])
async def test_headers_that_make_no_sense_are_ignored(limit):
    odd = {
        "anthropic-ratelimit-requests-limit": limit,
        "anthropic-ratelimit-requests-remaining": "0",
    }
    model = ScriptedModel(Failure(429, headers=odd), "Served.")
    agent = Agent(MODEL, client=model.client(), retry=Retry(first_delay=0))
    assert (await agent.run("Go")).text == "Served."


@on_a_virtual_clock
async def test_an_outage_ends_the_turns_that_wait_at_a_limit():
    down = anyio.current_time() + 30
    endings = Counter()

    def respond(request):
        return Failure(529) if anyio.current_time() > down else "Done."

    agent = Agent(
        MODEL, client=ScriptedModel(respond=respond, rate_limits=RateLimits(requests=10)).client()
    )
    await agent.run("learn")

    async def one():
        try:
            endings[(await agent.run("Go")).outcome] += 1
        except ModelUnavailable:
            endings["unavailable"] += 1

    async with anyio.create_task_group() as tasks:
        for _ in range(100):
            tasks.start_soon(one)
    assert endings["answered"] > 5 and endings["unavailable"] > 80
    assert anyio.current_time() - down < 15 * 60


@on_a_virtual_clock
@pytest.mark.parametrize("every", [4, 9])
async def test_errors_that_are_scattered_among_rejections_are_no_outage(every):
    lifts = anyio.current_time() + 400
    statuses = itertools.cycle([429] * (every - 1) + [500])
    answers = []

    def respond(request):
        if "learn" in said(request) or anyio.current_time() > lifts:
            return "Done."
        return Failure(next(statuses))

    async def one():
        answers.append((await agent.run("Go")).text)

    agent = Agent(MODEL, client=ScriptedModel(respond=respond).client())
    await agent.run("learn")
    async with anyio.create_task_group() as tasks:
        for _ in range(30):
            tasks.start_soon(one)
    assert answers == ["Done."] * 30


@on_a_virtual_clock
async def test_a_request_that_is_never_sent_uses_up_none_of_the_limit():
    costly = Reply("Done.", usage={"input_tokens": 10**6})
    model = ScriptedModel(respond=lambda _: costly, rate_limits=RateLimits(requests=1))
    agent = Agent(MODEL, client=model.client())
    await agent.run("learn")
    calls = ScriptedModel([call("child", task=str(number)) for number in range(30)])
    tools = [agent.as_tool("child", "Helps.")]
    lead = Agent(MODEL, tools=tools, client=calls.client(), budget=Budget(tokens=10**6))
    began = anyio.current_time()
    with pytest.raises(LimitReached):
        await lead.run("The first child spends the budget of all.")
    await agent.run("next")
    assert anyio.current_time() - began < 150


@on_a_virtual_clock
async def test_a_stream_that_waits_for_its_consumer_holds_up_no_request():
    long = Reply("word " * 1000, delta_size=1, delta_delay=0.001, usage={"output_tokens": 1})
    model = ScriptedModel(long, "Inner.", rate_limits=RateLimits(output_tokens=1000))
    agent = Agent(MODEL, client=model.client(), limits=Limits(event_buffer=8))
    async with agent.stream("Go") as run:
        while (await anext(run)).type != "text_delta":
            pass
        began = anyio.current_time()
        await agent.run("The consumer asks this.")
        assert anyio.current_time() - began < 1


@on_a_virtual_clock
@pytest.mark.parametrize(
    ("status", "system", "spread"),
    [(529, None, 30), (400, "Be exact. " * 500, 0)],
    ids=["an outage", "writers that fail"],
)
@pytest.mark.slow
async def test_the_work_of_admission_grows_in_proportion_to_a_crowd(status, system, spread):
    async def calls_for(count):
        model = ScriptedModel(respond=lambda _: Failure(status), record=False, strict=False)
        agent = Agent(MODEL, system=system, client=model.client(), retry=Retry(attempts=12))

        async def one(number):
            await anyio.sleep(spread * number / count)
            with pytest.raises(RunError):
                await agent.run("Go")

        with cProfile.Profile() as profile:
            async with anyio.create_task_group() as tasks:
                for number in range(count):
                    tasks.start_soon(one, number)
        return sum(
            each.callcount
            for each in profile.getstats()
            if re.search(r"_request.(admission|backoff)", str(each.code))
        )

    assert await calls_for(120) < 5 * await calls_for(30)


@on_a_virtual_clock
async def test_requests_that_gave_up_behind_more_urgent_ones_are_forgotten():
    api = Limited(requests=1)
    await api.agent.run("learn")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(api.agent.replace(priority=1).run, "urgent")
        tasks.start_soon(api.agent.run, "patient")
        for _ in range(200):
            with anyio.move_on_after(0.01):
                await api.agent.run("impatient")
        gc.collect()
        assert sum(type(each).__name__ == "Applicant" for each in gc.get_objects()) < 100
    assert api.served == ["learn", "urgent", "patient"]


@on_a_virtual_clock
async def test_rejections_that_have_nothing_to_do_with_load_slow_nobody_down():
    luck = random.Random(0)

    def respond(request):
        return Failure(429) if luck.random() < 0.15 else Reply("Done.", first_token=1)

    events = []
    agent = Agent(MODEL, client=ScriptedModel(respond=respond).client(), observers=[events.append])
    async with anyio.create_task_group() as tasks:
        for _ in range(300):
            tasks.start_soon(agent.run, "Go")
            await anyio.sleep(0.1)
    assert {event.queued for event in of_type(events, "request_started")} == {0}


@pytest.mark.parametrize(
    "settings", [{"priority": 0.5}, {"priority": 2**40}, {"tenant": 7}, {"tenant": ""}]
)
def test_a_wrong_priority_or_tenant_is_named(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        Agent(MODEL, **settings)
