"""Turns against a scripted model with the API's rate limits, cache and prices, in virtual time.

Each workload gives the share of turns answered and of requests rejected, and its cost and time over
the ideal. The ideal writes no prefix twice, and always uses the tightest limit.
"""

import argparse
import logging
import math
import random
import sys
import time
from dataclasses import dataclass, field, replace

import anyio
import trio
from trio.testing import MockClock

from fanloop import Agent, RunError
from fanloop.testing import RateLimits, Reply, ScriptedModel, call

from .report import listed, table

MODEL = "claude-sonnet-5-6"
DOLLARS_A_MILLION = {
    "input_tokens": 2,
    "ephemeral_5m_input_tokens": 2.5,
    "ephemeral_1h_input_tokens": 4,
    "cache_read_input_tokens": 0.1,
    "output_tokens": 10,
}
AMPLE = RateLimits(requests=4000, input_tokens=2_000_000, output_tokens=400_000)
TIGHT = RateLimits(requests=400, input_tokens=200_000, output_tokens=40_000)
READINGS = ["count_rejections", "overdraw", "estimate_cached", "per_second"]

TOKENS_A_SECOND = 80
BYTES_A_TOKEN = 4
# The scripted model counts a request's JSON as tokens too. These are the tokens of that JSON around
# the system prompt, around each round, and in the fields that no cache entry covers.
SYSTEM_FRAME, ROUND_FRAME, REQUEST_FRAME = 72, 65, 60


def prefill(uncached_tokens):
    return 0.9 + 0.06 * uncached_tokens / 1000


@dataclass(frozen=True)
class Turn:
    """Rounds of one call each, and then a last reply. Sizes are in tokens, and times in seconds."""

    rounds: int = 10
    start: float = 0
    prompt: int = 10
    output: int = 400
    result: int = 2600
    long_calls: dict = field(default_factory=dict)  # seconds, by the round's number from 1
    settings: dict = field(default_factory=dict)  # for Agent.replace
    is_watched: bool = False  # Somebody waits for the turn, so its own time is reported.

    def call_time(self, round):
        return self.long_calls.get(round, 1)

    def writes(self):
        """The tokens that each request adds to the one before."""
        return [self.prompt] + [self.output + self.result] * self.rounds

    def time_alone(self):
        """With the system prompt in the cache, and no limit."""
        first_tokens = sum(prefill(tokens + REQUEST_FRAME) for tokens in self.writes())
        calls = sum(map(self.call_time, range(1, self.rounds + 1)))
        return first_tokens + calls + (self.rounds + 1) * self.output / TOKENS_A_SECOND


@dataclass(frozen=True)
class Workload:
    """Turns that share a system prompt and a limit. `targets` has the most that a figure may be."""

    turns: list
    limits: RateLimits = TIGHT
    system: int = 10_000
    clients: int = 1
    targets: dict = field(default_factory=dict)

    def possible_turns(self):
        """Those that the limits can ever admit."""
        room = math.inf if self.limits.overdraw else self.limits.input_tokens
        return [turn for turn in self.turns if turn.prompt < room]

    def ideal_totals(self):
        """In the form of `ScriptedModel.totals`."""
        requests = output = 0
        written = self.system
        read = -self.system  # The first request of all writes what the others read.
        for turn in self.possible_turns():
            writes = turn.writes()
            requests += len(writes)
            output += len(writes) * turn.output
            written += sum(writes)
            read += sum(self.system + sum(writes[:index]) for index in range(len(writes)))
        return {
            "requests": requests,
            "input_tokens": requests * REQUEST_FRAME,
            "ephemeral_5m_input_tokens": written,
            "cache_read_input_tokens": read,
            "output_tokens": output,
        }

    def ideal_time(self):
        """Until the last turn could end alone, or the tightest limit has let everything through."""
        totals = self.ideal_totals()
        input = totals["input_tokens"] + totals["ephemeral_5m_input_tokens"]
        return max(
            *(turn.start + turn.time_alone() for turn in self.possible_turns()),
            seconds_to_admit(totals["requests"] / self.limits.requests),
            seconds_to_admit(input / self.limits.input_tokens, self.limits.ramp),
            seconds_to_admit(totals["output_tokens"] / self.limits.output_tokens, self.limits.ramp),
        )


def seconds_to_admit(buckets, ramp=None):
    """For so many buckets' worth. The first is there at the start, and a ramp holds some back."""
    minutes = 0
    while ramp and (allowed := ramp * (minutes + 1)) < min(1, buckets):
        buckets -= allowed
        minutes += 1
    return 60 * (minutes + max(0, buckets - 1))


def dollars(totals):
    return sum(totals.get(kind, 0) * price for kind, price in DOLLARS_A_MILLION.items()) / 1e6


