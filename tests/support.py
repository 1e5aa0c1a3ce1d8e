"""Small helpers that several test files share."""

from itertools import pairwise

from fanloop import Agent, Retry
from fanloop.testing import ScriptedModel

MODEL = "claude-sonnet-5-6"
QUICK = Retry(first_delay=0.001, max_delay=0.002)


def scripted(*steps, respond=None, **settings):
    """An agent on a strict scripted model, and that model."""
    model = ScriptedModel(*steps, respond=respond)
    return Agent(MODEL, client=model.client(), **{"retry": QUICK, **settings}), model


def results(request):
    """The tool results in a request's last message."""
    return [block for block in request["messages"][-1]["content"] if block["type"] == "tool_result"]


def contents(request):
    return [block["content"] for block in results(request)]


def of_type(events, kind):
    return [event for event in events if event.type == kind]


def unmarked(value):
    """Without cache markers, which move from request to request."""
    if isinstance(value, dict):
        return {key: unmarked(item) for key, item in value.items() if key != "cache_control"}
    return [unmarked(item) for item in value] if isinstance(value, list) else value


def assert_each_extends_the_last(requests):
    histories = [unmarked(request["messages"]) for request in requests]
    for before, after in pairwise(histories):
        assert after[: len(before)] == before
