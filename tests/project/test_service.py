"""The example service, started as its guide says, over HTTP and in headless Chromium."""

import json
import os
import re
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
from web_support import only, program, text_of

from fanloop.testing import ScriptedModel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
expect.set_options(timeout=30_000)


class Service:
    """The service on one port and one database, through any number of restarts."""

    def __init__(self, folder, environment):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self.log = folder / "log"
        self._database = folder / "service.db"
        self._environment = os.environ | environment

    def start(self):
        options = ["--port", str(self._port), "--database", self._database]
        command = [sys.executable, "-m", "examples.service", *options]
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=self._environment, stdout=log, stderr=log
            )
        while f"running on {self.url}" not in self.log.read_text():
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.05)

    def stop(self):
        self.process.terminate()
        self.process.wait(30)


@contextmanager
def started(folder, allowed="$^", **environment):
    """`allowed` matches the log's complaints that the test provokes."""
    service = Service(folder, environment)
    service.start()
    try:
        yield service
    finally:
        service.stop()
    output = service.log.read_text()
    assert "Application shutdown complete" in output, output
    assert re.search(allowed, output) or not re.search("ERROR|Traceback|Warning", output), output


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Of a service that the tests share, and in which A-1002 is never refunded."""
    with started(tmp_path_factory.mktemp("service")) as service:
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


@pytest.fixture
def page():
    # Not shared between tests: Playwright's event loop stands in the way of any other.
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=program("chromium")).new_context()
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
    assert not errors


def say(page, text):
    page.get_by_label("Message").fill(text)
    click(page, "Send")


def click(page, name):
    page.get_by_role("button", name=name).first.click()


def expect_status(page, text):
    expect(page.get_by_role("status")).to_have_text(text)


def refund_card(page, order="A-1001"):
    return page.locator(".call", has_text=re.compile(f"Refund €.* {order}"))


def once_it_says(page, text, action):
    """Some states last under a second, so the page itself watches for them."""
    page.evaluate(
        f"""new MutationObserver((_, observer) => {{
            if (!document.body.textContent.includes({json.dumps(text)})) return;
            observer.disconnect();
            {action};
        }}).observe(document.body, {{ subtree: true, childList: true }})"""
    )


def lose_the_response(route):
    route.fetch()
    route.abort()


def test_the_page_is_the_same_live_and_after_each_reload(page, tmp_path):
    with started(tmp_path) as service:
        page.goto(service.url)
        once_it_says(page, "Asking the carrier", "window.midway = document.body.innerText")
        say(page, "<i>Refund</i> A-1001 and A-1002")
        expect_status(page, "Waiting for approval")
        midway = page.evaluate("window.midway")
        assert all(part in midway for part in ("Working", "I will look up the orders"))
        expect(refund_card(page).locator("b")).to_have_text("Refund €49 for A-1001")
        expect(page.locator(".call .detail").first).to_contain_text("It <b>leaks</b>.")
        expect(page.locator(".user")).to_have_text("<i>Refund</i> A-1001 and A-1002")
        expect(page.locator(".detail b, #log i, nav i")).to_have_count(0)

        click(page, "Approve")
        expect(refund_card(page)).to_contain_text("Refunded 49 euros.")
        page.reload()  # between two approvals
        expect(refund_card(page).locator(".state")).to_have_text("Done")
        click(page, "Deny")
        expect_status(page, "Ready")
        live = page.locator("body").inner_text()
        page.reload()
        expect_status(page, "Ready")
        assert page.locator("body").inner_text() == live and "{" not in live
        expect(refund_card(page, "A-1002")).to_have_attribute("data-state", "denied")
        lanes = page.locator("#rounds section").first.locator(".lane")
        expect(lanes).to_contain_text(["Reply", "Look up A-1001", "Track A-1001"])


def test_a_reload_in_mid_reply_loses_and_repeats_nothing(page, url):
    page.goto(url)
    once_it_says(page, "Here is", "location.reload()")
    with page.expect_navigation():
        say(page, "Check A-1001 and A-1002")
    expect_status(page, "Ready")
    expect(page.locator(".assistant")).to_have_count(2)
    expect(page.locator(".assistant").last).to_contain_text("The parcel is at the depot.")


def test_the_page_stops_a_turn_carries_on_and_lists_its_conversations(page, url):
    page.goto(url)
    once_it_says(page, "Running", "setTimeout(() => document.querySelector('#stop').click())")
    say(page, "Check A-1002")
    expect_status(page, "Stopped")
    page.reload()
    expect(page.locator(".call", has_text="Track").locator(".state")).to_have_text("Stopped")
    click(page, "Carry on")
    expect(page.locator(".assistant").last).to_contain_text("The parcel is at the depot.")
    page.get_by_role("link", name="New conversation").click()
    expect(page.locator(".user")).to_have_count(0)
    page.get_by_role("link", name="Check A-1002").click()
    expect(page.locator(".user")).to_have_text("Check A-1002")


def test_a_second_tab_and_a_lost_response_show_what_the_server_knows(page, tmp_path):
    with started(tmp_path) as service:
        page.goto(service.url)
        page.route("**/messages", lose_the_response)
        page.route("**/decisions", lose_the_response)
        say(page, "Refund A-1001")
        expect_status(page, "Waiting for approval")
        expect(page.get_by_label("Message")).to_have_value("")

        stale, idle = page.context.new_page(), page.context.new_page()
        stale.add_init_script("window.setInterval = () => {}")
        stale.route("**/events", lambda route: route.fulfill(status=204))
        for tab in stale, idle:
            tab.goto(page.url)
            expect_status(tab, "Waiting for approval")
        click(page, "Approve")
        expect_status(page, "Ready")
        expect(page.get_by_role("alert", include_hidden=True)).to_have_text("")
        click(stale, "Deny")
        expect(stale.get_by_role("alert")).to_have_text("That was already decided.")
        for tab in page, stale, idle:
            expect(refund_card(tab)).to_contain_text("Refunded 49 euros.")
            expect(tab.locator(".user")).to_have_count(1)


def test_after_a_crash_in_a_refund_the_page_says_that_its_outcome_is_unknown(page, tmp_path):
    with started(tmp_path) as service:
        page.goto(service.url)
        page.expose_function("crash", service.process.kill)
        say(page, "Refund A-1001")
        once_it_says(page, "Waiting for the bank", "crash()")
        click(page, "Approve")
        expect_status(page, "Reconnecting")
        service.process.wait()
        service.start()
        expect_status(page, "Ready")
        expect(refund_card(page).locator(".state")).to_have_text("Outcome unknown")
        expect(refund_card(page)).to_contain_text("may have gone through")
        expect(page.locator(".assistant").last).to_contain_text("I cannot tell")


def test_a_retry_and_a_failure_are_told_in_plain_words(page, tmp_path):
    with started(tmp_path, allowed="RequestRejected") as service:
        page.goto(service.url)
        say(page, "A-1002, when busy")
        expect_status(page, "The model is busy. Trying again")
        expect_status(page, "Ready")
        say(page, "A-1002, but fail")
        for _ in ("live", "from the store"):
            expect_status(page, "Failed")
            expect(page.locator(".end")).to_contain_text("Something went wrong")
            assert not re.search("Rejected|403", page.locator("#log").inner_text())
            page.reload()
        click(page, "Try again")
        expect_status(page, "Ready")
        expect(page.locator(".end")).to_have_count(0)


def test_a_failed_load_a_short_cookie_and_a_truncated_link_are_no_dead_ends(page, url):
    short = {"name": "session", "value": "short", "url": url}
    page.context.add_cookies([short])
    page.route("**/conversations/*", lambda route: route.fulfill(status=503))
    page.goto(f"{url}/#{str(uuid.uuid4())[:20]}")
    expect_status(page, "Cannot connect. Trying again")
    expect(page.get_by_role("alert")).to_contain_text("That link is incomplete.")
    page.unroute("**/conversations/*")
    expect_status(page, "Ready")
    page.context.add_cookies([short])
    say(page, "Refund A-1002")
    expect_status(page, "Waiting for approval")


def test_on_a_phone_the_header_is_one_line_and_nothing_overflows(page, url):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(url)
    expect_status(page, "Ready")
    height = page.locator("header").bounding_box()["height"]
    say(page, "Refund A-1002 " + "long" * 50)
    expect_status(page, "Waiting for approval")
    assert page.locator("header").bounding_box()["height"] == height < 55
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    expect(page.get_by_role("button", name="Approve")).to_be_in_viewport()
