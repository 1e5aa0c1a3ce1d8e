"""What a sandboxed command can see of a project's hidden files, and what it can leave behind."""

import os
import subprocess
import sys

import anyio
import pytest
from sandbox_support import NEEDS_BUBBLEWRAP, home, make_shell, outside, root, wait_for
from tool_support import put, until, use

from fanloop.testing import call
from fanloop_tools import file_tools

__all__ = ["home", "root"]
pytestmark = [pytest.mark.slow, NEEDS_BUBBLEWRAP]

REPOSITORY = """
git init -q; mkdir -p .github/workflows .claude src/deep
echo .env | tee .gitignore .github/workflows/ci.yml .claude/settings.json src/.eslintrc src/a src/deep/b top >/dev/null
ln -s src/a .link; git add .; git commit -qm First
git remote add origin https://ann:hush@example.com/a.git
git config http.extraheader 'Authorization: hush'; git config url.https://hush@example.com/.insteadOf x:
"""
GIT = "git status --short; git diff; git log --format=%s"
SECRETS = "grep -rs hush . $(git rev-parse --git-common-dir); git config --list; git remote -v"


@pytest.fixture
def anyio_backend():
    return "asyncio"  # The work is done in threads and other processes.


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


async def test_secrets_are_not_seen_at_any_depth_or_time(root):
    names = [".env", ".env.local", "a/b/.npmrc", ".aws/credentials", ".chats.db", "a/.x y\n"]
    put(root, dict.fromkeys(names, b"hush") | {"a/b/open": b"seen"})
    before = names_in(root)
    shell = await make_shell(root)
    assert await shell("grep -rh -e hush -e seen .") == "seen\n"
    assert names_in(root) == before
    put(root, {"a/b/.env": b"hush", "new/.env": b"hush"})
    assert await shell("grep -rh -e hush -e seen .") == "seen\n"
    await shell("echo >.env; rm -rf .aws a .chats.db")
    assert all((root / name).read_bytes() == b"hush" for name in names)


async def test_a_secret_is_found_in_a_folder_that_had_long_been_unchanged(root, monkeypatch):
    monkeypatch.setattr("fanloop_tools._sandbox.survey._TICK_NS", 0)
    put(root, {"a/b/open": b""})
    shell = await make_shell(root)
    await shell(":")
    outside(root, "touch -r a/b time; echo hush >a/b/.env; touch -r time a/b")
    assert await shell("cat a/b/.env") == "[No output.]"


@pytest.mark.parametrize(
    "trick",
    [
        "mv a node_modules",
        "mkdir .pytest_cache; mv a/b .pytest_cache",
        "ln a/b/.env copy; mv a/b/.env a/b/.gitignore",
        "touch a/pyvenv.cfg a/HEAD; mkdir a/objects a/refs",
        "git init -q; git add -f .",
        "umount a/b/.env",
    ],
)
async def test_one_command_cannot_uncover_a_secret_for_the_next(root, trick):
    put(root, {"a/b/.env": b"hush"})
    shell = await make_shell(root)
    await shell(trick)
    for each in (shell, await make_shell(root)):
        assert "hush" not in await each("grep -r hush .")
    assert (root / "a/b/.env").read_bytes() == b"hush"


@pytest.mark.parametrize("place", ["top", "worktree", "submodule", "superproject", "subfolder"])
async def test_git_tells_the_truth_and_no_credentials(root, home, place):
    outside(home, "mkdir -p .config/git; echo '*.mine' >.config/git/ignore")
    outside(root, REPOSITORY)
    if place == "worktree":
        outside(root, "git worktree add -q ../linked")
        root = root.with_name("linked")
    elif place in ("submodule", "superproject"):
        outside(
            root.parent,
            """git init -q super; cd super; git -c protocol.file.allow=always submodule -q add ../project lib/sub
            git commit -qm Add; git -C lib/sub remote set-url origin https://hush@example.com/a.git""",
        )
        root = root.with_name("super") / ("lib/sub" if place == "submodule" else "")
    elif place == "subfolder":
        outside(root, "echo hush >.env")
        root /= "src"
    shell = await make_shell(root)
    assert await shell(GIT) == outside(root, GIT)

    changed = root / "lib/sub" if place == "superproject" else root
    outside(
        changed,
        "echo hush >.env; touch new a.mine; echo more | tee -a $(find . -name a -o -name .eslintrc)",
    )
    if place != "subfolder":
        outside(
            changed, "echo hush >.claude/settings.local.json; echo more >>.github/workflows/ci.yml"
        )
    outside(changed, "touch .staged; git add .staged")
    assert await shell(GIT) == outside(root, GIT)
    assert "hush" not in await shell(SECRETS + "; cat ../.env")
    assert "Read-only" in await shell("git commit -qam Mine")


