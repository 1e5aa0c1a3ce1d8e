"""What the cases share."""

from contextlib import asynccontextmanager
from functools import partial

from fanloop import Agent, tool
from fanloop.testing import Reply, ScriptedModel

from ..workloads import MODEL

LINE = "The quick brown fox jumps over the lazy dog again.\n"


@tool(read_only=True)
async def fetch() -> str:
    return "x" * 300


def agent_for(*steps, respond=None, window=None, **settings):
    model = ScriptedModel(
        *steps, respond=respond, context_window=window, record=False, strict=False
    )
    return Agent(
        MODEL, client=model.client(), max_rounds=10_000, max_parallel_calls=256, **settings
    )


async def one_round(tools, calls, expected, **settings):
    agent = agent_for(Reply(*calls, delta_size=4096), "Done.", tools=tools, **settings)
    results = (await agent.run("Go.")).conversation.messages[2]["content"]
    assert len(results) == len(calls)
    assert not any(each.get("is_error") for each in results), results[0]
    for result in results:
        assert expected in result["content"], result


def plain(run, **settings):
    """A case that needs no setting up."""

    @asynccontextmanager
    async def case(size):
        yield partial(run, size, **settings)

    return case
