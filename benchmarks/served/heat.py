"""A heat: some variants at the same time, each in a new process, checked to have done the whole job."""

import asyncio
import json
import sys
import urllib.request
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import uvloop

from ..rig import peers_python
from ..trial import WARM_UP, server_report
from ..workloads import percentile
from . import VARIANTS
from .readers import read_turns

LIMIT = 300  # seconds, after which a heat counts as hung
SETTLING = 0.3  # seconds after the last response, so that what a service has put off still counts


@dataclass(frozen=True)
class Entrant:
    """A variant, perhaps on another checkout's fanloop."""

    name: str
    tree: Path | None = None

    @property
    def variant(self):
        return VARIANTS[self.name]

    @property
    def key(self):
        return self.name + ("-against" if self.tree else "")

    @property
    def label(self):
        return self.variant.label + (f", in {self.tree.name}" if self.tree else "")


class Service:
    """Owns an entrant's process."""

    def __init__(self, rig, entrant):
        self.rig = rig
        self.entrant = entrant
        variables = {
            "ANTHROPIC_BASE_URL": rig.env["BENCHMARK_TLS_URL"],
            "SSL_CERT_FILE": rig.env["BENCHMARK_AUTHORITY"],
        }
        if entrant.tree:
            variables["PYTHONPATH"] = str(entrant.tree / "runtime")
        python = peers_python() if entrant.variant.on_demand else sys.executable
        self.process = rig.start(python, "served.host", entrant.name, **variables)

    async def warm_up(self):
        self.port = int(await asyncio.to_thread(self.rig.read, self.process))
        trial, readers = await read_turns(self.port, WARM_UP, agui=self.entrant.variant.agui)
        readers[0].checked(WARM_UP, self.entrant.variant.ending)
        self.report(trial)
        self.before = await self.usage("start")

    async def run(self, shape, delay):
        agui = self.entrant.variant.agui
        self.trial, self.readers = await read_turns(self.port, shape, agui=agui, delay=delay)
        await asyncio.sleep(SETTLING)
        self.after = await self.usage("end")

    async def usage(self, moment):
        print(moment, file=self.process.stdin)
        return json.loads(await asyncio.to_thread(self.rig.read, self.process))

    def report(self, trial):
        return server_report(trial, self.rig.env["BENCHMARK_PLAIN_URL"])

    def check_store(self, shape):
        fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        for reader in self.readers:
            with fetch(f"http://127.0.0.1:{self.port}/chats/{reader.id}") as response:
                replies = json.load(response)
            if replies != shape.rounds + 1:
                raise RuntimeError(
                    f"{self.entrant.name} stored {replies} of {shape.rounds + 1} replies"
                )

    def stop(self):
        self.process.stdin.close()
        self.process.wait()

    def figures(self, shape):
        used = {key: self.after[key] - self.before[key] for key in self.after}
        responses = [each.checked(shape, self.entrant.variant.ending) for each in self.readers]
        arrivals = [response.delta_times for response in responses]
        served = self.report(self.trial)
        rounds = shape.conversations * shape.rounds
        if (len(served["latencies"]), used["calls"]) != (rounds, rounds * shape.calls):
            raise RuntimeError(
                f"{self.entrant.name} ran {len(served['latencies'])} of {rounds} rounds "
                f"and {used['calls']} of {rounds * shape.calls} calls"
            )
        late = [
            arrived - written
            for number, times in enumerate(arrivals)
            for written, arrived in zip(served["text_times"][str(number)], times, strict=True)
        ]
        first = [times[0] - each.began for each, times in zip(self.readers, arrivals, strict=True)]
        requests = rounds + shape.conversations
        memory = self.after["peak"] - self.before["resident"]
        return {
            "cpu_ms": 1e3 * used["cpu"] / requests,
            "conversation_kb": memory / 1e3 / shape.conversations,
            "text_events": sum(response.text_events for response in responses) / requests,
            "p99_ratio": percentile(served["latencies"], 0.99) / percentile(shape.ideals(), 0.99),
            "first_ms": 1e3 * (percentile(first, 0.5) - shape.first_token - shape.delta_delay),
            "late_p50_ms": 1e3 * percentile(late, 0.5),
            "late_p99_ms": 1e3 * percentile(late, 0.99),
            "late_worst_ms": 1e3 * max(late),
            "busy": used["cpu"] / used["wall"],
            "queued": used["queued"] / used["wall"],
        }


def run(rig, entrants, shape, around=nullcontext):
    """Each entrant's figures. `around(service)` is entered while the service is measured."""

    async def race():
        async with asyncio.timeout(LIMIT):
            await asyncio.gather(*(service.warm_up() for service in services))
            # Out of step, so that no variant always comes behind another.
            step = shape.start_within / shape.conversations / len(services)
            with ExitStack() as stack:
                for service in services:
                    stack.enter_context(around(service))
                await asyncio.gather(*(s.run(shape, n * step) for n, s in enumerate(services)))

    services = [Service(rig, entrant) for entrant in entrants]
    uvloop.run(race())
    for service in services:
        if service.entrant.variant.stores:
            service.check_store(shape)
        service.stop()
    return {service.entrant: service.figures(shape) for service in services}
