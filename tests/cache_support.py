"""Agents whose runs wait at a rate limit, keep the prompt cache, or miss it."""

import anyio
from support import MODEL

from fanloop import Agent, tool
from fanloop.testing import RateLimits, ScriptedModel, call

MANUAL = "Follow the manual. " * 500  # long enough to be cached


def with_a_long_call(**settings):
    """It refreshes the cache twice. Run it on a virtual clock."""

    @tool(timeout=3600)
    async def build() -> str:
        await anyio.sleep(700)
        return "built"

    model = ScriptedModel(call("build"), "Done.")
    return Agent(MODEL, system=MANUAL, tools=[build], client=model.client(), **settings), model


def with_a_miss(**settings):
    """The model forgets its cache during the call, and the run cannot tell why."""

    async def build() -> str:
        model.advance(700)
        return "built"

    model = ScriptedModel(call("build"), "Done.")
    return Agent(MODEL, system=MANUAL, tools=[build], client=model.client(), **settings), model


def at_a_limit(**settings):
    """Its second request waits in the queue. Run it on a virtual clock."""

    async def build() -> str:
        return "built"

    model = ScriptedModel(call("build"), "Done.", rate_limits=RateLimits(requests=1))
    return Agent(MODEL, tools=[build], client=model.client(), **settings), model
