"""The queries over many conversations, in SQL that both databases take.

A journal's row has the status that its entries show. Whether an unfinished turn is queued, running
or sleeping depends on its lease and on the time, so each query works that out. It reads only the
sections of the journals' index in which such a turn can be.

Values are written into the statements, so that PostgreSQL plans for them. None is a user's text:
ids are in hexadecimal, and the rest are numbers and our own names.
"""

import time
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from ._digest import UNDIGESTED
from ._turn_tables import IN_LINE, TAKEN

TurnStatus: TypeAlias = Literal[
    "queued",
    "running",
    "sleeping",
    "paused",
    "unfinished",
    "answered",
    "failed",
    "cancelled",
    "empty",
    "damaged",
]
STATUSES: tuple[str, ...] = get_args(TurnStatus)

_FEW = 2000  # so many rows are sorted in a few milliseconds

# A listing's index is on `SECTION`, `updated` and `due`. Triggers keep a journal's `due` equal to
# `due_of` its turn. Taking a turn leaves `due` as it is, so a claim writes no more for listings.
SECTION = """(CASE
    WHEN due IS NULL OR status NOT IN ('unfinished', 'paused') THEN status
    WHEN due = 0 THEN status || ' due' ELSE status || ' asleep'
END)"""


def due_of(turn: str) -> str:
    """For the row with this name: the time that it waits for, or 0 if it is in line or taken."""
    has_work = f"{turn}.queued IS NOT NULL OR {turn}.ready IS NOT NULL"
    return f"coalesce({turn}.wake, CASE WHEN {has_work} THEN 0 END)"


# In these, `@` marks a table. `j` is a journal's row.
_OF_TURN = "FROM @last_turns WHERE conversation = key"
_IS_HELD = "holder IN (SELECT name FROM @leases WHERE expires > :now)"
_HAS_WORK = "(queued IS NOT NULL OR ready IS NOT NULL OR wake <= :now)"
# The decisions on a paused turn that is in line may still be commands, which only a worker records.
_STATUS = f"""
    CASE WHEN status = 'unfinished' THEN CASE
        WHEN {_IS_HELD} THEN 'running' WHEN due IS NULL THEN status
        WHEN due > :now THEN 'sleeping' ELSE 'queued'
    END WHEN status = 'paused' THEN
        coalesce((SELECT 'queued' {_OF_TURN} AND {IN_LINE}), status)
    ELSE status END
"""
_COLUMNS = f"""
    id, updated, length, {_STATUS}, usd, error, waits,
    (SELECT wake {_OF_TURN}), (SELECT queue {_OF_TURN})
"""
_ORDER = "ORDER BY updated DESC, id"

# The sections in which most rows have a status. Any other status is the name of its one section.
_HOMES = {
    "queued": ["unfinished due", "paused due"],
    "running": [],
    "sleeping": ["unfinished asleep"],
    "paused": ["paused", "paused asleep"],
}
# The rest with a status: a query for keys that include theirs, and the sections that they are in.
_STRAYS = {
    "queued": ("SELECT key FROM @journals WHERE due > 0 AND due <= :now", ["unfinished asleep"]),
    "running": (
        "SELECT key FROM @journals WHERE holder IS NOT NULL",
        ["unfinished", "unfinished due", "unfinished asleep"],
    ),
    "paused": (f"SELECT conversation AS key FROM @last_turns WHERE {TAKEN}", ["paused due"]),
}
# What the index alone can tell of a status within a section, which spares a look at most rows.
_HINTS = {
    ("queued", "unfinished asleep"): "due <= :now",
    ("sleeping", "unfinished asleep"): "due > :now",
}
_RATE_LIMITED = """
    SELECT CAST(coalesce(sum(rate_limited), 0) AS integer) FROM @workers w
    WHERE w.queue = active.queue AND w.expires > :now
    AND name IN (SELECT name FROM @leases WHERE expires > :now)
"""
_QUEUES = f"""
    SELECT queue, place, count(*), :now - min(coalesce(ready, wake, queued)), ({_RATE_LIMITED})
    FROM (
        SELECT queue, ready, wake, queued, CASE
            WHEN conversation IN (SELECT key FROM @journals WHERE holder IS NOT NULL AND {_IS_HELD})
            THEN 'running' WHEN wake > :now THEN 'sleeping' ELSE 'queued'
        END AS place
        FROM @last_turns WHERE {_HAS_WORK}
    ) AS active GROUP BY queue, place ORDER BY queue
"""


class Dialect(NamedTuple):
    """What the SQL of the two databases differs in.

    Attributes:
        prefix: Stands before a table's name.
        blob: The form of bytes, around their hexadecimal digits.
        joined: The aggregate that joins texts.
        now: The time, or `None` where this machine's clock is the database's.
    """

    prefix: str
    blob: str
    joined: str
    now: str | None


class Search(NamedTuple):
    """A page of the conversations with ids from `low` to before `high`, by their last change."""

    low: bytes
    high: bytes
    statuses: Collection[str]
    limit: int
    offset: int = 0
    after: float | None = None
    before: float | None = None


class Listed(NamedTuple):
    """A conversation in a listing. Its fields are those of `Summary`, as they are stored."""

    id: bytes
    updated: float
    length: int
    status: TurnStatus
    usd: float | None
    error: str | None
    waits: str | None
    wakes: float | None
    queue: str | None


