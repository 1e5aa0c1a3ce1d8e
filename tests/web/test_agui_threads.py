"""Retries, tabs that are behind, and large threads over AG-UI, with an `Agent` and with `Runs`."""

import base64
import json
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pytest
from ag_ui.core import RunAgentInput
from agui_support import agui_client, body, outline, replacing, user
from fastapi import FastAPI
from starlette.exceptions import HTTPException
from support import scripted
from web_support import events_of, only, serving

from fanloop import Context, Conversation, Limits, tool
from fanloop.runs import Runs
from fanloop.stores import SQLiteStore
from fanloop.testing import Failure, Fault, Reply, call
from fanloop.web import AGUIResponse, Show

LIMIT = 10 * 2**20
ONE, TWO, THREE = (user(text, id=text) for text in ("one", "two", "three"))
ANSWER = {"role": "assistant", "content": "Yes."}
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
ALL = Show(arguments=True, results=True, progress=True, thinking=True)
real_client = pytest.mark.parametrize("anyio_backend", ["asyncio"])  # uvicorn has no other


@pytest.fixture(params=["agent", "runs"])
def hosting(request, tmp_path):
    """Serves the conversation "c" of a store, in one of the two ways."""

    @asynccontextmanager
    async def host(agent, **options):
        def respond(body: RunAgentInput):
            if request.param == "runs":
                return AGUIResponse(runs, body, conversation="c", **options)
            return AGUIResponse(agent, body, conversation=store.open("c"), **options)

        async def send(*messages, **fields):
            return await events_of(respond(RunAgentInput.model_validate(body(*messages, **fields))))

        async def prompts():
            items = (await runs.read("c")).transcript()
            return [item.text for item in items if item.type == "user"]

        @asynccontextmanager
        async def client():
            app = FastAPI()

            @app.post("/")
            async def route(body: RunAgentInput):
                return respond(body)

            async with serving(app) as server, agui_client(server.url) as turn:
                turn.idle = server.idle
                yield turn

        async with SQLiteStore(tmp_path / "web.db") as store, Runs(store, agent) as runs:
            yield SimpleNamespace(send=send, prompts=prompts, client=client, store=store)

    return host


def paying(*steps):
    paid = []

    @tool
    async def pay() -> str:
        paid.append(1)
        return "paid"

    @tool(approval=True)
    async def ask() -> str: ...

    clerk, _ = scripted(call("pay"), "Settled.", tools=[pay])
    agent, model = scripted(*steps, tools=[pay, ask, clerk.as_tool("clerk", "Pays.")])
    return agent, model, paid


def agreeing():
    return scripted(respond=lambda request: "Yes.")


def shown(events):
    return [each["content"] for each in only(events, "MESSAGES_SNAPSHOT")[-1]["messages"]]


ON_SERVER = [
    {"type": "mcp_tool_use", "id": "m", "name": "pay", "input": {}, "server_name": "bank"},
    {"type": "mcp_tool_result", "tool_use_id": "m", "content": "paid"},
]


@pytest.mark.parametrize("remove_omitted", [False, True])
@pytest.mark.parametrize(
    "steps",
    [[call("pay"), "Paid."], [call("clerk", task="Pay"), "Paid."], [[*ON_SERVER, "Paid."]]],
    ids=["own", "a sub-agent's", "the server's"],
)
async def test_a_retry_after_a_side_effect_catches_up(hosting, steps, remove_omitted):
    agent, model, _ = paying(*steps)
    async with hosting(agent, **({"remove_omitted": True} if remove_omitted else {})) as thread:
        await thread.send(ONE)
        events = await thread.send(ONE)
    assert "Paid." in shown(events) and events[-1]["outcome"] == {"type": "success"}
    assert len(model.requests) == len(steps)


async def test_a_retry_of_a_paused_turn_gets_its_interrupt(hosting):
    agent, model, _ = paying(call("ask"))
    async with hosting(agent) as thread:
        first = await thread.send(ONE)
        again = await thread.send(ONE)
    assert again[-1]["outcome"] == first[-1]["outcome"] and len(model.requests) == 1


async def test_a_retry_of_a_turn_that_paid_and_failed_keeps_the_payment(hosting):
    agent, model, paid = paying(call("pay"), Failure(401), "Paid.")
    async with hosting(agent) as thread:
        await thread.send(ONE)
        events = await thread.send(ONE)
    assert shown(events) == ["one", "", "ok"] and paid == [1]
    assert "taken back" not in str(model.requests)


