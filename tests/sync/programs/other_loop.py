"""Under gevent, another event loop comes and goes in a greenlet, as in gunicorn's arbiter."""

import asyncio

import gevent
from gevent.event import Event

from fanloop import Agent
from fanloop.stores import SQLiteStore
from fanloop.sync import SyncStore

began = Event()
ending = Event()


def look() -> str:
    try:
        return f"a tool sees {asyncio.get_running_loop()}"
    except RuntimeError as error:
        return str(error)


async def other():
    began.set()
    ending.wait()


agent = Agent("claude-sonnet-5-6", tools=[look])
with SyncStore(SQLiteStore("store.db")) as store:
    greenlet = gevent.spawn(asyncio.run, other())
    began.wait()
    with store.open("chat") as conversation:
        print(agent.run_sync("call look", conversation=conversation).text)
        ending.set()
        greenlet.get()
        print(agent.run_sync("Still held.", conversation=conversation).text)
