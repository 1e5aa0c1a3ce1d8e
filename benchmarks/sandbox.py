"""What the sandbox adds to a shell command, in a small repository and a large one.

    python -m benchmarks.sandbox

The command is empty. A repository has ten files in each folder, a tracked hidden folder, and each secret in a folder
of its own. Plain and sandboxed commands take turns, while a task notes how long the event loop keeps it waiting.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import anyio

from fanloop_tools import shell_tool

SETTLING_SECONDS = 2  # for which the sandbox lists a changed folder again


def fill(root, count, secrets):
    names = [f"p{n // 1000}/m{n // 10 % 100}/f{n % 10}.py" for n in range(count)]
    names += [f"p0/m{n}/.env" for n in range(secrets)]
    for name in [*names, ".github/workflows/ci.yml"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("pass\n")
    (root / ".gitignore").write_text(".env\n")
    subprocess.run("git init -q && git add .", shell=True, cwd=root, check=True)


async def timed(tool):
    began = time.perf_counter()
    await tool(command=":")
    return 1e3 * (time.perf_counter() - began)


async def measure(root, repeats):
    """Milliseconds, by what was timed."""
    plain = shell_tool(root)
    await timed(plain)
    began = time.perf_counter()
    sandboxed = shell_tool(root, sandbox=True)
    making = 1e3 * (time.perf_counter() - began)
    waits = []

    async def watch():
        while True:
            began = time.perf_counter()
            await anyio.sleep(0.005)
            waits.append(1e3 * (time.perf_counter() - began) - 5)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        first = await timed(sandboxed)
        pairs = [(await timed(plain), await timed(sandboxed)) for _ in range(repeats)]
        tasks.cancel_scope.cancel()
    return {
        "a plain command, median": median(pair[0] for pair in pairs),
        "a sandboxed command, median": median(pair[1] for pair in pairs),
        "a tool's first sandboxed command": first,
        "making the tool": making,
        "the event loop's longest delay": max(waits),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="one small repository")
    options = parser.parse_args()
    if not shutil.which("bwrap"):
        print("Not measured, since bubblewrap is not installed.")
        return
    columns = {}
    for count, secrets in [(100, 2)] if options.tiny else [(100, 2), (50_000, 2), (1000, 100)]:
        with tempfile.TemporaryDirectory() as root:
            fill(Path(root), count, secrets)
            time.sleep(0 if options.tiny else SETTLING_SECONDS)
            figures = anyio.run(measure, root, 2 if options.tiny else 50)
            columns[f"{count:,} files, {secrets} secrets"] = figures
    print(f"| An empty command, ms | {' | '.join(columns)} |")
    print(f"|---|{'--:|' * len(columns)}")
    for row in figures:
        print(f"| {row} | {' | '.join(f'{column[row]:.1f}' for column in columns.values())} |")


if __name__ == "__main__":
    main()
