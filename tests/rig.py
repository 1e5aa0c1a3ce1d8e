"""The rig that the fault tests stand on."""

import gc
import os
from contextlib import AsyncExitStack, asynccontextmanager
from unittest.mock import patch

import anyio
import pytest
from support import MODEL, QUICK

from fanloop import Agent
from fanloop.testing import ScriptedModel

TRANSPORTS = ["in process", "loopback"]
BACKENDS = {
    "asyncio": ("asyncio", {}),
    "uvloop": ("asyncio", {"use_uvloop": True}),
    "trio": ("trio", {}),
}
both_transports = pytest.mark.parametrize("transport", TRANSPORTS)


def on(*backends):
    return pytest.mark.parametrize(
        "anyio_backend", [BACKENDS[name] for name in backends], ids=backends
    )


@asynccontextmanager
async def rig(*steps, transport="in process", model=None, rejects=False, patience=10, **settings):
    """An agent and its model. On leaving, no request was invalid, and no task or response is left.

    Over loopback the agent uses the default client, which is made once per event loop: use one such rig in a test.
    """
    model = model or ScriptedModel(*steps)
    await anyio.wait_all_tasks_blocked()
    before = set(anyio.get_running_tasks())
    async with AsyncExitStack() as stack:
        # A full collection can take longer than the shortened time limits of a test.
        gc.disable()
        stack.callback(gc.enable)
        if transport == "loopback":
            url = await stack.enter_async_context(model.serve())
            stack.enter_context(
                patch.dict(os.environ, ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="dummy")
            )
        else:
            settings["client"] = model.client()
        with anyio.fail_after(60):
            yield Agent(MODEL, **{"retry": QUICK, **settings}), model
        assert await eventually(lambda: not model.open_responses, patience), (
            "a response is still open"
        )
    assert await eventually(lambda: set(anyio.get_running_tasks()) <= before, patience), (
        "a task is still running"
    )
    assert rejects or not model.rejected, model.rejected


async def eventually(condition, patience=10):
    with anyio.move_on_after(patience):
        while not condition():
            await anyio.sleep(0.001)
    return condition()


def assert_paired(events):
    """Whatever started has finished, once, inside what holds it."""
    opened = []
    in_background = set()  # these may outlast their round
    for event in events:
        kind, _, edge = event.type.partition("_")
        key = kind, getattr(event, "call_id", None)
        if edge == "backgrounded":
            in_background.add(key)
        elif edge == "started":
            assert key not in opened
            opened.append(key)
        elif edge in ("finished", "progress"):
            assert key in opened
            if edge == "finished":
                if kind not in ("tool", "request"):
                    assert key == [each for each in opened if each not in in_background][-1]
                opened.remove(key)
    assert not opened
    assert [event.seq for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("run_started", "run_finished")