def workloads(size):
    """All of them by name, with `size` times their turns. Those without targets are only reported."""

    def many(count):
        return range(math.ceil(count * size))

    def at_the_limit(rejected, time):
        return {"rejected": rejected, "cost": 1.03, "time": time}

    flood = [Turn() for _ in many(500)]
    urgent = [
        Turn(rounds=3, start=start, settings={"priority": 1}, is_watched=True)
        for start in range(120, max(121, int(Workload(flood).ideal_time())), 120)
    ]
    lesser_flood = [Turn() for _ in many(150)]
    large_tenant = [Turn(settings={"tenant": "large"}) for _ in many(150)]
    small_tenants = [
        Turn(rounds=3, start=30 * (n + 1), settings={"tenant": f"small {n}"}, is_watched=True)
        for n in many(40)
    ]
    uneven = [
        Turn(
            rounds=random.choice([0, 1, 3, 10, 20]),
            start=random.uniform(0, 600 * size),
            prompt=random.choice([10, 10, 10, 5000, 80_000]),
            output=random.choice([100, 400, 1500]),
            result=random.choice([100, 2600, 6000]),
        )
        for _ in many(100)
    ]
    blind = replace(TIGHT, headers=False)
    return {
        "calm": Workload(
            [Turn(start=10 * n) for n in many(20)], AMPLE, targets={"cost": 1.01, "time": 1.01}
        ),
        "siblings": Workload(
            [Turn(rounds=2) for _ in many(50)],
            AMPLE,
            system=20_000,
            targets={"cost": 1.05, "time": 1.15},
        ),
        "slow": Workload(
            [Turn(rounds=12, long_calls={4: 720, 8: 720, 12: 720})], AMPLE, targets={"cost": 1.15}
        ),
        "flood": Workload(flood, targets=at_the_limit(0.02, 1.05)),
        "mixed": Workload(flood + urgent, targets={"cost": 1.03, "time": 1.08, "p90": 1.2}),
        "shared": Workload(flood, clients=4, targets=at_the_limit(0.10, 1.08)),
        "blind": Workload(flood, blind, targets=at_the_limit(0.20, 1.10)),
        "tenants": Workload(large_tenant + small_tenants),
        "wordy": Workload([Turn(rounds=4, output=4000, result=200) for _ in many(100)]),
        "ramp": Workload(lesser_flood, replace(TIGHT, ramp=0.1)),
        "reserved": Workload(
            lesser_flood, replace(blind, output_tokens=400_000, reserve_max_tokens=True)
        ),
        "uneven": Workload([Turn(rounds=0, start=5, prompt=250_000), *uneven]),
        "chatty": Workload(
            [Turn(output=100, result=100) for _ in many(150)], replace(TIGHT, requests=50)
        ),
    }


class Simulation:
    """One run of a workload. It owns the model, and the time that each answered turn took."""

    def __init__(self, workload):
        self.workload = workload
        self.model = ScriptedModel(
            respond=self.respond, rate_limits=workload.limits, prefill=prefill, record=False
        )
        self.answered = []  # each as the turn and its seconds

    def respond(self, body):
        content = body["messages"][0]["content"]
        prompt = content if isinstance(content, str) else content[0]["text"]
        number = int(prompt.partition(":")[0])
        turn = self.workload.turns[number]
        round = len(body["messages"]) // 2 + 1
        calls = [call("work", number=number, round=round)] if round <= turn.rounds else []
        delta_size = TOKENS_A_SECOND * BYTES_A_TOKEN
        deltas = math.ceil(turn.output / TOKENS_A_SECOND) + len(calls)
        return Reply(
            filler(turn.output),
            *calls,
            delta_size=delta_size,
            delta_delay=turn.output / TOKENS_A_SECOND / deltas,
            usage={"output_tokens": turn.output},
        )

    async def work(self, number: int, round: int) -> str:
        """Do a round's work."""
        turn = self.workload.turns[number]
        await anyio.sleep(turn.call_time(round))
        return filler(turn.result - ROUND_FRAME)

    async def agent(self, number):
        """With a key and an address of its own, so that it shares only the model's limits."""
        client = self.model.client(api_key=f"key-{number}", base_url=f"http://{number}.invalid")
        await client.messages.count_tokens(model=MODEL, messages=[])
        system = filler(self.workload.system - SYSTEM_FRAME)
        return Agent(MODEL, system=system, tools=[self.work], tool_timeout=None, client=client)

    async def take(self, number, turn, agent):
        await anyio.sleep(turn.start)
        start = anyio.current_time()
        try:
            result = await agent.run(f"{number}: {filler(turn.prompt)}")
        except RunError:
            return
        if result.text == filler(turn.output):
            self.answered.append((turn, anyio.current_time() - start))

    async def run(self, clock):
        """Gives the seconds until the last turn has ended, or been given up for stuck."""
        # A first request and a first run use threads, for which a jumping clock would not wait.
        agents = [await self.agent(number) for number in range(self.workload.clients)]
        await Agent(MODEL, client=ScriptedModel("Ready.").client()).run("Ready?")
        clock.autojump_threshold = 0

        start = anyio.current_time()
        with anyio.move_on_after(3600 + 20 * self.workload.ideal_time()):
            async with anyio.create_task_group() as tasks:
                for number, turn in enumerate(self.workload.turns):
                    agent = agents[number % len(agents)]
                    agent = agent.replace(**turn.settings) if turn.settings else agent
                    tasks.start_soon(self.take, number, turn, agent)
        return anyio.current_time() - start


