"""The process whose users start turns that wait, answer some waits, and leave the rest to expire."""

import random
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import anyio

from fanloop.runs import Runs
from fanloop.stores import ConversationBusy, StoreError

from .ledger import has_line, ledger_writer
from .service import PATIENCE
from .waiting_agent import ANSWERED, QUEUE, Plan

USERS = 8
POLL = 0.15  # seconds


@dataclass
class Visit:
    """One conversation: a plan for each of its prompts, and the journal that it has in the end."""

    id: str
    plans: list
    is_attended: bool = False
    entries: list = field(default_factory=list)


def all_calls(transcript):
    """The calls of a transcript, those of sub-agents included."""
    for item in transcript:
        if item.type == "call":
            yield item
            yield from all_calls(item.subagent)


class Users:
    """Owns the visits of a trial. Each decision has a token of its own, which the ledger gets."""

    def __init__(self, runs, ledger, tools, is_over):
        self.runs = runs
        self.ledger = ledger
        self.write = ledger_writer(ledger)
        self.tools = tools
        self.is_over = is_over
        self.visits = []

    async def converse(self, user):
        for number in count():
            if self.is_over.is_set():
                return
            id = f"waits-{user}-{number}"
            plans = [self._new_plan(f"{id}/{turn}") for turn in range(random.randint(1, 2))]
            visit = Visit(id, plans)
            self.visits.append(visit)
            await self._send_prompts(visit)
            await self._attend(visit)

    async def settle(self, tasks, has_failed_over):
        """Wait until all turns have ended or are stuck, and then read each conversation."""
        while not self.is_over.is_set():
            await anyio.sleep(POLL)
        with anyio.move_on_after(PATIENCE):
            if has_failed_over.is_set():  # it may have lost prompts, so their users ask again
                for visit in self.visits:
                    await self._send_prompts(visit, pause=0)
                    visit.is_attended = False
                    tasks.start_soon(self._attend, visit)
            while not all(visit.is_attended for visit in self.visits):
                await anyio.sleep(POLL)
        for visit in self.visits:
            with suppress(KeyError):
                visit.entries = list((await self.runs.read(visit.id)).entries)

    def _new_plan(self, task):
        tools = random.sample(self.tools, random.randint(1, 3))
        return Plan(task, tools, is_nested=random.random() < 0.4)

    async def _send_prompts(self, visit, pause=0.3):
        for plan in visit.plans:
            while not await self._try_prompt(visit, plan):
                await anyio.sleep(POLL)
            await anyio.sleep(random.uniform(0, pause))

    async def _try_prompt(self, visit, plan):
        with suppress(StoreError, ConversationBusy):
            await self.runs.start(visit.id, str(plan), prompt_id=plan.task, if_busy="queue")
            return True
        return False

    async def _attend(self, visit):
        """Only reads and decisions follow, so the workers alone must notice a deadline."""
        while True:
            with suppress(KeyError, StoreError):
                conversation = await self.runs.read(visit.id)
                transcript = conversation.transcript()
                prompts = sum(item.type == "user" for item in transcript)
                if prompts >= len(visit.plans) and conversation.status == "answered":
                    visit.is_attended = True
                    return
                for call in conversation.pending:
                    if call.name in ANSWERED:
                        await self._decide(visit, call, is_early=False)
                for call in filter(self._is_job_under_way, all_calls(transcript)):
                    await self._decide(visit, call, is_early=True)
            await anyio.sleep(POLL)

    def _is_job_under_way(self, call):
        """Whether the tool has handed its job off, and has not returned."""
        is_running = call.name == "job" and call.state == "started"
        return is_running and has_line(self.ledger, "effect", call.id, call.input["task"])

    async def _decide(self, visit, call, *, is_early):
        task = call.input["task"]
        token = uuid.uuid4().hex
        self.write("offered", task, token)
        with suppress(ValueError, ConversationBusy):  # the call may have ended since it was read
            if call.name == "pay":
                edited = {"task": task, "payee": token}
                await self.runs.approve(visit.id, call.id, by="ada", input=edited)
            else:
                await self.runs.answer(visit.id, call.id, token, by="ada")
            self.write("accepted", task, token, is_early)


def serve(new_store, ledger, tools, is_over, has_failed_over, report):
    """Send "ready" to `report`, and the visits once `is_over` is set. Then wait to be killed."""

    async def main():
        async with new_store() as store, anyio.create_task_group() as tasks:
            users = Users(Runs(store, None, queue=QUEUE), ledger, tools, is_over)
            report.send("ready")
            for user in range(USERS):
                tasks.start_soon(users.converse, user)
            await users.settle(tasks, has_failed_over)
            report.send(users.visits)
            await anyio.sleep_forever()

    anyio.run(main)
