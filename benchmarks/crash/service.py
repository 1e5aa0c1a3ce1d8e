"""The processes of a service on `Runs`: workers, and one whose users start and watch turns."""

import random
import uuid
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from itertools import count

import anyio

from fanloop import Agent, Context
from fanloop.runs import Runs
from fanloop.stores import ConversationBusy, StoreError
from fanloop.testing import Reply, ScriptedModel, call

from . import clock, waiting_agent
from .ledger import ledger_writer
from .waiting_agent import QUEUE

USERS = 12
ROUNDS = 3  # of two transfers each, before the answer
PATIENCE = 25  # seconds after the last disruption until a call counts as hanging


def build_agent(ledger):
    write = ledger_writer(ledger)

    async def transfer(ctx: Context[None], task: str) -> str:
        write("debit", ctx.call_id, task)
        for _ in range(30 if random.random() < 0.03 else random.randrange(3)):
            await anyio.sleep(0.05)
            ctx.progress("under way")
        write("credit", ctx.call_id)
        return "transferred"

    def respond(request):
        messages = request["messages"]
        step = sum(message["role"] == "assistant" for message in messages)
        # A task is named by its place, so a repeat is also noticed under a new call id.
        place = f"{messages[0]['content'][0]['text']}/{step}"
        calls = [call("transfer", task=f"{place}/{n}") for n in range(2)] if step < ROUNDS else []
        # No two replies are alike, so the text of a lost one cannot pass for its successor's.
        return Reply(f"{uuid.uuid4().hex}. ", *calls, delta_size=12, delta_delay=0.015)

    client = ScriptedModel(respond=respond, record=False).client()
    return Agent("claude-sonnet-5-6", client=client, tools=[transfer])


def work(new_store, ledger, attempts, skew):
    async def main():
        async with (
            new_store() as store,
            Runs(store, build_agent(ledger), attempts=attempts, max_turns=USERS // 3),
            Runs(store, waiting_agent.build_agent(ledger), attempts=attempts, queue=QUEUE),
        ):
            await anyio.sleep_forever()

    clock.skew(skew)
    anyio.run(main)


class Screen:
    """What one watcher shows of a turn: the text of the replies, and the result of each call.

    Attributes:
        results: By call id. A call that still runs has `None`.
    """

    def __init__(self, transcript=()):
        self.cursor = None
        self._replace(transcript)

    @property
    def text(self):
        return "".join(self._texts.values())

    def show(self, event):
        if event.type == "turn_snapshot":
            self._replace(event.items)
        elif event.type == "text_delta":
            key = event.run_id, event.round
            self._texts[key] = self._texts.get(key, "") + event.text
        elif event.type == "reply_discarded":
            self._texts.pop((event.run_id, event.round), None)
        elif event.type == "tool_started":
            self.results[event.call_id] = None
        elif event.type == "tool_finished":
            self.results[event.call_id] = event.content

    def _replace(self, transcript):
        self._texts = {None: "".join(item.text for item in transcript if item.type == "reply")}
        self.results = {item.id: item.content for item in transcript if item.type == "call"}


@dataclass
class Turn:
    """What a user saw of one turn, and what the store holds in the end.

    Attributes:
        open_calls: How many calls of `start`, `watch` and `wait` have not returned.
        errors: The `repr` of each error that `watch` or `wait` raised.
        status: `None` if the store has no such conversation.
    """

    id: str
    screens: tuple = field(default_factory=lambda: (Screen(), Screen()))
    open_calls: int = 0
    errors: list = field(default_factory=list)
    status: str | None = None
    transcript: list = field(default_factory=list)


class Users:
    """Owns the turns of a trial. Each has a steady watcher, one that reconnects, and a `wait`."""

    def __init__(self, runs, is_over, has_failed_over):
        self.runs = runs
        self.is_over = is_over
        self.has_failed_over = has_failed_over
        self.turns = []
        self._ended_before_failover = []

    async def converse(self, user):
        for number in count():
            if self.is_over.is_set():
                return
            turn = Turn(f"{user}-{number}")
            self.turns.append(turn)
            turn.open_calls += 1
            await self._start(turn)
            turn.open_calls -= 1
            async with anyio.create_task_group() as tasks:
                for function in (self._watch, self._watch_with_breaks, self._wait):
                    self._spawn(tasks, turn, function)

    async def settle(self, tasks):
        """Wait until all calls have returned or hang, and then read each conversation."""
        await self._until(self.is_over.is_set)
        if self.has_failed_over.is_set():
            # A call that ended before the failover cannot know of it, so its user asks again.
            for turn, function in self._ended_before_failover:
                self._spawn(tasks, turn, function)
        with anyio.move_on_after(PATIENCE):
            await self._until(lambda: not any(turn.open_calls for turn in self.turns))
        for turn in self.turns:
            with suppress(KeyError):
                conversation = await self.runs.read(turn.id)
                turn.status = conversation.status
                turn.transcript = conversation.transcript()

    async def _until(self, condition):
        while not condition():
            await anyio.sleep(0.05)

    def _spawn(self, tasks, turn, function):
        turn.open_calls += 1
        tasks.start_soon(self._call, turn, function)

    async def _call(self, turn, function):
        try:
            await function(turn)
        except (KeyError, StoreError) as error:
            turn.errors.append(repr(error))
        turn.open_calls -= 1
        if not self.has_failed_over.is_set():
            self._ended_before_failover.append((turn, function))

    async def _start(self, turn):
        """As a client does, repeat a request that has failed."""
        while True:
            with suppress(StoreError, ConversationBusy):
                return await self.runs.start(turn.id, turn.id, prompt_id=turn.id)
            await anyio.sleep(0.1)

    async def _wait(self, turn):
        await self.runs.wait(turn.id)

    async def _watch(self, turn):
        await self._follow(turn, turn.screens[0], chance_of_break=0)

    async def _watch_with_breaks(self, turn):
        while not await self._follow(turn, turn.screens[1], chance_of_break=0.05):
            await anyio.sleep(random.uniform(0, 0.3))

    async def _follow(self, turn, screen, chance_of_break):
        """Whether the watch came to its end."""
        async with aclosing(self.runs.watch(turn.id, screen.cursor)) as events:
            async for cursor, event in events:
                screen.cursor = cursor
                screen.show(event)
                if random.random() < chance_of_break:
                    return False
        return True


def serve(new_store, ledger, attempts, is_over, has_failed_over, report):
    """Send "ready" to `report`, and the turns once `is_over` is set. Then wait to be killed."""

    async def main():
        # This process takes some turns too, since its watchers get their events from memory.
        async with (
            new_store() as store,
            Runs(store, build_agent(ledger), attempts=attempts, max_turns=2) as runs,
            anyio.create_task_group() as tasks,
        ):
            users = Users(runs, is_over, has_failed_over)
            report.send("ready")
            for user in range(USERS):
                tasks.start_soon(users.converse, user)
            await users.settle(tasks)
            report.send(users.turns)
            await anyio.sleep_forever()

    anyio.run(main)
