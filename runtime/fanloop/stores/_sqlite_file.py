"""The connections to a SQLite store's file."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any
from weakref import WeakSet

from . import _sqlite_schema as schema
from ._format import FORMAT_VERSION, check_version

_MEMORY = ":memory:"
_IDENTIFY = """
    SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version
"""
_LONGEST_TIMEOUT = 86400  # SQLite counts milliseconds in 32 bits
# How long SQLite itself waits for the writer's lock. In a longer wait it looks ever more rarely, so
# busy processes could starve a renewal, and a checkpoint that waits blocks every writer.
_BUSY_TIMEOUT_MS = 20

_open_files: WeakSet["SQLiteFile"] = WeakSet()
_adding_a_file = threading.Lock()
_forking = threading.local()  # its `locks` are those that this thread holds across its fork


class SQLiteFile:
    """Owns one connection that writes and one that reads, each behind a lock.

    A file has one writer at a time, so renewals would gain nothing from a connection of their own.
    Each connection is made at its first use, and again after a fork.
    """

    def __init__(self, path: str, timeout: float) -> None:
        self._path = path
        self._timeout = min(timeout, _LONGEST_TIMEOUT)
        self._connections = ExitStack()
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._is_closed = False
        self._commits = 0
        self._syncs = True
        self._has_transaction = False
        self._writing = threading.RLock()
        self._reading = self._writing if path == _MEMORY else threading.RLock()

    def open(self) -> None:
        """Connect, and bring the file to today's format."""
        if sqlite3.sqlite_version_info < (3, 24):  # for ON CONFLICT
            raise RuntimeError(
                f"it needs SQLite 3.24 or later, and this Python has {sqlite3.sqlite_version}"
            )
        if self._path != _MEMORY:
            self._path = os.path.realpath(self._path)  # so that SQLite cannot take it for a URI
            # Closing a file drops all the process's locks on it, so no other thread may have
            # connected by then.
            with _adding_a_file, suppress(FileExistsError):
                _open_files.add(self)
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        with self._writing:
            writer = self._connect_writer()
            self.run(f"PRAGMA busy_timeout = {int(self._timeout * 1000)}")
            if self._version() != FORMAT_VERSION:
                with self.transaction():
                    # The version is read again, since another process may have been first.
                    schema.migrate(writer, self._version())
            self._run_when_free("PRAGMA journal_mode = WAL")  # this can ignore the busy timeout
            self.run(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")
            if self._path == _MEMORY:  # a second connection would find another, empty database
                self._reader = writer

    def close(self) -> None:
        """Close the connections that were made, for good."""
        self._is_closed = True
        with self.disconnected():
            pass

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """Wait for the statements in progress, and have no connection until the block ends."""
        with self._writing, self._reading:
            self._writer = None
            self._reader = None
            self._commits += 1  # a new connection counts `data_version` afresh
            self._connections.close()
            yield

    @contextmanager
    def transaction(self, *, syncs: bool = True) -> Iterator[None]:
        """Commit what the block runs, or roll it back if the block raises. Blocks may nest.

        Without `syncs` in the outermost, a power cut may lose the commit until a later one syncs.
        """
        with self._writing:
            if self._has_transaction:
                yield
                return
            writer = self._writer or self._connect_writer()
            if syncs != self._syncs:
                self._run_when_free(f"PRAGMA synchronous = {'FULL' if syncs else 'NORMAL'}")
                self._syncs = syncs
            self._has_transaction = True
            try:
                with writer:
                    self._run_when_free("BEGIN IMMEDIATE")
                    yield
            finally:
                self._has_transaction = False
            self._commits += 1

    def run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        """Run a statement of the transaction that is in progress."""
        return (self._writer or self._connect_writer()).execute(statement, values)

    def query(self, statement: str, *values: Any) -> list[Any]:
        """Read what has been committed."""
        with self._reading:
            self._reader = self._reader or self._new_connection()
            return self._reader.execute(statement, values).fetchall()

    def stamp(self) -> object:
        """Changes with each commit. In memory, `data_version` alone would miss our own."""
        with self._reading:
            return self._commits, self.query("PRAGMA data_version")

    def empty_log(self) -> bool:
        """Copy the pages that a deletion has zeroed from the log to the file, and empty the log.

        Says whether it worked. It cannot while another connection reads from an older snapshot.
        """
        with self._writing:
            busy, _, _ = self.run("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        return not busy

    def _connect_writer(self) -> sqlite3.Connection:
        writer = self._new_connection()
        writer.execute("PRAGMA synchronous = FULL")
        writer.execute("PRAGMA secure_delete = ON")
        writer.execute("PRAGMA temp_store = MEMORY")  # so that no statement leaves a copy elsewhere
        writer.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")
        self._syncs = True
        self._writer = writer
        return writer

    def _new_connection(self) -> sqlite3.Connection:
        if self._is_closed:
            raise sqlite3.ProgrammingError("Cannot operate on a closed database.")
        connection = sqlite3.connect(
            self._path, timeout=self._timeout, isolation_level=None, check_same_thread=False
        )
        return self._connections.enter_context(closing(connection))

    def _version(self) -> int:
        """0 for a new file. Raises `ValueError` for one that is no store of a known format."""
        application, version, tables = self.run(_IDENTIFY).fetchone()
        if not (application or version or tables):
            return 0
        if application != schema.APPLICATION_ID:
            raise ValueError("it is another program's database. Give the store a file of its own.")
        check_version(version)
        return int(version)

    def _run_when_free(self, statement: str) -> None:
        """Try a statement again while the file is busy, for up to the store's timeout."""
        give_up = time.monotonic() + self._timeout
        while True:
            try:
                self.run(statement)
                return
            except sqlite3.OperationalError as error:
                is_busy = error.sqlite_errorname.startswith("SQLITE_BUSY")
                if not is_busy or time.monotonic() > give_up:
                    raise
                time.sleep(0.005)


def _disconnect_for_fork() -> None:
    """A child that inherits a connection believes that it has the file's locks, and takes none.

    Its own connections would share that belief, and the parent could delete the log under them.
    """
    _forking.locks = ExitStack()
    _forking.locks.enter_context(_adding_a_file)
    for file in list(_open_files):
        _forking.locks.enter_context(file.disconnected())


def _end_fork() -> None:
    _forking.locks.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_disconnect_for_fork, after_in_parent=_end_fork, after_in_child=_end_fork
    )
