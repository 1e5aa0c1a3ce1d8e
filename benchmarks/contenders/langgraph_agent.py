"""LangGraph's `create_agent`, given the SDK's faster transport, with no checkpointer."""

from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool

from ..workloads import MAX_TOKENS, MODEL
from .sdk_runner import connect

__all__ = ["build", "connect", "define"]


def define(function, setup):
    return tool(function, parse_docstring=True)


def make_agent(client, tools, checkpointer=None):
    model = ChatAnthropic(model=MODEL, max_tokens=MAX_TOKENS, async_client=client)
    return create_agent(model, tools, checkpointer=checkpointer)


def build(client, tools, setup):
    agent = make_agent(client, tools)

    async def converse(prompt):
        start = {"messages": [{"role": "user", "content": prompt}]}
        async for mode, data in agent.astream(start, stream_mode=["messages", "values"]):
            if mode == "values":
                state = data
        return state["messages"][-1].text

    return converse
