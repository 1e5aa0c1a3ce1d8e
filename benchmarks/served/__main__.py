"""`live` behind uvicorn, with a reader for each turn. A figure is the service's CPU a round.

The variants take turns, lap after lap, so that none takes a core from another. It needs Linux.
"""

import argparse
import gc
import statistics
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import report
from ..rig import Rig
from ..workloads import LIVE
from . import QUICK, REPEATED, VARIANTS, heat, profile
from .heat import Entrant

# Each column's title, and its cell from an entrant's figures.
COLUMNS = {
    "CPU a round, ms": "{cpu}",
    "The loop's CPU over it": "{lead}",
    "kB a conversation": "{conversation_kb:.0f}",
    "p99 over the ideal": "{p99_ratio:.2f}x",
    "First token, ms": "{first_ms:.1f}",
    "Text is late: median, ms": "{late_p50_ms:,.1f}",
    "p99": "{late_p99_ms:,.1f}",
    "worst": "{late_worst_ms:,.0f}",
    "Text events": "{text_events:.0f}",
    "Busy": "{busy:.0%}",
}


def summary(runs, loop_runs):
    """The median of each figure, but the worst of the worst."""
    figures = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    figures["late_worst_ms"] = max(run["late_worst_ms"] for run in runs)
    figures["cpu"] = report.cell(runs, "cpu_ms")
    # Within a lap, since the machine's speed drifts from one to the next.
    laps = zip(loop_runs, runs, strict=False)
    leads = [{"lead": loop["cpu_ms"] / run["cpu_ms"]} for loop, run in laps]
    figures["lead"] = report.cell(leads, "lead")
    return figures


def section(title, summaries):
    """`summaries` has the figures of each entrant, by its label."""
    rows = [
        [label, *(cell.format(**figures) for cell in COLUMNS.values())]
        for label, figures in summaries.items()
    ]
    queued = max(figures["queued"] for figures in summaries.values())
    return (
        f"{report.table([title, *COLUMNS], rows)}\n\n"
        f"No service waited for a core more than {queued:.0%} of the time."
    )


def plan(options):
    """The heats, each a list of entrants."""
    names = dict.fromkeys(options.variants or (QUICK if options.quick else VARIANTS))
    heats = [[Entrant(name)] for name in names]
    for entrants in heats:
        if options.against and entrants[0].variant.module == "ours":
            entrants.append(Entrant(entrants[0].name, options.against.resolve()))
    if options.quick or options.tiny:
        return [[entrant for entrants in heats for entrant in entrants]]
    laps = [heats]
    for _ in range(options.repeats - 1):
        # Backwards in every other lap, so that a drift in speed favours no variant.
        laps.append([entrants for entrants in laps[-1][::-1] if entrants[0].name in REPEATED])
    return [entrants for lap in laps for entrants in lap]


def parse_options():
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    add = parser.add_argument
    add("variants", nargs="*", metavar="VARIANT", help=", ".join(VARIANTS))
    add("--quick", action="store_true", help="all at once, sharing the conversations: about 15 s")
    add("--tiny", action="store_true", help="only check that it runs")
    add("--repeats", type=int, default=3, help=f"of {', '.join(REPEATED)}")
    add("--conversations", type=int, help="for each variant")
    add("--against", type=Path, metavar="PATH", help="a checkout whose fanloop runs beside this")
    add("--profile", action="store_true", help="sample each service with py-spy")
    options = parser.parse_args()
    if unknown := set(options.variants) - set(VARIANTS):
        parser.error(f"unknown variant {', '.join(unknown)}: choose from {', '.join(VARIANTS)}")
    if options.against and not (options.against / "runtime" / "fanloop").is_dir():
        parser.error(f"{options.against} is no checkout of fanloop: it has no runtime/fanloop")
    if options.repeats < 1 or (options.conversations is not None and options.conversations < 1):
        parser.error("--repeats and --conversations must be at least 1")
    return options


def main():
    options = parse_options()
    around = nullcontext
    if options.profile:
        around = partial(profile.recording, Path(tempfile.mkdtemp(prefix="served-")))
    heats = plan(options)
    # Those that run at once share the load, or the machine could not keep up with them.
    share = LIVE.conversations // max(map(len, heats))
    shape = replace(LIVE, conversations=options.conversations or share)
    shape = shape.tiny() if options.tiny else shape
    results = defaultdict(list)
    gc.disable()  # A collection among the readers would count as a variant's delay.
    with Rig(strict=False) as rig:
        for entrants in heats:
            for entrant, figures in heat.run(rig, entrants, shape, around).items():
                results[entrant].append(figures)
                rig.progress("served", entrant.key, f"{figures['cpu_ms']:8.2f} ms CPU a round")
            gc.collect()
    loop_runs = results.get(Entrant("handwritten"), [])
    summaries = {entrant.label: summary(runs, loop_runs) for entrant, runs in results.items()}
    print(section(f"{shape.conversations:,} conversations", summaries))


if __name__ == "__main__":
    main()
