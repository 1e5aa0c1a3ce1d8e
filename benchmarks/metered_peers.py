"""Three of the metered workloads on the peers, with caching on, as they come and at their best.

A peer at its best has what a careful user would add for that very workload: a head start for the
first sibling, the one-hour cache for slow calls, and endless retries behind a semaphore for a flood.
"""

import argparse
import asyncio
import logging
import os
import random
import selectors
import site
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import anthropic
import anyio

from . import metered
from .metered import MODEL, SYSTEM_FRAME, Simulation, filler
from .report import table
from .rig import QUIET, peers_python

MAX_TOKENS = 8192


class Care(NamedTuple):
    """What the user of a peer has added."""

    head_start: float = 0
    ttl: str = "5m"
    retries: int = anthropic.DEFAULT_MAX_RETRIES
    at_once: int | None = None


BEST = {
    "siblings": Care(head_start=2.5),
    "slow": Care(ttl="1h"),
    "flood": Care(retries=1_000_000, at_once=10),
}


class VirtualLoop(asyncio.SelectorEventLoop):
    """What trio's `MockClock` is to fanloop, for peers that run only on asyncio."""

    def __init__(self):
        self.autojump_threshold = None
        self._now = 0.0
        selector = selectors.DefaultSelector()
        self._really_select = selector.select
        selector.select = self._select
        super().__init__(selector)
        self._clock_resolution = 1e-6  # at a nanosecond, rounding would keep a timer from firing

    def time(self):
        return self._now

    def _select(self, timeout):
        if self.autojump_threshold is None or timeout is None:
            return self._really_select(timeout)
        self._now += timeout
        return self._really_select(0)

    def run_in_executor(self, executor, function, *args):
        """At once, since the clock would not wait for a thread."""
        future = self.create_future()
        future.set_result(function(*args))
        return future


def sdk_runner(client, system, work, cache):
    tools = [anthropic.beta_async_tool(work)]

    async def converse(prompt):
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=MAX_TOKENS,
            system=[{"type": "text", "text": system, "cache_control": cache}],
            messages=[{"role": "user", "content": prompt}],
            tools=tools,
            cache_control=cache,
        )
        return (await runner.until_done()).content[0].text

    return converse


def pydantic_agent(client, system, work, cache):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(MODEL, provider=AnthropicProvider(anthropic_client=client))
    settings = {
        "max_tokens": MAX_TOKENS,
        "anthropic_cache_instructions": cache["ttl"],
        "anthropic_cache": cache["ttl"],
    }
    agent = Agent(model, instructions=system, tools=[work], model_settings=settings)

    async def converse(prompt):
        return (await agent.run(prompt)).output

    return converse


def langgraph_agent(client, system, work, cache):
    from langchain.agents import create_agent
    from langchain_anthropic import ChatAnthropic
    from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware

    model = ChatAnthropic(model=MODEL, max_tokens=MAX_TOKENS, async_client=client)
    caching = AnthropicPromptCachingMiddleware(ttl=cache["ttl"])
    agent = create_agent(model, [work], system_prompt=system, middleware=[caching])

    async def converse(prompt):
        state = await agent.ainvoke({"messages": [{"role": "user", "content": prompt}]})
        return state["messages"][-1].text

    return converse


PEERS = {"SDK runner": sdk_runner, "pydantic-ai": pydantic_agent, "LangGraph": langgraph_agent}


class PeerSimulation(Simulation):
    """A workload on a peer."""

    def __init__(self, workload, build, care):
        super().__init__(workload)
        self.build = build
        self.care = care
        self.places = anyio.Semaphore(care.at_once) if care.at_once else nullcontext()

    async def agent(self, number):
        client = self.model.client(max_retries=self.care.retries)
        await client.messages.count_tokens(model=MODEL, messages=[])
        system = filler(self.workload.system - SYSTEM_FRAME)
        cache = {"type": "ephemeral", "ttl": self.care.ttl}
        return SimpleNamespace(converse=self.build(client, system, self.work, cache))

    async def take(self, number, turn, agent):
        await anyio.sleep(turn.start + (self.care.head_start if number else 0))
        start = anyio.current_time()
        try:
            async with self.places:
                text = await agent.converse(f"{number}: {filler(turn.prompt)}")
        except Exception as error:
            if getattr(error, "status_code", None) != 429:
                raise
            return
        if text == filler(turn.output):
            self.answered.append((turn, anyio.current_time() - start))


def measure(workload, build, care):
    simulation = PeerSimulation(workload, build, care)
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        seconds = runner.run(simulation.run(runner.get_loop()))
    return metered.figures_of(simulation, seconds)


def cell(key, figures):
    """A cost needs an answered turn, and a time needs all of them."""
    if key in ("answered", "rejected"):
        return f"{figures[key]:.0%}"
    is_known = figures["answered"] == 1 if key == "time" else figures["answered"] > 0
    return f"{figures[key]:.2f}" if is_known else "-"


def section(results):
    """`results` has, by workload and runtime, the figures of each way in which it ran."""
    ideals = {"answered": "100%", "rejected": "0%", "cost": "1.00", "time": "1.00"}
    rows = []
    for name, runtimes in results.items():
        for key, ideal in ideals.items():
            cells = [[cell(key, figures) for figures in ways] for ways in runtimes.values()]
            if any(each != ideal for ways in cells for each in ways):
                rows.append([f"`{name}`, {key}", *map(" / ".join, cells)])
    return table(["As it comes / at its best", *runtimes], rows)


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}.metered_peers", description=__doc__)
    parser.add_argument(
        "--tiny", action="store_true", help="a few turns, and only the SDK's runner"
    )
    options = parser.parse_args()
    logging.disable()
    os.environ.update(QUIET)
    peers = {"SDK runner": sdk_runner} if options.tiny else PEERS
    if not options.tiny:  # that environment has our versions of all that the two share
        site.addsitedir(str(next(Path(peers_python()).parents[1].glob("lib/*/site-packages"))))

    results = {}
    for name, best in BEST.items():
        random.seed(0)
        size = 0.01 if options.tiny else 0.2 if name == "flood" else 1
        workload = metered.workloads(size)[name]
        results[name] = {"fanloop": [metered.measure(workload)]}
        for peer, build in peers.items():
            results[name][peer] = [measure(workload, build, care) for care in (Care(), best)]
            print(f"{name} on {peer} is done", file=sys.stderr)
    print(section(results))


if __name__ == "__main__":
    main()
