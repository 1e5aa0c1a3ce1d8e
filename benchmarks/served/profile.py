"""Where a service's CPU goes, by py-spy, which sees every thread and costs the service nothing."""

import re
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from ..rig import peers_python

FRAME = re.compile(r"(.*) \((.*?)(:\d+)?\)")


@contextmanager
def recording(folder, service):
    """Leaves the stacks in `folder`, as flame graph tools read them, and prints a summary."""
    path = folder / f"{service.entrant.key}.txt"
    command = [Path(peers_python()).with_name("py-spy"), "record", "--nonblocking", "--rate", "250"]
    command += ["--format", "raw", "--output", path, "--pid", str(service.process.pid)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as spy:
        try:
            yield
        finally:
            spy.send_signal(signal.SIGINT)
    print(f"\n{path}", *summary(path), sep="\n", file=sys.stderr)


def summary(path):
    """Time in C counts for the Python function that called it."""
    files, functions = Counter(), Counter()
    for line in path.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        if frame := FRAME.fullmatch(stack.rpartition(";")[2]):
            files[frame[2]] += int(count)
            functions[f"{frame[2]} {frame[1]}"] += int(count)
    for title, counts in (("file", files), ("function", functions)):
        yield f"{counts.total()} samples, by innermost {title}"
        for name, count in counts.most_common(25):
            yield f"{count / counts.total():7.1%}  {name}"
