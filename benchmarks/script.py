"""What the model says in each trial, and when each request came. Both servers answer from this.

A prompt names its trial, conversation and shape. Rounds are timed here, from one request of a
conversation to the next, so that one clock serves every contender.
"""

import time
from dataclasses import dataclass, field
from itertools import pairwise

from .workloads import STRAGGLER_RESULT, Shape


@dataclass
class Conversation:
    """One conversation's progress. It checks that each request holds the results that are due."""

    shape: Shape
    number: int
    arrivals: list = field(default_factory=list)
    requests: int = 0
    bytes_received: int = 0  # Only the TLS server counts them.
    text_times: list | None = None  # When it wrote each text delta, if the prompt asks for that.
    results_due: int = 0
    awaits_straggler: bool = False

    def reply_to(self, last_message):
        """The calls of the next reply, as names and inputs. The last reply has none."""
        now = time.perf_counter()
        if self.requests:
            self._check(last_message["content"])
        self.requests += 1
        round = len(self.arrivals)
        if round == self.shape.rounds and self.awaits_straggler:
            self.results_due = 1
            return [("wait", {})]
        self.arrivals.append(now)
        if round == self.shape.rounds:
            return []
        calls = [("work", input) for input in self.shape.inputs(self.number, round)]
        self.results_due = len(calls)
        if round == 0 and self.shape.straggler:
            self.awaits_straggler = True
            calls.append(("straggle", {"seconds": self.shape.straggler}))
        return calls

    def _check(self, blocks):
        good = [
            block
            for block in blocks
            if not block.get("is_error") and block.get("status") not in ("running", "failed")
        ]
        if self.awaits_straggler:
            others = [block for block in good if STRAGGLER_RESULT not in str(block.get("content"))]
            self.awaits_straggler = len(others) == len(good)
            good = others
        if len(good) != self.results_due:
            raise ValueError(
                f"{len(good)} good results for {self.results_due} calls: {str(blocks)[:300]}"
            )


@dataclass
class Trial:
    """The conversations of one measured run, and the server's own clocks at its start."""

    shape: Shape
    cpu: float = field(default_factory=time.process_time)
    start: float = field(default_factory=time.perf_counter)
    conversations: dict = field(default_factory=dict)


_trials = {}


def conversation_for(prompt):
    """The conversation that a decoded prompt names."""
    if prompt["trial"] not in _trials:
        _trials[prompt["trial"]] = Trial(Shape(**prompt["shape"]))
    trial = _trials[prompt["trial"]]
    key = prompt["lap"], prompt["conversation"]
    if key not in trial.conversations:
        times = [] if prompt.get("timed") else None
        trial.conversations[key] = Conversation(
            trial.shape, prompt["conversation"], text_times=times
        )
    return trial.conversations[key]


def prompt_text(messages):
    content = messages[0]["content"]
    return content if isinstance(content, str) else content[0]["text"]


def report(name):
    """End a trial, and give its figures."""
    trial = _trials.pop(name)
    conversations = trial.conversations.values()
    return {
        "latencies": [b - a for each in conversations for a, b in pairwise(each.arrivals)],
        "text_times": {each.number: each.text_times for each in conversations},
        "bytes_received": sum(each.bytes_received for each in conversations),
        "server_load": (time.process_time() - trial.cpu) / (time.perf_counter() - trial.start),
    }
