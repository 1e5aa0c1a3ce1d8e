"""`Agent(validate=...)`."""

import sqlite3
from contextlib import closing

import anyio
import pytest
from pydantic import BaseModel
from support import of_type, scripted

from fanloop import Conversation, InvalidOutput, Limits


class Order(BaseModel):
    id: int


async def test_an_answer_is_checked_against_a_database_and_mended():
    def exists(order, database):
        if not database.execute("SELECT 1 FROM orders WHERE id = ?", (order.id,)).fetchone():
            raise ValueError(f"There is no order {order.id}.")

    events = []
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        database.executescript("CREATE TABLE orders (id); INSERT INTO orders VALUES (7)")
        agent, model = scripted('{"id": 1}', '{"id": 7}', output=Order, validate=exists)
        result = await agent.run("Go", deps=database, on_event=events.append)
    assert result.output == Order(id=7)
    assert "There is no order 1." in model.requests[1]["messages"][-1]["content"][0]["text"]
    assert [each.round for each in of_type(events, "reply_discarded")] == [1]
    assert [each.text for each in result.conversation.transcript()] == ["Go", '{"id": 7}']


async def test_a_rejected_answer_is_final_at_no_point_of_the_journal():
    async def never(answer):
        return False

    agent, _ = scripted("One.", "Two.", validate=never, limits=Limits(repairs=1))
    with pytest.raises(InvalidOutput, match="rejected") as raised:
        await agent.run("Go")
    entries = raised.value.result.conversation.entries
    seen = {Conversation.from_entries(entries[:n]).status for n in range(1, len(entries) + 1)}
    assert seen == {"unfinished", "failed"}


@pytest.mark.parametrize("how", ["raises", "is cancelled", "returns text"])
async def test_an_answer_whose_check_did_not_finish_is_asked_for_again(how):
    async def broken(answer):
        if how == "is cancelled":
            scope.cancel()
            await anyio.sleep_forever()
        return "Too short." if how == "returns text" else {}["database"]

    agent, _ = scripted("One.", "Two.", validate=broken)
    conversation = Conversation()
    with anyio.CancelScope() as scope, pytest.raises(KeyError if how == "raises" else TypeError):
        await agent.run("Go", conversation=conversation)
    assert conversation.status == ("cancelled" if how == "is cancelled" else "failed")
    assert (await agent.replace(validate=None).run(conversation=conversation)).text == "Two."


async def test_an_accepted_answer_is_not_checked_again():
    checked = []
    agent, _ = scripted("One.", validate=checked.append)
    result = await agent.run("Go")
    assert (await agent.run(conversation=result.conversation)).output == "One."
    assert checked == ["One."]


async def test_a_builtin_can_be_the_check():
    agent, _ = scripted("[]", "[1]", output=list[int], validate=bool)
    assert (await agent.run("Go")).output == [1]


@pytest.mark.parametrize("check", [lambda: None, lambda output, deps, more: None])
def test_a_check_that_cannot_be_called_is_refused_before_any_request(check):
    with pytest.raises(TypeError, match="validate takes"):
        scripted(validate=check)


async def test_a_typed_answer_is_taken_back_if_the_user_steers_during_its_check():
    async def check(order):
        if order.id == 1:
            run.send("The other one.")

    agent, _ = scripted('{"id": 1}', '{"id": 2}', output=Order, validate=check)
    async with agent.stream("Go") as run:
        events = [event async for event in run]
    assert run.result.output == Order(id=2)
    assert [each.round for each in of_type(events, "reply_discarded")] == [1]


def checks_in(output, database: sqlite3.Connection):
    database.execute("SELECT 1")


def checks_in_quoted(output, database: "sqlite3.Connection"):
    database.execute("SELECT 1")


def can_do_without(output, database: sqlite3.Connection | None):
    assert database is None


@pytest.mark.parametrize("check", [checks_in, checks_in_quoted])
async def test_a_check_that_needs_deps_stops_a_run_without_them_before_its_request(check):
    agent, model = scripted("done", validate=check)
    with pytest.raises(TypeError, match="validate takes deps"):
        await agent.run("Go")
    assert model.requests == []


@pytest.mark.parametrize("check", [can_do_without, lambda output, deps: None])
async def test_a_check_that_may_get_none_runs_without_deps(check):
    agent, _ = scripted("done", validate=check)
    assert (await agent.run("Go")).text == "done"
