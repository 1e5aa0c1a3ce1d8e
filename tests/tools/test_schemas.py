"""Tools' schemas reach the API in a form that it takes, and keep their meaning."""

import copy
from typing import Annotated, Any

import pytest
from anthropic import beta_tool
from jsonschema import Draft202012Validator
from pydantic import AliasChoices, BaseModel, Field
from support import contents, scripted

from fanloop import tool
from fanloop.testing import call

STRICT = {"strict": True}
TEXT = {"type": "string"}
NUMBER = {"type": "number"}


async def echo(**arguments):
    return arguments


def taking(schema):
    return {"type": "object", "properties": {"a": schema}}


def sent(schema, **options):
    return tool(echo, schema=schema, **options).definition["input_schema"]


def accepts(schema, value):
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema).is_valid(value)


async def answers(made, *inputs):
    calls = [call(made.name, **arguments) for arguments in inputs]
    agent, model = scripted(calls, "Done.", tools=[made])
    await agent.run("Go")
    return contents(model.requests[1])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"items": [TEXT, NUMBER]}, ["x", 1, None], [1, "x"]),
        ({"items": [TEXT], "additionalItems": False}, ["x"], ["x", "y"]),
        ({"items": [], "additionalItems": TEXT}, ["x"], [1]),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"maximum": 9, "exclusiveMaximum": False}, 9, 10),
        ({"type": "number", "exclusiveMinimum": True}, -1, "x"),
        ({"properties": {"b": {"required": True}, "c": {"required": False}}}, {"b": 1}, {"c": 1}),
        ({"required": True, "properties": {"b": {"required": True}}}, {"b": 1}, {}),
        ({"required": ["b", "b"]}, {"b": 1}, {}),
        ({"required": "b"}, {"b": 1}, {}),
        ({**TEXT, "anyOf": None, "enum": None, "description": None, "oneOf": []}, "x", 1),
        ({"const": None, "default": None, "title": None}, None, 1),
        ({"type": "object", "properties": [], "additionalProperties": []}, {"b": 1}, 1),
        ({"type": ["STRING", "int", None, "string"]}, None, 0.5),
        ({"type": ["null", {"type": "string"}]}, "x", 1),
        ({"type": "any", "maxLength": "2", "examples": "xy"}, 1, "xyz"),
        ({"dependencies": {"b": "c", "d": {"required": "e"}}}, {"b": 1, "c": 1}, {"d": 1}),
        ({"$id": "#/properties/a", **TEXT}, "x", 1),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "divisibleBy": 2}, 4, 3),
        ({"properties": {"b": "string", "c": None}}, {"b": "x", "c": 1}, {"b": 1}),
    ],
)
def test_an_invalid_schema_is_repaired_at_any_depth(schema, good, bad):
    nested = {"anyOf": [{"type": "array", "items": {"$ref": "#/definitions/it"}}]}
    given = taking(nested) | {"definitions": {"it": schema}}
    before = copy.deepcopy(given)
    assert accepts(sent(given), {"a": [good]})
    assert not accepts(sent(given), {"a": [bad]})
    assert given == before


def test_references_follow_what_has_moved():
    pair = {"items": [{"$id": "#word", **TEXT}, {"$ref": "#/properties/a/items/0"}]}
    schema = sent(taking(pair) | {"additionalProperties": {"$ref": "#word"}})
    assert accepts(schema, {"a": ["x", "y"], "b": "z"})
    assert not accepts(schema, {"a": ["x", 1]})
    assert not accepts(schema, {"b": 1})


def test_a_valid_schema_is_sent_as_it_is():
    data = {"items": [1], "required": False, "anyOf": None}
    properties = {"required": TEXT, "items": {"default": data, "enum": [data]}, "type": True}
    schema = {"type": "object", "properties": properties, "required": []}
    assert sent(schema) == schema


def test_the_top_level_becomes_a_plain_object():
    by_name = {"properties": {"key": TEXT}, "required": ["key"]}
    schema = sent(
        {
            "$defs": {"by_name": by_name},
            "oneOf": [{"$ref": "#/$defs/by_name"}, {"properties": {"key": NUMBER}}],
            "allOf": [{"properties": {"why": TEXT}, "required": ["why"]}],
        }
    )
    assert not schema.keys() & {"oneOf", "allOf"}
    assert (schema["type"], schema["required"]) == ("object", ["why"])
    assert schema["properties"] == {"why": TEXT, "key": {"anyOf": [TEXT, NUMBER]}}
    assert '"oneOf"' in schema["description"]


def nested(depth):
    schema = TEXT
    for _ in range(depth):
        schema = taking(schema)
    return schema


