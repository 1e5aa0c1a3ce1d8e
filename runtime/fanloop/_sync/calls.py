"""The sync forms of `await`, `async with` and `async for`."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, ParamSpec, TypeVar, overload

from .job import Give, Job

P = ParamSpec("P")
T = TypeVar("T")


@overload
def call(function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
@overload
def call(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on fanloop's event loop, await it if it is async, and return its value.

    An exception in the thread that waits, such as Ctrl-C, cancels it and waits for its end.
    """

    async def work(_: Give[None]) -> Any:
        value = function(*args, **kwargs)
        return await value if inspect.isawaitable(value) else value

    return Job(work).finish()


@contextmanager
def enter(manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
    """`async with manager` as a `with` block, such as for an MCP server.

    The manager sees an `Exception` from the block. It sees any other, such as Ctrl-C, as a
    cancellation.
    """
    if not isinstance(manager, AbstractAsyncContextManager):
        raise TypeError(f"enter() takes what `async with` takes, not {type(manager).__name__}.")
    errors: list[Exception] = []

    async def work(give: Give[T]) -> None:
        async with manager as value:
            await give(value)
            if errors:
                raise errors.pop()

    job = Job(work)
    try:
        value = next(job)
        try:
            yield value
        except Exception as error:
            if job.has_ended:
                raise
            errors.append(error)
        if not job.is_inherited:
            job.finish()
    finally:
        job.stop()


def iterate(items: AsyncIterable[T]) -> Generator[T]:
    """`async for` as a `for`. Closing or dropping the iterator closes an async generator."""

    async def work(give: Give[T]) -> None:
        try:
            async for item in items:
                await give(item)
        finally:
            if inspect.isasyncgen(items):
                await items.aclose()

    job = Job(work)
    try:
        yield from job
    finally:
        job.stop()
