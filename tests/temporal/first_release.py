"""Leaves two paused workflows behind, with the code of the first release.

python first_release.py RUNTIME_FOLDER TEMPORAL DSN TASK_QUEUE
"""

import asyncio
import sys


async def main(runtime, server, dsn, queue):
    sys.path.insert(0, runtime)
    from temporalio.client import Client

    import fanloop
    from fanloop.stores import PostgresStore
    from fanloop.temporal import Runs, create_worker
    from fanloop.testing import ScriptedModel, call

    assert fanloop.__file__.startswith(runtime)

    @fanloop.tool(approval=True)
    async def pay(amount: int) -> str:
        return f"paid {amount}"

    model = ScriptedModel(respond=lambda _: [call("pay", amount=1), call("pay", amount=2)])
    agent = fanloop.Agent("claude-sonnet-5-6", tools=[pay], client=model.client())

    async def run(id, conversation):
        await agent.run(conversation=conversation)

    client = await Client.connect(server)
    async with PostgresStore(dsn) as store, create_worker(client, store, queue, run):
        runs = Runs(client, store, queue)
        for id in ("method", "update"):
            await runs.start(id, "Pay twice.")
            await runs.approve(id, (await runs.wait(id)).pending[0].id)
            await runs.wait(id)
    print("paused", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
