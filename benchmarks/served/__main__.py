"""`live` behind uvicorn, with a reader for each turn. A figure is the service's CPU a round."""

import argparse
import gc
from dataclasses import replace
from pathlib import Path

from ..rig import Rig
from ..workloads import LIVE
from . import VARIANTS, heat
from .heat import Entrant

QUICK = ["sse", "sse-runs", "handwritten"]


def table(results):
    loop = results.get(Entrant("handwritten"))
    yield "| | CPU a round | The loop's over it | Memory | p99 over ideal | First token | Text late: median, p99, worst | Busy | Queued |"
    yield "|---" + "|--:" * 8 + "|"
    for entrant, figures in results.items():
        ratio = f"{loop['cpu_ms'] / figures['cpu_ms']:.2f}x" if loop else ""
        yield (
            "| {label} | {cpu_ms:.2f} ms | {ratio} | {conversation_kb:.0f} kB | {p99_ratio:.2f}x "
            "| {first_ms:.0f} ms | {late_p50_ms:.1f}, {late_p99_ms:.0f}, {late_worst_ms:.0f} ms "
            "| {busy:.0%} | {queued:.0%} |"
        ).format(label=entrant.label, ratio=ratio, **figures)


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("variants", nargs="*", metavar="VARIANT", help=", ".join(VARIANTS))
    parser.add_argument("--quick", action="store_true", help="one heat, of about 15 s")
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    parser.add_argument("--conversations", type=int, help="for each variant")
    parser.add_argument(
        "--against", type=Path, metavar="PATH", help="a checkout whose fanloop runs beside this one"
    )
    options = parser.parse_args()
    if unknown := set(options.variants) - set(VARIANTS):
        parser.error(f"unknown variant {', '.join(unknown)}: choose from {', '.join(VARIANTS)}")
    if options.against and not (options.against / "runtime" / "fanloop").is_dir():
        parser.error(f"{options.against} is no checkout of fanloop: it has no runtime/fanloop")
    entrants = [
        Entrant(name) for name in options.variants or (QUICK if options.quick else VARIANTS)
    ]
    if options.against:
        tree = options.against.resolve()
        entrants += [Entrant(e.name, tree) for e in entrants if e.variant.module == "ours"]
    shape = replace(
        LIVE, conversations=options.conversations or LIVE.conversations // len(entrants)
    )
    gc.disable()  # A collection among the readers would count as a variant's delay.
    with Rig(strict=False) as rig:
        results = heat.run(rig, entrants, shape.tiny() if options.tiny else shape)
    print(*table(results), sep="\n")


if __name__ == "__main__":
    main()
