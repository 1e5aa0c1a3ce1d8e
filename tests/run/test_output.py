"""Typed output."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field, RootModel, create_model
from support import MODEL, reloaded, scripted

from fanloop import Agent, InvalidOutput
from fanloop.testing import ScriptedModel


class Score(BaseModel):
    stars: int = Field(le=5)


@dataclass
class Excuse:
    why: str


class Tally(BaseModel):
    counts: list[dict[str, int]] | None


class Cat(BaseModel):
    kind: Literal["cat"]
    score: Score | None = None


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    branches: list["Tree"]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


def schema_of(request):
    return request["output_config"]["format"]["schema"]


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Score, '{"stars": 4}', Score(stars=4)),
        (Excuse, '{"why": "rain"}', Excuse("rain")),
        (list[Score], '[{"stars": 1}]', [Score(stars=1)]),
        (Score | Excuse, '{"why": "rain"}', Excuse("rain")),
        (Score | None, "null", None),
        (Score | None, '{"stars": 4}', Score(stars=4)),
        (list[Score] | Excuse, "[]", []),
        (int | None, "3", 3),
        (Pet, '{"kind": "cat", "score": {"stars": 1}}', Cat(kind="cat", score=Score(stars=1))),
        (RootModel[Pet], '{"kind": "dog"}', RootModel[Pet](Dog(kind="dog"))),
        (RootModel[Score], '{"stars": 4}', RootModel[Score](Score(stars=4))),
        (Tree, '{"branches": [{"branches": []}]}', Tree(branches=[Tree(branches=[])])),
    ],
)
async def test_the_answer_is_an_instance_of_the_type(output, text, value):
    agent, model = scripted(text, output=output, params={"output_config": {"effort": "low"}})
    result = await agent.run("Go")
    config = model.requests[0]["output_config"]
    assert (config["effort"], config["format"]["type"]) == ("low", "json_schema")
    assert result.output == (await agent.run(conversation=result.conversation)).output == value
    schema = schema_of(model.requests[0])
    assert Draft202012Validator(schema).is_valid(json.loads(text))
    assert "$ref" not in schema and not {"anyOf", "$defs"} <= schema.keys()


@pytest.mark.parametrize("text", ['{"final_answer": {"branches": []}}', '{"branches": []}'])
async def test_a_recursive_union_is_asked_for_inside_an_object(text):
    agent, model = scripted('{"final_answer": 3}', "[", text, output=Tree | None)
    assert (await agent.run("Go")).output == Tree(branches=[])
    assert Draft202012Validator(schema_of(model.requests[0])).is_valid({"final_answer": None})


async def test_a_union_of_much_shared_models_keeps_a_small_schema():
    level = Score
    for depth in range(25):
        level = create_model(f"Level{depth}", left=(level, ...), right=(level, ...))
    agent, model = scripted('{"final_answer": null}', output=level | None)
    assert (await agent.run("Go")).output is None
    assert len(json.dumps(schema_of(model.requests[0]))) < 10_000


async def test_an_answer_that_fits_two_types_becomes_the_first():
    @dataclass
    class Reason:
        why: str

    for first, second in [(Excuse, Reason), (Reason, Excuse)]:
        agent, _ = scripted('{"why": "rain"}', output=first | second)
        assert (await agent.run("Go")).output == first("rain")


async def test_an_invalid_answer_is_asked_for_again_with_its_errors():
    agent, model = scripted('{"stars": 9}', '{"stars": 5}', output=Score)
    assert (await agent.run("Go")).output == Score(stars=5)
    assert (
        "stars: Input should be less than or equal to 5"
        in model.requests[1]["messages"][-1]["content"][0]["text"]
    )


async def test_asking_again_is_bounded():
    agent, model = scripted(respond=lambda _: "not JSON", output=Score)
    with pytest.raises(InvalidOutput) as raised:
        await agent.run("Go")
    assert (len(model.requests), raised.value.result.text) == (3, "not JSON")
    with pytest.raises(RuntimeError, match="No output"):
        _ = raised.value.result.output


@pytest.mark.parametrize(
    "output", [dict, dict[str, int], Tally, list[Any], tuple[int, str], Any, Agent]
)
def test_a_type_that_the_api_cannot_express_is_refused(output):
    with pytest.raises(TypeError, match="cannot be an output type"):
        Agent(MODEL, output=output)


async def test_narration_before_a_server_tool_is_not_part_of_the_output():
    search = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}
    agent, _ = scripted(["Let me search.", search, found, '{"stars": ', "3}"], output=Score)
    assert (await agent.run("Go")).output == Score(stars=3)


@pytest.mark.parametrize(
    ("output", "answer", "expected"),
    [
        (list[Score], '[{"stars": 4}]', [Score(stars=4)]),
        (Score | Excuse, '{"why": "No."}', Excuse("No.")),
        (str, "Four.", "Four."),
    ],
)
async def test_a_stored_answer_is_read_without_a_request(output, answer, expected):
    agent, model = scripted(answer, output=output)
    stored = reloaded((await agent.run("Rate it.")).conversation)
    assert agent.output_of(stored) == expected
    assert len(model.requests) == 1


async def test_only_an_answer_that_fits_is_read():
    agent, _ = scripted('{"stars": 4}', '{"stars": 2}', output=Score)
    conversation = (await agent.run("Rate it.")).conversation
    with pytest.raises(ValueError, match="why"):
        agent.replace(output=Excuse).output_of(conversation)
    with pytest.raises(TypeError, match="takes a Conversation"):
        agent.output_of("job/1")
    await conversation.add_prompt("Again.")
    with pytest.raises(RuntimeError, match="unfinished"):
        agent.output_of(conversation)
    await agent.run(conversation=conversation)
    await conversation.rewind()
    assert agent.output_of(conversation) == Score(stars=4)


@pytest.mark.parametrize(
    ("answer", "needs_schema"),
    [("Four stars.", True), ('{"rating": 4}', True), ('{"stars": 7}', False)],
)
async def test_a_repair_has_the_schema_if_the_server_has_ignored_the_format(answer, needs_schema):
    model = ScriptedModel(answer, '{"stars": 4}')
    result = await Agent(MODEL, output=Score, client=model.client()).run("Rate it.")
    assert result.output == Score(stars=4)
    [note] = model.requests[1]["messages"][-1]["content"]
    schema = json.dumps(schema_of(model.requests[0]), separators=(",", ":"))
    assert (schema in note["text"]) == needs_schema
