"""Turns that outlive their request and their process. docs/runs.md is the guide."""

from ._interface import RunsLike
from ._runs import Runs
from ._snapshot import TurnSnapshot

__all__ = ["Runs", "RunsLike", "TurnSnapshot"]
