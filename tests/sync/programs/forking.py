"""Forks with connections, a store and a worker open, and with a run in progress."""

import gc
import os
import sys
import threading
import time

import anthropic

from fanloop import Agent, sync
from fanloop.runs import Runs
from fanloop.stores import PostgresStore, SQLiteStore

began = threading.Event()
release = threading.Event()


def hold() -> str:
    began.set()
    release.wait()
    print("held")
    return "released"


def fork() -> str:
    if (child := os.fork()) == 0:
        print(agent.run_sync("A tool's child.").text)
        os._exit(0)
    return f"status {os.waitpid(child, 0)[1]}"


def turn(id):
    runs.start(id, f"Turn of the {id}.")
    print(runs.wait(id).messages[-1]["content"][0]["text"])


def in_a_child(work):
    """The child ends as any program does, so it collects all that it can."""
    if (child := os.fork()) == 0:
        work()
        gc.collect()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def use_everything():
    release.set()
    time.sleep(0.3)  # the parent's tool, lease renewals and polls would have run by now
    print(agent.run_sync("Child.").text)
    for attempt in (lambda: list(run), lambda: with_sdk.run_sync("Go"), lambda: turn("child")):
        try:
            attempt()
        except RuntimeError as error:
            print(error)


agent = Agent("claude-sonnet-5-6", tools=[hold, fork])
is_sqlite = sys.argv[1].endswith(".db")
store = (SQLiteStore if is_sqlite else PostgresStore)(sys.argv[1], lease=2)
runs = sync.SyncRuns(Runs(store, agent))
turn("parent")
with sync.enter(anthropic.AsyncAnthropic()) as client:
    with_sdk = agent.replace(client=client)
    with_sdk.run_sync("Go")
    with agent.stream_sync("call hold") as run:
        began.wait()
        in_a_child(use_everything)
        in_a_child(lambda: None)
        release.set()
        print("".join(run.text_stream))
    print(with_sdk.run_sync("Parent.").text)
turn("survivor")
print("reconnections", store.turns.reconnections)
runs.close()
in_a_child(lambda: turn("late child"))
print(agent.run_sync("call fork").text)
