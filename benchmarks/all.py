"""Run the benchmarks one after another, and rewrite each one's tables in docs/benchmarks.md.

A part is published as soon as it is done. One that fails leaves its tables as they were, and the
rest still run. A part that needs PostgreSQL runs under .ci/services, unless the variable by which it
finds a test server or the server's programs is set.
"""

import argparse
import datetime
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import report
from .rig import ROOT

PARTS = [
    "served",
    "suite",
    "metered",
    "metered_peers",
    "metered_live",
    "soak",
    "crash",
    "stores",
    "features",
    "service",
    "interfaces",
    "runs",
    "queues",
    "listing",
    "sandbox",
    "undo",
]
POSTGRES_VARIABLES = {
    "crash": "FANLOOP_TEST_POSTGRES_BIN",
    "stores": "FANLOOP_TEST_POSTGRES",
    "runs": "FANLOOP_TEST_POSTGRES",
    "queues": "FANLOOP_TEST_POSTGRES",
    "listing": "FANLOOP_TEST_POSTGRES",
}
WITH_SERVICES = ["bash", "-c", 'source .ci/services >&2 && trap stop_services EXIT && "$@"', "-"]


def run_part(part, out, options):
    """Whether it succeeded. The suite publishes its own tables, and the others print theirs."""
    if part == "suite":
        command = [sys.executable, "-m", __package__, "--out", out, *options]
        return subprocess.run(command, cwd=ROOT).returncode == 0
    command = [sys.executable, "-m", f"{__package__}.{part}", *options]
    if part in POSTGRES_VARIABLES and not os.getenv(POSTGRES_VARIABLES[part]):
        command = [*WITH_SERVICES, *command]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout, flush=True)
    if done.returncode == 0:
        source = f"Measured with `python -m {__package__}.{part}` on {datetime.date.today()}."
        report.publish(out / "benchmarks.md", {part: f"{source}\n\n{done.stdout.strip()}"})
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}.all", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--tiny", action="store_true", help="only check that they work")
    parser.add_argument("--out", type=Path, help="by default docs/, or with --tiny a new folder")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {', '.join(unknown)}: choose from {', '.join(PARTS)}")
    out = options.out or (tempfile.mkdtemp(prefix="benchmarks-") if options.tiny else ROOT / "docs")
    out = Path(out).resolve()
    out.mkdir(parents=True, exist_ok=True)

    failed = []
    for part in options.parts or PARTS:
        began = time.monotonic()
        if not run_part(part, out, ["--tiny"] if options.tiny else []):
            failed.append(part)
        print(f"{part} took {time.monotonic() - began:.0f} s\n", flush=True)
    print(f"Written to {out}")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