async def test_a_repository_of_the_home_folder_is_not_shown(root, home):
    outside(home, "echo hush >.netrc; git init -q; git add .netrc; git commit -qm Dotfiles")
    shell = await make_shell(root)
    assert "not a git repository" in await shell("git show")


async def test_git_can_be_allowed_to_commit(root):
    outside(root, REPOSITORY)
    shell = await make_shell(root, allow_hidden=[".git"])
    assert await shell("echo more >>top; git commit -qam Second") == "[No output.]"
    assert outside(root, "git log -1 --format='%s %an' --name-only").split() == [
        "Second",
        "Ann",
        "top",
    ]
    assert "hush" not in await shell(SECRETS)


async def test_hooks_and_settings_that_exist_cannot_be_changed(root):
    outside(
        root,
        REPOSITORY
        + """mkdir -p tools/hooks; touch tools/check tools/settings; git config core.hooksPath tools/hooks
        git config include.path ../tools/settings; ln -s ../../tools/check .git/hooks/pre-push
        git init -q --bare src/bare; git init -q src/nested""",
    )
    files = """.git/hooks/pre-commit .git/config .git/commondir tools/hooks/pre-commit tools/check tools/settings
        src/bare/config src/nested/.git/config .claude/settings.json .claude/new .github/workflows/ci.yml"""
    folders = ".git tools/hooks tools src/nested .claude"
    before = names_in(root)
    shell = await make_shell(root)
    await shell(
        f"for p in {' '.join(files.split())}; do echo planted >>$p; done;"
        f"for p in {folders}; do mv $p $p-old; done"
    )
    assert names_in(root) == before
    assert outside(root, "grep -rl planted . || :") == ""


@pytest.mark.parametrize(
    ("command", "planted"),
    [
        ("git init -q", ".git"),
        ("git init -q a/b", "a/b/.git"),
        ("git init -q --bare a", "a/HEAD"),
        ("git init -q --bare .", "HEAD"),
        ("mkdir a; echo 'gitdir: ../b' >a/.git", "a/.git"),
        ("touch .envrc", ".envrc"),
        ("ln -s run .mcp.json", ".mcp.json"),
        ("mkdir -p a/.vscode; touch a/.vscode/tasks.json; chmod 500 a", "a/.vscode"),
        ("mkdir .claude; touch .claude/settings.json", ".claude"),
        ("mkdir -p .agents/skills", ".agents"),
        ("touch .envrc; for i in {1..25}; do d=$(printf %0200d); mkdir $d; cd $d; done", ".envrc"),
    ],
)
async def test_what_a_command_plants_is_set_aside(root, command, planted):
    shell = await make_shell(root)
    assert f'"{planted}" is now' in await shell(command)
    assert not os.path.lexists(root / planted)
    assert len(list(root.glob(f".set-aside/{planted.replace('/', '%')}.set-aside-*"))) == 1
    assert await shell("rm -rf 000*") == "[No output.]"


async def test_a_missing_folder_of_hooks_and_a_replaced_link_are_set_aside(root):
    outside(root, REPOSITORY + "git config core.hooksPath tools/hooks")
    shell = await make_shell(root)
    await shell("mkdir -p tools/hooks; touch tools/hooks/pre-commit; ln -sf top .link")
    assert not (root / "tools/hooks").exists() and not (root / ".link").exists()
    assert (root / "top").exists()


