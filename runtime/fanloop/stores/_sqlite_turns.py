"""Turns, events and commands in SQLite.

Each statement and each row costs a turn at the GIL, for which a busy event loop makes a thread
wait. So what concerns many turns at once goes in and out as JSON, in one statement and one row.
"""

import time
from collections.abc import Mapping
from typing import Any

import msgspec

from ._database import WriteOutcome
from ._sqlite_file import SQLiteFile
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

_OUR_HEADS = """
    SELECT json_group_object(CAST(j.key AS TEXT), head) FROM json_each(?)
    CROSS JOIN journals j ON j.key = value CROSS JOIN last_turns ON conversation = j.key
    WHERE holder = ?
"""
_PUBLISH = """
    INSERT INTO events SELECT
        json_extract(value, '$[0]'), json_extract(value, '$[1]'),
        substr(?, json_extract(value, '$[2]'), json_extract(value, '$[3]'))
    FROM json_each(?)
"""
_CHANGE = """
    INSERT INTO last_turns (
        conversation, queue, queued, prune_at, first, head, tries, length,
        priority, tenant, ready, wake
    )
    SELECT key, ?, ?, ?, ?, 0, ?, ?, ?, ?, ?, ? FROM journals
    WHERE key = ? AND holder = ? AND length = ?
    ON CONFLICT (conversation) DO UPDATE SET
        queue = excluded.queue, prune_at = excluded.prune_at, first = excluded.first,
        tries = excluded.tries, length = excluded.length,
        priority = excluded.priority, tenant = excluded.tenant,
        queued = min(coalesce(queued, excluded.queued), excluded.queued),
        wake = CASE WHEN posted = ? THEN excluded.wake END,
        ready = CASE WHEN excluded.ready IS NOT NULL OR posted != ? THEN
            coalesce(CASE WHEN first = excluded.first THEN ready END, excluded.queued)
        END
    WHERE head = ? AND (excluded.queued IS NOT NULL OR posted = ?)
"""
_POST = """
    UPDATE last_turns SET posted = posted + 1
    WHERE conversation = ? AND queued IS NOT NULL
    AND posted = coalesce(?, posted) AND length = coalesce(?, length)
"""
_WAKE_NOW = """
    UPDATE last_turns SET ready = ?, wake = NULL WHERE conversation = ? AND wake IS NOT NULL
"""
_WAKE = f"""
    UPDATE last_turns SET ready = wake, wake = NULL WHERE conversation IN (
        SELECT conversation FROM last_turns WHERE queue = ? AND wake <= ?
        ORDER BY wake LIMIT {WAKE_AT_ONCE}
    )
"""
_SET_TIMER = """
    UPDATE last_turns SET wake = ? + ?, ready = NULL
    WHERE conversation = (SELECT key FROM journals WHERE id = ? AND holder = ?) AND queued IS NULL
"""
_ADD_COMMAND = """
    INSERT INTO commands SELECT conversation, posted, ? FROM last_turns WHERE conversation = ?
"""
_PRUNED = "SELECT json_extract(value, '$[0]') AS key, json_extract(value, '$[1]') AS last"
_PRUNE = f"""
    DELETE FROM slots_of_events WHERE (conversation, position) IN (
        SELECT conversation, position FROM ({_PRUNED} FROM json_each(?))
        CROSS JOIN slots_of_events ON conversation = key AND position <= last
    )
"""
_NOTE_PRUNED = f"""
    UPDATE last_turns SET prune_at = NULL
    WHERE (conversation, head) IN ({_PRUNED} FROM json_each(?))
"""
_READ = """
    SELECT key, j.length, coalesce(expires > ?, 0), queued IS NOT NULL, coalesce(queue, ''),
        coalesce(first, 0), coalesce(head, 0), coalesce(tries, 0), coalesce(t.length, 0),
        coalesce(posted, 0), coalesce(priority, 0), coalesce(tenant, ''), wake,
        coalesce(CASE WHEN queued IS NOT NULL THEN ? - max(ready, updated) END, 0),
        (
            SELECT CAST(coalesce(group_concat(lines, ''), '') AS BLOB)
            FROM (
                SELECT lines FROM commands WHERE conversation = key AND position > ?
                ORDER BY position
            )
        )
    FROM journals j LEFT JOIN last_turns t ON conversation = key LEFT JOIN leases ON name = holder
    WHERE id = ?
"""
_EVENTS = """
    SELECT CAST(group_concat(lines, '') AS BLOB)
    FROM (
        SELECT lines FROM events WHERE conversation = ? AND position > ? ORDER BY position LIMIT ?
    )
"""
_NEWS = f"""
    SELECT
        json_group_object(seen.key, coalesce(
            head, (SELECT 0 FROM journals j WHERE j.key = CAST(seen.key AS INTEGER))
        )),
        CAST(group_concat((
            SELECT group_concat(lines, '') FROM events
            WHERE conversation = t.conversation AND position > seen.value
        ), '') AS BLOB),
        (
            SELECT json_group_object(CAST(conversation AS TEXT), position) FROM (
                SELECT conversation, max(position) AS position FROM slots_of_commands
                CROSS JOIN journals j ON j.key = conversation WHERE holder = ? GROUP BY conversation
            )
        ),
        NOT EXISTS (SELECT 1 FROM workers WHERE queue = '{WATCHERS}' AND name != ? AND expires > ?)
    FROM json_each(?) seen LEFT JOIN last_turns t ON t.conversation = CAST(seen.key AS INTEGER)
    WHERE head IS NOT seen.value OR queued IS NULL
"""
_IS_FREE = """NOT EXISTS (
    SELECT 1 FROM journals CROSS JOIN leases ON name = holder
    WHERE key = conversation AND expires >= ?
)"""
# A step from lane to lane compares `ready` too. Without that, SQLite walks through the whole lane.
_LOOK = f"""
    WITH RECURSIVE lanes (priority, tenant, steps) AS (
        VALUES (?, ?, 0), (?, ?, 0)
        UNION
        SELECT t.priority, t.tenant, steps + 1 FROM lanes l CROSS JOIN last_turns t
        WHERE steps < ? AND t.conversation = (
            SELECT conversation FROM last_turns INDEXED BY turns_in_line
            WHERE queue = ? AND {IN_LINE} AND (priority, tenant, ready) < (l.priority, l.tenant, -1)
            ORDER BY priority DESC, tenant DESC, ready DESC LIMIT 1
        )
    ),
    due AS (
        SELECT t.* FROM (SELECT DISTINCT priority, tenant FROM lanes WHERE steps > 0) l
        CROSS JOIN last_turns t WHERE t.conversation IN (
            SELECT conversation FROM last_turns INDEXED BY turns_in_line
            WHERE queue = ? AND {IN_LINE} AND priority = l.priority AND tenant = l.tenant
            AND {_IS_FREE} ORDER BY ready LIMIT ?
        )
        UNION ALL
        SELECT * FROM last_turns INDEXED BY taken_turns WHERE queue = ? AND {TAKEN} AND {_IS_FREE}
    )
    SELECT
        (
            SELECT json_group_array(json_array(hex(id), tries, priority, tenant, ifnull(ready, 0)))
            FROM due CROSS JOIN journals ON key = conversation
        ),
        EXISTS (SELECT 1 FROM last_turns WHERE queue = ? AND wake <= ?)
"""
_PEERS = f"""
    SELECT json_group_array(json_array(name, coalesce(turns, 0), max_turns, expires)) FROM workers
    LEFT JOIN (
        SELECT holder, count(*) AS turns FROM last_turns INDEXED BY taken_turns
        CROSS JOIN journals ON key = conversation WHERE queue = ? AND {TAKEN} GROUP BY holder
    ) ON holder = name
    WHERE queue = ? AND name != ? AND expires > ?
"""
_EXPIRED = """
    SELECT json_group_array(json_array(conversation, head))
    FROM (SELECT conversation, head FROM last_turns WHERE prune_at <= ? LIMIT ?)
"""


