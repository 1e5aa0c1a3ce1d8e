"""A refund that waits for approval, on any number of machines. Needs the `temporal` extra, Temporal and PostgreSQL.

python examples/temporal_refunds.py --postgres DSN worker      # start several, and kill them as you please
python examples/temporal_refunds.py --postgres DSN ask order-7 "Refund order 7."
python examples/temporal_refunds.py --postgres DSN approve order-7
"""

import argparse
import asyncio

from temporalio.client import Client

from fanloop import Agent, Context, tool
from fanloop.stores import PostgresStore
from fanloop.temporal import Runs, create_worker
from fanloop.testing import ScriptedModel, call


@tool(approval=True)
async def refund(ctx: Context[None], order: int, cents: int) -> str:
    """Pay an order back."""
    print(f"refunding order {order}, with the idempotency key {ctx.call_id}", flush=True)
    return f"{cents} cents are on their way"


def respond(request):
    last = request["messages"][-1]["content"][0]
    return (
        f"Done: {last['content']}."
        if last["type"] == "tool_result"
        else call("refund", order=7, cents=1250)
    )


model = ScriptedModel(respond=respond)
agent = Agent(
    "claude-sonnet-5-6", tools=[refund], client=model.client()
)  # no `client`: the real API


async def run(id, conversation):
    """Here a worker would also choose the agent, its deps and an `on_event`, by the conversation's id."""
    await agent.run(conversation=conversation)


async def main(options):
    client = await Client.connect(options.temporal)
    async with PostgresStore(options.postgres) as store:
        if options.command == "worker":
            return await create_worker(client, store, options.task_queue, run).run()

        runs = Runs(client, store, options.task_queue)
        if options.command == "ask":
            await runs.start(options.id, options.prompt)
        else:
            for waiting in (await store.read(options.id)).pending:
                await runs.approve(options.id, waiting.id)
        conversation = await runs.wait(options.id)
        for waiting in conversation.pending:
            print(f"waiting for approval: {waiting.name} {waiting.input}")
        if not conversation.pending:
            # A finished conversation gives its result with no request.
            print((await agent.run(conversation=conversation)).text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--postgres", metavar="DSN", required=True)
    parser.add_argument("--temporal", metavar="ADDRESS", default="127.0.0.1:7233")
    parser.add_argument("--task-queue", default="refunds")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("worker")
    commands.add_parser("approve").add_argument("id")
    ask = commands.add_parser("ask")
    ask.add_argument("id")
    ask.add_argument("prompt")
    asyncio.run(main(parser.parse_args()))
