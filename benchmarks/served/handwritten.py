"""The loop that people write first, on the SDK's faster transport. It sends the text alone, and stores nothing."""

import asyncio

import anthropic
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from ..contenders.sdk_runner import connect
from ..workloads import MAX_TOKENS, MODEL, Setup
from .routes import Message, closing, text_frame


def application(work):
    client = connect(Setup())
    tools = [anthropic.beta_async_tool(work).to_dict()]
    app = FastAPI(lifespan=closing(client))

    async def answer(call):
        return {"type": "tool_result", "tool_use_id": call.id, "content": await work(**call.input)}

    async def frames(prompt):
        messages = [{"role": "user", "content": prompt}]
        while True:
            async with client.messages.stream(
                model=MODEL, max_tokens=MAX_TOKENS, messages=messages, tools=tools
            ) as stream:
                async for text in stream.text_stream:
                    yield text_frame(text)
                reply = await stream.get_final_message()
            if reply.stop_reason != "tool_use":
                return
            calls = [block for block in reply.content if block.type == "tool_use"]
            results = await asyncio.gather(*map(answer, calls))
            content = [block.to_dict(exclude_none=True) for block in reply.content]
            messages.append({"role": "assistant", "content": content})
            messages.append({"role": "user", "content": results})

    @app.post("/chats/{id}")
    async def turn(id: str, message: Message):
        return StreamingResponse(frames(message.text), media_type="text/event-stream")

    return app
