"""The statements of `PostgresStore`. Each commits by itself, and is safe to repeat.

That is one round trip however many conversations share it, and a client that freezes or is cut off
holds no lock that would keep others from taking over. Rows are locked with SKIP LOCKED before they
are changed, so one that somebody else has locked is left out, and the rest go ahead.
"""

from ._catalog import Dialect
from ._digest import UNDIGESTED
from ._expiry import OVERDUE

NOW = "date_part('epoch', clock_timestamp())"  # the server's, so the machines' need not agree
DIALECT = Dialect(
    prefix="fanloop_", blob="decode('{}', 'hex')", joined="string_agg", now=f"(SELECT {NOW})"
)
_WANTED = "id = ANY (%(ids)b::bytea[])"
_OURS = f"{_WANTED} AND holder = %(holder)s"
_EXPIRED = f"expires <= least({NOW}, %(horizon)s)"
_LEASE_SECONDS = "split_part(name, '/', 1)::float8"

_RENEWED = f"""
    renewed AS (
        UPDATE fanloop_leases SET expires = {NOW} + %(lease)s
        WHERE name = (
            SELECT name FROM fanloop_leases WHERE name = %(holder)s FOR UPDATE SKIP LOCKED
        )
    ),
    registered AS (
        INSERT INTO fanloop_leases SELECT %(holder)s, {NOW} + %(lease)s
        WHERE NOT EXISTS (SELECT FROM fanloop_leases WHERE name = %(holder)s)
        ON CONFLICT DO NOTHING
    )
"""
RENEW = f"""
    WITH {_RENEWED},
    shortened AS (
        UPDATE fanloop_leases SET expires = {NOW} + {_LEASE_SECONDS} WHERE name IN (
            SELECT name FROM fanloop_leases
            WHERE name != %(holder)s AND expires > {NOW} + {_LEASE_SECONDS} FOR UPDATE SKIP LOCKED
        )
    ),
    removed AS (
        DELETE FROM fanloop_leases WHERE name IN (
            SELECT name FROM fanloop_leases
            WHERE name != %(holder)s AND {_EXPIRED} FOR UPDATE SKIP LOCKED
        )
    )
    SELECT {NOW}
"""

HAS_IRREGULAR_LEASE = f"""
    SELECT EXISTS (
        SELECT FROM fanloop_leases JOIN fanloop_journals ON holder = name
        WHERE holder IS NOT NULL AND name != %(holder)s
        AND (SELECT coalesce(queued, ready) FROM fanloop_last_turns WHERE conversation = key) > 0
        AND (expires - {NOW}) / {_LEASE_SECONDS} NOT BETWEEN {OVERDUE} AND 1
    )
"""

HELD = "SELECT id FROM fanloop_journals WHERE holder = %(holder)s"

# A key comes from the clock, since a failover can take a sequence back. A watcher or a holder of a
# lost conversation would then meet another one under its key. Should two claims make the same key,
# one finds its conversation locked, and tries again.
_FIRST_NEW_KEY = "(date_part('epoch', statement_timestamp()) * 1e6)::bigint * 100"

# A lease is taken only from the holder that this statement's snapshot shows to be gone: one that
# came meanwhile has no row in that snapshot either. A holder whose row is locked cannot renew, so
# it does not count as expired. The order of new rows keeps two claims from deadlock.
CLAIM = f"""
    WITH {_RENEWED},
    seen AS (
        SELECT id, holder, expires FROM fanloop_journals
        LEFT JOIN fanloop_leases ON name = holder AND name != %(holder)s
        WHERE {_WANTED}
    ),
    expired AS (
        SELECT name FROM fanloop_leases
        WHERE name IN (SELECT holder FROM seen WHERE {_EXPIRED}) AND {_EXPIRED}
        FOR UPDATE SKIP LOCKED
    ),
    free AS (
        SELECT key FROM fanloop_journals c JOIN seen USING (id)
        WHERE c.{_WANTED} AND (expires IS NULL OR seen.holder IN (SELECT name FROM expired))
        AND (c.holder IS NULL OR c.holder = seen.holder)
        FOR NO KEY UPDATE OF c SKIP LOCKED
    ),
    taken AS (
        UPDATE fanloop_journals SET holder = %(holder)s
        WHERE key = ANY (ARRAY(SELECT key FROM free))
        RETURNING id, length, checksum
    ),
    made AS (
        INSERT INTO fanloop_journals (key, id, holder) OVERRIDING SYSTEM VALUE
        SELECT {_FIRST_NEW_KEY} + number, id, %(holder)s
        FROM unnest(%(ids)b::bytea[]) WITH ORDINALITY AS wanted (id, number)
        WHERE id NOT IN (SELECT id FROM seen) ORDER BY id
        ON CONFLICT DO NOTHING
        RETURNING id, length, checksum
    )
    SELECT id, length, checksum, expires
    FROM seen FULL JOIN (TABLE taken UNION ALL TABLE made) AS ours USING (id)
"""

# The digests come as one JSON array of arrays, which is cheaper to make than four arrays are.
_DIGESTS = "json_array_elements(%(digests)s::json)"
_SET_DIGEST = """
    status = digest->>0, usd = (digest->>1)::float8, error = digest->>2, waits = digest->>3
"""

