"""What can stand between a store and PostgreSQL: a relay with faults, a pooler, a failover."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anyio
import pytest
from services import address

psycopg = pytest.importorskip("psycopg")
conninfo = psycopg.conninfo

# Neither PostgreSQL nor PgBouncer will run as root.
USER = "postgres" if os.getuid() == 0 else None


class Relay:
    """A TCP relay to the database.

    `fault` says what becomes of the next answer to a request that holds `marker`: it is "cut", or
    there is "silence", or a "blackout" of that connection and all later ones.
    """

    marker = b"started"
    fault = None
    latency = 0

    def __init__(self):
        self.connections = []
        self.carried_the_marker = set()
        self._silent = set()
        self._blackout = False
        self._is_away = False

    def drop(self):
        for scope in self.connections:
            scope.cancel()

    def silence(self):
        """The connections that there are now take all that is sent, and pass none of it on."""
        self._silent.update(self.connections)

    @asynccontextmanager
    async def to(self, dsn):
        self._server = conninfo.conninfo_to_dict(dsn)
        listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
        async with listener, anyio.create_task_group() as tasks:
            tasks.start_soon(listener.serve, self._relay)
            port = listener.extra(anyio.abc.SocketAttribute.local_port)
            yield conninfo.make_conninfo(dsn, host="127.0.0.1", port=port, sslmode="disable")
            tasks.cancel_scope.cancel()

    @asynccontextmanager
    async def outage(self):
        """Connections are dropped, and new ones are closed at once until the block ends."""
        self._is_away = True
        self.drop()
        try:
            yield
        finally:
            self._is_away = False

    def restore(self):
        self._blackout = False
        self.drop()

    async def _relay(self, near):
        async def pump(source, sink):
            with suppress(anyio.BrokenResourceError):
                async for data in source:
                    if source is near and self.marker in data:
                        self.carried_the_marker.add(connection)
                    if source is far and connection in self.carried_the_marker and self.fault:
                        fault, self.fault = self.fault, None
                        if fault == "cut":
                            break
                        self._silent.add(connection)
                        self._blackout = fault == "blackout"
                    if not self._blackout and connection not in self._silent:
                        await anyio.sleep(self.latency)
                        await sink.send(data)
            if connection not in self._silent:
                connection.cancel()

        if self._is_away:
            return await near.aclose()
        far = await anyio.connect_tcp(self._server["host"], int(self._server["port"]))
        async with near, far, anyio.create_task_group() as pumps:
            connection = pumps.cancel_scope
            self.connections.append(connection)
            pumps.start_soon(pump, near, far)
            pumps.start_soon(pump, far, near)


def execute(dsn, statement):
    with psycopg.connect(dsn, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def transaction(dsn, statement):
    """Another program runs `statement`, and keeps its locks for the block."""
    with psycopg.connect(dsn) as connection:
        assert connection.execute(statement).rowcount != 0
        yield
        connection.rollback()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory() as folder:
        if USER:
            shutil.chown(folder, USER)
        yield Path(folder)


def _run(program, *arguments):
    path = Path(address("FANLOOP_TEST_POSTGRES_BIN")) / program
    command = [path, *map(str, arguments)]
    subprocess.run(command, check=True, user=USER, cwd="/", stdout=subprocess.DEVNULL)


class Server:
    def __init__(self, data):
        self.data = data
        self.port = free_port()
        self.dsn = f"postgresql://fanloop@127.0.0.1:{self.port}/postgres"

    @contextmanager
    def running(self):
        options = f"-h 127.0.0.1 -p {self.port} -k ''"
        self.control("start", "-l", self.data / "log", "-o", options)
        try:
            yield
        finally:
            self.control("stop", "-m", "immediate")

    def control(self, *arguments):
        _run("pg_ctl", *arguments, "-w", "-D", self.data)

    def configure(self, setting):
        execute(self.dsn, f"ALTER SYSTEM SET {setting}")
        self.control("reload")


@contextmanager
def primary_and_standby():
    with _folder() as folder, ExitStack() as stack:
        primary = Server(folder / "primary")
        standby = Server(folder / "standby")
        _run("initdb", "-D", primary.data, "-U", "fanloop", "-A", "trust", "--no-sync")
        stack.enter_context(primary.running())
        _run("pg_basebackup", "-d", primary.dsn, "-D", standby.data, "-R", "-N", "-c", "fast")
        stack.enter_context(standby.running())
        primary.configure("synchronous_standby_names = '*'")
        yield primary, standby


@contextmanager
def pgbouncer(dsn):
    """The DSN of a PgBouncer in transaction mode, in front of the schema that `dsn` names."""
    server = conninfo.conninfo_to_dict(dsn)
    port = free_port()
    with _folder() as folder:
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n"
            f"pooled = host={server['host']} port={server['port']} dbname={server['dbname']} "
            f"user={server['user']} connect_query='SET {server['options'].removeprefix('-c ')}'\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            f"server_round_robin = 1\n"
        )
        command = [address("FANLOOP_TEST_PGBOUNCER"), "-q", folder / "pgbouncer.ini"]
        with subprocess.Popen(command, user=USER, cwd="/") as process:
            try:
                while process.poll() is None:
                    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.01)
                yield f"postgresql://fanloop@127.0.0.1:{port}/pooled"
            finally:
                process.terminate()
