"""The tables of `PostgresStore`, and the way to them from format 1. docs/format.md describes them.

Each script is one transaction, under a lock that makes processes which start together take turns.
"""

from ._database import FORMAT_VERSION, NEWER_FORMAT

LACKS_TABLES = "SELECT to_regclass('fanloop_format') IS NULL"
VERSION = "SELECT max(version) FROM fanloop_format"

_LOCK = f"PERFORM pg_advisory_xact_lock({int.from_bytes(b'fanloop')});"
_LINES = """(
    conversation bigint REFERENCES fanloop_journals ON DELETE CASCADE,
    position bigint, lines bytea NOT NULL,
    PRIMARY KEY (conversation, position)
)"""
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
    CREATE TABLE fanloop_events {_LINES.replace("fanloop_journals", "fanloop_turns")};
    CREATE TABLE fanloop_commands {_LINES.replace("fanloop_journals", "fanloop_turns")};
"""

CREATE = f"""
    DO $$ BEGIN
    {_LOCK}
    CREATE TABLE IF NOT EXISTS fanloop_format (version integer);
    IF EXISTS (SELECT FROM fanloop_format) THEN RETURN; END IF;
    INSERT INTO fanloop_format VALUES ({FORMAT_VERSION});
    CREATE TABLE fanloop_leases (name text PRIMARY KEY, expires float8 NOT NULL);
    CREATE TABLE fanloop_journals (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id bytea NOT NULL UNIQUE, holder text,
        length bigint NOT NULL DEFAULT 0, checksum bigint NOT NULL DEFAULT 0, updated float8
    );
    CREATE TABLE fanloop_entries {_LINES};
    {_TABLES_OF_RUNS}
    END $$
"""

# Every statement of a process of format 1 names one of the two views. Their function is declared
# immutable so that the planner calls it, whether or not there are rows.
MIGRATE = f"""
    DO $$ BEGIN
    {_LOCK}
    IF ({VERSION}) != 1 THEN RETURN; END IF;
    ALTER TABLE fanloop_holders RENAME TO fanloop_leases;
    ALTER TABLE fanloop_conversations RENAME TO fanloop_journals;
    DELETE FROM fanloop_leases;
    {_TABLES_OF_RUNS}
    CREATE FUNCTION fanloop_refuse_format_1() RETURNS boolean IMMUTABLE LANGUAGE plpgsql
    AS $refuse$ BEGIN RAISE '{NEWER_FORMAT}'; END $refuse$;
    CREATE VIEW fanloop_conversations AS
    SELECT * FROM fanloop_journals WHERE fanloop_refuse_format_1() WITH CHECK OPTION;
    CREATE VIEW fanloop_holders AS
    SELECT * FROM fanloop_leases WHERE fanloop_refuse_format_1() WITH CHECK OPTION;
    UPDATE fanloop_format SET version = {FORMAT_VERSION};
    END $$
"""
