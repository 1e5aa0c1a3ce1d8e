"""The routes. A conversation is stored under its user's name, so nobody can reach another's."""

import hashlib
import secrets
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated
from uuid import UUID

from ag_ui.core import RunAgentInput
from fastapi import Cookie, Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field, StrictBool
from starlette.middleware.trustedhost import TrustedHostMiddleware

from fanloop import Agent, Conversation
from fanloop.stores import SQLiteStore
from fanloop.web import AGUIResponse, SSEResponse, invalid_body

from .shop import SHOW, VISIBLE

PAGE = Path(__file__).parent / "page"


async def current_user(session: Annotated[str | None, Cookie(min_length=32)] = None) -> str:
    """Each browser is an anonymous user. Put your own sign-in here."""
    if session is None:
        raise HTTPException(401, "Load the page first.")
    return hashlib.sha256(
        session.encode()
    ).hexdigest()  # the database must not hold the cookie itself


User = Annotated[str, Depends(current_user)]


class Turn(BaseModel):
    prompt: str | None = Field(default=None, max_length=20_000)
    approvals: dict[str, StrictBool] = {}


def create_app(agent: Agent[str, str], database: str | Path) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI):
        async with SQLiteStore(database) as store:
            yield {"store": store}

    app = FastAPI(
        lifespan=lifespan,
        max_body_size=1_000_000,
        exception_handlers={RequestValidationError: invalid_body},
    )
    # Otherwise any site could reach this one through a name of its own that it points at 127.0.0.1.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/")
    async def page(request: Request):
        policy = "default-src 'self'; img-src data:; frame-ancestors 'none'"
        response = FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": policy})
        if "session" not in request.cookies:
            # Lax, as Strict would hide the cookie from a visit by link, which would then replace it.
            response.set_cookie(
                "session", secrets.token_urlsafe(32), max_age=365 * 86400, httponly=True
            )
        return response

    @app.post("/conversations/{id}")
    async def take_turn(id: UUID, turn: Turn, user: User, request: Request):
        held = request.state.store.open(f"{user}/{id}")
        return SSEResponse(
            agent, turn.prompt, conversation=held, approvals=turn.approvals, deps=user, show=SHOW
        )

    @app.get("/conversations/{id}")
    async def read(id: UUID, user: User, request: Request):
        try:
            return transcript(await request.state.store.read(f"{user}/{id}"))
        except KeyError:
            raise HTTPException(404, "There is no such conversation.") from None

    @app.post("/agui")
    async def agui(body: RunAgentInput, user: User, request: Request):
        held = request.state.store.open(f"{user}/{body.thread_id}")
        return AGUIResponse(agent, body, conversation=held, deps=user, show=SHOW)

    return app


def transcript(conversation: Conversation) -> list[dict]:
    """The history for a page that is loaded again, with no more in it than the stream shows."""
    items, calls = [], {}
    for message in conversation.messages:
        for block in message["content"]:
            if block["type"] == "text":
                items.append({"role": message["role"], "text": block["text"]})
            elif block["type"] == "tool_use":
                calls[block["id"]] = call = {
                    "call_id": block["id"],
                    "name": block["name"],
                    "outcome": "unfinished",
                }
                if call["name"] in VISIBLE:
                    call["input"] = block["input"]
                items.append(call)
            elif block["type"] == "tool_result":
                call = calls[block["tool_use_id"]]
                call["outcome"] = "error" if block.get("is_error") else "ok"
                if call["name"] in VISIBLE:
                    call["content"] = block.get("content")
    for pending in conversation.pending:
        calls[pending.id]["outcome"] = "waiting"
    return items
