"""The loop that people write first: `messages.stream()` and `gather`, with no validation, timeouts or retries."""

import asyncio

from ..workloads import MAX_TOKENS, MODEL
from .sdk_runner import connect, define

__all__ = ["build", "connect", "define"]


def build(client, tools, setup):
    definitions = [tool.to_dict() for tool in tools]
    functions = {tool.name: tool.func for tool in tools}

    async def answer(call):
        return {
            "type": "tool_result",
            "tool_use_id": call.id,
            "content": await functions[call.name](**call.input),
        }

    async def converse(prompt):
        messages = [{"role": "user", "content": prompt}]
        while True:
            async with client.messages.stream(
                model=MODEL, max_tokens=MAX_TOKENS, messages=messages, tools=definitions
            ) as stream:
                async for _ in stream:
                    pass
                reply = await stream.get_final_message()
            if reply.stop_reason != "tool_use":
                return reply.content[0].text
            results = await asyncio.gather(
                *(answer(block) for block in reply.content if block.type == "tool_use")
            )
            # Dumped once, since the SDK would otherwise dump every earlier block again in each request.
            content = [block.to_dict(exclude_none=True) for block in reply.content]
            messages += [
                {"role": "assistant", "content": content},
                {"role": "user", "content": results},
            ]

    return converse
