"""Turns, events and commands in PostgreSQL, by the rules at the top of `_postgres_sql.py`.

What concerns many turns at once goes in as one JSON value, which is far cheaper to make than
arrays are. Nothing listens for notifications, since those do not pass through a pooler.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from ._database import WriteOutcome
from ._postgres_sql import NOW
from ._turn_tables import (
    BEFORE_ALL_LANES,
    IN_LINE,
    TAKEN,
    WAKE_AT_ONCE,
    WATCHERS,
    Events,
    Lane,
    Look,
    News,
    Peer,
    Posting,
    Presence,
    Pruning,
    StoredTurn,
    Timer,
    TurnChange,
    look_of,
)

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
            entries bigint, length bigint, handled bigint, keep float8, release boolean,
            priority bigint, tenant text, wake_in float8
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
        INSERT INTO fanloop_last_turns AS t (
            conversation, queue, queued, prune_at, first, head, tries, length, posted,
            ready, wake, priority, tenant
        )
        SELECT
            key, queue, CASE WHEN is_active THEN {NOW} END,
            CASE WHEN NOT is_active THEN {NOW} + keep END, first, after, tries, length, handled,
            CASE WHEN is_active AND wake_in IS NULL THEN {NOW} END, {NOW} + wake_in,
            priority, tenant
        FROM given JOIN free USING (key)
        WHERE entries = (SELECT j.length FROM fanloop_journals j WHERE j.key = given.key)
        AND coalesce((SELECT head FROM fanloop_last_turns WHERE conversation = key), 0)
            IN (before, after)
        ON CONFLICT (conversation) DO UPDATE SET
            queue = excluded.queue, prune_at = excluded.prune_at, first = excluded.first,
            head = excluded.head, tries = excluded.tries, length = excluded.length,
            priority = excluded.priority, tenant = excluded.tenant,
            wake = CASE WHEN t.posted = excluded.posted THEN excluded.wake END,
            ready = CASE WHEN excluded.ready IS NOT NULL OR t.posted != excluded.posted THEN
                coalesce(CASE WHEN t.first = excluded.first THEN t.ready END, excluded.queued)
            END,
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
# For a change of a turn that a trigger copies to its journal.
_LOCKS_JOURNAL = """
    (SELECT true FROM fanloop_journals WHERE key = conversation FOR NO KEY UPDATE SKIP LOCKED)
"""
_POSTABLE = """
    SELECT conversation FROM fanloop_last_turns
    WHERE conversation = %(key)s AND queued IS NOT NULL
    AND posted = coalesce(%(posted)s, posted) AND length = coalesce(%(length)s, length)
"""
_POST = f"""
    WITH counted AS (
        UPDATE fanloop_last_turns SET
            posted = posted + 1, wake = CASE WHEN NOT %(wakes)s THEN wake END,
            ready = coalesce(ready, CASE WHEN %(wakes)s THEN {NOW} END)
        WHERE conversation = ({_POSTABLE} FOR NO KEY UPDATE SKIP LOCKED)
        AND CASE WHEN %(wakes)s AND wake IS NOT NULL THEN {_LOCKS_JOURNAL} ELSE true END
        RETURNING conversation, posted
    ),
    added AS (INSERT INTO fanloop_commands SELECT conversation, posted, %(line)b FROM counted)
    SELECT ARRAY(SELECT conversation FROM counted), ARRAY({_POSTABLE})
"""
_STOPPED = """
    SELECT conversation FROM fanloop_last_turns WHERE queued IS NULL
    AND conversation = (SELECT key FROM fanloop_journals WHERE id = %(id)b AND holder = %(holder)s)
"""
# Says whether the row was left out because of a lock.
_SET_TIMER = f"""
    WITH changed AS (
        UPDATE fanloop_last_turns SET wake = {NOW} + %(seconds)s::float8, ready = NULL
        WHERE conversation = ({_STOPPED} FOR NO KEY UPDATE SKIP LOCKED) AND {_LOCKS_JOURNAL}
        RETURNING conversation
    )
    SELECT EXISTS ({_STOPPED} EXCEPT TABLE changed)
