"""Defining tools, and their options."""

from __future__ import annotations

import enum
import functools
import threading
from dataclasses import dataclass
from typing import Annotated

import anyio
import pytest
from anthropic import beta_async_tool, beta_tool
from anthropic.lib.tools import ToolError as SdkToolError
from anthropic.tools.memory import BetaLocalFilesystemMemoryTool
from pydantic import BaseModel, Field
from support import MODEL, contents, of_type, results, scripted
from trio.testing import MockClock

from fanloop import Agent, Context, ToolError, tool
from fanloop.testing import call
from fanloop_tools import shell_tool


class Unit(enum.Enum):
    C = "celsius"
    F = "fahrenheit"


@dataclass
class Place:
    city: str


async def run_calls(tools, *calls, **options):
    agent, model = scripted(list(calls), "Done.", tools=tools)
    await agent.run("Go", **options)
    return contents(model.requests[1])


async def test_the_schema_comes_from_the_signature_and_docstring():
    class Span(BaseModel):
        days: int

    @tool
    async def forecast(
        place: Place, span: Span, unit: Unit = Unit.C, top: Annotated[int, Field(gt=0)] = 3
    ):
        """Look ahead.

        Args:
            place: Where to look.
        """
        assert (place, span, unit, top) == (Place("Oslo"), Span(days=2), Unit.F, 3)
        return {"place": place, "span": span, "unit": unit}

    schema = forecast.definition["input_schema"]
    assert forecast.definition["description"] == "Look ahead."
    assert schema["required"] == ["place", "span"]
    assert schema["properties"]["place"]["description"] == "Where to look."
    assert schema["properties"]["top"] == {"type": "integer", "default": 3, "exclusiveMinimum": 0}
    good = {"place": {"city": "Oslo"}, "span": {"days": 2}, "unit": "fahrenheit"}
    ok, bad = await run_calls(
        [forecast], call("forecast", **good), call("forecast", **good, top=0, other=1)
    )
    assert ok == '{"place":{"city":"Oslo"},"span":{"days":2},"unit":"fahrenheit"}'
    assert "top: Input should be greater than 0" in bad and "other: Unexpected" in bad


async def test_functions_methods_partials_and_callable_objects_are_tools():
    class Shop:
        price = 5

        def plain(self, n: int):
            return self.price * n

        @tool(read_only=True)
        async def decorated(self, ctx: Context[str], n: int):
            return f"{ctx.deps} {self.price + n}"

        async def __call__(self, n: int):
            return -n

    def secret(key: str, n: int, /, *, token: str):
        return f"{key} {token} {n}"

    @functools.wraps(Shop().__call__)
    def wrapped(**arguments):
        return Shop()(**arguments)

    shop, hidden = Shop(), functools.partial(secret, "k", token="t")
    tools = [shop.plain, shop.decorated, shop, hidden, tool(wrapped, name="wrapped")]
    calls = [call(name, n=2) for name in ("plain", "decorated", "Shop", "secret", "wrapped")]
    *answers, refused = await run_calls(tools, *calls, call("secret", n=2, token="x"), deps="deps")
    assert answers == ["10", "deps 7", "-2", "k t 2", "-2"]
    assert "token: Unexpected" in refused


async def test_a_decorated_function_can_still_be_called():
    @tool(timeout=1)
    async def greet(ctx: Context[str], name: str):
        ctx.progress("nobody listens")
        return f"{ctx.deps} {name}"

    assert await greet(Context("Hello"), name="you") == "Hello you"


async def test_context_gives_the_call_id_and_progress_from_a_thread():
    def work(steps: int, ctx: Context):
        assert threading.current_thread() is not threading.main_thread()
        for step in range(steps):
            ctx.progress({"step": step})
        return ctx.call_id

    events = []
    assert await run_calls(
        [work], {**call("work", steps=3), "id": "one"}, on_event=events.append
    ) == ["one"]
    assert [event.data for event in of_type(events, "tool_progress")] == [
        {"step": n} for n in range(3)
    ]


async def test_content_blocks_pass_and_data_that_looks_like_them_stays_data():
    blocks = [
        {"type": "text", "text": "See"},
        {"type": "image", "source": {"type": "url", "url": "https://a.example"}},
    ]

    async def show(rows: bool):
        return [{"type": "text", "text": "row", "id": 1}] if rows else ["See", blocks[1]]

    shown = await run_calls([show], call("show", rows=False), call("show", rows=True))
    assert shown == [blocks, '[{"type":"text","text":"row","id":1}]']


async def test_an_outside_schema_passes_arguments_unchecked():
    async def relay(ctx: Context, /, **arguments):
        return arguments

    made = tool(relay, schema={"type": "object"}, params={"eager_input_streaming": True})
    assert made.definition == {
        "name": "relay",
        "input_schema": {"type": "object"},
        "eager_input_streaming": True,
    }
    assert await run_calls([made], call("relay", ctx=1)) == ['{"ctx":1}']


