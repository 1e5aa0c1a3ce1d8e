"""Typed output: the schema that the API holds the model to, and the local check of its answer."""

import inspect
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
import pydantic
import pydantic_core

from ._deps import admits_none
from ._schema.references import Schema
from ._schema.strict import inline_definitions, strict_schema

# Inlining copies a model for each use, which can grow exponentially with the depth of nesting.
_MAX_INLINED_PARTS = 2_000
_ENVELOPE_KEY = "final_answer"
_LEAST_GROWTH = 1 / 32
_LARGE = 16_000  # characters
_LEAST_GROWTH_IN_A_BURST = 1 / 4
_BURST = 0.5  # seconds

_Partial = Literal[False, "trailing-strings"]
Validator = Callable[[Any], object] | Callable[[Any, Any], object]


class AnswerCheck(NamedTuple):
    """The user's `validate` function, and how to call it."""

    function: Callable[..., object]
    takes_deps: bool
    needs_deps: bool = False

    @classmethod
    def of(cls, validate: Validator) -> "AnswerCheck":
        """Raises `TypeError` for what could not be called with an answer."""
        try:
            signature = inspect.signature(validate)
        except ValueError:  # a builtin, such as `bool`
            return cls(validate, takes_deps=False)
        except TypeError:
            pass
        else:
            for arguments in (("output", "deps"), ("output",)):
                with suppress(TypeError):
                    signature.bind(*arguments)
                    return cls(validate, "deps" in arguments, _needs_deps(signature))
        raise TypeError(
            "validate takes a function of the output, or of the output and the deps, "
            f"not {validate!r}."
        )


def _needs_deps(signature: inspect.Signature) -> bool:
    """Whether the second parameter has a type that `None` does not fit, and no default."""
    for deps in list(signature.parameters.values())[1:2]:
        if deps.annotation is not deps.empty and deps.default is deps.empty:
            return not admits_none(inspect.formatannotation(deps.annotation).strip("'"))
    return False


class OutputParser(Protocol):
    """Turns the text of an answer into a value of the output type."""

    def validate_json(self, text: str, /, *, experimental_allow_partial: _Partial = False) -> Any:
        """Raises `pydantic.ValidationError` for an answer that does not fit."""


class PartialAnswer(NamedTuple):
    """An answer so far, as JSON data and, if it already fits, as the output type."""

    data: Any
    value: Any


class PartialParser:
    """Owns the text of a typed answer while it streams.

    Each look parses all of it, so a long answer is looked at only when it has grown by a share.
    That share is greater for a large answer that comes faster than anybody could read it.
    """

    def __init__(self, parser: OutputParser) -> None:
        self._parser = parser
        self._pieces: list[str] = []
        self._length = 0
        self._length_at_last_look = 0
        self._time_of_last_look = 0.0
        self._last: Any = None

    def feed(self, piece: str, now: float) -> PartialAnswer | None:
        """The answer so far, if there is something new in it. `now` is in seconds."""
        self._pieces.append(piece)
        self._length += len(piece)
        seen = self._length_at_last_look
        is_burst = seen > _LARGE and now - self._time_of_last_look < _BURST
        growth = _LEAST_GROWTH_IN_A_BURST if is_burst else _LEAST_GROWTH
        if self._length < seen + int(seen * growth):
            return None
        self._length_at_last_look = self._length
        self._time_of_last_look = now
        text = "".join(self._pieces)
        try:
            data = pydantic_core.from_json(
                text, allow_partial="trailing-strings", allow_inf_nan=False
            )
        except ValueError:
            return None
        if isinstance(self._parser, _EnvelopeParser) and isinstance(data, dict):
            data = data.get(_ENVELOPE_KEY)
            text = msgspec.json.encode(data).decode()
        if data == self._last:
            return None
        self._last = data
        value = None
        with suppress(Exception):  # the type's own validators may not expect half a value
            value = self._parser.validate_json(text, experimental_allow_partial="trailing-strings")
        return PartialAnswer(data, value)


def output_format(output: Hashable) -> tuple[OutputParser, dict[str, Any]]:
    """The parser of an output type, and its value for `output_config.format`.

    Raises `TypeError` for a type that the API cannot express.
    """
    try:
        parser, schema = _compile(output, repr(output))
    except (pydantic.PydanticUserError, ValueError) as error:
        raise TypeError(f"{output!r} cannot be an output type: {error}") from error
    return parser, {"type": "json_schema", "schema": schema}


@lru_cache(maxsize=256)
def _compile(output: Any, spelling: str) -> tuple[OutputParser, Schema]:
    """`spelling` is for the cache: `A | B` equals `B | A`, but a tie goes to the first."""
    adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(output)
    schema = strict_schema(adapter.json_schema(), subject="the output")
    if "anyOf" not in schema or "$defs" not in schema:
        return adapter, schema

    # The API refuses `$defs` beside `anyOf`, so one of the two has to leave the top level.
    inlined = inline_definitions(schema, max_parts=_MAX_INLINED_PARTS)
    if inlined is not None:
        return adapter, inlined
    definitions = schema.pop("$defs")
    return _EnvelopeParser(adapter), {
        "$defs": definitions,
        "type": "object",
        "properties": {_ENVELOPE_KEY: schema},
        "required": [_ENVELOPE_KEY],
        "additionalProperties": False,
    }


class _EnvelopeParser:
    """Reads a value that was asked for as an object's only field. The bare value passes too."""

    def __init__(self, adapter: pydantic.TypeAdapter[Any]) -> None:
        self._adapter = adapter

    def validate_json(self, text: str, /, *, experimental_allow_partial: _Partial = False) -> Any:
        try:
            fields = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        except (msgspec.DecodeError, RecursionError):
            fields = {}  # The adapter says what is wrong, if anything is.
        if fields.keys() == {_ENVELOPE_KEY}:
            text = bytes(fields[_ENVELOPE_KEY]).decode()
        return self._adapter.validate_json(
            text, experimental_allow_partial=experimental_allow_partial
        )
