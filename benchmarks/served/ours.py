"""fanloop's responses as the web guide has them, with every default on."""

from contextlib import asynccontextmanager

from ag_ui.core import RunAgentInput
from fastapi import FastAPI

from fanloop import Agent, Conversation, tool
from fanloop.runs import Runs
from fanloop.web import AGUIResponse, SSEResponse

from ..databases import empty_database
from ..workloads import MAX_TOKENS, MODEL
from .routes import Message


def application(work, *, agui=False, stored=False):
    agent = Agent(MODEL, tools=[tool(read_only=True)(work)], max_tokens=MAX_TOKENS)

    @asynccontextmanager
    async def lifespan(app):
        with empty_database(None) as make_store:
            async with make_store() as store, Runs(store, agent) as app.state.runs:
                yield

    app = FastAPI(lifespan=lifespan if stored else None)

    async def sse_turn(id: str, message: Message):
        if stored:
            return SSEResponse(app.state.runs, message.text, conversation=id)
        return SSEResponse(agent, message.text)

    async def agui_turn(id: str, body: RunAgentInput):
        if stored:
            return AGUIResponse(app.state.runs, body, conversation=id)
        return AGUIResponse(agent, body, conversation=Conversation())

    app.post("/chats/{id}")(agui_turn if agui else sse_turn)
    return app
