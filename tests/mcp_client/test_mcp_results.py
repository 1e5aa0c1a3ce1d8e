"""What the model gets of a server's result."""

import base64

from mcp_support import (
    bare,
    listing,
)
from tool_support import use

from fanloop.testing import call

PIXEL = "R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="


def text(value):
    return {"type": "text", "text": value}


def blob(data, media_type):
    resource = {"uri": "file:///a", "blob": base64.b64encode(data).decode()}
    return {"type": "resource", "resource": {**resource, "mimeType": media_type}}


async def seen_by_the_model(*replies):
    async with bare() as server:
        return await use(server.tools, *[call("s__reply", **reply) for reply in replies])


async def test_each_kind_of_result_reaches_the_model():
    pdf = {
        "uri": "file:///a.pdf",
        "mimeType": "application/pdf",
        "blob": base64.b64encode(b"%PDF-1.4").decode(),
    }
    mixed = [
        {"type": "image", "data": PIXEL, "mimeType": "image/gif"},
        {"type": "resource", "resource": pdf},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "inside"}},
        {"type": "resource_link", "uri": "file:///b.txt", "name": "b"},
        {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
    ]
    async with bare() as server:
        blocks, structured, failed, refused, malformed = await use(
            server.tools,
            call("s__reply", content=mixed),
            call("s__reply", content=[], structuredContent={"é": 1}),
            call("s__reply", content=[{"type": "text", "text": "out of stock"}], isError=True),
            call("s__refuse"),
            call("s__reply", content=5),
        )
    assert [block["type"] for block in blocks] == ["image", "document", "text", "text", "text"]
    assert (
        "inside" in blocks[2]["text"]
        and "file:///b.txt" in blocks[3]["text"]
        and "audio/wav" in blocks[4]["text"]
    )
    assert (structured, failed) == ('{"é": 1}', "error: out of stock")
    assert refused.startswith("error: ") and "no such city" in refused
    assert malformed.startswith("error: ") and "may have taken effect" in malformed


async def test_a_fault_inside_the_server_does_not_pass_for_a_call_without_effect():
    async with listing("crash", "refuse") as server:
        crashed, refused = await use(server.tools, call("s__crash"), call("s__refuse"))
    assert "may have taken effect" in crashed
    assert "may have taken effect" not in refused


async def test_structured_content_is_added_unless_the_content_holds_it():
    plants = {"plants": ["fern", "moss"]}
    long = "x" * 300
    cases = [
        (["Found 2 plants."], plants, 'Found 2 plants.\n{"plants": ["fern", "moss"]}'),
        (["fern"], plants, 'fern\n{"plants": ["fern", "moss"]}'),
        (["1"], {"sold": True}, '1\n{"sold": true}'),
        (["None."], {"plants": []}, 'None.\n{"plants": []}'),
        ([long], {"body": long, "page": 2}, long + '\n{"body": "[given above]", "page": 2}'),
        (['{"b":2,\n"a":1}'], {"a": 1, "b": 2}, '{"b":2,\n"a":1}'),
        (['Found: {"a": 1}'], {"a": 1}, 'Found: {"a": 1}'),
        (["fern", "moss"], plants, "fern\nmoss"),
        (["5"], {"result": 5}, "5"),
        (["5"], {"content": "5"}, "5"),
        (["Done."], {}, "Done."),
    ]
    replies = [
        {"content": list(map(text, texts)), "structuredContent": data} for texts, data, _ in cases
    ]
    assert await seen_by_the_model(*replies) == [expected for _, _, expected in cases]


async def test_a_file_is_not_repeated_as_text():
    data = base64.b64encode(base64.b64decode(PIXEL) + bytes(300)).decode()
    image = {"type": "image", "data": data, "mimeType": "image/gif"}
    repeated, described = await seen_by_the_model(
        {"content": [image], "structuredContent": {"content": [image]}},
        {"content": [image], "structuredContent": {"url": f"data:image/gif;base64,{data}", "n": 1}},
    )
    assert [block["type"] for block in repeated] == ["image"]
    assert described == [repeated[0], text('{"url": "[given above]", "n": 1}')]


async def test_a_blob_of_text_is_read():
    cases = [
        ("café".encode(), "text/plain", "café"),
        ("café".encode("latin-1"), "Text/CSV; charset=ISO-8859-1", "café"),
        ("café".encode("latin-1"), "text/plain", "caf\\xe9"),
        (b'{"a": 1}', "application/json", '{"a": 1}'),
        (b"<svg/>", "image/svg+xml", "<svg/>"),
        (b"notes", "application/octet-stream", "notes"),
        (
            b"PK\x03\x04\x00\xff",
            "application/zip",
            "[a file of type application/zip was left out: the model cannot read it]",
        ),
    ]
    seen = await seen_by_the_model(*[{"content": [blob(data, kind)]} for data, kind, _ in cases])
    assert seen == [f"[file:///a]\n{expected}" for _, _, expected in cases]


async def test_a_pdf_is_known_without_its_label():
    (blocks,) = await seen_by_the_model(
        {"content": [blob(b"%PDF-1.4", "application/octet-stream")]}
    )
    assert [block["type"] for block in blocks] == ["document"]
