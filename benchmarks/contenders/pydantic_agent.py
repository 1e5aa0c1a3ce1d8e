"""pydantic-ai, given the SDK's faster transport."""

from pydantic_ai import Agent, Tool, UsageLimits
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from ..workloads import MAX_TOKENS, MODEL
from .sdk_runner import connect

__all__ = ["build", "connect", "define"]


def define(function, setup):
    return Tool(function)


def make_agent(client, tools):
    model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
    return Agent(model, tools=tools, model_settings={"max_tokens": MAX_TOKENS})


def build(client, tools, setup):
    agent = make_agent(client, tools)

    async def converse(prompt):
        async with agent.run_stream_events(
            prompt, usage_limits=UsageLimits(request_limit=None)
        ) as events:
            async for event in events:
                last = event
        return last.result.output

    return converse
