"""What befalls a service while its users wait. Each function takes a `Trial`, and strikes once."""

import os
import signal
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

LEASE = 1
STALL = 2.5 * LEASE  # far below the store's `timeout` of 30 seconds


@dataclass(frozen=True)
class Disruption:
    """One row of the table.

    Attributes:
        strikes: How often it strikes in one trial.
        spares_workers: No worker is harmed and no commit is lost, so no call may suffer.
        skews: For each worker, the seconds by which its clock is off.
    """

    name: str
    store: str
    strike: Callable
    strikes: int
    spares_workers: bool = False
    skews: tuple = (0, 0, 0)
    needs_standby: bool = False


def kill_worker(trial):
    trial.replace_worker(trial.draw.randrange(len(trial.workers)))


def stop_worker(trial):
    worker = trial.draw.choice(trial.workers)
    os.kill(worker.pid, signal.SIGSTOP)
    time.sleep(STALL)
    os.kill(worker.pid, signal.SIGCONT)


def lock_sqlite(trial):
    with closing(sqlite3.connect(trial.new_store.args[0], timeout=30)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        time.sleep(STALL)


def freeze_postgres(trial):
    with trial.primary.frozen():
        time.sleep(STALL)


def restart_postgres(trial):
    trial.primary.crash()
    time.sleep(trial.draw.uniform(0.1, 0.6))
    trial.primary.start()


def fail_over(trial):
    trial.standby.stop_following()
    time.sleep(trial.draw.uniform(0.1, 0.6))  # the commits of this time are lost
    trial.primary.crash()
    trial.note_failover()
    trial.standby.promote()


DISRUPTIONS = [
    Disruption("kills", "SQLite", kill_worker, 12),
    Disruption("kills", "PostgreSQL", kill_worker, 12),
    Disruption("kills, with skewed clocks", "PostgreSQL", kill_worker, 12, skews=(-600, 30, 600)),
    Disruption("stopped workers", "SQLite", stop_worker, 2),
    Disruption("stopped workers", "PostgreSQL", stop_worker, 2),
    Disruption("stalls", "SQLite", lock_sqlite, 2, spares_workers=True),
    Disruption("stalls", "PostgreSQL", freeze_postgres, 2, spares_workers=True),
    Disruption("outages", "PostgreSQL", restart_postgres, 6, spares_workers=True),
    Disruption("failovers", "PostgreSQL", fail_over, 1, needs_standby=True),
]