class SQLiteTurns:
    """The `TurnTables` of the holder with this name."""

    def __init__(self, file: SQLiteFile, holder: str) -> None:
        self._file = file
        self._holder = holder

    def change(self, changes: list[TurnChange]) -> list[WriteOutcome]:
        with self._file.transaction():
            return [self._change(change) for change in changes]

    def publish(self, rows: list[Events]) -> list[bool | None]:
        with self._file.transaction():
            keys = _json([events.key for events in rows])
            [(found,)] = self._file.run(_OUR_HEADS, keys, self._holder)
            heads = msgspec.json.decode(found, type=dict[int, int])
            self._add_events([each for each in rows if heads.get(each.key) == each.before])
        return [heads.get(each.key) in (each.before, each.after) for each in rows]

    def post(self, postings: list[Posting]) -> list[WriteOutcome]:
        with self._file.transaction():
            return [self._post(posting) for posting in postings]

    def prune(self, groups: list[list[Pruning]]) -> list[None]:
        prunings = _json([pruning for group in groups for pruning in group])
        with self._file.transaction():
            self._file.run(_PRUNE, prunings)
            self._file.run(_NOTE_PRUNED, prunings)
        return [None] * len(groups)

    def set_timers(self, timers: list[Timer]) -> list[WriteOutcome]:
        with self._file.transaction():
            for id, seconds in timers:
                self._file.run(_SET_TIMER, time.time(), seconds, id, self._holder)
        return [WriteOutcome.DONE] * len(timers)

    def wake(self, queues: list[str]) -> list[None]:
        with self._file.transaction():
            for queue in queues:
                self._file.run(_WAKE, queue, time.time())
        return [None] * len(queues)

    def attend(self, presences: list[Presence]) -> list[None]:
        with self._file.transaction():
            now = time.time()
            for queue, max_turns, seconds, rate_limited in presences:
                row = (queue, self._holder, max_turns, now + seconds, rate_limited)
                self._file.run("REPLACE INTO workers VALUES (?, ?, ?, ?, ?)", *row)
            self._file.run("DELETE FROM workers WHERE expires <= ?", now)
        return [None] * len(presences)

    def read(self, id: bytes, commands_after: int | None) -> StoredTurn | None:
        now = time.time()
        rows = self._file.query(_READ, now, now, commands_after, id)
        return msgspec.convert(rows[0], StoredTurn, strict=False) if rows else None

    def events(self, key: int, after: int, limit: int) -> bytes:
        [(lines,)] = self._file.query(_EVENTS, key, after, limit)
        return lines or b""

    def stamp(self) -> object:
        return self._file.stamp()

    def news(self, heads: Mapping[int, int]) -> News:
        values = (self._holder, self._holder, time.time(), _json(heads))
        [(moved, lines, posted, is_alone)] = self._file.query(_NEWS, *values)
        return News(
            heads=msgspec.json.decode(moved, type=dict[int, int | None]),
            lines=lines or b"",
            posted=msgspec.json.decode(posted, type=dict[int, int]),
            is_alone=bool(is_alone),
        )

    def look(self, queue: str, after: Lane, lanes: int, depth: int) -> Look:
        now = time.time()
        of_lanes = (*BEFORE_ALL_LANES, *after, lanes, queue)
        of_turns = (queue, now, depth, queue, now)
        [(found, has_turns_to_wake)] = self._file.query(_LOOK, *of_lanes, *of_turns, queue, now)
        return look_of(msgspec.json.decode(found), bool(has_turns_to_wake))

    def peers(self, queue: str) -> list[Peer]:
        [(found,)] = self._file.query(_PEERS, queue, queue, self._holder, time.time())
        return msgspec.json.decode(found, type=list[Peer])

    def expired(self, limit: int) -> list[Pruning]:
        [(found,)] = self._file.query(_EXPIRED, time.time(), limit)
        return msgspec.json.decode(found, type=list[Pruning])

    def _change(self, change: TurnChange) -> WriteOutcome:
        key = change.events.key
        now = time.time()
        changed = self._file.run(
            _CHANGE,
            change.queue,
            now if change.is_active else None,
            None if change.is_active else now + change.keep,
            change.first,
            change.tries,
            change.length,
            change.priority,
            change.tenant,
            now if change.is_active and change.wake_in is None else None,
            None if change.wake_in is None else now + change.wake_in,
            key,
            self._holder,
            change.entries,
            change.handled,
            change.handled,
            change.events.before,
            change.handled,
        )
        if not changed.rowcount:
            return WriteOutcome.REFUSED
        if change.events.line:
            self._add_events([change.events])
        if change.handled:
            self._file.run(
                "DELETE FROM slots_of_commands WHERE conversation = ? AND position <= ?",
                key,
                change.handled,
            )
        if change.release:
            self._file.run("UPDATE journals SET holder = NULL WHERE key = ?", key)
        return WriteOutcome.DONE

    def _add_events(self, rows: list[Events]) -> None:
        places = []
        start = 1
        for events in rows:
            places.append((events.key, events.after, start, len(events.line)))
            start += len(events.line)
        self._file.run(_PUBLISH, b"".join(events.line for events in rows), _json(places))

    def _post(self, posting: Posting) -> WriteOutcome:
        if not self._file.run(_POST, posting.key, posting.posted, posting.length).rowcount:
            return WriteOutcome.REFUSED
        self._file.run(_ADD_COMMAND, posting.line, posting.key)
        if posting.wakes:
            self._file.run(_WAKE_NOW, time.time(), posting.key)
        return WriteOutcome.DONE


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
