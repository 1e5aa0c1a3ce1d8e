"""The rules that depend on the model: how a request may end, and which settings it may have."""

import re
from typing import TypeAlias

from .._script import Json
from .request import SERVER_CALLS, as_blocks

_Since: TypeAlias = dict[str, tuple[int, int]]
"""For each family of models, the first version that refuses something. Later ones do so too."""

_NO_PREFILL: _Since = {
    "opus": (4, 6),
    "sonnet": (4, 6),
    "haiku": (5, 0),
    "fable": (0, 0),
    "mythos": (0, 0),
}
_NO_FORCED_TOOL: _Since = {"opus": (5, 5), "sonnet": (5, 5), "fable": (5, 1), "mythos": (5, 1)}
_NO_THINKING_TYPE: dict[str, _Since] = {
    "disabled": {"opus": (5, 5), "sonnet": (5, 5), "fable": (0, 0), "mythos": (0, 0)},
    "enabled": {"opus": (4, 7), "sonnet": (5, 0), "fable": (5, 0), "mythos": (5, 0)},
}
_MODEL = re.compile(r"claude-([a-z]+)(?:-(\d)(?:[-.](\d))?(?!\d))?")


def check_settings(body: Json) -> None:
    """Checks `thinking` and `tool_choice`, each by itself and the two together."""
    model = body["model"]
    thinking = (body.get("thinking") or {}).get("type", "")
    if _refuses(model, _NO_THINKING_TYPE.get(thinking, {})):
        raise ValueError(f'"thinking.type.{thinking}" is not supported for this model')
    if (body.get("tool_choice") or {}).get("type") in ("any", "tool"):
        if _refuses(model, _NO_FORCED_TOOL):
            raise ValueError('tool_choice: "tool" and "any" are not supported for this model')
        if thinking == "enabled":
            raise ValueError("Thinking may not be enabled when tool_choice forces tool use")


def check_ending(body: Json, *, is_paused: bool) -> None:
    """Checks a last message that is the assistant's. `is_paused` says that the server paused it."""
    last = body["messages"][-1]
    blocks = as_blocks(last.get("content"))
    has_token = (body.get("resumption") or {}).get("token") or body.get("fallback_credit_token")
    if last["role"] != "assistant" or not blocks or has_token:
        return
    where = f"messages.{len(body['messages']) - 1}"
    kind = blocks[-1]["type"]
    if kind in ("thinking", "redacted_thinking"):
        raise ValueError(f"{where}: the final block in an assistant message cannot be `{kind}`")
    if is_paused or any(map(_is_the_servers_work, blocks)):
        return
    if _refuses(body["model"], _NO_PREFILL):
        raise ValueError(
            f"{where}: this model does not support assistant message prefill. "
            "The conversation must end with a user message"
        )
    if kind == "text" and blocks[-1]["text"][-1:].isspace():
        raise ValueError(f"{where}: final assistant content cannot end with trailing whitespace")


def _is_the_servers_work(block: Json) -> bool:
    """A reply that holds such a block may have been paused, which the request does not show."""
    return block["type"] in (*SERVER_CALLS, "compaction") or "tool_use_id" in block


def _refuses(model: str, since: _Since) -> bool:
    """A name of no known family, such as a gateway's own, refuses nothing."""
    match = _MODEL.search(model)
    if match is None or match[1] not in since:
        return False
    return (int(match[2] or 0), int(match[3] or 0)) >= since[match[1]]
