"""Runs, stores and turns for code that is not async. docs/sync.md is the guide."""

from .._sync.calls import call, enter, iterate
from .._sync.run import SyncRun
from ._services import SyncRuns, SyncStore

__all__ = ["SyncRun", "SyncRuns", "SyncStore", "call", "enter", "iterate"]
