"""The SDK's tool runner. It uses message threads by default, so it sends only what is new."""

import functools

import anthropic
import anyio

from ..workloads import MAX_TOKENS, MODEL


async def _pass_through(request, call_next):
    return await call_next(request)


def connect(setup):
    if setup.client == "httpx2" or setup.loop == "trio":
        return anthropic.AsyncAnthropic()
    middleware = [_pass_through] if setup.client == "middleware" else None
    return anthropic.AsyncAnthropic(
        http_client=anthropic.DefaultAioHttpClient(), middleware=middleware
    )


def define(function, setup):
    if not setup.sync:
        return anthropic.beta_async_tool(function)

    @functools.wraps(function)
    async def in_thread(**input):
        return await anyio.to_thread.run_sync(functools.partial(function, **input))

    return anthropic.beta_async_tool(in_thread)


def build(client, tools, setup):
    threading = {"thread": False} if setup.thread is False else {}

    async def converse(prompt):
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=MAX_TOKENS,
            messages=[{"role": "user", "content": prompt}],
            tools=tools,
            stream=True,
            run_tools_eagerly=setup.early,
            **threading,
        )
        async for stream in runner:
            if setup.events:
                async for _ in stream:
                    pass
            message = await stream.get_final_message()
        return message.content[0].text

    return converse
