"""Turns, events and commands in PostgreSQL, by the rules at the top of `_postgres_sql.py`.

What concerns many turns at once goes in as one JSON value, which is far cheaper to make than
arrays are. Nothing listens for notifications, since those do not pass through a pooler.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from ._database import WriteOutcome
from ._postgres_sql import NOW
from ._turn_tables import Events, News, Posting, Pruning, StoredTurn, TurnChange

if TYPE_CHECKING:
    from ._postgres_connection import PrimaryConnection

_EVENT_COLUMNS = "key bigint, before bigint, after bigint, start integer, size integer"
_LINE = "substring(%(lines)b::bytea FROM start FOR size)"
_KEYS = "ANY (ARRAY(SELECT key FROM given))"
_OURS = f"SELECT key FROM fanloop_journals WHERE key = {_KEYS} AND holder = %(holder)s"

# Both give the keys that were written, and those that were left out because of a lock.
_PUBLISH = f"""
    WITH given AS (SELECT * FROM json_to_recordset(%(rows)s::json) AS given ({_EVENT_COLUMNS})),
    ours AS ({_OURS}),
    free AS (
        SELECT conversation AS key FROM fanloop_last_turns
        WHERE conversation = ANY (ARRAY(TABLE ours)) FOR NO KEY UPDATE SKIP LOCKED
    ),
    moved AS (
        UPDATE fanloop_last_turns SET head = after FROM given
        WHERE conversation = ANY (ARRAY(TABLE free)) AND conversation = key
        AND head IN (before, after)
        RETURNING given.*
    ),
    added AS (
        INSERT INTO fanloop_events SELECT key, after, {_LINE} FROM moved ON CONFLICT DO NOTHING
    )
    SELECT ARRAY(SELECT key FROM moved), ARRAY(TABLE ours EXCEPT TABLE free)
"""
_CHANGE = f"""
    WITH given AS (
        SELECT * FROM json_to_recordset(%(rows)s::json) AS given (
            {_EVENT_COLUMNS}, queue text, is_active boolean, first bigint, tries bigint,
            entries bigint, length bigint, handled bigint, keep float8, release boolean
        )
    ),
    ours AS ({_OURS}),
    held AS ({_OURS} FOR NO KEY UPDATE SKIP LOCKED),
    known AS (SELECT conversation FROM fanloop_last_turns WHERE conversation = {_KEYS}),
    unlocked AS (
        SELECT conversation FROM fanloop_last_turns WHERE conversation = {_KEYS}
        FOR NO KEY UPDATE SKIP LOCKED
    ),
    free AS (TABLE held EXCEPT (TABLE known EXCEPT TABLE unlocked)),
    changed AS (
        INSERT INTO fanloop_last_turns AS t SELECT
            key, queue, CASE WHEN is_active THEN {NOW} END,
            CASE WHEN NOT is_active THEN {NOW} + keep END, first, after, tries, length, handled
        FROM given JOIN free USING (key)
        WHERE entries = (SELECT j.length FROM fanloop_journals j WHERE j.key = given.key)
        AND coalesce((SELECT head FROM fanloop_last_turns WHERE conversation = key), 0)
            IN (before, after)
        ON CONFLICT (conversation) DO UPDATE SET
            queue = excluded.queue, prune_at = excluded.prune_at, first = excluded.first,
            head = excluded.head, tries = excluded.tries, length = excluded.length,
            queued = CASE WHEN excluded.queued IS NOT NULL THEN least(t.queued, excluded.queued) END
        WHERE excluded.queued IS NOT NULL OR t.posted = excluded.posted
        RETURNING conversation AS key
    ),
    done AS (SELECT * FROM given JOIN changed USING (key)),
    added AS (
        INSERT INTO fanloop_events SELECT key, after, {_LINE} FROM done WHERE size > 0
        ON CONFLICT DO NOTHING
    ),
    removed AS (
        DELETE FROM fanloop_commands WHERE (conversation, position) IN (
            SELECT conversation, position FROM fanloop_commands c JOIN done ON key = conversation
            WHERE position <= handled FOR UPDATE OF c SKIP LOCKED
        )
    ),
    released AS (
        UPDATE fanloop_journals SET holder = NULL
        WHERE key = ANY (ARRAY(SELECT key FROM done WHERE release))
    )
    SELECT ARRAY(TABLE changed), ARRAY(TABLE ours EXCEPT TABLE free)
