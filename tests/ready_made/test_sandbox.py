"""What a sandboxed command can reach of the machine."""

import fcntl
import gc
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import anyio
import pytest
from sandbox_support import NEEDS_BUBBLEWRAP, home, make_shell, make_tool, outside, root
from services import Child
from support import contents, scripted
from tool_support import put, until, use

from fanloop import Conversation
from fanloop.testing import call
from fanloop_tools import Sandbox, shell_tool

__all__ = ["home", "root"]
pytestmark = [pytest.mark.slow, NEEDS_BUBBLEWRAP]

# A daemon that leaves the process group, and holds a lock for as long as it lives.
DAEMON = "setsid flock lock sh -c 'touch started; exec sleep 100' & until [ -e started ]; do sleep 0.01; done"


def python(code):
    return f"{sys.executable} -c {shlex.quote(code)}"


def is_locked(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def fake_bubblewrap(folder, monkeypatch, script):
    put(folder, {"bwrap": f'#!/bin/sh\n{script}\nexec {shutil.which("bwrap")} "$@"'.encode()})
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


async def test_commands_need_no_approval_unless_it_is_asked_for(root):
    assert await use([await make_tool(root)], call("shell", command="echo hi")) == ["hi\n"]
    tool = await anyio.to_thread.run_sync(lambda: shell_tool(root, sandbox=True, approval=True))
    agent, _ = scripted(call("shell", command="echo hi"), tools=[tool])
    assert (await agent.run("Go.")).pending


async def test_output_and_ends_are_as_without_a_sandbox(root):
    shell = await make_shell(root)
    assert await shell("echo a; echo b >/dev/stderr; cat; cat <(pwd)") == f"a\nb\n{root}\n"
    assert await shell("exit 3") == "error: [Exit code 3.]\n"
    assert await shell("a\0") == "error: The command was not started: embedded null byte."


async def test_only_the_root_is_changed_and_no_other_data_is_seen(root, home, tmp_path):
    data = {
        "home/notes": b"hush",
        "home/.ssh/id": b"hush",
        "home/code/other/a": b"hush",
        "b": b"hush",
    }
    put(tmp_path, data)
    before = set(tmp_path.rglob("*"))
    shell = await make_shell(root)
    assert "hush" not in await shell(f"cat {' '.join(str(tmp_path / name) for name in data)}")
    await shell(f"touch made ../beside ~/in-home {tmp_path}/far")
    assert set(tmp_path.rglob("*")) - before == {root / "made"}
    assert "Read-only" in await shell("touch ../beside")
    checks = "for p in / /usr /etc /etc/passwd /proc/sys/kernel/*; do [ ! -w $p ] || echo $p; done"
    assert await shell(checks) == "[No output.]"
    assert (
        await shell("ls -d /etc/shadow /etc/ssh /etc/ssl/private /var /sys 2>&-; :")
        == "[No output.]"
    )


async def test_a_command_has_no_privileges_no_terminal_and_no_view_of_other_processes(root):
    mark = uuid.uuid4().hex
    shell = await make_shell(root)
    async with Child("-c", "input()", mark):
        assert mark not in await shell("cat /proc/*/cmdline /proc/*/environ")
    status = await shell("cat /proc/self/status")
    assert re.search(r"CapEff:\s+0+\n", status) and re.search(r"NoNewPrivs:\s+1", status)
    assert "No such device" in await shell(": </dev/tty")
    assert await shell("ls /proc/self/fd") == "0\n1\n2\n3\n"  # the last is the listing's own


async def test_the_hosts_servers_are_out_of_reach_but_a_commands_own_work(home):
    with ExitStack() as stack:
        short = Path(
            stack.enter_context(tempfile.TemporaryDirectory())
        )  # as a socket's path must be
        (short / "root").mkdir()
        places = [("127.0.0.1", 0), f"\0{uuid.uuid4()}", f"{short}/s", f"{short}/root/s"]
        attempts = []
        for place in places:
            family = socket.AF_UNIX if isinstance(place, str) else socket.AF_INET
            server = stack.enter_context(socket.socket(family))
            server.bind(place)
            server.listen()
            attempts.append(f"print(socket({family:d}).connect_ex({server.getsockname()!r}) == 0)")
        connect = python("from socket import *; " + "; ".join(attempts))
        shell = await make_shell(short / "root")
        assert (await shell(connect)).split() == ["False"] * 4
        open_shell = await make_shell(short / "root", network=True)
        assert (await open_shell(connect)).split() == ["True", "True", "False", "False"]

        own = "from socket import *; s = create_server(('localhost', 0)); create_connection(s.getsockname())"
        assert await shell(python(f"{own}; socket(AF_UNIX).bind('own')")) == "[No output.]"
        assert await shell("rm own") == "[No output.]"


async def test_temporary_files_last_for_one_conversation_and_are_then_removed(root):
    tool = await make_tool(root)
    name = uuid.uuid4().hex
    conversation = Conversation()
    write = f"mkdir /tmp/{name} ~/a; echo mine | tee /tmp/{name}/f >~/a/f; chmod 0 ~/a"
    await use([tool], call("shell", command=write), conversation=conversation)
    read = call("shell", command=f"cat /tmp/{name}/f")
    assert await use([tool], read, conversation=conversation) == ["mine\n"]
    assert "No such file" in (await use([tool], read))[0]
    (made,) = Path(tempfile.gettempdir()).glob(f".fanloop-sandbox-*/*/tmp/{name}")
    del conversation
    await until(lambda: gc.collect() < 0 or not made.parents[1].exists())


@pytest.mark.parametrize("ending", ["exit", "timeout", "cancel"])
async def test_no_process_outlives_its_call_and_what_it_planted_is_set_aside(root, ending):
    shell = await make_shell(root, timeout=2 if ending == "timeout" else 60)
    command = f"touch .envrc; {DAEMON}" + ("" if ending == "exit" else "; sleep 100")
    async with anyio.create_task_group() as group:
        group.start_soon(shell, command)
        await until((root / "started").exists)
        if ending == "cancel":
            group.cancel_scope.cancel()
    assert not is_locked(root / "lock")
    assert not (root / ".envrc").exists()


PROGRAM = """
import anyio, sys
from fanloop_tools import shell_tool
tool = shell_tool(sys.argv[1], sandbox=True)
print(anyio.run(lambda: tool(command=sys.argv[2])), flush=True)
"""


async def test_a_killed_program_leaves_no_process_and_the_next_removes_its_files(
    root, tmp_path, monkeypatch
):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    async with Child("-c", PROGRAM, root, f"{DAEMON}; sleep 100"):
        await until((root / "started").exists)
        assert is_locked(root / "lock")
    await until(lambda: not is_locked(root / "lock"))
    (left,) = temporary.iterdir()
    async with Child("-c", PROGRAM, root, "until [ -e go ]; do sleep 0.01; done") as child:
        await until(lambda: not left.exists())
        (root / "go").touch()
        await child.process.wait()
    assert not list(temporary.iterdir())


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_command_outlasts_the_thread_that_started_it(root, monkeypatch):
    monkeypatch.setattr("trio._core._thread_cache.IDLE_TIMEOUT", 0.05)
    shell = await make_shell(root)
    assert await shell("sleep 0.5; echo alive") == "alive\n"


async def test_kept_output_can_be_read_but_not_changed_or_listed(root):
    shell = await make_shell(root)
    path = Path(re.search(r"All of it is in (\S+)", await shell("seq 100000"))[1])
    assert await shell(f"grep -x 54321 {path}") == "54321\n"
    assert "Read-only" in await shell(f"echo >>{path}")
    attempts = f"chmod 700 {path.parent}; ls {path.parent}"
    if "--disable-userns" in outside(root, "bwrap --help"):
        attempts += f"; unshare -r ls {path.parent}"
    assert path.name not in await shell(attempts)


async def test_programs_in_the_home_folder_run_and_their_neighbours_stay_hidden(
    root, home, monkeypatch
):
    outside(
        home,
        """
        mkdir -p .nvm/v1/{bin,lib} .cargo/bin .local/{bin,share/keys,share/tools/lint/{bin,lib}}
        program() { printf '#!/bin/sh\\n%s\\n' "$2" >$1; chmod +x $1; }
        program .nvm/v1/lib/cli 'echo node'; ln -s ../lib/cli .nvm/v1/bin/fake-node; ln -s v1 .nvm/current
        program .cargo/bin/fake-cargo 'echo cargo'
        program .local/share/tools/lint/bin/fake-lint 'cat ~/.local/share/tools/lint/lib/text'
        echo lint >.local/share/tools/lint/lib/text; ln -s ~/.local/share/tools/lint/bin/fake-lint .local/bin
        echo hush | tee .cargo/credentials.toml .local/share/keys/a notes
        """,
    )
    folders = [home / ".nvm/current/bin", home / ".cargo/bin", home / ".local/bin", home]
    monkeypatch.setenv("PATH", ":".join([*map(str, folders), os.environ["PATH"]]))
    shell = await make_shell(root)
    for _ in range(2):
        assert await shell("fake-node; fake-cargo; fake-lint") == "node\ncargo\nlint\n"
    assert "hush" not in await shell("grep -r hush ~")


async def test_the_projects_environment_runs_on_a_python_in_the_home_folder(root, home):
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    outside(
        root,
        f"""
        mkdir -p ~/.uv/3.x.1/{{bin,lib/{version}}} .venv/bin node_modules/{{.bin,a}}; ln -s 3.x.1 ~/.uv/3.x
        printf '#!/bin/sh\\necho ran' | tee ~/.uv/3.x.1/bin/python >node_modules/a/cli
        chmod +x ~/.uv/3.x.1/bin/python node_modules/a/cli; touch ~/.uv/3.x.1/lib/{version}/os.py .venv/pyvenv.cfg
        ln -s ~/.uv/3.x/bin/python .venv/bin/python; ln -s ../a/cli node_modules/.bin/a
        echo 'def test_it(tmp_path): pass' >test_it.py
        {sys.executable} -m venv --without-pip .other
        """,
    )
    shell = await make_shell(root)
    assert await shell(".venv/bin/python; node_modules/.bin/a") == "ran\nran\n"
    assert await shell(".other/bin/python -c 'import ssl, sqlite3'") == "[No output.]"
    assert "Read-only" in await shell("touch .venv/bin/activate")
    for _ in range(2):
        text = await shell(f"{sys.executable} -m pytest -q")
        assert "1 passed" in text and "warning" not in text and "set aside" not in text
    assert (root / ".pytest_cache/.gitignore").exists()


async def test_more_paths_can_be_allowed(root, home):
    put(home, {"data/a": b"a\n", "out/b": b"", "code/project/.claude/skills/s/run": b"s\n"})
    put(root, {".claude/key": b"hush", ".claude/skills/s/.env": b"hush", ".github/ci": b""})
    shell = await make_shell(
        root, read=["~/data", ".claude/skills/s"], write=[home / "out"], allow_hidden=[".github"]
    )
    assert await shell("cat ~/data/a .claude/skills/s/run") == "a\ns\n"
    assert "hush" not in await shell("grep -r hush .")
    assert (await shell("touch ~/data/b .claude/skills/s/b")).count("Read-only") == 2
    assert await shell("touch ~/out/c .github/new") == "[No output.]"
    assert (home / "out/c").exists() and (root / ".github/new").exists()


async def test_the_model_is_told_what_the_sandbox_allows(root, home):
    for allowed, phrases in [
        ({}, ["no network", "/tmp", "not stage or commit"]),
        ({"network": True, "read": [home]}, ["network is open", f"also read: {home}"]),
    ]:
        agent, model = scripted("Hi.", tools=[await make_tool(root, **allowed)])
        await agent.run("Go.")
        assert all(each in model.requests[0]["tools"][0]["description"] for each in phrases)


async def test_a_function_can_wrap_the_command(root):
    tool = await anyio.to_thread.run_sync(
        lambda: shell_tool(root, sandbox=lambda argv: ["env", "WRAPPED=yes", *argv])
    )
    agent, model = scripted(call("shell", command="echo $WRAPPED"), "Done.", tools=[tool])
    await agent.run("Go.")
    assert contents(model.requests[1]) == ["yes\n"]


@pytest.mark.parametrize("result", [None, [], "touch made"])
async def test_a_function_that_gives_no_arguments_runs_nothing(root, result):
    tool = await anyio.to_thread.run_sync(lambda: shell_tool(root, sandbox=lambda argv: result))
    with pytest.raises(TypeError, match="must return a list"):
        await tool(command="touch made")
    assert not (root / "made").exists()


def test_bad_settings_are_refused(root):
    for make, error, message in [
        (lambda: "yes", TypeError, "sandbox takes"),
        (lambda: None, TypeError, "sandbox takes"),
        (lambda: Sandbox, TypeError, "sandbox takes"),
        (lambda: Sandbox(read="data"), TypeError, "takes a list"),
        (lambda: Sandbox(network=["example.com"]), TypeError, "Single hosts"),
        (lambda: Sandbox(write=["missing"]), FileNotFoundError, "missing"),
        (lambda: Sandbox(read=["/"]), ValueError, "all of /"),
        (lambda: Sandbox(allow_hidden=[".a/b"]), ValueError, "whole names"),
    ]:
        with pytest.raises(error, match=message):
            shell_tool(root, sandbox=make())


def test_where_no_sandbox_can_be_made_the_tool_says_what_to_do(root, tmp_path, monkeypatch):
    fake_bubblewrap(tmp_path / "bin", monkeypatch, "echo 'setting up uid map: denied' >&2; exit 1")
    with pytest.raises(RuntimeError, match=r"uid map: denied.*AppArmor"):
        shell_tool(root, sandbox=True)
    shutil.move(tmp_path / "bin", root)  # where a command could have put it
    monkeypatch.setenv("PATH", str(root / "bin"))
    with pytest.raises(RuntimeError, match="apt install bubblewrap"):
        shell_tool(root, sandbox=True)


async def test_an_older_bubblewrap_serves(root, tmp_path, monkeypatch):
    fake_bubblewrap(tmp_path / "bin", monkeypatch, 'case "$*" in *--disable-userns*) exit 1; esac')
    shell = await make_shell(root)
    assert await shell("echo hi") == "hi\n"


async def test_a_file_that_goes_just_before_it_is_masked_leaves_no_litter(
    root, tmp_path, monkeypatch
):
    fake_bubblewrap(tmp_path / "bin", monkeypatch, f"rm -f {root}/.chats.db-wal")
    shell = await make_shell(root)
    put(root, {".chats.db-wal": b"data", ".mine": b""})
    (root / ".mine").chmod(0o444)
    await shell(":")
    assert [path.name for path in root.iterdir()] == [".mine"]


async def test_a_journal_that_comes_and_goes_is_not_made_anew_in_its_databases_way(
    root, tmp_path, monkeypatch
):
    monkeypatch.setattr("fanloop_tools._sandbox.project._FLEETING_SECONDS", 60)
    fake_bubblewrap(tmp_path / "bin", monkeypatch, f"rm -f {root}/.a.db-journal")
    shell = await make_shell(root)
    put(root, {".a.db-journal": b"data"})
    assert await shell("ls -A") == "[No output.]"
    monkeypatch.setattr("fanloop_tools._sandbox.project._FLEETING_SECONDS", -60)
    put(root, {".old.db-journal": b"hush"})
    assert await shell("cat .old.db-journal") == "[No output.]"


AS_NOBODY = """
import anyio, atexit, os, sys
from fanloop_tools import shell_tool

# This imports all that is needed, since Python may be installed where only root can read.
anyio.run(lambda: shell_tool(sys.argv[1])(command=":"))
import sysconfig; sysconfig.get_paths()
if os.getuid() == 0:
    os.chown(sys.argv[1], 65534, 65534)
    os.setgroups([])
    os.setgid(65534)
    os.setuid(65534)
os.chdir(sys.argv[1])
os.mkdir("closed")
with open("closed/.env", "w") as file:
    file.write("hush")
os.chmod("closed", 0)
tool = shell_tool(".", sandbox=True)
print(anyio.run(lambda: tool(command=sys.argv[2])))
"""


def test_closed_folders_hide_nothing_from_the_sandbox_of_an_ordinary_user():
    command = "chmod 700 closed; cat closed/.env; mkdir -p a/b; touch a/b/.envrc; chmod 0 a/b a"
    with tempfile.TemporaryDirectory() as root:
        done = subprocess.run(
            [sys.executable, "-c", AS_NOBODY, root, command], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert "hush" not in done.stdout and '"a/b/.envrc" is now' in done.stdout
        assert not os.path.exists(f"{root}/a/b/.envrc")


def test_root_is_told_that_it_could_not_write_in_another_users_folder(root):
    if os.getuid() != 0:
        pytest.skip("only root can give a folder away")
    os.chown(root, 65534, 65534)
    with pytest.raises(PermissionError, match="as its owner"):
        shell_tool(root, sandbox=True)
