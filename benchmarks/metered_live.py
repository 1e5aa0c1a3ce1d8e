"""A small `shared` workload of `metered` on the real clock, over TLS, from four processes.

The same workload then runs in virtual time, so the table shows how far the simulation holds.
"""

import argparse
import logging
import multiprocessing
import os
import random
import ssl
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import anyio
import trustme
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSListener

from fanloop import Agent, Client

from .metered import (
    MODEL,
    SYSTEM_FRAME,
    Simulation,
    Turn,
    Workload,
    filler,
    measure,
    overall_figures,
)
from .report import table

# The input limit needs 200 s to admit these turns, of which one alone takes 77 s.
FULL = Workload([Turn()] * 28, clients=4)
TINY = Workload([Turn(rounds=1, output=20, result=100)] * 4, clients=4)


@asynccontextmanager
async def serve_tls(url):
    """Puts TLS before the server at `url`. Gives the new URL, and the file of its authority."""
    target = urlsplit(url)
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)

    async def carry(source, destination, connection):
        with suppress(anyio.BrokenResourceError):
            async for data in source:
                await destination.send(data)
        connection.cancel()

    async def connect(client):
        server = await anyio.connect_tcp(target.hostname, target.port)
        async with client, server, anyio.create_task_group() as tasks:
            tasks.start_soon(carry, client, server, tasks.cancel_scope)
            tasks.start_soon(carry, server, client, tasks.cancel_scope)

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    port = listener.extra(SocketAttribute.local_port)
    with authority.cert_pem.tempfile() as path:
        async with listener, anyio.create_task_group() as tasks:
            tasks.start_soon(
                TLSListener(listener, context, standard_compatible=False).serve, connect
            )
            yield f"https://127.0.0.1:{port}", path
            tasks.cancel_scope.cancel()


def prepare_worker(authority, barrier):
    """The workers wait for each other, so that Python's start-up is no part of the time."""
    logging.disable()
    os.environ.update(SSL_CERT_FILE=authority, no_proxy="*")
    barrier.wait()


async def take_share(workload, url, worker):
    """Gives how many of one worker's turns were answered, and the seconds until all had ended."""
    simulation = Simulation(workload)
    agent = Agent(
        MODEL,
        system=filler(workload.system - SYSTEM_FRAME),
        tools=[simulation.work],
        tool_timeout=None,
        client=Client(api_key="benchmark-needs-no-key", base_url=url),
    )
    start = time.monotonic()
    async with anyio.create_task_group() as tasks:
        for number in range(worker, len(workload.turns), workload.clients):
            tasks.start_soon(simulation.take, number, workload.turns[number], agent)
    return len(simulation.answered), time.monotonic() - start


def run_workers(workload, url, authority):
    """Gives the result of `take_share` for each client, from a process of its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(
        workload.clients,
        context,
        initializer=prepare_worker,
        initargs=(authority, context.Barrier(workload.clients)),
    ) as pool:
        run_share = partial(anyio.run, take_share, workload, url)
        return list(pool.map(run_share, range(workload.clients)))


async def measure_live(workload):
    """The figures that `measure` gives, from the real clock."""
    model = Simulation(workload).model
    async with model.serve() as plain_url, serve_tls(plain_url) as (url, authority):
        shares = await anyio.to_thread.run_sync(run_workers, workload, url, authority)

    counts, seconds = zip(*shares, strict=True)
    return overall_figures(workload, model.totals, sum(counts), max(seconds))


def row(clock, figures):
    shares = [f"{figures[key]:.1%}" for key in ("answered", "rejected")]
    ratios = [f"{figures[key]:.3f}" for key in ("cost", "time")]
    return [clock, *shares, *ratios]


def main():
    parser = argparse.ArgumentParser(f"python -m {__package__}.metered_live", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="four short turns, under the limits")
    workload = TINY if parser.parse_args().tiny else FULL
    logging.disable()
    random.seed(0)
    rows = [
        row("Real, over TLS", anyio.run(measure_live, workload)),
        row("Virtual", measure(workload)),
    ]
    print(table(["Clock", "Answered", "Rejected", "Cost", "Time"], rows))


if __name__ == "__main__":
    main()
