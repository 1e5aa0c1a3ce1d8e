"""The scripted model accounts for the prompt cache by the documented rules."""

import anyio
import pytest
import trio.testing
from api_rules import (
    CACHE_CHANGES,
    HI,
    LONG,
    MARKER,
    assistant,
    cached,
    marked,
    request,
    result,
    use,
    user,
)
from support import on_a_virtual_clock, scripted

from fanloop.testing import Failure, Reply, ScriptedModel, call, text


def new_model(*steps, **options):
    return ScriptedModel(*steps, respond=lambda body: "Yes", **options)


async def usage(model, body):
    return (await model.client(max_retries=0).post("/v1/messages", body=body, cast_to=object))[
        "usage"
    ]


async def read(model, body):
    return (await usage(model, body))["cache_read_input_tokens"]


async def test_what_one_request_writes_the_next_reads_and_the_total_is_the_same():
    model = new_model()
    first = await usage(model, cached())
    second = await usage(model, cached())
    assert first["cache_read_input_tokens"] == second["cache_creation_input_tokens"] == 0
    assert first["cache_creation_input_tokens"] == second["cache_read_input_tokens"] > 6000
    total = (await usage(new_model(strict=False), cached()))["input_tokens"]
    assert (
        first["input_tokens"] == second["input_tokens"] == total - second["cache_read_input_tokens"]
    )
    assert first["input_tokens"] < 100


@pytest.mark.parametrize(("change", "levels"), CACHE_CHANGES)
async def test_a_change_voids_its_level_and_those_after_it(change, levels):
    model = new_model()
    written = (await usage(model, cached()))["cache_creation_input_tokens"]
    assert round(3 * await read(model, cached() | change) / written) == levels


@pytest.mark.parametrize(("blocks_after", "hits"), [(19, True), (20, False)])
async def test_a_marker_looks_at_twenty_blocks(blocks_after, hits):
    model = new_model()
    await usage(model, request(user(text(LONG) | MARKER)))
    later = request(user(LONG, *["x"] * (blocks_after - 1), marked()))
    assert bool(await read(model, later)) == hits


@pytest.mark.parametrize(
    ("path", "hits"),
    [("/v1/messages", True), ("/publishers/anthropic/models/claude-sonnet-5-6:rawPredict", False)],
)
async def test_a_run_of_calls_or_results_is_one_position_only_on_the_claude_api(path, hits):
    client = new_model().client()
    first = user(text(LONG) | MARKER)
    calls = assistant(*(use(f"c{n}") for n in range(30)))
    results = user(*(result(f"c{n}") for n in range(30)), marked())
    await client.post(path, body=request(first), cast_to=object)
    reply = await client.post(path, body=request(user(LONG), calls, results), cast_to=object)
    assert bool(reply["usage"]["cache_read_input_tokens"]) == hits


async def test_another_beta_voids_the_messages():
    model = new_model()
    written = (await usage(model, cached()))["cache_creation_input_tokens"]
    reply = await model.client().messages.create(**cached(), extra_headers={"anthropic-beta": "a"})
    assert round(3 * reply.usage.cache_read_input_tokens / written) == 2


async def test_a_read_renews_the_entries_along_its_prefix():
    model = new_model()
    short = request(user(text(LONG) | MARKER))
    await usage(model, request(user(text(LONG) | MARKER, marked())))
    model.advance(200)
    await usage(model, request(user(LONG, marked())))
    model.advance(200)
    assert await read(model, short) > 0


@on_a_virtual_clock
async def test_a_lifetime_runs_from_the_start_of_the_request():
    model = new_model(Reply("Yes", first_token=200))
    await usage(model, cached())
    await anyio.sleep(101)
    assert await read(model, cached()) == 0


@on_a_virtual_clock
async def test_only_uncached_input_delays_the_first_token():
    model = new_model(Reply("Yes", first_token=1), prefill=lambda uncached: uncached / 1000)
    start = anyio.current_time()
    first = await usage(model, cached())
    second = await usage(model, cached())
    uncached = first["input_tokens"] + first["cache_creation_input_tokens"] + second["input_tokens"]
    assert anyio.current_time() - start == pytest.approx(1 + uncached / 1000)


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_a_refresh_keeps_the_cache_warm_and_uses_no_step(max_tokens):
    model = ScriptedModel("Yes")
    refresh = cached() | {"max_tokens": max_tokens, "thinking": {"type": "adaptive"}}
    reply = await model.client().post("/v1/messages", body=refresh, cast_to=object)
    assert reply["stop_reason"] == "max_tokens"
    assert len(reply["content"]) == reply["usage"]["output_tokens"] == max_tokens
    written = reply["usage"]["cache_creation_input_tokens"]

    real = refresh | {"max_tokens": 100}
    for body in (refresh, real, refresh):
        model.advance(290)
        assert await read(model, body) == written > 0
    assert (model.requests, model.refreshes) == ([real], [refresh] * 3)
    assert model.totals["refreshes"] == 3
    assert model.totals["cache_read_input_tokens"] == 3 * written


