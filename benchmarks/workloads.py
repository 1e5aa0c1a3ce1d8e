"""What the model and the tools do in each workload, and how long that must take at the least."""

import json
import math
import random
from dataclasses import dataclass, field, replace

MODEL = "claude-sonnet-5-6"
MAX_TOKENS = 8192
DELTA_SIZE = 16
WIRES = ("plain", "tls", "gzip", "link")
LINK_MBIT = 50
STRAGGLER_RESULT = "The straggler is done."


def _option(default, help):
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class Shape:
    """A conversation is `rounds` replies with calls, then one with text alone."""

    rounds: int = _option(1, "replies with calls in a conversation")
    calls: int = _option(1, "calls in a reply")
    text_deltas: int = _option(10, "text deltas in a reply")
    prompt_bytes: int = _option(1, "size of a document in the prompt")
    input_bytes: int = _option(120, "size of a call's input")
    result_bytes: int = _option(500, "size of a call's result")
    first_token: float = _option(0.0, "seconds to a reply's first token")
    delta_delay: float = _option(0.0, "seconds before each delta")
    tool_time: float = _option(0.0, "median seconds that a call takes")
    tool_sigma: float = _option(0.7, "sigma of the log-normal call times")
    conversations: int = _option(1, "conversations at once")
    start_within: float = _option(0.0, "seconds over which the conversations' starts are spread")
    straggler: float = _option(0.0, "seconds that one more call, in the first reply, takes")
    wire: str = _option(
        "plain", "plain HTTP; TLS, one event a write; that gzipped; or over a slow link"
    )

    @property
    def instant(self):
        return not (self.first_token or self.delta_delay or self.tool_time)

    def inputs(self, conversation, round):
        """The calls of one reply. Their times are seeded, so every contender meets the same ones."""
        draw = (
            random.Random(f"{conversation}/{round}").lognormvariate
            if self.tool_time
            else lambda *_: 0.0
        )
        for _ in range(self.calls):
            input = {
                "seconds": int(self.tool_time * draw(0, self.tool_sigma) * 1e4) / 1e4,
                "size": self.result_bytes,
            }
            yield {**input, "note": filler(self.input_bytes - _size({**input, "note": ""}))}

    def ideal(self, conversation, round, *, early=True, overlap=True):
        """The critical path of a round, if calls may start while the reply streams, and may overlap."""
        ready = self.first_token + self.text_deltas * self.delta_delay
        calls = []
        for input in self.inputs(conversation, round):
            ready += math.ceil(_size(input) / DELTA_SIZE) * self.delta_delay
            calls.append((ready, input["seconds"]))
        end = 0.0
        for whole_at, seconds in calls:
            start = max(whole_at if early else ready, 0.0 if overlap else end)
            end = max(end, start + seconds)
        return end

    def ideals(self, **schedule):
        return [
            self.ideal(c, r, **schedule)
            for c in range(self.conversations)
            for r in range(self.rounds)
        ]

    def critical_path(self):
        """The seconds that the first conversation needs, if no round waits for the straggler."""
        text = self.first_token + self.text_deltas * self.delta_delay
        rounds = sum(self.ideal(0, round) for round in range(self.rounds))
        return max(rounds, text + self.straggler) + text

    def tiny(self):
        return replace(
            self,
            rounds=min(self.rounds, 2),
            calls=min(self.calls, 3),
            input_bytes=min(self.input_bytes, 1000),
            prompt_bytes=min(self.prompt_bytes, 50_000),
            conversations=min(self.conversations, 3),
            first_token=self.first_token / 100,
            delta_delay=self.delta_delay / 100,
            tool_time=self.tool_time / 100,
            start_within=self.start_within / 100,
            straggler=self.straggler / 100,
        )


@dataclass(frozen=True)
class Setup:
    """How a contender is used."""

    loop: str = "asyncio"
    # "default" is fanloop's own, and the SDK on aiohttp for the rest.
    client: str = "default"  # Or "tenant", "aiohttp", "httpx2", "middleware".
    events: bool = True
    early: bool = True
    sync: bool = False
    tools: int = 1
    logs: bool = False
    thread: bool | None = None  # None leaves each contender to its default.


LIVE = Shape(
    rounds=3,
    calls=4,
    text_deltas=60,
    first_token=0.3,
    delta_delay=0.025,
    tool_time=0.2,
    conversations=200,
    start_within=1,
    wire="tls",
)
WORKLOADS = {
    "live": LIVE,
    "live-gzip": replace(LIVE, wire="gzip"),
    "small": Shape(),
    "round": Shape(rounds=10, calls=8, text_deltas=60),
    "wide": Shape(rounds=3, calls=128),
    "long": Shape(rounds=200, calls=4, result_bytes=2000),
    "bigarg": Shape(input_bytes=200_000),
    "paced": Shape(rounds=4, calls=8, first_token=0.3, delta_delay=0.015, tool_time=0.3),
    "swarm": Shape(
        rounds=3,
        calls=4,
        text_deltas=20,
        first_token=0.3,
        delta_delay=0.025,
        tool_time=0.2,
        conversations=400,
    ),
    "straggler": Shape(rounds=10, first_token=0.5, tool_time=0.5, tool_sigma=0, straggler=10),
}

UPLOADS = [Shape(rounds=10, calls=calls, prompt_bytes=1_000_000, wire="link") for calls in (4, 12)]
"""A long history on a slow link. Rounds of many calls make fanloop begin a new thread."""

TENFOLD = {
    "small": "rounds",
    "round": "rounds",
    "wide": "calls",
    "long": "result_bytes",
    "bigarg": "input_bytes",
    "paced": "conversations",
    "swarm": "conversations",
}
"""What is multiplied to make each workload ten times its size."""

WIDTH = {
    "`stream`, asyncio": Setup(),
    "`run`": Setup(events=False),
    "uvloop": Setup(loop="uvloop"),
    "trio": Setup(loop="trio"),
    "sync tools": Setup(sync=True),
    "tools with side effects": Setup(early=False),
    "`fanloop.Client`, one for each conversation": Setup(client="tenant"),
    "a user's SDK client, aiohttp": Setup(client="aiohttp"),
    "a user's SDK client, httpx2": Setup(client="httpx2"),
    "the `create()` path (SDK middleware)": Setup(client="middleware"),
    "structlog, JSON renderer": Setup(logs=True),
    "200 tools": Setup(tools=200),
}


def filler(size):
    return ("lorem ipsum " * (size // 12 + 1))[: max(size, 0)]


def percentile(values, share):
    """By nearest rank, so that the figure is one that was measured."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def _size(input):
    return len(json.dumps(input, separators=(",", ":")))
