"""Django, Celery and Jupyter, as their users run them."""

import subprocess
import sys

import pytest
from jupyter_client import KernelManager

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("gevent", [False, True], ids=["threads", "gevent"])
def test_django_views_and_tools_use_the_orm_and_leave_no_connection_open(start, gevent):
    lines = start("shop", gevent=gevent).finish()
    assert lines == ["True False", '["order"]', "True False", "opened 3 left open 0"]


@pytest.mark.parametrize("pool", ["prefork", "threads", "gevent"])
def test_celery_tasks_run_agents_and_turns(start, environment, tmp_path, pool):
    expected = {"ask": "from a tool", "turn": "answered"}
    if pool == "prefork":  # no other pool has soft time limits
        expected["overrun"] = "['cleaned up', 'from a tool']"
    command = [sys.executable, "-m", "celery", "-A", "celery_tasks", "worker", "-P", pool, "-c2"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as worker:
        try:
            assert start("celery_tasks", *expected).finish() == list(expected.values())
        finally:
            worker.terminate()
    assert worker.returncode == 0


CELL = """
import anyio, asyncio
from fanloop import Agent

async def endless() -> None:
    try:
        await anyio.sleep_forever()
    finally:
        await anyio.sleep(0.02)
        log.append("cleaned up")

def show(event):
    if event.type == "tool_started":
        print("began", flush=True)

log = [asyncio.get_running_loop().is_running()]
agent = Agent("claude-sonnet-5-6", tools=[endless])
agent.run_sync("call endless", on_event=show)
"""


def test_a_notebooks_cell_is_interrupted_and_the_next_one_runs(environment, tmp_path):
    printed = []

    def on_output(message):
        if message["msg_type"] == "stream":
            printed.append(message["content"]["text"])
            if "began" in printed[-1]:
                kernel.interrupt_kernel()

    def execute(code):
        options = {"output_hook": on_output, "timeout": 60, "stop_on_error": False}
        return client.execute_interactive(code, **options)["content"]

    kernel = KernelManager(transport="ipc", connection_file=str(tmp_path / "k.json"))
    kernel.start_kernel(cwd=tmp_path, env=environment | {"IPYTHONDIR": str(tmp_path)})
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        assert execute(CELL)["ename"] == "KeyboardInterrupt"
        assert execute("print(log, agent.run_sync('Next.').text)")["status"] == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert "".join(printed) == "began\n[True, 'cleaned up'] Next.\n"
