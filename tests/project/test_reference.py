"""The reference lists every public name, and links each to the file that defines it."""

import ast
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
SECTION = re.compile(r"^## (fanloop\S*)\n(.*?)(?=^## |\Z)", re.M | re.S)
SOURCE_LINK = re.compile(r"\[`(\w+)`\]\(([^)]+\.py)\)")
SECTIONS = dict(SECTION.findall((DOCS / "reference.md").read_text("utf-8")))


def public_modules(name):
    yield name
    for child in pkgutil.iter_modules(getattr(import_module(name), "__path__", [])):
        if not child.name.startswith("_"):
            yield from public_modules(f"{name}.{child.name}")


MODULES = [*public_modules("fanloop"), *public_modules("fanloop_tools")]


def defined_in(path):
    """The names that a file defines at its top level, without those that it imports."""
    for statement in ast.parse(path.read_text("utf-8")).body:
        match statement:
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                yield name
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                yield name


def public_names(module):
    if hasattr(module, "__all__"):
        return {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}
    return {name for name in defined_in(Path(module.__file__)) if not name.startswith("_")}


def test_each_public_module_has_a_section():
    assert set(SECTIONS) == set(MODULES)


def test_the_site_has_the_docstrings_of_each_public_module():
    pages = "".join(page.read_text("utf-8") for page in (DOCS / "api").glob("*.rst"))
    # The command has no Python interface to show.
    assert set(re.findall(r"automodule:: (\S+)", pages)) == set(MODULES) - {"fanloop_tools.cli"}


@pytest.mark.parametrize("module", MODULES)
def test_a_section_lists_exactly_the_public_names(module):
    listed = {name for name, _ in SOURCE_LINK.findall(SECTIONS[module])}
    assert listed == public_names(import_module(module))


@pytest.mark.parametrize("module", MODULES)
def test_each_name_links_to_its_definition(module):
    for name, link in SOURCE_LINK.findall(SECTIONS[module]):
        path = (DOCS / link).resolve()
        assert name in defined_in(path), f"{link} does not define {name}"
        value = getattr(import_module(module), name)
        # Two files can define one name, as with `Runs`.
        if inspect.isclass(value) or inspect.isfunction(value):
            source = Path(inspect.getfile(inspect.unwrap(value)))
            assert source.parts[-2:] == path.parts[-2:], f"{name} is in {source}"
