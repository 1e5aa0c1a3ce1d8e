"""Small parts for code that builds on fanloop, such as a server or a tool with its own tasks."""

from ._async import lone_exception, spawn_detached
from ._journal.content import content_text
from ._log import log

__all__ = ["content_text", "log", "lone_exception", "spawn_detached"]
