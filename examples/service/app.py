"""The routes. A conversation is stored under its user's name, so nobody can reach another's.

No request owns a turn: `Runs` does. The page reads a conversation, and watches its events.
"""

import hashlib
import secrets
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

from ag_ui.core import RunAgentInput
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field, StrictBool, StrictInt
from starlette.middleware.trustedhost import TrustedHostMiddleware

from fanloop import Agent, Conversation, ConversationBusy, Decision, PendingCall
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore, Summary
from fanloop.web import AGUIResponse, SSEResponse, http_errors, invalid_body

from .shop import SHOW, Desk, Refunds

PAGE = Path(__file__).parent / "page"
POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
REMEMBERED_ROWS = 10_000


def session_of(request: Request) -> str | None:
    """A cookie that is short enough to guess counts as none."""
    session = request.cookies.get("session", "")
    return session if len(session) >= 32 else None


async def current_user(request: Request) -> str:
    """Each browser is an anonymous user. Put your own sign-in here."""
    session = session_of(request)
    if session is None:
        raise HTTPException(401, "Load the page first.")
    # The database must not hold the cookie itself.
    return hashlib.sha256(session.encode()).hexdigest()


User = Annotated[str, Depends(current_user)]


async def stored_id(id: UUID, user: User) -> str:
    return f"{user}/{id}"


StoredId = Annotated[str, Depends(stored_id)]


class Message(BaseModel):
    id: UUID  # chosen by the page, so that it can send a message again if the response is lost
    text: str = Field(max_length=20_000)


class Verdict(BaseModel, extra="forbid"):
    call_id: str
    approved: StrictBool
    euros: StrictInt | None = None  # if the person has lowered a refund


class Answer(BaseModel):
    call_id: str
    value: Any


def lowered(call: PendingCall, euros: int) -> dict[str, Any]:
    """A refund's arguments with a smaller amount. No other edit is the browser's to make."""
    if call.name != "refund" or not 0 < euros <= int(call.input["euros"]):
        raise HTTPException(422, "Only a refund can be changed, and only to a smaller amount.")
    return {**call.input, "euros": euros}


class Listing:
    """Owns the rows of the list. The page polls it, so a journal is read only once it has changed."""

    def __init__(self, store: SQLiteStore) -> None:
        self._store = store
        self._rows: dict[Summary, dict[str, str]] = {}

    async def newest(self, user: str, limit: int) -> list[dict[str, str]]:
        if len(self._rows) > REMEMBERED_ROWS:
            self._rows.clear()
        rows = []
        for summary in await self._store.list(f"{user}/", limit=limit):
            with suppress(KeyError):  # the conversation was deleted meanwhile
                if summary not in self._rows:
                    self._rows[summary] = await self._read_row(summary.id)
                rows.append(self._rows[summary])
        return rows

    async def _read_row(self, id: str) -> dict[str, str]:
        conversation = await self._store.read(id)
        words = [item.text for item in conversation.transcript() if item.type == "user"]
        title = words[0][:80] if words else ""
        return {"id": id.partition("/")[2], "title": title, "status": conversation.status}


def create_app(agent: Agent[Desk, str], database: Path) -> FastAPI:
    refunds = Refunds(database.with_suffix(".refunds.db"))

    async def run(id: str, conversation: Conversation):
        user = id.partition("/")[0]
        return await agent.run(conversation=conversation, deps=Desk(user, refunds))

    store = SQLiteStore(database)
    runs = Runs(store, run)
    listing = Listing(store)

    @asynccontextmanager
    async def lifespan(_: FastAPI):
        async with store, runs:
            yield

    app = FastAPI(
        lifespan=lifespan,
        max_body_size=1_000_000,
        exception_handlers={RequestValidationError: invalid_body},
    )
    # Otherwise any site could reach this one through a name of its own that points at 127.0.0.1.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.mount("/page", StaticFiles(directory=PAGE))

    @app.get("/")
    async def page(request: Request):
        headers = {"Content-Security-Policy": POLICY, "Cache-Control": "no-store"}
        response = FileResponse(PAGE / "index.html", headers=headers)
        if session_of(request) is None:
            # Lax, as Strict would hide the cookie from a visit by link, which would replace it.
            session = secrets.token_urlsafe(32)
            response.set_cookie("session", session, max_age=365 * 86400, httponly=True)
        return response

    @app.get("/conversations")
    async def conversations(user: User, limit: int = 30):
        with http_errors():
            return await listing.newest(user, limit)

    @app.get("/conversations/{id}")
    async def read(stored: StoredId):
        with http_errors():
            conversation = await runs.read(stored)
        return SHOW.snapshot(conversation)

    @app.get("/conversations/{id}/events")
    async def watch(stored: StoredId):
        return SSEResponse(runs, conversation=stored, show=SHOW)

    @app.post("/conversations/{id}/messages", status_code=204)
    async def say(stored: StoredId, message: Message):
        with http_errors():
            try:
                await runs.start(stored, message.text, prompt_id=str(message.id))
            except ConversationBusy:  # the agent is at work, so the message steers it
                await runs.send(stored, message.text, prompt_id=str(message.id))

    async def waiting_call(stored: str, id: str) -> PendingCall:
        """The result of a job that was handed off is the carrier's to give, not the browser's."""
        for call in (await runs.read(stored)).pending:
            if call.id == id and call.kind != "external":
                return call
        raise HTTPException(422, "No such call waits for you.")

    @app.post("/conversations/{id}/decisions", status_code=204)
    async def decide(stored: StoredId, user: User, verdict: Verdict):
        kind = "approve" if verdict.approved else "deny"
        with http_errors():
            call = await waiting_call(stored, verdict.call_id)
            edited = None if verdict.euros is None else lowered(call, verdict.euros)
            await runs.decide(stored, Decision(call.id, kind, by=user, input=edited))

    @app.post("/conversations/{id}/answers", status_code=204)
    async def answer(stored: StoredId, user: User, answer: Answer):
        with http_errors():
            call = await waiting_call(stored, answer.call_id)
            await runs.decide(stored, Decision(call.id, "answer", answer.value, by=user))

    @app.post("/conversations/{id}/stop", status_code=204)
    async def stop(stored: StoredId):
        with http_errors():
            await runs.cancel(stored)

    @app.post("/conversations/{id}/resume", status_code=204)
    async def resume(stored: StoredId):
        with http_errors():
            await runs.start(stored)

    @app.post("/agui")
    async def agui(body: RunAgentInput, user: User):
        stored = f"{user}/{body.thread_id}"
        return AGUIResponse(runs, body, conversation=stored, show=SHOW, by=user)

    return app
