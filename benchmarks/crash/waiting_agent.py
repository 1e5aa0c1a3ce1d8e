"""The agent whose turns wait. A prompt is a `Plan`, which names the tools that the model calls."""

import json
import random
from dataclasses import asdict, dataclass

import anyio

from fanloop import Agent, Context, Deferred, Retry, tool
from fanloop.testing import Failure, ScriptedModel, call

from .ledger import has_line, ledger_writer

QUEUE = "waits"
DEADLINE = 0.7
DAY = 24 * 3600  # the deadline of a wait that is answered

ANSWERED = ("job", "fetch", "ask_again", "ask_once", "pay")
EXPIRING = ("nap", "fetch_in_vain", "ask_again_in_vain", "ask_once_in_vain", "pay_in_vain")
OUTAGE = "unplug"  # the model turns down the request that follows this call
RESTED = "rested"
FINISHED = "Finished."


@dataclass
class Plan:
    """The calls of one turn, which a sub-agent makes if the plan `is_nested`."""

    task: str
    tools: list
    is_nested: bool = False

    def __str__(self):
        return json.dumps(asdict(self))


def build_tools(write):
    async def act(ctx, task, seconds=0.05):
        write("effect", ctx.call_id, task)
        await anyio.sleep(random.uniform(0, seconds))

    async def job(ctx: Context[None], task: str):
        await act(ctx, task, seconds=0.4)  # so that some answers come before the return
        return Deferred(task, expires_after=DAY)

    async def nap(ctx: Context[None], task: str):
        await act(ctx, task)
        return Deferred(expires_after=DEADLINE, default=RESTED)

    async def unplug(ctx: Context[None], task: str) -> str:
        await act(ctx, task)
        return "unplugged"

    def waiting_tools(suffix, seconds):
        async def fetch(task: str) -> str:
            raise AssertionError("An external tool is never run.")

        async def ask_again(ctx: Context[None], task: str) -> str:
            return await ctx.ask(task, expires_after=seconds)

        async def ask_once(ctx: Context[None], task: str) -> str:
            await act(ctx, task)
            return await ctx.ask(task, expires_after=seconds)

        async def pay(ctx: Context[None], task: str, payee: str = "unedited") -> str:
            write("paid", ctx.call_id, payee)
            await act(ctx, task)
            return payee

        return [
            tool(name=f"fetch{suffix}", external=True, expires_after=seconds)(fetch),
            tool(name=f"ask_again{suffix}", idempotent=True)(ask_again),
            tool(name=f"ask_once{suffix}")(ask_once),
            tool(name=f"pay{suffix}", approval=True, expires_after=seconds)(pay),
        ]

    return [job, nap, unplug, *waiting_tools("", DAY), *waiting_tools("_in_vain", DEADLINE)]


def build_agent(ledger):
    write = ledger_writer(ledger)

    def respond(request):
        messages = request["messages"]
        texts = [block.get("text", "") for message in messages for block in message["content"]]
        plan = Plan(**json.loads([text for text in texts if text.startswith("{")][-1]))
        if messages[-1]["content"][0]["type"] != "tool_result":
            if plan.is_nested:
                return call("clerk", task=str(Plan(f"{plan.task}/clerk", plan.tools)))
            # A task is named by its place, so a repeat is also noticed under a new call id.
            return [call(name, task=f"{plan.task}/{name}") for name in plan.tools]
        if (
            OUTAGE in plan.tools
            and not plan.is_nested
            and not has_line(ledger, "refused", plan.task)
        ):
            write("refused", plan.task)
            return Failure(503)
        return FINISHED

    client = ScriptedModel(respond=respond, record=False).client()
    tools = build_tools(write)
    clerk = Agent("claude-sonnet-5-6", client=client, tools=tools, retry=Retry(attempts=1))
    return clerk.replace(tools=[*tools, clerk.as_tool("clerk", "Does the work.")])
