"""Conversations in one SQLite file, which the processes of one machine may share."""

import os
import time
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain

from ._catalog import Catalog, Dialect
from ._database import Deletion, Expiry, Head, JournalAppend, LateDigest, TakenLease, WriteOutcome
from ._digest import UNDIGESTED
from ._expiry import OVERDUE, ExpiryHorizon
from ._format import new_holder_name
from ._sqlite_file import SQLiteFile
from ._sqlite_turns import SQLiteTurns
from ._store import Store

_HEAD_AND_OTHER_HOLDER = """
    SELECT length, checksum, expires FROM journals
    LEFT JOIN leases ON name = holder AND name != ? WHERE id = ?
"""
_TAKE = """
    INSERT INTO journals (id, holder) VALUES (?, ?)
    ON CONFLICT (id) DO UPDATE SET holder = excluded.holder
"""
_OURS = "id = ? AND holder = ?"
_SET_DIGEST = "status = ?, usd = ?, error = ?, waits = ?"
_MOVE_HEAD = f"""
    UPDATE journals SET length = ?, checksum = ?, updated = ?, {_SET_DIGEST}
    WHERE {_OURS} AND length = ? AND checksum = ?
"""
# With SELECT in place of VALUES, the view's trigger would cost a temporary table each time.
_INSERT = "INSERT INTO appends VALUES ((SELECT key FROM journals WHERE id = ?), ?, ?)"
_LEASE_SECONDS = "CAST(name AS REAL)"
_SHORTEN_LEASES = f"""
    UPDATE leases SET expires = ? + {_LEASE_SECONDS} WHERE expires > ? + {_LEASE_SECONDS}
"""
_IRREGULAR_LEASE = f"""
    SELECT 1 FROM leases CROSS JOIN journals ON holder = name
    CROSS JOIN last_turns ON conversation = key
    WHERE (queued IS NOT NULL OR ready IS NOT NULL) AND name != ?
    AND (expires - ?) / {_LEASE_SECONDS} NOT BETWEEN {OVERDUE} AND 1 LIMIT 1
"""
_READ = """
    SELECT length, checksum, CASE
        WHEN (SELECT total(size) FROM slots_of_entries WHERE conversation = key) <= ? THEN (
            SELECT CAST(coalesce(group_concat(lines, ''), '') AS BLOB)
            FROM (SELECT lines FROM appends WHERE conversation = key ORDER BY position)
        )
    END
    FROM journals WHERE id = ?
"""
_OF_JOURNAL = "conversation = (SELECT key FROM journals WHERE id = ?)"
_SIZES = f"""
    SELECT group_concat(position || ':' || size) FROM slots_of_entries
    WHERE {_OF_JOURNAL} AND position < ?
"""
_LINES = f"""
    SELECT CAST(group_concat(lines, '') AS BLOB) FROM (
        SELECT lines FROM appends WHERE {_OF_JOURNAL} AND position BETWEEN ? AND ? ORDER BY position
    )
"""
_DIGEST = f"UPDATE journals SET {_SET_DIGEST} WHERE id = ? AND status = '{UNDIGESTED}'"
_DIALECT = Dialect(prefix="", blob="x'{}'", joined="group_concat", now=None)


