"""Under random limits, loads and cancellations, no turn starves and nothing stays held."""

import random

import anyio
import pytest
from support import MODEL, on_a_virtual_clock

from fanloop import Agent
from fanloop.testing import Failure, RateLimits, Reply, ScriptedModel, call

READINGS = ("headers", "count_rejections", "overdraw", "estimate_cached", "per_second")


@on_a_virtual_clock
@pytest.mark.parametrize("seed", [*range(4), 8, 39, 54])
async def test_every_turn_that_is_not_cancelled_is_answered(seed, monkeypatch):
    monkeypatch.setattr(random, "uniform", random.Random(seed).uniform)  # the jitter of retries
    luck = random.Random(seed)
    limits = RateLimits(
        requests=luck.choice([5, 60, 1000]),
        input_tokens=luck.choice([8000, 40_000]),
        output_tokens=luck.choice([1000, 20_000]),
        ramp=luck.choice([None, None, 0.5]),
        **{reading: luck.random() < 0.5 for reading in READINGS},
    )

    def respond(request):
        if luck.random() < 0.05:
            return Failure(luck.choice([429, 500, 529]))
        content = call("work") if len(request["messages"]) == 1 else "Done."
        usage = {"output_tokens": luck.randrange(1, 300)}
        return Reply(content, first_token=luck.uniform(0, 3), usage=usage)

    async def work() -> str:
        await anyio.sleep(luck.choice([0, 1, 20]))
        return "word " * luck.randrange(1000)

    model = ScriptedModel(respond=respond, rate_limits=limits, record=False)
    clients = [model.client() for _ in range(luck.randint(1, 3))]
    if limits.count_rejections and not limits.headers:
        del clients[1:]  # one could starve another, which would see only a limit that never lifts
    agent = Agent(MODEL, system="Be exact. " * 500, tools=[work])
    for client in clients:  # a key that has never been served is given up sooner
        await agent.replace(client=client).run("Go")
        await anyio.sleep(60)

    async def turn():
        await anyio.sleep(luck.choice([0, luck.uniform(0, 60)]))
        settings = {"priority": luck.randint(-1, 1), "tenant": luck.choice("abc")}
        with anyio.move_on_after(luck.choice([None, None, luck.uniform(0, 90)])):
            await agent.replace(client=luck.choice(clients), **settings).run("Go")

    with anyio.fail_after(3 * 3600):
        async with anyio.create_task_group() as tasks:
            for _ in range(25):
                tasks.start_soon(turn)

    await anyio.sleep(900)
    assert model.open_responses == 0
    for client in clients:
        events = []
        await agent.replace(client=client).run("Go", on_event=events.append)
        assert next(e for e in events if e.type == "request_started").queued == 0
