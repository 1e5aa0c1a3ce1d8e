"""The scripted model's rules for `tool_addition` and `tool_removal` blocks."""

import anthropic
import pytest
from api_rules import HI, LONG, MARKER, assistant, definition, request, system, user

from fanloop.testing import ScriptedModel, check_request, text

BY_VALUE = "inline-tools-2026-09-15"
BY_REFERENCE = "mid-conversation-tool-changes-2026-07-01"
SEARCH = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}


def add(tool):
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}}


def remove(name):
    return {"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}}


def changing(*blocks, **fields):
    return request(HI, system(*blocks), **{"tools": [definition()], **fields})


@pytest.mark.parametrize(
    ("message", "body", "options"),
    [
        ("needs the beta", changing(remove("f")), {"betas": []}),
        ("needs the beta", changing(add(definition("g"))), {"betas": [BY_REFERENCE]}),
        ("anthropic-beta", request(), {"platform": "bedrock"}),
        ("anthropic-beta", request(), {"tool_changes": False}),
        ("not supported on this model", changing(remove("f"), model="claude-sonnet-5"), {}),
        ("paused turn", request(HI, assistant(SEARCH, FOUND), system(add(definition()))), {}),
        ("must match", changing(add(definition("no spaces"))), {}),
        ("cannot be defined", changing(add({"type": "computer_20251124", "name": "computer"})), {}),
        ("takes a reference", changing(add(definition()) | {"type": "tool_removal"}), {}),
    ],
)
def test_what_is_refused(message, body, options):
    with pytest.raises(ValueError, match=message):
        check_request(body, **{"betas": [BY_VALUE], **options})


@pytest.mark.parametrize(
    ("code", "block"),
    [
        ("tool_reference_unresolved", remove("g")),
        ("tool_name_conflict", add({"type": "web_search_20250305", "name": "f"})),
        ("available_tools_limit_exceeded", add(definition("g", description="x" * 2**22))),
    ],
    ids=["unresolved", "conflict", "limit"],
)
async def test_errors_have_their_codes(code, block):
    with pytest.raises(anthropic.BadRequestError) as raised:
        await ScriptedModel().client().beta.messages.create(**changing(block), betas=[BY_VALUE])
    assert raised.value.body["error"]["details"]["error_code"] == code


@pytest.mark.parametrize("tools", [[definition()], []], ids=["beside a tool", "alone"])
async def test_a_definition_keeps_the_cache_only_beside_a_loaded_tool(tools):
    create = ScriptedModel("One.", "Two.").client().beta.messages.create
    first = user(text(LONG) | MARKER)
    await create(**request(first, tools=tools), betas=[BY_VALUE])
    change = system(add(definition("g")), remove("g"))
    reply = await create(**request(first, change, tools=tools), betas=[BY_VALUE])
    assert bool(reply.usage.cache_read_input_tokens) == bool(tools)
