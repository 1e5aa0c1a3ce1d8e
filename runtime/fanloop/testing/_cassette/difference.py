"""Says how two requests differ, place by place, in a few lines however large they are."""

import json
from collections.abc import Iterator, Mapping

from .._script import Json

_MAX_PLACES = 6
_BEFORE = 40  # characters of a long text that are shown before its first difference
_AFTER = 80
_ABSENT = object()


def nearest(request: Json, candidates: Mapping[int, Json]) -> int:
    """The key of the candidate that differs from `request` in the fewest places."""
    values = dict(_leaves(request))

    def distance(key: int) -> int:
        return len(values.items() ^ dict(_leaves(candidates[key])).items())

    return min(candidates, key=distance)


def describe(*, recorded: Json, now: Json) -> str:
    """Each place that differs, with the recorded value after `-` and the new one after `+`."""
    differences = list(_differences("", _tools_by_name(recorded), _tools_by_name(now)))
    lines = []
    for place, old, new in differences[:_MAX_PLACES]:
        start = 0
        if isinstance(old, str) and isinstance(new, str):
            start = max(_shared_length(old, new) - _BEFORE, 0)
        lines.append(f"  {place}")
        lines += [
            f"    {sign} {_excerpt(value, start)}"
            for sign, value in (("-", old), ("+", new))
            if value is not _ABSENT
        ]
    if len(differences) > _MAX_PLACES:
        lines.append(f"  and {len(differences) - _MAX_PLACES} more places")
    return "\n".join(lines) or "  The tools are in another order."


def _shared_length(old: str, new: str) -> int:
    for index, (was, now) in enumerate(zip(old, new, strict=False)):
        if was != now:
            return index
    return min(len(old), len(new))


def _tools_by_name(request: Json) -> Json:
    """So that one new tool does not show as a change in all those after it."""
    tools = {tool.get("name") or tool.get("type"): tool for tool in request.get("tools") or ()}
    return request | {"tools": tools}


def _differences(place: str, old: object, new: object) -> Iterator[tuple[str, object, object]]:
    if isinstance(old, list) and isinstance(new, list):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner = f"{place}.{key}" if place else str(key)
            yield from _differences(inner, old.get(key, _ABSENT), new.get(key, _ABSENT))
    elif old != new or type(old) is not type(new):
        yield place, old, new


def _leaves(value: object, place: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{place}.{key}")
    else:
        yield place, value


def _excerpt(value: object, start: int) -> str:
    """`repr` leaves nothing in a text that a terminal would obey."""
    end = start + _BEFORE + _AFTER
    text = value if isinstance(value, str) else json.dumps(value)
    shown = repr(text[start:end]) if isinstance(value, str) else text[start:end]
    return f"{'...' if start else ''}{shown}{'...' if len(text) > end else ''}"
