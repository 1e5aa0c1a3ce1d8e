"""Conversations in PostgreSQL, which many machines may share."""

import re
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import msgspec

from . import _postgres_schema as schema
from . import _postgres_sql as sql
from ._catalog import Catalog
from ._database import (
    MAX_APPEND_BYTES,
    Deletion,
    Expiry,
    Head,
    JournalAppend,
    LateDigest,
    TakenLease,
    WriteOutcome,
)
from ._expiry import ExpiryHorizon
from ._format import FORMAT_VERSION, check_version, new_holder_name
from ._postgres_turns import PostgresTurns
from ._store import Store

_BROKEN_PASSWORD = re.compile(r"postgres(ql)?://[^/@]*:[^/@]*[/@][^?@]*@")
_LONGEST_SILENCE = 5  # seconds, before a statement is sent again on a new connection


class PostgresStore(Store):
    """A store in the database at `dsn`, a libpq URL or connection string.

    Its tables are made if need be. If `dsn` names several hosts, the store follows the primary.

    A connection that falls silent is replaced after 5 seconds or a third of `timeout`, whichever is
    less. Renewals wait at most a quarter of `lease`, so leases survive that. If another program
    locks a conversation's row, only that conversation waits. Behind a pooler, the store prepares no
    statements.

    Args:
        lease: Seconds after a holder's death until its conversations can be opened.
        timeout: Seconds that one operation may take.
    """

    def __init__(self, dsn: str, *, lease: float = 5, timeout: float = 30) -> None:
        settings = _parse(dsn)
        shown = [f"{key}={settings[key]}" for key in ("host", "port", "dbname") if key in settings]
        name = f"in PostgreSQL ({' '.join(shown) or 'default'})"
        new_database = partial(_Postgres, settings, lease=lease, timeout=timeout)
        super().__init__(name, new_database, lease=lease, timeout=timeout)


def _parse(dsn: str) -> dict[str, Any]:
    try:
        import psycopg
    except ImportError as error:
        raise ImportError(
            "PostgresStore needs psycopg: install fanloop with its `postgres` extra."
        ) from error
    # libpq would take the rest of such a password for the host or the database, which errors name.
    if _BROKEN_PASSWORD.match(dsn):
        raise ValueError("dsn has an @ or a / in its password. In a URL, write %40 or %2F.")
    try:
        return psycopg.conninfo.conninfo_to_dict(dsn)
    except psycopg.ProgrammingError:
        # libpq's own message may quote the password.
        raise ValueError(
            "dsn is not of the form postgresql://user:password@host/database or key=value."
        ) from None


