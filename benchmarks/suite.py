"""What is measured, how often, and in what order. Each function returns plain data, with every run in it."""

import math
from dataclasses import asdict, dataclass, replace

from .contenders import CONTENDERS, HEADLINE
from .rig import compile_bytecode
from .workloads import TENFOLD, UPLOADS, WIDTH, WORKLOADS, Setup, percentile

CLOSEST = ("fanloop", "handwritten")
"""The pair whose ratio on `live` is the headline. They get more of the time."""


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
            if "cpu_ms" not in runs[name][-1]:
                return False
            if repeats:
                return True
            if not shape.instant:
                return shape.wire == "tls" and name in CLOSEST
            return sum(run["took_s"] for run in runs[name]) < (2.5 if name in HEADLINE else 1)

        self.rig.prepare(names)
        for _ in range(repeats or (5 if shape.instant else 2)):
            for group in [names] if together else [[name] for name in names]:
                options = {"setup": setup, "seconds": seconds, "limit": limit or self.limit}
                for name, result in self.rig.trials(title, group, shape, **options).items():
                    runs[name].append(result)
            names = list(filter(runs_again, names))
        ideals = shape.ideals()
        ideal = {"p50_ms": 1e3 * percentile(ideals, 0.5), "p99_ms": 1e3 * percentile(ideals, 0.99)}
        return {"shape": asdict(shape), "ideal": ideal, "runs": runs}

    def workloads(self, shapes):
        # The frameworks would take a minute each on `swarm`, and `live` shows them under load.
        quick = [name for name in self.names if not CONTENDERS[name].on_demand] or self.names
        return {
            name: self.compare(name, quick if name == "swarm" else self.names, shape)
            for name, shape in shapes.items()
        }

    def width(self):
        pair = ["fanloop", "sdk-fastest"]
        shape, repeats = WORKLOADS["round"], self.repeats or 3
        return {
            label: self.compare(label, pair, shape, setup=setup, repeats=repeats)
            for label, setup in WIDTH.items()
        }

    def threads(self):
        figures = []
        for shape in UPLOADS:
            for thread in (True, False):
                measured = self.compare(
                    f"{shape.calls} calls, thread={thread}",
                    ["fanloop", "sdk-fastest"],
                    shape,
                    setup=Setup(thread=thread),
                    repeats=self.repeats or 2,
                )
                figures.append({"thread": thread, **measured})
        return figures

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
        compile_bytecode()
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
        count = contender.capacity
        most = 5 if name in CLOSEST else 2 if name == "floor" else 3
        while len(probes) < (1 if self.tiny else most) and held < count < lost:
            sized = self.sized(replace(shape, conversations=count))
            own = sized.ideals(early=contender.early, overlap=contender.overlap)
            limit = self.limit if self.tiny else math.ceil(shape.rounds * max(own)) + 8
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
