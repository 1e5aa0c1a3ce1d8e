import argparse
import os

import uvicorn

from . import demo, shop
from .app import create_app

parser = argparse.ArgumentParser(prog="python -m examples.service")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--database", default="service.db")
arguments = parser.parse_args()

if os.getenv("ANTHROPIC_API_KEY"):
    agent = shop.create_agent()
else:
    print("No ANTHROPIC_API_KEY is set, so a scripted model plays Claude.", flush=True)
    agent = shop.create_agent(demo.client())

# On Ctrl-C or SIGTERM the server waits for its responses, and each of those for its run, before the store is closed.
uvicorn.run(
    create_app(agent, arguments.database),
    host="127.0.0.1",
    port=arguments.port,
    timeout_graceful_shutdown=30,
)
