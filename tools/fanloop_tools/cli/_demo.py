"""The demo's agent: the real loop and real tools, with a script in place of the model.

Like a model, the script knows only what each request tells it.
"""

import json
from typing import Any, NamedTuple

import anyio

from fanloop import Agent, Context, ToolError, tool
from fanloop.testing import Reply, ScriptedModel, call
from fanloop_tools import calculator

NOTICE = """The model is scripted, and needs no key or network. Weather, search and fares
use sample data. The loop, the calculator, the timeout and all times are real."""
PROMPT = "Calculate 2 plus 2. Is Oslo or Lima warmer? What is there to see, and at what fare?"

_Request = dict[str, Any]


class _Weather(NamedTuple):
    """A city's sample weather, and how long the tool pretends to fetch it."""

    celsius: int
    sky: str
    fetch_seconds: float


_WEATHER = {
    "Oslo": _Weather(celsius=4, sky="sleet", fetch_seconds=0.5),
    "Lima": _Weather(celsius=23, sky="sunny", fetch_seconds=0.8),
}
_GUIDES = {
    "Oslo": ["the Vigeland sculpture park", "the Fram museum"],
    "Lima": ["the Larco museum", "the Huaca Pucllana pyramid"],
    "Quito": ["the old town"],
    "Kyoto": ["the Fushimi Inari shrine"],
    "Cairo": ["the Khan el-Khalili bazaar"],
    "Porto": ["the Ribeira quays"],
}
_FARES = {"Oslo": 90, "Lima": 640}
_AIRLINES = 8


@tool(read_only=True)
async def weather(city: str) -> dict[str, object]:
    """Today's weather in a city, from sample data."""
    if city not in _WEATHER:
        raise ToolError(f"The sample data has only {', '.join(_WEATHER)}.")
    today = _WEATHER[city]
    await anyio.sleep(today.fetch_seconds)
    return {"city": city, "celsius": today.celsius, "sky": today.sky}


@tool(read_only=True, timeout=1.2)
async def search(ctx: Context, city: str | None = None) -> list[str]:
    """Find sights in the sample guides. Without a city it reads every guide, which is slow."""
    sights = []
    for name, guide in _GUIDES.items():
        if city in (None, name):
            ctx.progress(f"reading the guide to {name}")
            await anyio.sleep(0.5)
            sights += guide
    return sights


@tool(read_only=True, background_after=0.3)
async def fares(ctx: Context) -> dict[str, int]:
    """The cheapest fare to each city in euros, from sample data. It is slow."""
    for airline in range(1, _AIRLINES + 1):
        ctx.progress(f"asking airline {airline} of {_AIRLINES}")
        await anyio.sleep(0.5)
    return _FARES


def demo_agent() -> Agent[Any, str]:
    """An agent whose script answers `PROMPT` once."""
    model = ScriptedModel(_fan_out, _follow_up, respond=_wait_or_answer)
    return Agent("scripted", client=model.client(), tools=[calculator, weather, search, fares])


def _fan_out(_request: _Request) -> Reply:
    calls = [
        call("fares"),
        call("search"),
        *(call("weather", city=city) for city in _WEATHER),
        call("calculator", expression="2 + 2"),
    ]
    return _paced("I will look all of that up at once.", *calls)


def _follow_up(request: _Request) -> Reply:
    cold, warm = _forecasts(request)
    plan = f"The search said: {_results(request, 'search')[0]} I will narrow it to {warm['city']}."
    gap = call("calculator", expression=f"{warm['celsius']} - {cold['celsius']}")
    return _paced(plan, call("search", city=warm["city"]), gap)


def _wait_or_answer(request: _Request) -> Reply:
    if _results(request, "fares"):
        return _answer(request)
    return _paced("Only the fares are left.", call("wait"))


def _answer(request: _Request) -> Reply:
    total, gap = _results(request, "calculator")
    cold, warm = _forecasts(request)
    sights = json.loads(_results(request, "search")[-1])
    fare = json.loads(_results(request, "fares")[0])[warm["city"]]
    return _paced(
        f"2 plus 2 is {total}.\n"
        f"{warm['city']} ({warm['celsius']} C, {warm['sky']}) is {gap} degrees warmer than "
        f"{cold['city']} ({cold['celsius']} C, {cold['sky']}).\n"
        f"In {warm['city']}, see {' and '.join(sights)}.\n"
        f"The fare is {fare} euros."
    )


def _paced(*parts: Any) -> Reply:
    """A reply that streams slowly enough to be watched."""
    return Reply(*parts, first_token=0.3, delta_delay=0.03, delta_size=6)


def _forecasts(request: _Request) -> list[dict[str, Any]]:
    """The weather results so far, coldest first."""
    forecasts = [json.loads(result) for result in _results(request, "weather")]
    return sorted(forecasts, key=lambda forecast: forecast["celsius"])


def _results(request: _Request, name: str) -> list[str]:
    """The final results of all calls so far to the tool of this name."""
    blocks = [block for message in request["messages"] for block in message["content"]]
    ids = {block["id"] for block in blocks if block.get("name") == name}
    results = [block for block in blocks if block.get("tool_use_id") in ids]
    return [result["content"] for result in results if result.get("status") != "running"]
