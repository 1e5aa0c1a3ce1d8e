"""What the tests of `Runs` share."""

from contextlib import aclosing

import anyio

from fanloop import tool
from fanloop.runs._poller import Poller


class Gate:
    """Holds a reply or a call until the test opens it."""

    def __init__(self):
        self.reached = anyio.Event()
        self._opened = anyio.Event()

    async def __call__(self):
        self.reached.set()
        await self._opened.wait()

    def open(self):
        self._opened.set()


def payer(gate=None, **options):
    """A tool with a side effect, and the amounts that it has paid."""
    paid = []

    @tool(**options)
    async def pay(amount: int) -> str:
        if gate:
            await gate()
        paid.append(amount)
        return f"paid {amount}"

    return pay, paid


async def watched(runs, id, after=None, *, until=None):
    """The events up to the end, or to the first of the type `until`, and the last cursor."""
    events = []
    async with aclosing(runs.watch(id, after)) as stream:
        async for cursor, event in stream:
            events.append(event)
            after = cursor
            if event.type == until:
                break
    return events, after


async def until_alone(store):
    """Wait until a store that holds a turn has found that no other could watch it."""
    with anyio.fail_after(20):
        while not store.turns.service(Poller).is_alone:
            await anyio.sleep(0.002)


def shown_text(events):
    """What a screen shows of the replies, once it has withdrawn what it was told to."""
    rounds = {}
    for event in events:
        if event.type == "text_delta":
            rounds.setdefault((event.run_id, event.round), []).append(event.text)
        elif event.type == "reply_discarded":
            rounds.pop((event.run_id, event.round), None)
    return "".join(text for texts in rounds.values() for text in texts)


def on_screen(events):
    """The text of the replies, where a snapshot takes the place of all before it."""
    text = ""
    start = 0
    for number, event in enumerate(events):
        if event.type == "turn_snapshot":
            text = "".join(item.text for item in event.items if item.type == "reply")
            start = number + 1
    return text + shown_text(events[start:])


def outcomes(events):
    return [event.outcome for event in events if event.type == "run_finished"]


def assert_each_once_in_order(events):
    numbers = {}
    for event in events:
        numbers.setdefault(event.run_id, []).append(event.seq)
    for each in numbers.values():
        assert each == list(range(len(each)))


def words(conversation):
    return [item.text for item in conversation.transcript() if item.type in ("user", "reply")]
