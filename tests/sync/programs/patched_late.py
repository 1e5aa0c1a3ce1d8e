from gevent import monkey

from fanloop import Agent

monkey.patch_all(ssl=False)
try:
    Agent("claude-sonnet-5-6").run_sync("Go")
except RuntimeError as error:
    print(error)