class Catalog:
    """Reads the rows of journals and turns for the holder with this name. Its queries block."""

    def __init__(self, query: Callable[[str], list[Any]], dialect: Dialect, holder: str) -> None:
        self._query = query
        self._dialect = dialect
        self._holder = holder

    def select(self, search: Search) -> list[Listed]:
        """The page, with the last to change first."""
        parts = [
            f"SELECT * FROM (SELECT * FROM @journals WHERE {condition} {_ORDER} "
            f"LIMIT {search.limit + search.offset}) AS part"
            for condition in self._conditions(search)
        ]
        if not parts:
            return []
        found = " UNION ALL ".join(parts)
        page = f"SELECT * FROM ({found}) AS j {_ORDER} LIMIT {search.limit} OFFSET {search.offset}"
        return [Listed(*row) for row in self._run(f"SELECT {_COLUMNS} FROM ({page}) AS j {_ORDER}")]

    def queues(self) -> list[tuple[str, str, int, float, int]]:
        """By queue and status, the number of turns and the longest that one has been due.

        Each row ends with the number of its queue's turns that living workers have at a rate limit.
        """
        return self._run(_QUEUES)

    def undigested(self) -> list[bytes]:
        """Some of the ids whose rows a migration has left without a digest."""
        rows = self._run(f"SELECT id FROM @journals WHERE {SECTION} = '{UNDIGESTED}' LIMIT 200")
        return [id for (id,) in rows]

    def expirable(self, low: bytes, high: bytes, before: float) -> list[tuple[bytes, int, int]]:
        """The id, key and length of the first conversations in a range that may expire."""
        return self._run(
            f"SELECT id, key, length FROM @journals WHERE {self._in_range(low, high)} "
            f"AND {self.may_expire(before)} ORDER BY id LIMIT 1000"
        )

    def select_expirable(self, low: bytes, high: bytes, before: float) -> list[Listed]:
        """All the conversations in a range that may expire, with the last to change first."""
        rows = self._run(
            f"SELECT {_COLUMNS} FROM @journals AS j WHERE {self._in_range(low, high)} "
            f"AND {self.may_expire(before)} {_ORDER}"
        )
        return [Listed(*row) for row in rows]

    def may_expire(self, before: float) -> str:
        """The condition on a journal's row.

        A lease that has run out counts until its row is removed, as its holder may only be stalled.
        """
        condition = f"""
            status IN ('answered', 'failed', 'cancelled', 'empty') AND waits IS NULL
            AND length > 0 AND updated < {before!r}
            AND (
                holder IS NULL
                OR holder != '{self._holder}' AND holder NOT IN (SELECT name FROM @leases)
            )
            AND NOT EXISTS (SELECT 1 {_OF_TURN} AND queued IS NOT NULL)
        """
        return self._translate(_unindexed(condition))

    def _conditions(self, search: Search) -> list[str]:
        """Conditions that between them give each match once, and are each quick to read in order.

        Where few conversations can match, they are named by their keys. Otherwise sections of the
        index are read, the newest first, until a page is full.
        """
        in_range = self._in_range(search.low, search.high)
        is_listed = f"{in_range} AND length > 0"
        age = "TRUE"
        if search.after is not None:
            age += f" AND updated >= {search.after!r}"
        if search.before is not None:
            age += f" AND updated < {search.before!r}"

        def among(keys: str, statuses: Collection[str], only: str = "TRUE") -> str:
            matches = f"{is_listed} AND {age} AND {only} AND {_has(statuses)}"
            return f"key IN ({keys}) AND {_unindexed(matches)}"

        def within(section: str, status: str | None = None) -> str:
            hint = _HINTS.get((status or "", section), "TRUE")
            matches = f"{is_listed} AND {_has([status])}" if status else is_listed
            return f"{SECTION} = '{section}' AND {age} AND {hint} AND {_unindexed(matches)}"

        if search.low and (keys := self._few(f"SELECT key FROM @journals WHERE {in_range}")):
            return [among(keys, search.statuses)]
        if len(search.statuses) == len(STATUSES):
            return [within(section) for status in STATUSES for section in _homes(status)]
        conditions = []
        for status in search.statuses:
            conditions += [within(section, status) for section in _homes(status)]
            if status not in _STRAYS:
                continue
            select_keys, sections = _STRAYS[status]
            if keys := self._few(select_keys):
                conditions.append(among(keys, [status], f"{SECTION} IN ({_quoted(sections)})"))
            else:
                conditions += [within(section, status) for section in sections]
        return conditions

    def _few(self, select_keys: str) -> str | None:
        """The keys as a list in SQL, unless there are many."""
        [(count, keys)] = self._run(
            f"SELECT count(*), {self._dialect.joined}(CAST(key AS text), ',') "
            f"FROM ({select_keys} LIMIT {_FEW}) AS few"
        )
        return (keys or "NULL") if count < _FEW else None

    def _in_range(self, low: bytes, high: bytes) -> str:
        blob = self._dialect.blob
        return f"id >= {blob.format(low.hex())} AND id < {blob.format(high.hex())}"

    def _translate(self, statement: str) -> str:
        now = self._dialect.now or repr(time.time())
        return statement.replace("@", self._dialect.prefix).replace(":now", now)

    def _run(self, statement: str) -> list[Any]:
        return self._query(self._translate(statement))


def _homes(status: str) -> list[str]:
    return _HOMES.get(status, [status])


def _has(statuses: Collection[str]) -> str:
    return f"{_STATUS} IN ({_quoted(statuses)})"


def _quoted(names: Collection[str]) -> str:
    return ", ".join(f"'{name}'" for name in names) or "NULL"


def _unindexed(condition: str) -> str:
    """A planner uses no index for a condition in this form, and expects most rows to meet it."""
    return f"CASE WHEN {condition} THEN 1 ELSE 0 END != 0"
