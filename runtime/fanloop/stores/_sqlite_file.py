"""The connections to a SQLite store's file."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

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

_creating_a_file = threading.Lock()
_open_files: dict["SQLiteFile", tuple[str, int]] = {}  # each one's path, and its process


class SQLiteFile:
    """Owns one connection that writes and one that reads, each behind a lock.

    A file has one writer at a time, so renewals would gain nothing from a connection of their own.
    """

    _writer: sqlite3.Connection
    _reader: sqlite3.Connection

    def __init__(self, path: str, timeout: float) -> None:
        self._path = path
        self._timeout = min(timeout, _LONGEST_TIMEOUT)
        self._connections = ExitStack()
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
            self._check_not_inherited()
            # Closing a file drops all the process's locks on it, so no other thread may have
            # connected by then.
            with _creating_a_file, suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            _open_files[self] = (self._path, os.getpid())
        self._writer = self._new_connection()
        self.run("PRAGMA synchronous = FULL")
        self.run("PRAGMA secure_delete = ON")
        self.run("PRAGMA temp_store = MEMORY")  # so that no statement leaves a copy elsewhere
        if self._version() != FORMAT_VERSION:
            with self.transaction():
                # The version is read again, since another process may have been first.
                schema.migrate(self._writer, self._version())
        self._run_when_free("PRAGMA journal_mode = WAL")  # this can ignore the busy timeout
        self.run(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")
        # A second connection to memory would find another, empty database.
        self._reader = self._writer if self._path == _MEMORY else self._new_connection()

    def close(self) -> None:
        """Close the connections that were made. No other thread may be using them."""
        self._connections.close()
        _open_files.pop(self, None)

    @contextmanager
    def transaction(self, *, syncs: bool = True) -> Iterator[None]:
        """Commit what the block runs, or roll it back if the block raises. Blocks may nest.

        Without `syncs` in the outermost, a power cut may lose the commit until a later one syncs.
        """
        with self._writing:
            if self._has_transaction:
                yield
                return
            if syncs != self._syncs:
                self._run_when_free(f"PRAGMA synchronous = {'FULL' if syncs else 'NORMAL'}")
                self._syncs = syncs
            self._has_transaction = True
            try:
                with self._writer:
                    self._run_when_free("BEGIN IMMEDIATE")
                    yield
            finally:
                self._has_transaction = False
            self._commits += 1

    def run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        """Run a statement of the transaction that is in progress."""
        return self._writer.execute(statement, values)

    def query(self, statement: str, *values: Any) -> list[Any]:
        """Read what has been committed."""
        with self._reading:
            return self._reader.execute(statement, values).fetchall()

    def stamp(self) -> object:
        """Changes with each commit. In memory, `data_version` alone would miss our own."""
        return self._commits, self.query("PRAGMA data_version")

    def empty_log(self) -> bool:
        """Copy the pages that a deletion has zeroed from the log to the file, and empty the log.

        Says whether it worked. It cannot while another connection reads from an older snapshot.
        """
        with self._writing:
            busy, _, _ = self.run("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        return not busy

    def _check_not_inherited(self) -> None:
        """After a fork, SQLite believes that it still has the parent's locks, and takes none.

        The parent could then delete the log while the child commits to it.
        """
        for path, process in _open_files.copy().values():
            if path == self._path and process != os.getpid():
                raise RuntimeError(
                    "the file was open when this process was forked, so SQLite could lose writes. "
                    "Close the store before the fork, or first use it afterwards."
                )

    def _new_connection(self) -> sqlite3.Connection:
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
