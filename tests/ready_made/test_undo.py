"""`Undo`, on real folders and with the real git."""

import os
import random
import shutil
import sqlite3
import stat
import subprocess
import sys
import tarfile
import time
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from fanloop import Agent, tool
from fanloop.testing import ScriptedModel, call
from fanloop_tools import Undo, UndoError

pytestmark = pytest.mark.slow

LINES = "".join(f"line {number}\n" for number in range(20))


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    for name in ("home", "root", "outside"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.chdir(tmp_path / "root")
    return tmp_path / "root"


def sh(script):
    who = 'git() { command git -c user.name=a -c user.email=a@example.com "$@"; }\n'
    subprocess.run(["bash", "-ec", who + script], check=True, capture_output=True)


def state(top="."):
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (Path(folder, name) for name in folders + files):
            mode = path.lstat().st_mode
            content = path.read_bytes() if stat.S_ISREG(mode) else None
            found[str(path)] = mode, os.readlink(path) if path.is_symlink() else content
    return found


def private_folders():
    return [path for path in Path.home().glob(".cache/fanloop/undo/*") if path.is_dir()]


def many_files(folder):
    Path(folder).mkdir()
    for number in range(1001):
        Path(folder, str(number)).touch()


async def turn(undo, script, name="turn"):
    async with undo.record(name):
        sh(script)


async def undone_after(script, *, then="", **options):
    async with Undo(".", **options) as undo:
        await turn(undo, script)
        sh(then)
        return await undo.take_back("turn")


async def test_every_kind_of_change_is_taken_back():
    sh(r"""
        mkdir -p old/deep empty private tree; chmod 700 private
        for f in edited gone moved tool to_folder to_link old/deep/a tree/b private/key; do echo $f > $f; done
        chmod 600 private/key; printf '\0\1\377' > binary; ln -s edited link; ln -s nowhere broken
        echo x > $'new\nline'; echo x > $'\xff\xfe'; echo x > ./-rf; mkdir ':(top)' '*'; echo x > ':(top)/"q"'
    """)
    before = state()
    undone = await undone_after(r"""
        echo more >> edited; rm gone broken $'new\nline' ./-rf; mv moved renamed; chmod +x tool
        rm -r old empty private ':(top)' '*'; printf '\0\2' > binary; ln -sf tool link; echo y > $'\xff\xfe'
        rm to_folder; mkdir to_folder; echo x > to_folder/a; rm -r tree; echo x > tree
        ln -sf edited to_link; mkdir -p new/empty sealed; echo x > sealed/a; chmod 555 sealed
    """)
    assert state() == before
    assert undone.left == {} and undone.gap is None
    assert undone.removed == ["new/", "new/empty/", "renamed", "sealed/", "sealed/a", "to_folder/a"]
    assert {"edited", "empty/", "tool", "tree/", "new\nline"} < set(undone.restored)


async def test_random_turns_are_taken_back_to_each_earlier_state():
    chance = random.Random(1)
    commands = "echo $RANDOM > {}", "rm -r {}", "mkdir -p {}", "mv -T {} {}", "ln -s $PWD/{} {}"
    commands += "chmod 750 {}", "cp -r {} {}", "ln {} {}", "rm -r {0}; echo x > {0}"

    def command():
        paths = ("/".join(chance.choices("ab", k=chance.randint(1, 3))) for _ in range(2))
        return f"({chance.choice(commands).format(*paths)}) || true"

    states = []
    async with Undo(".") as undo:
        for number in range(25):
            states.append(state())
            for _ in range(2):
                await turn(undo, "\n".join(command() for _ in range(4)), str(number))
        for number in reversed(range(25)):
            undone = await undo.take_back(str(number))
            assert state() == states[number] and undone.left == {}


async def test_the_users_later_edits_stay():
    for name in ("apart", "same", "deleted", "mode"):
        Path(name).write_text(LINES)
    Path("binary").write_bytes(b"\0" + LINES.encode())
    undone = await undone_after(
        "sed -i 's/^line 2$/agent/' apart same deleted binary mode; mkdir new; touch new/a new/b",
        then="""
            sed -i 's/line 15/user/' apart binary; sed -i 's/agent/user/' same; rm deleted
            chmod 600 mode; echo user > new/b; echo user > own
        """,
    )
    assert Path("apart").read_text() == LINES.replace("line 15", "user")
    assert Path("same").read_text() == LINES.replace("line 2\n", "user\n")
    assert state()["mode"] == (stat.S_IFREG | 0o600, LINES.encode())
    assert Path("own").exists() and os.listdir("new") == ["b"]
    assert undone.merged == ["apart", "mode"]
    assert set(undone.left) == {"same", "deleted", "binary", "new/", "new/b"}


async def test_edits_between_the_blocks_of_a_turn_are_the_users():
    Path("a").write_text(LINES)
    async with Undo(".") as undo:
        await turn(undo, "sed -i 's/^line 1$/first/' a; touch scratch")
        sh("sed -i 's/line 10/user/' a; echo user > own")
        await turn(undo, "sed -i 's/line 18/second/' a; rm scratch")
        undone = await undo.take_back("turn")
    assert Path("a").read_text() == LINES.replace("line 10", "user")
    assert sorted(os.listdir()) == ["a", "own"] and undone.left == {}


async def test_what_undo_replaces_is_kept_in_a_private_backup_until_that_is_old():
    sh("echo mine > ../outside/notes; ln -s there ../outside/link")
    undone = await undone_after("mv ../outside/* .")
    await undone_after("touch later")
    with tarfile.open(undone.backup) as backup:
        assert backup.extractfile("notes").read() == b"mine\n"
        assert backup.getmember("link").linkname == "there"
    assert os.listdir() == [] and undone.backup.stat().st_mode & 0o077 == 0
    os.utime(undone.backup, (0, time.time() - 15 * 86_400))
    async with Undo("."):
        assert not undone.backup.exists()


async def test_a_rename_that_changes_only_the_case_loses_nothing():
    sh("mkdir src; echo a | tee notes src/a")
    before = state()
    await undone_after("mv notes NOTES; mv src SRC")
    assert state() == before


async def test_turns_are_taken_back_in_a_row_though_size_and_time_stay():
    Path("a").write_text("0")
    async with Undo(".") as undo:
        for number in "123":
            async with undo.record(number):
                status = os.stat("a")
                Path("a").write_text(number)
                os.utime("a", ns=(status.st_atime_ns, status.st_mtime_ns))
        for number, content in zip("321", "210", strict=True):
            await undo.take_back(number)
            assert Path("a").read_text() == content
        assert await undo.take_back("1") is None


async def test_no_setting_changes_a_byte_or_runs_a_command_or_reaches_the_repository(monkeypatch):
    sh(r"""
        printf 'a\r\nb\n$Id: x $\n' > a.txt; git init -q; git add .; git commit -qm one
        printf '#!/bin/sh\ntouch %s/../outside/ran; cat\n' $PWD > ../home/spy; chmod +x ../home/spy
        for scope in --global --local; do
            for key in filter.spy.clean filter.spy.smudge core.fsmonitor merge.spy.driver; do
                git config $scope $key $HOME/spy
            done
            git config $scope core.autocrlf true
        done
        echo '* text eol=crlf ident filter=spy merge=spy' > .gitattributes
        mkdir bin; cp ../home/spy bin/git
    """)
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_TRACE"):
        monkeypatch.setenv(name, os.path.abspath(f"../outside/{name}"))
    monkeypatch.setenv("PATH", f"{os.path.abspath('bin')}:bin:{os.environ['PATH']}")
    before = state()
    await undone_after("echo new > a.txt; mkdir new; echo '* filter=spy' > new/.gitattributes")
    assert state() == before and os.listdir("../outside") == []


async def test_links_lead_no_change_out_of_the_root():
    sh("mkdir one two three; echo a | tee one/a two/a hard; echo a > ../outside/new")
    undone = await undone_after(
        """
        rm -r one; ln -s ../outside one; rm two/a; echo a > three/new
        rm hard; ln ../outside/new hard; echo b > ../outside/new; echo b > three/new
        """,
        then="rm -r two three; ln -s ../outside two; ln -s ../outside three",
    )
    assert state("../outside") == {"../outside/new": (Path("hard").stat().st_mode, b"b\n")}
    assert Path("one/a").read_text() == Path("hard").read_text() == "a\n"
    assert undone.left == {"two/a": "its folder is gone"}


async def test_ignored_files_come_back_and_a_changed_gitignore_deletes_nothing():
    sh(r"printf '.env\nbuild/\ndata/\n' > .gitignore; mkdir build; echo a | tee .env build/a kept")
    many_files("data")
    before = state()
    undone = await undone_after("echo kept > .gitignore; rm -r .env build; echo b > kept")
    assert state() == before and undone.unwatched == ["data/"]


@pytest.mark.parametrize(
    ("script", "left", "survivor"),
    [
        ("mv data moved", {"data/", "moved/"}, "moved/5"),
        ("rm data/??", {"data/"}, "data/5"),
        ("mv huge moved", {"huge", "moved"}, "moved"),
    ],
)
async def test_what_has_no_copy_is_named_and_never_deleted(script, left, survivor):
    sh("echo data/ > .gitignore; truncate -s 33M huge")
    many_files("data")
    undone = await undone_after(script)
    assert set(undone.left) == left and Path(survivor).exists()


async def test_a_pipe_does_not_hang_it():
    undone = await undone_after("mkfifo .gitignore; mkdir new")
    assert list(undone.left) == [".gitignore"] and undone.removed == ["new/"]


async def test_nested_repositories_have_their_files_back_and_keep_their_commits():
    sh("""
        git init -q; git init -q nested; cd nested; echo a > a; git add .; git commit -qm one; cd ..
        git -c protocol.file.allow=always submodule -q add $PWD/nested sub; git commit -qm one
    """)
    before = state("sub")
    undone = await undone_after("git status; rm -r sub; cd nested; echo b > a; git commit -qam two")
    assert state("sub") == before and Path("nested/a").read_text() == "a\n"
    assert list(undone.left) == ["nested/.git/"]


async def test_a_repository_under_any_name_is_left_alone():
    sh("git init -q; git commit -qm one --allow-empty; git init -q --bare remote")
    async with Undo(".") as undo:
        await turn(undo, "git push -q remote HEAD:main; mv .git saved")
        after = state()
        undone = await undo.take_back("turn")
    assert state() == after and "never changes a repository" in undone.left["saved/"]
    assert undone.unwatched == ["remote/", "saved/"]


async def test_databases_in_use_and_excluded_files_are_left_alone():
    with closing(sqlite3.connect("other.db", isolation_level=None)) as database:
        database.executescript("PRAGMA journal_mode = wal; CREATE TABLE t (a)")
        async with Undo(".", exclude=["chats.db", "logs"]) as undo:
            async with undo.record("turn"):
                database.execute("INSERT INTO t VALUES (1)")
                sh("mkdir logs; touch chats.db chats.db-wal logs/a")
            undone = await undo.take_back("turn")
    assert "other.db-wal" in undone.left and not (undone.restored or undone.removed)
    assert all(path.startswith("other.db") for path in undone.left)


async def test_two_on_one_folder_keep_their_own_turns():
    async with Undo(".") as one, Undo(".") as two:
        await turn(one, "touch one")
        await turn(two, "touch two")
        await one.take_back("turn")
        assert os.listdir() == ["two"]
        assert [folder.stat().st_mode & 0o077 for folder in private_folders()] == [0, 0]
    assert private_folders() == []


async def test_a_name_keeps_the_turns_and_nothing_else_for_later():
    Path("unchanged").write_bytes(os.urandom(500_000))
    sh(r"echo a > $'odd\xff'")
    before = state()
    async with Undo(".", name="chat") as undo:
        await turn(undo, "rm odd*")
        with pytest.raises(UndoError, match="Another undo"):
            async with Undo(".", name="chat"):
                pass
    assert sum(len(content or b"") for _, content in state(private_folders()[0]).values()) < 10_000
    async with Undo(".", name="chat"):
        pass
    async with Undo(".", name="chat") as undo:
        await undo.take_back("turn")
    assert state() == before


async def test_a_kill_loses_only_the_open_block_and_leftovers_are_swept():
    program = """if True:
        import anyio, os
        from fanloop_tools import Undo
        async def main():
            async with Undo(".") as unnamed, Undo(".", name="chat") as undo:
                async with undo.record("turn"):
                    open("first", "w").close()
                async with undo.record("turn"):
                    open("second", "w").close()
                    os._exit(0)
        anyio.run(main)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
    async with Undo(".", name="chat") as undo:
        undone = await undo.take_back("turn")
    assert os.listdir() == ["second"] and "killed" in undone.gap
    (kept,) = private_folders()
    os.utime(kept, (0, time.time() - 15 * 86_400))
    async with Undo("."):
        assert not kept.exists()


async def test_a_name_works_after_a_kill_while_its_folder_was_being_made():
    async with Undo(".", name="chat"):
        pass
    (private_folders()[0] / "git/HEAD").unlink()
    assert (await undone_after("touch new", name="chat")).removed == ["new"]


async def test_overlapping_and_cancelled_blocks_are_recorded():
    async with Undo(".") as undo:
        with anyio.CancelScope() as scope:
            async with undo.record("turn"):
                await turn(undo, "touch inner")
                with pytest.raises(UndoError, match="still running"):
                    await undo.take_back("turn")
                sh("touch outer")
                scope.cancel()
                await anyio.sleep_forever()
        sh("touch own")
        await undo.take_back("turn")
    assert os.listdir() == ["own"]


async def test_a_call_that_times_out_is_recorded_to_its_end():
    @tool(timeout=0.5)
    async def stall() -> None:
        async with undo.record("turn"):
            await anyio.Path("new").touch()
            await anyio.sleep_forever()

    model = ScriptedModel(call("stall"), "Done.")
    async with Undo(".") as undo:
        await turn(undo, "true")
        await Agent("small", tools=[stall], client=model.client()).run("Go.")
        assert (await undo.take_back("turn")).removed == ["new"]


async def test_a_long_session_stays_bounded():
    async with Undo(".") as undo:
        for number in range(210):
            async with undo.record(str(number)):
                Path("a").write_text(str(number))
        assert len(list(private_folders()[0].rglob("*.pack"))) < 20
        assert await undo.take_back("0") is None
        for number in range(209, 160, -1):
            await undo.take_back(str(number))
    assert Path("a").read_text() == "160"


async def test_a_point_that_fails_lets_the_block_run_and_is_told():
    async with Undo(".") as undo:
        await turn(undo, "true", "earlier")
        shutil.rmtree(private_folders()[0] / "git")
        sh("echo user > own")
        await turn(undo, "echo agent > new")
        undone = await undo.take_back("turn")
    assert "git fast-import failed" in undone.gap and sorted(os.listdir()) == ["new", "own"]


@pytest.mark.parametrize(
    ("folder", "variables", "complaint"),
    [
        ("~", {}, "home folder"),
        ("..", {}, "home folder"),
        (".", {"PATH": ""}, "needs git. Install"),
        (".", {"XDG_CACHE_HOME": "{root}/cache"}, "outside the project"),
    ],
)
async def test_it_says_why_it_cannot_work(folder, variables, complaint, root, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(root=root))
    with pytest.raises(UndoError, match=complaint):
        async with Undo(folder):
            pass
    assert os.listdir() == []
