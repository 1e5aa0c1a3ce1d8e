"""What a network between a store and its database can do."""

import socket
import traceback
from contextlib import asynccontextmanager, suppress

import anyio
import pytest
from services import empty_schema
from support import scripted

from fanloop.stores import PostgresStore, StoreError
from fanloop.testing import call

conninfo = pytest.importorskip("psycopg.conninfo")


class Link:
    """A relay to the database. `fault` says what becomes of the next answer to a request that holds `marker`."""

    marker = b"started"
    fault = None
    latency = 0

    def __init__(self):
        self.connections = []

    def drop(self):
        for scope in self.connections:
            scope.cancel()

    @asynccontextmanager
    async def to(self, dsn):
        server = conninfo.conninfo_to_dict(dsn)

        async def relay(near):
            asked = False

            async def pump(source, sink):
                nonlocal asked
                with suppress(anyio.BrokenResourceError):
                    async for data in source:
                        asked |= source is near and self.marker in data
                        if source is far and asked and (fault := self.fault):
                            self.fault = None
                            if fault == "silence":
                                await anyio.sleep_forever()
                            break
                        await anyio.sleep(self.latency)
                        await sink.send(data)
                pumps.cancel_scope.cancel()

            far = await anyio.connect_tcp(server["host"], int(server["port"]))
            async with near, far, anyio.create_task_group() as pumps:
                self.connections.append(pumps.cancel_scope)
                pumps.start_soon(pump, near, far)
                pumps.start_soon(pump, far, near)

        listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
        async with listener, anyio.create_task_group() as tasks:
            tasks.start_soon(listener.serve, relay)
            port = listener.extra(anyio.abc.SocketAttribute.local_port)
            yield conninfo.make_conninfo(dsn, host="127.0.0.1", port=port, sslmode="disable")
            tasks.cancel_scope.cancel()


@pytest.fixture
def dsn():
    with empty_schema() as dsn:
        yield dsn


def paying_agent(*before_the_call):
    paid = []

    async def pay() -> str:
        paid.append(1)
        return "paid"

    return scripted([*before_the_call, call("pay")], "Done.", tools=[pay])[0], paid


async def test_a_dropped_connection_is_made_again_and_the_lease_holds(dsn):
    async def drop():
        link.drop()

    link, (agent, paid) = Link(), paying_agent(drop)
    async with (
        link.to(dsn) as relayed,
        PostgresStore(relayed) as store,
        store.open("a") as conversation,
    ):
        assert (await agent.run("Pay.", conversation=conversation)).text == "Done."
        assert (await store.read("a")).entries == conversation.entries
    assert paid == [1] and len(link.connections) == 2


async def test_an_append_whose_answer_is_lost_is_stored_once(dsn):
    link, (agent, paid) = Link(), paying_agent()
    link.fault = "cut"
    async with (
        link.to(dsn) as relayed,
        PostgresStore(relayed) as store,
        store.open("a") as conversation,
    ):
        assert (await agent.run("Pay.", conversation=conversation)).text == "Done."
        assert (await store.read("a")).entries == conversation.entries
    assert paid == [1] and len(link.connections) == 2


async def test_a_silent_server_stops_the_run_and_another_store_takes_over(dsn):
    link, (agent, paid) = Link(), paying_agent()
    link.fault = "silence"
    async with (
        link.to(dsn) as relayed,
        PostgresStore(relayed, timeout=1, lease=0.5) as store,
        store.open("a") as cut,
    ):
        with pytest.raises(StoreError, match="no answer within timeout=1"):
            await agent.run("Pay.", conversation=cut)
        async with PostgresStore(dsn) as other, other.open("a") as resumed:
            assert (await agent.run(conversation=resumed)).text == "Done."
        link.drop()
    assert "unknown" in resumed.messages[2]["content"][0]["content"] and not paid


async def test_a_queue_that_moves_is_no_timeout(dsn):
    link, listed = Link(), []

    async def look():
        listed.append(await store.list())

    async with (
        link.to(dsn) as relayed,
        PostgresStore(relayed, timeout=1) as store,
        anyio.create_task_group() as tasks,
    ):
        link.latency = 0.02
        for _ in range(35):
            tasks.start_soon(look)
    assert listed == [[]] * 35


async def test_errors_name_the_server_and_never_the_password():
    password = "hunter" + "2"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        store = PostgresStore(
            f"postgresql://me:{password}@127.0.0.1:{closed.getsockname()[1]}/shop"
        )
        with pytest.raises(
            StoreError, match=r"host=127\.0\.0\.1.*dbname=shop.*could not be opened"
        ) as refused:
            await store.__aenter__()
    with pytest.raises(ValueError, match="dsn is not of the form") as malformed:
        PostgresStore(f"postgresql+asyncpg://me:{password}@127.0.0.1/shop")
    shown = [
        repr(store),
        *traceback.format_exception(refused.value),
        *traceback.format_exception(malformed.value),
    ]
    assert password not in "".join(shown)