"""
_POSTABLE = """
    SELECT conversation FROM fanloop_last_turns
    WHERE conversation = %(key)s AND queued IS NOT NULL
    AND posted = coalesce(%(posted)s, posted) AND length = coalesce(%(length)s, length)
"""
_POST = f"""
    WITH counted AS (
        UPDATE fanloop_last_turns SET posted = posted + 1
        WHERE conversation = ({_POSTABLE} FOR NO KEY UPDATE SKIP LOCKED)
        RETURNING conversation, posted
    ),
    added AS (INSERT INTO fanloop_commands SELECT conversation, posted, %(line)b FROM counted)
    SELECT ARRAY(SELECT conversation FROM counted), ARRAY({_POSTABLE})
"""
_PRUNE = f"""
    WITH given AS (
        SELECT key::bigint, value::bigint AS last FROM json_each_text(%(prunings)s::json)
    ),
    removed AS (
        DELETE FROM fanloop_events WHERE ctid = ANY (ARRAY(
            SELECT old.ctid FROM given, LATERAL (
                SELECT ctid FROM fanloop_events WHERE conversation = key AND position <= last
                FOR UPDATE SKIP LOCKED
            ) AS old
        ))
    )
    UPDATE fanloop_last_turns SET prune_at = NULL WHERE conversation = ANY (ARRAY(
        SELECT conversation FROM fanloop_last_turns
        WHERE conversation = {_KEYS} AND (conversation, head) IN (TABLE given)
        FOR NO KEY UPDATE SKIP LOCKED
    ))
"""
_READ = f"""
    SELECT key, j.length, coalesce(expires > {NOW}, false), queued IS NOT NULL, coalesce(queue, ''),
        coalesce(first, 0), coalesce(head, 0), coalesce(tries, 0), coalesce(t.length, 0),
        coalesce(posted, 0),
        (
            SELECT coalesce(string_agg(lines, '' ORDER BY position), '') FROM fanloop_commands
            WHERE conversation = key AND position > %(commands_after)s::bigint
        )
    FROM fanloop_journals j LEFT JOIN fanloop_last_turns t ON conversation = key
    LEFT JOIN fanloop_leases ON name = holder WHERE id = %(id)b
"""
_EVENTS = """
    SELECT string_agg(lines, '' ORDER BY position) FROM (
        SELECT lines, position FROM fanloop_events
        WHERE conversation = %(key)s AND position > %(after)s ORDER BY position LIMIT %(limit)s
    ) AS first
"""
_STAMP = "SELECT txid_current_snapshot()::text"
_NEWS = f"""
    WITH given AS (SELECT key::bigint, value::bigint AS seen FROM json_each_text(%(heads)s::json))
    SELECT
        json_object_agg(
            key, coalesce(head, (SELECT 0 FROM fanloop_journals j WHERE j.key = given.key))
        )::text,
        string_agg((
            SELECT string_agg(lines, '') FROM fanloop_events
            WHERE conversation = key AND position > seen
        ), ''),
        (
            SELECT json_object_agg(conversation, position)::text FROM (
                SELECT conversation, max(position) AS position FROM fanloop_commands
                GROUP BY conversation
            ) AS last
            WHERE (SELECT holder FROM fanloop_journals j WHERE j.key = conversation) = %(holder)s
        )
    FROM given LEFT JOIN fanloop_last_turns ON conversation = key AND conversation = {_KEYS}
    WHERE head IS DISTINCT FROM seen OR queued IS NULL
