"""fanloop's responses as the web guide has them."""

from contextlib import asynccontextmanager

from ag_ui.core import RunAgentInput
from fastapi import FastAPI

from fanloop import Agent, Conversation, tool
from fanloop.runs import Runs
from fanloop.web import AGUIResponse, SSEResponse

from ..databases import empty_database
from ..workloads import MAX_TOKENS, MODEL
from .routes import Message


def application(work, *, agui, stores, read_only):
    agent = Agent(MODEL, tools=[tool(read_only=read_only)(work)], max_tokens=MAX_TOKENS)

    @asynccontextmanager
    async def lifespan(app):
        with empty_database(None) as make_store:
            async with (
                make_store() as app.state.store,
                Runs(app.state.store, agent) as app.state.runs,
            ):
                yield

    app = FastAPI(lifespan=lifespan if stores else None)

    async def sse_turn(id: str, message: Message):
        if stores:
            return SSEResponse(app.state.runs, message.text, conversation=id)
        return SSEResponse(agent, message.text)

    async def agui_turn(id: str, body: RunAgentInput):
        if stores:
            return AGUIResponse(app.state.runs, body, conversation=id)
        return AGUIResponse(agent, body, conversation=Conversation())

    @app.get("/chats/{id}")
    async def stored_replies(id: str):
        conversation = await app.state.store.read(id)
        return sum(message["role"] == "assistant" for message in conversation.messages)

    app.post("/chats/{id}")(agui_turn if agui else sse_turn)
    return app
