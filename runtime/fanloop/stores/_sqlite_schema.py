"""The tables of `SQLiteStore`, as a chain of steps. docs/format.md describes them.

A new store is made in format 2, and then takes the same steps as one that was stored in it.

When SQLite moves rows between pages it leaves copies behind, which `secure_delete` does not reach.
So all text is kept in `slots`, whose rows never move: they are added at the end, keep their size,
and are never removed. A deletion fills a slot with zeros, and the next text of its size takes it.
Views with triggers hide that from every other statement.
"""

import sqlite3

from ._catalog import SECTION, due_of
from ._digest import UNDIGESTED
from ._format import FORMAT_VERSION, NEWER_FORMAT
from ._turn_tables import IN_LINE, TAKEN

APPLICATION_ID = int.from_bytes(b"fanl")

# Sizes are rounded up to a few capacities, so that a free slot soon finds a text that fits.
_CAPACITY = """(
    1 + ((length(new.lines) - 1) | CASE
        WHEN length(new.lines) <= 1024 THEN 63
        WHEN length(new.lines) <= 8192 THEN 511
        WHEN length(new.lines) <= 65536 THEN 4095
        ELSE 32767
    END)
)"""
_FREE_SLOT = f"(SELECT min(slot) FROM free_slots WHERE capacity = {_CAPACITY})"


def _view_of_slots(view: str, table: str) -> list[str]:
    """A view with the columns `conversation`, `position` and `lines`, which takes inserts."""
    return [
        f"""
        CREATE VIEW {view} AS SELECT conversation, position, substr(bytes, 1, size) AS lines
        FROM {table} CROSS JOIN slots USING (slot)
        """,
        f"""
        CREATE TRIGGER fill_{view} INSTEAD OF INSERT ON {view} BEGIN
            INSERT INTO slots VALUES (
                {_FREE_SLOT},
                CAST(new.lines || zeroblob({_CAPACITY} - length(new.lines)) AS BLOB)
            ) ON CONFLICT (slot) DO UPDATE SET bytes = excluded.bytes;
            INSERT INTO {table} VALUES (
                new.conversation, new.position,
                coalesce({_FREE_SLOT}, last_insert_rowid()), length(new.lines)
            );
            DELETE FROM free_slots WHERE capacity = {_CAPACITY} AND slot = {_FREE_SLOT};
        END
        """,
    ]


def _table_of_lines(name: str) -> list[str]:
    """A view of this name, and the table that says which slot holds each of its rows."""
    return [
        f"""
        CREATE TABLE slots_of_{name} (
            conversation INTEGER, position INTEGER, slot INTEGER NOT NULL, size INTEGER NOT NULL,
            PRIMARY KEY (conversation, position)
        ) WITHOUT ROWID
        """,
        *_view_of_slots(name, f"slots_of_{name}"),
        f"""
        CREATE TRIGGER erase_{name} AFTER DELETE ON slots_of_{name} BEGIN
            UPDATE slots SET bytes = zeroblob(length(bytes)) WHERE slot = old.slot;
            INSERT INTO free_slots SELECT length(bytes), slot FROM slots WHERE slot = old.slot;
        END
        """,
    ]


def _table_of_turns(name: str, more_columns: str = "") -> list[str]:
    """The table, and the indexes and triggers that name it."""
    return [
        f"""
        CREATE TABLE {name} (
            conversation INTEGER PRIMARY KEY, queue TEXT NOT NULL, queued REAL, prune_at REAL,
            first INTEGER NOT NULL, head INTEGER NOT NULL, tries INTEGER NOT NULL,
            length INTEGER NOT NULL, posted INTEGER NOT NULL DEFAULT 0 {more_columns}
        )
        """,
        f"CREATE INDEX active_turns ON {name} (queue, queued) WHERE queued IS NOT NULL",
        f"CREATE INDEX turns_to_prune ON {name} (prune_at) WHERE prune_at IS NOT NULL",
        f"""
        CREATE TRIGGER move_head AFTER INSERT ON slots_of_events BEGIN
            UPDATE {name} SET head = new.position WHERE conversation = new.conversation;
        END
        """,
        f"""
        CREATE TRIGGER delete_conversation AFTER DELETE ON journals BEGIN
            DELETE FROM slots_of_entries WHERE conversation = old.key;
            DELETE FROM slots_of_events WHERE conversation = old.key;
            DELETE FROM slots_of_commands WHERE conversation = old.key;
            DELETE FROM {name} WHERE conversation = old.key;
        END
        """,
    ]


def _refuse_format_2(name: str, write: str, holder: str) -> str:
    """A trigger that refuses a write for a holder of format 2, whose name has no slash."""
    return f"""
        CREATE TRIGGER refuse_old_{name} BEFORE {write} WHEN NOT instr({holder}, '/')
        BEGIN SELECT RAISE(ABORT, '{NEWER_FORMAT}'); END
    """


_FROM_NOTHING_TO_2 = [
    "CREATE TABLE leases (name TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID",
    """
    CREATE TABLE journals (
        key INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB NOT NULL UNIQUE, holder TEXT,
        length INTEGER NOT NULL DEFAULT 0, checksum INTEGER NOT NULL DEFAULT 0, updated REAL
    )
    """,
    "CREATE TABLE slots (slot INTEGER PRIMARY KEY, bytes BLOB NOT NULL)",
    """
    CREATE TABLE free_slots (capacity INTEGER, slot INTEGER, PRIMARY KEY (capacity, slot))
    WITHOUT ROWID
    """,
    *_table_of_lines("entries"),
    *_table_of_lines("events"),
    *_table_of_lines("commands"),
    *_table_of_turns("turns"),
    f"PRAGMA application_id = {APPLICATION_ID}",
]

