"""The example service, started as its guide says, over HTTP and in headless Chromium."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import anyio
import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright
from web_support import only, program

from fanloop.testing import ScriptedModel

ROOT = Path(__file__).parents[2]
expect.set_options(timeout=30_000)


@contextmanager
def service(folder, **environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "examples.service",
        "--port",
        str(port),
        "--database",
        folder / "service.db",
    ]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(
            command, cwd=ROOT, env=os.environ | environment, stdout=log, stderr=log
        ) as process,
    ):
        process.url = f"http://127.0.0.1:{port}"
        try:
            while f"running on {process.url}" not in (folder / "log").read_text():
                assert process.poll() is None, (folder / "log").read_text()
                time.sleep(0.05)
            yield process
        finally:
            process.terminate()
    output = (folder / "log").read_text()
    assert "Application shutdown complete" in output and not re.search(
        "ERROR|Traceback|Warning", output
    ), output


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with service(tmp_path_factory.mktemp("service")) as process:
        yield process.url


@contextmanager
def visitor(url):
    with httpx2.Client(base_url=url, trust_env=False, timeout=30) as http:
        http.get("/")
        yield http


def events(response):
    assert response.status_code == 200
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def ask_for_refund(http, path):
    return only(events(http.post(path, json={"prompt": "refund A-1001"})), "run_paused")[0][
        "pending"
    ][0]["id"]


def test_a_conversation_belongs_to_its_user(url):
    path = f"/conversations/{uuid.uuid4()}"
    with visitor(url) as owner, visitor(url) as other:
        call_id = ask_for_refund(owner, path)
        assert other.get(path).status_code == 404
        assert other.post(path, json={"approvals": {call_id: True}}).status_code == 422
        thread = {"threadId": path.rpartition("/")[2], "runId": "r", "messages": []}
        assert other.post("/agui", json=thread).status_code == 422
        assert (
            list(events(owner.post("/agui", json=thread)))[-1]["outcome"]["interrupts"][0]["id"]
            == call_id
        )
        other.cookies.clear()
        assert other.get(path).status_code == 401
        assert owner.get(path).json()[-1]["outcome"] == "waiting"


def test_requests_from_elsewhere_and_past_the_limits_are_refused(url):
    path = f"/conversations/{uuid.uuid4()}"
    with visitor(url) as http:
        assert http.get("/", headers={"host": "elsewhere.invalid"}).status_code == 400
        assert (
            http.post(
                path, content='{"prompt": "hi"}', headers={"content-type": "text/plain"}
            ).status_code
            == 422
        )
        assert http.post(path, json={"prompt": "x" * 20_001}).status_code == 422
        assert http.post(path, json={"prompt": "x" * 1_000_001}).status_code == 413
        assert http.get(path).status_code == 404


def test_a_refund_survives_a_closed_tab_and_a_shutdown(tmp_path):
    path = f"/conversations/{uuid.uuid4()}"
    with service(tmp_path) as process, visitor(process.url) as http:
        with http.stream(
            "POST", path, json={"approvals": {ask_for_refund(http, path): True}}
        ) as response:
            assert (
                next(each for each in events(response) if each["type"] == "tool_started")["name"]
                == "refund"
            )
        process.send_signal(signal.SIGTERM)
        process.wait(30)
    with service(tmp_path) as process:
        stored = httpx2.get(
            process.url + path,
            headers={"cookie": f"session={http.cookies['session']}"},
            trust_env=False,
        )
    assert [each["content"] for each in stored.json() if each.get("name") == "refund"] == [
        "Refunded 49 euros."
    ]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_with_a_key_it_asks_the_api(tmp_path, anyio_backend):
    def converse(api):
        environment = {"ANTHROPIC_API_KEY": "dummy", "ANTHROPIC_BASE_URL": api}
        with service(tmp_path, **environment) as process, visitor(process.url) as http:
            return list(events(http.post(f"/conversations/{uuid.uuid4()}", json={"prompt": "hi"})))

    model = ScriptedModel("From the API.")
    async with model.serve() as api:
        streamed = await anyio.to_thread.run_sync(converse, api)
    assert only(streamed, "text_delta")[0]["text"] == "From the API." and "dummy" in str(
        model.headers
    )


@pytest.fixture
def page(url):
    # Not shared between tests: while Playwright is open, its event loop stands in the way of any other.
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        yield page
    assert not errors


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def once_the_carrier_is_asked(page, action):
    """That call lasts under a second, so the page itself watches for it."""
    page.evaluate(
        f"""new MutationObserver((_, observer) => {{
            if (document.body.textContent.includes("asking the carrier")) {{ observer.disconnect(); {action}; }}
        }}).observe(document.body, {{ subtree: true, childList: true }})"""
    )


def test_the_page_streams_shows_markup_as_text_and_approves_after_a_reload(page):
    once_the_carrier_is_asked(page, "window.midway = document.body.innerText")
    say(page, "<i>Refund</i> A-1001")
    expect(page.get_by_role("status")).to_have_text("Waiting for approval")
    midway = page.evaluate("window.midway")
    assert all(
        part in midway
        for part in ("Working", "I will look up the orders and their parcels.", "running")
    )
    expect(page.locator("#rounds section").first.locator(".lane")).to_contain_text(
        ["first token", "reply", "find_order", "track_parcel"]
    )
    for _ in ("live", "from the store"):
        expect(page.locator(".call .detail").first).to_contain_text("It <b>leaks</b>.")
        expect(page.locator(".user")).to_have_text("<i>Refund</i> A-1001")
        expect(page.locator(".detail b, #log i")).to_have_count(0)
        page.reload()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator('.call[data-outcome="ok"]', has_text="Refunded 49 euros.")).to_be_visible()
    expect(page.get_by_role("status")).to_have_text("Ready")
    expect(page.locator(".assistant").last).to_contain_text("A-1001: Refunded 49 euros.")


def test_the_page_stops_a_run_carries_on_and_denies(page):
    once_the_carrier_is_asked(page, "document.querySelector('#stop').click()")
    say(page, "Check A-1002")
    expect(page.get_by_role("status")).to_have_text("Stopped")
    say(page, "Refund A-1002")
    page.get_by_role("button", name="Deny").click()
    expect(page.locator(".assistant").last).to_contain_text("A-1002: Denied by the user.")
    expect(page.get_by_role("status")).to_have_text("Ready")
    page.reload()
    expect(page.locator(".call", has_text="track_parcel").first).to_contain_text(
        "The call was interrupted."
    )
