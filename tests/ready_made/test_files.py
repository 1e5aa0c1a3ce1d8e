import os
import re

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import scripted
from tool_support import put, use

from fanloop import Conversation, ToolError
from fanloop.testing import call
from fanloop_tools import file_tools


@pytest.fixture
def root(tmp_path):
    path = tmp_path / "root"
    path.mkdir()
    return path


@pytest.fixture
def tools(root):
    return file_tools(root)


async def test_calls_of_one_round_see_the_writes_before_them(tools):
    assert await use(
        tools,
        call("write_file", path="a/b.txt", content="one\ntwo\n"),
        call("read_file", path="a/b.txt"),
        call("edit_file", path="a/b.txt", old_text="two", new_text="deux"),
        call("search_files", pattern="^d"),
        call("list_files"),
        call("list_files", path="a"),
    ) == [
        "Wrote 8 bytes.",
        "1\tone\n2\ttwo",
        "Replaced 1 occurrence.",
        "a/b.txt:2: deux",
        "a/",
        "a/b.txt",
    ]


def test_readers_are_read_only_and_only_writers_ask(root):
    made = [
        (each.read_only, each.exclusive, each.approval) for each in file_tools(root, approval=True)
    ]
    assert made == [(True, False, False)] * 3 + [(False, True, True)] * 2
    names = [each.name for each in file_tools(root, read_only=True, prefix="x_")]
    assert names == ["x_read_file", "x_list_files", "x_search_files"]
    with pytest.raises(NotADirectoryError):
        file_tools(root / "missing")


async def test_a_read_is_bounded_and_says_how_to_go_on(root, tools):
    put(root, {"n": b"a\nb\nc\nd", "long": b"x" * 250_000 + b"\nnext\n", "empty": b""})
    middle, end, past, long, after, empty, missing = await use(
        tools,
        call("read_file", path="n", start_line=2, line_count=2),
        call("read_file", path=str(root / "n"), start_line=4, line_count=1),
        call("read_file", path="n", start_line=9),
        call("read_file", path="long"),
        call("read_file", path="long", start_line=2),
        call("read_file", path="empty"),
        call("read_file", path="missing"),
    )
    assert middle == "2\tb\n3\tc\n[There is more. Go on with start_line=4.]"
    assert (end, past, after, empty) == (
        "4\td",
        "[The file ends at line 4.]",
        "2\tnext",
        "[The file is empty.]",
    )
    assert long.endswith(
        "x[and 150,000 more characters]\n[There is more. Go on with start_line=2.]"
    )
    assert missing == "error: Cannot read 'missing': No such file or directory."


@pytest.mark.parametrize(
    "path",
    [
        "../root2/secret",
        "{outside}/secret",
        "to_folder/secret",
        "to_file",
        "dangling",
        "loop/../to_file",
    ],
)
async def test_no_path_leads_out(root, tools, path):
    put(outside := root.with_name("root2"), {"secret": b"hush"})
    links = {
        "to_folder": outside,
        "to_file": outside / "secret",
        "dangling": outside / "new",
        "loop": "loop",
    }
    for name, target in links.items():
        (root / name).symlink_to(target)
    path = path.format(outside=outside)
    *refused, searched, listed = await use(
        tools,
        call("read_file", path=path),
        call("list_files", path=path),
        call("search_files", path=path, pattern="h"),
        call("write_file", path=path, content="x"),
        call("edit_file", path=path, old_text="hush", new_text="x"),
        call("search_files", pattern="hush"),
        call("list_files", glob="../**"),
    )
    assert all(re.match("error: .*(outside the root|symbolic links)", text) for text in refused), (
        refused
    )
    assert (searched, listed) == ("No matches.", "No files.")
    assert {each.name: each.read_bytes() for each in outside.iterdir()} == {"secret": b"hush"}


