"""The files that Claude Code, Claude Desktop, Cursor and VS Code write."""

import json
import sys
from pathlib import Path

import anyio
import pytest
from mcp_support import BARE, listening
from tool_support import use

from fanloop.testing import call
from fanloop_tools.mcp import connect, load_config

SHOWS_ITS_ENVIRONMENT = {"command": sys.executable, "args": ["-S", BARE]}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def names(servers):
    return [server.name for server in servers]


async def environment_of(path, **options):
    """What the server `s` of a file is started with."""
    servers = await anyio.to_thread.run_sync(lambda: load_config(path, **options))
    async with connect(servers) as tools:
        return json.loads((await use(tools, call("s__env")))[0])


async def test_a_config_file_opens_its_servers_without_the_secrets_of_the_host(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOST_SECRET", "hush")
    monkeypatch.setenv("GIVEN", "é")
    entry = {
        "command": sys.executable,
        "args": ["-S", BARE],
        "env": {"A": "${GIVEN}", "B": "${UNSET_NAME:-b}"},
        "icon": 1,
    }
    (path := tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": {"s": entry, "off": {"disabled": True}}})
    )
    async with connect(
        await anyio.to_thread.run_sync(lambda: load_config(path, only=["env"]))
    ) as tools:
        env = json.loads((await use(tools, call("s__env")))[0])
    assert (len(tools), env["A"], env["B"]) == (1, "é", "b")
    assert "HOST_SECRET" not in env


async def test_a_file_of_vs_code_is_honoured(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON", sys.executable)
    project = tmp_path / "project"
    save(project / ".env", '\ufeffKEY="a${b}" # why\r\nexport PORT=1\r\nGONE=1\r\n')
    (project / "server.py").symlink_to(BARE)
    path = save(
        project / ".vscode" / "mcp.json",
        """{
          // Asked for at the first start.
          "inputs": [{"id": "token", "password": true}, {"id": "region", "default": "eu"}],
          "servers": {
            "s": {
              "type": "stdio", /* relative to the project */
              "command": "${env:PYTHON}",
              "args": ["-S", "server.py", 8080,],
              "envFile": "${workspaceFolder}/.env",
              "env": {
                "TOKEN": "${input:token}", "REGION": "${input:region}", "URL": "http://a/*b*/,}",
                "PORT": 3.10, "DEBUG": true, "GONE": null,
                "WHERE": "${userHome}${/}${workspaceFolderBasename}",
                "ROOT": "${UNSET_NAME:-${CLAUDE_PROJECT_DIR}}",
              },
            },
          },
        } // end""",
    )
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    env = await environment_of(path, inputs={"token": "${hush}"})
    expected = {
        "KEY": "a${b}",
        "TOKEN": "${hush}",
        "REGION": "eu",
        "URL": "http://a/*b*/,}",
        "PORT": "3.10",
        "DEBUG": "true",
        "GONE": None,
        "WHERE": str(Path.home() / "project"),
        "ROOT": str(project),
    }
    assert {name: env.get(name) for name in expected} == expected


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("file", "given", "expected"),
    [
        ("project/.cursor/mcp.json", None, "project"),
        ("project/.mcp.json", None, "project"),
        ("project/.mcp.json", "home", "home"),
        ("home/.cursor/mcp.json", None, "."),
        ("home/Claude/claude_desktop_config.json", None, "."),
    ],
)
async def test_the_workspace_is_the_files_project(tmp_path, monkeypatch, file, given, expected):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    entry = {**SHOWS_ITS_ENVIRONMENT, "env": {"ROOT": "${workspaceFolder}"}}
    path = save(tmp_path / file, {"mcpServers": {"s": entry}})
    env = await environment_of(path, workspace=given)
    assert env["ROOT"] == str(tmp_path / expected)


@pytest.mark.slow
async def test_an_input_reaches_a_header(tmp_path):
    with listening(BARE, "http", 404, env={"A": "b"}) as (url, _):
        entry = {"url": url, "headers": {"Authorization": "Bearer ${input:token}"}}
        path = save(tmp_path / "mcp.json", {"servers": {"s": entry}})
        assert (await environment_of(path, inputs={"token": "right"}))["A"] == "b"


def test_the_settings_of_vs_code_may_hold_servers(tmp_path):
    settings = {"editor.tabSize": 2, "mcp": {"servers": {"s": {"command": "x"}}}}
    assert names(load_config(save(tmp_path / "settings.json", settings))) == ["s"]


def test_claude_codes_own_file_gives_the_users_servers_and_this_projects(tmp_path):
    entry = {"type": "stdio", "command": "x", "args": [], "env": {}}
    project = {"mcpServers": {"local": entry, "both": entry}, "disabledMcpServers": ["off"]}
    config = {
        "mcpServers": {"user": entry, "off": entry, "both": {"type": "ws"}},
        "projects": {
            str(tmp_path / "here"): project,
            str(tmp_path / "there"): {"mcpServers": {"other": entry}},
        },
    }
    path = save(tmp_path / ".claude.json", config)
    (tmp_path / "here" / ".git").mkdir(parents=True)
    for workspace in ("here", "here/src"):
        assert names(load_config(path, workspace=tmp_path / workspace)) == ["user", "both", "local"]
    assert names(load_config(path, workspace=tmp_path)) == ["user", "off"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"url": "http://127.0.0.1", "headers": {"A": "${input:api-key}"}}, "inputs={'api-key'"),
        ({"command": "x", "args": ["${command:pickFolder}"]}, "${command:pickFolder}"),
        ({"command": "x", "env": {"A": "${config:a.b}"}}, "${config:a.b}"),
        ({"command": "${env:UNSET_NAME}"}, "UNSET_NAME is not set"),
        ({"command": "x", "envFile": "no-such.env"}, "no-such.env"),
        ({"command": "x", "sandboxEnabled": True}, "sandboxEnabled"),
        ({"url": "http://127.0.0.1", "oauth": {"clientId": "a"}}, "oauth"),
        ({"url": "http://127.0.0.1", "auth": {"CLIENT_ID": "a"}}, "auth"),
        ({"url": "http://127.0.0.1", "headersHelper": "./token"}, "headersHelper"),
        ({"type": "ws", "url": "ws://127.0.0.1"}, "'ws'"),
        ({"url": "unix:///server.sock"}, "http://"),
        ("npx server", "Expected `object`"),
    ],
)
def test_an_entry_that_cannot_be_honoured_is_named_and_spares_the_others(
    tmp_path, caplog, entry, cause
):
    path = save(tmp_path / "mcp.json", {"servers": {"odd": entry, "good": {"command": "x"}}})
    servers = load_config(path)
    assert names(servers) == ["good"]
    assert cause in servers.left_out["odd"]
    assert "mcp_server_left_out" in caplog.text and "server='odd'" in caplog.text


