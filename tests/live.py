"""Checks against the real API, which cost a few cents. pytest does not collect this file by itself.

    python -m pytest tests/live.py --noconftest

`--noconftest` keeps ANTHROPIC_API_KEY, which the other tests drop. FANLOOP_LIVE_MODEL picks the model.
"""

import os

import pytest
from pydantic import BaseModel

from fanloop import Agent, RequestRejected, tool

MODEL = os.environ.get("FANLOOP_LIVE_MODEL", "claude-sonnet-5-6")
SYSTEM = (
    "Use the tools, in parallel where you can. " + "Be exact and brief. " * 1200
)  # long enough to be cached

pytestmark = pytest.mark.skipif(
    "ANTHROPIC_API_KEY" not in os.environ, reason="needs a key, and --noconftest"
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Warmest(BaseModel):
    city: str
    celsius: int


@tool(read_only=True)
async def temperature(city: str) -> int:
    """The temperature in a city now, in degrees Celsius."""
    return {"Oslo": 4, "Lima": 23}.get(city, 15)


async def test_tool_rounds_with_thinking_caching_and_a_changed_setup():
    settings = {
        "tools": [temperature],
        "max_tokens": 4000,
        "params": {"thinking": {"type": "adaptive"}},
    }
    first = await Agent(MODEL, system=SYSTEM, **settings).run("How warm are Oslo and Lima?")
    assert "23" in first.text and first.rounds >= 2
    assert first.usage.cache_read_input_tokens > 0

    typed = Agent(MODEL, system="Answer from the conversation.", output=Warmest, **settings)
    second = await typed.run("Which was warmest?", conversation=first.conversation)
    assert second.output == Warmest(city="Lima", celsius=23)


async def test_an_unknown_model_is_named():
    with pytest.raises(RequestRejected, match="no-such-model"):
        await Agent("no-such-model").run("Hello")
