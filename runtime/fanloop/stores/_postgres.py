"""Conversations in PostgreSQL, which many machines may share.

Each operation is one statement that commits by itself. That is one round trip however many conversations share it,
and a client that freezes or is cut off holds no lock that would keep others from taking over.
"""

import math
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from .._conversation.entries import VERSION
from ._database import Append, Head, check_version
from ._store import Store

if TYPE_CHECKING:
    import psycopg

_SCHEMA = f"""
    SELECT pg_advisory_xact_lock({int.from_bytes(b"fanloop")});
    CREATE TABLE IF NOT EXISTS fanloop_format AS SELECT {VERSION} AS version;
    CREATE TABLE IF NOT EXISTS fanloop_holders (name text PRIMARY KEY, expires float8 NOT NULL);
    CREATE TABLE IF NOT EXISTS fanloop_conversations (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id bytea NOT NULL UNIQUE, holder text,
        length bigint NOT NULL DEFAULT 0, checksum bigint NOT NULL DEFAULT 0, updated float8
    );
    CREATE TABLE IF NOT EXISTS fanloop_entries (
        conversation bigint REFERENCES fanloop_conversations ON DELETE CASCADE, position bigint, lines bytea NOT NULL,
        PRIMARY KEY (conversation, position)
    )
"""
_NOW = "date_part('epoch', clock_timestamp())"  # the server's clock, so that the machines' need not agree
_RENEW = f"""
    INSERT INTO fanloop_holders VALUES (%(holder)s, {_NOW} + %(lease)s)
    ON CONFLICT (name) DO UPDATE SET expires = excluded.expires
"""
# A lease is taken only from the holder that this statement's snapshot shows to be gone: one that came meanwhile has
# no row in that snapshot either. The order keeps two claims from deadlock.
_CLAIM = f"""
    WITH renewed AS ({_RENEW}),
    seen AS (
        SELECT id, holder, expires FROM unnest(%(ids)b::bytea[]) AS wanted (id)
        LEFT JOIN fanloop_conversations USING (id)
        LEFT JOIN fanloop_holders ON name = holder AND name != %(holder)s AND expires > {_NOW}
    ),
    taken AS (
        INSERT INTO fanloop_conversations AS c (id, holder)
        SELECT id, %(holder)s FROM seen WHERE expires IS NULL ORDER BY id
        ON CONFLICT (id) DO UPDATE SET holder = excluded.holder
        WHERE c.holder IS NULL OR c.holder = (SELECT holder FROM seen WHERE seen.id = c.id)
        RETURNING id, length, checksum
    )
    SELECT id, length, checksum, coalesce(expires, 0) FROM seen LEFT JOIN taken USING (id)
"""
_APPEND = f"""
    WITH moved AS (
        UPDATE fanloop_conversations c SET length = a.length, checksum = a.checksum, updated = {_NOW}
        FROM unnest(
            %(ids)b::bytea[], %(positions)b::bigint[], %(befores)b::bigint[], %(lengths)b::bigint[],
            %(checksums)b::bigint[], %(lines)b::bytea[]
        ) AS a (id, position, before, length, checksum, lines)
        WHERE c.id = ANY (%(ids)b::bytea[]) AND c.id = a.id AND holder = %(holder)s
        AND (c.length, c.checksum) IN ((a.position, a.before), (a.length, a.checksum))
        RETURNING key, a.id, a.position, a.lines
    ),
    added AS (INSERT INTO fanloop_entries SELECT key, position, lines FROM moved ON CONFLICT DO NOTHING)
    SELECT id FROM moved
"""
_OURS = "id = ANY (%(ids)b::bytea[]) AND holder = %(holder)s"
_RELEASE = f"""
    WITH emptied AS (DELETE FROM fanloop_conversations WHERE {_OURS} AND length = 0)
    UPDATE fanloop_conversations SET holder = NULL WHERE {_OURS} AND length > 0
"""
_DELETE = f"""
    WITH deleted AS (DELETE FROM fanloop_conversations WHERE {_OURS} RETURNING id)
    SELECT id FROM fanloop_conversations WHERE id = ANY (%(ids)b::bytea[]) EXCEPT SELECT id FROM deleted
"""
_READ = """
    SELECT length, checksum,
    (SELECT string_agg(lines, '' ORDER BY position) FROM fanloop_entries WHERE conversation = key)
    FROM fanloop_conversations WHERE id = %(id)b
"""
_SELECT = """
    SELECT id, updated, length FROM fanloop_conversations WHERE id >= %(low)b AND id < %(high)b AND length > 0
    ORDER BY updated DESC, id LIMIT %(limit)s OFFSET %(offset)s
"""