"""
_TO_WAKE = f"""
    SELECT conversation FROM fanloop_last_turns WHERE queue = %(queue)s AND wake <= (SELECT {NOW})
    ORDER BY wake
"""
_WAKE = f"""
    UPDATE fanloop_last_turns SET ready = wake, wake = NULL
    WHERE conversation = ANY (ARRAY({_TO_WAKE} LIMIT {WAKE_AT_ONCE} FOR NO KEY UPDATE SKIP LOCKED))
    AND {_LOCKS_JOURNAL}
"""
_ATTEND = f"""
    WITH forgotten AS (
        DELETE FROM fanloop_workers WHERE (queue, name) IN (
            SELECT queue, name FROM fanloop_workers WHERE name != %(holder)s AND expires <= {NOW}
            FOR UPDATE SKIP LOCKED
        )
    )
    INSERT INTO fanloop_workers
    VALUES (%(queue)s, %(holder)s, %(max_turns)s, {NOW} + %(seconds)s, %(rate_limited)s)
    ON CONFLICT (queue, name) DO UPDATE
    SET max_turns = excluded.max_turns, expires = excluded.expires,
        rate_limited = excluded.rate_limited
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
        coalesce(posted, 0), coalesce(priority, 0), coalesce(tenant, ''), wake,
        CASE WHEN queued + ready IS NULL THEN 0 ELSE {NOW} - greatest(ready, updated) END,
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
        ),
        NOT EXISTS (
            SELECT FROM fanloop_workers
            WHERE queue = '{WATCHERS}' AND name != %(holder)s AND expires > {NOW}
        )
    FROM given LEFT JOIN fanloop_last_turns ON conversation = key AND conversation = {_KEYS}
    WHERE head IS DISTINCT FROM seen OR queued IS NULL
"""
# Subqueries in place of joins leave the planner no way but an index, whatever its statistics say.
_HOLDER = "(SELECT holder FROM fanloop_journals WHERE key = conversation)"
_IS_FREE = f"coalesce((SELECT expires FROM fanloop_leases WHERE name = {_HOLDER}), 0) < {NOW}"
_DUE = "conversation, tries, priority, tenant, ready FROM fanloop_last_turns"
_LOOK = f"""
    WITH RECURSIVE lanes (priority, tenant, steps) AS (
        VALUES
            ({BEFORE_ALL_LANES.priority}::bigint, '' COLLATE "C", 0),
            (%(priority)s::bigint, %(tenant)s::text COLLATE "C", 0)
        UNION
        SELECT next.*, steps + 1 FROM lanes l, LATERAL (
            SELECT priority, tenant FROM fanloop_last_turns
            WHERE queue = %(queue)s AND {IN_LINE} AND (priority, tenant) < (l.priority, l.tenant)
            ORDER BY priority DESC, tenant DESC LIMIT 1
        ) AS next
        WHERE steps < %(lanes)s
    ),
    due AS (
        SELECT front.* FROM (SELECT DISTINCT priority, tenant FROM lanes WHERE steps > 0) l,
        LATERAL (
            SELECT {_DUE}
            WHERE queue = %(queue)s AND {IN_LINE} AND priority = l.priority AND tenant = l.tenant
            AND {_IS_FREE} ORDER BY ready LIMIT {{depth}}
        ) AS front
        UNION ALL
        SELECT {_DUE} WHERE queue = %(queue)s AND {TAKEN} AND {_IS_FREE}
    )
    SELECT
        json_agg(json_build_array(
            (SELECT encode(id, 'hex') FROM fanloop_journals WHERE key = conversation),
            tries, priority, tenant, coalesce(ready, 0)
        ))::text,
        ({_TO_WAKE} LIMIT 1) IS NOT NULL
    FROM due
