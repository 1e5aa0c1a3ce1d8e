"""The agent that puts the ready-made parts together."""

import json
import shutil
from functools import partial

import anyio
import pytest
from sandbox_support import outside
from support import contents
from web_support import program

from fanloop import LimitReached
from fanloop.testing import ScriptedModel, call
from fanloop_tools import Sandbox, coding_agent

SKILL = "---\nname: release\ndescription: Prepares a release.\n---\nRun bump.sh.\n"


@pytest.fixture
def root(tmp_path):
    program("bwrap")
    skill = tmp_path / "project/.agents/skills/release"
    skill.mkdir(parents=True)
    (skill / "SKILL.md").write_text(SKILL)
    (skill / "bump.sh").write_text("echo 2.0 > version")
    (tmp_path / "project/AGENTS.md").write_text("Indent with tabs.")
    (tmp_path / "project/.env").write_text("KEY=hush")
    (tmp_path / "outside").write_text("mine")
    return tmp_path / "project"


@pytest.fixture
def make(root):
    async def make(*steps, **settings):
        model = ScriptedModel(*steps, "Done.")
        build = partial(coding_agent, "claude-sonnet-5-6", root, client=model.client(), **settings)
        return await anyio.to_thread.run_sync(build), model

    return make


async def test_it_follows_a_skill_without_approval_and_keeps_the_cache(make, root):
    agent, model = await make(
        call("update_todos", todos=[{"text": "Release", "status": "in_progress"}]),
        call("read_skill", name="release"),
        call("shell", command=f"sh {root}/.agents/skills/release/bump.sh"),
        call("write_file", path=".gitignore", content="version\n"),
        call("read_file", path="version"),
    )
    assert (await agent.run("Release it.")).text == "Done."
    system = json.dumps(model.requests[0]["system"])
    assert "Indent with tabs." in system and "Prepares a release." in system
    assert "Run bump.sh." not in system
    todos, skill, _, wrote, version = (contents(each)[0] for each in model.requests[1:])
    assert (todos, wrote, version) == ("0 of 1 done.", "Wrote 8 bytes.", "1\t2.0")
    assert "Run bump.sh." in skill
    assert len({json.dumps([each["system"], each["tools"]]) for each in model.requests}) == 1


async def test_no_tool_reaches_a_secret_or_the_outside(make, root):
    agent, model = await make(
        [
            call("shell", command="cat .env ../outside; echo theirs > ../outside"),
            call("read_file", path=".env"),
            call("search_files", pattern="hush|mine"),
            call("write_file", path="../outside", content="theirs"),
        ]
    )
    await agent.run("Look around.")
    seen = "".join(contents(model.requests[1]))
    assert "hush" not in seen and "mine" not in seen
    assert await anyio.Path(root.parent / "outside").read_text() == "mine"


async def test_the_file_tools_write_nothing_that_commands_may_not(make, root):
    script = """git init -q; mkdir hooks docs; echo old | tee hooks/a settings envrc; ln -s envrc .envrc
        git config core.hooksPath hooks; git config include.path ../later; git config --add include.path ../settings
        echo '# old' >settings"""
    await anyio.to_thread.run_sync(outside, root, script)
    calls = [
        call("shell", command="ln -s hooks link"),
        *(call("write_file", path=path, content="new") for path in ["link/b", "later", "docs/a"]),
        *(
            call("edit_file", path=path, old_text="old", new_text="new")
            for path in ["hooks/a", "settings", "envrc"]
        ),
        call("write_file", path="hooks.md", content="new"),
    ]
    agent, model = await make(calls, sandbox=Sandbox(read=["docs"]))
    await agent.run("Add a hook.")
    _, *refused, written = contents(model.requests[1])
    assert all("sandbox keeps it read-only" in each for each in refused)
    assert written == "Wrote 3 bytes."


async def test_a_skill_above_the_root_runs_and_keeps_its_secrets(root):
    def build():
        outside(root, "git init -q; mkdir part; echo hush >.agents/skills/release/.env")
        return coding_agent("claude-sonnet-5-6", root / "part", client=model.client())

    command = f"sh {root}/.agents/skills/release/bump.sh; cat version {root}/.agents/skills/*/.env"
    model = ScriptedModel(call("shell", command=command), "Done.")
    await (await anyio.to_thread.run_sync(build)).run("Release it.")
    assert contents(model.requests[1]) == ["2.0\n"]


async def test_the_tools_are_the_same_in_every_checkout_and_order_of_names(root):
    model = ScriptedModel("Done.", "Done.")
    copy = await anyio.to_thread.run_sync(shutil.copytree, root, root.with_name("copy"))
    for folder, names in [(root, [".a", ".b"]), (copy, [".b", ".a"])]:
        settings = {"client": model.client(), "sandbox": Sandbox(allow_hidden=names)}
        build = partial(coding_agent, "claude-sonnet-5-6", folder, **settings)
        await (await anyio.to_thread.run_sync(build)).run("Go.")
    assert model.requests[0]["tools"] == model.requests[1]["tools"]


async def test_what_the_sandbox_allows_is_open_to_the_file_tools_too(make):
    calls = [call("shell", command="cat .env"), call("read_file", path=".env")]
    agent, model = await make(calls, sandbox=Sandbox(allow_hidden=[".env"]))
    await agent.run("Read the key.")
    assert contents(model.requests[1]) == ["KEY=hush", "1\tKEY=hush"]


async def test_without_a_sandbox_a_command_waits_for_approval(make):
    agent, _ = await make(call("shell", command="ls"), sandbox=False)
    assert [each.name for each in (await agent.run("List.")).pending] == ["shell"]


@pytest.mark.parametrize("system", ["Be brief.", [{"type": "text", "text": "Be brief."}]])
async def test_given_settings_add_to_its_own(make, system):
    called = []

    async def export() -> str:
        return "a row\n" * 100_000

    async def note(call, next):
        called.append(call.name)
        return await next(call)

    agent, model = await make(call("export"), tools=[export], system=system, tool_middleware=[note])
    await agent.run("Export.")
    own, given = model.requests[0]["system"]
    assert "Indent with tabs." in own["text"] and given["text"] == "Be brief."
    assert {"shell", "edit_file", "export"} <= {tool.name for tool in agent.tools}
    assert called == ["export"] and "All of it is in" in contents(model.requests[1])[0]


async def test_other_settings_are_the_agent_s(make):
    agent, _ = await make(call("list_files"), call("list_files"), max_rounds=1)
    with pytest.raises(LimitReached, match="max_rounds"):
        await agent.run("List.")
    with pytest.raises(TypeError, match="colour"):
        await make(colour="red")


async def test_a_wrong_to_do_list_is_explained(make):
    agent, model = await make(call("update_todos", todos=[{"text": "Test", "status": "later"}]))
    await agent.run("Plan.")
    assert "in_progress" in contents(model.requests[1])[0]


async def test_where_there_is_no_sandbox_it_says_what_to_install(make, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match="apt install bubblewrap"):
        await make()