async def test_a_client_that_was_cut_in_mid_answer_gets_all_of_it(hosting):
    agent, _, paid = paying(call("pay"), "Paid in full.")
    async with hosting(agent) as thread:
        await thread.send(ONE)
        events = await thread.send(ONE, {"role": "assistant", "content": "Paid i"})
    assert (shown(events)[-1], paid) == ("Paid in full.", [1])


async def test_a_retry_of_queued_messages_as_the_history_gave_them_catches_up(hosting):
    agent, _, paid = paying(call("pay"), "Paid.")
    async with hosting(agent) as thread:
        await thread.send(ONE, TWO)
        [snapshot] = only(await thread.send(), "MESSAGES_SNAPSHOT")
        events = await thread.send(snapshot["messages"][0])
    assert (shown(events)[-1], paid) == ("Paid.", [1])


async def test_only_an_explicit_request_rewinds_over_a_payment_and_only_once(hosting):
    agent, model, paid = paying(call("pay"), "Paid.", call("pay"), "Paid again.")
    async with hosting(agent) as thread:
        await thread.send(ONE)
        with pytest.raises(HTTPException, match=r"409.*replaces"):
            await thread.send(ONE | {"content": "uno"})
        with pytest.raises(HTTPException, match=r"422.*replaces"):
            await thread.send(replacing(ONE, metadata={"fanloop": {"replaces": 0}}))
        await thread.send(replacing(ONE, content="uno"))
        for retry in replacing(ONE, content="uno"), ONE:
            assert shown(await thread.send(retry)) == ["uno", "", "ok", "Paid again."]
    assert paid == [1, 1] and "not undone" in str(model.requests[2])


async def test_a_message_cannot_replace_itself(hosting):
    """It would keep that metadata, and so each later edit of it would pass over side effects."""
    agent, _, paid = paying(call("pay"), "Paid.", call("pay"), "Paid again.")
    async with hosting(agent) as thread:
        await thread.send(ONE)
        with pytest.raises(HTTPException, match=r"409.*new id"):
            await thread.send(ONE | {"content": "uno"})
        for text in "one", "uno":
            with pytest.raises(HTTPException, match=r"422.*new id"):
                await thread.send(replacing(ONE, id="one", content=text))
    assert paid == [1]


async def test_a_late_retry_of_a_replacement_spares_the_prompt_that_now_has_the_old_id(hosting):
    agent, _, paid = paying("Yes.", "Yes.", call("pay"), "Paid.", "Yes.")
    async with hosting(agent) as thread:
        async with thread.store.open("c") as conversation:
            await agent.run("one", conversation=conversation)
        [snapshot] = only(await thread.send(), "MESSAGES_SNAPSHOT")
        edit = replacing(snapshot["messages"][0], content="uno")
        await thread.send(edit)
        async with thread.store.open("c") as conversation:
            await conversation.rewind(0)
            await agent.run("pay", conversation=conversation)
        await thread.send(edit)
        assert (await thread.prompts(), paid) == (["pay"], [1])


@pytest.mark.parametrize(
    ("messages", "kept", "if_chosen"),
    [
        ([ONE, ANSWER, user("four")], ["one", "two", "three", "four"], ["one", "four"]),
        ([ONE, user("four")], ["one", "two", "three", "four"], ["one", "four"]),
        ([ONE], ["one", "two", "three"], ["one"]),
    ],
    ids=["a new message", "after a missed reply", "a late retry"],
)
@pytest.mark.parametrize("is_chosen", [False, True])
async def test_a_tab_that_is_behind_removes_nothing(hosting, messages, kept, if_chosen, is_chosen):
    async with hosting(agreeing()[0], **({"remove_omitted": True} if is_chosen else {})) as thread:
        for message in ONE, TWO, THREE:
            await thread.send(message)
        events = await thread.send(*messages)
        assert await thread.prompts() == (if_chosen if is_chosen else kept)
    assert is_chosen or shown(events)[::2] == kept


async def test_a_retry_from_before_an_edit_removes_nothing(hosting):
    async with hosting(agreeing()[0]) as thread:
        for text in "one", "uno", "one", "uno":
            await thread.send(ONE | {"content": text})
            assert await thread.prompts() == [text]
        await thread.send(ONE, TWO)
        assert shown(await thread.send(ONE))[::2] == ["uno", "two"]


