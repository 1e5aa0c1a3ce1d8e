"""`run_sync` and `stream_sync`, called from threads of this process."""

import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import anyio
import pytest
import structlog
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import get_current_span
from support import MODEL, contents, of_type, scripted

from fanloop import (
    Agent,
    Budget,
    Context,
    Conversation,
    Decision,
    LimitReached,
    Limits,
    RequestRejected,
    StoreError,
    sync,
    tool,
)
from fanloop.testing import Failure, RateLimits, ScriptedModel, call, check_request
from fanloop_tools.mcp import Server

PATIENCE = 20


class Stop(BaseException):
    pass


class Endless:
    """A tool that never ends by itself, and needs the event loop to clean up."""

    def __init__(self):
        self.began = threading.Event()
        self.cleaned_up = threading.Event()

        async def endless() -> str:
            self.began.set()
            try:
                await anyio.sleep_forever()
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.sleep(0.02)
                self.cleaned_up.set()

        self.tool = tool(endless)


def test_a_run_calls_its_tools_with_deps_and_goes_on_in_its_conversation():
    def double(ctx: Context[int]) -> int:
        return ctx.deps * 2

    agent, model = scripted(call("double"), "It is 42.", "Again.", tools=[double])
    result = agent.run_sync("Go", deps=21)
    assert (result.output, contents(model.requests[1])) == ("It is 42.", ["42"])
    assert agent.run_sync("More", conversation=result.conversation, deps=0).text == "Again."
    assert len(result.conversation.messages) == 6


@pytest.mark.parametrize("on_event", [None, lambda event: None])
def test_errors_arrive_as_themselves(on_event):
    async def broken(request, next):
        raise ZeroDivisionError

    agent, _ = scripted(Failure(400), "Fine.")
    with pytest.raises(RequestRejected) as raised:
        agent.run_sync("Go", on_event=on_event)
    assert raised.value.result.outcome == "failed"
    with pytest.raises(ZeroDivisionError):
        agent.replace(model_middleware=[broken]).run_sync("Go", on_event=on_event)
    with pytest.raises(ValueError, match="nothing to run"):
        agent.run_sync(on_event=on_event)
    assert agent.run_sync("Go", on_event=on_event).text == "Fine."


def test_context_variables_reach_both_kinds_of_tool():
    user = contextvars.ContextVar("user")
    seen = []

    def plain() -> None:
        bound = structlog.contextvars.get_contextvars()
        seen.append((user.get(), bound["request"], get_current_span()))

    async def awaited() -> None:
        plain()

    agent, _ = scripted([call("plain"), call("awaited")], "Done.", tools=[plain, awaited])
    user.set("ada")
    with (
        structlog.contextvars.bound_contextvars(request=7),
        TracerProvider().get_tracer("test").start_as_current_span("view") as span,
    ):
        agent.run_sync("Go")
    assert seen == [("ada", 7, span)] * 2


def test_on_event_runs_in_the_callers_thread_and_ahead_of_each_side_effect():
    log = []
    threads = set()

    def on_event(event):
        threads.add(threading.current_thread())
        for _ in range(5):
            sync.call(anyio.sleep, 0)  # the run has every chance to get ahead
        log.append(event.type)

    async def pay() -> None:
        log.append("paid")

    script = [["Paying.", call("pay")], "Done."] * 2
    agent, _ = scripted(*script, tools=[pay])
    agent.run_sync("Go", on_event=on_event)
    waited_for = log.copy()
    log.clear()
    sync.call(agent.run, "Go", on_event=lambda event: log.append(event.type))
    assert threads == {threading.current_thread()}
    assert waited_for.index("paid") > waited_for.index("text_delta")
    assert sorted(waited_for) == sorted(log)


def test_on_event_can_be_async():
    seen = []

    async def on_event(event):
        await anyio.sleep(0)
        seen.append(event.type)

    scripted("Hi.")[0].run_sync("Go", on_event=on_event)
    assert (seen[0], seen[-1]) == ("run_started", "run_finished")


