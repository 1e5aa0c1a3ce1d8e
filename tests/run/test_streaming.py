"""Events for all that streams: input, the server's calls, citations, and a typed answer."""

import itertools
import json

import pytest
from pydantic import BaseModel
from support import of_type, on_a_virtual_clock, scripted

from fanloop.testing import Fault, Reply, call, text

SEARCH = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {"query": "rain"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}
SOURCE = {"type": "web_search_result_location", "url": "https://example.com", "cited_text": "Rain"}


async def write(body: str):
    pass


async def guard(request, next):
    return await next(request)


async def events_of(*steps, **settings):
    events = []
    agent, _ = scripted(*steps, **settings)
    return await agent.run("Go", on_event=events.append), events


async def test_a_calls_input_streams_before_it_starts():
    _, events = await events_of(call("write", body="é" * 100), "Done.", tools=[write])
    deltas = of_type(events, "tool_input_delta")
    [started] = of_type(events, "tool_started")
    assert len(deltas) > 1 and deltas[-1].seq < started.seq
    assert {(each.call_id, each.name) for each in deltas} == {(started.call_id, "write")}
    assert json.loads("".join(each.text for each in deltas)) == started.input


@pytest.mark.parametrize("middleware", [[], [guard]], ids=["live", "guarded"])
async def test_a_search_and_its_citations_have_events(middleware):
    cited = {**text("It rains."), "citations": [SOURCE]}
    result, events = await events_of(
        ["Looking.", SEARCH, FOUND, cited], model_middleware=middleware
    )
    seen = [each for each in events if each.type.startswith(("server", "cit", "text"))]
    kinds = ["text_delta", "server_tool_started", "server_tool_finished", "citation", "text_delta"]
    assert [each.type for each in seen] == kinds
    assert (seen[1].input, seen[2].name, seen[2].is_error) == (SEARCH["input"], "web_search", False)
    assert result.citations == [seen[3].citation] == [SOURCE]


async def test_a_servers_result_in_a_later_reply_still_has_its_name():
    failed = {**FOUND, "content": {"type": "web_search_tool_result_error", "error_code": "x"}}
    _, events = await events_of(Reply(SEARCH, stop_reason="pause_turn"), [failed, "Sorry."])
    [finished] = of_type(events, "server_tool_finished")
    assert (finished.round, finished.name, finished.is_error) == (2, "web_search", True)


async def test_a_guardrail_holds_back_a_calls_input_too():
    steps = call("write", body="secret"), "Done."
    _, events = await events_of(*steps, tools=[write], model_middleware=[guard])
    assert not of_type(events, "tool_input_delta")


async def test_the_text_stream_parts_replies_and_marks_what_is_withdrawn():
    steps = ["One.", call("write", body="")], Reply("Tw", Fault.CUT), "Two."
    agent, _ = scripted(*steps, tools=[write])
    async with agent.stream("Go") as run:
        shown = "".join([piece async for piece in run.text_stream])
    assert shown == "One.\n\nTw\n\n[Starting again.]\n\nTwo."
    assert run.result.text == "Two."


class Story(BaseModel):
    title: str
    lines: list[str] = []


async def test_a_typed_answer_grows_as_it_streams():
    story = Story(title="Rain", lines=["It rained all day.", "And all night too."])
    reply = Reply("Let me see.", SEARCH, FOUND, story.model_dump_json(), delta_size=4)
    result, events = await events_of(reply, output=Story)
    partials = of_type(events, "partial_output")
    assert partials[0].value is None and partials[-1].value == result.output == story
    assert any(
        each.value and each.value.lines == ["It rained "[:n]]
        for each in partials
        for n in range(11)
    )
    assert json.loads(partials[-1].to_json())["data"] == story.model_dump()


@on_a_virtual_clock  # no time passes, so no deltas are joined
async def test_a_long_answer_is_parsed_a_bounded_number_of_times():
    reply = Reply(json.dumps(list(range(5000))), delta_size=16)
    _, events = await events_of(reply, output=list[int])
    assert len(of_type(events, "text_delta")) > 1500
    assert 50 < len(of_type(events, "partial_output")) < 250


@on_a_virtual_clock
@pytest.mark.parametrize(("pause", "looks"), [(0, range(5, 12)), (1, range(50, 70))])
async def test_a_large_answer_is_parsed_less_often_if_it_comes_in_a_burst(
    monkeypatch, pause, looks
):
    clock = itertools.count(step=pause)
    monkeypatch.setattr("fanloop._request.preview.perf_counter", lambda: next(clock))
    reply = Reply(json.dumps(["x" * 96] * 1200), delta_size=200)
    _, events = await events_of(reply, output=list[str])
    assert len([e for e in of_type(events, "partial_output") if len(e.data) > 170]) in looks