class _Postgres:
    """A `Database` with a connection for each of the three threads that call it."""

    def __init__(self, settings: dict[str, Any], *, lease: float, timeout: float) -> None:
        from ._postgres_connection import PrimaryConnection

        # A silent connection is given up in time for a second try, within `timeout` or `lease`.
        patience = min(timeout / 3, _LONGEST_SILENCE)
        renewal_patience = min(patience, lease / 4)
        self._writer = PrimaryConnection(settings, patience=patience, last_patience=timeout)
        self._reader = PrimaryConnection(settings, patience=patience, last_patience=timeout)
        self._renewer = PrimaryConnection(
            settings, patience=renewal_patience, last_patience=renewal_patience
        )
        holder = new_holder_name(lease)
        self._identity = {"holder": holder, "lease": float(lease)}
        self.turns = PostgresTurns(self._writer, self._reader, holder)
        self.catalog = Catalog(self._reader.run, sql.DIALECT, holder)
        self._horizon = ExpiryHorizon(lease)
        self._has_lease = False

    @property
    def reconnections(self) -> int:
        return self._writer.reconnections + self._reader.reconnections + self._renewer.reconnections

    def connect(self) -> None:
        # Looked up first, so that a role which may not create tables can use those that are there.
        [(lacks_tables,)] = self._writer.run(schema.LACKS_TABLES)
        if lacks_tables:
            self._writer.run(schema.MIGRATE)
        [(version,)] = self._writer.run(schema.VERSION)
        check_version(version)
        if version < FORMAT_VERSION:
            self._writer.run(schema.MIGRATE)

    def one_commit(self, *, has_entries: bool) -> AbstractContextManager[None]:
        """Each statement commits by itself, so that no client that stalls can keep a row locked.

        Each is durable too, since a holder outlives the server's restart, and would miss events.
        """
        return nullcontext()

    def claim(self, ids: list[bytes]) -> list[Head | TakenLease | None]:
        self._has_lease = True
        answers: dict[bytes, Head | TakenLease] = {}
        rows = self._write(sql.CLAIM, ids=ids, horizon=self._horizon.time)
        for id, length, checksum, expires in rows:
            if length is not None:
                answers[id] = Head(length, checksum)
            elif expires is not None:
                answers[id] = TakenLease(expires)
        return [answers.get(id) for id in ids]

    def append(self, appends: list[JournalAppend]) -> list[WriteOutcome]:
        if len(appends) > 1 and sum(len(append.lines) for append in appends) > MAX_APPEND_BYTES:
            # One statement sends all its lines as one value.
            return [outcome for append in appends for outcome in self.append([append])]
        rows = self._write(
            sql.APPEND,
            ids=[append.id for append in appends],
            positions=[append.before.length for append in appends],
            befores=[append.before.checksum for append in appends],
            lengths=[append.after.length for append in appends],
            checksums=[append.after.checksum for append in appends],
            lines=[append.lines for append in appends],
            digests=msgspec.json.encode([append.digest for append in appends]).decode(),
        )
        moved = {id for (id,) in rows}
        heads = self._heads([append.id for append in appends if append.id not in moved])

        def outcome(append: JournalAppend) -> WriteOutcome:
            if append.id in moved:
                return WriteOutcome.DONE
            could_have_moved = heads.get(append.id) in (append.before, append.after)
            return WriteOutcome.LOCKED if could_have_moved else WriteOutcome.REFUSED

        return [outcome(append) for append in appends]

    def release(self, ids: list[bytes]) -> list[bool]:
        kept = {id for (id,) in self._write(sql.RELEASE, ids=ids)}
        return [id not in kept for id in ids]

    def delete(self, deletions: list[Deletion]) -> list[WriteOutcome]:
        ids = [deletion.id for deletion in deletions]
        self._write(
            sql.DELETE,
            ids=ids,
            lengths=[deletion.head.length for deletion in deletions],
            checksums=[deletion.head.checksum for deletion in deletions],
        )
        heads = self._heads(ids)

        def outcome(deletion: Deletion) -> WriteOutcome:
            if deletion.id not in heads:
                return WriteOutcome.DONE
            return (
                WriteOutcome.LOCKED if heads[deletion.id] == deletion.head else WriteOutcome.REFUSED
            )

        return [outcome(deletion) for deletion in deletions]

    def expire(self, expiries: list[Expiry]) -> list[int]:
        return [self._expire(expiry) for expiry in expiries]

    def digest(self, groups: list[list[LateDigest]]) -> list[WriteOutcome]:
        return [self._digest(group) for group in groups]

    def purge(self, ids: list[bytes]) -> list[WriteOutcome]:
        """The server alone decides when its dead rows and its log go."""
        return [WriteOutcome.DONE] * len(ids)

    def renew(self) -> None:
        self._has_lease = True
        [(now,)] = self._renewer.run(sql.RENEW, self._identity | {"horizon": self._horizon.time})
        self._horizon.note_renewal(now)

    def has_irregular_lease(self) -> bool:
        [(found,)] = self._renewer.run(sql.HAS_IRREGULAR_LEASE, self._identity)
        return bool(found)

    def held(self) -> list[bytes]:
        return [id for (id,) in self._write(sql.HELD)]

    def head(self, id: bytes) -> Head:
        rows = self._reader.run(sql.HEAD, {"id": id})
        return Head(*rows[0]) if rows else Head()

    def read(self, id: bytes, max_bytes: int) -> tuple[Head, bytes | None]:
        rows = self._reader.run(sql.READ, {"id": id, "max_bytes": max_bytes})
        length, checksum, lines = rows[0] if rows else (0, 0, b"")
        return Head(length, checksum), lines

    def sizes(self, id: bytes, length: int) -> dict[int, int]:
        [(sizes,)] = self._reader.run(sql.SIZES, {"id": id, "length": length})
        return msgspec.json.decode(sizes or "{}", type=dict[int, int])

    def lines(self, id: bytes, first: int, last: int) -> bytes:
        [(lines,)] = self._reader.run(sql.LINES, {"id": id, "first": first, "last": last})
        return lines or b""

    def close(self) -> None:
        try:
            if self._has_lease:
                self._write(sql.RESIGN, horizon=self._horizon.time)
        finally:
            for connection in (self._writer, self._reader, self._renewer):
                connection.close()

    def _write(self, statement: str, **values: Any) -> list[Any]:
        return self._writer.run(statement, self._identity | values)

    def _expire(self, expiry: Expiry) -> int:
        statement = sql.EXPIRE.format(may_expire=self.catalog.may_expire(expiry.before))
        return len(self._write(statement, keys=expiry.keys))

    def _digest(self, digests: list[LateDigest]) -> WriteOutcome:
        encoded = msgspec.json.encode([each.digest for each in digests]).decode()
        locked = self._write(sql.DIGEST, ids=[each.id for each in digests], digests=encoded)
        return WriteOutcome.LOCKED if locked else WriteOutcome.DONE

    def _heads(self, ids: list[bytes]) -> dict[bytes, Head | None]:
        """The heads of those conversations that exist, with `None` where the lease is not ours."""
        if not ids:
            return {}
        return {
            id: Head(length, checksum) if is_ours else None
            for id, is_ours, length, checksum in self._write(sql.HEADS, ids=ids)
        }
