"""Forks while a thread writes. The children write again once the parent has closed the file."""

import multiprocessing
import os
import subprocess
import threading

import anthropic

from fanloop import Agent
from fanloop.stores import SQLiteStore
from fanloop.sync import SyncStore
from fanloop.testing import ScriptedModel

forking = multiprocessing.get_context("fork")
meeting = forking.Barrier(5)
scripted = Agent("claude-sonnet-5-6", client=ScriptedModel(respond=lambda _: "Hi.").client())
unused = scripted.replace(client=anthropic.AsyncAnthropic())
store = SyncStore(SQLiteStore("store.db"))
written = []
has_forked = threading.Event()


def write(agent, id):
    with store.open(id) as conversation:
        agent.run_sync("Go", conversation=conversation)


def keep_writing():
    while not has_forked.is_set():
        written.append(f"parent/{len(written)}")
        write(scripted, written[-1])


def child():
    write(scripted, f"child/{os.getpid()}/early")
    meeting.wait(40)
    meeting.wait(40)
    write(unused, f"child/{os.getpid()}/late")


write(scripted, "first")
writer = threading.Thread(target=keep_writing)
writer.start()
children = [forking.Process(target=child, daemon=True) for _ in range(4)]
for each in children:
    each.start()
    subprocess.run(["true"], preexec_fn=os.setsid, check=True)
has_forked.set()
writer.join()
meeting.wait(40)
store.close()
meeting.wait(40)
for each in children:
    each.join()
print("children kept", len(store.list("child/", status="answered")))
print("parent lost", len(written) - len(store.list("parent/", status="answered")))
