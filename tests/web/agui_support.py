"""The real `@ag-ui/client`, and requests written by hand."""

import json
from contextlib import asynccontextmanager
from pathlib import Path
from uuid import uuid4

import anyio
import pydantic
from ag_ui.core import Event
from anyio.streams.buffered import BufferedByteReceiveStream
from web_support import missing, program

EVENT = pydantic.TypeAdapter(Event)


@asynccontextmanager
async def agui_client(url):
    """Yields a function that takes one turn in the client, which must have no complaint."""
    node = program("node")
    probe = await anyio.run_process([node, "-e", "require.resolve('@ag-ui/client')"], check=False)
    if probe.returncode:
        missing("@ag-ui/client is not installed")
    script = Path(__file__).with_name("agui_client.cjs")
    async with await anyio.open_process([node, script, url], stderr=None) as process:
        lines = BufferedByteReceiveStream(process.stdout)

        async def turn(say=None, **step):
            step = {"add": [user(say)]} | step if say else step
            await process.stdin.send(json.dumps(step).encode() + b"\n")
            state = json.loads(await lines.receive_until(b"\n", 10**9))
            assert state["complaints"] == []
            assert not any(EVENT.validate_python(event).model_extra for event in state["events"])
            return state

        yield turn


def outline(state):
    return [
        (
            message["role"],
            message.get("content") or "",
            *(
                each["function"]["name"] + each["function"]["arguments"].replace(": ", ":")
                for each in message.get("toolCalls", ())
            ),
        )
        for message in state["messages"]
    ]


def decide(call_id, **payload):
    return {"interruptId": call_id, "status": "resolved", "payload": payload}


def body(*messages, **fields):
    numbered = [{"id": uuid4().hex, **message} for message in messages]
    return {"threadId": "t", "runId": uuid4().hex, "messages": numbered, **fields}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def replacing(message, **fields):
    """An explicit request to go back to before `message`, and to send it anew."""
    return message | {"id": "new", "metadata": {"fanloop": {"replaces": message["id"]}}} | fields
