"""What the applications share: the body and the frame that are not AG-UI's, and a lifespan."""

from contextlib import asynccontextmanager

from pydantic import BaseModel
from pydantic_core import to_json


class Message(BaseModel):
    text: str


def text_frame(text):
    return b"event: text_delta\ndata: %b\n\n" % to_json({"type": "text_delta", "text": text})


def closing(client):
    """A lifespan that closes the SDK's client."""

    @asynccontextmanager
    async def lifespan(app):
        async with client:
            yield

    return lifespan