async def test_pipes_folders_and_impossible_paths_are_refused(root, tools):
    os.mkfifo(root / "pipe")
    for path in ("pipe", ".", "a\0b", "x" * 300, "a/" * 3000):
        for text in await use(
            tools, call("read_file", path=path), call("write_file", path=path, content="x")
        ):
            assert text.startswith("error: Cannot ") and str(root) not in text
    assert await use(tools, call("search_files", pattern="x")) == ["No matches."]


@pytest.mark.parametrize(
    ("mark", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r\n"), ("", "\r")]
)
@pytest.mark.parametrize("last", ["", "\n"])
async def test_marks_and_line_ends_are_hidden_and_kept(root, tools, mark, end, last):
    def saved(text):
        return (mark + text.replace("\n", end)).encode()

    put(root, {"f": saved(f"café\ntwo\nthree{last}"), "g": saved("old\n")})
    conversation = Conversation()
    read, found, *_ = await use(
        tools,
        call("read_file", path="f"),
        call("search_files", pattern="^(café|three)$"),
        call("edit_file", path="f", old_text="café\ntwo", new_text="a\nb\nc"),
        call("read_file", path="g"),
        conversation=conversation,
    )
    await use(tools, call("write_file", path="g", content="new\ntext\n"), conversation=conversation)
    assert (read, found) == ("1\tcafé\n2\ttwo\n3\tthree", "f:1: café\nf:3: three")
    assert (root / "f").read_bytes() == saved(f"a\nb\nc\nthree{last}")
    assert (root / "g").read_bytes() == saved("new\ntext\n")


mixed = st.lists(st.sampled_from([b"a", b"\n", b"\r\n", b"a\ra", b"\xe9"]), max_size=6).map(
    b"".join
)


@given(before=mixed, after=mixed, end=st.sampled_from([b"\n", b"\r\n"]))
def test_an_edit_leaves_every_other_byte(tmp_path_factory, before, after, end):
    put(root := tmp_path_factory.mktemp("edit"), {"f": before + b"<" + end + b">" + after})
    file_tools(root)[-1]("f", "<\n>", "[\n\n]")
    assert (root / "f").read_bytes() == before + b"[" + end * 2 + b"]" + after


async def test_other_encodings_are_named_and_left_unharmed(root, tools):
    put(root, files := {"wide": "café".encode("utf-16"), "latin": "café".encode("latin-1")})
    found, latin, *refused = await use(
        tools,
        call("search_files", pattern="café"),
        call("read_file", path="latin"),
        call("read_file", path="wide"),
        *[call("edit_file", path=name, old_text="c", new_text="ç") for name in files],
        *[call("write_file", path=name, content="ç") for name in files],
    )
    assert re.search(r"Not all UTF-8.*latin", found) and re.search(
        r"Not searched.*UTF-16.*wide", found
    )
    assert latin.startswith("1\tcaf") and "not UTF-8" in latin
    assert all(text.startswith("error: ") and "UTF-8" in text for text in refused)
    assert {name: (root / name).read_bytes() for name in files} == files


async def test_a_search_finds_an_accent_that_is_saved_after_its_letter(root, tools):
    put(root, {"f": "cafe\u0301".encode()})
    assert await use(tools, call("search_files", pattern="café")) == ["f:1: café"]


async def test_an_edit_must_be_unambiguous(root, tools):
    put(root, {"f": b"aaa b b"})
    absent, twice, overlapping, everywhere = await use(
        tools,
        *[call("edit_file", path="f", old_text=old, new_text="x") for old in ("z", "b", "aa")],
        call("edit_file", path="f", old_text="b", new_text="c", replace_all=True),
    )
    assert "not found" in absent and "more than once" in twice and "more than once" in overlapping
    assert (everywhere, (root / "f").read_bytes()) == ("Replaced 2 occurrences.", b"aaa c c")


async def test_a_write_swaps_in_a_whole_file_and_keeps_its_mode_and_links(root, tools):
    put(root, {"f": b"old"})
    (root / "f").chmod(0o751)
    (root / "link").symlink_to("f")
    conversation = Conversation()
    await use(tools, call("read_file", path="f"), conversation=conversation)
    with open(root / "f") as reader:
        await use(tools, call("write_file", path="link", content="new"), conversation=conversation)
        assert reader.read() == "old"
    assert (root / "link").is_symlink() and (root / "f").read_text() == "new"
    assert (root / "f").stat().st_mode & 0o777 == 0o751


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs Linux's extended attributes")
def test_a_write_keeps_extended_attributes_and_moves_the_time_on(root, tools):
    put(root, {"f": b"old"})
    os.utime(root / "f", (1000, 1000))
    try:
        os.setxattr(root / "f", "user.origin", b"kept")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    tools[4]("f", "old", "new")
    assert os.getxattr(root / "f", "user.origin") == b"kept"
    assert (root / "f").stat().st_mtime > 1000


async def test_a_failed_write_leaves_the_old_file_and_no_draft(root, tools):
    resource = pytest.importorskip("resource")
    put(root, {"f": b"old"})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(ToolError, match="File too large"):
            await anyio.to_thread.run_sync(tools[3], "f", "x" * 200_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {each.name: each.read_bytes() for each in root.iterdir()} == {"f": b"old"}


async def test_runs_at_once_lose_no_edit(root, tools):
    put(root, {"f": "".join(f"<{n}>" for n in range(20)).encode()})
    async with anyio.create_task_group() as group:
        for n in range(20):
            agent, _ = scripted(
                call("edit_file", path="f", old_text=f"<{n}>", new_text="."), "Done.", tools=tools
            )
            group.start_soon(agent.run, "Go.")
    assert (root / "f").read_text() == "." * 20


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"glob": "*.py"}, "a.py src/b.py src/x/c.py"),
        ({"glob": "src/*.{py,md}"}, "src/b.py src/d.md"),
        ({"glob": "./src/**/*.py"}, "src/b.py src/x/c.py"),
        ({"glob": "x/*", "path": "src"}, "src/x/c.py"),
        ({"glob": "*", "path": "node_modules"}, "node_modules/f.py"),
        ({"glob": "*", "path": ".git"}, ".git/e.py"),
    ],
)
def test_globs(root, arguments, expected):
    names = ["a.py", "src/b.py", "src/x/c.py", "src/d.md", ".git/e.py", "node_modules/f.py"]
    put(root, dict.fromkeys(names, b""))
    tools = file_tools(root, allow_hidden=[".git"])
    assert tools[1](**arguments).split() == expected.split()


