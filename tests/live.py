"""Checks against the real API, which cost a dollar or two. pytest does not collect this file.

    python -m pytest tests/live.py --noconftest

`--noconftest` keeps ANTHROPIC_API_KEY, which the other tests drop. FANLOOP_LIVE_MODEL picks the
model. FANLOOP_LIVE_WAIT=1 adds the checks that wait for a container, a thread and the cache to
expire.

tests/testing/test_live_cases.py runs the same cases against the scripted model. There, `@script`
gives the replies that a real model would plausibly make, and a case without one gets a greeting.
"""

import json
import os
import secrets
from datetime import UTC, datetime
from typing import Annotated

import anthropic
import anyio
import pytest
from api_rules import (
    ACCEPTED,
    BROWSER,
    CACHE_CHANGES,
    CUT,
    FOUND,
    FROM_CODE,
    HI,
    LONG,
    MARKER,
    MEBIBYTE,
    REFUSED,
    SEARCH,
    THREAD_ERRORS,
    THREADS,
    WAIT,
    assistant,
    cached,
    continuing,
    definition,
    image,
    marked,
    request,
    result,
    streamed,
    text_delta,
    use,
    user,
)
from pydantic import BaseModel, Field

from fanloop import Agent, Context, Conversation, RequestRejected, tool
from fanloop.testing import Failure, Reply, call, text, thinking

MODEL = os.environ.get("FANLOOP_LIVE_MODEL", "claude-sonnet-5-6")
OLD_MODEL = "claude-haiku-4-5"  # It takes a forced tool_choice, and has a small window.
# Long enough to be cached.
SYSTEM = "Use the tools, in parallel where you can. " + "Be exact and brief. " * 1200
BETAS = [
    "compact-2026-09-04",
    "context-management-2025-06-27",
    THREADS,
    "mid-conversation-output-config-2026-07-01",
    "mid-conversation-system-clear-at-2026-08-21",
    "mid-conversation-tool-changes-2026-07-01",
    "server-side-fallback-2026-07-01",
]
CODE_EXECUTION = {"type": "code_execution_20260120", "name": "code_execution"}

script = pytest.mark.script.with_args
takes_minutes = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def api():
    if "ANTHROPIC_API_KEY" not in os.environ:
        pytest.skip("needs a key, and --noconftest")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client():
    async with anthropic.AsyncAnthropic() as client:
        yield client


@pytest.fixture
def sleep():
    if "FANLOOP_LIVE_WAIT" not in os.environ:
        pytest.skip("waits for minutes")
    return anyio.sleep


@pytest.fixture
async def note(client):
    """The id of an uploaded file, and an async function that deletes it."""
    file = await client.beta.files.upload(file=("note.txt", b"Buy milk.", "text/plain"))
    return file.id, lambda: client.beta.files.delete(file.id)


@pytest.fixture
def models(client):
    return client.models


@pytest.fixture
def vouching():
    """The `params` that vouch for the server's tool changes. The API itself needs none."""
    return {}


async def send(client, body, betas=BETAS):
    """Posts a body as it is, except that the tables' usual model becomes the chosen one."""
    if body["model"] == request()["model"]:
        body = body | {"model": MODEL}
    options = {"headers": {"anthropic-beta": ",".join(betas)}}
    return await client.post("/v1/messages", body=body, cast_to=object, options=options)


def words_in(content):
    """The text of some messages or blocks, that of results included."""
    if isinstance(content, str):
        return content
    return " ".join(words_in(part.get("text") or part.get("content") or "") for part in content)


def report(body):
    """A step that quotes the last message, and so knows only what has reached the model."""
    return [thinking("That answers it."), f"I was told: {words_in(body['messages'][-1:])}"]


def recall(body):
    """A step that quotes all messages but the model's own."""
    return words_in([message for message in body["messages"] if message["role"] != "assistant"])


class Warmest(BaseModel):
    city: str
    celsius: int


@tool(read_only=True)
async def temperature(city: str) -> int:
    """The temperature in a city now, in degrees Celsius."""
    return {"Oslo": 4, "Lima": 23}.get(city, 15)


LIMA = '{"city": "Lima", "celsius": 23}'


