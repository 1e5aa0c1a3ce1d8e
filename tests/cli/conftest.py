"""Each test runs in a folder of its own, which holds the tools of `kit.py`."""

from contextlib import ExitStack
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from cli_support import TOOLS

from fanloop.testing import ScriptedModel


@pytest.fixture(autouse=True)
def folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "FORCE_COLOR",
        "NO_COLOR",
        "TTY_COMPATIBLE",
        "TTY_INTERACTIVE",
        "XDG_CACHE_HOME",
        "XDG_CONFIG_HOME",
        "COLUMNS",
        "LINES",
    ):
        monkeypatch.delenv(name, raising=False)
    home = tmp_path_factory.mktemp("home")
    for name, value in {"HOME": str(home), "TERM": "xterm", "PYTHONUTF8": "1"}.items():
        monkeypatch.setenv(name, value)
    Path("kit.py").write_text(TOOLS)


@pytest.fixture
def serve(monkeypatch):
    """Serves a script on loopback, and points the environment at it."""
    with start_blocking_portal() as portal, ExitStack() as stack:

        def serve(*steps, **options):
            model = ScriptedModel(*steps, **options)
            monkeypatch.setenv(
                "ANTHROPIC_BASE_URL",
                stack.enter_context(portal.wrap_async_context_manager(model.serve())),
            )
            monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
            return model

        yield serve
