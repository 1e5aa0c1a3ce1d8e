"""The agent whose workers are stopped and raced. It has sub-agents, approvals, steering and a budget."""

import os
import random

import anyio

from fanloop import Agent, Budget, Context, tool
from fanloop.testing import Reply, ScriptedModel, call, thinking

from .ledger import ledger_writer

REQUEST_TOKENS = 1000
BUDGET_TOKENS = 8 * REQUEST_TOKENS  # it runs out inside a sub-agent


def build_agent(ledger, *, finish, steer=None):
    """`steer(conversation_id, text)` returns once the text is stored."""
    write = ledger_writer(ledger)

    def make(name, **options):
        async def work(ctx: Context[None], task: str) -> str:
            await anyio.sleep(random.uniform(0, 0.002))
            write("ran", ctx.call_id, name, task)
            if name == "steer" and steer:
                text = f"Steering {ctx.call_id}."
                await steer(conversation_of(task), text)
                write("steered", text)
            await anyio.sleep(random.uniform(0, 0.002))
            return f"done by {os.getpid()}"

        return tool(name=name, **options)(work)

    def agent_with(tools, max_steps):
        def respond(request):
            messages = request["messages"]
            task = messages[0]["content"][0]["text"]
            write("asked", conversation_of(task))
            for block in messages[-1]["content"]:
                if block["type"] == "tool_result":
                    write("shown", block["tool_use_id"], block["content"])
            usage = {"input_tokens": REQUEST_TOKENS, "output_tokens": 0}
            step = sum(message["content"][-1]["type"] == "tool_use" for message in messages)
            if finish or step >= max_steps:
                return Reply("Finished.", usage=usage)
            # A task is named by its place, so it is also noticed if a lost reply is asked for
            # again, or a sub-agent begins anew, under new call ids.
            calls = [call(each.name, task=f"{task}/{step}") for each in tools]
            return Reply(thinking("Next."), *calls, usage=usage)

        client = ScriptedModel(respond=respond, record=False).client()
        # Every other worker is, in effect, a new release.
        system = f"Release {os.getpid() % 2}."
        return Agent("claude-sonnet-5-6", client=client, tools=tools, system=system)

    effects = [make("write"), make("upsert", idempotent=True)]
    pay = make("pay", approval=True)
    tools = [
        make("look", read_only=True),
        *effects,
        make("migrate", exclusive=True),
        make("steer", exclusive=True, idempotent=True),  # no other call's write takes it along
        pay,
        agent_with([*effects, pay], max_steps=1).as_tool("clerk", "Does a part of the work."),
    ]
    return agent_with(tools, max_steps=10**6).replace(budget=Budget(tokens=BUDGET_TOKENS))


def conversation_of(task):
    return task.partition("/")[0]
