"""Runs an agent to its end, through any pauses, and turns that end into an exit code."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import Any

import anyio
from anyio import to_thread

from fanloop import Agent, Conversation, Event, RunError

from ._exits import ERROR_CODES, PAUSED, SIGNALLED, Exit
from ._pauses import Decider
from ._views import View


def run_until_stopped(work: Callable[[], Awaitable[None]]) -> None:
    """Run `work` on a new event loop, and raise `Exit` for a signal or an error that has a code.

    The first Ctrl-C or SIGTERM cancels `work`, so that tools clean up and the store is written.
    A second one kills the process.
    """
    try:
        stopped_by = anyio.run(_cancel_on_signal, work)
    except tuple(ERROR_CODES) as error:
        code = next(code for kind, code in ERROR_CODES.items() if isinstance(error, kind))
        raise Exit(str(error), code) from error
    if stopped_by is not None:
        raise Exit("Stopped.", SIGNALLED + stopped_by)


async def _cancel_on_signal(work: Callable[[], Awaitable[None]]) -> int | None:
    """The number of the signal that cancelled `work`, if one did."""
    loop = asyncio.get_running_loop()
    stopped_by = None

    # Not the loop's own handler: a second signal must kill even while a tool blocks the loop.
    def stop(number: int, _frame: FrameType | None) -> None:
        nonlocal stopped_by
        stopped_by = number
        _handle_signals(signal.SIG_DFL)
        loop.call_soon_threadsafe(scope.cancel)

    with anyio.CancelScope() as scope:
        _handle_signals(stop)
        try:
            await work()
        finally:
            _handle_signals(signal.SIG_DFL)
    return stopped_by


def _handle_signals(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


async def run_turn(
    agent: Agent[Any, Any],
    prompt: str | None,
    conversation: Conversation,
    *,
    view: View,
    decider: Decider,
) -> None:
    """Run until the model answers, or raise `Exit` at a pause that nobody decides.

    Cancellation cancels the run, whose last events are still shown.
    """

    async def show(event: Event) -> None:
        # In a thread, so that a slow reader does not stall running tools. Shielded, so that Ctrl-C
        # loses no event.
        with anyio.CancelScope(shield=True):
            await to_thread.run_sync(view.show, event)

    on_event = show if view.shows_events else None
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
            await to_thread.run_sync(view.answer, result.text)
            return
        if not await decider.decide_pending(conversation):
            calls = [f"{call.name} ({call.id}, {call.kind})" for call in conversation.pending]
            raise Exit(
                f"Paused on {', '.join(calls)}. Decide at a terminal, or with --approve or --deny; "
                "--store and --conversation let a run resume.",
                PAUSED,
            )
        prompt = None
