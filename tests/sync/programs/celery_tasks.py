"""A Celery application whose broker and results are folders. It runs an agent before it forks."""

import os
from pathlib import Path

import anyio
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from fanloop import Agent
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.sync import SyncRuns

for folder in ("queue", "results"):
    Path(folder).mkdir(exist_ok=True)
app = Celery(broker="filesystem://", backend=f"file://{os.getcwd()}/results")
app.conf.broker_transport_options = {
    "data_folder_in": "queue",
    "data_folder_out": "queue",
    "polling_interval": 0.05,
}
app.conf.worker_prefetch_multiplier = 10
app.conf.worker_enable_remote_control = False
log = []


def plain() -> str:
    return "from a tool"


async def endless() -> None:
    try:
        await anyio.sleep_forever()
    finally:
        await anyio.sleep(0.02)
        log.append("cleaned up")


agent = Agent("claude-sonnet-5-6", tools=[plain, endless])
runs = SyncRuns(Runs(SQLiteStore("store.db"), agent))


@app.task(name="ask")
def ask():
    return agent.run_sync("call plain").text


@app.task(name="turn")
def turn():
    runs.start("chat", "call plain")
    return runs.wait("chat").status


@app.task(name="overrun", soft_time_limit=2)
def overrun():
    try:
        agent.run_sync("call endless")
    except SoftTimeLimitExceeded:
        return [*log, ask()]


if __name__ == "__main__":
    import sys

    for name in sys.argv[1:]:
        print(app.send_task(name).get(timeout=50, interval=0.05))
else:
    ask()