@pytest.mark.parametrize(
    ("error", "raised", "last"),
    [
        (KeyError, KeyError, "tool_started"),
        (StopIteration, RuntimeError, "tool_started"),
        (Stop, Stop, "run_finished"),
    ],
)
def test_an_exception_in_on_event_ends_the_run_after_its_clean_up(error, raised, last):
    endless = Endless()
    seen = []

    def on_event(event):
        seen.append(event.type)
        if event.type == "tool_started":
            assert endless.began.wait(PATIENCE)
            raise error

    agent, _ = scripted(call("endless"), tools=[endless.tool])
    conversation = Conversation()
    with pytest.raises(raised):
        agent.run_sync("Go", conversation=conversation, on_event=on_event)
    assert endless.cleaned_up.is_set()
    assert (conversation.status, seen[-1]) == ("cancelled", last)


def test_a_stream_has_every_event_in_order_and_its_text():
    words = "word " * 3000
    agent, _ = scripted(words, ["One.", call("missing")], "Two.")
    with agent.stream_sync("Go") as run:
        events = list(run)
    assert [event.seq for event in events] == list(range(len(events)))
    assert "".join(event.text for event in of_type(events, "text_delta")) == words
    assert list(run) == []
    with agent.stream_sync("Go") as run:
        assert "".join(run.text_stream) == "One.\n\nTwo."
    assert run.result.text == "Two."


def test_a_stream_raises_its_error_after_the_last_event():
    seen = []
    with pytest.raises(RequestRejected), scripted(Failure(400))[0].stream_sync("Go") as run:
        seen.extend(event.type for event in run)
    assert seen[-1] == "run_finished"


def test_a_stream_must_be_entered_once():
    run = scripted("Hi.")[0].stream_sync("Go")
    with pytest.raises(RuntimeError, match="Enter the run first"):
        iter(run)
    with run, pytest.raises(RuntimeError, match="entered once"), run:
        pass


def test_leaving_a_stream_early_cancels_it_and_leaves_a_valid_conversation():
    endless = Endless()
    seen = []
    agent, _ = scripted(call("endless"), tools=[endless.tool])
    with agent.stream_sync("Go", on_event=seen.append) as run:
        assert endless.began.wait(PATIENCE)
    assert endless.cleaned_up.is_set()
    assert (run.result.outcome, seen[-1].type) == ("cancelled", "run_finished")
    check_request({"model": MODEL, "max_tokens": 1, "messages": run.conversation.messages})


def test_leaving_early_does_not_hide_a_failed_write():
    async def append(position, entries):
        raise OSError("The disk is full.")

    conversation = Conversation.from_entries([], append=append)
    with pytest.raises(StoreError), scripted("Hi.")[0].stream_sync("Go", conversation=conversation):
        pass


def test_a_stream_is_steered_decided_and_cancelled_from_another_thread():
    paid = threading.Event()

    async def pay(ctx: Context[None]) -> None:
        if await ctx.ask("Now?") == "Yes.":
            paid.set()
        await anyio.sleep_forever()

    agent, _ = scripted(call("pay"), tools=[pay])
    with agent.stream_sync("Go") as run, ThreadPoolExecutor() as other:
        for event in run:
            if event.type == "calls_pending":
                with pytest.raises(ValueError, match="nope"):
                    run.decide(Decision("nope", "approve"))
                run.decide(Decision(event.pending[0].id, "answer", "Yes."))
                run.send("Hurry.")
                other.submit(lambda: paid.wait(PATIENCE) and run.cancel())
    assert (run.result.outcome, paid.is_set()) == ("cancelled", True)
    assert "Hurry." in run.conversation.to_json()
    with pytest.raises(RuntimeError, match="has ended"):
        run.send("Too late.")


def test_a_blocked_caller_holds_up_no_other():
    release = threading.Event()
    blocked = threading.Event()

    def on_event(event):
        blocked.set()
        assert release.wait(PATIENCE)

    agent, _ = scripted(respond=lambda _: "Hi.")
    with ThreadPoolExecutor() as other, agent.stream_sync("Nobody reads this."):
        slow = other.submit(agent.run_sync, "Go", on_event=on_event)
        assert blocked.wait(PATIENCE)
        assert agent.run_sync("Go").text == "Hi."
        release.set()
        assert slow.result().text == "Hi."


