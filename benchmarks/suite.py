"""What is measured, how often, and in what order. Each function returns plain data, with every run in it."""

import math
from dataclasses import asdict, dataclass, replace

from .contenders import CONTENDERS, HEADLINE, PEERS
from .workloads import TENFOLD, WIDTH, WORKLOADS, percentile


@dataclass
class Suite:
    rig: object
    names: list
    repeats: int | None
    limit: int
    tiny: bool = False

    def sized(self, shape):
        return shape.tiny() if self.tiny else shape

    def compare(self, title, names, shape, *, setup=None, repeats=None, limit=None):
        """Interleaved runs, so that a change in the machine's speed meets every contender alike."""
        shape, names = self.sized(shape), [name for name in names if name in self.names]
        runs = {name: [] for name in names}
        is_slow = shape.delta_delay >= 0.01 or shape.straggler
        # A few paced conversations leave the machine idle, so the contenders can wait at the same time.
        together = not shape.instant and shape.conversations <= 10 and is_slow
        seconds = 0.3 if shape.instant and not self.tiny else 0
        repeats = repeats or self.repeats

        def runs_again(name):
            """By default a slow contender gets fewer runs, and those that the targets name get more."""
            budget = (4 if shape.instant else 16) / (1 if name in HEADLINE else 3)
            return "cpu_ms" in runs[name][-1] and (
                repeats or together or sum(r["took_s"] for r in runs[name]) < budget
            )

        self.rig.prepare(names)
        for _ in range(repeats or (2 if together else 7 if shape.instant else 3)):
            for group in [names] if together else [[name] for name in names]:
                options = {"setup": setup, "seconds": seconds, "limit": limit or self.limit}
                for name, result in self.rig.trials(title, group, shape, **options).items():
                    runs[name].append(result)
            names = list(filter(runs_again, names))
        ideals = shape.ideals()
        ideal = {"p50_ms": 1e3 * percentile(ideals, 0.5), "p99_ms": 1e3 * percentile(ideals, 0.99)}
        return {"shape": asdict(shape), "ideal": ideal, "runs": runs}

    def workloads(self, shapes):
        return {name: self.compare(name, self.names, shape) for name, shape in shapes.items()}

    def width(self):
        pair = ["fanloop", "sdk-fastest"]
        shape, repeats = WORKLOADS["round"], self.repeats or 3
        return {
            label: self.compare(label, pair, shape, setup=setup, repeats=repeats)
            for label, setup in WIDTH.items()
        }

    def growth(self, base):
        """Each workload at ten times its size. `base` has those already measured at their own."""
        figures = {}
        for name, field in TENFOLD.items():
            shape = WORKLOADS[name]
            names = ["fanloop", "sdk-fastest"] if shape.instant else ["fanloop"]
            larger = replace(shape, **{field: 10 * getattr(shape, field)})
            options = {"limit": 10} if shape.instant else {"repeats": 1, "limit": 90}
            figures[name] = {
                "base": base.get(name) or self.compare(name, names, shape),
                "tenfold": self.compare(f"{name} x10", names, larger, **options),
            }
        return figures

    def startup(self):
        names = [name for name in self.names if name not in ("sdk", "handwritten", "floor")]
        runs = [{name: self.rig.startup(name) for name in names} for _ in range(self.repeats or 2)]
        return {name: [run[name] for run in runs] for name in names}

    def profile(self, shape):
        shape, seconds = self.sized(shape), 0.1 if self.tiny else 5
        options = {"limit": self.limit, "seconds": seconds, "profile": True}
        return self.rig.trials("profile", ["fanloop"], shape, **options)["fanloop"]

    def capacity(self, shape):
        self.rig.prepare(self.names)
        return {name: self._search(name, shape) for name in self.names}

    def _search(self, name, shape):
        """Bracket and bisect the most conversations whose p99 stays within 5% of the contender's own schedule."""
        contender, probes = CONTENDERS[name], []
        held, lost = 0, math.inf
        count, most = (
            (800, 5) if name not in PEERS else (40, 4) if contender.on_demand else (200, 4)
        )
        while len(probes) < (1 if self.tiny else most) and held < count < lost:
            sized = self.sized(replace(shape, conversations=count))
            own = sized.ideals(early=contender.early, overlap=contender.overlap)
            limit = self.limit if self.tiny else math.ceil(shape.rounds * max(own)) + 5
            probe = self.rig.trials(f"{count} conversations", [name], sized, limit=limit)[name]
            probe["conversations"] = sized.conversations
            probe["own_p99_ms"] = 1e3 * percentile(own, 0.99)
            probe["ideal_p99_ms"] = 1e3 * percentile(sized.ideals(), 0.99)
            probe["held"] = probe.get("p99_ms", math.inf) <= 1.05 * probe["own_p99_ms"]
            probes.append(probe)
            held, lost = (count, lost) if probe["held"] else (held, count)
            count = (
                2 * held
                if lost == math.inf
                else round(math.sqrt(held * lost))
                if held
                else lost // 2
            )
        return probes
