"""A model over TLS, and the programs in `programs/` that call it from processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal
from network_support import authority, over_tls
from support import contents

from fanloop.testing import ScriptedModel, call

PROGRAMS = Path(__file__).parent / "programs"


def respond(request):
    """It calls the tool that `call NAME` names, and repeats a result or any other prompt."""
    content = request["messages"][-1]["content"]
    if content[-1]["type"] == "tool_result":
        return contents(request)[0]
    prompt = content[-1]["text"]
    return call(prompt.removeprefix("call ")) if prompt.startswith("call ") else prompt


@pytest.fixture
def front():
    server = over_tls(ScriptedModel(respond=respond))
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(server) as front:
        yield front


@pytest.fixture
def environment(front, tmp_path):
    authority().cert_pem.write_to_path(tmp_path / "authority.pem")
    return os.environ | {
        "ANTHROPIC_API_KEY": "dummy",
        "ANTHROPIC_BASE_URL": front.url,
        "SSL_CERT_FILE": str(tmp_path / "authority.pem"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(PROGRAMS), os.getenv("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
    }


class Program(subprocess.Popen):
    def line(self):
        return self.stdout.readline().strip()

    def finish(self):
        """The rest of its lines. It must end well, and with no warning."""
        output, errors = self.communicate(timeout=60)
        assert (self.returncode, errors) == (0, "")
        return output.splitlines()


@pytest.fixture
def start(environment, tmp_path):
    """Starts `python -m` with a module's name, and with `gevent` patches first."""
    started = []

    def start(*arguments, gevent=False):
        # Python 3.12 warns of any fork in a process that has threads.
        warnings = ["-Werror", "-Wignore:This process:DeprecationWarning"]
        module = ["patched"] * gevent + list(map(str, arguments))
        program = Program(
            [sys.executable, *warnings, "-m", *module],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(program)
        return program

    yield start
    for program in started:
        with program:
            program.kill()