async def test_what_the_user_makes_meanwhile_is_never_lost(root):
    outside(
        root,
        REPOSITORY
        + "git checkout -qb other; touch .envrc; git add .; git commit -qm B; git checkout -q -",
    )
    shell = await make_shell(root)
    async with anyio.create_task_group() as group:
        group.start_soon(shell, wait_for("go"))
        await until((root / "started").exists)
        outside(root, "git checkout -q other; echo hush | tee .env .chats.db-wal .a.swp .mcp.json")
        assert "hush" not in await shell("cat .env .chats.db-wal")
        (root / "go").touch()
    assert {".envrc", ".env", ".chats.db-wal", ".a.swp"} <= names_in(root)
    assert [path.read_text() for path in root.glob(".set-aside/.mcp.json*")] == ["hush\n"]


@pytest.mark.parametrize("tools", [1, 2])
async def test_commands_that_overlap_neither_vouch_for_nor_disturb_each_other(root, tools):
    put(root, {"a/.env": b"hush"})
    shell = await make_shell(root)
    async with anyio.create_task_group() as group:
        plant = "cd a; git init -q; git add -f .env; cd ..; touch .envrc"
        group.start_soon(shell, f"{plant}; {wait_for('go')}; mv .envrc .mcp.json")
        await until((root / "started").exists)
        other = shell if tools == 1 else await make_shell(root)
        assert await other("cat a/.env") == "[No output.]"
        assert {".envrc", "a/.git"} <= names_in(root)
        (root / "go").touch()
    assert not {".envrc", ".mcp.json", "a/.git"} & names_in(root)


async def test_a_long_command_does_not_put_off_what_was_planted_before_it(root):
    shell = await make_shell(root)
    async with anyio.create_task_group() as group:
        group.start_soon(shell, f"touch .envrc; {wait_for('second')}")
        await until((root / "started").exists)
        group.start_soon(shell, f"touch second; {wait_for('go')}")
        await until(lambda: not (root / ".envrc").exists())
        (root / "go").touch()


@pytest.mark.parametrize(
    "work",
    [
        "git worktree add -q inner other",
        "git -c protocol.file.allow=always submodule -q add -b other $PWD inner",
        # The command ends after git has written .envrc, and before it writes the index.
        "git -c filter.slow.smudge='touch go; sleep 0.5; cat' checkout -q other",
    ],
)
async def test_what_the_users_git_makes_meanwhile_stays(root, work):
    branch = """git checkout -qb other; touch .envrc z; git add .; git commit -qm B; git checkout -q -
        echo 'z filter=slow' >.git/info/attributes"""
    outside(root, REPOSITORY + branch)
    shell = await make_shell(root)
    async with anyio.create_task_group() as group:
        group.start_soon(shell, wait_for("go"))
        await until((root / "started").exists)
        await anyio.to_thread.run_sync(outside, root, f"{work}; touch go")
    assert list(root.rglob(".envrc")) and not list(root.rglob("*set-aside*"))


async def test_a_deleted_hidden_file_is_for_the_user_to_restore(root):
    outside(root, REPOSITORY + "rm -r .claude")
    shell = await make_shell(root)
    await anyio.sleep(0.02)  # so that the index is plainly older than the command
    assert "set aside" in await shell("mkdir .claude; touch .claude/settings.json")
    async with anyio.create_task_group() as group:
        group.start_soon(shell, wait_for("go"))
        await until((root / "started").exists)
        outside(root, "git restore .claude; touch go")
    assert (root / ".claude/settings.json").read_text() == ".env\n"


async def test_a_command_cannot_revive_a_work_tree_that_the_user_has_removed(root):
    outside(root, REPOSITORY + "git worktree add -q inner; mv inner/.git link; rm -r inner")
    shell = await make_shell(root)
    await shell("mkdir -p inner/.claude; cp link inner/.git; touch inner/.claude/settings.json")
    assert names_in(root / "inner") == set()