@script(
    [thinking("Both at once."), call("temperature", city="Oslo"), call("temperature", city="Lima")],
    report,
    LIMA,
)
async def test_tool_rounds_with_thinking_caching_and_a_changed_setup():
    settings = {
        "tools": [temperature],
        "max_tokens": 4000,
        "params": {"thinking": {"type": "adaptive"}},
    }
    first = await Agent(MODEL, system=SYSTEM, **settings).run("How warm are Oslo and Lima?")
    assert "23" in first.text and first.rounds >= 2
    assert first.usage.cache_read_input_tokens > 0

    typed = Agent(MODEL, system="Answer from the conversation.", output=Warmest, **settings)
    second = await typed.run("Which was warmest?", conversation=first.conversation)
    assert second.output == Warmest(city="Lima", celsius=23)


@script(Failure(404, message="model: no-such-model"))
async def test_an_unknown_model_is_named():
    with pytest.raises(RequestRejected, match="no-such-model") as raised:
        await Agent("no-such-model").run("Hello")
    assert raised.value.request_id.startswith("req_")


# The scripted model's rules. A lone surrogate never gets as far as the API.
SENDABLE = [(rule, body) for rule, body in REFUSED if rule != "surrogates"]


@pytest.mark.parametrize(("rule", "body"), SENDABLE, ids=[rule for rule, _ in SENDABLE])
async def test_what_the_scripted_model_refuses_is_refused(client, rule, body):
    with pytest.raises(anthropic.BadRequestError) as raised:
        await send(client, body)
    print(raised.value.message)  # With -rP, this shows whether the reason is the same.


@pytest.mark.parametrize("body", ACCEPTED)
async def test_what_the_scripted_model_accepts_is_accepted(client, body):
    assert (await send(client, body))["type"] == "message"


async def test_an_image_may_have_ten_mebibytes_of_base64(client):
    assert (await send(client, request(user(image(10 * MEBIBYTE)))))["type"] == "message"
    with pytest.raises(anthropic.BadRequestError, match="exceeds 10 MB"):
        await send(client, request(user(image(10 * MEBIBYTE + 4))))


class Unknown(BaseModel):
    reason: str


class Region(BaseModel):
    name: str
    parts: list["Region"]


@pytest.mark.parametrize(
    ("output", "value"),
    [
        pytest.param(Warmest | Unknown, Warmest(city="Lima", celsius=23), marks=script(LIMA)),
        pytest.param(Warmest | None, Warmest(city="Lima", celsius=23), marks=script(LIMA)),
        pytest.param(list[Warmest], [Warmest(city="Lima", celsius=23)], marks=script(f"[{LIMA}]")),
        pytest.param(int, 23, marks=script("23")),
    ],
)
async def test_each_kind_of_output_is_taken(output, value):
    answer = await Agent(MODEL, output=output).run("Lima is 23 C, the warmest. Report that.")
    assert answer.output == value


@script('{"final_answer": {"name": "Peru", "parts": []}}')
async def test_a_recursive_union_is_taken():
    answer = await Agent(MODEL, output=Region | None).run("Report the region Peru, with no parts.")
    assert answer.output == Region(name="Peru", parts=[])


@script([call("record", reading=json.loads(LIMA), copies=2), call("locate", point=[1, 2])], "Done.")
async def test_strict_and_repaired_schemas_are_taken():
    calls = []

    def record(reading: Warmest, copies: Annotated[int, Field(ge=1)]):
        calls.append((reading, copies))

    def locate(point):
        calls.append(point)

    number = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
    draft_4 = {
        "$schema": "http://json-schema.org/draft-04/schema#",
        "properties": {"point": {"type": "array", "items": [number, number], "required": True}},
        "anyOf": [{"required": ["point"]}],
    }
    tools = [tool(record, params={"strict": True}), tool(locate, schema=draft_4)]
    await Agent(MODEL, tools=tools).run("Record 2 copies of Lima at 23 C. Locate the point (1, 2).")
    assert (Warmest(city="Lima", celsius=23), 2) in calls and [1, 2] in calls


PAGE = {"url": "https://example.com/oslo", "title": "Oslo"}
HIT = PAGE | {"type": "web_search_result", "encrypted_content": "x"}
CITATION = PAGE | {"type": "web_search_result_location", "encrypted_index": "x", "cited_text": "x"}
CITED = [
    text(fact) | {"citations": [CITATION]} for fact in ("It rains.", "It is 4 C.", "It blows.")
]