async def test_searches_and_listings_are_bounded_and_say_so(root, tools):
    put(
        root,
        {f"many/{n}": b"Hit" for n in range(1001)}
        | {"long.js": b"x" * 9999 + b"needle" + b"x" * 9999},
    )
    hits, names, long, *invalid = await use(
        tools,
        call("search_files", pattern="hit", ignore_case=True),
        call("list_files", path="many"),
        call("search_files", pattern="needle|Hit", glob="*.js"),
        call("search_files", pattern="("),
        call("search_files", pattern="x", glob="{a,b}" * 40),
    )
    assert hits.count("\n") == 200 and "Stopped at 200" in hits
    assert names.count("\n") == 1000 and "Stopped at 1000" in names
    assert "needle" in long and len(long) < 400
    assert all(text.startswith("error: The pattern or the glob is not valid") for text in invalid)


@pytest.mark.slow
async def test_a_pattern_that_would_take_for_ever_is_ended(root):
    put(root, {"f": b"aa\n" + b"a" * 100 + b"!\n"})
    tools = await anyio.to_thread.run_sync(lambda: file_tools(root, search_timeout=0.5))
    (text,) = await use(tools, call("search_files", pattern="(a+)+$"))
    assert text.startswith("error: The search was ended after 0.5 s") and text.endswith("f:1: aa")
