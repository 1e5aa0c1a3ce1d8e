"""Holds a busy reply's deltas briefly, so that each layer above runs once for many of them.

This is the only place where text waits. The deltas wait as bytes, and so are decoded together too.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from math import inf

from .._emitter import Emitter
from .._event_loop import Cancellable, EventLoop, Resource
from .reader import ReplyReader

_TICK = 0.038  # seconds; a timer is a little late, and nothing may wait for over 40 ms
_MOST_HELD = 2**14  # bytes
_NO_CONTEXT = Context()
_is_only_deltas = re.compile(rb"(?:event: content_block_delta\ndata: .*\n\n)+").fullmatch


class Metronome:
    """Owns an event loop's one timer for held deltas, which runs only while some are held.

    The deltas of all replies come out in one turn of the loop, and so can share a write to a store.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.now = loop.now
        self._loop = loop.without_context()
        self._waiting: dict[Joiner, None] = {}
        self._timer: Cancellable | None = None

    def add(self, joiner: "Joiner") -> None:
        """Call `joiner.on_tick` at the next tick."""
        self._waiting[joiner] = None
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
        for joiner in waiting:
            joiner.context.run(joiner.on_tick)


METRONOME = Resource(Metronome)


class Joiner:
    """Owns the bytes of one response that its reader has not yet had.

    A reply is busy once it has streamed for a tick with no silence as long as one. Its reads then
    wait for the next tick, if they hold only further deltas of a block that has some. Any other
    read goes to the reader at once, and takes along what was held. Deltas that nobody has a use
    for need no tick, and wait for such a read.

    Attributes:
        heard_at: When the last read came.
        context: The request's context variables, for the tick.
        error: What the reader raised at a tick, where `on_error` is called in place of raising.
    """

    __slots__ = (
        "_busy_from",
        "_emitter",
        "_held",
        "_is_awaited",
        "_may_hold",
        "_metronome",
        "_now",
        "_on_error",
        "_reader",
        "context",
        "error",
        "heard_at",
    )

    def __init__(
        self,
        reader: ReplyReader,
        emitter: Emitter,
        metronome: Metronome,
        on_error: Callable[[], object],
    ) -> None:
        self.heard_at = -inf
        self.context = _NO_CONTEXT
        self.error: BaseException | None = None
        self._reader = reader
        self._emitter = emitter
        self._metronome = metronome
        self._on_error = on_error
        self._now = metronome.now
        self._held = b""
        self._may_hold = False
        self._is_awaited = False
        self._busy_from = inf

    def hold(self, chunk: bytes) -> bool:
        """Take a read if it may wait, and say whether it may. This runs nobody else's code."""
        now = self._now()
        if now - self.heard_at >= _TICK:
            self._busy_from = now + _TICK
        self.heard_at = now
        if not (self._may_hold and now >= self._busy_from and _is_only_deltas(chunk)):
            return False
        joined = self._held + chunk
        if len(joined) >= _MOST_HELD:
            return False
        if not self._held and self._is_awaited:
            self._metronome.add(self)
        self._held = joined
        return True

    def feed(self, chunk: bytes) -> None:
        """Pass a read on, now or later. Raises what the reader raises."""
        if self.error:
            raise self.error
        self.context = copy_context()
        if not self.hold(chunk):
            self.flush(chunk)

    def flush(self, chunk: bytes = b"") -> None:
        """Pass on all that is held, and then `chunk`. Raises what the reader raises."""
        if self._held:
            chunk = self._held + chunk
            self._held = b""
            self._metronome.remove(self)
        if chunk:
            self._may_hold = False
            self._reader.feed(chunk)
            self._may_hold = self._reader.is_in_mid_block
            self._is_awaited = self._reader.is_awaited

    def close(self) -> None:
        """Pass on what is left, and forget the context, which can lead back here in a cycle."""
        with suppress(Exception):  # deltas are left only if the attempt has failed already
            self.flush()
        self._may_hold = False
        self.context = _NO_CONTEXT

    def on_tick(self) -> None:
        is_behind = self._emitter.is_congested
        try:
            self.flush()
        except BaseException as error:
            self.error = error
            self._on_error()
        if is_behind:  # only a read that goes to `feed` can pause the transport
            self._may_hold = False