def test_fields_that_have_no_effect_are_named(tmp_path, caplog):
    entry = {"command": "x", "description": "Tea.", "disabledTools": ["order"]}
    assert names(load_config(save(tmp_path / "mcp.json", {"mcpServers": {"s": entry}}))) == ["s"]
    assert "server='s' fields=['disabledTools']" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_may_be_saved_on_windows(tmp_path, encoding):
    text = json.dumps({"mcpServers": {"café": {"command": "x"}}}, indent=2, ensure_ascii=False)
    (path := tmp_path / "mcp.json").write_text(text, encoding, newline="\r\n")
    assert [server.name for server in load_config(path)] == ["café"]


@pytest.mark.parametrize(
    ("servers", "cause"),
    [
        ('{"s": {"command": "x"]}', "line 1 column"),
        (r'{"s": {"command": "C:\Users"}}', "escape"),
        ("[]", 'no "mcpServers" object'),
        ('{"s": {"command": "x"}, "s": {"command": "y"}}', "'s' is given twice"),
        ('{"s": {"comand": "x"}}', "either a command or a url"),
        ('{"s": {"command": "x", "args": "-v"}}', r"server 's'.*array.*args"),
        ('{"s": {"url": "localhost:1"}}', "http://"),
        ('{"s": {"command": "${UNSET_NAME}"}}', "UNSET_NAME is not set"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, servers, cause):
    (path := tmp_path / "mcp.json").write_text(f'{{"mcpServers": {servers}}}')
    with pytest.raises(ValueError, match=rf"mcp\.json.*{cause}"):
        load_config(path)
