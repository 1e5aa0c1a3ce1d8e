"""Conversations that each lean on one feature: the agents, and what the model says to them.

A prompt names its scenario, a size in deltas or in calls, and the seconds before each delta.
"""

import json

import anyio
from pydantic import BaseModel

from fanloop import Agent, Context, Deferred, Limits, Tool, tool
from fanloop.testing import Reply, call
from fanloop_tools import keep_long_results

from .workloads import DELTA_SIZE, MODEL, filler

_DELTAS_A_ROUND = 20


class Row(BaseModel):
    id: int
    name: str


class Table(BaseModel):
    rows: list[Row]


async def save(text: str) -> str:
    """Save a text."""
    return filler(500)


@tool(background_after=0.001)
async def build(ctx: Context[None], steps: int, pace: float) -> str:
    """Report each step of a long job."""
    for step in range(steps):
        await anyio.sleep(pace)
        ctx.progress(f"Step {step} is done.\n")
    return "Built."


async def look_up(number: int) -> str:
    """Look an order up."""
    return "A lamp."


@tool(approval=True)
async def refund(number: int) -> str:
    """Refund an order."""
    return "Refunded."


async def hand_off(number: int) -> Deferred:
    """Begin a job."""
    return Deferred({"job": number})


async def nap(number: int) -> Deferred:
    """Let some time pass."""
    return Deferred(expires_after=0.5, default="Time has passed.")


@tool(idempotent=True)
async def ask(ctx: Context[None], number: int) -> int:
    """Ask for the seats of a booking."""
    return await ctx.ask(f"How many seats for booking {number}?", int)


async def unlock(ctx: Context[None], number: int) -> str:
    """Add a tool."""
    ctx.add_tools(Tool(save, name=f"save_{number}"))
    return "Added."


async def export(number: int) -> str:
    """Give a long text."""
    return "A row of the export.\n" * 3000


async def guardrail(request, next):
    reply = await next(request)
    assert "guarantee" not in reply.text
    return reply


def has_rows(table):
    if not table.rows:
        raise ValueError("There are no rows.")


text = Agent(MODEL, tools=[save], max_rounds=100_000)
tool_input = text
rounds = text
compacted = text.replace(limits=Limits(compact_at=1000))
guarded = text.replace(model_middleware=[guardrail])
typed = text.replace(output=Table, validate=has_rows)
background = text.replace(tools=[build])
nested = text.replace(
    tools=[text.replace(tools=[text.as_tool("helper", "Helps.")]).as_tool("helper", "Helps.")]
)
plain = text.replace(tools=[look_up])
approvals = text.replace(tools=[refund])
jobs = text.replace(tools=[hand_off])
deadlines = text.replace(tools=[nap])
questions = text.replace(tools=[ask])
changing = text.replace(tools=[unlock])
long_output = text.replace(tools=[export], tool_middleware=[keep_long_results()])

STREAMS = {
    "text": "Text",
    "guarded": "Text behind a guardrail",
    "tool_input": "A tool's input",
    "typed": "Partial output and `validate`",
    "rounds": "Rounds of two calls",
    "compacted": "The same with `compact_at`",
    "nested": "The same, two sub-agents deep",
    "background": "Progress of a background call",
}
"""The title of each, by the name of its agent. Their size is in deltas."""

CALLS = {
    "plain": "Plain calls, to compare",
    "approvals": "Approvals, edited",
    "jobs": "`Deferred` jobs",
    "deadlines": "Waits that expire",
    "questions": "`ctx.ask`",
    "changing": "Calls that add a tool",
    "long_output": "Results of 63 kB, kept",
}
"""The same for those whose size is the number of calls in one reply."""

_rounds_done = {}  # by trial, since a summary hides the earlier rounds


def respond(request, prompt):
    """The reply to a request whose decoded prompt names a scenario."""
    parts = _parts(request, prompt)
    return Reply(*parts, delta_delay=prompt["pace"], delta_size=DELTA_SIZE)


def _parts(request, prompt):
    size = prompt["size"]
    replies = len(request["messages"]) // 2
    if prompt["scenario"] in CALLS:
        return _calls(request, size)
    match prompt["scenario"]:
        case "text" | "guarded":
            return [filler(size * DELTA_SIZE)]
        case "typed":
            rows = [{"id": n, "name": f"row {n}"} for n in range(size // 2)]
            return [json.dumps({"rows": rows})]
        case "tool_input" if not replies:
            return [call("save", text=filler(size * DELTA_SIZE))]
        case "background" if not replies:
            return [call("build", steps=size, pace=prompt["pace"])]
        case "nested" if request["tools"][0]["name"] == "helper":
            return ["Done."] if replies else [call("helper", task=json.dumps(prompt))]
        case "compacted" if asks_for_a_summary(request):
            return [json.dumps(prompt)]
        case "rounds" | "compacted" | "nested":
            done = _rounds_done.get(prompt["trial"], 0)
            if done < size // _DELTAS_A_ROUND:
                _rounds_done[prompt["trial"]] = done + 1
                return [filler(10 * DELTA_SIZE), *[call("save", text=filler(4 * DELTA_SIZE))] * 2]
    return ["Done."]


def _calls(request, size):
    """Calls of the agent's one tool. The answer comes only if each has had a good result."""
    if len(request["messages"]) == 1:
        return [call(request["tools"][0]["name"], number=number) for number in range(size)]
    results = [each for each in request["messages"][2]["content"] if each["type"] == "tool_result"]
    if len(results) != size or any(each.get("is_error") for each in results):
        raise ValueError(f"These are not {size} good results: {str(results)[:300]}")
    return ["Done."]


def asks_for_a_summary(request):
    """The runtime asks within the conversation, or else in a request that has no tools."""
    last_block = request["messages"][-1]["content"][-1]
    return "write notes" in last_block.get("text", "") or not request.get("tools")
