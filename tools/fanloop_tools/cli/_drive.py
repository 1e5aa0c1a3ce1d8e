"""Runs a command's work on an event loop, and turns a signal or an error into an exit code."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable
from types import FrameType

import anyio

from ._exits import ERROR_CODES, SIGNALLED, Exit, code_of


def run_until_stopped(
    work: Callable[[], Awaitable[None]],
    make_loop: Callable[[], asyncio.AbstractEventLoop] | None = None,
) -> None:
    """Run `work` on a new event loop, and raise `Exit` for a signal or an error that has a code.

    The first Ctrl-C, SIGTERM or hang-up cancels `work`, so that tools clean up and the store is
    written. A second Ctrl-C or SIGTERM kills the process.
    """
    try:
        stopped_by = anyio.run(_cancel_on_signal, work, backend_options={"loop_factory": make_loop})
    except tuple(ERROR_CODES) as error:
        raise Exit(str(error), code_of(error)) from error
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

    if sys.platform != "win32":
        # This makes every signal wake the loop. Otherwise one that came just before the loop began
        # to wait would go unheard until something else happened.
        loop.add_signal_handler(signal.SIGINT, lambda: None)

    with anyio.CancelScope() as scope:
        _handle_signals(stop)
        # A terminal that closes may send this twice. Under nohup it stays ignored.
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
            loop.add_signal_handler(signal.SIGHUP, stop, signal.SIGHUP, None)
        try:
            await work()
        finally:
            _handle_signals(signal.SIG_DFL)
    return stopped_by


def _handle_signals(handler: Callable[[int, FrameType | None], None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
