"""Leaves a paused and a running workflow behind, with the code of the release that wrote format 2.

python second_release.py TEMPORAL DSN TASK_QUEUE, with that release on PYTHONPATH. Kill it once it
has printed the path of the package, and a cursor of the running turn.
"""

import asyncio
import sys

from temporalio.client import Client

import fanloop
from fanloop.stores import PostgresStore
from fanloop.temporal import Runs
from fanloop.testing import ScriptedModel, call


@fanloop.tool(approval=True)
async def pay(ctx: fanloop.Context[None], amount: int) -> str:
    if amount == 2:
        ctx.progress("half done")
        await asyncio.Future()
    return f"paid {amount}"


async def main(server, dsn, queue):
    model = ScriptedModel(respond=lambda _: [call("pay", amount=1), call("pay", amount=2)])
    agent = fanloop.Agent("claude-sonnet-5-6", tools=[pay], client=model.client())
    await agent.run("The first request imports the SDK, which would hold up heartbeats.")
    client = await Client.connect(server)
    async with (
        PostgresStore(dsn, lease=2) as store,
        Runs(client, store, queue, agent, heartbeat_timeout=3) as runs,
    ):
        for id in ("paused", "running"):
            await runs.start(id, "Pay twice.")
            first, second = (await runs.wait(id)).pending
            await runs.handle(id).execute_update("decide", {"call_id": first.id, "kind": "approve"})
            await runs.handle(id).execute_update("settled")
        await runs.approve("running", second.id)
        async for cursor, event in runs.watch("running"):
            if event.type == "tool_progress":
                print(fanloop.__file__, cursor, sep="\n", flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
