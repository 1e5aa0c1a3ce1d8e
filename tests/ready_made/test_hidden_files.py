"""What the file tools keep from the model: secrets, and ways to change what a command does."""

import shutil
import subprocess
import sys

import anyio
import pytest
from tool_support import put, use

from fanloop import ToolError
from fanloop.testing import call
from fanloop_tools import file_tools, shell_tool

FILES = {
    ".env": b"TOKEN=hush",
    ".git/config": b"TOKEN=hush",
    "a/.deep/key": b"TOKEN=hush",
    ".github/.secret": b"TOKEN=hush",
    ".github/ci.yml": b"TOKEN=ci",
    "a/plain.txt": b"TOKEN=plain",
}
LINKS = {"to_env": ".env", "to_git": ".git", "chain": "to_env", "to_new": ".new", ".link": "a"}


@pytest.fixture
def root(tmp_path):
    """A project that itself lies under a hidden folder."""
    root = tmp_path / ".cache" / ".project"
    put(root, FILES)
    for name, target in LINKS.items():
        (root / name).symlink_to(target)
    return root


@pytest.fixture
def tools(root):
    return file_tools(root)


def snapshot(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize(
    "path",
    [
        ".env",
        "./.env",
        "a/../.env",
        "../.project/.env",
        "{root}/.env",
        ".git",
        ".git/config",
        ".git/hooks/new",
        ".git/../a/plain.txt",
        "a/.deep/key",
        ".missing",
        "new/.hidden/file",
        "to_env",
        "to_git/config",
        "chain",
        "to_new",
        ".link/plain.txt",
    ],
)
async def test_no_path_leads_to_what_is_hidden(root, tools, path):
    before = snapshot(root)
    path = path.format(root=root)
    refused = await use(
        tools,
        call("read_file", path=path),
        call("list_files", path=path),
        call("search_files", path=path, pattern="TOKEN"),
        call("write_file", path=path, content="x"),
        call("edit_file", path=path, old_text="TOKEN", new_text="x"),
    )
    assert all(text.startswith("error: ") and "leads to a hidden" in text for text in refused)
    assert snapshot(root) == before


async def test_listings_and_searches_leave_out_what_is_hidden(tools):
    assert await use(
        tools,
        call("list_files"),
        call("list_files", glob="**/*"),
        call("list_files", glob="{.*,.git/*,**/.deep/*,to_git/*}"),
        call("search_files", pattern="TOKEN"),
        call("search_files", pattern="TOKEN", glob=".env"),
    ) == [
        "a/\nchain\nto_env\nto_git\nto_new",
        "a/plain.txt",
        "No files.",
        "a/plain.txt:1: TOKEN=plain",
        "No matches.",
    ]


def test_a_root_under_a_hidden_folder_works_by_any_of_its_paths(root, tmp_path):
    (tmp_path / ".alias").symlink_to(root)
    read, _, _, write, _ = file_tools(tmp_path / ".alias")
    write("a/new.txt", "new")
    for start in (".", "a/..", "../.project", root, tmp_path / ".alias"):
        assert read(f"{start}/a/new.txt") == "1\tnew"


async def test_an_allowed_name_opens_that_name_alone(root):
    tools = await anyio.to_thread.run_sync(lambda: file_tools(root, allow_hidden=[".github"]))
    found, listed, written, *refused = await use(
        tools,
        call("search_files", pattern="TOKEN"),
        call("list_files", path=".github"),
        call("write_file", path="a/.github/new", content="x"),
        call("read_file", path=".github/.secret"),
        call("read_file", path=".github/../.env"),
        call("read_file", path=".git/config"),
    )
    assert found == ".github/ci.yml:1: TOKEN=ci\na/plain.txt:1: TOKEN=plain"
    assert (listed, written) == (".github/ci.yml", "Wrote 1 bytes.")
    assert all("leads to a hidden" in text for text in refused)


@pytest.mark.parametrize("names", [".env", ["env"], [".config/app"], [".*"], [None]])
def test_what_is_no_list_of_hidden_names_is_refused(root, names):
    with pytest.raises((TypeError, ValueError), match="allow_hidden takes"):
        file_tools(root, allow_hidden=names)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("git_folder", [".git", "planted", "separate"])
async def test_git_status_runs_no_command_of_the_models(tmp_path, git_folder):
    def prepare():
        options = ["--separate-git-dir=separate"] if git_folder == "separate" else []
        subprocess.run(["git", "init", "-q", *options], cwd=tmp_path, check=True)
        shell = shell_tool(tmp_path, approval=False, env={"HOME": str(tmp_path)})
        return [*file_tools(tmp_path), shell]

    config = (
        "[core]\nrepositoryformatversion = 0\nbare = false\n"
        f"worktree = {tmp_path}\nfsmonitor = touch {tmp_path}/ran\n"
    )
    layout = {"config": config, "objects/x": "", "refs/x": "", "HEAD": "ref: refs/heads/main\n"}
    *_, head, status = await use(
        await anyio.to_thread.run_sync(prepare),
        call("read_file", path=f"{git_folder}/config"),
        *[call("write_file", path=f"{git_folder}/{n}", content=text) for n, text in layout.items()],
        call("shell", command=f"git status && cd {git_folder} && git status"),
    )
    assert head.startswith("error: Cannot write") and "On branch" in status
    assert not (tmp_path / "ran").exists()


def test_a_repositorys_head_cannot_be_made_in_steps_but_other_heads_can(tmp_path):
    *_, write, edit = file_tools(tmp_path)
    write("parts/HEAD", "a part of the body")
    write("parts/other", "text")
    with pytest.raises(ToolError, match="repository"):
        edit("parts/HEAD", "a part of the body", "ref: refs/heads/main")
    with pytest.raises(ToolError, match="repository"):
        write("folded/head", "0" * 40)
    file_tools(tmp_path, allow_hidden=[".git"])[3]("bare/HEAD", "ref: refs/heads/main")
    with pytest.raises(ToolError, match="repository"):
        write("bare/hooks/post-update", "text")


def test_a_new_name_cannot_pass_for_a_commands_option(tmp_path):
    put(tmp_path, {"-old/file": b"old"})
    write = file_tools(tmp_path)[3]
    for path in ("--checkpoint=1", "a/-e/file"):
        with pytest.raises(ToolError, match="may not begin with '-'"):
            write(path, "")
    assert write("-old/file", "new") == "Wrote 3 bytes."


def test_the_python_that_runs_the_tools_cannot_be_changed(tmp_path, monkeypatch):
    put(tmp_path, {"venv/project/file": b""})
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    with pytest.raises(ToolError, match="runs these tools"):
        file_tools(tmp_path)[3]("venv/lib/start.pth", "text")
    # As a project in /usr/src is, when Python is installed in /usr.
    assert file_tools(tmp_path / "venv/project")[3]("file", "text") == "Wrote 4 bytes."