async def test_an_omitted_turn_that_paid_stays_whatever_the_application_chose(hosting):
    agent, _, _ = paying("Yes.", call("pay"), "Paid.", "Yes.")
    async with hosting(agent, remove_omitted=True) as thread:
        await thread.send(ONE)
        await thread.send(ONE, ANSWER, TWO)
        await thread.send(ONE, ANSWER, THREE)
        assert await thread.prompts() == ["one", "two", "three"]


@pytest.mark.slow
@real_client
async def test_the_real_client_retries_falls_behind_and_regenerates(hosting):
    agent, _, paid = paying(call("pay"), "Paid.", "Two.", "Three.", "Again.")
    async with hosting(agent) as thread, thread.client() as turn:
        await turn(add=[ONE])
        assert outline(await turn(keep=1))[-1] == ("assistant", "Paid.")
        await thread.send(TWO)
        state = await turn(add=[THREE])
        assert [each[1] for each in outline(state)[3:]] == [
            "Paid.",
            "two",
            "Two.",
            "three",
            "Three.",
        ]
        state = await turn(fresh=True, add=[replacing(ONE)])
        assert outline(state) == [("user", "one"), ("assistant", "Again.")]
        assert (await thread.prompts(), paid) == (["one"], [1])


@pytest.mark.slow
@real_client
async def test_the_real_client_loses_its_stream_and_comes_back(hosting):
    has_left = anyio.Event()
    paid = []

    def respond(request):
        has_paid = "tool_result" in str(request["messages"])
        return Reply(has_left.wait, "Paid.") if has_paid else call("pay")

    @tool
    async def pay() -> str:
        paid.append(1)
        return "paid"

    agent, _ = scripted(respond=respond, tools=[pay])
    async with hosting(agent) as thread, thread.client() as turn:
        await turn(add=[ONE], leave="TOOL_CALL_RESULT")
        await turn.idle()
        has_left.set()
        state = await turn(keep=1)
    assert (outline(state)[-1], paid) == (("assistant", "Paid."), [1])


def file_part(kind, media_type, data):
    source = {"type": "data", "mimeType": media_type, "value": base64.b64encode(data).decode()}
    return {"type": kind, "source": source}


def files_in(request):
    blocks = request["messages"][0]["content"]
    return sorted(json.dumps(each, sort_keys=True) for each in blocks if each["type"] != "text")


@pytest.mark.slow
@real_client
async def test_three_photos_load_and_survive_being_sent_back(hosting):
    photos = [file_part("image", "image/png", PIXEL + bytes([n]) * 3_000_000) for n in range(3)]
    agent, model = scripted(Reply("Lost.", Fault.CUT), "Nice.", "Again.", "Edited.")
    async with hosting(agent) as thread, thread.client() as turn:
        state = await turn([{"type": "text", "text": "See?"}, *photos])
        assert outline(state)[1:] == [("assistant", "Nice.")]
        message, reply = (await turn(fresh=True))["messages"]
        assert (message["content"][2:], reply["content"]) == (photos[1:], "Nice.")
        assert outline(await turn(keep=1))[-1] == ("assistant", "Again.")
        message["content"][0]["text"] = "And now?"
        await thread.send(replacing(message))
        assert await thread.prompts() == ["And now?"]
    first, *others = map(files_in, model.requests)
    assert len(first) == 3 and [each == first for each in others] == [True] * 3


@pytest.mark.parametrize("is_the_servers", [False, True])
async def test_a_pdf_survives_an_edit_of_the_history(hosting, is_the_servers):
    pdf = file_part("document", "application/pdf", b"%PDF-1.4 private")
    agent, model = agreeing()
    async with hosting(agent) as thread:
        if is_the_servers:
            source = {"type": "url", "url": "https://example.com/private.pdf"}
            async with thread.store.open("c") as conversation:
                prompt = [{"type": "document", "source": source}, "Read"]
                await agent.run(prompt, conversation=conversation)
        else:
            await thread.send(user([{"type": "text", "text": "Read"}, pdf]))
        [snapshot] = only(await thread.send(), "MESSAGES_SNAPSHOT")
        assert "private" not in str(snapshot) and pdf["source"]["value"] not in str(snapshot)
        await thread.send(json.loads(json.dumps(snapshot["messages"][0]).replace("Read", "Sum up")))
        assert await thread.prompts() == ["Sum up"]
    assert files_in(model.requests[1]) == files_in(model.requests[0]) != []