_COLUMNS_OF_THE_QUEUE = """,
    ready REAL, wake REAL, priority INTEGER NOT NULL DEFAULT 0, tenant TEXT NOT NULL DEFAULT ''
"""

# The store fills in the digests of the rows that are there, once it is open.
_ADD_DIGESTS = [
    "ALTER TABLE journals ADD status TEXT NOT NULL DEFAULT 'empty'",
    "ALTER TABLE journals ADD usd REAL",
    "ALTER TABLE journals ADD error TEXT",
    "ALTER TABLE journals ADD waits TEXT",
    f"UPDATE journals SET status = '{UNDIGESTED}'",
    "CREATE INDEX held_journals ON journals (holder) WHERE holder IS NOT NULL",
]

_COPY_DUE = f"BEGIN UPDATE journals SET due = {due_of('new')} WHERE key = new.conversation; END"
_INDEX_FOR_LISTINGS = [
    "ALTER TABLE journals ADD due REAL",
    """
    UPDATE journals SET due = 0
    WHERE key IN (SELECT conversation FROM last_turns WHERE queued IS NOT NULL)
    """,
    f"CREATE INDEX listed_journals ON journals ({SECTION}, updated, due)",
    "CREATE INDEX sleeping_journals ON journals (due) WHERE due > 0",
    f"""
    CREATE TRIGGER set_due AFTER INSERT ON last_turns WHEN {due_of("new")} IS NOT NULL {_COPY_DUE}
    """,
    f"""
    CREATE TRIGGER change_due AFTER UPDATE OF queued, ready, wake ON last_turns
    WHEN {due_of("new")} IS NOT {due_of("old")} {_COPY_DUE}
    """,
]

# A process of format 2 then holds no lease, cannot take one, and reaches no entry and no turn.
_FROM_2_TO_3 = [
    *_ADD_DIGESTS,
    "DROP TABLE leases",
    f"""
    CREATE TABLE leases (
        name TEXT PRIMARY KEY CONSTRAINT "{NEWER_FORMAT}" CHECK (instr(name, '/')),
        expires REAL NOT NULL
    ) WITHOUT ROWID
    """,
    _refuse_format_2("release", "UPDATE OF holder ON journals", "coalesce(new.holder, old.holder)"),
    _refuse_format_2("deletion", "DELETE ON journals", "old.holder"),
    _refuse_format_2(
        "events",
        "INSERT ON slots_of_events",
        "(SELECT holder FROM journals WHERE key = new.conversation)",
    ),
    # The turns are copied, since SQLite renames no table in a file that has views of retired names.
    "DROP INDEX active_turns",
    "DROP INDEX turns_to_prune",
    "DROP TRIGGER move_head",
    "DROP TRIGGER delete_conversation",
    *_table_of_turns("last_turns", _COLUMNS_OF_THE_QUEUE),
    "INSERT INTO last_turns SELECT *, queued, NULL, 0, '' FROM turns",
    f"CREATE INDEX turns_in_line ON last_turns (queue, priority, tenant, ready) WHERE {IN_LINE}",
    f"CREATE INDEX taken_turns ON last_turns (queue) WHERE {TAKEN}",
    "CREATE INDEX turns_to_wake ON last_turns (queue, wake) WHERE wake IS NOT NULL",
    """
    CREATE TABLE workers (
        queue TEXT, name TEXT, max_turns INTEGER NOT NULL, expires REAL NOT NULL,
        rate_limited INTEGER NOT NULL, PRIMARY KEY (queue, name)
    ) WITHOUT ROWID
    """,
    *_INDEX_FOR_LISTINGS,
    "DROP TABLE turns",
    "DROP VIEW entries",
    *_view_of_slots("appends", "slots_of_entries"),
]

# By format, the names that its processes use and today's do not.
_RETIRED_NAMES = {1: ["conversations", "holders"], 2: ["entries", "turns"]}


def migrate(connection: sqlite3.Connection, stored: int) -> None:
    """Bring a file from format `stored`, or 0 if it is new, to today's, within a transaction."""
    if stored == 0:
        _run_all(connection, _FROM_NOTHING_TO_2)
    if stored == 1:
        _from_1_to_2(connection)
    if stored <= 2:
        _run_all(connection, _FROM_2_TO_3)
    # A statement that uses such a view fails with the name of the table that is missing.
    for name in _RETIRED_NAMES.get(stored, []):
        connection.execute(f'CREATE VIEW {name} AS SELECT * FROM "{NEWER_FORMAT}"')
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _from_1_to_2(connection: sqlite3.Connection) -> None:
    run = connection.execute
    run("ALTER TABLE entries RENAME TO old_entries")
    _run_all(connection, _FROM_NOTHING_TO_2)
    run("INSERT INTO journals SELECT key, id, NULL, length, checksum, updated FROM conversations")
    # One conversation at a time, since SQLite holds all that a statement moves in memory.
    for key in run("SELECT DISTINCT conversation FROM old_entries").fetchall():
        run("INSERT INTO entries SELECT * FROM old_entries WHERE conversation = ?", key)
        run("DELETE FROM old_entries WHERE conversation = ?", key)
    for table in ("old_entries", "conversations", "holders"):
        run(f"DROP TABLE {table}")


def _run_all(connection: sqlite3.Connection, statements: list[str]) -> None:
    for statement in statements:
        connection.execute(statement)
