"""A function's parameters as a JSON schema, and the model's arguments checked against them."""

import inspect
import re
import sys
import typing
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Any
from weakref import WeakKeyDictionary

import docstring_parser
import msgspec
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from .._errors import ToolError
from .context import Context

_CONTEXT = re.compile(r"['\"]?(\w+\.)?Context\b")
_DEPS = re.compile(r"Context\[(.*)\]")
_ADMITS_NONE = re.compile(
    r"^([\w.]*\.)?(None|NoneType|object|Any|[+~-]\w+)$|^(typing\.)?Optional\[|\| None$|^None \|"
)
_read: WeakKeyDictionary[Any, dict[object, "Signature"]] = WeakKeyDictionary()


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # they repeat the name, and cost tokens


def innermost(function: Any) -> Any:
    """The function that holds the name, docstring and annotations of a partial, method or callable object."""
    while isinstance(function, partial):
        function = function.func
    if not (
        inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__")
    ):
        function = function.__call__
    return getattr(function, "__func__", function)


def read_signature(function: Callable[..., Any], name: str, raw: bool) -> "Signature":
    """Cached, so that an agent built per request from plain functions stays cheap."""
    if raw or not inspect.isfunction(key := getattr(function, "__func__", function)):
        return Signature(function, name, raw)
    known = _read.setdefault(key, {})
    return known.get(key is function) or known.setdefault(
        key is function, Signature(function, name, raw)
    )


class Signature:
    """With `raw`, the schema is given from outside, and arguments pass unchecked."""

    def __init__(self, function: Callable[..., Any], name: str, raw: bool) -> None:
        source = innermost(function)
        doc = docstring_parser.parse(source.__doc__ or inspect.getdoc(source) or "")
        self.description = "\n\n".join(filter(None, [doc.short_description, doc.long_description]))
        self.needs_deps = False
        self._context: str | None = None
        self._positional: list[str] = []
        self._adapter: pydantic.TypeAdapter[dict[str, Any]] | None = None
        # What a partial has bound, such as a key, is not the model's to see or override.
        self._bound = set(function.keywords) if isinstance(function, partial) else set()
        parameters = [
            p for p in inspect.signature(function).parameters.values() if p.name not in self._bound
        ]
        self.needs_self = bool(parameters) and parameters[0].name == "self"
        fields = []
        for parameter in parameters[self.needs_self :]:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional.append(parameter.name)
            if _is_context(parameter.annotation, source):
                self._context = parameter.name
                named = _DEPS.search(str(parameter.annotation))
                self.needs_deps = named is not None and not _ADMITS_NONE.search(named[1])
            elif not raw:
                hint = _hint(parameter, source, name)
                fields.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hint))
        if raw:
            return

        def collect(**arguments: Any) -> dict[str, Any]:
            return arguments

        collect.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
        collect.__annotations__ = {field.name: field.annotation for field in fields}
        try:
            self._adapter = pydantic.TypeAdapter(collect)  # type: ignore[arg-type]
            self.schema = self._adapter.json_schema(schema_generator=_WithoutTitles)
        except pydantic.PydanticUserError as error:
            raise TypeError(
                f"Tool {name!r} has a parameter with no JSON form. Use JSON types, models, dataclasses or enums, and "
                f"pass other objects through Context.deps. ({error.message.splitlines()[0]})"
            ) from error
        for described in doc.params:
            if described.description and described.arg_name in self.schema["properties"]:
                self.schema["properties"][described.arg_name].setdefault(
                    "description", described.description
                )

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._adapter is None:
            return {name: value for name, value in arguments.items() if name not in self._bound}
        try:
            return self._adapter.validator.validate_json(msgspec.json.encode(arguments))  # type: ignore[no-any-return]
        except pydantic.ValidationError as error:
            # Models sometimes send an object or a list as a JSON string. A parameter that took it is left alone.
            decoded = {}
            for name in {problem["loc"][0] for problem in error.errors() if problem["loc"]}:
                with suppress(KeyError, TypeError, ValueError, RecursionError):
                    if isinstance(value := msgspec.json.decode(arguments[str(name)]), dict | list):
                        decoded[str(name)] = value
            if decoded:
                return self.validate(arguments | decoded)
            raise ToolError(f"Invalid arguments:\n{explain(error)}") from None

    def bind(
        self, arguments: dict[str, Any], context: Callable[[], Context[Any]]
    ) -> tuple[list[Any], dict[str, Any]]:
        keywords = self.validate(arguments)
        if self._context in self._positional and self._adapter is None:
            return [context()], keywords  # an outside schema may have an argument of the same name
        if self._context:
            keywords[self._context] = context()
        return [keywords.pop(name) for name in self._positional], keywords


def explain(error: pydantic.ValidationError) -> str:
    problems = error.errors(include_url=False, include_input=False)
    lines = [
        f"- {'.'.join(map(str, problem['loc'])) or 'the value'}: {problem['msg']}"
        for problem in problems[:20]
    ]
    return "\n".join(lines) + (f"\n- and {len(problems) - 20} more" if len(problems) > 20 else "")


_EMPTY = inspect.Parameter.empty


def _is_context(annotation: Any, source: Any) -> bool:
    if isinstance(annotation, str):
        # Only the head is resolved: the deps type may be imported under TYPE_CHECKING.
        try:
            annotation = _resolve(annotation.strip("'\"").partition("[")[0], source)
        except Exception:
            return bool(_CONTEXT.match(annotation))
    choices = (
        typing.get_args(annotation)
        if typing.get_origin(annotation) in (typing.Union, UnionType)
        else [annotation]
    )
    return any((typing.get_origin(choice) or choice) is Context for choice in choices)


def _hint(parameter: inspect.Parameter, source: Any, name: str) -> Any:
    where = f"Parameter {parameter.name!r} of tool {name!r}"
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(
            f"{where} is variadic. Name each parameter, or give the schema with @tool(schema=...)."
        )
    if parameter.annotation is _EMPTY:
        example = "Context" if parameter.name in ("ctx", "context") else "str"
        raise TypeError(f"{where} has no type. Annotate it, as in `{parameter.name}: {example}`.")
    try:
        return _resolve(parameter.annotation, source)
    except NameError as error:
        raise TypeError(
            f"{where} has a type that cannot be found ({error}). Import it at run time."
        ) from None


def _resolve(annotation: Any, source: Any) -> Any:
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    namespace = getattr(inspect.unwrap(source), "__globals__", None) or vars(
        sys.modules[source.__module__]
    )
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["hint"]
    except NameError:
        # With postponed annotations, a class defined inside a function is known only to that function's frame.
        frames, frame = [], inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_globals is namespace:
                frames.append(dict(frame.f_locals))
        return typing.get_type_hints(holder, namespace, ChainMap(*frames), include_extras=True)[
            "hint"
        ]