def test_fifty_threads_overlap_on_one_event_loop():
    everybody = threading.Barrier(50)
    loops = set()

    def meet() -> str:
        everybody.wait(PATIENCE)
        return "Met."

    def respond(request):
        loops.add(asyncio.get_running_loop())
        return contents(request)[0] if request["messages"][1:] else call("meet")

    agent, _ = scripted(respond=respond, tools=[meet])
    with ThreadPoolExecutor(50) as threads:
        assert {each.text for each in threads.map(agent.run_sync, ["Go"] * 50)} == {"Met."}
    assert len(loops) == 1


def test_what_one_call_learns_of_a_rate_limit_holds_the_next_back():
    model = ScriptedModel(respond=lambda _: "Hi.", rate_limits=RateLimits(requests=1))
    agent = Agent(MODEL, client=model.client(), budget=Budget(seconds=0.2))
    agent.replace(budget=None).run_sync("Go")
    with pytest.raises(LimitReached):
        agent.run_sync("Go")
    assert (len(model.requests), model.rejected) == (1, [])


async def test_a_thread_that_runs_an_event_loop_can_call(no_blocking_calls):
    no_blocking_calls.deactivate()  # this test blocks its own event loop on purpose

    async def nap() -> str:
        await anyio.sleep(0)
        return "rested"

    agent, model = scripted(call("nap"), "Done.", tools=[nap])
    assert agent.run_sync("Go").text == "Done."
    assert contents(model.requests[1]) == ["rested"]


def test_a_call_on_the_shared_event_loop_is_refused():
    inner, _ = scripted("Never.")

    async def middleware(request, next):
        inner.run_sync("Go")

    with pytest.raises(RuntimeError, match=r"await agent\.run"):
        scripted("Hi.", model_middleware=[middleware])[0].run_sync("Go")


def test_system_exit_does_not_end_the_shared_event_loop():
    def leave():
        raise SystemExit

    sync.call(lambda: asyncio.get_running_loop().call_soon(leave))
    with pytest.raises(SystemExit):
        sync.call(leave)
    assert scripted("Hi.")[0].run_sync("Go").text == "Hi."


def test_neither_a_stop_nor_cancelling_all_tasks_ends_the_shared_event_loop():
    def cancel_the_loops_own_task():
        [task] = [each for each in asyncio.all_tasks() if "Background" in repr(each.get_coro())]
        task.cancel()

    sync.call(lambda: asyncio.get_running_loop().stop())
    sync.call(cancel_the_loops_own_task)
    assert scripted("Hi.")[0].run_sync("Go").text == "Hi."


# Inside a tool


@pytest.fixture(params=["shared", "asyncio", "trio"])
def on_a_loop(request):
    """Awaits a function on fanloop's event loop, or on one of the user's."""
    if request.param == "shared":
        return sync.call
    return lambda function, *args: anyio.run(function, *args, backend=request.param)


def test_a_run_in_a_sync_tool_is_a_subagent(on_a_loop):
    inner = Agent(MODEL)  # it gets its parent's client
    seen = []

    def ask() -> str:
        with inner.stream_sync("First") as run:
            first = "".join(run.text_stream)
        return first + inner.run_sync("Second").text

    agent, model = scripted(call("ask"), "A", "B", "Done.", tools=[ask])
    result = on_a_loop(lambda: agent.run("Go", on_event=seen.append))
    assert contents(model.requests[-1]) == ["AB"]
    assert result.usage.output_tokens == model.totals["output_tokens"]
    nested = [each.event for each in of_type(seen, "subagent_event")]
    assert len(of_type(nested, "run_finished")) == 2


def test_a_run_in_an_async_tool_is_refused(on_a_loop):
    async def ask() -> str:
        return Agent(MODEL).run_sync("Go").text

    seen = []
    agent, _ = scripted(call("ask"), "Done.", tools=[ask])
    on_a_loop(lambda: agent.run("Go", on_event=seen.append))
    assert "await agent.run" in str(of_type(seen, "tool_finished")[0].exception)