async def test_the_servers_inline_pdf_survives_every_edit_and_stays_hidden(hosting):
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0xLjQ="}
    agent, model = agreeing()
    async with hosting(agent) as thread:
        async with thread.store.open("c") as conversation:
            prompt = [{"type": "document", "source": source}, "Read"]
            await agent.run(prompt, conversation=conversation)
        [snapshot] = only(await thread.send(), "MESSAGES_SNAPSHOT")
        for text in "Sum up", "Translate", "Translate":
            await thread.send(snapshot["messages"][0] | {"content": text})
        assert [len(files_in(request)) for request in model.requests] == [1] * 4
        assert shown(await thread.send()) == ["Translate", "Yes."]


def imported(*contents):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": each} for n, each in enumerate(contents)]
    return Conversation.from_messages(messages)


@pytest.mark.slow
@real_client
async def test_a_thread_of_long_texts_loads_whole():
    long = "\x01" * (LIMIT // 6 + 1)  # JSON spells each in six bytes
    used = {"type": "tool_use", "id": "x", "name": "look", "input": {"at": long}}
    thought = {"type": "thinking", "thinking": long, "signature": "s"}
    result = {"type": "tool_result", "tool_use_id": "x", "content": long[:-1000]}
    conversation = imported(long, [thought, used], [result], long, "Short", "Yes.")
    app = FastAPI()

    @app.post("/")
    async def route(body: RunAgentInput):
        return AGUIResponse(agreeing()[0], body, conversation=conversation, show=ALL)

    async with serving(app) as server, agui_client(server.url) as turn:
        state = await turn()
    assert max(len(json.dumps(event)) for event in state["events"]) < LIMIT
    is_whole = outline(state) == [
        ("user", long),
        ("reasoning", long),
        ("assistant", "", f'look{{"at":{json.dumps(long)}}}'),
        ("tool", long[:-1000]),
        ("assistant", long),
        ("user", "Short"),
        ("assistant", "Yes."),
    ]
    assert is_whole


@pytest.mark.slow
@real_client
async def test_a_large_state_arrives_whole_and_a_large_result_or_report_ends_no_run(hosting):
    rows = {"a/b~": [{"text": "\x01" * 10_000, "row": n} for n in range(200)], "last": 1}

    @tool
    async def load(ctx: Context) -> dict:
        ctx.progress(rows)
        return rows

    agent, _ = scripted(
        call("load"), "Done.", tools=[load], limits=Limits(result_chars=10**8, round_chars=10**8)
    )
    async with hosting(agent, show=ALL, state_tools=["load"]) as thread, thread.client() as turn:
        for state in await turn("Load"), await turn(fresh=True):
            assert max(len(json.dumps(event)) for event in state["events"]) < LIMIT
            is_whole = state["state"] == rows
            assert is_whole and outline(state)[2][1].endswith("too large to show.]")
            assert "fanloop.omitted" in [each["name"] for each in only(state["events"], "CUSTOM")]


async def test_no_edit_rewinds_over_a_side_effect_that_came_after_its_check(tmp_path, monkeypatch):
    @tool
    async def pay() -> str:
        return "paid"

    async def read_and_be_overtaken(id):
        monkeypatch.undo()
        conversation = await runs.read(id)
        await runs.start(id, "Pay.")
        await runs.wait(id)
        return conversation

    async def send(message):
        request = RunAgentInput.model_validate(body(message))
        return await events_of(AGUIResponse(runs, request, conversation="c"))

    agent, _ = scripted("Yes.", call("pay"), "Paid.", "Edited.", tools=[pay])
    async with SQLiteStore(tmp_path / "web.db") as store, Runs(store, agent) as runs:
        await send(ONE)
        monkeypatch.setattr(runs, "read", read_and_be_overtaken)
        with pytest.raises(HTTPException) as refusal:
            await send(ONE | {"content": "edited"})
        assert refusal.value.status_code == 409
        assert (await runs.read("c")).transcript()[-1].text == "Paid."


@pytest.mark.parametrize("skew", [-3600, 3600])
async def test_a_client_without_the_history_gets_each_reply_once_whatever_the_clock(
    hosting, monkeypatch, skew
):
    async with hosting(scripted("First.", "Second.")[0]) as host:
        await host.send(ONE)
        monkeypatch.setattr("fanloop._emitter.time", lambda: time.time() + skew)
        events = await host.send(TWO)
    history = [each for each in events if each["type"] == "MESSAGES_SNAPSHOT"][-1]["messages"]
    assert [message["content"] for message in history] == ["one", "First.", "two"]
