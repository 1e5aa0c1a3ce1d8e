"""Times each feature on a small and a large input: `python -m benchmarks.features`.

The scripted model answers at once and in process, so its work is in the times, as is that of an MCP
server's process. A time is the median of several runs after one to warm up, and of fewer if it is long. Every run's outcome is
checked.
"""

import argparse
import gc
import logging
import statistics
import sys
import time

import anyio

from ..report import number, table
from ..rig import compile_bytecode
from . import core, mcp_servers, service, tools

CASES = [*core.CASES, *service.CASES, *mcp_servers.CASES, *tools.CASES]
HEADER = ["Feature and its sizes", "Small, ms", "Large, ms"]
ENOUGH = 0.5  # seconds of measuring, after which a case is not repeated


async def milliseconds(case, size, repeats):
    times = []
    async with case(size) as run:
        gc.collect()
        for _ in range(repeats + 1):
            start = time.perf_counter()
            await run()
            times.append(time.perf_counter() - start)
            if sum(times[1:]) > ENOUGH:
                break
    return statistics.median(times[1:]) * 1000


def row(name, unit, sizes, times):
    return [f"{name}: {' and '.join(f'{size:,}' for size in sizes)} {unit}", *map(number, times)]


async def main(options):
    compile_bytecode()
    logging.getLogger("fanloop").setLevel(logging.ERROR)  # a first burst is meant to meet 429s
    rows = []
    for name, unit, small, large, case in CASES:
        if options.only.lower() in name.lower():
            sizes = [min(small, 20)] if options.tiny else [small, large * options.scale]
            repeats = 1 if options.tiny else options.repeats
            times = [await milliseconds(case, size, repeats) for size in sizes]
            rows.append(row(name, unit, sizes, times))
            print(*rows[-1], sep=" | ", file=sys.stderr)
    print(table(HEADER[:2] if options.tiny else HEADER, rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help="run only the features whose names hold this text"
    )
    parser.add_argument("--tiny", action="store_true", help="small sizes, to check that it works")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the large sizes")
    parser.add_argument("--repeats", type=int, default=3)
    anyio.run(main, parser.parse_args())
