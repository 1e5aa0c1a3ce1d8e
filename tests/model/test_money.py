"""Requests are priced as they are billed, and the budget is checked before every attempt."""

import errno

import genai_prices
import pytest
from support import of_type, scripted

from fanloop import Budget, LimitReached
from fanloop._request.pricing import _flat_rates, _load, price
from fanloop.testing import Failure, Fault, Reply, call

OPUS = "claude-opus-5"  # $5 and $25 for a million tokens
FABLE = "claude-fable-5"  # $10 and $50
TOKENS = {"input_tokens": 100_000, "output_tokens": 10_000}  # $0.75 on Opus


def fell_back(declined_output=None):
    """A usage that Opus served, after Fable declined or, with `None`, by sticky routing."""
    iterations = [{"type": "fallback_message", "model": OPUS, **TOKENS}]
    if declined_output is not None:
        declined = {"type": "message", "model": FABLE, **TOKENS, "output_tokens": declined_output}
        iterations.insert(0, declined)
    return {**TOKENS, "iterations": iterations}


@pytest.mark.parametrize(
    ("model", "usage", "fields", "dollars"),
    [
        (OPUS, TOKENS, {}, 0.75),
        (OPUS, TOKENS, {"speed": "fast"}, 1.5),
        (OPUS, {**TOKENS, "speed": "fast"}, {}, 1.5),
        (OPUS, {**TOKENS, "speed": "standard"}, {"speed": "fast"}, 0.75),
        (OPUS, TOKENS, {"inference_geo": "us"}, 0.825),
        (OPUS, {**TOKENS, "inference_geo": "us", "speed": "fast"}, {}, 1.65),
        (OPUS, {"cache_read_input_tokens": 1_000_000}, {"speed": "fast"}, 1),
        (OPUS, {**TOKENS, "server_tool_use": {"web_search_requests": 10}}, {"speed": "fast"}, 1.6),
        (OPUS, {**TOKENS, "iterations": [{"type": "message", **TOKENS}]}, {}, 0.75),
        (OPUS, {**TOKENS, "iterations": [{"type": "compaction", **TOKENS}]}, {}, 1.5),
        (FABLE, fell_back(), {}, 0.75),
        (FABLE, fell_back(), {"fallbacks": [{"model": OPUS, "speed": "fast"}]}, 1.5),
        (FABLE, fell_back(declined_output=0), {}, 0.75),
        (FABLE, fell_back(declined_output=2000), {}, 0.75 + 1.1),
    ],
)
def test_the_price_is_the_bill(model, usage, fields, dollars):
    assert price(model, usage, fields) == pytest.approx(dollars)


@pytest.mark.parametrize(("category", "dollars"), [("bio", 1), ("cyber", 0), (None, 0)])
def test_a_refusal_before_any_output_is_billed_by_its_category(category, dollars):
    handed_over = price(FABLE, fell_back(declined_output=0), handovers=[category])
    assert handed_over == pytest.approx(0.75 + dollars)
    assert price(FABLE, {"input_tokens": 100_000}, refusal={"category": category}) == dollars


async def look() -> str:
    return "Nothing."


@pytest.mark.parametrize(
    ("usage", "params", "spent", "tokens"),
    [
        (fell_back(), {}, "0.7500", 110_000),
        (fell_back(declined_output=2000), {"inference_geo": "us"}, "2.0350", 212_000),
    ],
    ids=["sticky", "mid-reply"],
)
async def test_a_run_is_charged_that_price_and_those_tokens(usage, params, spent, tokens):
    reply = Reply(call("look"), usage=usage)
    agent, _ = scripted(reply, tools=[look], params=params, budget=Budget(usd=0.01))
    with pytest.raises(LimitReached, match=spent) as raised:
        await agent.run("go")
    assert raised.value.result.usage.total_tokens == tokens


@pytest.mark.parametrize("is_loaded", [False, True])
async def test_a_failure_to_price_ends_no_run_and_is_not_kept(is_loaded, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    agent, _ = scripted(respond=lambda request: "done")
    await agent.run("go")
    _flat_rates.cache_clear()
    if not is_loaded:
        _load.cache_clear()
    events = []
    with monkeypatch.context() as patch:
        patch.setattr(genai_prices, "calc_price", fail)
        assert (await agent.run("go", on_event=events.append)).text == "done"
    await agent.run("go", on_event=events.append)
    unpriced, priced = of_type(events, "request_finished")
    assert unpriced.usd is None and priced.usd > 0


@pytest.mark.parametrize("budget", [Budget(usd=0.25), Budget(tokens=100_000)])
async def test_the_budget_stops_the_retries(budget):
    cut = Reply("Hm", Fault.CUT, usage={"input_tokens": 150_000})
    agent, model = scripted(respond=lambda request: cut, budget=budget)
    events = []
    with pytest.raises(LimitReached):
        await agent.run("go", on_event=events.append)
    assert len(model.requests) == 1
    assert [event.retry_in for event in events if event.type == "reply_discarded"] == [None]


async def test_the_last_answer_is_retried_outside_the_budget():
    cut = Reply("Hm", Fault.CUT, usage={"input_tokens": 150_000})
    budget = Budget(tokens=100_000, last_answer=True)
    agent, _ = scripted(cut, Failure(529), "So far.", budget=budget)
    with pytest.raises(LimitReached) as raised:
        await agent.run("go")
    assert (raised.value.result.text, raised.value.result.last_answer) == ("So far.", True)
