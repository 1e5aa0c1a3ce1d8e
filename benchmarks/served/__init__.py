"""The variants of `served`. Each one's module has `application(work, **options)`.

That gives an ASGI application whose agent has the function `work` as its tool. A POST to
`/chats/{id}` takes a prompt and streams the turn. Its body is `{"text": ...}`, or AG-UI's input.
If the variant has a store, a GET gives the number of replies that are stored.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variant:
    label: str
    module: str
    options: dict = field(default_factory=dict)
    agui: bool = False
    stores: bool = False
    on_demand: bool = False

    @property
    def ending(self):
        """What the last event of a good turn holds."""
        if self.agui:
            return {"type": "RUN_FINISHED"}
        return {"outcome": "answered"} if self.module == "ours" else {"type": "text_delta"}


def _ours(label, *, agui=False, stores=False, read_only=True):
    options = {"agui": agui, "stores": stores, "read_only": read_only}
    return Variant(label, "ours", options, agui=agui, stores=stores)


VARIANTS = {
    "sse": _ours("SSE, `Agent`"),
    "agui": _ours("AG-UI, `Agent`", agui=True),
    "handwritten": Variant("hand-written loop", "handwritten"),
    "sse-runs": _ours("SSE, `Runs` on SQLite", stores=True),
    "agui-runs": _ours("AG-UI, `Runs` on SQLite", agui=True, stores=True),
    "sse-effects": _ours("SSE, `Runs`, tools with side effects", stores=True, read_only=False),
    "pydantic-ai": Variant("pydantic-ai, AG-UI", "pydantic_agent", agui=True, on_demand=True),
    "langgraph": Variant("LangGraph on SQLite", "langgraph_agent", stores=True, on_demand=True),
    "floor": Variant("no features (floor)", "floor"),
}
REPEATED = ["sse", "agui", "handwritten", "sse-runs", "agui-runs"]
"""The variants whose ratios are the headline. The loop runs in their midst, so close to each."""
QUICK = ["sse", "handwritten", "sse-runs"]
