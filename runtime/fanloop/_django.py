"""Keeps our threads from holding on to connections of Django's ORM."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def closing_connections(function: Callable[[], T]) -> T:
    """Call a function, and then close the connections that Django has opened for this thread.

    Django does so only around requests. A busy worker thread would keep a dead connection for ever,
    and one that has ended would leave its own to the garbage collector.
    """
    try:
        return function()
    finally:
        if database := sys.modules.get("django.db"):
            with suppress(Exception):  # Django may have no settings, and the result must stand
                database.connections.close_all()
