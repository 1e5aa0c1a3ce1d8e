"""A lead agent has three sub-agents read files and an MCP server, and returns a typed report.

It needs the `mcp` extra. The model is scripted, and the tools are real. To ask Claude, call
`research(client=None)`.
"""

import json
import re
import sys
from pathlib import Path

import anyio
from pydantic import BaseModel

from fanloop import Agent, Budget
from fanloop.testing import ScriptedModel, call
from fanloop_tools import file_tools
from fanloop_tools.mcp import Server

MODEL = "claude-sonnet-5-6"
SHOP = Path(__file__).parent / "shop"
TEAS = ["assam", "rooibos", "sencha"]


class Finding(BaseModel):
    tea: str
    weeks_of_stock: float
    weeks_to_deliver: float


class Report(BaseModel):
    findings: list[Finding]
    will_run_out: list[str]


async def research(client):
    async with Server(
        "shop", command=sys.executable, args=[SHOP / "server.py"], only=["stock"], trusted=True
    ) as shop:
        analyst = Agent(
            MODEL,
            system="Study one tea. The files have its sales and delivery, and the shop its stock.",
            tools=[*file_tools(SHOP / "notes", read_only=True), *shop.tools],
            output=Finding,
            client=client,
        )
        lead = Agent(
            MODEL,
            system="Give each tea to an analyst, all at once, and report on their findings.",
            tools=[analyst.as_tool("analyst", "Studies the supply of one tea.", read_only=True)],
            output=Report,
            budget=Budget(tokens=100_000, seconds=120),  # the analysts spend from it too
            client=client,
        )
        return await lead.run(
            f"Which of {', '.join(TEAS)} will run out before a new order arrives?", on_event=show
        )


def show(event):
    if event.type == "subagent_event" and event.event.type == "tool_finished":
        print(f"analyst {event.call_id[-4:]}  {event.event.name}: {event.event.content!r}")


def play_the_model(request):
    """Stands in for Claude. Its answers are worked out from what the tools returned."""
    last = request["messages"][-1]["content"]
    results = [block["content"] for block in last if block["type"] == "tool_result"]
    if request["tools"][0]["name"] == "analyst":
        if not results:
            return [call("analyst", task=tea) for tea in TEAS]
        findings = [json.loads(text) for text in results]
        short = [
            each["tea"] for each in findings if each["weeks_of_stock"] < each["weeks_to_deliver"]
        ]
        return json.dumps({"findings": findings, "will_run_out": short})
    tea = request["messages"][0]["content"][0]["text"]
    if not results:
        return [call("search_files", pattern=tea), call("shop__stock", tea=tea)]
    notes, stock = results
    sold, weeks = (int(re.search(rf"(\d+) {unit}", notes)[1]) for unit in ("tins", "week"))
    return json.dumps({"tea": tea, "weeks_of_stock": int(stock) / sold, "weeks_to_deliver": weeks})


if __name__ == "__main__":
    result = anyio.run(research, ScriptedModel(respond=play_the_model).client())
    print(result.output.model_dump_json(indent=2))
    print(f"{result.usage.requests} requests, {result.usage.total_tokens} tokens")
