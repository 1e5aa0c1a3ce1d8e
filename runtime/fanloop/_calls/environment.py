"""What the calls of one run have in common."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._async import Abort
from .._emitter import Emitter
from .._event_loop import EventLoop
from .._ledger import Ledger
from .._settings import Limits
from .._tools.context import ToolMiddleware
from .._tools.tool import Tool
from .._writer import Writer
from .drain import Drain


@dataclass(frozen=True, kw_only=True, slots=True)
class Toolbox:
    """An agent's settings for running calls. `image_chars` is its platform's limit on an image."""

    tools: Mapping[str, Tool[Any]]
    timeout: float
    max_parallel: int
    middleware: Sequence[ToolMiddleware]
    image_chars: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Environment:
    """One run, as its calls and their sub-agents need it. It owns none of these parts."""

    toolbox: Toolbox
    limits: Limits
    deps: Any
    memory: dict[Hashable, Any]
    loop: EventLoop
    abort: Abort
    drain: Drain
    emitter: Emitter
    ledger: Ledger
    writer: Writer
