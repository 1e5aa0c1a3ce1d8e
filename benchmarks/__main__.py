"""Measure fanloop beside its peers, against a scripted model in a process of its own.

With no parts named, every part runs, and its tables in docs/benchmarks.md are rewritten as soon as
it is done. Any other run writes to a temporary folder, or to --out. `python -m benchmarks.all` runs
the other benchmarks too. To time your own agent, see `fanloop bench --help`.
"""

import argparse
import datetime
import json
import math
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path

import fanloop

from . import report
from .contenders import CONTENDERS, HEADLINE
from .rig import ON_DEMAND, ROOT, Rig, peers_python
from .suite import Suite
from .workloads import WIRES, WORKLOADS, Shape

PARTS = [*WORKLOADS, "capacity", "threads", "width", "growth", "startup", "profile"]


def at_least(least, kind):
    def parse(text):
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return value

    parse.__name__ = kind.__name__
    return parse


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=["all", *CONTENDERS],
        metavar="NAME",
        help=f"all, or some of: {', '.join(CONTENDERS)}. Default: all, or {', '.join(HEADLINE)} when parts are named",
    )
    parser.add_argument(
        "--repeats",
        type=at_least(1, int),
        help="runs of each contender (default: 1 to 7, by its speed)",
    )
    parser.add_argument(
        "--limit", type=at_least(1, int), default=60, help="seconds after which a run is given up"
    )
    parser.add_argument(
        "--tiny", action="store_true", help="shrink everything, to check that the suite works"
    )
    parser.add_argument("--out", type=Path, help="folder for the JSON, the tables and the plots")
    shape = parser.add_argument_group(
        "shape", "Change the workloads named, or what `profile` and `capacity` run."
    )
    for field in fields(Shape):
        if field.type is str:
            values = {"choices": WIRES}
        else:
            values = {"type": at_least(1 if field.type is int else 0, field.type), "metavar": "N"}
        name = field.name.replace("_", "-")
        shape.add_argument(f"--{name}", help=field.metadata["help"], **values)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {', '.join(unknown)}: choose from {', '.join(PARTS)}")
    options.changes = {
        f.name: value for f in fields(Shape) if (value := getattr(options, f.name)) is not None
    }
    if options.changes and (
        not options.parts or {"threads", "width", "growth", "startup"} & set(options.parts)
    ):
        parser.error("to change a shape, name what to start from: a workload, profile or capacity")
    return options


def describe_machine(command, with_peers):
    versions = {"fanloop": fanloop.__version__} | {
        name: version(name) for name in ("anthropic", "aiohttp", "anyio", "pycurl", "pydantic")
    }
    if with_peers:
        listing = [
            peers_python(),
            "-m",
            "pip",
            "list",
            "--format=json",
            "--disable-pip-version-check",
        ]
        wanted = {name.partition("[")[0] for name in ON_DEMAND} - {"matplotlib", "py-spy"}
        installed = json.loads(subprocess.check_output(listing))
        versions |= {each["name"]: each["version"] for each in installed if each["name"] in wanted}
    cpus = Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    return {
        "command": command,
        "date": datetime.date.today().isoformat(),
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}",
        "load": os.getloadavg()[0],
        "python": platform.python_version(),
        "versions": versions,
    }


def measure(suite, parts, changes):
    """Yields the name and the figures of each section, as it is done."""
    workloads = {}
    if shapes := {name: replace(WORKLOADS[name], **changes) for name in parts if name in WORKLOADS}:
        workloads = suite.workloads(shapes)
        yield "workloads", workloads
    if "capacity" in parts:
        yield "capacity", suite.capacity(replace(WORKLOADS["live"], **{"rounds": 1, **changes}))
    if "threads" in parts:
        yield "threads", suite.threads()
    if "width" in parts:
        yield "width", suite.width()
    if "growth" in parts:
        yield "growth", suite.growth(workloads)
    if "startup" in parts:
        yield "startup", suite.startup()
    if "profile" in parts:
        shapes = {"round": WORKLOADS["round"], "live": replace(WORKLOADS["live"], rounds=2)}
        shares = {name: suite.profile(replace(shape, **changes)) for name, shape in shapes.items()}
        yield "profile", shares


def publish(out, data, name):
    """Save all figures so far, and write and print the section that has just been added."""
    (out / "benchmarks.json").write_text(json.dumps(data) + "\n")
    section = getattr(report, name)(data[name])
    report.publish(
        out / "benchmarks.md", {"machine": report.machine(data["machine"]), name: section}
    )
    print(f"\n{section}\n", flush=True)


def draw_plots(out):
    command = [peers_python(), "-m", f"{__package__}.plots", out / "benchmarks.json", out / "img"]
    subprocess.run(command, cwd=ROOT, check=True)


def main():
    options = parse_arguments()
    whole = not options.parts
    parts = options.parts or PARTS
    chosen = options.contenders or (["all"] if whole else HEADLINE)
    names = [name for name in CONTENDERS if name in chosen or "all" in chosen]
    with_peers = any(CONTENDERS[name].on_demand for name in names)
    standard = whole and not (options.tiny or options.changes or options.contenders)
    command = shlex.join(["python", "-m", "benchmarks", *([] if standard else sys.argv[1:])])
    out = (
        options.out or (ROOT / "docs" if standard else Path(tempfile.mkdtemp(prefix="benchmarks-")))
    ).resolve()
    out.mkdir(parents=True, exist_ok=True)

    data = {"machine": describe_machine(command, with_peers)}
    print(report.machine(data["machine"]), flush=True)
    with Rig(strict=options.tiny) as rig:
        suite = Suite(
            rig,
            names,
            options.repeats or (1 if options.tiny else None),
            options.limit,
            options.tiny,
        )
        for name, figures in measure(suite, parts, options.changes):
            data[name] = figures
            publish(out, data, name)
            if name == "workloads" and whole and with_peers:
                draw_plots(out)

    has_usual_sizes = not (options.changes or options.tiny)
    if "workloads" in data and has_usual_sizes and set(HEADLINE) <= set(names):
        print(report.targets(data))
    if "profile" in options.parts:
        print("\n" + report.functions(data["profile"]))
    print(f"\nWritten to {out}")
    if rig.failures:
        sys.exit(f"{rig.failures} runs failed; their errors are above")


if __name__ == "__main__":
    main()
