"""A server's list of tools, and what is made of names and schemas."""

import json

import pytest
from jsonschema import Draft202012Validator
from mcp_support import bare, listing, pid_of
from tool_support import is_running, use

from fanloop.testing import call
from fanloop_tools.mcp import connect


async def test_every_page_is_listed_and_names_are_legal_and_unique():
    async with connect([bare(), bare(name="my server"), bare(name="my_server")]) as tools:
        assert len({each.name for each in tools}) == 3 * 14
        assert max(len(each.name) for each in tools) == 64
        reached = await use(tools, *[call(each.name) for each in tools[9:14]])
    assert [json.loads(text)[0] for text in reached] == ["a.b", "a_b", "a/b", "x" * 200, "x" * 201]
    assert tools[10].name == "s__a_b"


@pytest.mark.parametrize("flags", [[], ["endless"]])
async def test_an_empty_cursor_leads_to_the_next_page_and_a_repeated_one_ends_the_list(flags):
    async with bare("empty-cursor", *flags) as server:
        assert len(server.tools) == 14


async def test_a_server_that_refuses_its_own_empty_cursor_has_no_more_tools():
    async with bare("empty-cursor", "refuse-cursor") as server:
        assert len(server.tools) == 4


async def test_schemas_are_made_legal_and_arguments_arrive_as_the_server_names_them():
    async with bare(only=["echo", "either"]) as server:
        echo, either = (each.definition["input_schema"] for each in server.tools)
        (top,) = echo["properties"]
        (text,) = await use(server.tools, call("s__echo", **{top: 3, "ctx": 1, "self": 2}))
    assert "$" not in top and echo["required"] == [top]
    assert json.loads(text) == ["echo", {"$top": 3, "ctx": 1, "self": 2}]
    assert (
        "oneOf" not in either
        and list(either["properties"]) == ["id", "slug"]
        and "oneOf" in either["description"]
    )


async def test_a_tool_that_cannot_be_offered_is_named_and_the_others_are_kept(caplog):
    unusable = [
        {"name": "task", "execution": {"taskSupport": "required"}},
        {"name": "array", "inputSchema": {"type": "array"}},
        {"name": "text", "inputSchema": "none"},
        {"name": "properties", "inputSchema": {"properties": ["a"]}},
        {"name": "description", "description": 5},
    ]
    usable = {"name": "pid", "execution": {"taskSupport": "optional"}, "annotations": []}
    async with listing(*unusable, None, usable) as server:
        assert [tool.name for tool in server.tools] == ["s__pid"]
        assert is_running(await pid_of(server))
    assert list(server.left_out) == [*(entry["name"] for entry in unusable), "(unnamed)"]
    assert "MCP task" in server.left_out["task"]
    assert all(f"tool={name!r}" in caplog.text for name in server.left_out)


async def test_asking_for_a_tool_that_cannot_be_offered_raises():
    entry = {"name": "task", "execution": {"taskSupport": "required"}}
    with pytest.raises(ValueError, match=r"'task'.*MCP task"):
        await listing(entry, only=["task"]).open()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(3000, 0), (1, 3_000_000)], ids=["many", "large"])
async def test_an_endless_list_is_refused_at_its_limit(count, size):
    with pytest.raises(ConnectionError, match="over the limit of 10,000 tools or 16 MB"):
        await bare("flood", str(count), str(size)).open()


async def test_schemas_of_other_dialects_are_mended_and_the_rest_are_left_out():
    def taking(value):
        return {"type": "object", "properties": {"a": value}}

    mendable = {
        "tuple": taking({"type": "array", "items": [{"type": "integer"}]}),
        "bound": taking({"type": "number", "minimum": 0, "exclusiveMinimum": True}),
        "flag": taking({"type": "string", "required": False}),
        "null": taking({"anyOf": None}),
        "root_flag": {"type": "object", "required": False},
        "root_null": {"anyOf": None, "properties": None, "required": None},
        "branch": {"anyOf": [{"properties": {"$top": {}}, "required": ["$top"]}]},
        "empty": {"properties": []},
    }
    junk = {"type": "object", "oneOf": [5, {"properties": 5}], "required": [["a"]]}
    schemas = {"junk": junk, **mendable, "string": {"type": "string"}}
    entries = [{"name": name, "inputSchema": schema} for name, schema in schemas.items()]
    async with listing(*entries) as server:
        told = await use(server.tools, *[call(tool.name) for tool in server.tools])
    assert [json.loads(text)[0] for text in told] == list(mendable)
    assert list(server.left_out) == ["junk", "string"]
    for tool in server.tools:
        Draft202012Validator.check_schema(tool.definition["input_schema"])
