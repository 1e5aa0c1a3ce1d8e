"""A server's questions: whom they reach, and what the server hears."""

import os
import signal

import anyio
import pytest
from mcp_support import IGNORE_UNCLOSED_STREAMS, asking, bare, listing, pid_of
from tool_support import use

from fanloop import Context
from fanloop.testing import call

pytestmark = [pytest.mark.slow, IGNORE_UNCLOSED_STREAMS]

FORM = {"message": "Well?", "requestedSchema": {"type": "object", "properties": {}}}


def on(*desks):
    return pytest.mark.parametrize("desk", desks, indirect=True)


async def test_the_server_hears_an_answer_a_denial_and_a_cancel(desk):
    # The tool is marked read-only, and a trusted one would be unwound by a question.
    server = desk(elicitation=True, trusted=True, approval="writes", only=["book", "booked"])
    async with asking(server) as start:
        cancelled = start("s__book", who="Ada")
        await cancelled.question()
        await cancelled.cancel()
        assert cancelled.conversation.pending == []

        answered = start("s__book", who="Bob")
        question = await answered.question()
        assert question.info == "How many seats for Bob?"
        assert question.schema["properties"]["seats"]["type"] == "integer"
        await answered.conversation.answer(question.id, {"seats": 2})
        assert await answered.result() == "Bob: 2"

        denied = start("s__book", who="Cy")
        await denied.conversation.deny((await denied.question()).id)
        await denied.result()
        heard = await server.tools[1](Context(None))
    assert heard == "Ada: cancel, Bob: 2, Cy: decline"


@on("2025 http", "2026 stdio", "2026 http")
async def test_many_conversations_each_get_their_own_question(desk):
    async with asking(desk(elicitation=True)) as start:
        runs = [start("s__book", who=str(number)) for number in range(20)]
        questions = [await run.question() for run in runs]
        for number in reversed(range(20)):
            assert questions[number].info == f"How many seats for {number}?"
            await runs[number].conversation.answer(questions[number].id, {"seats": number})
            assert await runs[number].result() == f"{number}: {number}"


@on("2025 stdio")
async def test_a_question_that_may_be_of_an_abandoned_call_reaches_nobody_else(desk, caplog):
    async def abandon_a_call(conversation):
        with anyio.CancelScope() as scope:
            await use(
                server.tools,
                call("s__linger"),
                conversation=conversation,
                on_event=lambda event: event.type == "tool_progress" and scope.cancel(),
            )

    async with asking(server := desk(elicitation=True)) as start:
        first = await pid_of(server)
        own = start("s__book", who="Ada")
        await own.answer({"seats": 1})
        await own.result()
        await abandon_a_call(own.conversation)
        again = start("s__book", who="Ada")
        again.conversation = own.conversation
        await again.answer({"seats": 2})
        assert (await again.result(), await pid_of(server)) == ("Ada: 2", first)

        assert "cannot tell which" in await start("s__book", who="Bob").result()
        assert "mcp_question_refused" in caplog.text
        retried = start("s__book", who="Bob")
        await retried.answer({"seats": 3})
        assert await retried.result() == "Bob: 3"
        assert await pid_of(server) != first


@on("2025 stdio", "2026 stdio")
async def test_an_unattended_run_ends(desk):
    async with desk() as server:
        assert (await use(server.tools, call("s__book", who="Ada")))[0].startswith("error: ")
    async with desk(elicitation=True, question_timeout=0.05) as server:
        assert await use(server.tools, call("s__book", who="Ada")) == ["Ada: cancel"]


@on("2025 stdio")
async def test_a_question_that_has_expired_is_the_last_of_its_call(desk):
    events = []
    async with desk(elicitation=True, question_timeout=0.05) as server:
        [told] = await use(server.tools, call("s__nag"), on_event=events.append)
    assert told.split() == ["cancel"] * 5
    assert [event.type for event in events].count("calls_pending") == 1


@on("2025 stdio")
async def test_a_server_cannot_put_off_the_deadline_by_asking_anew(desk):
    async with desk(elicitation=True, question_timeout=0.2, timeout=60) as server:
        with anyio.fail_after(5):
            assert await use(server.tools, call("s__fidget")) == ["cancel"]


@on("2025 stdio", "2026 stdio")
@pytest.mark.parametrize("ending", ["closed", "killed"])
async def test_a_question_is_withdrawn_when_its_server_ends(desk, ending):
    async with asking(server := desk(elicitation=True)) as start:
        pid = await pid_of(server)
        asked = start("s__book", who="Ada")
        await asked.question()
        if ending == "closed":
            await server.aclose()
        else:
            os.kill(pid, signal.SIGKILL)
        assert "was lost" in await asked.result()
        assert asked.conversation.pending == []


async def test_a_persons_time_brings_no_timeout_and_no_restart_of_a_server_that_blocks():
    async with asking(server := listing("ask", "pid", elicitation=True, timeout=0.4)) as start:
        first = await pid_of(server)
        asked = start("s__ask", **FORM)
        question = await asked.question()
        for _ in range(3):  # for longer than a ping has
            assert "Timed out" in await start("s__pid").result()
        await asked.conversation.answer(question.id, {})
        assert "accept" in await asked.result()
        assert await pid_of(server) == first


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"type": "string", "pattern": "("}, "not valid"),
        ({"type": "string", "$ref": "#/nowhere"}, "no references"),
        ({"type": "string", "title": "x" * 100_000}, "over 100,000"),
    ],
)
async def test_a_form_that_nobody_could_answer_is_refused(field, cause):
    schema = {"type": "object", "properties": {"a": field}}
    async with listing("ask", elicitation=True) as server:
        told = await server.tools[0](Context(None), message="Well?", requestedSchema=schema)
    assert cause in told


def test_a_question_needs_some_time():
    with pytest.raises(ValueError, match="question_timeout"):
        bare(question_timeout=0)