async def test_what_is_set_aside_is_out_of_gits_sight_and_out_of_the_way(root):
    outside(root, "git init -q; echo .npmrc >.git/info/exclude")
    shell = await make_shell(root)
    await shell("mkdir build; echo hush >build/.npmrc")
    assert outside(root, "git status --short") == ""
    assert await shell("rm -r build; grep -r hush .; git status --short") == "[No output.]"


async def test_a_link_in_place_of_the_folder_for_what_is_set_aside_is_not_followed(root, home):
    (home / "other").mkdir()
    shell = await make_shell(root)
    await shell(f"ln -s {home}/other .set-aside; touch .envrc")
    assert names_in(home / "other") == set() and not (root / ".envrc").exists()


async def test_what_cargo_builds_keeps_its_names_and_can_be_cleaned(root):
    shell = await make_shell(root)
    files = "doc/.lock .rustdoc_fingerprint.json package/.cargo_vcs_info.json"
    assert (
        await shell(f"mkdir -p target/{{doc,package}}; cd target; touch {files}") == "[No output.]"
    )
    assert await shell("rm -r target") == "[No output.]"


async def test_git_lists_the_same_untracked_hidden_folders_inside_as_outside(root):
    outside(root, REPOSITORY + "echo '*.local' >>.gitignore; mkdir .empty")
    put(root, dict.fromkeys([".idea/a", ".github/new/a", ".mine/a.local", "b/.c/d"], b"hush"))
    shell = await make_shell(root)
    assert await shell(GIT) == outside(root, GIT)
    outside(root, "echo .idea >>.gitignore; touch .mine/b")
    assert await shell(GIT) == outside(root, GIT)
    assert "hush" not in await shell(SECRETS)


async def test_an_untracked_hidden_folder_that_is_allowed_is_shown_as_it_is(root):
    outside(root, "git init -q; mkdir .in .out; touch .in/a .out/b")
    shell = await make_shell(root, read=[".in"], write=[".out"])
    assert await shell("find .in .out -type f") == ".in/a\n.out/b\n"


async def test_programs_are_not_hidden_by_a_folder_to_read_around_them(root, home, monkeypatch):
    put(home, {".cargo/bin/a": b"", ".rustup/b": b"seen", ".cargo/credentials.toml": b"hush"})
    monkeypatch.setenv("PATH", f"{home}/.cargo/bin:{os.environ['PATH']}")
    shell = await make_shell(root, read=["~"])
    assert await shell("grep -rh -e seen -e hush ~") == "seen\n"


async def test_settings_that_an_included_file_names_cannot_be_changed(root):
    outside(
        root, "git init -q; mkdir conf hooks; touch conf/{a,b}; git config include.path ../conf/a"
    )
    shell = await make_shell(root)
    await shell(":")
    outside(root, "git config -f conf/a include.path b; git config -f conf/b core.hooksPath hooks")
    assert (await shell("touch conf/a conf/b hooks/pre-commit")).count("Read-only") == 3


async def test_a_folder_to_read_outside_the_root_keeps_its_secrets(root, home):
    outside(root.parent, REPOSITORY + "echo hush >.env")
    put(home, {"data/a": b"seen\n", "data/b/.env": b"hush", "data/out/.mine": b""})
    shell = await make_shell(root, read=["..", "~/data"], write=["~/data/out"])
    assert await shell("cat ~/data/a; rm ~/data/out/.mine") == "seen\n"
    assert await shell(GIT) == outside(root, GIT)
    assert "hush" not in await shell("grep -rs hush ~")
    async with anyio.create_task_group() as group:
        group.start_soon(shell, wait_for("go"))
        await until((root / "started").exists)
        outside(root, "touch ~/data/.envrc go")
    assert (home / "data/.envrc").exists()