@pytest.mark.parametrize(
    "anyio_backend",
    [
        pytest.param(("trio", {"clock": MockClock(autojump_threshold=0)}), id="trio"),
        pytest.param("asyncio", marks=pytest.mark.slow),
    ],
)
async def test_retries_follow_exceptions_and_timeouts_but_not_a_tool_error():
    attempts = []

    @tool(idempotent=True, retries=2, timeout=0.02)
    async def flaky(name: str):
        attempts.append(name)
        if name == "refuses":
            raise ToolError("No.")
        if attempts.count(name) == 1 or name == "broken":
            raise OSError
        if attempts.count(name) == 2:
            await anyio.sleep_forever()
        return "third time"

    answers = await run_calls(
        [flaky], *(call("flaky", name=name) for name in ("mends", "refuses", "broken"))
    )
    assert answers == ["third time", "No.", "The tool failed with OSError."]
    assert [attempts.count(name) for name in ("mends", "refuses", "broken")] == [3, 1, 3]


async def test_limit_holds_across_runs():
    entered, release = [], anyio.Event()

    @tool(limit=2)
    async def scarce():
        entered.append(True)
        await release.wait()

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(run_calls, [scarce], call("scarce"), call("scarce"))
        while len(entered) < 2:
            await anyio.wait_all_tasks_blocked()
        await anyio.wait_all_tasks_blocked()
        assert len(entered) == 2
        release.set()
    assert len(entered) == 6


async def test_the_sdks_tools_work_unchanged():
    @beta_tool
    def add(a: int, b: int) -> str:
        """Add."""
        if a < 0:
            raise ValueError("secret")
        return str(a + b)

    @beta_async_tool
    async def refuse() -> str:
        """Refuse."""
        raise SdkToolError("Closed today.")

    calls = [call("add", a=1, b=2), call("add", a="x", b=2), call("add", a=-1, b=2), call("refuse")]
    agent, model = scripted(
        calls, "Done.", tools=[add, tool(refuse, read_only=True)], params={"cache_control": None}
    )
    await agent.run("Go")
    three, invalid, failed, refused = contents(model.requests[1])
    assert (three, failed, refused) == ("3", "The tool failed with ValueError.", "Closed today.")
    assert "integer" in invalid
    assert model.requests[0]["tools"] == [add.to_dict(), refuse.to_dict()]


async def test_the_sdks_memory_tool_runs_its_commands_in_order(tmp_path):
    memory = BetaLocalFilesystemMemoryTool(base_path=str(tmp_path))
    path = "/memories/a.txt"
    calls = [
        call("memory", command="create", path=path, file_text="milk"),
        call("memory", command="view", path=path),
    ]
    agent, model = scripted(calls, "Done.", tools=[memory], system="S")
    await agent.run("Go")
    assert "milk" in results(model.requests[1])[1]["content"]
    assert model.requests[0]["tools"] == [memory.to_dict()]


def untyped(a): ...
def typed(a: int): ...
def variadic(*a: int): ...
def opaque(a: threading.Thread): ...
def unknown(a: Missing): ...  # noqa: F821
def generator():
    yield


@pytest.mark.parametrize(
    ("define", "advice"),
    [
        (lambda: tool(untyped), "Annotate it"),
        (lambda: tool(variadic), "Name each parameter"),
        (lambda: tool(opaque), "Context.deps"),
        (lambda: tool(unknown), "Import it at run time"),
        (lambda: tool(generator), "ctx.progress"),
        (lambda: tool(lambda: 1), "name="),
        (lambda: tool(typed, name="a b"), "1 to 128"),
        (lambda: tool(typed, retries=1), "idempotent=True"),
        (lambda: tool(typed, timeout=0), "timeout"),
        (lambda: tool(tool(typed)), r"\.function"),
        (lambda: Agent(MODEL, tools=[typed, typed]), "Rename one"),
        (
            lambda: Agent(MODEL, tools=[typed, {"type": "web_search_20250305", "name": "typed"}]),
            "Rename one",
        ),
        (lambda: tool(functools.partial(tool(typed), a=1)), "outermost"),
        (lambda: Agent(MODEL, tools=[shell_tool]), "Call it"),
        (lambda: Agent(MODEL, tools=tool(typed)), "takes a list"),
        (lambda: Agent(MODEL, tools=[{"name": "mine", "input_schema": {}}]), "no function"),
        (lambda: Agent(MODEL, budget=1.0), "fanloop.Budget"),
        (lambda: Agent(MODEL, tools=["typed"]), "A tool is a function"),
    ],
)
def test_a_bad_definition_raises_at_once_and_says_how_to_mend_it(define, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        define()


async def test_missing_deps_raise_before_anything_runs():
    async def needs(ctx: Context[Place]): ...
    async def may(ctx: Context[Place | None], other: int): ...
    async def bare(ctx: Context): ...

    child = Agent(MODEL, tools=[needs])
    for tools in ([needs], [child.as_tool("child", "Helps.")]):
        with pytest.raises(TypeError, match="Pass deps="):
            await run_calls(tools)
    assert await run_calls([may, bare], call("bare")) == ["null"]


async def test_an_sdk_tool_may_return_its_blocks_lazily():
    def blocks(fail):
        yield {"type": "text", "text": "One"}
        if fail:
            raise SdkToolError("No more.")

    @beta_tool
    def count(fail: bool):
        """Count."""
        return blocks(fail)

    answers = await run_calls([count], call("count", fail=False), call("count", fail=True))
    assert answers == [[{"type": "text", "text": "One"}], "No more."]
