import gc
import os

import anyio
import anyio.pytest_plugin
import pytest
import structlog
from blockbuster import blockbuster_ctx
from hypothesis import HealthCheck, settings

# No test may meet a real key or endpoint, or look for a cloud's metadata server.
for name in list(os.environ):
    if name.startswith(("ANTHROPIC_", "AWS_", "GOOGLE_", "CLOUD_ML_")):
        del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "NO_PROXY": "127.0.0.1,localhost",
    "no_proxy": "127.0.0.1,localhost",
}

# The plugin names the backend in a context variable, which `asyncio.run` and uvicorn do not. That
# would hide code which needs anyio in a callback, outside any task.
anyio.pytest_plugin.set_current_async_library = lambda name: None

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and their thousands of tests live to the end, so no collection need visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def unconfigured_structlog():
    """`capture_logs` leaves structlog configured, which would keep later lines from `caplog`."""
    yield
    structlog.reset_defaults()


@pytest.fixture(autouse=True)
def no_blocking_calls():
    """Fails a test in which fanloop blocks the asyncio event loop."""
    with blockbuster_ctx(["fanloop", "fanloop_tools"]) as buster:
        for function in buster.functions.values():
            # A first import reads files, and a traceback in a log line reads source.
            function.can_block_in("<frozen importlib._bootstrap>", "_find_and_load")
            function.can_block_in("logging/__init__.py", "handle")
            # Pydantic looks for its plugins once, when a process first defines a tool or a model.
            function.can_block_in("pydantic/plugin/_loader.py", "get_plugins")
        yield buster


@pytest.fixture
def no_threads(monkeypatch):
    """Does a thread's work at once, since a virtual clock would not wait for it."""

    async def run_sync(function, *arguments, **options):
        return function(*arguments)

    monkeypatch.setattr(anyio.to_thread, "run_sync", run_sync)
