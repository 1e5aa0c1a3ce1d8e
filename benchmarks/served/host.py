"""One variant behind uvicorn, on uvloop and httptools, which `uvicorn[standard]` installs.

It prints its port, answers each line of its input with what it has used so far, and stops when its input closes.
"""

import gc
import importlib
import itertools
import json
import re
import socket
import sys
import threading
import time
from pathlib import Path

import uvicorn
import uvloop

from ..trial import functions
from ..workloads import Setup
from . import VARIANTS


def usage():
    """Linux's own counts, since `getrusage` starts from the parent's peak and knows no run queue."""
    kibibytes = dict(re.findall(r"(Vm\w+):\s*(\d+)", Path("/proc/self/status").read_text()))
    _, queued_ns, _ = Path("/proc/self/schedstat").read_text().split()
    return {
        "cpu": time.process_time(),
        "wall": time.perf_counter(),
        "queued": int(queued_ns) / 1e9,
        "resident": int(kibibytes["VmRSS"]) * 1024,
        "peak": int(kibibytes["VmHWM"]) * 1024,
    }


def answer(server, ran):
    for asked, line in enumerate(sys.stdin):
        if line.strip() == "start":
            gc.collect()
        print(json.dumps({**usage(), "calls": next(ran) - asked}), flush=True)
    server.should_exit = True


async def main(variant):
    ran = itertools.count()
    module = importlib.import_module(f"{__package__}.{variant.module}")
    app = module.application(*functions(Setup(), ran), **variant.options)
    server = uvicorn.Server(uvicorn.Config(app, http="httptools", ws="none", log_level="warning"))
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(listener.getsockname()[1], flush=True)
    threading.Thread(target=answer, args=(server, ran), daemon=True).start()
    await server.serve([listener])


if __name__ == "__main__":
    uvloop.run(main(VARIANTS[sys.argv[1]]))
