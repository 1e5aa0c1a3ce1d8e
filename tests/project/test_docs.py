"""The code in the README, the docs and the examples runs, and their links lead somewhere."""

import ast
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from fanloop.testing import ScriptedModel

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.M | re.S)
# These two need servers, and have tests of their own.
EXAMPLES = [
    path
    for path in sorted((ROOT / "examples").glob("*.py"))
    if not path.name.startswith("temporal")
]


def by_name(path):
    return path.name


@pytest.fixture(scope="module")
def url():
    with start_blocking_portal() as portal:
        model = portal.call(lambda: ScriptedModel(respond=lambda _: "A scripted answer."))
        with portal.wrap_async_context_manager(model.serve()) as url:
            yield url


def run_python(*arguments, url, folder):
    environment = os.environ | {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy"}
    environment["XDG_CACHE_HOME"] = str(folder / ".cache")  # where undo keeps its backups
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=by_name
)
@pytest.mark.slow
def test_a_pages_code_runs(page, url, tmp_path):
    run_python(__file__, page, url=url, folder=tmp_path)


@pytest.mark.parametrize("example", EXAMPLES, ids=by_name)
@pytest.mark.slow
def test_an_example_runs(example, url, tmp_path):
    run_python(example, url=url, folder=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=by_name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


if __name__ == "__main__":
    source = "\n".join(BLOCK.findall(Path(sys.argv[1]).read_text("utf-8")))
    code = compile(source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(started := eval(code, {"__name__": "__main__"})):
        anyio.run(lambda: started)
