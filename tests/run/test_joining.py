"""A busy reply's deltas are joined, and nothing else waits."""

import contextvars

import anyio
import pytest
from support import MODEL, finish, of_type, on_a_virtual_clock, scripted

from fanloop import Agent, Client, Conversation, LimitReached, Limits, tool
from fanloop.testing import Fault, Reply, ScriptedModel, call, text, thinking, within

GAP = 0.005
WORDS = "".join(f"{number:03} " for number in range(100))
TENANT = contextvars.ContextVar("tenant")


def busy(*parts):
    """A reply with a word every `GAP` seconds."""
    return Reply(*parts, delta_delay=GAP, delta_size=4)


async def timed(*steps, **settings):
    """A run's events, each with the seconds from the run's start."""
    agent, _ = scripted(*steps, **settings)
    began = anyio.current_time()
    seen = []
    await agent.run("Go", on_event=lambda event: seen.append((event, anyio.current_time() - began)))
    return seen


def word_times(seen, kind="text_delta"):
    return [at for event, at in seen if event.type == kind for _ in event.text.split()]


def shown(events):
    return "".join(event.text for event in of_type(events, "text_delta"))


@on_a_virtual_clock
async def test_a_busy_replys_deltas_are_joined_and_none_waits_over_40_ms():
    seen = await timed(busy(WORDS))
    events = [event for event, _ in seen]
    assert shown(events) == WORDS
    assert len(of_type(events, "text_delta")) < 25
    waits = [at - GAP * number for number, at in enumerate(word_times(seen), 1)]
    assert waits[0] == pytest.approx(0) and max(waits) <= 0.04
    assert seen[-1][1] == pytest.approx(100 * GAP)


@on_a_virtual_clock
async def test_a_slow_replys_deltas_do_not_wait():
    seen = await timed(Reply(WORDS, delta_delay=0.05, delta_size=4))
    assert word_times(seen) == pytest.approx([0.05 * number for number in range(1, 101)])


@on_a_virtual_clock
async def test_the_first_text_after_thinking_or_a_silence_does_not_wait():
    async def silence():
        await anyio.sleep(1)

    seen = await timed(busy(thinking(WORDS), within(text(WORDS), silence, after=50)))
    times = word_times(seen)
    assert word_times(seen, "thinking_delta")[-1] <= times[0] <= 102.01 * GAP
    assert times[50] - times[0] == pytest.approx(1 + 50 * GAP)


@on_a_virtual_clock
async def test_a_call_starts_as_soon_as_its_input_is_whole():
    @tool(read_only=True)
    async def look(words: str):
        pass

    seen = await timed(busy(call("look", words=WORDS), WORDS), "Done.", tools=[look])
    pieces = [event.text for event, _ in seen if event.type == "tool_input_delta"]
    [started] = [at for event, at in seen if event.type == "tool_started"]
    assert len(pieces) < 25
    assert started == pytest.approx(GAP * -(-len("".join(pieces)) // 4))


@on_a_virtual_clock
async def test_a_stop_keeps_and_shows_all_the_text_that_had_come():
    async def stop():
        run.cancel()
        await anyio.sleep_forever()

    events = []
    agent, _ = scripted(busy(within(text(WORDS), stop, after=30)))
    async with agent.stream("Go", on_event=events.append) as run:
        result = await finish(run)
    assert shown(events) == result.text == WORDS[:120]


@on_a_virtual_clock
async def test_a_broken_replys_text_comes_before_it_is_withdrawn():
    seen = await timed(busy(within(text(WORDS), Fault.CUT, after=30)), busy(WORDS))
    events = [event for event, _ in seen]
    place = events.index(*of_type(events, "reply_discarded"))
    assert (shown(events[:place]), shown(events[place:])) == (WORDS[:120], WORDS)


@on_a_virtual_clock
async def test_a_hold_can_wait_for_the_consumer_to_see_the_text_before_it():
    has_seen = anyio.Event()
    agent, _ = scripted(busy(within(text(WORDS), has_seen.wait, after=30)))
    with anyio.fail_after(1):
        async with agent.stream("Go") as run:
            async for piece in run.text_stream:
                if piece.endswith("029 "):
                    has_seen.set()
    assert run.result.text == WORDS


@on_a_virtual_clock
async def test_a_limit_that_held_deltas_pass_ends_the_run_at_the_tick():
    reply = busy(within(text(WORDS), Fault.SILENCE, after=60))
    with anyio.fail_after(1), pytest.raises(LimitReached, match="over 5,000 bytes"):
        await timed(reply, limits=Limits(reply_bytes=5000))


@on_a_virtual_clock
async def test_replies_share_their_ticks_and_keep_their_own_context_variables():
    times = {"ada": [], "bob": []}

    async def converse(name, delay):
        def note(event):
            if event.type == "text_delta":
                assert TENANT.get() == name
                times[name].append(anyio.current_time() - began)

        TENANT.set(name)
        await anyio.sleep(delay)
        await scripted(busy(WORDS))[0].run("Go", on_event=note)

    began = anyio.current_time()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(converse, "ada", 0)
        tasks.start_soon(converse, "bob", 0.0123)
    ada, bob = ([at for at in each if 0.1 < at < 0.45] for each in times.values())
    assert ada and ada == bob


@on_a_virtual_clock
async def test_deltas_that_nobody_listens_to_count_as_signs_of_life():
    agent, model = scripted(busy(WORDS), limits=Limits(idle_timeout=4 * GAP))
    assert (await agent.run("Go")).text == WORDS
    assert len(model.requests) == 1


@on_a_virtual_clock
async def test_a_cancelled_run_keeps_the_text_that_nobody_listened_to():
    async def stop():
        scope.cancel()
        await anyio.sleep_forever()

    agent, _ = scripted(busy(within(text(WORDS), stop, after=60)))
    conversation = Conversation()
    with anyio.CancelScope() as scope:
        await agent.run("Go", conversation=conversation)
    [reply] = [item for item in conversation.transcript() if item.type == "reply"]
    assert reply.text == WORDS[:240]


@pytest.mark.slow
async def test_over_libcurl_a_slow_consumer_holds_a_busy_reply_back_and_misses_nothing():
    limits = Limits(event_buffer=4)
    async with ScriptedModel(busy(thinking(WORDS), WORDS)).serve() as url:
        agent = Agent(MODEL, client=Client("dummy", url), limits=limits)
        events = []
        async with agent.stream("Go") as run:
            async for event in run:
                events.append(event)
                if len(events) == 12:
                    await anyio.sleep(0.6)
                    assert run.buffered <= 2 * limits.event_buffer + 2
    thought = "".join(event.text for event in of_type(events, "thinking_delta"))
    assert (thought, shown(events)) == (WORDS, WORDS)
