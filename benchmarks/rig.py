"""The processes of a benchmark run: one server, and one worker for each contender."""

import compileall
import hashlib
import json
import os
import resource
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from .contenders import CONTENDERS

ROOT = Path(__file__).parent.parent
SHARED = [
    "anthropic",
    "aiohttp",
    "anyio",
    "httpx2",
    "pydantic",
    "fastapi",
    "starlette",
    "uvicorn",
    "uvloop",
    "httptools",
]
ON_DEMAND = [
    "pydantic-ai-slim[anthropic,ag-ui]",
    "langchain",
    "langchain-anthropic",
    "langgraph",
    "langgraph-checkpoint-sqlite",
    "matplotlib",
    "py-spy",
]
QUIET = {
    "ANTHROPIC_API_KEY": "benchmark-needs-no-key",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "no_proxy": "*",
}


def peers_python():
    """The Python of a cached environment with the peers, on fanloop's versions of `SHARED`."""
    shared = [f"{name}=={version(name)}" for name in SHARED]
    key = hashlib.sha256(repr([sys.version, shared, ON_DEMAND]).encode()).hexdigest()[:12]
    folder = (
        Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "fanloop" / f"peers-{key}"
    )
    python = str(folder / "bin" / "python")
    if not (folder / "installed").exists():
        print(f"Installing the peers, matplotlib and py-spy into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run(
            [
                python,
                "-m",
                "pip",
                "install",
                "-q",
                "--disable-pip-version-check",
                *shared,
                *ON_DEMAND,
            ],
            check=True,
        )
        (folder / "installed").touch()
    return python


def compile_bytecode():
    """As installing does. Where Python may write none, a start would compile fanloop but no peer."""
    for package in ("runtime", "tools"):
        compileall.compile_dir(ROOT / package, quiet=1)


class Rig(ExitStack):
    def __init__(self, strict):
        super().__init__()
        self.strict = strict
        self.failures = 0
        self.workers = {}
        self.started = time.monotonic()

    def __enter__(self):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, 10_000 if hard < 0 else min(hard, 10_000)), hard)
        )
        dropped = ("ANTHROPIC_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_")
        self.env = {
            k: v
            for k, v in os.environ.items()
            if not (k.startswith(dropped) or k.lower().endswith("_proxy"))
        }
        self.env |= QUIET
        server = self.start(sys.executable, "server", *["--strict"] * self.strict)
        self.env |= json.loads(self.read(server))
        return self

    def start(self, python, module, *arguments, **variables):
        command = [python, "-m", f"{__package__}.{module}", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        env = self.env | variables
        return self.enter_context(subprocess.Popen(command, cwd=ROOT, env=env, **pipes))

    def read(self, process):
        return process.stdout.readline() or sys.exit(
            f"{' '.join(process.args[2:])} has stopped; its error is above"
        )

    def python(self, name):
        return peers_python() if CONTENDERS[name].on_demand else sys.executable

    def prepare(self, names):
        new = {
            name: self.start(self.python(name), "worker", name)
            for name in names
            if name not in self.workers
        }
        for process in new.values():
            self.read(process)
        self.workers |= new

    def trials(self, title, names, shape, *, limit, setup=None, seconds=0.0, profile=False):
        """One trial of each contender named, all at the same time, but out of step with each other."""
        self.prepare(names)
        start = time.monotonic()
        for index, name in enumerate(names):
            job = {
                "shape": asdict(shape),
                "setup": asdict(setup or CONTENDERS[name].setup),
                "profile": profile,
            }
            delay = shape.first_token * index if len(names) > 1 else 0
            job |= {"limit": limit, "seconds": seconds, "delay": delay}
            print(json.dumps(job), file=self.workers[name].stdin)
        results = {}
        for name in names:
            result = results[name] = json.loads(self.read(self.workers[name]))
            result["took_s"] = time.monotonic() - start
            self.failures += "failed" in result
            if "cpu_ms" in result:
                self.progress(
                    title,
                    name,
                    "{cpu_ms:8.2f} ms CPU a round, p99 {p99_ms:.1f} ms".format(**result),
                )
            else:
                self.progress(
                    title, name, "FAILED" if "failed" in result else f"not finished in {limit} s"
                )
        return results

    def startup(self, name):
        process = self.start(self.python(name), "startup", name)
        result = json.loads(self.read(process))
        process.wait()
        self.progress("start-up", name, f"{result['answer_ms']:8.0f} ms CPU to the first answer")
        return result

    def progress(self, title, name, news):
        print(
            f"[{time.monotonic() - self.started:4.0f} s] {title:<38}{name:<13}{news}",
            file=sys.stderr,
        )
