"""The agent and its tools. The sleeps and the two dicts stand in for a shop's own services."""

import anyio

from fanloop import Agent, Budget, Context, ToolError, tool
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
REFUNDS: dict[str, str] = {}  # order id to the user who approved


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
async def track_parcel(ctx: Context[str], order_id: str) -> str:
    """Where an order's parcel is."""
    ctx.progress("asking the carrier")
    await anyio.sleep(0.9)
    return _order(order_id)["parcel"]


# The timeout is below the server's time for shutting down, so that a refund can always finish.
@tool(approval=True, timeout=20)
async def refund(ctx: Context[str], order_id: str) -> str:
    """Pay back the whole price of an order."""
    euros = _order(order_id)["euros"]
    await anyio.sleep(1)  # give a payment API ctx.call_id as its idempotency key
    if order_id in REFUNDS:
        raise ToolError(f"{order_id} has been refunded before.")
    REFUNDS[order_id] = ctx.deps
    return f"Refunded {euros} euros."


# By name, so that a tool which is added later shows nothing until somebody decides that it may.
VISIBLE = ["find_order", "track_parcel", "refund"]
SHOW = Show(arguments=VISIBLE, results=VISIBLE, progress=VISIBLE, errors=VISIBLE)


def create_agent(client=None) -> Agent[str, str]:
    return Agent(
        "claude-sonnet-5-6",
        tools=[find_order, track_parcel, refund],
        system=f"You help a shop's support staff. The open orders are {', '.join(ORDERS)}. Be brief; use plain text.",
        budget=Budget(tokens=500_000, seconds=300),
        client=client,
    )