async def test_planted_links_lead_nowhere(root, home):
    put(
        home,
        {"private/bin/python": b"hush", "private/lib/key": b"hush", "code/project/data/a": b""},
    )
    outside(home, "git init -q other; cd other; git commit -q --allow-empty -m hush")
    before = names_in(home / "private")
    shell = await make_shell(root, read=["data"])
    outside(root, "rm -r data")
    await shell(
        f"""for p in data .env node_modules link ~/code /tmp/.cache; do ln -s {home}/private $p; done
        mkdir -p venv/bin; touch venv/pyvenv.cfg; ln -s {home}/private/bin/python venv/bin"""
    )
    # As a command may leave when this process is killed before it can set them aside.
    outside(root, f"echo 'gitdir: {home}/other/.git' >.git; ln -s {home}/private data")
    text = await shell(f"grep -R hush . {home}/private; git log; git -C {home}/other log")
    assert "hush" not in text and "bwrap" not in text
    results = await use(
        await anyio.to_thread.run_sync(file_tools, root),
        call("read_file", path="link/lib/key"),
        call("write_file", path="link/new", content=""),
    )
    assert all("outside the root" in each for each in results)
    assert names_in(home / "private") == before


def test_the_environment_that_runs_the_tool_cannot_be_changed(root):
    outside(root, f"{sys.executable} -m venv --without-pip venv")
    program = """
import anyio, sys, sysconfig
from fanloop_tools import shell_tool
command = f"touch made {sysconfig.get_path('purelib')}/a.pth venv/bin/a; mv venv old; :"
print(anyio.run(lambda: shell_tool('.', sandbox=True)(command=command)))
"""
    before = names_in(root)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run(["venv/bin/python", "-c", program], cwd=root, env=environment, check=True)
    assert names_in(root) - before == {"made"}


async def test_too_many_hidden_files_are_named_as_the_cause(root):
    put(root, {f".{number}": b"" for number in range(3000)})
    shell = await make_shell(root)
    assert "more hidden files than" in await shell("touch made")
    assert not (root / "made").exists()


async def test_a_planted_environment_shows_nothing_but_an_installed_python(root, home):
    put(home, {"conda/lib/python3/os.py": b"", "conda/private/python": b"hush"})
    put(home, {"other/pyvenv.cfg": b"", "other/bin/a": b"hush"})
    shell = await make_shell(root)
    await shell(
        f"""mkdir -p venv/bin; touch venv/pyvenv.cfg; ln -s {home}/conda/private/python venv/bin
        ln -s {home}/other .venv; ln -s {home}/other .fanloop-a"""
    )
    assert "hush" not in await shell("grep -r hush ~")


async def test_the_file_tools_do_not_finish_a_repository_that_a_command_began(root):
    shell = await make_shell(root)
    await shell("mkdir -p a/objects; ln -s refs/heads/main a/HEAD")
    tools = await anyio.to_thread.run_sync(file_tools, root)
    (result,) = await use(tools, call("write_file", path="a/refs/x", content=""))
    assert "git repository's own files" in result


async def test_credentials_are_hidden_wherever_gits_settings_have_them(root):
    outside(root, "git init -q; echo '# url = https://hush@example.com' >>.git/config")
    shell = await make_shell(root)
    assert "hush" not in await shell("cat .git/config")
    outside(
        root,
        "git remote add a https://example.com/a?token=hush; git config remote.a.proxy ann:hush@proxy",
    )
    text = await shell("cat .git/config")
    assert "hush" not in text and "https://example.com/a" in text


async def test_a_home_folder_that_is_the_root_keeps_its_hidden_folders(home):
    put(home, {".gradle/gradle.properties": b"hush", ".ssh/id": b"hush"})
    shell = await make_shell(home)
    assert await shell("grep -r hush .; echo $HOME") == "/tmp\n"


async def test_a_folder_to_read_shows_what_git_does_not_track(root):
    put(root, {".claude/skills/s/SKILL.md": b""})
    outside(
        root,
        "git init -q; git add .; cd .claude; echo new >skills/s/run; echo hush | tee key skills/s/.env",
    )
    shell = await make_shell(root, read=[".claude/skills/s"])
    assert await shell("grep -rh -e new -e hush .claude") == "new\n"
