"""What anyio does not offer, or not in the form needed, on asyncio and on trio."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import sniffio
from anyio.lowlevel import current_token

_detached_tasks: set[asyncio.Task[None]] = set()  # asyncio holds its tasks only weakly


def spawn_detached(
    function: Callable[[], Coroutine[Any, Any, None]],
    *,
    name: str,
    context: contextvars.Context | None = None,
) -> None:
    """Start a task that belongs to no task group, so that no cancel scope of the caller reaches it.

    The caller must see to it that the task ends, and `function` must not raise. The task runs in
    `context`, by default a copy of the caller's.
    """
    if context is None:
        context = contextvars.copy_context()
    loop = current_token().native_token
    if isinstance(loop, asyncio.AbstractEventLoop):
        task = loop.create_task(function(), name=name, context=context)
        _detached_tasks.add(task)
        task.add_done_callback(_detached_tasks.discard)
    else:
        import trio

        trio.lowlevel.spawn_system_task(function, name=name, context=context)


def call_on_asyncio(callback: Callable[..., object], *args: object) -> None:
    """Around each callback that asyncio is given, so that anyio works in it as it does on trio.

    Outside a task, anyio cannot tell by itself which event loop it is on, and raises.
    """
    outer = sniffio.thread_local.name
    sniffio.thread_local.name = "asyncio"
    try:
        callback(*args)
    finally:
        sniffio.thread_local.name = outer


@contextmanager
def lone_exception() -> Iterator[None]:
    """Around a task group: raise a single exception as it is, instead of in an `ExceptionGroup`."""
    try:
        yield
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__


class Abort:
    """Owns the cancel scope of a run, so that any of its tasks can end it.

    Attributes:
        error: The first reason that was given, which the run's caller gets as it is.
    """

    def __init__(self, scope: anyio.CancelScope) -> None:
        self.scope = scope
        self.error: BaseException | None = None

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.scope.cancel()
