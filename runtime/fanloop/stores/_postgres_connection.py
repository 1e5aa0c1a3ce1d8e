"""A connection to PostgreSQL that is replaced when it breaks, falls silent or can no longer write.

This module imports psycopg, so it is itself imported only once a `PostgresStore` is made.
"""

import math
from collections.abc import Generator, Mapping
from functools import cached_property
from time import monotonic
from typing import Any, TypeVar

import psycopg
from psycopg.errors import ReadOnlySqlTransaction

from ._database import Outage

T = TypeVar("T")

# Classes and codes of SQLSTATE: a broken connection, a deadlock, a lack of resources, a shutdown or
# a statement's timeout, a lock's timeout, and a server that has become read-only.
_PASSING_STATES = ("08", "40", "53", "57", "55P03", "25006")
_SECONDS_BETWEEN_CONNECTS = 0.05  # so that many callers cannot flood a server that is starting

_WHO_AM_I = "SELECT pid, backend_start FROM pg_stat_get_activity(pg_backend_pid())"
_END_BACKEND = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_get_activity(%s) WHERE backend_start = %s
"""


class _ImpatientConnection(psycopg.Connection[Any]):
    """Raises `OperationalError` once the server has been silent for `patience` seconds.

    TCP's own timeouts miss a proxy or a frozen server, which acknowledge but never answer.
    """

    patience = math.inf

    @cached_property
    def shared_cursor(self) -> psycopg.Cursor[Any]:
        """A cursor that is used again keeps its adapters, which makes a statement cheaper."""
        return self.cursor(binary=True)

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._impatiently(gen), *args, **kwargs)

    def _impatiently(self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """psycopg resumes `steps` with the socket's readiness, or with none ten times a second."""
        try:
            wanted = next(steps)
            last_heard = monotonic()
            while True:
                ready = yield wanted
                if not ready and monotonic() - last_heard > self.patience:
                    raise psycopg.OperationalError(
                        f"the server was silent for {self.patience:.3g} seconds"
                    )
                wanted = steps.send(ready)
                if ready:
                    last_heard = monotonic()
        except StopIteration as stop:
            result: T = stop.value
            return result


class PrimaryConnection:
    """One thread's way to the primary server. It connects when it is first used.

    Args:
        settings: libpq's connection parameters.
        patience: Seconds of silence after which a connection that has worked is replaced.
        last_patience: Seconds of silence on a new connection after which the statement fails.
    """

    def __init__(
        self, settings: Mapping[str, Any], *, patience: float, last_patience: float
    ) -> None:
        self._settings: dict[str, Any] = {
            "fallback_application_name": "fanloop",
            "target_session_attrs": "read-write",
            "connect_timeout": math.ceil(patience),  # for each host
            **settings,
        }
        self._must_be_writable = self._settings["target_session_attrs"] == "read-write"
        self.reconnections = 0
        self._has_connected = False
        self._last_outage = ""
        self._next_connect = -math.inf
        self._patience = patience
        self._last_patience = last_patience
        self._connection: _ImpatientConnection | None = None
        # The id and start time of our server process, unless a pooler stands between.
        self._backend: tuple[Any, ...] | None = None

    def run(self, statement: str, values: Mapping[str, Any] | None = None) -> list[Any]:
        """The rows of `statement`. It must be safe to repeat, for it may be sent twice.

        Raises `Outage` for a failure that may pass.
        """
        if self._connection:
            try:
                return self._execute(self._connection, statement, values, self._patience)
            except psycopg.Error as error:
                if not _may_pass(error):
                    raise
        if monotonic() < self._next_connect:
            raise Outage(self._last_outage)
        try:
            return self._execute(self._connect(), statement, values, self._last_patience)
        except psycopg.Error as error:
            if not _may_pass(error):
                raise
            self._last_outage = str(error)
            self._next_connect = monotonic() + _SECONDS_BETWEEN_CONNECTS
            raise Outage(self._last_outage) from error

    def close(self) -> None:
        """Disconnect, if connected."""
        if self._connection:
            self._connection.close()
            self._connection = None

    def _execute(
        self,
        connection: _ImpatientConnection,
        statement: str,
        values: Mapping[str, Any] | None,
        patience: float,
    ) -> list[Any]:
        connection.patience = patience
        try:
            cursor = connection.shared_cursor.execute(statement, values)
            if self._is_demoted(connection):
                raise ReadOnlySqlTransaction("the server has become read-only")
        except psycopg.Error as error:
            if _may_pass(error):
                self.close()
            raise
        if cursor.pgresult is None or cursor.rownumber is None:
            return []
        rows = cursor.fetchall()
        cursor.pgresult.clear()  # it may be a whole journal, which the cursor would keep
        return rows

    def _is_demoted(self, connection: _ImpatientConnection) -> bool:
        """Reads still work on a former primary, but they give old data."""
        read_only = connection.pgconn.parameter_status(b"default_transaction_read_only")
        return self._must_be_writable and read_only == b"on"

    def _connect(self) -> _ImpatientConnection:
        connection = _ImpatientConnection.connect(
            autocommit=True, prepare_threshold=None, **self._settings
        )
        connection.patience = self._last_patience
        try:
            self._set_up(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        self.reconnections += self._has_connected
        self._has_connected = True
        return connection

    def _set_up(self, connection: _ImpatientConnection) -> None:
        # End our previous server process, which may still be running a statement that we gave up.
        if self._backend:
            connection.execute(_END_BACKEND, self._backend)
        [(pid, started)] = connection.execute(_WHO_AM_I).fetchall()
        # A pooler makes up the process id that it announces. It may give each transaction another
        # server process, which would lack our prepared statements and settings.
        if pid != connection.info.backend_pid:
            self._backend = None
            return
        self._backend = (pid, started)
        # Planning an append takes longer than running it.
        connection.execute("SET plan_cache_mode = force_generic_plan")
        connection.prepare_threshold = 2


def _may_pass(error: psycopg.Error) -> bool:
    if error.sqlstate is None:  # the error arose on this side, as when the server cannot be reached
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(_PASSING_STATES)
