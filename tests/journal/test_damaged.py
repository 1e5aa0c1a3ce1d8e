"""A document with a field of the wrong type is refused on loading, or else it works."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from api_rules import FOUND, FROM_CODE, IMAGE, SEARCH, assistant, result, system, use, user
from support import MODEL, noting, reloaded

from fanloop import Agent, Conversation, RunError, tool
from fanloop.testing import Failure, Reply, ScriptedModel, call, text, thinking

FIRST_FORMAT = Path(__file__).parents[1] / "fixtures" / "v1"
MISSING = object()
CITED = text("So.") | {"citations": [{"type": "char_location", "cited_text": "x"}]}


async def imported():
    return Conversation.from_messages(
        [
            user("Hi", IMAGE),
            system("Be brief."),
            assistant(thinking("Hm.") | {"signature": "s"}, SEARCH, FOUND, FROM_CODE, use("b")),
            user(result(content=[text("x")]), result("b", is_error=True), "More."),
            assistant(CITED),
        ]
    )


async def paused_in_a_subagent():
    async def look() -> list:
        return [IMAGE]

    inner = ScriptedModel(call("pay"))
    helper = Agent(MODEL, client=inner.client(), tools=[noting("pay", [], approval=True)])
    model = ScriptedModel(
        Reply(thinking("Hm."), SEARCH, FOUND, CITED, call("look"), container="box"),
        call("help", task="Pay."),
    )
    tools = [tool(look), helper.as_tool(name="help", description="Helps.")]
    conversation = (await Agent(MODEL, client=model.client(), tools=tools).run("Go.")).conversation
    assert conversation.pending[0].via == ("help",)
    await conversation.send("Hurry.")
    return conversation


async def revised_and_rewound():
    model = ScriptedModel("Seen.", Failure(400, message="bad image"), call("pay"), "Paid.")
    agent = Agent(MODEL, client=model.client(), tools=[noting("pay", [])])
    conversation = (await agent.run(["Look.", IMAGE])).conversation
    await agent.run("Pay.", conversation=conversation)
    await conversation.rewind()
    return conversation


def mutations(value):
    """Each copy of JSON data in which one field, at any depth, is gone or has another type."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            others = [None, 7, "x", [], [7], {"x": 7}]
            others = [each for each in others if type(each) is not type(value[key])]
            for other in [MISSING, *others, *mutations(value[key])]:
                changed = value.copy()
                if other is MISSING:
                    del changed[key]
                else:
                    changed[key] = other
                yield changed


async def use_every_part(conversation, agent):
    assert conversation.status and conversation.usage.total_tokens >= 0
    for read in (conversation.transcript, conversation.charges, conversation.to_json):
        read()
    assert all(isinstance(each.name, str) for each in conversation.pending)
    assert all(isinstance(b["type"], str) for m in conversation.messages for b in m["content"])
    with suppress(RunError):
        await agent.run("Next.", conversation=conversation)
    await conversation.rewind(0)
    conversation.transcript()


async def assert_each_mutation_is_refused_or_works(document):
    model = ScriptedModel(respond=lambda _: "Done.", strict=False, record=False)
    agent = Agent(MODEL, client=model.client())
    await use_every_part(Conversation.from_json(json.dumps(document)), agent)
    refused = 0
    for entries in mutations(document["entries"]):
        try:
            conversation = Conversation.from_json(json.dumps(document | {"entries": entries}))
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
        else:
            await use_every_part(conversation, agent)
    assert refused


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("make", [imported, paused_in_a_subagent, revised_and_rewound])
async def test_a_changed_document_is_refused_or_works(make):
    await assert_each_mutation_is_refused_or_works(json.loads((await make()).to_json()))


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("name", ["blocked", "compacted", "imported", "paused", "server_calls"])
async def test_a_changed_document_of_the_first_format_is_refused_or_works(name):
    document = json.loads((FIRST_FORMAT / f"{name}.json").read_bytes())
    await assert_each_mutation_is_refused_or_works(document)


def test_the_error_names_the_entry_and_the_field():
    entry = {"type": "input", "source": "prompt", "content": [{"type": "text", "text": 7}]}
    with pytest.raises(ValueError, match=r"Entry 0 .* `text` of a text block"):
        Conversation.from_entries([json.dumps(entry).encode()])


async def test_a_history_is_refused_on_import_or_can_be_read_back():
    for messages in mutations((await imported()).messages):
        try:
            conversation = Conversation.from_messages(messages)
        except ValueError:
            continue
        assert reloaded(conversation).transcript() == conversation.transcript()


@pytest.mark.parametrize(
    "block",
    [
        text("x") | {"citations": {"enabled": True}, "cache_control": "ephemeral"},
        {"type": "image", "source": {"type": "url", "url": {"url": "https://example.com"}}},
        {"type": "image_url", "image_url": None},
    ],
)
async def test_a_prompt_that_only_the_api_refuses_still_opens(block):
    conversation = Conversation()
    await conversation.add_prompt([block])
    assert reloaded(conversation).messages == [user(block)]


async def test_charges_after_any_negative_position_are_all_of_them():
    conversation = await revised_and_rewound()
    assert conversation.charges(after=-3) == conversation.charges()
