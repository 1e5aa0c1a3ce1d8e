"""The demo's agent: the real loop and real tools, with a script in place of the model.

Like a model, the script knows only what each request tells it.
"""

import json
from typing import Any, NamedTuple

import anyio

from fanloop import Agent, Context, ToolError, tool
from fanloop.testing import Reply, ScriptedModel, call
from fanloop_tools import calculator

NOTICE = """The model is scripted, and needs no key or network. Weather and search use
sample data. The loop, the calculator, the timeout and all times are real."""
PROMPT = "Calculate 2 plus 2. Is Oslo or Lima warmer? What is there to see?"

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


def demo_agent() -> Agent[Any, str]:
    """An agent whose script answers `PROMPT` in three rounds, once."""
    model = ScriptedModel(_fan_out, _follow_up, _answer)
    return Agent("scripted", client=model.client(), tools=[calculator, weather, search])


def _fan_out(_request: _Request) -> Reply:
    calls = [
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


def _answer(request: _Request) -> Reply:
    total, gap = _results(request, "calculator")
    cold, warm = _forecasts(request)
    sights = json.loads(_results(request, "search")[-1])
    return _paced(
        f"2 plus 2 is {total}.\n"
        f"{warm['city']} ({warm['celsius']} C, {warm['sky']}) is {gap} degrees warmer than "
        f"{cold['city']} ({cold['celsius']} C, {cold['sky']}).\n"
        f"In {warm['city']}, see {' and '.join(sights)}."
    )


def _paced(*parts: Any) -> Reply:
    """A reply that streams slowly enough to be watched."""
    return Reply(*parts, first_token=0.3, delta_delay=0.03, delta_size=6)


def _forecasts(request: _Request) -> list[dict[str, Any]]:
    """The weather results so far, coldest first."""
    forecasts = [json.loads(result) for result in _results(request, "weather")]
    return sorted(forecasts, key=lambda forecast: forecast["celsius"])


def _results(request: _Request, name: str) -> list[str]:
    """The results of all calls so far to the tool of this name."""
    blocks = [block for message in request["messages"] for block in message["content"]]
    ids = {block["id"] for block in blocks if block.get("name") == name}
    return [block["content"] for block in blocks if block.get("tool_use_id") in ids]