@pytest.mark.parametrize(
    ("schema", "params", "cause"),
    [
        (taking({"type": "date"}), None, r"properties\.a\.type"),
        (taking({"minimum": "low"}), None, "'low'"),
        ({"properties": 3}, None, "properties"),
        ({"type": "array"}, None, "are an object"),
        ({"const": "a"}, STRICT, "are an object"),
        ({"dependencies": {"a": ["b"]}, "dependentRequired": "a"}, None, "dependentRequired"),
        ({"properties": {"$filter": TEXT}}, None, "cannot name an argument"),
        ([], None, "must be a dict"),
        (nested(2000), None, "too deeply"),
        (taking({"type": "object"}), STRICT, "'a' is a dict"),
        ({"additionalProperties": TEXT}, STRICT, "its input is a dict"),
        (taking({"type": "array", "items": [TEXT]}), STRICT, "'a' is a tuple"),
        (taking({}), STRICT, "'a' may be anything"),
        (taking({"$ref": "other.json"}), STRICT, "not a path inside"),
        (taking({"$ref": "#/$defs/gone"}), STRICT, "points to nothing"),
        (taking({**TEXT, "pattern": "("}), STRICT, "cannot be checked"),
    ],
)
def test_a_schema_beyond_repair_names_its_tool(schema, params, cause):
    with pytest.raises(ValueError, match=f"Tool 'echo' .*{cause}"):
        sent(schema, params=params)


class Seat(BaseModel):
    row: int = Field(ge=1)


def book(seat: Seat, guests: Annotated[int, Field(ge=1)] = 1) -> str:
    """Book a seat."""
    return "booked"


@pytest.mark.parametrize(
    "define",
    [
        lambda: tool(book, params=STRICT),
        lambda: tool(beta_tool(book), params=STRICT),
        lambda: tool(beta_tool(strict=True)(book)),
        lambda: tool(book, schema=tool(book).definition["input_schema"], params=STRICT),
    ],
)
async def test_a_strict_tool_is_narrowed_for_the_api_and_still_validated(define):
    made = define()
    schema = made.definition["input_schema"]
    bad = {"seat": {"row": 0}, "guests": 0}
    assert accepts(schema, bad)
    assert not accepts(schema, {"seat": {"row": 1, "other": 1}})
    assert "minimum: 1" in schema["properties"]["guests"]["description"]

    booked, refused = await answers(made, {"seat": {"row": 1}}, bad)
    assert booked == "booked"
    assert "seat.row: " in refused and "guests: " in refused
    assert tool(book).definition["input_schema"]["properties"]["guests"]["minimum"] == 1


async def test_a_strict_outside_schema_may_combine_and_refer_freely():
    either = [{"required": ["b"]}, {"required": ["c"]}]
    properties = {
        "one": {"type": "object", "properties": {"b": TEXT, "c": TEXT}, "oneOf": either},
        "both": {"allOf": [{"$ref": "#/definitions/base"}, {"properties": {"b": TEXT}}]},
        "same": {"$ref": "#/properties/one"},
    }
    given = {"properties": properties, "definitions": {"base": taking(NUMBER)}}
    made = tool(echo, schema=given, params=STRICT)
    schema = made.definition["input_schema"]
    good = {"one": {"b": "x"}, "both": {"a": 1, "b": "x"}, "same": {"c": "x"}}
    assert schema["properties"]["one"].keys() == {"anyOf"}
    assert accepts(schema, good)
    assert not accepts(schema, {"same": {}})

    passed, refused = await answers(made, good, {"one": {"b": "x", "c": "x"}})
    assert passed.startswith('{"one"') and refused.startswith("Invalid arguments")


@pytest.mark.parametrize("hint", [dict[str, int], tuple[int, str], Any])
def test_a_strict_parameter_that_the_api_cannot_express_is_refused(hint):
    def loose(value: hint): ...

    with pytest.raises(ValueError, match=r"Tool 'loose' .*'value'"):
        tool(loose, params=STRICT)


async def test_a_parameter_with_an_alias_keeps_its_description():
    @tool
    async def send(
        sender: Annotated[str, Field(alias="from")],
        to: Annotated[str, Field(validation_alias=AliasChoices("recipient", "to"))],
        copies: int = Field(1, alias="max-copies"),
    ):
        """Send a letter.

        Args:
            sender: Who writes.
            to: Who reads.
            copies: How many.
        """
        return f"{sender} {to} {copies}"

    properties = send.definition["input_schema"]["properties"]
    assert {name: part["description"] for name, part in properties.items()} == {
        "from": "Who writes.",
        "recipient": "Who reads.",
        "max-copies": "How many.",
    }
    assert await answers(send, {"from": "a", "recipient": "b"}) == ["a b 1"]
