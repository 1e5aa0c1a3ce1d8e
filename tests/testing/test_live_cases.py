"""The cases of tests/live.py, with the scripted model on loopback in the API's place.

That shows that a case works, and agrees with the scripted model's rules. Only the live run shows
what the API does. Each fixture here replaces the one of its name there.
"""

import pytest

from fanloop.testing import ScriptedModel

pytest.register_assert_rewrite("live")
from live import *  # noqa: E402, F403


@pytest.fixture
def scripted(request):
    """`@script` takes the model's arguments, and `removed`, which lists what is gone."""
    script = request.node.get_closest_marker("script")
    steps = script.args if script else ()
    options = dict(script.kwargs) if script else {"respond": lambda body: "Hello."}
    removed = options.pop("removed", ())
    model = ScriptedModel(*steps, **options)
    for reference in removed:
        model.remove(reference)
    yield model
    assert len(model.requests) >= len(steps), "A step of the script was not used."


@pytest.fixture(autouse=True)
async def api(scripted, monkeypatch):
    async with scripted.serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        yield url


@pytest.fixture
async def client(scripted, api):
    async with scripted.client(api) as client:
        yield client


@pytest.fixture
def sleep(scripted):
    async def sleep(seconds):
        scripted.advance(seconds)

    return sleep


@pytest.fixture
def note(scripted):
    async def delete():
        scripted.remove("file_note")

    return "file_note", delete


@pytest.fixture
def models():
    pytest.skip("only the API can say what a model supports: the scripted model has no Models API")


@pytest.fixture
def vouching():
    """The runtime takes a loopback address for a gateway, which it trusts with no tool changes."""
    return {"betas": ["inline-tools-2026-09-15"]}
