"""Descriptors run short, and event loops end, in processes that talk TLS to this one."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import anyio
import pytest
from network_support import authority, over_tls
from rig import on

from fanloop.testing import Fault, Reply, ScriptedModel

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="it has no such limit"),
    pytest.mark.parametrize("transport", ["libcurl", "sdk"]),
    on("asyncio"),
]
BACKENDS = ["asyncio", "uvloop", "trio"]


def respond(request):
    prompt = request["messages"][0]["content"][0]["text"]
    if prompt == "hang":
        return Reply("So far", Fault.SILENCE)
    if prompt == "in parts":
        pause = partial(anyio.sleep, 0.1)
        return Reply("first", pause, "more", pause, "more", pause, "done")
    return Reply(partial(anyio.sleep, 0.2 if prompt == "slow" else 0), "done")


@pytest.fixture
def job(transport, tmp_path, anyio_backend):
    """Gives what a program of `descriptor_jobs.py` prints. It must write nothing to stderr."""
    authority().cert_pem.write_to_path(tmp_path / "authority.pem")

    async def job(*arguments, warnings="default"):
        async with over_tls(ScriptedModel(respond=respond)) as front:
            variables = {
                "ANTHROPIC_API_KEY" if transport == "libcurl" else "ANTHROPIC_AUTH_TOKEN": "dummy",
                "ANTHROPIC_BASE_URL": front.url,
                "SSL_CERT_FILE": str(tmp_path / "authority.pem"),
                "PYTHONWARNINGS": warnings,
            }
            command = [sys.executable, Path(__file__).with_name("descriptor_jobs.py"), *arguments]
            process = await anyio.run_process(command, env=os.environ | variables, check=False)
        noise = [line for line in process.stderr.decode().splitlines() if "_retried" not in line]
        assert not noise, "\n".join(noise[-60:])
        return json.loads(process.stdout)

    return job


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_a_burst_waits_its_turn_and_its_connections_close_afterwards(job, backend):
    assert await job("burst", backend) == [301, True]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_a_request_that_finds_no_descriptor_says_so_and_is_retried(job, backend):
    assert await job("shortage", backend) == ["done", ["too many open files"]]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_paused_streams_keep_no_connection_from_the_runs_that_they_wait_for(job, backend):
    assert await job("nested", backend) == 40


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
async def test_a_shortage_that_has_passed_limits_no_later_requests(job, backend):
    assert await job("regrowth", backend) == 40


@pytest.mark.parametrize("backend", BACKENDS)
async def test_a_shutdown_in_mid_stream_leaves_nothing(job, backend):
    assert await job("loops", backend, "shutdown") == 0


@pytest.mark.parametrize(
    ("backend", "ending"),
    [("asyncio", "close"), ("asyncio", "drop"), ("uvloop", "close")],  # uvloop frees no open loop
)
async def test_a_loop_that_ends_without_a_shutdown_leaves_nothing(job, transport, backend, ending):
    # asyncio itself warns of a loop, or of one of its sockets, that the garbage collector closes.
    is_collected = ending == "drop" or transport == "sdk"
    warnings = "ignore::ResourceWarning" if is_collected else "default"
    assert await job("loops", backend, ending, warnings=warnings) == 0
