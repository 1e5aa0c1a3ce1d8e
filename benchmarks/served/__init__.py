"""The variants of `served`. Each one's module has `application(work, **options)`.

That gives an ASGI application whose agent has the function `work` as its tool. A POST to
`/chats/{id}` takes a prompt and streams the turn. Its body is `{"text": ...}`, or AG-UI's input.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Variant:
    label: str
    module: str
    options: dict = field(default_factory=dict)
    agui: bool = False
    on_demand: bool = False


VARIANTS = {
    "sse": Variant("`SSEResponse`, `Agent`", "ours"),
    "agui": Variant("`AGUIResponse`, `Agent`", "ours", {"agui": True}, agui=True),
    "sse-runs": Variant("`SSEResponse`, `Runs` on SQLite", "ours", {"stored": True}),
    "agui-runs": Variant(
        "`AGUIResponse`, `Runs` on SQLite", "ours", {"agui": True, "stored": True}, agui=True
    ),
    "handwritten": Variant("hand-written loop", "handwritten"),
    "floor": Variant("no features (floor)", "floor"),
}