"""
_DUE = f"""
    SELECT id, tries FROM fanloop_last_turns JOIN fanloop_journals ON key = conversation
    LEFT JOIN fanloop_leases ON name = holder
    WHERE queue = %(queue)s AND queued IS NOT NULL AND coalesce(expires, 0) < {NOW}
    ORDER BY queued LIMIT %(limit)s
"""
_EXPIRED = f"""
    SELECT conversation, head FROM fanloop_last_turns
    WHERE prune_at <= (SELECT {NOW}) LIMIT %(limit)s
"""


class PostgresTurns:
    """The `TurnTables` of the holder with this name."""

    def __init__(
        self, writer: "PrimaryConnection", reader: "PrimaryConnection", holder: str
    ) -> None:
        self._writer = writer
        self._reader = reader
        self._holder = holder

    def change(self, changes: list[TurnChange]) -> list[WriteOutcome]:
        rows, lines = _rows_and_lines(change.events for change in changes)
        for row, change in zip(rows, changes, strict=True):
            row.update(change._asdict(), events=None)
        outcomes = self._write(_CHANGE, rows=_json(rows), lines=lines)
        return [outcomes.get(change.events.key, WriteOutcome.REFUSED) for change in changes]

    def publish(self, groups: list[list[Events]]) -> list[list[WriteOutcome]]:
        rows, lines = _rows_and_lines(events for group in groups for events in group)
        outcomes = self._write(_PUBLISH, rows=_json(rows), lines=lines)
        return [
            [outcomes.get(events.key, WriteOutcome.REFUSED) for events in group] for group in groups
        ]

    def post(self, postings: list[Posting]) -> list[WriteOutcome]:
        return [
            self._write(_POST, **posting._asdict()).get(posting.key, WriteOutcome.REFUSED)
            for posting in postings
        ]

    def prune(self, groups: list[list[Pruning]]) -> list[None]:
        prunings = dict(pruning for group in groups for pruning in group)
        self._writer.run(_PRUNE, {"prunings": _json(prunings)})
        return [None] * len(groups)

    def read(self, id: bytes, commands_after: int | None) -> StoredTurn | None:
        rows = self._reader.run(_READ, {"id": id, "commands_after": commands_after})
        return StoredTurn(*rows[0]) if rows else None

    def events(self, key: int, after: int, limit: int) -> bytes:
        [(lines,)] = self._reader.run(_EVENTS, {"key": key, "after": after, "limit": limit})
        return lines or b""

    def stamp(self) -> object:
        return self._reader.run(_STAMP)

    def news(self, heads: Mapping[int, int]) -> News:
        values = {"heads": _json(heads), "holder": self._holder}
        [(moved, lines, posted)] = self._reader.run(_NEWS, values)
        return News(
            heads=msgspec.json.decode(moved or "{}", type=dict[int, int | None]),
            lines=lines or b"",
            posted=msgspec.json.decode(posted or "{}", type=dict[int, int]),
        )

    def due(self, queue: str, limit: int) -> list[tuple[bytes, int]]:
        return self._reader.run(_DUE, {"queue": queue, "limit": limit})

    def expired(self, limit: int) -> list[Pruning]:
        return [Pruning(*row) for row in self._reader.run(_EXPIRED, {"limit": limit})]

    def _write(self, statement: str, **values: Any) -> dict[int, WriteOutcome]:
        [(done, locked)] = self._writer.run(statement, {"holder": self._holder, **values})
        return dict.fromkeys(locked, WriteOutcome.LOCKED) | dict.fromkeys(done, WriteOutcome.DONE)


def _rows_and_lines(all_events: Iterable[Events]) -> tuple[list[dict[str, Any]], bytes]:
    """All the lines as one value, and rows that say where in it each is."""
    rows = []
    lines = bytearray()
    for key, before, after, line in all_events:
        start = len(lines) + 1
        rows.append(
            {"key": key, "before": before, "after": after, "start": start, "size": len(line)}
        )
        lines += line
    return rows, bytes(lines)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
