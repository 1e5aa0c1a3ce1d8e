"""The example service's routes."""

import json
import uuid
from contextlib import contextmanager

import anyio
import httpx2
import pytest
from service_support import started
from web_support import only, text_of

from fanloop.testing import ScriptedModel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with started(tmp_path_factory.mktemp("routes")) as service:
        yield service.url


@contextmanager
def visitor(url):
    with httpx2.Client(base_url=url, trust_env=False, timeout=30) as http:
        http.get("/")
        yield http


def events(response):
    assert response.status_code == 200
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def message(text):
    return {"id": str(uuid.uuid4()), "text": text}


def take_turn(http, path, text):
    assert http.post(f"{path}/messages", json=message(text)).status_code == 204
    return list(events(http.get(f"{path}/events")))


def approval(http, path):
    [pause] = only(take_turn(http, path, "refund A-1001"), "run_paused")
    return {"call_id": pause["pending"][0]["id"], "approved": True}


def test_a_conversation_belongs_to_its_user(url):
    path = f"/conversations/{uuid.uuid4()}"
    with visitor(url) as owner, visitor(url) as other:
        verdict = approval(owner, path)
        assert other.get(path).status_code == other.get(f"{path}/events").status_code == 404
        assert other.post(f"{path}/decisions", json=verdict).status_code in (404, 422)
        other.post(f"{path}/stop")
        assert other.get("/conversations").json() == []
        thread = {"threadId": path.rpartition("/")[2], "runId": "r", "messages": []}
        assert "refund" not in other.post("/agui", json=thread).text
        *_, ending = events(owner.post("/agui", json=thread))
        assert ending["outcome"]["interrupts"][0]["id"] == verdict["call_id"]
        other.cookies.clear()
        assert other.get(path).status_code == 401
        assert owner.get(path).json()["items"][-1]["state"] == "waiting"


def test_an_approval_can_only_lower_a_refund(tmp_path):
    path = f"/conversations/{uuid.uuid4()}"
    with started(tmp_path) as service, visitor(service.url) as http:
        verdict = approval(http, path)
        other = {"order_id": "A-1002", "euros": 32}
        for change in {"input": other}, {"euros": 50}, {"euros": 0}:
            assert http.post(f"{path}/decisions", json=verdict | change).status_code == 422
        payload = {"approved": True, "editedArgs": other}
        resume = {"interruptId": verdict["call_id"], "status": "resolved", "payload": payload}
        thread = {"threadId": path.rpartition("/")[2], "runId": "r", "messages": []}
        assert http.post("/agui", json=thread | {"resume": [resume]}).status_code == 422
        assert http.post(f"{path}/decisions", json=verdict | {"euros": 20}).status_code == 204
        assert text_of(events(http.get(f"{path}/events"))).endswith("Refunded 20 euros.")


def test_requests_from_elsewhere_and_past_the_limits_are_refused(url):
    path = f"/conversations/{uuid.uuid4()}"
    messages = f"{path}/messages"
    with visitor(url) as http:
        assert http.get("/", headers={"host": "elsewhere.invalid"}).status_code == 400
        plain = {"content": json.dumps(message("hi")), "headers": {"content-type": "text/plain"}}
        assert http.post(messages, **plain).status_code == 422
        assert http.post(messages, json=message("x" * 20_001)).status_code == 422
        assert http.post(messages, json=message("x" * 1_000_001)).status_code == 413
        assert http.get(path).status_code == 404


def test_a_steering_message_that_is_sent_again_arrives_once(url):
    path = f"/conversations/{uuid.uuid4()}"
    steering = message("and A-1002")
    with visitor(url) as http:
        for each in message("Check A-1001"), steering, steering:
            assert http.post(f"{path}/messages", json=each).status_code == 204
        assert text_of(events(http.get(f"{path}/events"))).endswith("at the depot.")
        assert http.post(f"{path}/messages", json=steering).status_code == 204
        items = http.get(path).json()["items"]
    assert [item["source"] for item in items if item["type"] == "user"] == ["prompt", "steering"]


def test_a_refund_survives_a_closed_tab_and_a_shutdown_and_is_not_paid_again(tmp_path):
    first, second = (f"/conversations/{uuid.uuid4()}" for _ in range(2))
    with started(tmp_path) as service, visitor(service.url) as http:
        http.post(f"{first}/decisions", json=approval(http, first))
        with http.stream("GET", f"{first}/events") as response:
            next(each for each in events(response) if each.get("data") == "Waiting for the bank")
        service.stop()
        service.start()
        assert text_of(events(http.get(f"{first}/events"))).endswith("Refunded 49 euros.")
        http.post(f"{second}/decisions", json=approval(http, second))
        assert text_of(events(http.get(f"{second}/events"))).endswith("has been refunded before.")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_with_a_key_it_asks_the_api(tmp_path, anyio_backend):
    def converse(api):
        environment = {"ANTHROPIC_API_KEY": "dummy", "ANTHROPIC_BASE_URL": api}
        with started(tmp_path, **environment) as service, visitor(service.url) as http:
            return take_turn(http, f"/conversations/{uuid.uuid4()}", "hi")

    model = ScriptedModel("From the API.")
    async with model.serve() as api:
        streamed = await anyio.to_thread.run_sync(converse, api)
    assert text_of(streamed) == "From the API." and "dummy" in str(model.headers)
