"""Ends with a worker in a side effect, a run on a daemon thread, and a watch that is half read."""

import atexit
import threading

import anyio

from fanloop import Agent
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.sync import SyncRuns

began = threading.Semaphore(0)
is_exiting = threading.Event()


def pay() -> str:
    began.release()
    is_exiting.wait()
    return f"paid while {runs.read('chat').status}"


async def endless() -> None:
    began.release()
    try:
        await anyio.sleep_forever()
    finally:
        print("cleaned up")
        is_exiting.set()


agent = Agent("claude-sonnet-5-6", tools=[pay, endless])
runs = SyncRuns(Runs(SQLiteStore("store.db", lease=600), agent))
atexit.register(runs.close)
runs.start("chat", "call pay")
watch = runs.watch("chat")
next(watch)
threading.Thread(target=agent.run_sync, args=["call endless"], daemon=True).start()
began.acquire()
began.acquire()
