"""Reads the fields at the top of a `SKILL.md`, as leniently as the skills in use need."""

import re
from dataclasses import dataclass
from pathlib import Path

from .._files.read import read_start

_MAX_FRONT_MATTER_CHARS = 20_000
# Twice the specification's bounds, which published skills overstep.
_MAX_NAME_CHARS = 128
_MAX_DESCRIPTION_CHARS = 2048

_OPENING = re.compile(r"\s*---[^\S\n]*\n")
_CLOSING = re.compile(r"^---[^\S\n]*$", re.MULTILINE)
_NUMBER_SIGN = re.compile(r" +#\S")
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(frozen=True)
class FrontMatter:
    """What a skill says of itself. The name and the description are each one line."""

    name: str
    description: str
    is_for_model: bool


def read_front_matter(file: Path) -> FrontMatter:
    """Raises `ValueError` or `OSError`, with the reason, if the file does not describe a skill."""
    block = _block(read_start(file, _MAX_FRONT_MATTER_CHARS))
    fields = _yaml_fields(block)

    def field(key: str) -> str:
        return _one_line(fields[key] if key in fields else _loose_field(block, key))

    name = field("name") or _one_line(file.parent.name)
    if len(name) > _MAX_NAME_CHARS:
        raise ValueError(f"its name has over {_MAX_NAME_CHARS} characters")
    description = field("description")
    if not description:
        raise ValueError("its front matter has no description")
    if len(description) > _MAX_DESCRIPTION_CHARS:
        description = f"{description[:_MAX_DESCRIPTION_CHARS]} [cut]"
    is_disabled = field("disable-model-invocation").lower() in ("true", "yes", "on", "1")
    return FrontMatter(name, description, is_for_model=not is_disabled)


def _block(text: str) -> str:
    opening = _OPENING.match(text)
    if not opening:
        raise ValueError("it does not begin with front matter, between two lines of '---'")
    closing = _CLOSING.search(text, opening.end())
    if not closing:
        raise ValueError(
            f"no line of '---' ends its front matter within {_MAX_FRONT_MATTER_CHARS:,} characters"
        )
    return text[opening.end() : closing.start()]


def _yaml_fields(block: str) -> dict[str, str]:
    """The fields that YAML reads as text, or none if the block is not a valid mapping."""
    import yaml  # here, so that only a program with skills waits for the import

    try:
        # Composing builds no object and expands no alias.
        mapping = yaml.compose(block, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        return {}
    if not isinstance(mapping, yaml.MappingNode):
        return {}
    fields = {}
    for key, value in mapping.value:
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            continue
        # YAML takes the end of `description: Fixes issue #12 quickly` for a comment.
        is_cut = value.style is None and _NUMBER_SIGN.match(block, value.end_mark.index)
        if not (is_cut and key.value == "description"):
            fields[key.value] = "" if value.tag.endswith(":null") else value.value
    return fields


def _loose_field(block: str, key: str) -> str:
    """One field, read apart from the others. If it is no YAML text either, it counts as typed.

    Other agents accept `description: Use when: ...` and `argument-hint: [file] [line]`.
    """
    # A field runs up to the next line that begins a field or a comment.
    field = re.search(rf"^{key} *:(.*(?:\n(?![\w-]+ *:|#).*)*)", block, re.MULTILINE)
    if not field:
        return ""
    return _yaml_fields(f"{key}: {field[1]}").get(key, field[1])


def _one_line(text: str) -> str:
    return " ".join(_CONTROLS.sub(" ", text).split())
