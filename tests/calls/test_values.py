"""What a tool returns reaches the model whole or not at all, and is read where the tool ran."""

import array
import base64
import collections
import json
import sqlite3
import threading
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass

import numpy
import pandas
import pydantic
import pytest
from api_rules import image
from support import contents, results, scripted

from fanloop import Context, Conversation, tool
from fanloop.testing import call

NUMBERS = numpy.arange(2000)


@dataclass
class Series:
    values: object


class Wrapper:
    def __repr__(self):
        return f"Wrapper({NUMBERS!r})"


class Graph:
    """A container whose iteration leaves out its edges."""

    def __iter__(self):
        return iter(["a", "b"])

    def __contains__(self, node):
        return node in ("a", "b")


class Query:
    """As an ORM's: no iterator, and run when it is read, on a connection that has one thread."""

    def __init__(self, sql="SELECT 1 UNION SELECT 2"):
        self.connection = sqlite3.connect(":memory:")
        self.sql = sql

    def __iter__(self):
        with closing(self.connection):
            return iter([number for (number,) in self.connection.execute(self.sql)])

    def __str__(self):
        return self.sql


async def result_of(function, **options):
    agent, model = scripted(call("f"), "Done.", tools=[tool(function, name="f", **options)])
    await agent.run("Go.")
    return results(model.requests[1])[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: NUMBERS,
        lambda: NUMBERS.reshape(40, 50).astype(float),
        lambda: {"deep": [Series(NUMBERS)]},
        lambda: dict.fromkeys(NUMBERS, True),
        lambda: numpy.ma.masked_equal(NUMBERS, 5),
        lambda: pandas.DataFrame({"n": NUMBERS}),
        lambda: pandas.DataFrame([NUMBERS]),
        lambda: pandas.Series(NUMBERS),
        lambda: pandas.Index(NUMBERS),
        lambda: pandas.Categorical(NUMBERS),
        lambda: range(2000),
        lambda: array.array("i", range(2000)),
        lambda: collections.deque(range(2000)),
        lambda: dict.fromkeys(range(2000)).keys(),
        lambda: map(str, range(2000)),
        lambda: {"rows": iter([*range(2000), b"\xff"])},
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_all_the_data_of_a_value_arrives(make):
    result = await result_of(make)
    assert not result.get("is_error") and "..." not in result["content"]
    assert all(str(number) in result["content"] for number in (700, 1000, 1999))


@pytest.mark.parametrize("make", [Wrapper, lambda: [Wrapper()], threading.Lock, Graph])
async def test_a_value_with_only_a_display_form_is_an_error_that_says_what_to_return(make):
    result = await result_of(lambda: make())
    assert result["is_error"]
    assert "The tool ran" in result["content"] and "Return " in result["content"]


class Page(pydantic.BaseModel):
    rows: Iterable[int]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda rows: rows,
        lambda rows: {"rows": rows},
        lambda rows: [Series(rows)],
        lambda rows: Page(rows=rows),
        lambda rows: collections.deque([rows]),
    ],
)
async def test_rows_that_fail_half_way_are_no_success(wrap):
    def rows():
        yield 1
        raise ConnectionError

    assert (await result_of(lambda: wrap(rows()))).get("is_error")


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: {"rows": rows}])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_result_that_blocks_is_read_off_the_event_loop_and_times_out(wrap, is_async):
    release = threading.Event()

    def rows():
        yield release.wait(1)

    async def async_tool():
        return wrap(rows())

    try:
        result = await result_of(async_tool if is_async else lambda: wrap(rows()), timeout=0.02)
    finally:
        release.set()
    assert result["content"].startswith("Timed out after 0.02 s")


async def test_a_sync_tools_result_is_read_on_its_own_thread():
    def rows():
        made_on = threading.get_ident()
        return (threading.get_ident() == made_on for _ in range(2))

    assert json.loads((await result_of(rows))["content"]) == [True, True]


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda rows: rows, [1, 2]),
        (lambda rows: {"found": [rows]}, {"found": [[1, 2]]}),
        (lambda rows: iter([Series(rows)]), [{"values": [1, 2]}]),
    ],
)
@pytest.mark.parametrize("has_middleware", [False, True])
async def test_a_lazy_iterable_gives_its_rows_on_the_tools_thread(wrap, expected, has_middleware):
    async def check(call, next):
        value = await next(call)
        assert value == expected
        return value

    agent, model = scripted(
        call("f"),
        "Done.",
        tools=[tool(lambda: wrap(Query()), name="f")],
        tool_middleware=[check] * has_middleware,
    )
    await agent.run("Go.")
    assert json.loads(contents(model.requests[1])[0]) == expected


async def test_a_lazy_iterable_inside_a_model_gives_its_rows():
    class Found(pydantic.BaseModel):
        rows: object

    assert (await result_of(lambda: Found(rows=Query())))["content"] == '{"rows":[1,2]}'


async def test_a_query_that_fails_is_no_success():
    assert (await result_of(lambda: Query("SELECT nothing")))["is_error"]


@pytest.mark.parametrize("form", ["bytes", "block", "block in lines"])
async def test_large_images_arrive_whole_while_the_round_has_room(form):
    block = image(4_900_000)
    data = base64.b64decode(block["source"]["data"])
    in_lines = block | {"source": block["source"] | {"data": base64.encodebytes(data).decode()}}

    async def shoot():
        return {"bytes": data, "block": block, "block in lines": in_lines}[form]

    agent, model = scripted([call("shoot")] * 4, "Done.", tools=[shoot])
    await agent.run("Go.")
    given = contents(model.requests[1])
    [[note]] = [each for each in given if each != [block]]
    assert "more than this round has room for" in note["text"]


async def test_memory_belongs_to_one_conversation_and_ends_with_a_rewind():
    async def count(ctx: Context[None]) -> int:
        ctx.memory[count] = ctx.memory.get(count, 0) + 1
        return ctx.memory[count]

    agent, model = scripted(*[call("count"), "Done."] * 4, tools=[count])
    conversation = Conversation()
    await agent.run("Go.", conversation=conversation)
    await agent.run("Go.", conversation=conversation)
    await agent.run("Go.")
    await conversation.rewind()
    await agent.run("Go.", conversation=conversation)
    assert [contents(each)[0] for each in model.requests[1::2]] == ["1", "2", "1", "1"]