@script(
    ["I will search.", SEARCH, FOUND | {"content": [HIT]}, CITED[0], " ", CITED[1], "\n", CITED[2]],
    "You are welcome.",
)
async def test_a_cited_answer_is_what_was_streamed_and_can_be_sent_back():
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 1}
    agent = Agent(MODEL, tools=[search])
    events = []
    first = await agent.run("Search for Oslo's weather. Cite three facts.", on_event=events.append)
    shown = "".join(event.text for event in events if event.type == "text_delta")
    assert first.citations and first.text and shown.endswith(first.text)
    assert (await agent.run("Thank you.", conversation=first.conversation)).rounds == 1


@script(recall)
async def test_a_history_with_a_system_message_is_taken():
    conversation = Conversation.from_messages(
        [
            {"role": "user", "content": "Hello"},
            {"role": "system", "content": "End each answer with the word 'over'."},
            {"role": "assistant", "content": "Hello, over"},
        ]
    )
    assert "over" in (await Agent(MODEL).run("Hello?", conversation=conversation)).text.lower()


@script("It says to buy milk.", "You are welcome.")
async def test_a_deleted_file_is_a_404_and_does_not_block_its_conversation(client, note):
    file_id, delete = note
    document = {"type": "document", "source": {"type": "file", "file_id": file_id}}
    agent = Agent(MODEL)
    try:
        first = await agent.run([document, "What does it say?"])
    finally:
        await delete()
    with pytest.raises(anthropic.NotFoundError, match=file_id):
        await send(client, request(user(document)))
    assert (await agent.run("Thank you.", conversation=first.conversation)).outcome == "answered"


DEAD_LINK = "https://example.invalid/a.png"


@script(removed=[DEAD_LINK])
async def test_a_dead_link_is_named_by_its_place(client):
    link = {"type": "image", "source": {"type": "url", "url": DEAD_LINK}}
    with pytest.raises(anthropic.BadRequestError) as raised:
        await send(client, request(user("Look.", link)))
    assert raised.value.error_code == "media_download_failed"
    assert raised.value.details.paths == ["messages.0.content.1"]


def execution(code):
    return SEARCH | {"name": "code_execution", "input": {"code": code}}


def printed(stdout):
    outcome = {"type": "code_execution_result", "stdout": stdout, "stderr": "", "return_code": 0}
    return FOUND | {"type": "code_execution_tool_result", "content": outcome | {"content": []}}


TAKES_PHOTO = Reply(
    execution("print(await photo())"), FROM_CODE | {"name": "photo"}, container="box"
)


@script(TAKES_PHOTO, TAKES_PHOTO, Reply(printed("No text."), "It has no text.", container="box"))
async def test_code_execution_takes_only_text_as_a_result(client):
    @tool(params={"allowed_callers": [CODE_EXECUTION["type"]]})
    def photo():
        """Take a photo."""
        return [image()]

    prompt = "Call photo once from code, and print what it returns."
    body = request(user(prompt), tools=[CODE_EXECUTION, photo.definition], max_tokens=2000)
    reply = await send(client, body)
    [asked] = [block for block in reply["content"] if block["type"] == "tool_use"]
    body["container"] = reply["container"]["id"]
    body["messages"] += [
        {"role": "assistant", "content": reply["content"]},
        user(result(asked["id"], content=[image()])),
    ]
    with pytest.raises(anthropic.BadRequestError):
        await send(client, body)
    assert (await Agent(MODEL, tools=[CODE_EXECUTION, photo]).run(prompt)).outcome == "answered"


@takes_minutes
@script(
    Reply(execution("open('/tmp/plant', 'w').write('fern')"), printed(""), container="box"),
    Reply(execution("print(open('/tmp/plant').read())"), printed("fern"), container="box"),
)
async def test_a_container_is_restored_after_its_expires_at(client, sleep):
    settings = {"tools": [CODE_EXECUTION], "max_tokens": 2000}
    first = await send(client, request(user("Write 'fern' to /tmp/plant."), **settings))
    container = first["container"]
    left = datetime.fromisoformat(container["expires_at"]) - datetime.now(UTC)
    await sleep(left.total_seconds() + 30)
    body = request(user("Print /tmp/plant."), container=container["id"], **settings)
    assert "fern" in str((await send(client, body))["content"])


def obey_the_choice(body):
    is_forced = body.get("tool_choice", {}).get("type") == "tool"
    return call("temperature", city="Lima") if is_forced else recall(body)