class PostgresStore(Store):
    """A store in the database at `dsn`, a libpq URL or connection string. Its tables are made if need be.

    Args:
        lease: Seconds after a holder's death until its conversations can be opened.
        timeout: Seconds that one operation may take.
    """

    def __init__(self, dsn: str, *, lease: float = 5, timeout: float = 30) -> None:
        try:
            import psycopg
        except ImportError as error:
            raise ImportError(
                "PostgresStore needs psycopg: install fanloop with its `postgres` extra."
            ) from error
        try:
            given = psycopg.conninfo.conninfo_to_dict(dsn)
        except psycopg.ProgrammingError:
            # libpq's own message may quote the password.
            raise ValueError(
                "dsn is not of the form postgresql://user:password@host/database or key=value."
            ) from None
        name = " ".join(f"{key}={given[key]}" for key in ("host", "port", "dbname") if key in given)
        super().__init__(
            f"in PostgreSQL ({name or 'default'})",
            partial(_Postgres, given, lease, timeout),
            lease,
            timeout,
        )


class _Postgres:
    def __init__(self, given: dict[str, Any], lease: float, timeout: float) -> None:
        seconds = math.ceil(min(timeout, 3600))
        # Without these, a server that vanishes would keep the thread for hours.
        patience = {
            "connect_timeout": seconds,
            "keepalives_idle": seconds,
            "tcp_user_timeout": seconds * 1000,
        }
        self._settings = {"fallback_application_name": "fanloop", **patience, **given}
        self._ours = {"holder": uuid4().hex, "lease": float(lease)}
        self._connection: psycopg.Connection[Any] | None = None
        self._has_claimed = False

    def _run(self, statement: str, **values: Any) -> list[Any]:
        import psycopg

        def execute(connection: "psycopg.Connection[Any]") -> list[Any]:
            cursor = connection.execute(statement, self._ours | values, binary=True)
            return [] if cursor.rownumber is None else cursor.fetchall()

        if self._connection:
            try:
                return execute(self._connection)
            except psycopg.OperationalError:
                # The server may have restarted or dropped an idle connection. Every statement is safe to repeat.
                self._connection.close()
                self._connection = None
        self._connection = psycopg.connect(autocommit=True, **self._settings)
        return execute(self._connection)

    def connect(self) -> None:
        # Looked up first, so that a role which may not create tables can use those that are there.
        if self._run("SELECT to_regclass('fanloop_format') IS NULL")[0][0]:
            assert self._connection
            self._connection.execute(_SCHEMA)
        check_version(self._run("SELECT max(version) FROM fanloop_format")[0][0])

    def claim(self, ids: list[bytes]) -> list[Head | float]:
        self._has_claimed = True
        rows = self._run(_CLAIM, ids=ids)
        answers = {
            id: expires if length is None else Head(length, checksum)
            for id, length, checksum, expires in rows
        }
        return [answers[id] for id in ids]

    def append(self, appends: list[Append]) -> list[bool]:
        rows = ((id, *before, *after, lines) for id, before, after, lines in appends)
        names = "ids", "positions", "befores", "lengths", "checksums", "lines"
        columns = dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
        moved = {id for (id,) in self._run(_APPEND, **columns)}
        return [each.id in moved for each in appends]

    def release(self, ids: list[bytes]) -> None:
        self._run(_RELEASE, ids=ids)

    def delete(self, ids: list[bytes]) -> list[bool]:
        kept = {id for (id,) in self._run(_DELETE, ids=ids)}
        return [id not in kept for id in ids]

    def renew(self) -> None:
        self._run(_RENEW)

    def read(self, id: bytes) -> tuple[Head, bytes]:
        [(length, checksum, lines)] = self._run(_READ, id=id) or [(0, 0, None)]
        return Head(length, checksum), lines or b""

    def select(
        self, low: bytes, high: bytes, limit: int, offset: int
    ) -> list[tuple[bytes, float, int]]:
        return self._run(_SELECT, low=low, high=high, limit=limit, offset=offset)

    def close(self) -> None:
        try:
            if self._has_claimed:
                self._run(
                    f"DELETE FROM fanloop_holders WHERE name = %(holder)s OR expires < {_NOW}"
                )
        finally:
            if self._connection:
                self._connection.close()
