"""Work that must stop when its call does runs in a process, since a thread cannot be killed.

    python examples/killable.py

It runs on a scripted model, and needs no key.
"""

import re

import anyio
import anyio.to_process

from fanloop import Agent, tool
from fanloop.testing import ScriptedModel, call


def find_all(pattern: str, text: str) -> list[str]:
    """For another process, this must be at the top level, and use values that pickle can carry."""
    return re.findall(pattern, text)


@tool(read_only=True, timeout=5)
async def search(pattern: str, text: str) -> list[str]:
    """Find every match of a regular expression in a text."""
    # `cancellable` kills the process when the call times out or its run is cancelled.
    return await anyio.to_process.run_sync(find_all, pattern, text, cancellable=True)


async def main() -> None:
    text = "a" * 64 + "!"
    model = ScriptedModel(
        call("search", pattern="(a+)+$", text=text),  # backtracks for centuries
        call("search", pattern="a!", text=text),
        "The text ends in an exclamation mark.",
    )
    agent = Agent("claude-sonnet-5-6", client=model.client(), tools=[search])
    async with agent.stream("How does the text end?") as run:
        async for event in run:
            if event.type == "tool_finished":
                print(f"{event.outcome}: {event.content}")
    print(run.result.text)


# Each worker imports this file, and must not run it.
if __name__ == "__main__":
    anyio.run(main)