async def test_entries_are_only_where_markers_stood():
    model = new_model()
    assert (await usage(model, request(user(LONG))))["cache_creation_input_tokens"] == 0
    await usage(model, request(user(LONG, marked())))
    assert await read(model, request(user(text(LONG) | MARKER))) == 0
    assert await read(model, request(user(LONG))) == 0


async def test_the_top_level_marker_follows_the_end():
    model = new_model()
    first = await usage(model, request({"role": "user", "content": LONG}, **MARKER))
    second = await usage(model, request(user(LONG), assistant("Yes"), HI, **MARKER))
    assert second["cache_read_input_tokens"] == first["cache_creation_input_tokens"] > 0
    assert second["cache_creation_input_tokens"] > 0


async def test_the_order_of_keys_in_a_calls_input_counts():
    def history(**input):
        result = {"type": "tool_result", "tool_use_id": "a"}
        return request(
            user(LONG), assistant(call("f", **input) | {"id": "a"}), user(result), **MARKER
        )

    model = new_model()
    await usage(model, history(a=1, b=2))
    assert await read(model, history(b=2, a=1)) == 0


@pytest.mark.parametrize(
    ("name", "minimum"),
    [("claude-sonnet-5-6", 512), ("claude-sonnet-5", 1024), ("claude-haiku-4-5-20251001", 4096)],
)
async def test_a_short_prefix_is_not_cached(name, minimum):
    for tokens in (minimum - 30, minimum):
        body = request(user(text("word" * tokens) | MARKER, LONG), model=name)
        written = (await usage(new_model(), body))["cache_creation_input_tokens"]
        assert bool(written) == (tokens == minimum)


@pytest.mark.parametrize(("ttl", "seconds"), [("5m", 300), ("1h", 3600)])
async def test_an_entry_lives_on_from_its_last_use(ttl, seconds):
    model = new_model()
    body = request(user(LONG, marked(ttl)))
    first = await usage(model, body)
    written = first["cache_creation"][f"ephemeral_{ttl}_input_tokens"]
    for pause, expected in ((seconds - 10, written), (seconds - 10, written), (seconds, 0)):
        model.advance(pause)
        assert await read(model, body) == expected


def test_an_entry_is_there_from_the_first_token_and_outlives_an_event_loop():
    model = ScriptedModel(respond=lambda body: Reply("Yes", first_token=5))
    client = model.client()
    reads = []

    async def ask(delay):
        await anyio.sleep(delay)
        reply = await client.post("/v1/messages", body=cached(), cast_to=object)
        reads.append(bool(reply["usage"]["cache_read_input_tokens"]))

    async def main():
        # A client's first request uses a thread, during which the virtual clock would jump.
        await client.messages.create(**request())
        async with anyio.create_task_group() as tasks:
            for delay in (0, 4, 6, 400):
                tasks.start_soon(ask, delay)

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    model.advance(5)
    trio.run(ask, 0, clock=trio.testing.MockClock(autojump_threshold=0))
    assert reads == [False, False, True, False, True]


async def test_a_failure_writes_nothing_and_scripted_counts_win():
    model = new_model(Failure(400), "Yes", Reply("Yes", usage={"input_tokens": 7}))
    with pytest.raises(Exception, match="Scripted"):
        await usage(model, cached())
    assert await read(model, cached()) == 0
    counts = await usage(model, cached())
    assert (counts["input_tokens"], counts["cache_read_input_tokens"]) == (7, 0)


async def test_an_agents_rounds_read_all_that_came_before():
    def page() -> str:
        """Read a page."""
        return LONG

    agent, _ = scripted([call("page")] * 15, call("page"), "Done.", tools=[page], system=LONG)
    events = []
    await agent.run("Read.", on_event=events.append)
    first, second, third = [event.usage for event in events if event.type == "request_finished"]
    assert second.cache_read_input_tokens == first.cache_creation_input_tokens > 0
    assert third.cache_read_input_tokens == (
        second.cache_read_input_tokens + second.cache_creation_input_tokens
    )
