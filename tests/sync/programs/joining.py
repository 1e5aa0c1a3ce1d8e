"""Ends while daemon threads call, and joins them after fanloop's own exit handler."""

import atexit
import threading

import anyio

from fanloop import Agent, sync

began = threading.Event()


async def endless() -> None:
    began.set()
    await anyio.sleep_forever()


def call_again_and_again():
    while not is_stopping:
        sync.call(int)


@atexit.register
def join():
    global is_stopping
    is_stopping = True
    for thread in threads:
        thread.join()
    print("joined")


is_stopping = False
agent = Agent("claude-sonnet-5-6", tools=[endless])
threads = [threading.Thread(target=call_again_and_again, daemon=True) for _ in range(4)]
threads.append(threading.Thread(target=agent.run_sync, args=["call endless"], daemon=True))
for thread in threads:
    thread.start()
began.wait()
