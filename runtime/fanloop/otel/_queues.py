"""Gauges of the queues of turns in a store."""

import contextvars
from collections.abc import Iterator
from functools import partial
from logging import WARNING
from typing import Self

import anyio
from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from .. import StoreError
from .._async import spawn_detached
from .._event_loop import wait_through_cancellation
from .._log import log
from .._settings import require_at_least
from ..stores import QueueSummary, Store

# A provider keeps the first callback of a gauge for ever, so that one must serve later users too.
_latest: dict["QueueMetrics", tuple[metrics.MeterProvider | None, list[QueueSummary]]] = {}


class QueueMetrics:
    """Reports the depth and the oldest wait of each queue in a store, inside `async with`.

    It owns the task that reads them. While the store fails, it reports nothing.

    Args:
        interval: Seconds between two readings.
        meter_provider: By default the global one.
    """

    def __init__(
        self,
        store: Store,
        *,
        interval: float = 10,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        if not isinstance(store, Store):
            raise TypeError(f"store takes a SQLiteStore or a PostgresStore, not {store!r}.")
        require_at_least(0.01, interval=interval)
        self._store = store
        self._interval = interval
        self._provider = meter_provider
        self._names: set[str] = set()  # of all queues so far, so that an empty one reports zeros
        self._task: tuple[anyio.CancelScope, anyio.Event] | None = None
        meter = metrics.get_meter("fanloop", meter_provider=meter_provider)
        meter.create_observable_gauge(
            "fanloop.queue.turns",
            [partial(_observe_turns, meter_provider)],
            unit="{turn}",
            description="Turns that are queued, running or sleeping",
        )
        meter.create_observable_gauge(
            "fanloop.queue.rate_limited",
            [partial(_observe_field, "rate_limited", meter_provider)],
            unit="{turn}",
            description="Running turns that wait for a rate limit",
        )
        meter.create_observable_gauge(
            "fanloop.queue.oldest_wait",
            [partial(_observe_field, "oldest_wait", meter_provider)],
            unit="s",
            description="Time for which the oldest queued turn has been due",
        )

    async def __aenter__(self) -> Self:
        if self._task:
            raise RuntimeError("This QueueMetrics is already entered.")
        await self._measure()
        self._task = anyio.CancelScope(), anyio.Event()
        repeat = partial(self._repeat, *self._task)
        spawn_detached(repeat, name="fanloop queue metrics", context=contextvars.Context())
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._task:
            scope, ended = self._task
            self._task = None
            scope.cancel()
            await wait_through_cancellation(ended)

    async def _repeat(self, scope: anyio.CancelScope, ended: anyio.Event) -> None:
        try:
            with scope:
                while True:
                    await anyio.sleep(self._interval)
                    try:
                        await self._measure()
                    except StoreError as error:
                        _latest.pop(self, None)
                        log(WARNING, "queue_metrics_failed", error=str(error))
        finally:
            _latest.pop(self, None)
            ended.set()

    async def _measure(self) -> None:
        found = {queue.name: queue for queue in await self._store.queues()}
        self._names.update(found)
        queues = [found.get(name) or QueueSummary(name) for name in self._names]
        _latest[self] = self._provider, queues


def _queues_for(provider: metrics.MeterProvider | None) -> list[QueueSummary]:
    """On the exporter's thread."""
    return [queue for its, queues in _latest.copy().values() if its is provider for queue in queues]


def _observe_turns(
    provider: metrics.MeterProvider | None, _: CallbackOptions
) -> Iterator[Observation]:
    for queue in _queues_for(provider):
        for status in ("queued", "running", "sleeping"):
            labels = {"fanloop.queue": queue.name, "fanloop.status": status}
            yield Observation(getattr(queue, status), labels)


def _observe_field(
    field: str, provider: metrics.MeterProvider | None, _: CallbackOptions
) -> Iterator[Observation]:
    for queue in _queues_for(provider):
        yield Observation(getattr(queue, field), {"fanloop.queue": queue.name})
