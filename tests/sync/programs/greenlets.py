"""Many greenlets at once, and the exceptions that gevent throws into one."""

import socket
import threading

import anyio
import gevent

from fanloop import Agent
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.sync import SyncRuns

everybody = threading.Barrier(50)
began = threading.Semaphore(0)
ours, theirs = socket.socketpair()


def meet() -> str:
    everybody.wait(20)
    return "met"


def listen() -> str:
    began.release()
    return theirs.recv(10).decode()  # a socket that the main greenlet has made


async def endless() -> None:
    began.release()
    try:
        await anyio.sleep_forever()
    finally:
        await anyio.sleep(0.02)
        print("cleaned up")


def turn(id):
    runs.start(id, "call meet")
    return runs.wait(id).messages[-1]["content"][0]["text"]


def until(exception):
    try:
        agent.run_sync("call endless")
    except exception:
        print(exception.__name__)


agent = Agent("claude-sonnet-5-6", tools=[meet, listen, endless])
callers = [gevent.spawn(agent.run_sync, "call meet") for _ in range(50)]
print({each.get().text for each in callers})
with SyncRuns(Runs(SQLiteStore("store.db"), agent)) as runs:
    callers = [gevent.spawn(turn, str(number)) for number in range(50)]
    print({each.get() for each in callers})

with ours, theirs:
    caller = gevent.spawn(agent.run_sync, "call listen")
    began.acquire()
    ours.send(b"heard")
    print(caller.get().text)

for exception in (gevent.Timeout, gevent.GreenletExit):
    caller = gevent.spawn(until, exception)
    began.acquire()
    caller.kill(exception())
print(agent.run_sync("Next.").text)
