"""A refund that waits for approval, on any number of machines.

It needs the `temporal` extra, Temporal and PostgreSQL. Start several workers, and stop or kill them
as you please:

python examples/temporal_refunds.py --postgres DSN worker
python examples/temporal_refunds.py --postgres DSN ask order-7 "Refund order 7."
python examples/temporal_refunds.py --postgres DSN approve order-7
"""

import argparse
import asyncio
import signal

from temporalio.client import Client

from fanloop import Agent, Context, tool
from fanloop.stores import PostgresStore
from fanloop.temporal import Runs
from fanloop.testing import ScriptedModel, call


@tool(approval=True)
async def refund(ctx: Context[None], order: int, cents: int) -> str:
    """Pay an order back."""
    print(f"refunding order {order}, with the idempotency key {ctx.call_id}", flush=True)
    return f"{cents} cents are on their way"


def respond(request):
    last = request["messages"][-1]["content"][0]
    if last["type"] == "tool_result":
        return f"Done: {last['content']}."
    return call("refund", order=7, cents=1250)


# Without `client`, the agent asks the real API.
agent = Agent("claude-sonnet-5-6", tools=[refund], client=ScriptedModel(respond=respond).client())


async def work(runs):
    """Take turns until told to stop, and then hand them on."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with runs:
        await stop.wait()


async def show(runs, id):
    """Print the turn as it happens, on whichever worker."""
    async for _, event in runs.watch(id):
        if event.type == "text_delta":
            print(event.text, end="", flush=True)
        elif event.type == "reply_discarded":
            print(" [Starting again.]")
    conversation = await runs.read(id)
    for waiting in conversation.pending:
        print(f"waiting for approval: {waiting.name} {waiting.input}")
    if not conversation.pending:
        print(conversation.error or "")


async def main(options):
    client = await Client.connect(options.temporal)
    async with PostgresStore(options.postgres) as store:
        runs = Runs(client, store, options.task_queue, agent)
        if options.command == "worker":
            await work(runs)
        elif options.command == "ask":
            await runs.start(options.id, options.prompt)
            await show(runs, options.id)
        else:
            for waiting in (await runs.read(options.id)).pending:
                await runs.approve(options.id, waiting.id)
            await show(runs, options.id)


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
