"""Gives the database connections of Django's ORM in our threads the care that a request gives."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


def as_a_request(function: Callable[[], T]) -> T:
    """Call a function, and close the thread's broken or outdated connections before and after.

    Django does so only around requests, so a worker thread would keep a dead connection for ever.
    """
    _close_old_connections()
    try:
        return function()
    finally:
        _close_old_connections()


def _close_old_connections() -> None:
    if database := sys.modules.get("django.db"):
        with suppress(Exception):  # Django may have no settings, and a tool's result must stand
            database.close_old_connections()
