"""Starts the example service as its guide says."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Service:
    """The service on one port and one database, through any number of restarts."""

    def __init__(self, folder, environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self.log = folder / "log"
        self._database = folder / "service.db"
        self._environment = os.environ | environment

    def start(self):
        options = ["--port", str(self._port), "--database", self._database]
        command = [sys.executable, "-m", "examples.service", *options]
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=self._environment, stdout=log, stderr=log
            )
        while f"running on {self.url}" not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.05)

    def stop(self):
        self.process.terminate()
        self.process.wait(30)


@contextmanager
def started(folder, allowed="$^", **environment):
    """`allowed` matches the log's complaints that the test provokes."""
    service = Service(folder, environment)
    service.start()
    try:
        yield service
    finally:
        service.stop()
    output = service.log.read_text()
    assert "Application shutdown complete" in output, output
    assert re.search(allowed, output) or not re.search("ERROR|Traceback|Warning", output), output