class SQLiteStore(Store):
    """A store in the file at `path`, which is made if need be, for its owner's eyes only.

    The folder must exist. A commit ends in an `fsync`, unless it holds only events. The file does
    not shrink after a deletion, and later conversations use the room again.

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
    """A `Database` in a file."""

    reconnections = 0

    def __init__(self, path: str, *, lease: float, timeout: float) -> None:
        self._file = SQLiteFile(path, timeout)
        self._lease = lease
        self._holder = new_holder_name(lease)
        self._horizon = ExpiryHorizon(lease)
        self._has_lease = False
        self.turns = SQLiteTurns(self._file, self._holder)
        self.catalog = Catalog(self._file.query, _DIALECT, self._holder)

    def connect(self) -> None:
        self._file.open()

    def one_commit(self, *, has_entries: bool) -> AbstractContextManager[None]:
        return self._file.transaction(syncs=has_entries)

    def claim(self, ids: list[bytes]) -> list[Head | TakenLease]:
        with self._file.transaction():
            self._renew()
            return [self._claim(id) for id in ids]

    def append(self, appends: list[JournalAppend]) -> list[WriteOutcome]:
        with self._file.transaction():
            return [self._append(append) for append in appends]

    def release(self, ids: list[bytes]) -> list[bool]:
        with self._file.transaction():
            for id in ids:
                ours = (id, self._holder)
                self._file.run(f"DELETE FROM journals WHERE {_OURS} AND length = 0", *ours)
                self._file.run(f"UPDATE journals SET holder = NULL WHERE {_OURS}", *ours)
        return [True] * len(ids)

    def delete(self, deletions: list[Deletion]) -> list[WriteOutcome]:
        with self._file.transaction():
            return [self._delete(deletion) for deletion in deletions]

    def expire(self, expiries: list[Expiry]) -> list[int]:
        with self._file.transaction():
            return [self._expire(expiry) for expiry in expiries]

    def digest(self, groups: list[list[LateDigest]]) -> list[WriteOutcome]:
        with self._file.transaction():
            for id, digest in chain(*groups):
                self._file.run(_DIGEST, *digest, id)
        return [WriteOutcome.DONE] * len(groups)

    def purge(self, ids: list[bytes]) -> list[WriteOutcome]:
        return [WriteOutcome.DONE if self._file.empty_log() else WriteOutcome.LOCKED] * len(ids)

    def renew(self) -> None:
        with self._file.transaction():
            now = self._renew()
            self._file.run(_SHORTEN_LEASES, now, now)
        self._horizon.note_renewal(now)

    def has_irregular_lease(self) -> bool:
        return bool(self._file.query(_IRREGULAR_LEASE, self._holder, time.time()))

    def held(self) -> list[bytes]:
        rows = self._file.query("SELECT id FROM journals WHERE holder = ?", self._holder)
        return [id for (id,) in rows]

    def head(self, id: bytes) -> Head:
        rows = self._file.query("SELECT length, checksum FROM journals WHERE id = ?", id)
        return Head(*rows[0]) if rows else Head()

    def read(self, id: bytes, max_bytes: int) -> tuple[Head, bytes | None]:
        rows = self._file.query(_READ, max_bytes, id)
        length, checksum, lines = rows[0] if rows else (0, 0, b"")
        return Head(length, checksum), lines

    def sizes(self, id: bytes, length: int) -> dict[int, int]:
        [(found,)] = self._file.query(_SIZES, id, length)
        pairs = (pair.split(":") for pair in found.split(",")) if found else ()
        return {int(position): int(size) for position, size in pairs}

    def lines(self, id: bytes, first: int, last: int) -> bytes:
        [(lines,)] = self._file.query(_LINES, id, first, last)
        return lines or b""

    def close(self) -> None:
        try:
            if self._has_lease:
                with self._file.transaction():
                    self._file.run("DELETE FROM leases WHERE name = ?", self._holder)
        finally:
            self._file.close()

    def _renew(self) -> float:
        """Extend our lease, remove those that have expired, and return the time."""
        self._has_lease = True
        now = time.time()
        self._file.run("DELETE FROM leases WHERE expires <= ?", min(now, self._horizon.time))
        self._file.run("REPLACE INTO leases VALUES (?, ?)", self._holder, now + self._lease)
        return now

    def _claim(self, id: bytes) -> Head | TakenLease:
        row = self._file.run(_HEAD_AND_OTHER_HOLDER, self._holder, id).fetchone()
        length, checksum, expires = row or (0, 0, None)
        if expires is not None:
            return TakenLease(expires)
        self._file.run(_TAKE, id, self._holder)
        return Head(length, checksum)

    def _find_ours(self, id: bytes) -> tuple[int | None, Head | None]:
        """The key and head of a conversation, if its lease is ours."""
        row = self._file.run(
            f"SELECT key, length, checksum FROM journals WHERE {_OURS}", id, self._holder
        ).fetchone()
        if row is None:
            return None, None
        key, length, checksum = row
        return key, Head(length, checksum)

    def _append(self, append: JournalAppend) -> WriteOutcome:
        new = (*append.after, time.time(), *append.digest)
        moved = self._file.run(_MOVE_HEAD, *new, append.id, self._holder, *append.before)
        if not moved.rowcount:
            _, head = self._find_ours(append.id)
            return WriteOutcome.DONE if head == append.after else WriteOutcome.REFUSED
        self._file.run(_INSERT, append.id, append.before.length, append.lines)
        return WriteOutcome.DONE

    def _delete(self, deletion: Deletion) -> WriteOutcome:
        key, head = self._find_ours(deletion.id)
        if head != deletion.head:
            return WriteOutcome.REFUSED
        self._file.run("DELETE FROM journals WHERE key = ?", key)
        return WriteOutcome.DONE

    def _expire(self, expiry: Expiry) -> int:
        keys = ", ".join(map(str, expiry.keys))
        may_expire = self.catalog.may_expire(expiry.before)
        # The rows are marked first, since a trigger keeps those that name a holder of format 2.
        self._file.run(f"UPDATE journals SET holder = '/' WHERE key IN ({keys}) AND {may_expire}")
        return self._file.run("DELETE FROM journals WHERE holder = '/'").rowcount