@script(obey_the_choice, obey_the_choice)
async def test_a_forced_choice_ends_once_it_is_obeyed():
    forced = {"tool_choice": {"type": "tool", "name": "temperature"}}
    answer = await Agent(OLD_MODEL, tools=[temperature], params=forced).run("How warm is Lima?")
    assert "23" in answer.text and answer.rounds == 2


@script(context_window=200_000)
async def test_an_overflow_is_told_by_its_wording_or_its_code(client):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long|_limit_exceeded"):
        await send(client, request(user("one two " * 150_000), model=OLD_MODEL))


@script(lambda body: Reply("Hello.", usage={"inference_geo": body["inference_geo"]}))
async def test_usage_names_the_region_that_changes_the_price(client):
    assert (await send(client, request(inference_geo="us")))["usage"]["inference_geo"] == "us"


# Async tools. What the API refuses of them is in REFUSED.

BUILD = definition("build", description="Build the project. It takes minutes.")
ASYNC_TOOLS = [BUILD, definition(), WAIT | {"max_wait_seconds": 60}]
STARTED = [
    user("Build the project, and tell me the name of the file that it makes."),
    assistant(use(name="build")),
    user(result(status="running", content="Still running. The result will follow.")),
]
BUILT = result(status="completed", content="Made fern.whl")
WAITED = result("w", content="A result is ready.")


@script(call("wait"))
async def test_the_model_waits_or_ends_its_turn_while_a_call_runs(client):
    reply = await send(client, request(*STARTED, tools=ASYNC_TOOLS, max_tokens=2000))
    assert all(block["name"] == "wait" for block in reply["content"] if block["type"] == "tool_use")


@pytest.mark.parametrize(
    "rest",
    [
        [assistant(use("w", name="wait")), user(WAITED, BUILT)],
        [assistant(use("w", name="wait")), user(WAITED, BUILT, "Be brief.")],
        [assistant("It is building."), user(BUILT)],
        [assistant("It is building."), user(result(status="failed", content="Bad fern.whl"))],
        [assistant("It is building."), user("Well?"), assistant("Not yet."), user(BUILT)],
    ],
)
@script(report)
async def test_a_late_result_reaches_the_model(client, rest):
    reply = await send(client, request(*STARTED, *rest, tools=ASYNC_TOOLS, max_tokens=2000))
    assert "fern" in str(reply["content"])


async def test_a_late_result_may_come_before_the_first_results(client):
    rest = [assistant(use("w", name="wait")), user(BUILT, WAITED)]
    assert (await send(client, request(*STARTED, *rest, tools=ASYNC_TOOLS)))["type"] == "message"


async def test_a_wait_with_nothing_running_takes_an_answer(client):
    history = [HI, assistant(use("w", name="wait")), user(result("w", content="Nothing runs."))]
    assert (await send(client, request(*history, tools=ASYNC_TOOLS)))["type"] == "message"


async def test_a_late_result_leaves_the_cached_prefix_whole(client):
    settings = {"tools": ASYNC_TOOLS, "system": secrets.token_hex() + LONG, **MARKER}
    first = await send(client, request(*STARTED, **settings))
    second = await send(client, request(*STARTED, assistant("Building."), user(BUILT), **settings))
    written = first["usage"]["cache_creation_input_tokens"]
    assert second["usage"]["cache_read_input_tokens"] >= written > 0


@pytest.mark.parametrize(("model", "supported"), [(MODEL, True), (OLD_MODEL, False)])
async def test_the_models_endpoint_says_who_has_async_tools(models, model, supported):
    assert (await models.retrieve(model)).capabilities.async_tools.supported == supported


@tool(background_after=0.01)
async def warmest() -> Warmest:
    """Find the warmest city. It takes a while."""
    await anyio.sleep(0.5)
    return Warmest(city="Quito", celsius=31)


def find_the_warmest(body):
    """Calls `warmest`, waits for it, and from then on answers each prompt with its result."""
    if len(body["messages"]) == 1:
        return [thinking("There is a tool."), call("warmest")]
    if "Quito" not in recall(body):
        return call("wait")
    if "format" in body.get("output_config", {}):
        return '{"city": "Quito", "celsius": 31}'
    return "It is Quito. " + "The sun shines there all day. " * 33


