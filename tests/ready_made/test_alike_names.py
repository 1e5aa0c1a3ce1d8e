"""A name is found as it looks, however its accents and spaces are stored."""

import json

import pytest
from tool_support import use

from fanloop.testing import call
from fanloop_tools import file_tools

TYPED = "r\xe9sum\xe9 1"
DECOMPOSED = "re\u0301sume\u0301 1"
NARROW = "r\xe9sum\xe9\u202f1"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def tools(root):
    return file_tools(root)


@pytest.mark.parametrize(
    ("typed", "stored"),
    [(TYPED, DECOMPOSED), (TYPED, NARROW), (NARROW, DECOMPOSED), (NARROW, TYPED)],
)
async def test_every_tool_finds_the_one_file_and_makes_no_second(root, tools, typed, stored):
    (root / stored).mkdir()
    file = root / stored / f"{stored}.txt"
    file.write_text("one")
    path = f"{typed}/{typed}.txt"
    read, found, globbed, listed, *_ = await use(
        tools,
        call("read_file", path=path),
        call("search_files", pattern="one", path=typed, glob=f"{typed}.*"),
        call("list_files", glob=f"{typed}/*.txt"),
        call("list_files", path=typed),
        call("edit_file", path=path, old_text="one", new_text="two"),
        call("write_file", path=path, content="two"),
        call("write_file", path=f"{typed}/new.txt", content=""),
    )
    assert read == "1\tone" and found.endswith(":1: one")
    assert globbed == listed and ".txt" in listed
    assert file.read_text() == "two"
    assert set(root.rglob("*")) == {file.parent, file, file.with_name("new.txt")}


async def test_of_several_that_look_the_same_only_an_exact_name_is_taken(root, tools):
    names = ["a\xa0b", "a\u202fb"]
    for name in names:
        (root / name).write_text(str(names.index(name)))
    refusal, read = await use(
        tools,
        call("write_file", path="a b", content="x"),
        call("read_file", path=names[1]),
    )
    assert json.dumps(names) in refusal and read == "1\t1"
    assert len(list(root.iterdir())) == 2


@pytest.mark.parametrize(("target", "why"), [("outside", "outside"), ("root/.secret", "hidden")])
async def test_a_name_that_looks_the_same_opens_nothing_that_is_closed(root, tools, target, why):
    closed = root.parent / target
    closed.mkdir()
    for name in ("key", "a\xa0b", "a\u202fb"):
        (closed / name).write_text("secret")
    (root / NARROW).symlink_to(closed)
    paths = [f"{TYPED}/key", f"{TYPED}/a b", f"../{target}/a b"]
    refusals = await use(tools, *[call("read_file", path=path) for path in paths])
    assert all(why in each.rpartition("': ")[2] and "u202f" not in each for each in refusals)


async def test_a_loop_of_links_tells_no_name_outside_the_root(root, tools):
    for name in ("a\xa0b", "a\u202fb"):
        (root.parent / name).touch()
    (root / "loop").symlink_to("loop")
    (root / "up").symlink_to(root.parent)
    [refusal] = await use(tools, call("read_file", path="loop/../up/a b"))
    assert "u202f" not in refusal