"""
_PEERS = f"""
    SELECT name, coalesce(turns, 0), max_turns, expires FROM fanloop_workers LEFT JOIN (
        SELECT {_HOLDER} AS name, count(*) AS turns FROM fanloop_last_turns
        WHERE queue = %(queue)s AND {TAKEN} GROUP BY 1
    ) AS loads USING (name)
    WHERE queue = %(queue)s AND name != %(holder)s AND expires > {NOW}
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

    def publish(self, rows: list[Events]) -> list[bool | None]:
        places, lines = _rows_and_lines(rows)
        outcomes = self._write(_PUBLISH, rows=_json(places), lines=lines)
        found = (outcomes.get(events.key) for events in rows)
        return [None if each is WriteOutcome.LOCKED else each is not None for each in found]

    def post(self, postings: list[Posting]) -> list[WriteOutcome]:
        return [
            self._write(_POST, **posting._asdict()).get(posting.key, WriteOutcome.REFUSED)
            for posting in postings
        ]

    def prune(self, groups: list[list[Pruning]]) -> list[None]:
        prunings = dict(pruning for group in groups for pruning in group)
        self._writer.run(_PRUNE, {"prunings": _json(prunings)})
        return [None] * len(groups)

    def set_timers(self, timers: list[Timer]) -> list[WriteOutcome]:
        outcomes = []
        for timer in timers:
            values = {"holder": self._holder, **timer._asdict()}
            [(is_locked,)] = self._writer.run(_SET_TIMER, values)
            outcomes.append(WriteOutcome.LOCKED if is_locked else WriteOutcome.DONE)
        return outcomes

    def wake(self, queues: list[str]) -> list[None]:
        for queue in queues:
            self._writer.run(_WAKE, {"queue": queue})
        return [None] * len(queues)

    def attend(self, presences: list[Presence]) -> list[None]:
        for presence in presences:
            self._writer.run(_ATTEND, {"holder": self._holder, **presence._asdict()})
        return [None] * len(presences)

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
        [(moved, lines, posted, is_alone)] = self._reader.run(_NEWS, values)
        return News(
            heads=msgspec.json.decode(moved or "{}", type=dict[int, int | None]),
            lines=lines or b"",
            posted=msgspec.json.decode(posted or "{}", type=dict[int, int]),
            is_alone=is_alone,
        )

    def look(self, queue: str, after: Lane, lanes: int, depth: int) -> Look:
        # A generic plan takes a limit that is a parameter for a tenth of the table.
        statement = _LOOK.format(depth=depth)
        values = {"queue": queue, "lanes": lanes, **after._asdict()}
        [(found, has_turns_to_wake)] = self._reader.run(statement, values)
        return look_of(msgspec.json.decode(found or "[]"), has_turns_to_wake)

    def peers(self, queue: str) -> list[Peer]:
        rows = self._reader.run(_PEERS, {"queue": queue, "holder": self._holder})
        return [Peer(*row) for row in rows]

    def expired(self, limit: int) -> list[Pruning]:
        return [Pruning(*row) for row in self._reader.run(_EXPIRED, {"limit": limit})]

    def _write(self, statement: str, **values: Any) -> dict[int, WriteOutcome]:
        [(done, locked)] = self._writer.run(statement, {"holder": self._holder, **values})
        return dict.fromkeys(locked, WriteOutcome.LOCKED) | dict.fromkeys(done, WriteOutcome.DONE)


def _rows_and_lines(all_events: Iterable[Events]) -> tuple[list[dict[str, Any]], bytes]:
    """All the lines as one value, and rows that say where in it each is."""
    rows = []
    lines = bytearray()
    for key, before, after, line in map(msgspec.structs.astuple, all_events):
        start = len(lines) + 1
        rows.append(
            {"key": key, "before": before, "after": after, "start": start, "size": len(line)}
        )
        lines += line
    return rows, bytes(lines)


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
