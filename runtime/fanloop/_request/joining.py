"""Holds a busy reply's deltas briefly, so that each layer above runs once for many of them.

This is the only place where text waits. The deltas wait as bytes, and so are decoded together too.
"""

import re
from collections.abc import Callable
from contextvars import Context, copy_context
from math import inf

from .._event_loop import Cancellable, EventLoop, Resource
from .reader import ReplyReader

_TICK = 0.038  # seconds; a timer is a little late, and nothing may wait for over 40 ms
_MOST_HELD = 2**14  # bytes
_is_only_deltas = re.compile(rb"(?:event: content_block_delta\ndata: .*\n\n)+").fullmatch


class Metronome:
    """Owns an event loop's one timer for held deltas, which runs only while some are held.

    The deltas of all replies come out in one turn of the loop, and so can share a write to a store.
    """

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop.without_context()
        self._waiting: dict[Joiner, Context] = {}
        self._timer: Cancellable | None = None

    def add(self, joiner: "Joiner") -> None:
        """Call `joiner.on_tick` at the next tick, with the caller's context variables."""
        self._waiting[joiner] = copy_context()
        if self._timer is None:
            self._timer = self._loop.call_later(_TICK, self._tick)

    def remove(self, joiner: "Joiner") -> None:
        self._waiting.pop(joiner, None)
        if self._timer and not self._waiting:
            self._timer.cancel()
            self._timer = None

    def _tick(self) -> None:
        waiting = self._waiting
        self._waiting = {}
        self._timer = None
        for joiner, context in waiting.items():
            context.run(joiner.on_tick)


METRONOME = Resource(Metronome)


class Joiner:
    """Owns the bytes of one response that its reader has not yet had.

    A reply is busy once it has streamed for a tick with no silence as long as one. Its reads then
    wait for the next tick, if they hold only further deltas of a block that has some. Any other
    read goes to the reader at once, and takes along what was held.

    Attributes:
        error: What the reader raised at a tick, where `on_error` is called in place of raising.
    """

    __slots__ = (
        "_busy_from",
        "_held",
        "_metronome",
        "_on_error",
        "_reader",
        "_silent_from",
        "error",
    )

    def __init__(
        self, reader: ReplyReader, metronome: Metronome, on_error: Callable[[], object]
    ) -> None:
        self.error: BaseException | None = None
        self._reader = reader
        self._metronome = metronome
        self._on_error = on_error
        self._held = b""
        self._busy_from = inf
        self._silent_from = -inf

    def feed(self, chunk: bytes, now: float) -> None:
        """Pass a read on, now or later. Raises what the reader raises."""
        if self.error:
            raise self.error
        if now >= self._silent_from:
            self._busy_from = now + _TICK
        self._silent_from = now + _TICK
        held = self._held
        self._held += chunk
        may_wait = now >= self._busy_from and len(self._held) < _MOST_HELD
        if not (may_wait and _is_only_deltas(chunk) and (held or self._reader.is_in_mid_block)):
            self.flush()
        elif not held:
            self._metronome.add(self)

    def flush(self) -> None:
        """Pass on all that is held. Raises what the reader raises."""
        if held := self._held:
            self._held = b""
            self._metronome.remove(self)
            self._reader.feed(held)

    def on_tick(self) -> None:
        try:
            self.flush()
        except BaseException as error:
            self.error = error
            self._on_error()
