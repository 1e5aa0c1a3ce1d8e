"""Typed output."""

from dataclasses import dataclass
from typing import Any

import pytest
from pydantic import BaseModel, Field
from support import MODEL, scripted

from fanloop import Agent, InvalidOutput


class Score(BaseModel):
    stars: int = Field(le=5)


@dataclass
class Excuse:
    why: str


class Tally(BaseModel):
    counts: list[dict[str, int]] | None


@pytest.mark.parametrize(
    ("output", "text", "value"),
    [
        (Score, '{"stars": 4}', Score(stars=4)),
        (Excuse, '{"why": "rain"}', Excuse("rain")),
        (list[Score], '[{"stars": 1}]', [Score(stars=1)]),
        (Score | Excuse, '{"why": "rain"}', Excuse("rain")),
    ],
)
async def test_the_answer_is_an_instance_of_the_type(output, text, value):
    agent, model = scripted(text, output=output, params={"output_config": {"effort": "low"}})
    result = await agent.run("Go")
    config = model.requests[0]["output_config"]
    assert (config["effort"], config["format"]["type"]) == ("low", "json_schema")
    assert result.output == (await agent.run(conversation=result.conversation)).output == value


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
