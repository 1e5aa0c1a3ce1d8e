"""Conversations in one SQLite file, which the processes of one machine may share."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any
from uuid import uuid4

from ._database import (
    FORMAT_VERSION,
    Append,
    Deletion,
    Head,
    Held,
    Listed,
    Outcome,
    check_version,
)
from ._store import Store

_MEMORY = ":memory:"
_APPLICATION_ID = int.from_bytes(b"fanl")
_SCHEMA = f"""
    CREATE TABLE holders (name TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID;
    CREATE TABLE conversations (
        key INTEGER PRIMARY KEY, id BLOB NOT NULL UNIQUE, holder TEXT,
        length INTEGER NOT NULL DEFAULT 0, checksum INTEGER NOT NULL DEFAULT 0, updated REAL
    );
    CREATE TABLE entries (
        conversation INTEGER NOT NULL, position INTEGER NOT NULL, lines BLOB NOT NULL,
        PRIMARY KEY (conversation, position)
    );
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION}
"""
_IDENTIFY = """
    SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version
"""
_HEAD_AND_OTHER_HOLDER = """
    SELECT length, checksum, expires FROM conversations
    LEFT JOIN holders ON name = holder AND name != ? WHERE id = ?
"""
_TAKE = """
    INSERT INTO conversations (id, holder) VALUES (?, ?)
    ON CONFLICT (id) DO UPDATE SET holder = excluded.holder
"""
_OURS = "id = ? AND holder = ?"
_READ = """
    SELECT length, checksum, (
        SELECT CAST(group_concat(lines, '') AS BLOB)
        FROM (SELECT lines FROM entries WHERE conversation = key ORDER BY position)
    )
    FROM conversations WHERE id = ?
"""
_SELECT = """
    SELECT id, updated, length FROM conversations WHERE id >= ? AND id < ? AND length > 0
    ORDER BY updated DESC, id LIMIT ? OFFSET ?
"""
_LONGEST_TIMEOUT = 86400  # SQLite counts milliseconds in 32 bits
_USED_BYTES = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_MAX_VACUUM_BYTES = 2**23  # every writer waits for a VACUUM, which takes time linear in the file
_CHECKPOINT_WAIT_MS = 20  # every writer to the file waits with it

_creating_a_file = threading.Lock()


class SQLiteStore(Store):
    """A store in the file at `path`, which is made if need be, for its owner's eyes only.

    Args:
        lease: Seconds after a holder's death until its conversations can be opened.
        timeout: Seconds that one operation may take, waiting for other processes included.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, lease: float = 5, timeout: float = 30
    ) -> None:
        path = os.path.expanduser(path)
        new_database = partial(_SQLite, path, lease=lease, timeout=timeout)
        super().__init__(repr(path), new_database, lease=lease, timeout=timeout)


