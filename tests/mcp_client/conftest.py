import sys
from contextlib import ExitStack
from functools import partial

import pytest
from mcp_support import DESK, listening

from fanloop_tools.mcp import Server


@pytest.fixture
def log(tmp_path):
    """A file for a bare server to write a line to for each call."""
    path = tmp_path / "log"
    path.touch()
    return path


@pytest.fixture(params=["2025 stdio", "2025 http", "2026 stdio", "2026 http"])
def desk(request):
    """Makes a `Server` for the desk, in each protocol and over each transport."""
    year, transport = request.param.split()
    with ExitStack() as stack:
        if transport == "http":
            url, _ = stack.enter_context(listening(DESK, year, 0))
            yield partial(Server, "s", url=url)
        else:
            yield partial(Server, "s", command=sys.executable, args=[DESK, year])
