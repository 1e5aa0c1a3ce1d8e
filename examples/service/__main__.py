import argparse
import os
from pathlib import Path

import uvicorn

from . import demo, shop
from .app import create_app

parser = argparse.ArgumentParser(prog="python -m examples.service")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--database", type=Path, default="service.db")
arguments = parser.parse_args()

if os.getenv("ANTHROPIC_API_KEY"):
    agent = shop.create_agent()
else:
    print("No ANTHROPIC_API_KEY is set, so a scripted model plays Claude.", flush=True)
    agent = shop.create_agent(demo.client())

# On Ctrl-C or SIGTERM the streams end, running refunds finish, and the next start carries on.
uvicorn.run(create_app(agent, arguments.database), host="127.0.0.1", port=arguments.port)
