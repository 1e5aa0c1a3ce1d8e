"""The contenders. Each module has the same three functions:

- `connect(setup)`: an async context manager that gives its client
- `define(function, setup)`: its kind of tool
- `build(client, tools, setup)`: an async function that takes a prompt to its final text, and reads every event
"""

from dataclasses import dataclass, field

from ..workloads import Setup


@dataclass(frozen=True)
class Contender:
    label: str
    module: str
    imports: str = "anthropic"
    setup: Setup = field(default_factory=Setup)
    on_demand: bool = False
    early: bool = False  # Whether calls start while the reply streams.
    overlap: bool = True
    capacity: int = 100  # Where the search for it starts.


CONTENDERS = {
    "fanloop": Contender("fanloop", "ours", "fanloop", early=True, capacity=1000),
    "sdk-fastest": Contender(
        "SDK runner, fastest", "sdk_runner", early=True, overlap=False, capacity=400
    ),
    "sdk": Contender(
        "SDK runner, as it comes",
        "sdk_runner",
        setup=Setup(client="httpx2", early=False),
        overlap=False,
        capacity=300,
    ),
    "handwritten": Contender("hand-written loop", "handwritten", capacity=400),
    "pydantic-ai": Contender(
        "pydantic-ai", "pydantic_agent", "pydantic_ai.models.anthropic", on_demand=True
    ),
    "langgraph": Contender(
        "LangGraph", "langgraph_agent", "langchain.agents, langchain_anthropic", on_demand=True
    ),
    "floor": Contender(
        "bare socket (floor)", "floor", "asyncio, msgspec", early=True, capacity=1500
    ),
}
HEADLINE = ["fanloop", "sdk-fastest", "handwritten", "floor"]
PEERS = [name for name in CONTENDERS if name not in ("fanloop", "floor")]