@pytest.mark.parametrize("thread", [False, True])
@pytest.mark.parametrize("output", [str, Warmest])
@script(respond=find_the_warmest)
async def test_the_runtimes_own_wait_and_late_result_are_taken(output, thread):
    events = []
    agent = Agent(MODEL, tools=[warmest], output=output, thread=thread)
    answer = await agent.run("Which city is warmest?", on_event=events.append)
    assert "Quito" in answer.text
    assert "tool_backgrounded" in [event.type for event in events]
    assert not [event for event in events if event.type == "request_finished" and event.error]


@script(respond=find_the_warmest)
async def test_a_model_without_async_tools_waits_for_the_call_instead():
    assert "Quito" in (await Agent(OLD_MODEL, tools=[warmest]).run("Which city is warmest?")).text


@pytest.mark.parametrize(("model", "tools"), [(OLD_MODEL, [warmest]), (MODEL, [temperature])])
@script(respond=find_the_warmest)
async def test_late_results_outlast_a_change_of_model_or_tools(model, tools):
    first = await Agent(MODEL, tools=[warmest]).run("Which city is warmest?")
    second = await Agent(model, tools=tools).run("Name it again.", conversation=first.conversation)
    assert "Quito" in second.text


@script(respond=find_the_warmest)
async def test_a_summary_reads_the_cache_and_goes_with_late_results_and_a_thread():
    system = secrets.token_hex() + SYSTEM
    agent = Agent(MODEL, system=system, tools=[warmest], thread=True)
    conversation = (await agent.run("Which city is warmest?")).conversation
    for prompt in ("Describe it in 200 words.", "Thank you."):
        await agent.run(prompt, conversation=conversation)
    events = []
    assert await agent.compact(conversation, on_event=events.append)
    summary_request = next(event for event in events if event.type == "request_finished")
    assert summary_request.usage.cache_read_input_tokens > 0
    assert "Quito" in (await agent.run("Name the city again.", conversation=conversation)).text


# Tools that change, and replies that are resumed.


@pytest.mark.parametrize("thread", [False, True])
@script(
    [thinking("Log in first."), call("log_in")],
    [thinking("Now there is a tool."), call("temperature", city="Lima")],
    report,
    call("temperature", city="Oslo"),
    report,
)
async def test_a_change_of_tools_is_obeyed_and_keeps_the_cache_and_the_thinking(thread, vouching):
    async def log_in(ctx: Context[None]) -> str:
        """Log in. That brings the tools for the weather."""
        ctx.add_tools("temperature")
        ctx.remove_tools("log_in")
        return "Logged in."

    agent = Agent(
        MODEL,
        system=secrets.token_hex() + SYSTEM,
        tools=[log_in, tool(temperature.function, hidden=True)],
        params={"thinking": {"type": "adaptive"}, **vouching},
        thread=thread,
    )
    events = []
    first = await agent.run("Log in. How warm is Lima?", on_event=events.append)
    loaded = Conversation.from_json(first.conversation.to_json())
    second = await agent.run("And Oslo?", conversation=loaded, on_event=events.append)
    assert "23" in first.text and "4" in second.text
    # A refusal would have been cured by a restart, which takes the system message out.
    assert [message["role"] for message in loaded.messages].count("system") == 1
    requests = [event for event in events if event.type == "request_finished"]
    assert all(event.usage.cache_read_input_tokens > 0 for event in requests[1:])
    assert not [event for event in events if event.type == "cache_missed"]


HEAD = text_delta(", ".join(map(str, range(1, 500))))
TAIL = text_delta("".join(f", {number}" for number in range(500, 901)))


@script(
    Reply(streamed(0, text(""), HEAD, incomplete=True), usage={"output_tokens": 1000}, **CUT),
    Reply(streamed(0, text(""), HEAD | {"replayed": True}, TAIL), usage={"output_tokens": 800}),
)
async def test_a_cut_reply_is_resumed_and_all_of_it_is_charged():
    middleware = [anthropic.BetaAutoResumeMiddleware(max_resumes=10)]
    async with anthropic.AsyncAnthropic(middleware=middleware) as client:
        agent = Agent(MODEL, client=client, max_tokens=1000)
        answer = await agent.run("Write out each number from 1 to 900, with commas between them.")
    assert "899" in answer.text and answer.rounds == 1 and answer.usage.output_tokens > 1000


# Toolsets. What the API refuses of them is in REFUSED.


