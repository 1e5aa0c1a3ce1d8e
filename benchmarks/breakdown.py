"""Where fanloop's CPU goes, by sampling the stack. A tracing profiler would overstate the many small calls.

Parts are named by module, and a name that no longer exists is an error, so that moving code cannot
shift its time to another part unnoticed.
"""

import importlib.util
import signal
from collections import Counter
from contextlib import contextmanager

REST = "the event loop and task switches"
PARTS = {
    "the SDK": ("anthropic", "httpx2", "fanloop._request.transports.sdk"),
    "encoding the request": ("fanloop._request.encode",),
    "sockets, TLS and HTTP (libcurl)": ("fanloop._request.transports",),
    "stream decoding": (
        "fanloop._request.sse",
        "fanloop._request.blocks",
        "fanloop._request.reader",
        "fanloop._request.reply",
    ),
    "events and the log": (
        "fanloop._request.preview",
        "fanloop._emitter",
        "fanloop._outbox",
        "fanloop._log",
    ),
    "attempts, retries and prices": (
        "fanloop._request",
        "fanloop._turn.ledger",
    ),
    "calls: validate, schedule, run, shape": ("fanloop._calls", "fanloop._tools"),
    "the journal and the run's loop": ("fanloop._journal", "fanloop._turn", "fanloop._run"),
    "the benchmark's tools and consumer": ("benchmarks",),
}
"""A module goes to the first part that names it or its package. Any other counts for its caller."""


class Sampler:
    """Owns the stacks seen so far, each as the module and function of its frames, innermost first."""

    def __init__(self):
        for modules in PARTS.values():
            for module in modules:
                if importlib.util.find_spec(module) is None:
                    raise LookupError(f"{__name__}.PARTS names {module}, which does not exist")
        self.stacks = Counter()

    @contextmanager
    def running(self):
        signal.signal(signal.SIGPROF, self._sample)
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def _sample(self, _, frame):
        stack = []
        while frame and frame.f_code.co_name != "run_forever":
            stack.append((frame.f_globals.get("__name__", ""), frame.f_code.co_qualname))
            frame = frame.f_back
        self.stacks[tuple(stack)] += 1

    def shares(self):
        """A sample goes to the innermost frame that belongs to a part."""
        parts = Counter(dict.fromkeys([*PARTS, REST], 0))
        functions = Counter()
        total = self.stacks.total()
        for stack, count in self.stacks.items():
            owners = [frame for frame in stack if _part_of(frame[0]) != REST]
            module, function = (owners or stack or [("", "")])[0]
            parts[_part_of(module)] += count / total
            functions[f"{module} {function}"] += count / total
        return {"samples": total, "parts": parts, "functions": dict(functions.most_common(30))}


def _part_of(module):
    for part, names in PARTS.items():
        if any(f"{module}.".startswith(f"{name}.") for name in names):
            return part
    return REST
