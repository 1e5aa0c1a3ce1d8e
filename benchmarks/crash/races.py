"""Race two workers for the approval of one call."""

import sys
from collections import Counter
from contextlib import ExitStack, suppress

import anyio

from fanloop.stores import ConversationBusy

from .agent import build_agent
from .ledger import read_ledger
from .processes import processes, started


def approve(new_store, ledger, barrier, ids):
    async def main():
        agent = build_agent(ledger, finish=True)
        async with new_store() as store:
            for number, id in enumerate(ids):
                call_id = (await store.read(id)).pending[number % 2].id  # odd: a sub-agent's
                barrier.wait(60)
                with suppress(ConversationBusy):
                    async with store.open(id) as conversation:
                        with suppress(ValueError):  # already decided
                            await conversation.approve(call_id)
                        await agent.run(conversation=conversation)

    anyio.run(main)


def race(new_store, ledger, races):
    """Two workers, who have both seen a call wait, approve it and run it at the same moment."""

    async def pause():
        agent = build_agent(ledger, finish=False)
        async with new_store() as store:
            for id in ids:
                async with store.open(id) as conversation:
                    await agent.run(id, conversation=conversation)

    ids, barrier = [f"race {number}" for number in range(races)], processes.Barrier(2)
    anyio.run(pause)
    with ExitStack() as stack:
        workers = [
            stack.enter_context(started(approve, new_store, ledger, barrier, ids)) for _ in range(2)
        ]
        for worker in workers:
            worker.join(60)
    if any(worker.exitcode for worker in workers):
        sys.exit("A racing worker failed.")
    paid = Counter(step for _, name, step in read_ledger(ledger, "ran") if name == "pay")
    return Counter(races=races, once=list(paid.values()).count(1))
