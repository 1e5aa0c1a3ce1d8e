"""Conversations in one SQLite file, which the processes of one machine may share."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from uuid import uuid4

from .._conversation.entries import VERSION
from ._database import Append, Head, check_version
from ._store import Store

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
    PRAGMA user_version = {VERSION}
"""
_creating = threading.Lock()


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
        super().__init__(repr(path), partial(_SQLite, path, lease, timeout), lease, timeout)


class _SQLite:
    def __init__(self, path: str, lease: float, timeout: float) -> None:
        self._path, self._lease, self._timeout = path, lease, min(timeout, 86400)
        self._holder = uuid4().hex
        self._has_claimed = False

    def connect(self) -> None:
        if (path := self._path) != ":memory:":
            path = os.path.realpath(path)  # so that SQLite cannot take it for a URI
            # Closing a file drops all the process's locks on it, so no other thread may have connected by then.
            with _creating, suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self._connection = sqlite3.connect(path, timeout=self._timeout, isolation_level=None)
        self._run = self._connection.execute
        self._run("PRAGMA synchronous = FULL")
        self._run("PRAGMA secure_delete = ON")
        if self._is_new():
            with self._transaction():
                if self._is_new():
                    for statement in _SCHEMA.split(";"):
                        self._run(statement)
        give_up = time.monotonic() + self._timeout
        while True:
            try:
                self._run("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                # For this one statement, SQLite does not always wait for other processes.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.005)

    def _is_new(self) -> bool:
        application, version, tables = self._run(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or tables):
            return True
        if application != _APPLICATION_ID:
            raise ValueError("it is another program's database. Give the store a file of its own.")
        check_version(version)
        return False

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        with self._connection:
            yield

    def claim(self, ids: list[bytes]) -> list[Head | float]:
        answers: list[Head | float] = []
        with self._transaction():
            self._has_claimed = True
            self.renew()
            self._run(
                "DELETE FROM holders WHERE expires < ? AND name != ?", (time.time(), self._holder)
            )
            for id in ids:
                length, checksum, expires = self._run(
                    "SELECT length, checksum, expires FROM conversations"
                    " LEFT JOIN holders ON name = holder AND name != ? WHERE id = ?",
                    (self._holder, id),
                ).fetchone() or (0, 0, None)
                if expires is None:
                    self._run(
                        "INSERT INTO conversations (id, holder) VALUES (?, ?)"
                        " ON CONFLICT (id) DO UPDATE SET holder = excluded.holder",
                        (id, self._holder),
                    )
                answers.append(Head(length, checksum) if expires is None else expires)
        return answers

    def append(self, appends: list[Append]) -> list[bool]:
        with self._transaction():
            return [self._append(*each) for each in appends]

    def _append(self, id: bytes, before: Head, after: Head, lines: bytes) -> bool:
        key, *head = self._run(
            "SELECT key, length, checksum FROM conversations WHERE id = ? AND holder = ?",
            (id, self._holder),
        ).fetchone() or (None,)
        if tuple(head) == before:
            self._run("INSERT INTO entries VALUES (?, ?, ?)", (key, before.length, lines))
            self._run(
                "UPDATE conversations SET length = ?, checksum = ?, updated = ? WHERE key = ?",
                (*after, time.time(), key),
            )
        return tuple(head) in (before, after)

    def release(self, ids: list[bytes]) -> None:
        with self._transaction():
            for id in ids:
                self._run(
                    "DELETE FROM conversations WHERE id = ? AND holder = ? AND length = 0",
                    (id, self._holder),
                )
                self._run(
                    "UPDATE conversations SET holder = NULL WHERE id = ? AND holder = ?",
                    (id, self._holder),
                )

    def delete(self, ids: list[bytes]) -> list[bool]:
        ours, deleted = "FROM conversations WHERE id = ? AND holder = ?", []
        with self._transaction():
            for id in ids:
                self._run(
                    f"DELETE FROM entries WHERE conversation = (SELECT key {ours})",
                    (id, self._holder),
                )
                deleted.append(self._run(f"DELETE {ours}", (id, self._holder)).rowcount > 0)
        return deleted

    def renew(self) -> None:
        self._run(
            "INSERT OR REPLACE INTO holders VALUES (?, ?)",
            (self._holder, time.time() + self._lease),
        )

    def read(self, id: bytes) -> tuple[Head, bytes]:
        length, checksum, lines = self._run(
            "SELECT length, checksum, (SELECT CAST(group_concat(lines, '') AS BLOB)"
            " FROM (SELECT lines FROM entries WHERE conversation = key ORDER BY position))"
            " FROM conversations WHERE id = ?",
            (id,),
        ).fetchone() or (0, 0, None)
        return Head(length, checksum), lines or b""

    def select(
        self, low: bytes, high: bytes, limit: int, offset: int
    ) -> list[tuple[bytes, float, int]]:
        return self._run(
            "SELECT id, updated, length FROM conversations WHERE id >= ? AND id < ? AND length > 0"
            " ORDER BY updated DESC, id LIMIT ? OFFSET ?",
            (low, high, limit, offset),
        ).fetchall()

    def close(self) -> None:
        try:
            if self._has_claimed:
                self._run("DELETE FROM holders WHERE name = ?", (self._holder,))
        finally:
            self._connection.close()