def filler(tokens):
    return "word" * tokens


def measure(workload):
    simulation = Simulation(workload)
    clock = MockClock()
    return figures_of(simulation, trio.run(simulation.run, clock, clock=clock))


def overall_figures(workload, totals, answered_turns, seconds):
    """Cost is for each answered turn. `totals` are the model's."""
    answered = answered_turns / len(workload.possible_turns())
    sent = totals["requests"] + totals["refreshes"] + totals["rejected"]
    ideal_cost = answered * dollars(workload.ideal_totals())
    return {
        "answered": answered,
        "rejected": totals["rejected"] / sent,
        "cost": dollars(totals) / ideal_cost if answered else math.inf,
        "time": seconds / workload.ideal_time(),
    }


def figures_of(simulation, seconds):
    """The overall figures, and the `p90` of the watched turns."""
    workload = simulation.workload
    figures = overall_figures(workload, simulation.model.totals, len(simulation.answered), seconds)
    if watched := sum(turn.is_watched for turn in workload.turns):
        slowdowns = [
            took / turn.time_alone() for turn, took in simulation.answered if turn.is_watched
        ]
        slowdowns += [math.inf] * (watched - len(slowdowns))
        figures["p90"] = sorted(slowdowns)[math.ceil(0.9 * watched) - 1]
    return figures


def row(name, figures, targets):
    def cell(key, form):
        target = f" ({targets[key]:{form}})" if key in targets else ""
        return f"{figures[key]:{form}}{target}" if key in figures else ""

    ratios = [cell(key, ".3f") for key in ("cost", "time", "p90")]
    return [f"`{name}`", cell("rejected", ".1%"), *ratios]


def section(results):
    """`results` has the figures and the targets of each workload, by name."""
    unanswered, missed = [], []
    for name, (figures, targets) in results.items():
        if figures["answered"] < 1:
            unanswered.append(f"{figures['answered']:.1%} in `{name}`")
        if any(figures["answered"] < 1 or figures[key] > most for key, most in targets.items()):
            missed.append(f"`{name}`")
    verdicts = [
        f"**The turns answered were {listed(unanswered)}.**"
        if unanswered
        else "Every turn was answered.",
        f"**Targets were missed in {listed(missed)}.**" if missed else "No target was missed.",
    ]
    rows = [row(name, *result) for name, result in results.items()]
    header = ["Workload", "Rejected", "Cost", "Time", "Watched p90"]
    return f"{' '.join(verdicts)}\n\n{table(header, rows)}"


def parse_options():
    names = list(workloads(size=0.01))
    parser = argparse.ArgumentParser(f"python -m {__package__}.metered", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(names))
    parser.add_argument("--size", type=float, default=1, help="a share of each workload's turns")
    parser.add_argument("--tiny", action="store_const", dest="size", const=0.02, help="--size 0.02")
    parser.add_argument("--seed", type=int, default=0, help="of `uneven`, and of random delays")
    for reading in READINGS:
        flag = f"--{reading.replace('_', '-')}"
        parser.add_argument(flag, action="store_true", help=f"RateLimits({reading}=True)")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"unknown workload {', '.join(unknown)}: choose from {', '.join(names)}")
    if options.size <= 0:
        parser.error("--size must be above 0")
    options.names = options.names or names
    return options


def main():
    options = parse_options()
    logging.disable()
    readings = {reading: getattr(options, reading) for reading in READINGS}
    results = {}
    for name in options.names:
        began = time.process_time()
        random.seed(options.seed)
        workload = workloads(options.size)[name]
        figures = measure(replace(workload, limits=replace(workload.limits, **readings)))
        results[name] = figures, workload.targets
        took = f"in {time.process_time() - began:.1f} s of CPU"
        print(*row(name, *results[name]), took, file=sys.stderr)
    print(section(results))


if __name__ == "__main__":
    main()
