"""The test rig notices what it is there to notice."""

import time
import warnings
from contextlib import AsyncExitStack

import anyio
import pytest
from blockbuster import BlockingError
from rig import both_transports, on, rig
from support import scripted

from fanloop.testing import Fault, Reply, call


@both_transports
async def test_the_rig_notices_an_open_response(transport):
    async with AsyncExitStack() as outside:
        with pytest.raises(AssertionError, match="a response is still open"):
            async with rig(Reply("Hi", Fault.SILENCE), transport=transport, patience=0.01) as (
                agent,
                _,
            ):
                async for event in await outside.enter_async_context(agent.stream("go")):
                    if event.type == "text_delta":
                        break


async def test_the_rig_notices_a_stray_task():
    async with anyio.create_task_group() as tasks:
        with pytest.raises(AssertionError, match="a task is still running"):
            async with rig(patience=0.01):
                tasks.start_soon(anyio.sleep_forever)
        tasks.cancel_scope.cancel()


@on("asyncio")
async def test_the_suite_notices_a_blocking_call():
    agent, _ = scripted(call("f"), "done")
    with pytest.raises(BlockingError):
        await agent.run("go", on_event=lambda event: time.sleep(0.001))


def test_the_suite_takes_an_unclosed_resource_for_an_error():
    with pytest.raises(ResourceWarning):
        warnings.warn("unclosed", ResourceWarning, stacklevel=1)
