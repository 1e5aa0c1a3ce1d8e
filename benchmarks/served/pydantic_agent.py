"""pydantic-ai's AG-UI adapter, given the SDK's faster transport. It stores nothing."""

from fastapi import FastAPI, Request
from pydantic_ai.ui.ag_ui import AGUIAdapter

from ..contenders.pydantic_agent import connect, make_agent
from ..workloads import Setup
from .routes import closing


def application(work):
    client = connect(Setup())
    agent = make_agent(client, [work])
    app = FastAPI(lifespan=closing(client))

    @app.post("/chats/{id}")
    async def turn(id: str, request: Request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    return app
