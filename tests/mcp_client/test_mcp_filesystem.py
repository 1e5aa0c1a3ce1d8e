"""The published npm package @modelcontextprotocol/server-filesystem, which .ci/run installs."""

import base64

import pytest
from mcp_support import npm_server
from tool_support import use

from fanloop.testing import call
from fanloop_tools.mcp import Server

pytestmark = pytest.mark.slow

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


@pytest.fixture
def server(tmp_path):
    node, main = npm_server("filesystem")
    return Server("fs", command=node, args=[main, tmp_path])


async def test_a_hundred_replies_of_three_edits_to_one_file_lose_none(server, tmp_path):
    path = tmp_path / "list.txt"
    path.write_text("".join(f"todo {item}.\n" for item in range(300)))

    def edit(item):
        change = {"oldText": f"todo {item}.", "newText": f"done {item}."}
        return call("fs__edit_file", path=str(path), edits=[change])

    async with server:
        for first in range(0, 300, 3):
            told = await use(server.tools, edit(first), edit(first + 1), edit(first + 2))
            assert not any(result.startswith("error: ") for result in told)
    assert path.read_text() == "".join(f"done {item}.\n" for item in range(300))


async def test_a_read_sees_the_write_before_it_and_not_the_one_after(server, tmp_path):
    path = str(tmp_path / "note.txt")
    versions = [f"version {number}" for number in range(10)]
    calls = []
    for version in versions:
        calls.append(call("fs__write_file", path=path, content=version))
        calls.append(call("fs__read_text_file", path=path))
    async with server:
        told = await use(server.tools, *calls)
    assert told[1::2] == versions
    assert server.left_out == {}


async def test_media_files_arrive_once(server, tmp_path):
    png = base64.b64decode(PNG) + bytes(91_000)
    (tmp_path / "a.png").write_bytes(png)
    (tmp_path / "a.txt").write_text("Words.")
    async with server:
        (image,), words = await use(
            server.tools,
            call("fs__read_media_file", path=str(tmp_path / "a.png")),
            call("fs__read_media_file", path=str(tmp_path / "a.txt")),
        )
    assert base64.b64decode(image["source"]["data"]) == png
    assert words == f"[{(tmp_path / 'a.txt').as_uri()}]\nWords."
