"""The engines that every test of behaviour runs on."""

from contextlib import asynccontextmanager
from uuid import uuid4

import pytest
from services import address, store_maker

from fanloop.runs import Runs


class StoreEngine:
    """Makes `Runs` on one empty database. Each has a store of its own, as another process would."""

    def __init__(self, new_store):
        self.new_store = new_store

    @asynccontextmanager
    async def worker(self, run, **options):
        async with self.new_store() as store, Runs(store, run, **options) as runs:
            yield runs

    def caller(self, **options):
        return self.worker(None, **options)


class TemporalEngine(StoreEngine):
    """As `StoreEngine`, on a task queue of its own."""

    def __init__(self, new_store):
        super().__init__(new_store)
        self._server = address("FANLOOP_TEST_TEMPORAL")
        self._task_queue = uuid4().hex

    @asynccontextmanager
    async def worker(self, run, **options):
        from temporalio.client import Client

        from fanloop import temporal

        client = await Client.connect(self._server)
        async with (
            self.new_store() as store,
            temporal.Runs(client, store, self._task_queue, run, **options) as runs,
        ):
            yield runs


def on_a_store(kind, engine=StoreEngine):
    @asynccontextmanager
    async def make(folder):
        with store_maker(kind, folder) as new_store:
            yield engine(new_store)

    return make


# Each makes an object with `new_store()`, `worker(run, grace=, keep_events=)` and `caller()`.
ENGINES = [
    pytest.param(on_a_store("sqlite"), id="sqlite"),
    pytest.param(on_a_store("postgres"), id="postgres", marks=pytest.mark.slow),
    pytest.param(on_a_store("postgres", TemporalEngine), id="temporal", marks=pytest.mark.slow),
]


def pytest_collection_modifyitems(items):
    """Temporal's SDK has no trio."""

    def is_temporal_on_trio(item):
        return hasattr(item, "callspec") and {"temporal", "trio"} <= {*item.callspec.id.split("-")}

    items[:] = [item for item in items if not is_temporal_on_trio(item)]


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    """The threads of a store rule out a virtual clock, so the real waits are made short."""
    monkeypatch.setattr("fanloop.runs._poller._POLL_SECONDS", 0.002)
    monkeypatch.setattr("fanloop.runs._publisher._HOLD_SECONDS", 0.002)
    monkeypatch.setattr("fanloop.runs._publisher._FAILED_SECONDS", 0.002)
    monkeypatch.setattr("fanloop.runs._worker._LOOK_SECONDS", 0.005)


@pytest.fixture(params=ENGINES)
async def engine(request, tmp_path):
    async with request.param(tmp_path) as engine:
        yield engine


@pytest.fixture
async def runs(engine):
    """A process that only calls."""
    async with engine.caller() as runs:
        yield runs


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def new_store(request, tmp_path):
    """For what is particular to `fanloop.runs.Runs`."""
    with store_maker(request.param, tmp_path) as make:
        yield make
