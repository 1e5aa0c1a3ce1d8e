"""Waits in one of several ways for a tool that never ends. Its test sends the signals."""

import signal
import sys
from contextlib import suppress

import anyio

from fanloop import Agent, Conversation, Limits

# A test run that a shell has put in the background ignores Ctrl-C, and so would this program.
signal.signal(signal.SIGINT, signal.default_int_handler)


async def endless() -> None:
    print("began")
    try:
        await anyio.sleep_forever()
    finally:
        await anyio.sleep(0.05)
        print("cleaned up")


async def interrupt() -> None:
    signal.raise_signal(signal.SIGINT)  # so that it arrives while the event loop runs
    await endless()


async def stubborn() -> None:
    while True:
        print("still here")
        with suppress(BaseException):
            await anyio.sleep_forever()


agent = Agent(
    "claude-sonnet-5-6", tools=[endless, interrupt, stubborn], limits=Limits(cleanup_grace=600)
)
conversation = Conversation()
try:
    match sys.argv[1]:
        case "run":
            agent.run_sync("call endless", conversation=conversation)
        case "on_event":
            agent.run_sync("call endless", conversation=conversation, on_event=lambda _: None)
        case "stream":
            with agent.stream_sync("call endless", conversation=conversation) as run:
                list(run)
        case "midway":
            agent.run_sync("call interrupt", conversation=conversation)
        case "twice":
            agent.run_sync("call stubborn")
        case "twice in a stream":
            with agent.stream_sync("call stubborn") as run:
                list(run)
except KeyboardInterrupt:
    print("interrupted")
print(agent.run_sync("Next.", conversation=conversation).text)
