"""The gauges of a store's queues."""

import anyio
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from services import sql, store_maker

from fanloop.otel import QueueMetrics
from fanloop.runs import Runs


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def new_store(request, tmp_path):
    with store_maker(request.param, tmp_path) as make:
        yield make


def gauges(reader):
    data = reader.get_metrics_data()
    scopes = data.resource_metrics[0].scope_metrics if data else []
    return {
        (metric.name.removeprefix("fanloop.queue."), *point.attributes.values()): point.value
        for scope in scopes
        for metric in scope.metrics
        for point in metric.data.data_points
    }


async def until(condition):
    with anyio.fail_after(10):
        while not condition():
            await anyio.sleep(0.005)


async def test_the_gauges_follow_the_queues_and_end_with_the_block(new_store):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    async with new_store() as store:
        runs = Runs(store, None, queue="mail")
        for id in "abcd":
            await runs.start(id, "Hi.")
        number = "(SELECT count(*) FROM @journals WHERE key <= conversation)"
        await sql(new_store, f"UPDATE @last_turns SET ready = ready - 3600 * {number}")
        asleep = f"UPDATE @last_turns SET ready = NULL, wake = 1e10 WHERE {number} = 4"
        await sql(new_store, asleep)
        async with store.open("c"), QueueMetrics(store, meter_provider=provider):
            assert gauges(reader) == {
                ("turns", "mail", "queued"): 2,
                ("turns", "mail", "running"): 1,
                ("turns", "mail", "sleeping"): 1,
                ("rate_limited", "mail"): 0,
                ("oldest_wait", "mail"): pytest.approx(7200, abs=60),
            }
        assert gauges(reader) == {}

        async with QueueMetrics(store, interval=0.01, meter_provider=provider):
            for id in "abcd":
                await runs.cancel(id)
            await until(lambda: [*gauges(reader).values()] == [0] * 5)
            await sql(new_store, "ALTER TABLE @journals RENAME holder TO gone")
            await until(lambda: not gauges(reader))
