"""The agent and its tools. The sleeps, `ORDERS` and `Refunds` stand in for a shop's services."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import anyio

from fanloop import Agent, Budget, Context, Deferred, ToolError, tool
from fanloop.web import Show

ORDERS = {
    "A-1001": {
        "item": "Kettle",
        "euros": 49,
        "parcel": "delivered",
        "note": "It <b>leaks</b>. Please take it back.",
    },
    "A-1002": {
        "item": "Teapot",
        "euros": 32,
        "parcel": "at the depot",
        "note": "Leave it with a neighbour.",
    },
}


class Refunds:
    """The refunds that were paid, in a file that all workers share. An order can have one."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def pay(self, order_id: str, euros: int, user: str) -> bool:
        """Record a refund, and say whether it is the order's first. It blocks."""
        with closing(sqlite3.connect(self._path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS refunds (id PRIMARY KEY, euros, user)")
            added = database.execute(
                "INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", (order_id, euros, user)
            )
            return added.rowcount == 1


@dataclass(frozen=True)
class Desk:
    """What the tools work with."""

    user: str
    refunds: Refunds


def _order(order_id: str) -> dict:
    if order_id not in ORDERS:
        raise ToolError(f"There is no order {order_id}. The orders are {', '.join(ORDERS)}.")
    return ORDERS[order_id]


@tool(read_only=True, timeout=10)
async def find_order(order_id: str) -> str:
    """What was ordered, its price, and the customer's note."""
    await anyio.sleep(0.3)
    return "{item}, {euros} euros. Note: {note}".format(**_order(order_id))


@tool(read_only=True, timeout=10)
async def track_parcel(ctx: Context[Desk], order_id: str) -> str:
    """Where an order's parcel is."""
    ctx.progress("Asking the carrier")
    await anyio.sleep(0.9)
    return f"The parcel is {_order(order_id)['parcel']}."


# The amount is an argument, so that what a person approves is what is paid. The timeout is below
# the grace at a shutdown, so that a refund can always finish.
@tool(approval=True, timeout=15)
async def refund(ctx: Context[Desk], order_id: str, euros: int) -> str:
    """Pay back an order's price, or a part of it. An order can be refunded once."""
    price = _order(order_id)["euros"]
    if not 0 < euros <= price:
        raise ToolError(f"A refund for {order_id} is from 1 to {price} euros.")
    # Give a payment API ctx.call_id as its idempotency key, and then declare idempotent=True.
    if not await anyio.to_thread.run_sync(ctx.deps.refunds.pay, order_id, euros, ctx.deps.user):
        raise ToolError(f"{order_id} has been refunded before.")
    ctx.progress("Waiting for the bank")
    await anyio.sleep(1)
    return f"Refunded {euros} euros."


# Being idempotent, it holds no worker while it waits for the answer, and is then run again.
@tool(idempotent=True)
async def book_pickup(ctx: Context[Desk], order_id: str) -> Deferred | str:
    """Have the carrier collect an order that is being returned. It asks the user for the day."""
    item = _order(order_id)["item"].lower()
    question = f"On which day shall the {item} be collected?"
    try:
        day = await ctx.ask(question, Literal["Monday", "Thursday"], expires_after=3600)
    except ToolError:  # the question was skipped, or has expired
        return "No day was chosen, so no pickup is booked."
    # A real carrier would be given ctx.call_id, and its webhook would call runs.answer with that.
    return Deferred(
        {"carrier_job": f"pickup/{order_id}"},
        expires_after=3,
        default=f"The carrier has not objected, and comes on {day}.",
    )


# By name, so that a tool which is added later shows nothing until somebody decides that it may.
# Errors are written for the model, which tells the user.
VISIBLE = ["find_order", "track_parcel", "refund", "book_pickup"]
SHOW = Show(arguments=VISIBLE, results=VISIBLE, progress=VISIBLE)


def create_agent(client=None) -> Agent[Desk, str]:
    return Agent(
        "claude-sonnet-5-6",
        tools=[find_order, track_parcel, refund, book_pickup],
        system=(
            f"You help a shop's support staff. The open orders are {', '.join(ORDERS)}. "
            "Be brief, and use plain text."
        ),
        budget=Budget(tokens=500_000, seconds=300),
        client=client,
    )
