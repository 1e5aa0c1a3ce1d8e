"""The benchmark suite runs, at a tiny size. Nothing here asserts a time."""

import json
import os
import sys
from pathlib import Path

import anyio
import pytest

from fanloop.testing import Failure, ScriptedModel, call

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
AGENT = '''
from fanloop import Agent

async def double(n: int) -> int:
    """Double a number."""
    return 2 * n

agent = Agent("claude-sonnet-5-6", tools=[double])
'''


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


async def test_a_users_own_agent_is_reported(tmp_path):
    (tmp_path / "mine.py").write_text(AGENT)
    model = ScriptedModel([call("double", n=1), call("double", n=2)], "Done.", Failure(400))
    async with model.serve() as url:
        options = ["mine:agent", "Go", "--runs", "2", "--json", tmp_path / "own.json"]
        variables = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "dummy",
            "PYTHONPATH": str(tmp_path),
        }
        code, output = await python("-m", "benchmarks.own", *options, **variables)
    assert code == 1 and "1 answered, 1 RequestRejected" in output
    seconds = json.loads((tmp_path / "own.json").read_text())["seconds"]
    assert (len(seconds["round"]), len(seconds["call of 'double'"])) == (3, 2)
