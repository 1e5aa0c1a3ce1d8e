"""The cases of the ready-made tools, and of the coding agent."""

import subprocess
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from fanloop.testing import ScriptedModel, call
from fanloop_tools import (
    Skills,
    calculator,
    coding_agent,
    file_tools,
    keep_long_results,
    project_instructions,
    shell_tool,
)

from ..workloads import MODEL
from .common import LINE, one_round, plain


async def calculate(size):
    await one_round(
        [calculator], [call("calculator", expression="(17.5 + 4) * 2 ** 10")] * size, "22016"
    )


@asynccontextmanager
async def in_a_tree(step, size):
    with TemporaryDirectory() as root:
        for n in range(size):
            (folder := Path(root, f"{n // 100:03}")).mkdir(exist_ok=True)
            (folder / f"{n}.txt").write_text(LINE * 40)
        (folder / "last.md").write_text("needle 7\n")
        yield partial(one_round, file_tools(root), [step], "last.md")


@asynccontextmanager
async def in_a_file(make_calls, expected, size):
    with TemporaryDirectory() as root:
        Path(root, "f").write_text(LINE * (size - 1) + "needle\n", newline="\r\n")
        yield partial(one_round, file_tools(root), make_calls(size), expected)


@asynccontextmanager
async def shell(size):
    command = f"head -c {size} /dev/zero | tr '\\0' x; echo end"
    yield partial(one_round, [shell_tool(approval=False)], [call("shell", command=command)], "xend")


def read_end(size):
    return [call("read_file", path="f", start_line=max(1, size - 9))]


def write(size):
    # Other content would need a read in an earlier reply. The file is saved anew either way.
    return [call("write_file", path="f", content=LINE * (size - 1) + "needle\n")]


def edit(_):
    return [call("edit_file", path="f", old_text="needle", new_text="needle")]


def text_of(size):
    return "Größe: 12 µm, naïve café\n" * (max(size, 60_000) // 25)


def rows_of(size):
    return [{"id": n, "name": f"row {n}", "tags": ["a", "b"]} for n in range(max(size, 2000))]


@asynccontextmanager
async def long_result(make, size):
    """Even the tiny value is long enough to be kept."""
    value = make(size)

    async def export():
        return value

    middleware = [keep_long_results()]
    yield partial(
        one_round, [export], [call("export")], "All of it is in", tool_middleware=middleware
    )


@asynccontextmanager
async def in_a_project(action, size):
    """A repository of `size` folders. One in ten has instructions, and there are as many skills."""
    with TemporaryDirectory() as root:
        subprocess.run(["git", "init", "-q", root], check=True)
        Path(root, "AGENTS.md").write_text(LINE * 100)
        for n in range(size):
            (folder := Path(root, f"part{n // 30}", f"package{n}")).mkdir(parents=True)
            for name in ["a.py", "b.py", "c.py", *["AGENTS.md"] * (n % 10 == 0)]:
                (folder / name).write_text(LINE)
        for n in range(size // 10):
            (folder := Path(root, ".agents", "skills", f"skill-{n}")).mkdir(parents=True)
            front = f"name: skill-{n}\ndescription: {LINE}metadata:\n  version: '1.{n}'"
            (folder / "SKILL.md").write_text(f"---\n{front}\n---\n{LINE * 100}")
        yield partial(action, root)


async def read_instructions(root):
    assert "package0/AGENTS.md" in project_instructions(root)


async def use_a_skill(root):
    await one_round(Skills(root).tools, [call("read_skill", name="skill-0")], LINE)


async def code(root):
    steps = [
        call("read_file", path="part0/package0/a.py"),
        call("edit_file", path="part0/package0/a.py", old_text="fox", new_text="fox"),
        call("shell", command="true"),
    ]
    model = ScriptedModel(*steps, "Done.", record=False, strict=False)
    result = await coding_agent(MODEL, root, client=model.client()).run("Go.")
    items = result.conversation.transcript()
    assert [item.state for item in items if item.type == "call"] == ["ok"] * 3


CASES = [
    (
        "Search, 2 kB a file",
        "files",
        10,
        10_000,
        partial(in_a_tree, call("search_files", pattern=r"needle \d")),
    ),
    ("List by glob", "files", 10, 10_000, partial(in_a_tree, call("list_files", glob="**/*.md"))),
    ("Read the last ten lines", "lines", 10, 200_000, partial(in_a_file, read_end, "needle")),
    ("Write", "lines", 10, 20_000, partial(in_a_file, write, "Wrote")),
    ("Edit", "lines", 10, 200_000, partial(in_a_file, edit, "Replaced 1")),
    ("Shell output", "bytes", 10, 100_000_000, shell),
    ("Calculator, one round", "calls", 1, 200, plain(calculate)),
    (
        "A long text, kept in a file",
        "characters",
        1_000_000,
        10_000_000,
        partial(long_result, text_of),
    ),
    ("A long JSON result, kept in a file", "rows", 10_000, 100_000, partial(long_result, rows_of)),
    ("`project_instructions`", "folders", 200, 2000, partial(in_a_project, read_instructions)),
    (
        "`Skills`, one for ten folders, and one read",
        "folders",
        200,
        2000,
        partial(in_a_project, use_a_skill),
    ),
    (
        "`coding_agent`, made for a read, an edit and a command",
        "folders",
        200,
        2000,
        partial(in_a_project, code),
    ),
]
