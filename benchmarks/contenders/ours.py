"""fanloop, with its default client and every default on but the round limit, which `long` would pass."""

import os
from contextlib import asynccontextmanager

from fanloop import Agent, tool

from ..workloads import MAX_TOKENS, MODEL


@asynccontextmanager
async def connect(setup):
    if setup.logs:
        import structlog

        structlog.configure(
            processors=[
                structlog.contextvars.merge_contextvars,
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper(fmt="iso"),
                structlog.processors.JSONRenderer(),
            ],
            logger_factory=structlog.WriteLoggerFactory(open(os.devnull, "w")),  # noqa: SIM115 (for the process's life)
        )
    if setup.client == "default":
        yield None
    else:
        from . import sdk_runner

        async with sdk_runner.connect(setup) as client:
            yield client


def define(function, setup):
    return tool(read_only=setup.early)(function)


def build(client, tools, setup):
    agent = Agent(MODEL, tools=tools, client=client, max_tokens=MAX_TOKENS, max_rounds=100_000)

    async def converse(prompt):
        if not setup.events:
            return (await agent.run(prompt)).text
        async with agent.stream(prompt) as run:
            async for _ in run:
                pass
        return run.result.text

    return converse
