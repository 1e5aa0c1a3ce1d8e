"""LangGraph with a SQLite checkpointer, given the SDK's faster transport. It sends the text alone.

Its durability is the default, which saves each step while the next one runs.
"""

from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory

from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from langchain_core.messages import AIMessageChunk
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from ..contenders.langgraph_agent import connect, define, make_agent
from ..workloads import Setup
from .routes import Message, text_frame


def application(work):
    @asynccontextmanager
    async def lifespan(app):
        with TemporaryDirectory() as folder:
            opening = AsyncSqliteSaver.from_conn_string(f"{folder}/store.db")
            async with connect(Setup()) as client, opening as saver:
                app.state.agent = make_agent(client, [define(work, Setup())], checkpointer=saver)
                yield

    app = FastAPI(lifespan=lifespan)

    async def frames(id, prompt):
        start = {"messages": [{"role": "user", "content": prompt}]}
        config = {"configurable": {"thread_id": id}}
        async for message, _ in app.state.agent.astream(start, config, stream_mode="messages"):
            if isinstance(message, AIMessageChunk) and (text := message.text):
                yield text_frame(text)

    @app.post("/chats/{id}")
    async def turn(id: str, message: Message):
        return StreamingResponse(frames(id, message.text), media_type="text/event-stream")

    @app.get("/chats/{id}")
    async def stored_replies(id: str):
        state = await app.state.agent.aget_state({"configurable": {"thread_id": id}})
        return sum(message.type == "ai" for message in state.values["messages"])

    return app
