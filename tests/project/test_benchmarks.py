"""The benchmark suite runs, at a tiny size. Nothing here asserts a time."""

import json
import os
import re
import sys
from pathlib import Path

import anyio
import pytest

from fanloop.testing import ScriptedModel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def anyio_backend():
    return "asyncio"  # The work is done in other processes.


async def python(*arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
    env |= {"no_proxy": "*", **variables}
    done = await anyio.run_process([sys.executable, *arguments], cwd=ROOT, env=env, check=False)
    return done.returncode, done.stdout.decode() + done.stderr.decode()


async def test_every_part_runs_and_only_its_tables_are_rewritten(tmp_path):
    page = tmp_path / "benchmarks.md"
    page.write_text("Before\n<!-- width -->\nstale\n<!-- /width -->\nAfter\n")
    elsewhere = ScriptedModel()
    async with elsewhere.serve() as url:
        options = ["--tiny", "--out", tmp_path, "--contenders", "fanloop", "sdk-fastest", "floor"]
        code, output = await python("-m", "benchmarks", *options, ANTHROPIC_BASE_URL=url)
    assert code == 0, output
    assert elsewhere.rejected == []
    data = json.loads((tmp_path / "benchmarks.json").read_text())
    assert set(data) == {
        "machine",
        "workloads",
        "threads",
        "width",
        "growth",
        "startup",
        "profile",
        "capacity",
    }
    assert list(data["workloads"]) == [
        "live",
        "live-gzip",
        "small",
        "round",
        "wide",
        "long",
        "bigarg",
        "paced",
        "swarm",
        "straggler",
    ]
    for figures in [*data["workloads"].values(), *data["width"].values()]:
        assert all("cpu_ms" in run for runs in figures["runs"].values() for run in runs)
    assert len(data["threads"]) == 4
    for figures in data["threads"]:
        shape = figures["shape"]
        uploads = 1 if figures["thread"] else shape["rounds"] + 1
        for name in ("fanloop", "sdk-fastest"):
            assert 1e6 * figures["runs"][name][0]["sent_mb"] // shape["prompt_bytes"] == uploads
    before, width, after = page.read_text().split("width -->")
    assert before.startswith("Before") and after.startswith("\nAfter")
    assert "trio" in width and "stale" not in width


async def test_the_profile_refuses_a_module_that_has_moved():
    program = "from benchmarks.breakdown import *; PARTS['a'] = ['fanloop._gone']; Sampler()"
    code, output = await python("-c", program)
    assert code == 1 and "fanloop._gone, which does not exist" in output


async def test_a_user_can_change_the_shape(tmp_path):
    shape = [
        "--rounds",
        "2",
        "--calls",
        "2",
        "--first-token",
        "0.01",
        "--delta-delay",
        "0.001",
        "--conversations",
        "2",
    ]
    code, output = await python(
        "-m", "benchmarks", "small", *shape, "--contenders", "floor", "--out", tmp_path
    )
    assert code == 0, output
    figures = json.loads((tmp_path / "benchmarks.json").read_text())["workloads"]["small"]
    assert figures["shape"]["conversations"] == 2
    assert figures["ideal"]["p99_ms"] == pytest.approx(
        10 + 10 + 2 * 8
    )  # first token, text deltas, input deltas


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rounds"], "unknown part rounds"),
        (["round", "--calls", "0"], "at least 1"),
        (["--calls", "2"], "start from"),
    ],
)
async def test_bad_arguments_are_explained(arguments, message):
    code, output = await python("-m", "benchmarks", *arguments)
    assert code == 2 and message in output


async def test_one_part_rewrites_its_own_table_only(tmp_path):
    page = tmp_path / "benchmarks.md"
    others = "<!-- soak -->\nkept\n<!-- /soak -->\n"
    page.write_text(f"{others}<!-- service -->\nstale\n<!-- /service -->\n")
    code, output = await python("-m", "benchmarks.all", "service", "--tiny", "--out", tmp_path)
    assert code == 0, output
    text = page.read_text()
    assert text.startswith(others)
    assert "| `SSEResponse` " in text and "stale" not in text


async def test_a_turn_alone_costs_and_takes_what_the_metered_ideal_says():
    program = "from benchmarks.metered import *; print(json.dumps(measure(Workload([Turn()]))))"
    code, output = await python("-c", f"import json; {program}")
    assert code == 0, output
    figures = json.loads(output)
    assert (figures["answered"], figures["rejected"]) == (1, 0)
    assert figures["cost"] == pytest.approx(1, abs=0.002)
    assert figures["time"] == pytest.approx(1.008, abs=0.002)  # It writes the system prompt.


async def test_a_part_that_fails_is_not_published(tmp_path):
    arguments = ["-m", "benchmarks.all", "crash", "--tiny", "--out", tmp_path]
    code, output = await python(*arguments, FANLOOP_TEST_POSTGRES_BIN=str(tmp_path))  # no programs
    assert code == 1 and "Failed: crash" in output
    assert not (tmp_path / "benchmarks.md").exists()


@pytest.mark.parametrize(
    ("module", "call", "words"),
    [
        (
            "report",
            "faults({'lost runs': 2, 'stalls': 0, 'leaks': 0})",
            "**There were 2 lost runs.** There were no stalls or leaks.",
        ),
        ("report", "cell([{'ms': 10}, {'ms': 9}, {'ms': 13}], 'ms')", "10.0 (9.00 to 13.0)"),
        (
            "metered",
            "section({'a': (dict(answered=1, cost=1.2), dict(cost=1.1))})",
            "Every turn was answered. **Targets were missed in `a`.**",
        ),
        (
            "metered",
            "section({'a': (dict(answered=0.5, cost=1), dict(cost=1.1))})",
            "**The turns answered were 50.0% in `a`.** **Targets were missed in `a`.**",
        ),
        (
            "interfaces",
            "section('calls', [2, 20], {'A': {'SSE': [1, 9], 'Runs': [1, 30], 'command': []}})",
            'From 2 to 20, "A" through Runs (30x) outgrew the size.',
        ),
        (
            "crash.__main__",
            "section_of_trials([(['kills', 'SQLite'], Counter(harmed=3, stuck=1))])",
            "**There were 3 healthy calls harmed.**",
        ),
    ],
)
async def test_a_summary_does_not_hide_a_bad_figure(module, call, words):
    program = f"from benchmarks.{module} import *; print({call})"
    code, output = await python("-c", program)
    assert code == 0, output
    assert words in output


def test_every_table_of_the_page_belongs_to_a_script():
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    section = re.compile(r"<!-- (\w+) -->.*?<!-- /\1 -->", re.DOTALL)
    assert not re.search(r"^\|", section.sub("", page), re.MULTILINE)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
async def test_a_service_is_measured_beside_the_loop_and_another_checkout():
    variants = ["agui-runs", "handwritten"]
    code, output = await python("-m", "benchmarks.served", *variants, "--tiny", "--against", ROOT)
    assert code == 0, output
    assert f"| AG-UI, `Runs` on SQLite, in {ROOT.name} " in output
    assert re.search(r"\| hand-written loop +\| [\d.]+ +\| 1.00 +\|", output)
