"""fanloop, with its default client and every default on but the round limit, which `long` would pass."""

import os
from contextlib import asynccontextmanager

from fanloop import Agent, Client, tool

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
    if setup.client in ("default", "tenant"):
        yield None
    else:
        from . import sdk_runner

        async with sdk_runner.connect(setup) as client:
            yield client


def define(function, setup):
    background_after = getattr(function, "background_after", None)
    return tool(read_only=setup.early, background_after=background_after)(function)


def build(client, tools, setup):
    shared = Agent(
        MODEL,
        tools=tools,
        client=client,
        max_tokens=MAX_TOKENS,
        max_rounds=100_000,
        thread=bool(setup.thread),
    )

    async def converse(prompt):
        agent = shared
        if setup.client == "tenant":
            agent = shared.replace(client=Client(api_key=os.environ["ANTHROPIC_API_KEY"]))
        if not setup.events:
            return (await agent.run(prompt)).text
        async with agent.stream(prompt) as run:
            async for _ in run:
                pass
        return run.result.text

    return converse
