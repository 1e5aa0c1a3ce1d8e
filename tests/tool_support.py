"""Helpers for the tests of ready-made tools and MCP."""

import os
from contextlib import suppress
from pathlib import Path

import anyio
from support import results, scripted


async def use(tools, *calls, on_event=None, conversation=None, **settings):
    """Have the model make these calls in one round. Gives the results, errors after `error: `."""
    agent, model = scripted(list(calls), "Done.", tools=tools, **settings)
    await agent.run("Go.", on_event=on_event, conversation=conversation)
    return [
        f"error: {each['content']}" if each.get("is_error") else each["content"]
        for each in results(model.requests[1])
    ]


def put(root, files):
    """Write these bytes at these paths below `root`."""
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    # In a container, nothing may reap an orphan.
    with suppress(OSError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return True


async def until(condition):
    """For a change in another process, which sends no event."""
    with anyio.fail_after(20):
        while not await anyio.to_thread.run_sync(condition):
            await anyio.sleep(0.01)
