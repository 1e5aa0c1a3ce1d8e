"""Runs a list of middleware around a handler, the first outermost."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

A = TypeVar("A")
R = TypeVar("R")
Next = Callable[[A], Awaitable[R]]


def through(
    middleware: Sequence[Callable[[A, Next[A, R]], Awaitable[R]]], last: Next[A, R], value: A
) -> Awaitable[R]:
    """Call the first middleware with `value`, and with a `next` that leads on through the rest."""
    if not middleware:
        return last(value)
    return middleware[0](value, partial(through, middleware[1:], last))
