"""What an undo point and an undo cost, in a small repository and in a large one.

    python -m benchmarks.undo

Each file has 4 kB of text, and a folder has 25 files. A call edits ten files, adds one and deletes one. The first
point is taken three times, and the rest nine times. `git status` on the same files is there for scale.
"""

import argparse
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import anyio

from fanloop_tools import Undo

SETTLING_SECONDS = 2.1  # undo reads a file again at each point until it is two seconds old


def make_repository(root, count):
    words = [f"word{number}" for number in range(2000)]
    chance = random.Random(0)
    files = [root / f"part{n // 1000}/folder{n // 25}/file{n}.py" for n in range(count)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(chance.choices(words, k=470)))
    git(root, "init")
    git(root, "add", ".")
    return files


def git(root, *arguments):
    subprocess.run(["git", *arguments], cwd=root, check=True, capture_output=True)


def change(files, number):
    for file in files[:10]:
        file.write_text(f"{file.read_text()}\nedit {number}")
    files[10].unlink()
    files[0].with_name("new.py").write_text(f"new {number}")


async def measure(root, files, cache):
    """The medians in milliseconds, and the megabytes on the disk."""
    times = {}

    def lap(name):
        nonlocal began
        times.setdefault(name, []).append(time.perf_counter() - began)
        began = time.perf_counter()

    for _ in range(3):
        began = time.perf_counter()
        async with Undo(root) as undo, undo.record("first"):
            lap("the first point, ms")
    async with Undo(root) as undo:
        async with undo.record("first"):
            size = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
        for number in range(9):
            began = time.perf_counter()
            async with undo.record("turn"):
                lap("the point before a call, ms")
                change(files, number)
                began = time.perf_counter()
            lap("the point after it, with 12 files changed, ms")
            undone = await undo.take_back("turn")
            lap("taking those 12 back, ms")
            assert (len(undone.restored), len(undone.removed)) == (11, 1)
    for _ in range(9):
        began = time.perf_counter()
        git(root, "status")
        lap("`git status`, ms")
    return {name: 1e3 * median(each) for name, each in times.items()} | {
        "the copies, MB": size / 1e6
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="small repositories")
    options = parser.parse_args()
    columns = {}
    for count in (20, 100) if options.tiny else (100, 50_000):
        with tempfile.TemporaryDirectory() as folder:
            root, cache = Path(folder, "root"), Path(folder, "cache")
            os.environ["XDG_CACHE_HOME"] = str(cache)
            files = make_repository(root, count)
            time.sleep(0 if options.tiny else SETTLING_SECONDS)
            columns[f"{count:,} files"] = anyio.run(measure, root, files, cache)
    print(f"| | {' | '.join(columns)} |")
    print(f"|---|{'--:|' * len(columns)}")
    for row in columns["100 files"]:
        print(f"| {row} | {' | '.join(f'{figures[row]:,.1f}' for figures in columns.values())} |")


if __name__ == "__main__":
    main()