async def test_members_after_a_failure_are_answered_as_not_executed(client):
    calls = [use(id, name="screenshot", input={}, toolset_name="browser") for id in "ab"]
    reasons = ["No page.", "Not executed: an earlier action in this turn failed."]
    answers = [
        result(id, content=reason, is_error=True, toolset_name="browser")
        for id, reason in zip("ab", reasons, strict=True)
    ]
    body = request(HI, assistant(*calls), user(*answers), tools=[BROWSER, WAIT])
    assert (await send(client, body))["type"] == "message"


async def test_the_old_beta_for_streaming_is_refused_beside_a_toolset(client):
    with pytest.raises(anthropic.BadRequestError):
        await send(client, request(tools=[BROWSER]), ["fine-grained-tool-streaming-2025-05-14"])


# Message threads.

CREATE = {"type": "create"}


async def error_of(client, body, betas=BETAS):
    with pytest.raises(anthropic.APIStatusError) as raised:
        await send(client, body, betas)
    return raised.value.status_code, raised.value.error_code


@pytest.mark.parametrize(("fields", "status", "error_code"), THREAD_ERRORS)
async def test_a_refused_continue_leaves_its_thread_as_it_was(client, fields, status, error_code):
    reply = await send(client, request(thread=CREATE))
    assert await error_of(client, continuing(reply, **fields)) == (status, error_code)
    assert (await send(client, continuing(reply)))["type"] == "message"


async def test_a_reply_is_continued_once_and_with_the_same_betas(client):
    more = continuing(await send(client, request(thread=CREATE)))
    assert await error_of(client, more, [THREADS]) == (400, "thread_fingerprint_mismatch")
    await send(client, more)
    assert await error_of(client, more) == (400, "thread_already_continued")


async def test_a_threads_old_markers_do_not_count_and_its_cache_is_read(client):
    marks = user(marked(), marked(), marked())
    first = await send(client, request(marks, system=secrets.token_hex() + LONG, thread=CREATE))
    second = await send(client, continuing(first, messages=[marks]))
    assert second["usage"]["cache_read_input_tokens"] > 0


@script(call("wait"), report)
async def test_a_late_result_can_continue_a_thread(client):
    reply = await send(client, request(*STARTED, tools=ASYNC_TOOLS, thread=CREATE, max_tokens=2000))
    waits = [block for block in reply["content"] if block["type"] == "tool_use"]
    message = user(*(WAITED | {"tool_use_id": wait["id"]} for wait in waits), BUILT)
    last = await send(client, continuing(reply, messages=[message], max_tokens=2000))
    assert "fern" in str(last["content"])


@takes_minutes
async def test_a_thread_and_the_cache_expire_after_five_minutes(client, sleep):
    body = with_first_word(secrets.token_hex(), cached())
    reply = await send(client, body | {"thread": CREATE})
    await sleep(330)
    assert await error_of(client, continuing(reply)) == (404, "thread_not_found")
    assert await tokens_read(client, body) == 0


# The prompt cache. A random first word keeps each check from reading another's entries.


def with_first_word(word, fields):
    return json.loads(json.dumps(fields).replace(LONG, word + LONG))


async def tokens_read(client, body):
    return (await send(client, body))["usage"]["cache_read_input_tokens"]


@pytest.mark.parametrize(("change", "levels"), CACHE_CHANGES)
async def test_a_change_voids_its_level_and_those_after_it(client, change, levels):
    body, change = with_first_word(secrets.token_hex(), [cached(), change])
    written = (await send(client, body))["usage"]["cache_creation_input_tokens"]
    assert round(3 * await tokens_read(client, body | change) / written) == levels


@pytest.mark.parametrize(("blocks_after", "hits"), [(19, True), (20, False)])
async def test_a_marker_looks_at_twenty_blocks(client, blocks_after, hits):
    long = secrets.token_hex() + LONG
    await send(client, request(user(text(long) | MARKER)))
    later = request(user(long, *["x"] * (blocks_after - 1), marked()))
    assert bool(await tokens_read(client, later)) == hits


@pytest.mark.parametrize(("words", "is_cached"), [(400, False), (700, True)])
async def test_the_shortest_cached_prefix_is_512_tokens(client, words, is_cached):
    word = " the"  # One token, also at the scripted model's four bytes a token.
    body = request(user(text(secrets.token_hex(4) + word * words) | MARKER))
    assert bool((await send(client, body))["usage"]["cache_creation_input_tokens"]) == is_cached
