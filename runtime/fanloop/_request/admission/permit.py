"""The way of one attempt through admission, and what it holds meanwhile."""

from collections.abc import Awaitable, Callable, Hashable, Mapping
from time import perf_counter
from typing import TypeVar
from weakref import WeakKeyDictionary

import anyio

from ..._event_loop import EventLoop, Resource
from ..._parts import Standing
from ..._usage import Usage
from ..failures import Transient
from ..transports.protocol import Transport
from .buckets import Bucket, Draw
from .gate import Applicant, Gate

T = TypeVar("T")


class Admission:
    """Owns what the requests of one event loop have learned of accounts and servers.

    Attributes:
        answering: The addresses from which some response has come, if only an error.
    """

    def __init__(self, loop: EventLoop) -> None:
        self.answering: set[str] = set()
        self._loop = loop.without_context()
        self._resting: set[Applicant] = set()
        # An account may be a user's SDK client, which this table must not keep alive.
        self._gates: WeakKeyDictionary[object, dict[str, Gate]] = WeakKeyDictionary()

    def gate(self, transport: Transport, model: str) -> Gate:
        gates = self._gates.get(transport.account)
        if gates is None:
            gates = self._gates[transport.account] = {}
        if model not in gates:
            gates[model] = Gate(self._loop)
        return gates[model]

    async def rest(self, applicant: Applicant) -> None:
        """Wait out the delay after a failed attempt, before the request goes back to its gate."""
        self._resting.add(applicant)
        try:
            await anyio.sleep(applicant.backoff.delay)
        finally:
            self._resting.remove(applicant)

    def rate_limited(self) -> list[Standing]:
        """The standing of each request that waits for a rate limit, at a gate or after a 429."""
        gates = [gate for by_model in self._gates.values() for gate in by_model.values()]
        in_line = [standing for gate in gates for standing in gate.rate_limited()]
        return in_line + [each.standing for each in self._resting if each.was_rejected]


class Permit:
    """Owns what one attempt holds: its draw on the limits, its writes, and a connection.

    Attributes:
        queued: The seconds for which it has waited. They count towards no timeout.
        sent_at: When it was granted, by the event loop's clock.
    """

    _draw: Draw

    def __init__(
        self, admission: Admission, transport: Transport, gate: Gate, applicant: Applicant
    ) -> None:
        self.queued = 0.0
        self.sent_at = 0.0
        self._admission = admission
        self._transport = transport
        self._gate = gate
        self._applicant = applicant
        self._writes: list[Hashable] = []
        self._short: list[tuple[Bucket, float]] = []
        self._has_stream = False

    async def acquire(self, now: Callable[[], float]) -> bool:
        """Wait until the attempt may be sent. Gives `False` if the fallback should take over.

        Otherwise `end` or `give_back` must follow. Cancellation holds nothing.
        """
        gate = self._gate
        applicant = self._applicant
        # Waiting for a writer comes first, since its response also tells the limits.
        if gate.prefixes.is_being_written(applicant.footprint):
            await self._wait_for_writes()
        at_once = gate.enter_now(applicant)
        draw = at_once or await self._timed(gate.enter(applicant))
        if draw is None:
            return False
        self._draw = draw
        limit = self._transport.connection_limit
        try:
            # Another request may have left the line just before.
            if not at_once and gate.prefixes.is_being_written(applicant.footprint):
                await self._wait_for_writes()
            self._writes = gate.prefixes.begin_writes(applicant.footprint, now())
            if limit:
                await (self._timed(limit.acquire()) if limit.is_reached else limit.acquire())
        except BaseException:
            self._leave_unsent()
            raise
        self.sent_at = now()
        return True

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        """The response has begun, as a success or as a failure. This may run outside any task."""
        gate = self._gate
        self._admission.answering.add(self._transport.address)
        self._short = gate.read(self._draw, status, headers)
        if status < 300 and not self._has_stream:
            self._has_stream = True
            gate.prefixes.note_use(self._applicant.footprint, self.sent_at)
            gate.prefixes.end_writes(self._writes)
            gate.stream_began(self._draw)

    async def pause(self, wait: Callable[[], Awaitable[None]]) -> None:
        """Await `wait` in mid-response, but only while no other request needs what this holds."""
        limit = self._transport.connection_limit
        with self._gate.stream_paused():
            await (limit.pause(wait) if limit else wait())

    def give_back(self) -> None:
        """The attempt will not be sent after all."""
        if self._transport.connection_limit:
            self._transport.connection_limit.release()
        self._leave_unsent()

    def end(self, usage: Usage, error: BaseException | None) -> None:
        """The attempt is over. `usage` is what it was charged, and `error` why it has no reply."""
        if self._transport.connection_limit:
            self._transport.connection_limit.release()
        if isinstance(error, Transient):
            self._gate.failed(
                self._applicant, self._draw, error, short=self._short, had_stream=self._has_stream
            )
        self._gate.prefixes.end_writes(self._writes)
        self._gate.ended(
            self._draw,
            output_tokens=usage.output_tokens,
            had_stream=self._has_stream,
            has_reply=error is None,
        )

    def _leave_unsent(self) -> None:
        self._gate.prefixes.end_writes(self._writes)
        self._gate.take_back(self._draw)

    async def _wait_for_writes(self) -> None:
        await self._timed(self._gate.prefixes.wait_for_writes(self._applicant.footprint))

    async def _timed(self, wait: Awaitable[T]) -> T:
        began = perf_counter()
        try:
            return await wait
        finally:
            self.queued += perf_counter() - began


ADMISSION = Resource(Admission)