def test_a_subagent_is_cancelled_with_its_tool_which_can_start_no_other(on_a_loop):
    endless = Endless()
    inner, inner_model = scripted(call("endless"), "Never.", tools=[endless.tool])
    refusals = []
    thread_ended = threading.Event()

    def ask() -> None:
        for _ in range(2):
            try:
                inner.run_sync("Go")
            except asyncio.CancelledError as error:
                refusals.append(error)
        thread_ended.set()

    async def cancel_midway():
        async with scripted(call("ask"), tools=[ask])[0].stream("Go"):
            assert await anyio.to_thread.run_sync(endless.began.wait, PATIENCE)
        return endless.cleaned_up.is_set()

    assert on_a_loop(cancel_midway)
    assert thread_ended.wait(PATIENCE)
    assert (len(refusals), len(inner_model.requests)) == (2, 1)


def test_a_subagent_pauses_its_parent_and_is_found_again():
    paid = []

    @tool(approval=True)
    def pay(ctx: Context[str]) -> None:
        paid.append(ctx.deps)

    inner, _ = scripted("Nothing to pay.", call("pay"), "Paid.", tools=[pay])

    @tool(idempotent=True)
    def ask() -> list[str]:
        return [inner.run_sync("Go", deps=user).text for user in ("ada", "bo")]

    agent, _ = scripted(call("ask"), "Done.", tools=[ask])
    paused = agent.run_sync("Go")
    sync.call(paused.conversation.approve, paused.pending[0].id)
    assert agent.run_sync(conversation=paused.conversation).text == "Done."
    assert paid == ["bo"]


def test_a_subagent_spends_its_parents_budget():
    inner, model = scripted(respond=lambda _: ["word " * 200, call("missing")])

    def ask() -> str:
        return inner.run_sync("Go").text

    with pytest.raises(LimitReached):
        scripted(call("ask"), tools=[ask], budget=Budget(tokens=1000))[0].run_sync("Go")
    assert len(model.requests) < 10


def test_a_subagents_sync_tool_does_not_wait_for_its_parents_thread():
    def leaf() -> str:
        return "leaf"

    limits = Limits(threads=1)
    inner, model = scripted(call("leaf"), "Done.", tools=[leaf], limits=limits)

    def ask() -> str:
        return inner.run_sync("Go").text

    scripted(call("ask"), "Done.", tools=[ask], limits=limits, tool_timeout=5)[0].run_sync("Go")
    assert contents(model.requests[1]) == ["leaf"]


# call, enter and iterate


def test_enter_holds_a_server_and_a_client():
    model = ScriptedModel("One.", "Two.")
    with sync.enter(model.serve()) as url, sync.enter(model.client(url)) as client:
        agent = Agent(MODEL, client=client)
        assert [agent.run_sync("Go").text for _ in range(2)] == ["One.", "Two."]


@pytest.mark.slow
def test_enter_holds_an_mcp_server():
    server = Server("time", command=sys.executable, args=["-m", "mcp_server_time"])
    with sync.enter(server):
        agent, model = scripted(
            call("time__get_current_time", timezone="UTC"), "Now.", tools=[server]
        )
        agent.run_sync("Go")
    assert "day_of_week" in str(contents(model.requests[1]))


@pytest.mark.parametrize(
    ("error", "seen_as"), [(KeyError, KeyError), (Stop, asyncio.CancelledError)]
)
def test_a_manager_sees_the_blocks_exception_which_arrives_as_itself(error, seen_as):
    seen = []

    @asynccontextmanager
    async def manager():
        async with anyio.create_task_group():
            try:
                yield
            except BaseException as raised:
                seen.append(type(raised))
                raise

    with pytest.raises(error), sync.enter(manager()):
        raise error
    assert seen == [seen_as]
    with pytest.raises(TypeError, match="async with"), sync.enter(manager):
        pass


def test_leaving_an_iterator_closes_its_generator():
    log = []

    async def numbers():
        try:
            for number in range(9):
                log.append(number)
                yield number
        finally:
            await anyio.sleep(0)
            log.append("closed")

    for number in sync.iterate(numbers()):
        if number == 1:
            break
    assert log == [0, 1, "closed"]
    assert list(sync.iterate(numbers())) == list(range(9))
