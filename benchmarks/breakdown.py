"""Where fanloop's CPU goes, by sampling the stack. A tracing profiler would overstate the many small calls."""

import signal
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

REST = "the rest: loop, journal, events, task switches"
PARTS = {
    "the SDK (anthropic, httpx2)": ("/anthropic/", "/httpx2/"),
    "encoding the request": ("/_model/request.py",),
    "socket and HTTP parsing (aiohttp)": (
        "/_model/direct.py",
        "/aiohttp/",
        "/yarl/",
        "/selector_events.py",
        "/selectors.py",
    ),
    "stream decoding": ("/_model/sse.py", "/_model/reply.py", "/_model/stream.py"),
    "calls: validate, schedule, run, shape": ("/_calls/", "/_conversation/content.py"),
    REST: ("/fanloop/", "/_model/", "/_conversation/", "/benchmarks/"),
}


class Sampler:
    def __init__(self):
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
            stack.append(frame.f_code)
            frame = frame.f_back
        self.stacks[tuple(stack)] += 1

    def shares(self):
        """A sample goes to the innermost frame that belongs to a part, so library code counts for its caller."""
        parts, functions, total = Counter(dict.fromkeys(PARTS, 0)), Counter(), self.stacks.total()
        for stack, count in self.stacks.items():
            owners = (
                (part, code)
                for code in stack
                for part, paths in PARTS.items()
                if _is_in(code, paths)
            )
            part, code = next(owners, (REST, stack[0] if stack else None))
            parts[part] += count / total
            if code:
                functions[f"{'/'.join(Path(code.co_filename).parts[-2:])} {code.co_qualname}"] += (
                    count / total
                )
        return {"samples": total, "parts": parts, "functions": dict(functions.most_common(30))}


def _is_in(code, paths):
    # Only the last folders count, since a clone or an environment may itself be in one called `fanloop`.
    tail = code.co_filename.rpartition("site-packages")[2]
    if tail == code.co_filename:
        tail = "/" + "/".join(Path(tail).parts[-2:])
    return any(path in tail for path in paths)
