"""The scripted model, in a process of its own. It prints its URL, and serves until its input closes.

A prompt names its trial, conversation and shape. Rounds are timed here, from one request of a conversation to the next,
so that one clock serves every contender.
"""

import gc
import json
import sys
import time
from dataclasses import dataclass, field
from itertools import pairwise

import anyio

from fanloop.testing import Reply, ScriptedModel, call

from .workloads import DELTA_SIZE, Shape, filler


@dataclass
class Trial:
    shape: Shape
    cpu: float = field(default_factory=time.process_time)
    start: float = field(default_factory=time.perf_counter)
    arrivals: dict = field(default_factory=dict)


trials = {}


def respond(body):
    now = time.perf_counter()
    messages = body["messages"]
    prompt = messages[0]["content"]
    prompt = json.loads(prompt if isinstance(prompt, str) else prompt[0]["text"])
    if "report" in prompt:
        return Reply(json.dumps(report(trials.pop(prompt["report"]))), delta_size=sys.maxsize)
    if prompt["trial"] not in trials:
        trials[prompt["trial"]] = Trial(Shape(**prompt["shape"]))
    trial = trials[prompt["trial"]]
    shape, arrivals = (
        trial.shape,
        trial.arrivals.setdefault((prompt["lap"], prompt["conversation"]), []),
    )
    round = len(arrivals)
    arrivals.append(now)

    if not body.get("stream") or len(messages) != 2 * round + 1:
        raise ValueError(f"request {round + 1} does not stream, or has {len(messages)} messages")
    if round:
        results = [block for block in messages[-1]["content"] if not block.get("is_error")]
        if len(results) != shape.calls:
            raise ValueError(
                f"{len(results)} good results for {shape.calls} calls: {str(messages[-1])[:300]}"
            )
    inputs = shape.inputs(prompt["conversation"], round) if round < shape.rounds else ()
    return Reply(
        filler(shape.text_deltas * DELTA_SIZE),
        *(call("work", **input) for input in inputs),
        first_token=shape.first_token,
        delta_delay=shape.delta_delay,
        delta_size=DELTA_SIZE,
        # Otherwise the largest workloads would set off a contender's compaction, which is another job.
        usage={"input_tokens": 1000},
    )


def report(trial):
    return {
        "latencies": [b - a for times in trial.arrivals.values() for a, b in pairwise(times)],
        "server_load": (time.process_time() - trial.cpu) / (time.perf_counter() - trial.start),
    }


async def main():
    async with ScriptedModel(
        respond=respond, record=False, strict="--strict" in sys.argv
    ).serve() as url:
        print(url, flush=True)
        await anyio.to_thread.run_sync(sys.stdin.read)


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(200_000)  # A collection in the server would count as the contender's latency.
    anyio.run(main, backend_options={"use_uvloop": True})
