"""The tables of `PostgresStore`, as a chain of steps. docs/format.md describes them.

A new store is made in format 2, and then takes the same steps as one that was stored in it.
"""

from ._catalog import SECTION, due_of
from ._digest import UNDIGESTED
from ._format import FORMAT_VERSION, NEWER_FORMAT
from ._turn_tables import IN_LINE, TAKEN

LACKS_TABLES = "SELECT to_regclass('fanloop_format') IS NULL"
VERSION = "SELECT max(version) FROM fanloop_format"


def _lines_of(parent: str) -> str:
    return f"""(
        conversation bigint REFERENCES {parent} ON DELETE CASCADE,
        position bigint, lines bytea NOT NULL,
        PRIMARY KEY (conversation, position)
    )"""


def _rename_and_refuse(version: int, **new_names: str) -> str:
    """Rename tables, and make each statement that uses an old name fail with `NEWER_FORMAT`.

    The function is declared immutable so that the planner calls it, whether or not there are rows.
    """
    refuse = f"fanloop_refuse_format_{version}()"
    script = f"""
        CREATE FUNCTION {refuse} RETURNS boolean IMMUTABLE LANGUAGE plpgsql
        AS $refuse$ BEGIN RAISE '{NEWER_FORMAT}'; END $refuse$;
    """
    for old, new in new_names.items():
        script += f"""
            ALTER TABLE {old} RENAME TO {new};
            CREATE VIEW {old} AS SELECT * FROM {new} WHERE {refuse} WITH CHECK OPTION;
        """
    return script


# Events refer to their turn, whose row their writer has locked anyway, and not to the journal.
_TABLES_OF_RUNS = f"""
    CREATE TABLE fanloop_turns (
        conversation bigint PRIMARY KEY REFERENCES fanloop_journals ON DELETE CASCADE,
        queue text NOT NULL, queued float8, prune_at float8,
        first bigint NOT NULL, head bigint NOT NULL, tries bigint NOT NULL,
        length bigint NOT NULL, posted bigint NOT NULL DEFAULT 0
    ) WITH (fillfactor = 50);
    CREATE INDEX fanloop_active_turns ON fanloop_turns (queue, queued) WHERE queued IS NOT NULL;
    CREATE INDEX fanloop_turns_to_prune ON fanloop_turns (prune_at) WHERE prune_at IS NOT NULL;
    CREATE TABLE fanloop_events {_lines_of("fanloop_turns")};
    CREATE TABLE fanloop_commands {_lines_of("fanloop_turns")};
"""

_FROM_NOTHING_TO_2 = f"""
    INSERT INTO fanloop_format VALUES (2);
    CREATE TABLE fanloop_leases (name text PRIMARY KEY, expires float8 NOT NULL);
    CREATE TABLE fanloop_journals (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id bytea NOT NULL UNIQUE, holder text,
        length bigint NOT NULL DEFAULT 0, checksum bigint NOT NULL DEFAULT 0, updated float8
    );
    CREATE TABLE fanloop_entries {_lines_of("fanloop_journals")};
    {_TABLES_OF_RUNS}
"""

_FROM_1_TO_2 = (
    _rename_and_refuse(
        1, fanloop_holders="fanloop_leases", fanloop_conversations="fanloop_journals"
    )
    + _TABLES_OF_RUNS
)

_QUEUE = f"""
    ALTER TABLE fanloop_last_turns
        ADD ready float8, ADD wake float8, ADD priority bigint NOT NULL DEFAULT 0,
        ADD tenant text COLLATE "C" NOT NULL DEFAULT '';
    UPDATE fanloop_last_turns SET ready = queued WHERE queued IS NOT NULL;
    CREATE INDEX fanloop_turns_in_line ON fanloop_last_turns (queue, priority, tenant, ready)
        WHERE {IN_LINE};
    CREATE INDEX fanloop_taken_turns ON fanloop_last_turns (queue) WHERE {TAKEN};
    CREATE INDEX fanloop_turns_to_wake ON fanloop_last_turns (queue, wake) WHERE wake IS NOT NULL;
    CREATE TABLE fanloop_workers (
        queue text, name text, max_turns bigint NOT NULL, expires float8 NOT NULL,
        rate_limited bigint NOT NULL, PRIMARY KEY (queue, name)
    );
"""

# The store fills in the digests of the rows that are there, once it is open.
_ADD_DIGESTS = f"""
    ALTER TABLE fanloop_journals ADD status text NOT NULL DEFAULT '{UNDIGESTED}',
        ADD usd float8, ADD error text, ADD waits text;
    ALTER TABLE fanloop_journals ALTER status SET DEFAULT 'empty';
    CREATE INDEX fanloop_held_journals ON fanloop_journals (holder) WHERE holder IS NOT NULL;
"""

# A statement that may change a turn's `due` must first lock its journal, or the trigger could wait.
_INDEX_FOR_LISTINGS = f"""
    ALTER TABLE fanloop_journals ADD due float8;
    UPDATE fanloop_journals SET due = 0
    WHERE key IN (SELECT conversation FROM fanloop_last_turns WHERE queued IS NOT NULL);
    CREATE INDEX fanloop_listed_journals ON fanloop_journals ({SECTION}, updated, due);
    CREATE INDEX fanloop_sleeping_journals ON fanloop_journals (due) WHERE due > 0;
    CREATE FUNCTION fanloop_copy_due() RETURNS trigger LANGUAGE plpgsql AS $copy$ BEGIN
        UPDATE fanloop_journals SET due = {due_of("new")} WHERE key = new.conversation;
        RETURN NULL;
    END $copy$;
    CREATE TRIGGER fanloop_set_due AFTER INSERT ON fanloop_last_turns FOR EACH ROW
    WHEN ({due_of("new")} IS NOT NULL) EXECUTE FUNCTION fanloop_copy_due();
    CREATE TRIGGER fanloop_change_due AFTER UPDATE OF queued, ready, wake ON fanloop_last_turns
    FOR EACH ROW WHEN ({due_of("new")} IS DISTINCT FROM {due_of("old")})
    EXECUTE FUNCTION fanloop_copy_due();
"""

# A process of format 2 then holds no lease, cannot take one, and reaches no entry and no turn.
# A publication refuses updates of a table that has no primary key.
_FROM_2_TO_3 = f"""
    LOCK fanloop_leases;
    DELETE FROM fanloop_leases;
    ALTER TABLE fanloop_leases ADD CONSTRAINT "{NEWER_FORMAT}" CHECK (strpos(name, '/') > 0);
    {_rename_and_refuse(2, fanloop_entries="fanloop_appends", fanloop_turns="fanloop_last_turns")}
    {_ADD_DIGESTS}
    UPDATE fanloop_journals SET holder = NULL WHERE holder IS NOT NULL;
    ALTER TABLE fanloop_format ADD PRIMARY KEY (version);
    {_QUEUE}
    {_INDEX_FOR_LISTINGS}
"""

# One transaction, under a lock that makes processes which start together take turns.
MIGRATE = f"""
    DO $$ DECLARE stored integer; BEGIN
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"fanloop")});
    CREATE TABLE IF NOT EXISTS fanloop_format (version integer);
    stored := coalesce(({VERSION}), 0);
    IF stored >= {FORMAT_VERSION} THEN RETURN; END IF;
    IF stored = 0 THEN {_FROM_NOTHING_TO_2} END IF;
    IF stored = 1 THEN {_FROM_1_TO_2} END IF;
    IF stored <= 2 THEN {_FROM_2_TO_3} END IF;
    UPDATE fanloop_format SET version = {FORMAT_VERSION};
    END $$
"""
