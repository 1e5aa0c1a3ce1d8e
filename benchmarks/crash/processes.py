"""Child processes that do not outlive their block."""

import multiprocessing
from contextlib import contextmanager

processes = multiprocessing.get_context("fork")  # so that no worker pays for imports


@contextmanager
def started(target, *arguments):
    process = processes.Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()
