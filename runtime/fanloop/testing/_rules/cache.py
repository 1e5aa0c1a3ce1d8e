"""The rules for `cache_control` markers, and for requests that only warm the cache."""

from .._script import Json
from .request import Turn, as_blocks

_MAX_MARKERS = 4


def check_cache_markers(body: Json, turns: list[Turn]) -> None:
    """Checks how many markers there are, and the order of their lifetimes."""
    in_prompt_order = [*(body.get("tools") or ()), *as_blocks(body.get("system"))]
    for turn in turns:
        for block in turn.blocks:
            if block["type"] == "tool_result" and isinstance(block.get("content"), list):
                in_prompt_order += block["content"]
            in_prompt_order.append(block)
    markers = [part.get("cache_control") for part in (*in_prompt_order, body)]
    ttls = [marker.get("ttl", "5m") for marker in markers if marker]

    if not set(ttls) <= {"5m", "1h"}:
        raise ValueError("cache_control.ttl: Input should be '5m' or '1h'")
    if len(ttls) > _MAX_MARKERS:
        raise ValueError(
            f"A maximum of {_MAX_MARKERS} blocks with cache_control may be provided. "
            f"Found {len(ttls)}."
        )
    last_block_is_marked_twice = len(markers) > 1 and markers[-1] and markers[-2]
    if last_block_is_marked_twice and ttls[-1] != ttls[-2]:
        raise ValueError("cache_control: the top-level ttl must match the marker on the last block")
    if "5m" in ttls and "1h" in ttls[ttls.index("5m") :]:
        raise ValueError("cache_control: a ttl='1h' marker must not come after a ttl='5m' marker")


def check_prewarming(body: Json) -> None:
    """Checks that a request with `max_tokens: 0` has no setting that calls for output."""
    if body["max_tokens"] != 0:
        return
    conflicts = {
        "stream": body.get("stream"),
        "thinking.type.enabled": (body.get("thinking") or {}).get("type") == "enabled",
        "output_config.format": (body.get("output_config") or {}).get("format"),
        "a forced tool_choice": (body.get("tool_choice") or {}).get("type") in ("any", "tool"),
        "compaction": body.get("compaction"),
    }
    for setting, is_set in conflicts.items():
        if is_set:
            raise ValueError(f"max_tokens: 0 cannot be combined with {setting}")
