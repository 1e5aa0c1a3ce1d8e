"""Runs an agent to its end, through any pauses, and turns that end into an exit code."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio import to_thread

from fanloop import Agent, Conversation, Event, RunError

from ._exits import CODES, PAUSED, SIGNALLED, Exit
from ._pauses import Decider
from ._views import AnswerOnly


def run_until_stopped(work: Callable[[], Awaitable[None]]) -> None:
    """The first Ctrl-C or SIGTERM cancels `work`, so that tools clean up and the store is written. A second kills."""
    stopped: list[int] = []

    async def main() -> None:
        loop = asyncio.get_running_loop()
        with anyio.CancelScope() as scope:

            def stop(number: int, _: object) -> None:
                stopped.append(number)
                handle(signal.SIG_DFL)
                loop.call_soon_threadsafe(scope.cancel)

            handle(stop)
            try:
                await work()
            finally:
                handle(signal.SIG_DFL)

    def handle(handler: Any) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)

    try:
        anyio.run(main)
    except tuple(CODES) as error:
        raise Exit(
            str(error), next(code for kind, code in CODES.items() if isinstance(error, kind))
        ) from error
    if stopped:
        raise Exit("Stopped.", SIGNALLED + stopped[0])


async def converse(
    agent: Agent[Any, Any],
    prompt: str | None,
    conversation: Conversation,
    view: AnswerOnly,
    decider: Decider,
) -> None:
    async def show(event: Event) -> None:
        # In a thread, so that a slow reader does not stall running tools. Shielded, so that Ctrl-C loses no event.
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(view.show, event)

    on_event = None if type(view) is AnswerOnly else show
    while True:
        try:
            result = await agent.run(
                prompt, conversation=conversation, deps=None, on_event=on_event
            )
        except RunError as error:
            if error.result.last_answer:
                await to_thread.run_sync(view.answer, error.result.text)
            raise
        if not result.pending:
            return await to_thread.run_sync(view.answer, result.text)
        if not await decider.settle(conversation):
            calls = ", ".join(
                f"{call.name} ({call.id}, {call.kind})" for call in conversation.pending
            )
            how = "Decide at a terminal, or with --approve or --deny; --store and --conversation let a run resume."
            raise Exit(f"Paused on {calls}. {how}", PAUSED)
        prompt = None
