"""A function's parameters as a JSON schema, and the model's arguments checked against them."""

import inspect
import re
import sys
import typing
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import SimpleNamespace, UnionType
from typing import Any
from weakref import WeakKeyDictionary

import docstring_parser
import msgspec
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from .._deps import admits_none
from .._errors import ToolError
from .._schema.tool_input import Problem
from .context import Context

_MAX_PROBLEMS_SHOWN = 20

# These read annotations as text, since the deps type may be imported only under TYPE_CHECKING.
_CONTEXT = re.compile(r"['\"]?(\w+\.)?Context\b")
_DEPS = re.compile(r"Context\[(.*)\]")


class Signature(ABC):
    """How to call a function with the model's arguments. It never changes once it is made.

    Attributes:
        description: The prose of the docstring.
        needs_self: The first parameter is `self`, so the function has yet to be bound.
        needs_deps: The function takes a `Context` whose deps cannot be None.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        source = innermost(function)
        self._docstring = docstring_parser.parse(source.__doc__ or inspect.getdoc(source) or "")
        paragraphs = [self._docstring.short_description, self._docstring.long_description]
        self.description = "\n\n".join(filter(None, paragraphs))

        # What a partial has bound, such as a key, is not the model's to see or override.
        self._bound = set(function.keywords) if isinstance(function, partial) else set()
        declared = inspect.signature(function).parameters.values()
        parameters = [each for each in declared if each.name not in self._bound]
        self.needs_self = bool(parameters) and parameters[0].name == "self"
        if self.needs_self:
            del parameters[0]
        self._positional = [each.name for each in parameters if each.kind is each.POSITIONAL_ONLY]

        self.needs_deps = False
        self._context_name: str | None = None
        self._for_the_model: list[Parameter] = []
        for parameter in parameters:
            if _is_context(parameter.annotation, source):
                self._context_name = parameter.name
                deps = _DEPS.search(str(parameter.annotation))
                self.needs_deps = deps is not None and not admits_none(deps[1])
            else:
                self._for_the_model.append(parameter)

    @abstractmethod
    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments as the function gets them. Raises `ToolError` if they are wrong."""

    def bind(
        self, arguments: dict[str, Any], context: Callable[[], Context[Any]]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments for a call. `context` is called only if it is needed."""
        keywords = self.validate(arguments)
        # A positional context stays out of `keywords`, where an argument may have the same name.
        positional = [
            context() if name == self._context_name else keywords.pop(name)
            for name in self._positional
        ]
        if self._context_name and self._context_name not in self._positional:
            keywords[self._context_name] = context()
        return positional, keywords


class UntypedSignature(Signature):
    """For a tool whose schema is given from outside. Only `check`, if any, judges arguments."""

    def __init__(
        self, function: Callable[..., Any], check: Callable[[Any], list[Problem]] | None
    ) -> None:
        super().__init__(function)
        self._check = check

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        problems = self._check(arguments) if self._check else None
        if problems:
            raise ToolError(f"Invalid arguments:\n{_list_problems(problems)}")
        return {name: value for name, value in arguments.items() if name not in self._bound}


class TypedSignature(Signature):
    """For a tool whose `schema` comes from its annotations, by which pydantic judges arguments."""

    def __init__(self, function: Callable[..., Any], tool_name: str) -> None:
        super().__init__(function)
        source = innermost(function)
        fields = [
            each.replace(kind=each.KEYWORD_ONLY, annotation=_hint(each, source, tool_name))
            for each in self._for_the_model
        ]
        try:
            self._adapter = _arguments_adapter(fields)
            self.schema = self._adapter.json_schema(schema_generator=_ToolSchemaGenerator)
        except pydantic.PydanticUserError as error:
            raise TypeError(
                f"Tool {tool_name!r} has a parameter with no JSON form. Use JSON types, models, "
                "dataclasses or enums, and pass other objects through Context.deps. "
                f"({error.message.splitlines()[0]})"
            ) from error

        descriptions = {each.arg_name: each.description for each in self._docstring.params}
        for field in fields:
            name = _name_in_schema(field)
            description = descriptions.get(field.name) or descriptions.get(name)
            if description and name in self.schema["properties"]:
                self.schema["properties"][name].setdefault("description", description)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            validated: dict[str, Any] = self._adapter.validator.validate_json(
                msgspec.json.encode(arguments)
            )
        except pydantic.ValidationError as error:
            decoded = _decode_stringified(arguments, error)
            if decoded:
                return self.validate(arguments | decoded)
            raise ToolError(f"Invalid arguments:\n{explain(error)}") from None
        return validated


_of_functions: WeakKeyDictionary[Any, TypedSignature] = WeakKeyDictionary()
_of_methods: WeakKeyDictionary[Any, TypedSignature] = WeakKeyDictionary()


def typed_signature(function: Callable[..., Any], tool_name: str) -> TypedSignature:
    """Cached, so that an agent built for each request from plain functions stays cheap."""
    unbound = getattr(function, "__func__", function)
    if not inspect.isfunction(unbound):
        return TypedSignature(function, tool_name)
    cache = _of_functions if unbound is function else _of_methods
    if unbound not in cache:
        cache[unbound] = TypedSignature(function, tool_name)
    return cache[unbound]


def innermost(function: Any) -> Any:
    """The function that has the name, docstring and annotations of any kind of callable."""
    while isinstance(function, partial):
        function = function.func
    is_wrapper = hasattr(function, "__wrapped__")
    if not (is_wrapper or inspect.isroutine(function) or inspect.isclass(function)):
        function = function.__call__
    return getattr(function, "__func__", function)


def explain(error: pydantic.ValidationError) -> str:
    """What is wrong with a value, as a list for the model to read."""
    details = error.errors(include_url=False, include_input=False)
    return _list_problems([(detail["loc"], detail["msg"]) for detail in details])


def _list_problems(problems: Sequence[Problem]) -> str:
    lines = [
        f"- {'.'.join(map(str, path)) or 'the value'}: {message}"
        for path, message in problems[:_MAX_PROBLEMS_SHOWN]
    ]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        lines.append(f"- and {len(problems) - _MAX_PROBLEMS_SHOWN} more")
    return "\n".join(lines)


def _decode_stringified(
    arguments: dict[str, Any], error: pydantic.ValidationError
) -> dict[str, Any]:
    """The refused arguments that are an object or a list in a string, as models sometimes send."""
    decoded = {}
    for name in {str(detail["loc"][0]) for detail in error.errors() if detail["loc"]}:
        with suppress(KeyError, TypeError, ValueError, RecursionError):
            value = msgspec.json.decode(arguments[name])
            if isinstance(value, dict | list):
                decoded[name] = value
    return decoded


class _ToolSchemaGenerator(GenerateJsonSchema):
    """Pydantic's generator, with two changes for the model's sake."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # Titles repeat the names, and cost tokens.

    def get_argument_name(self, argument: Any) -> str:
        # Given `AliasChoices`, pydantic would offer the parameter's own name and then refuse it.
        return _first_plain_alias(argument.get("alias")) or str(argument["name"])


def _first_plain_alias(alias: Any) -> str | None:
    """The first alias that is a name, given a name, a path or a list of paths."""
    if isinstance(alias, list):
        return next((path[0] for path in alias if isinstance(path, list) and len(path) == 1), None)
    return alias if isinstance(alias, str) else None


def _arguments_adapter(fields: list[Parameter]) -> pydantic.TypeAdapter[dict[str, Any]]:
    """Pydantic validates a function's arguments by calling it, so it gets one that returns them."""

    def collect(**arguments: Any) -> dict[str, Any]:
        return arguments

    collect.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
    collect.__annotations__ = {field.name: field.annotation for field in fields}
    return pydantic.TypeAdapter(collect)  # type: ignore[arg-type]


def _name_in_schema(field: Parameter) -> str:
    """The parameter's alias, or else its own name."""
    if field.default is Parameter.empty:
        info = FieldInfo.from_annotation(field.annotation)
    else:
        info = FieldInfo.from_annotated_attribute(field.annotation, field.default)
    alias: Any = info.validation_alias or info.alias
    if isinstance(alias, pydantic.AliasChoices):
        alias = alias.convert_to_aliases()
    return _first_plain_alias(alias) or field.name


def _is_context(annotation: Any, source: Any) -> bool:
    if isinstance(annotation, str):
        head = annotation.strip("'\"").partition("[")[0]
        try:
            annotation = _resolve(head, source)
        except Exception:
            return bool(_CONTEXT.match(annotation))
    is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
    choices = typing.get_args(annotation) if is_union else [annotation]
    return any((typing.get_origin(choice) or choice) is Context for choice in choices)


def _hint(parameter: Parameter, source: Any, tool_name: str) -> Any:
    """The type of a parameter that the model fills in."""
    where = f"Parameter {parameter.name!r} of tool {tool_name!r}"
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(
            f"{where} is variadic. Name each parameter, or give the schema with @tool(schema=...)."
        )
    if parameter.annotation is Parameter.empty:
        example = "Context" if parameter.name in ("ctx", "context") else "str"
        raise TypeError(f"{where} has no type. Annotate it, as in `{parameter.name}: {example}`.")
    try:
        return _resolve(parameter.annotation, source)
    except NameError as error:
        raise TypeError(
            f"{where} has a type that cannot be found ({error}). Import it at run time."
        ) from None


def _resolve(annotation: Any, source: Any) -> Any:
    """An annotation of `source` with its strings evaluated."""
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    namespace = getattr(inspect.unwrap(source), "__globals__", None)
    if not namespace:
        namespace = vars(sys.modules[source.__module__])
    try:
        hints = typing.get_type_hints(holder, namespace, include_extras=True)
    except NameError:
        # A class that is defined inside a function is known only to that function's frame.
        hints = typing.get_type_hints(
            holder, namespace, _locals_on_the_stack(namespace), include_extras=True
        )
    return hints["hint"]


def _locals_on_the_stack(namespace: dict[str, Any]) -> ChainMap[str, Any]:
    """The local names of the running functions of one module, the innermost first."""
    scopes = []
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals is namespace:
            scopes.append(dict(frame.f_locals))
        frame = frame.f_back
    return ChainMap(*scopes)
