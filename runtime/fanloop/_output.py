"""Typed output: the schema that the API holds the model to, and the local check of its answer."""

from functools import lru_cache
from typing import Any

import pydantic


@lru_cache(maxsize=256)
def output_format(output: Any) -> tuple[pydantic.TypeAdapter[Any], dict[str, Any]]:
    """A validator and the value for `output_config.format`. Raises `TypeError` for a type the API cannot express."""
    from anthropic import transform_schema

    try:
        adapter: pydantic.TypeAdapter[Any] = pydantic.TypeAdapter(output)
        schema = adapter.json_schema()
        _refuse_open_objects(schema, "the output")
        return adapter, {"type": "json_schema", "schema": transform_schema(schema)}
    except (pydantic.PydanticUserError, ValueError) as error:
        raise TypeError(f"{output!r} cannot be an output type: {error}") from error


def _refuse_open_objects(schema: Any, where: str) -> None:
    """The API closes every object, so a `dict` could only ever come back empty."""
    if not isinstance(schema, dict):
        return
    if (
        schema.get("type") == "object"
        and not schema.get("properties")
        and schema.get("additionalProperties", "properties" not in schema)
    ):
        raise ValueError(
            f"{where} is a dict, whose keys the API's schemas cannot leave open. Use a list of models"
        )
    if "prefixItems" in schema:
        raise ValueError(
            f"{where} is a tuple, which the API's schemas cannot express. Use a model or a list"
        )
    for key in ("properties", "$defs"):
        for name, inner in schema.get(key, {}).items():
            _refuse_open_objects(inner, repr(name))
    for inner in [
        schema.get("items"),
        *(s for key in ("anyOf", "oneOf", "allOf") for s in schema.get(key, ())),
    ]:
        _refuse_open_objects(inner, where)