class _SQLite:
    """A `Database` with one connection that writes and one that reads, each behind a lock.

    A file has one writer at a time, so renewals would gain nothing from a connection of their own.
    """

    _writer: sqlite3.Connection
    _reader: sqlite3.Connection

    def __init__(self, path: str, *, lease: float, timeout: float) -> None:
        self._path = path
        self._lease = lease
        self._timeout = min(timeout, _LONGEST_TIMEOUT)
        self._holder = uuid4().hex
        self._has_claimed = False
        self._vacuum_due = False
        self._connections = ExitStack()
        self._writing = threading.Lock()
        self._reading = self._writing if path == _MEMORY else threading.Lock()

    def connect(self) -> None:
        if self._path != _MEMORY:
            self._path = os.path.realpath(self._path)  # so that SQLite cannot take it for a URI
            # Closing a file drops all the process's locks on it, so no other thread may have
            # connected by then.
            with _creating_a_file, suppress(FileExistsError):
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        self._writer = self._new_connection()
        self._run("PRAGMA synchronous = FULL")
        self._run("PRAGMA secure_delete = ON")
        self._run("PRAGMA temp_store = MEMORY")  # so that VACUUM leaves no copy elsewhere
        if self._is_new():
            with self._transaction():
                if self._is_new():
                    for statement in _SCHEMA.split(";"):
                        self._run(statement)
        self._turn_on_wal()
        # A second connection to memory would find another, empty database.
        self._reader = self._writer if self._path == _MEMORY else self._new_connection()

    def claim(self, ids: list[bytes]) -> list[Head | Held]:
        with self._transaction():
            self._has_claimed = True
            self._renew()
            self._run(
                "DELETE FROM holders WHERE expires < ? AND name != ?", time.time(), self._holder
            )
            return [self._claim(id) for id in ids]

    def append(self, appends: list[Append]) -> list[Outcome]:
        with self._transaction():
            return [self._append(append) for append in appends]

    def release(self, ids: list[bytes]) -> list[bool]:
        with self._transaction():
            for id in ids:
                ours = (id, self._holder)
                self._run(f"DELETE FROM conversations WHERE {_OURS} AND length = 0", *ours)
                self._run(f"UPDATE conversations SET holder = NULL WHERE {_OURS}", *ours)
        return [True] * len(ids)

    def delete(self, deletions: list[Deletion]) -> list[Outcome]:
        self._vacuum_due = True
        with self._transaction():
            return [self._delete(deletion) for deletion in deletions]

    def purge(self, ids: list[bytes]) -> list[Outcome]:
        """`secure_delete` has written zeroed pages to the log. Copy them home, and empty the log.

        That cannot be done while another connection reads from a snapshot that needs the log.
        """
        with self._writing:
            if self._vacuum_due:
                self._vacuum_if_small()
                self._vacuum_due = False
            self._run(f"PRAGMA busy_timeout = {_CHECKPOINT_WAIT_MS}")
            try:
                busy, _, _ = self._run("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            finally:
                self._run(f"PRAGMA busy_timeout = {int(self._timeout * 1000)}")
        return [Outcome.LOCKED if busy else Outcome.DONE] * len(ids)

    def renew(self) -> None:
        with self._writing:
            if self._has_claimed:
                self._renew()

    def read(self, id: bytes) -> tuple[Head, bytes]:
        with self._reading:
            row = self._reader.execute(_READ, (id,)).fetchone()
        length, checksum, lines = row or (0, 0, None)
        return Head(length, checksum), lines or b""

    def select(self, low: bytes, high: bytes, limit: int, offset: int) -> list[Listed]:
        with self._reading:
            rows = self._reader.execute(_SELECT, (low, high, limit, offset)).fetchall()
        return [Listed(*row) for row in rows]

    def close(self) -> None:
        with self._connections:
            if self._has_claimed:
                self._run("DELETE FROM holders WHERE name = ?", self._holder)

    def _new_connection(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self._path, timeout=self._timeout, isolation_level=None, check_same_thread=False
        )
        return self._connections.enter_context(closing(connection))

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        return self._writer.execute(statement, values)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._writing, self._writer:
            self._run("BEGIN IMMEDIATE")
            yield

    def _is_new(self) -> bool:
        """Raises `ValueError` for a file that is neither new nor a store of this format."""
        application, version, tables = self._run(_IDENTIFY).fetchone()
        if not (application or version or tables):
            return True
        if application != _APPLICATION_ID:
            raise ValueError("it is another program's database. Give the store a file of its own.")
        check_version(version)
        return False

    def _turn_on_wal(self) -> None:
        """For this one statement, SQLite does not always wait for other processes."""
        give_up = time.monotonic() + self._timeout
        while True:
            try:
                self._run("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.005)

    def _vacuum_if_small(self) -> None:
        """When SQLite moves rows between pages it can leave copies, which only VACUUM reaches."""
        (used,) = self._run(_USED_BYTES).fetchone()
        if used <= _MAX_VACUUM_BYTES:
            self._run("VACUUM")

    def _renew(self) -> None:
        expires = time.time() + self._lease
        self._run("INSERT OR REPLACE INTO holders VALUES (?, ?)", self._holder, expires)

    def _claim(self, id: bytes) -> Head | Held:
        row = self._run(_HEAD_AND_OTHER_HOLDER, self._holder, id).fetchone()
        length, checksum, expires = row or (0, 0, None)
        if expires is not None:
            return Held(expires)
        self._run(_TAKE, id, self._holder)
        return Head(length, checksum)

    def _find_ours(self, id: bytes) -> tuple[int | None, Head | None]:
        """The key and head of a conversation, if its lease is ours."""
        row = self._run(
            f"SELECT key, length, checksum FROM conversations WHERE {_OURS}", id, self._holder
        ).fetchone()
        if row is None:
            return None, None
        key, length, checksum = row
        return key, Head(length, checksum)

    def _append(self, append: Append) -> Outcome:
        key, head = self._find_ours(append.id)
        if head == append.after:
            return Outcome.DONE
        if head != append.before:
            return Outcome.REFUSED
        self._run("INSERT INTO entries VALUES (?, ?, ?)", key, append.before.length, append.lines)
        self._run(
            "UPDATE conversations SET length = ?, checksum = ?, updated = ? WHERE key = ?",
            *append.after,
            time.time(),
            key,
        )
        return Outcome.DONE

    def _delete(self, deletion: Deletion) -> Outcome:
        key, head = self._find_ours(deletion.id)
        if head != deletion.head:
            return Outcome.REFUSED
        self._run("DELETE FROM entries WHERE conversation = ?", key)
        self._run("DELETE FROM conversations WHERE key = ?", key)
        return Outcome.DONE
