"""A cassette records real runs, here of a scripted model, and replays them strictly."""

import json

import anyio
import pytest
import trio.testing
from cache_support import MANUAL, with_a_long_call
from support import MODEL, QUICK, of_type, on_a_virtual_clock, scripted

from fanloop import Agent, Client, ModelUnavailable, RequestRejected, Retry, ToolError, tool
from fanloop.testing import (
    Cassette,
    CassetteMismatch,
    Failure,
    Fault,
    Reply,
    ScriptedModel,
    call,
    thinking,
    within,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "tape.json"


def forecaster(*steps, celsius=4, doc="The weather.", **settings):
    def weather(city: str) -> str:
        return f"{'It is mild. ' * 30}{celsius} C"

    return scripted(*steps, tools=[tool(weather, description=doc)], **settings)


async def record_forecast(path):
    agent, _ = forecaster([thinking("Hm."), call("weather", city="Tromsø")], "It is cold. ❄")
    async with Cassette(path):
        return await agent.run("How warm is it?")


async def test_a_replay_gives_the_same_run_and_reaches_no_model(path):
    recorded = await record_forecast(path)
    agent, model = forecaster()
    async with Cassette(path):
        replayed = await agent.run("How warm is it?")
    assert replayed.conversation.messages == recorded.conversation.messages
    assert (replayed.text, replayed.usage) == ("It is cold. ❄", recorded.usage)
    assert model.requests == model.rejected == []
    with pytest.raises(RequestRejected, match="script has run out"):
        await agent.run("After the block, it is live again.")


async def test_it_decorates_a_test(path):
    await record_forecast(path)

    @Cassette(path)
    async def test(prompt):
        return (await forecaster()[0].run(prompt)).text

    assert await test("How warm is it?") == await test("How warm is it?") == "It is cold. ❄"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_it_decorates_a_sync_test_and_keeps_the_file_beside_it(backend, tmp_path, monkeypatch):
    monkeypatch.setitem(globals(), "__file__", str(tmp_path / "tests" / "test_it.py"))

    @Cassette("tape.json")
    def test(agent, prompt):
        return anyio.run(agent.run, prompt, backend=backend).text

    assert test(forecaster("Cold.")[0], "How warm is it?") == "Cold."
    assert (tmp_path / "tests" / "tape.json").exists()
    monkeypatch.chdir(tmp_path)
    assert test(forecaster()[0], "How warm is it?") == "Cold."
    with pytest.raises(CassetteMismatch):
        test(forecaster()[0], "How cold is it?")


def test_a_block_that_covers_no_run_records_nothing(path):
    with pytest.raises(RuntimeError, match="No request was made"), Cassette(path):
        pass
    assert not path.exists()


async def test_an_error_says_that_the_cassette_was_missing(path):
    with pytest.raises(RequestRejected) as raised:
        async with Cassette(path):
            await forecaster(Failure(401))[0].run("How warm is it?")
    assert raised.value.__notes__ == [f"There is no cassette {path}, so these runs were live."]


@pytest.mark.parametrize(
    ("prompt", "change", "lines"),
    [
        ("How cold is it?", {}, ["messages.0.content.0.text", "- 'How warm", "+ 'How cold"]),
        (None, {"doc": "The sky."}, ["tools.weather.description", "+ 'The sky.'"]),
        (None, {"system": "Be brief."}, ["system", "Be brief."]),
        (None, {"max_tokens": 5}, ["max_tokens", "- 32000", "+ 5"]),
        (
            None,
            {"celsius": 5},
            ["number 2", "messages.2.content.0.content", "- ...'", "mild. 5 C'"],
        ),
    ],
)
async def test_a_change_fails_with_a_short_diff(path, prompt, change, lines):
    await record_forecast(path)
    with pytest.raises(CassetteMismatch) as raised:
        async with Cassette(path):
            await forecaster(**change)[0].run(prompt or "How warm is it?")
    message = str(raised.value)
    assert all(line in message for line in lines), message
    assert len(message.splitlines()) <= 5


async def test_a_request_too_many_or_too_few_fails(path):
    await record_forecast(path)
    agent, _ = forecaster()
    with pytest.raises(CassetteMismatch, match="2 of the 2 requests"):
        async with Cassette(path):
            pass
    with pytest.raises(CassetteMismatch, match="after all 2"):
        async with Cassette(path):
            await agent.run("How warm is it?")
            await agent.run("How warm is it?")


def team(*, first, respond=None, system="Help."):
    """A lead with two sub-agents on one task. The one named `first` goes first."""
    went = anyio.Event()
    helper, model = scripted(respond=respond, system=system)

    async def delegate(name: str) -> str:
        if name != first:
            await went.wait()
        try:
            return (await helper.run("The same task")).text
        finally:
            went.set()

    steps = [[call("delegate", name="a"), call("delegate", name="b")], "Done."] if respond else []
    return scripted(*steps, tools=[delegate])[0], model


async def test_sub_agents_come_in_any_order_and_their_mismatch_is_not_lost(path):
    answers = iter(["One", "Two"])
    async with Cassette(path):
        recorded = await team(first="a", respond=lambda body: next(answers))[0].run("Go.")
    lead, helpers_model = team(first="b")
    async with Cassette(path):
        replayed = await lead.run("Go.")
    assert replayed.conversation.messages == recorded.conversation.messages
    assert helpers_model.rejected == []
    with pytest.raises(CassetteMismatch, match=r"system\.0\.text"):
        async with Cassette(path):
            await team(first="a", system="Hinder.")[0].run("Go.")


@pytest.mark.parametrize(
    ("run_tools", "expected"), [("all", ["look", "pay"]), ("read_only", ["look"]), ("none", [])]
)
async def test_recorded_results_stand_in_for_the_tools_that_may_not_run(path, run_tools, expected):
    ran = []

    @tool(read_only=True)
    async def look() -> list:
        ran.append("look")
        return [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]

    def pay() -> str:
        ran.append("pay")
        raise ToolError("No funds.")

    def lead(*steps):
        client = ScriptedModel(*steps).client()
        clerk = Agent(MODEL, client=client, tools=[pay]).as_tool("clerk", "Pays.")
        return Agent(MODEL, client=client, tools=[look, clerk])

    async with Cassette(path):
        await lead(call("look"), call("clerk", task="Pay."), call("pay"), "No.", "Done.").run("Go.")
    ran.clear()
    async with Cassette(path, run_tools=run_tools):
        assert (await lead().run("Go.")).text == "Done."
    assert ran == expected


async def test_the_file_holds_no_credential(path):
    servers = [
        {"type": "url", "name": "s", "url": "https://a.example", "authorization_token": "hush"}
    ]
    model = ScriptedModel("Hi", Failure(401, message="Bad key: hush"))
    async with model.serve() as url:
        client = Client(api_key="hush", base_url=f"{url}/hush", headers={"x-team": "hush"})
        agent = Agent(MODEL, client=client, params={"mcp_servers": servers})
        for _ in range(2):
            async with Cassette(path):
                assert (await agent.run("Hi")).text == "Hi"
                with pytest.raises(RequestRejected, match="401"):
                    await agent.run("Again")
    assert "hush" in str(model.headers) and len(model.requests) == 2
    assert "hush" not in await anyio.Path(path).read_text()


async def test_the_failures_that_shape_a_run_are_replayed_and_mended_ones_left_out(path):
    @tool(background_after=60)
    async def build() -> str:
        return "Built."

    model = ScriptedModel(
        Failure(529), Reply("Hm", Fault.CUT), call("build"), "Done.", async_tools=False
    )
    agent = Agent(MODEL, client=model.client(), tools=[build], retry=QUICK)
    requests = []
    for _ in range(3):
        async with Cassette(path):
            requests.append((await agent.run("Go.")).usage.requests)
    assert requests == [5, 4, 4]


async def test_a_reply_that_was_given_up_stalls_again(path):
    agent, _ = scripted(within("Well", Fault.SILENCE, after=1))
    for _ in range(2):
        async with Cassette(path), agent.stream("Go.") as run:
            async for event in run:
                if event.type == "text_delta":
                    await anyio.wait_all_tasks_blocked()
                    run.cancel()
        assert run.result.outcome == "cancelled"


async def test_the_file_grows_in_step_with_the_run(path):
    agent, _ = forecaster(*[call("weather", city="Oslo")] * 20, "Cold.")
    for _ in range(2):
        async with Cassette(path):
            await agent.run("A unique prompt.")
    assert (await anyio.Path(path).read_text()).count("A unique prompt.") == 1


def test_a_paced_replay_takes_the_recorded_time_for_any_number_at_once(path):
    trio.run(record_forecast, path)
    tape = json.loads(path.read_text())
    for exchange in tape["exchanges"]:
        exchange["chunks"][-1][0] = 30
    [weather] = tape["calls"].values()
    weather["seconds"] = 7
    path.write_text(json.dumps(tape))
    cassette = Cassette(path, paced=True, run_tools="none")
    agent, _ = forecaster()
    durations = []

    @cassette
    async def converse():
        began = trio.current_time()
        await agent.run("How warm is it?")
        durations.append(round(trio.current_time() - began))

    async def main():
        await cassette.load()
        async with Cassette(path):
            await agent.run("How warm is it?")  # The virtual clock would jump during its imports.
        clock.autojump_threshold = 0.01
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(converse)

    clock = trio.testing.MockClock()
    trio.run(main, clock=clock)
    assert durations == [67] * 3


async def test_a_failed_block_saves_nothing_and_a_bad_file_is_named(path):
    with pytest.raises(RequestRejected):
        async with Cassette(path):
            await scripted(Failure(401))[0].run("Hi")
    with pytest.raises(FileNotFoundError):
        async with Cassette(path, record=False):
            pass
    await record_forecast(path)
    good = await anyio.Path(path).read_text()
    for text in ("", good[:-20], good.replace('"version": 1', '"version": 2'), "[]"):
        await anyio.Path(path).write_text(text)
        with pytest.raises(ValueError, match=r"tape\.json cannot be read"):
            async with Cassette(path):
                pass


@on_a_virtual_clock
async def test_a_long_call_is_recorded_and_replayed_without_a_refresh(path):
    for _ in ("record", "replay"):
        agent, model = with_a_long_call()
        seen = []
        with Cassette(path):
            assert (await agent.run("Build.", on_event=seen.append)).text == "Done."
        assert model.refreshes == of_type(seen, "cache_refreshed") == []
    assert model.requests == []


def rejecting(failure, times):
    """A model that gives `failure` so many times, except as "spare"."""
    failures = [failure] * times
    return ScriptedModel(
        respond=lambda body: failures.pop() if failures and body["model"] == MODEL else "Done."
    )


@on_a_virtual_clock
@pytest.mark.parametrize(
    ("retry_after", "times", "answered_by"),
    [(1, 3, MODEL), (7200, 1, "spare"), (1, 10_000, "spare"), (None, 10_000, "spare")],
)
async def test_a_run_that_met_a_rate_limit_replays(path, retry_after, times, answered_by):
    empty = {
        "anthropic-ratelimit-requests-limit": "60",
        "anthropic-ratelimit-requests-remaining": "0",
    }
    failure = Failure(429, retry_after=retry_after, headers=empty if retry_after else None)
    for model in (rejecting(failure, times), ScriptedModel()):
        agent = Agent(MODEL, client=model.client(), retry=Retry(fallback_models=["spare"]))
        seen = []
        with Cassette(path):
            await agent.run("Go.", on_event=seen.append)
        assert of_type(seen, "request_started")[-1].model == answered_by


async def test_a_replayed_error_says_how_long_the_server_asked_to_wait(path):
    for steps in ([Failure(429, retry_after=7200)], []):
        async with Cassette(path):
            with pytest.raises(ModelUnavailable, match="a wait of 2 hours"):
                await scripted(*steps)[0].run("Go.")


@on_a_virtual_clock
async def test_in_a_paced_replay_siblings_wait_for_the_first_response_to_begin(path):
    helper, _ = scripted("One.", "Two.", system=MANUAL)
    calls = [call("helper", task=task) for task in "ab"]
    agent, _ = scripted(calls, "Done.", tools=[helper.as_tool("helper", "Helps.")])
    with Cassette(path):
        await agent.run("Go.")
    tape = json.loads(path.read_text())
    for exchange in tape["exchanges"]:
        exchange["chunks"] = [(2, text) for _, text in exchange["chunks"]]
    path.write_text(json.dumps(tape))
    began = anyio.current_time()
    with Cassette(path, paced=True):
        await agent.run("Go.")
    assert anyio.current_time() - began == pytest.approx(4 * 2)