APPEND = f"""
    WITH moved AS (
        UPDATE fanloop_journals c
        SET length = a.length, checksum = a.checksum, updated = {NOW}, {_SET_DIGEST}
        FROM ROWS FROM (
            unnest(
                %(ids)b::bytea[], %(positions)b::bigint[], %(befores)b::bigint[],
                %(lengths)b::bigint[], %(checksums)b::bigint[], %(lines)b::bytea[]
            ),
            {_DIGESTS}
        ) AS a (id, position, before, length, checksum, lines, digest)
        WHERE c.key = ANY (ARRAY(
            SELECT key FROM fanloop_journals WHERE {_OURS} FOR NO KEY UPDATE SKIP LOCKED
        ))
        AND c.id = a.id
        AND (c.length, c.checksum) IN ((a.position, a.before), (a.length, a.checksum))
        RETURNING key, a.id, a.position, a.lines
    ),
    added AS (
        INSERT INTO fanloop_appends SELECT key, position, lines FROM moved ON CONFLICT DO NOTHING
    )
    SELECT id FROM moved
"""

# Gives the ids that are still ours.
RELEASE = f"""
    WITH free AS (
        SELECT key, length FROM fanloop_journals WHERE {_OURS} FOR UPDATE SKIP LOCKED
    ),
    emptied AS (
        DELETE FROM fanloop_journals
        WHERE key = ANY (ARRAY(SELECT key FROM free WHERE length = 0))
    ),
    released AS (
        UPDATE fanloop_journals SET holder = NULL
        WHERE key = ANY (ARRAY(SELECT key FROM free WHERE length > 0))
    )
    SELECT id FROM fanloop_journals WHERE {_OURS} AND key NOT IN (SELECT key FROM free)
"""

# Ends a statement that has locked the journals `free`, and spares those with a locked entry.
_DELETE_FREE = """
    free_entries AS (
        SELECT conversation, position FROM fanloop_appends
        WHERE conversation = ANY (ARRAY(TABLE free)) FOR UPDATE SKIP LOCKED
    ),
    locked_entries AS (
        SELECT conversation, position FROM fanloop_appends
        WHERE conversation = ANY (ARRAY(TABLE free))
        EXCEPT TABLE free_entries
    )
    DELETE FROM fanloop_journals
    WHERE key = ANY (ARRAY(TABLE free EXCEPT SELECT conversation FROM locked_entries))
"""

# The head is checked, since a statement that was given up for lost may still arrive.
DELETE = f"""
    WITH free AS (
        SELECT key FROM fanloop_journals
        WHERE {_OURS} AND (id, length, checksum) IN (
            SELECT * FROM unnest(%(ids)b::bytea[], %(lengths)b::bigint[], %(checksums)b::bigint[])
        )
        FOR UPDATE SKIP LOCKED
    ),
    {_DELETE_FREE}
"""

# A claim changes the row, and with it `xmin`, so a row is locked only if it is as it was judged.
EXPIRE = f"""
    WITH judged AS (
        SELECT key, xmin AS version FROM fanloop_journals
        WHERE key = ANY (%(keys)b::bigint[]) AND {{may_expire}}
    ),
    free AS (
        SELECT key FROM fanloop_journals j JOIN judged USING (key)
        WHERE j.key = ANY (%(keys)b::bigint[]) AND j.xmin = version FOR UPDATE OF j SKIP LOCKED
    ),
    {_DELETE_FREE} RETURNING key
"""

# Gives the ids that were left out because of a lock.
DIGEST = f"""
    WITH lacking AS (SELECT key FROM fanloop_journals WHERE {_WANTED} AND status = '{UNDIGESTED}'),
    done AS (
        UPDATE fanloop_journals c SET {_SET_DIGEST}
        FROM ROWS FROM (unnest(%(ids)b::bytea[]), {_DIGESTS}) AS given (id, digest)
        WHERE c.id = given.id AND c.key = ANY (ARRAY(
            SELECT key FROM fanloop_journals WHERE {_WANTED} AND status = '{UNDIGESTED}'
            FOR NO KEY UPDATE SKIP LOCKED
        ))
        RETURNING key
    )
    SELECT id FROM fanloop_journals WHERE key = ANY (ARRAY(TABLE lacking EXCEPT TABLE done))
"""

HEADS = f"""
    SELECT id, holder = %(holder)s, length, checksum FROM fanloop_journals WHERE {_WANTED}
"""

HEAD = "SELECT length, checksum FROM fanloop_journals WHERE id = %(id)b"

_APPENDS = """
    fanloop_appends WHERE conversation = (SELECT key FROM fanloop_journals WHERE id = %(id)b)
"""
_LINES = f"SELECT coalesce(string_agg(lines, '' ORDER BY position), '') FROM {_APPENDS}"
READ = f"""
    SELECT length, checksum, CASE
        WHEN (SELECT coalesce(sum(octet_length(lines)), 0) FROM {_APPENDS}) <= %(max_bytes)s
        THEN ({_LINES})
    END
    FROM fanloop_journals WHERE id = %(id)b
"""
SIZES = f"""
    SELECT json_object_agg(position, octet_length(lines))::text FROM {_APPENDS}
    AND position < %(length)s
"""
LINES = f"{_LINES} AND position BETWEEN %(first)s AND %(last)s"

RESIGN = f"""
    DELETE FROM fanloop_leases WHERE name IN (
        SELECT name FROM fanloop_leases WHERE name = %(holder)s OR {_EXPIRED}
        FOR UPDATE SKIP LOCKED
    )
"""
