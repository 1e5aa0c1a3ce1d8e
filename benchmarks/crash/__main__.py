"""Break workers and databases at random moments, and count what goes wrong.

The first table stops workers that use a store directly, and races them for approvals. The second
disrupts a service on `Runs`, some of whose turns wait. All PostgreSQL servers are the benchmark's
own. The exit status is 1 if any count of faults is not zero.
"""

import argparse
import logging
import os
import random
import sys
import time
from collections import Counter
from pathlib import Path

import anyio

from ..report import counted, faults, table
from . import stops, trials, waits
from .agent import build_agent
from .disruptions import DISRUPTIONS
from .postgres import new_server

FAULTS = stops.FAULTS | trials.FAULTS | waits.FAULTS
FORGOTTEN = {
    "forgotten": "repeated transfers",
    "waits forgotten": "lost answers or starts in turns that wait",
}


def parse_options():
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("--stops", type=int, default=300, help="shared out among the stores")
    parser.add_argument("--races", type=int, default=20, help="for each store")
    parser.add_argument("--trials", type=int, default=3, help="for each disruption")
    names = sorted({each.name for each in DISRUPTIONS})
    parser.add_argument(
        "--only", nargs="+", choices=names, help="only these disruptions, and no first table"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiny", action="store_true", help="only check that it works")
    parser.add_argument(
        "--postgres-bin",
        metavar="FOLDER",
        type=Path,
        default=os.getenv("FANLOOP_TEST_POSTGRES_BIN"),
        help="the folder of initdb and pg_ctl",
    )
    options = parser.parse_args()
    if not options.postgres_bin:
        parser.error("give --postgres-bin, or `source .ci/services`")
    if options.tiny:
        options.stops = 16
        options.races = 3
        options.trials = 1
    return options


def rows_of_stops(options, server, draw):
    for name, dsn in (("SQLite", None), ("PostgreSQL", server.dsn)):
        yield [name], stops.try_store(dsn, options.stops // 2, options.races, draw)


def rows_of_trials(options, server, draw):
    chosen = [each for each in DISRUPTIONS if not options.only or each.name in options.only]
    if options.tiny:  # one row for each way to strike
        chosen = {each.strike: each for each in chosen}.values()
    for disruption in chosen:
        strikes = 1 if options.tiny else disruption.strikes
        tally = Counter()
        for _ in range(options.trials):
            tally += trials.try_disruption(disruption, server, strikes, draw)
        yield [disruption.name, disruption.store], tally


def collect(rows):
    """Tells of each row as soon as it is measured, and of its faults."""
    done = []
    for labels, tally in rows:
        found = {key: tally[key] for key in FAULTS if tally[key]}
        print(f"{' on '.join(labels)}: {counted(found) or 'no faults'}", file=sys.stderr)
        done.append((labels, tally))
    return done


def tabulate(headings, columns, rows):
    cells = [[*labels, *(f"{tally[key]:,}" for key in columns)] for labels, tally in rows]
    return table([*headings, *columns.values()], cells, labels=len(headings))


def totals(names, rows):
    """The sum of each count in `names`, by its words."""
    return {words: sum(tally[key] for _, tally in rows) for key, words in names.items()}


def section_of_stops(rows):
    return (
        f"{tabulate(['store'], stops.COLUMNS, rows)}\n\n"
        f"These runs had {counted(totals(stops.COUNTS, rows))}. {faults(totals(stops.FAULTS, rows))}"
    )


def section_of_trials(rows):
    return (
        f"{tabulate(['disruption', 'store'], trials.COLUMNS | waits.COLUMNS, rows)}\n\n"
        f"**Failovers caused {counted(totals(FORGOTTEN, rows))}.** "
        "The counts below leave those out.\n\n"
        f"{faults(totals(trials.FAULTS, rows))}\n\n"
        f"The turns that wait had {counted(totals(waits.COUNTS, rows))}. "
        f"{faults(totals(waits.FAULTS, rows))}"
    )


def main():
    options = parse_options()
    logging.disable()  # all failures here are meant, and their log lines would bury the tables
    anyio.run(build_agent(os.devnull, finish=True).run, "Warm up.")
    draw = random.Random(options.seed)
    began = time.monotonic()
    stopped = []
    with new_server(options.postgres_bin) as server:
        if not options.only:
            stopped = collect(rows_of_stops(options, server, draw))
            print(section_of_stops(stopped), end="\n\n", flush=True)
        disrupted = collect(rows_of_trials(options, server, draw))
        print(section_of_trials(disrupted))
    print(f"{time.monotonic() - began:.0f} s", file=sys.stderr)
    sys.exit(any(tally[key] for _, tally in stopped + disrupted for key in FAULTS))


if __name__ == "__main__":
    main()
