"""PostgreSQL servers of the benchmark's own, which it may stop, freeze and promote."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

USER = "postgres" if os.getuid() == 0 else None  # PostgreSQL refuses to run as root


class Server:
    """Owns one data folder, and a port on loopback."""

    def __init__(self, programs, data):
        self.programs = programs
        self.data = data
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.address = f"127.0.0.1:{listener.getsockname()[1]}"
        self.dsn = dsn_of(self)

    def run(self, program, *arguments):
        command = [self.programs / program, *arguments, "-D", self.data]
        subprocess.run(command, check=True, user=USER, cwd="/", stdout=subprocess.DEVNULL)

    def start(self):
        host, port = self.address.split(":")
        # Only processes crash here, and so nothing needs to reach the disk.
        options = f"-h {host} -p {port} -k '' -c fsync=off"
        self.run("pg_ctl", "start", "-l", self.data / "log", "-o", options)

    def crash(self):
        self.run("pg_ctl", "stop", "-m", "immediate")

    def promote(self):
        self.run("pg_ctl", "promote")

    def stop_following(self):
        """Cut a standby off from its primary, and wait until it has applied what it received."""
        with psycopg.connect(self.dsn, autocommit=True) as connection:
            connection.execute("ALTER SYSTEM SET primary_conninfo = ''")
            connection.execute("SELECT pg_reload_conf()")
        # A standby waits for this event when it has replayed all, and has no source of more.
        self.wait_for(
            "SELECT FROM pg_stat_activity WHERE wait_event = 'RecoveryRetrieveRetryInterval'"
        )

    def wait_for(self, query):
        """Wait until `query` gives a row."""
        deadline = time.monotonic() + 30
        with psycopg.connect(self.dsn, autocommit=True) as connection:
            while not connection.execute(query).rowcount:
                if time.monotonic() > deadline:
                    raise TimeoutError(query)
                time.sleep(0.01)

    @contextmanager
    def frozen(self):
        """For the block, the server keeps its connections and answers nothing."""
        pids = [int(self._pid_file.read_text().split()[0])]
        try:
            os.kill(pids[0], signal.SIGSTOP)  # first, so that it starts no further child
            pids += map(int, subprocess.check_output(["pgrep", "-P", str(pids[0])]).split())
            _signal_all(pids, signal.SIGSTOP)
            yield
        finally:
            _signal_all(pids, signal.SIGCONT)

    @contextmanager
    def running(self):
        self.start()
        try:
            yield self
        finally:
            if self._pid_file.exists():
                self.crash()

    @property
    def _pid_file(self):
        return self.data / "postmaster.pid"


def dsn_of(*servers):
    return f"postgresql://fanloop@{','.join(each.address for each in servers)}/postgres"


@contextmanager
def new_server(programs):
    """An empty server. `programs` is the folder that holds `initdb` and `pg_ctl`."""
    with _folder() as folder:
        server = Server(programs, folder / "data")
        server.run("initdb", "-U", "fanloop", "-A", "trust", "-E", "UTF8", "--no-sync")
        with server.running():
            yield server


@contextmanager
def standby_of(primary):
    """A server that follows `primary` asynchronously."""
    with _folder() as folder:
        standby = Server(primary.programs, folder / "data")
        standby.run("pg_basebackup", "-d", primary.dsn, "-R", "--no-sync", "-c", "fast")
        with standby.running():
            primary.wait_for("SELECT FROM pg_stat_replication WHERE state = 'streaming'")
            yield standby


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory() as folder:
        if USER:
            shutil.chown(folder, USER)
        yield Path(folder)


def _signal_all(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
