"""The example service's page, in headless Chromium."""

import json
import re
import uuid

import pytest
from playwright.sync_api import expect, sync_playwright
from service_support import started
from web_support import program

pytestmark = pytest.mark.slow

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Of a service that the tests share, and in which A-1002 is never refunded."""
    with started(tmp_path_factory.mktemp("service")) as service:
        yield service.url


@pytest.fixture
def open_page():
    # Not shared between tests: Playwright's event loop stands in the way of any other.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        errors = []

        def open_page(**options):
            context = browser.new_context(**options)
            context.on("weberror", lambda error: errors.append(error.error))
            return context.new_page()

        yield open_page
    assert not errors


@pytest.fixture
def page(open_page):
    return open_page()


@pytest.fixture
def phone(open_page):
    return open_page(viewport={"width": 360, "height": 640}, has_touch=True, is_mobile=True)


def say(page, text):
    page.get_by_label("Message").fill(text)
    click(page, "Send")


def click(page, name):
    page.get_by_role("button", name=name).first.click()


def expect_status(page, text):
    expect(page.get_by_role("status")).to_have_text(text)


def text_once_ready(page):
    """The list of conversations comes by a request of its own, so it is waited for too."""
    expect_status(page, "Ready")
    expect(page.locator("nav small")).to_have_text("Ready")
    return page.locator("body").inner_text()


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


def middle_of(button):
    """Where a finger would land, once the button takes taps."""
    button.tap(trial=True)
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def slow_down(page):
    link = {"offline": False, "latency": 400, "downloadThroughput": -1, "uploadThroughput": -1}
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")
    session.send("Network.emulateNetworkConditions", link)


def fail_now_and_arrive_later(page, route, action, complaint):
    """The browser gives up on the request that `action` makes, and the server then gets it."""
    page.route(f"**/{route}", lambda each: each.abort(), times=1)
    with page.expect_request(f"**/{route}") as caught:
        action()
    expect(complaint).to_contain_text("through")
    assert page.request.post(caught.value.url, data=caught.value.post_data_json).ok
    expect(page.get_by_text("through")).to_have_count(0)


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
        live = text_once_ready(page)
        page.reload()
        assert text_once_ready(page) == live and "{" not in live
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


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_live_text_is_shown_once_whatever_the_clocks_say(page, url, skew):
    def shift_times(route):
        response = route.fetch()
        conversation = response.json()
        for item in conversation.get("items", []):
            item["time"] = item["time"] and item["time"] + skew
        route.fulfill(response=response, json=conversation)

    page.route(re.compile("/conversations/[^/]+$"), shift_times)
    page.goto(url)
    replies = "[...document.querySelectorAll('.assistant')].map((each) => each.textContent)"
    once_it_says(page, "Here is", f"window.midway = {replies}")
    say(page, "Check A-1001 and A-1002")
    expect(page.locator(".assistant").last).to_contain_text("The parcel is at the depot.")
    expect_status(page, "Ready")
    _, live = page.evaluate("window.midway")
    assert len(live) < len(page.locator(".assistant").last.text_content())
    page.unroute_all(behavior="ignoreErrors")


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
        expect(stale.get_by_role("alert")).to_have_text("That no longer waits for a decision.")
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


def test_the_list_reaches_the_oldest_conversation(page, url):
    page.goto(url)
    for number in range(31):
        each = f"{url}/conversations/{uuid.uuid4()}"
        page.request.post(f"{each}/messages", data={"id": str(uuid.uuid4()), "text": f"#{number}."})
        page.request.post(f"{each}/stop")
    page.reload()
    expect(page.locator("nav a")).to_have_count(30)
    click(page, "Show older")
    expect(page.locator("nav a").last).to_contain_text("#0.")
    expect(page.get_by_role("button", name="Show older")).to_be_hidden()


def test_the_list_follows_a_conversation_that_was_left_in_mid_answer(page, url):
    page.goto(url)
    once_it_says(page, "Working", "location.assign('/')")
    with page.expect_navigation():
        say(page, "Check A-1002")
    expect(page.locator("nav small")).to_have_text("Ready")


@pytest.mark.parametrize("is_slow", [False, True])
def test_taps_on_one_spot_decide_one_refund(phone, url, is_slow):
    phone.goto(url)
    say(phone, "Refund A-1001 and A-1002")
    expect_status(phone, "Waiting for approval")
    spot = middle_of(refund_card(phone).get_by_role("button", name="Deny"))
    neighbour = refund_card(phone, "A-1002")
    place = neighbour.bounding_box()
    if is_slow:
        slow_down(phone)
    decisions = []
    phone.on("request", lambda request: request.method == "POST" and decisions.append(request))
    phone.touchscreen.tap(*spot)
    phone.touchscreen.tap(*spot)
    expect(refund_card(phone).locator(".state")).to_have_text("Denied")
    expect_status(phone, "Waiting for approval")
    assert neighbour.bounding_box() == place
    phone.touchscreen.tap(*spot)
    expect(neighbour.locator(".state")).to_have_text("Needs approval")
    assert len(decisions) == 1


def test_a_button_that_has_just_appeared_takes_no_tap(phone, url):
    phone.goto(url)
    tap = "window.tapped = document.querySelector('.call button:last-of-type'); tapped.click()"
    once_it_says(phone, "Needs approval", tap)
    decisions = []
    phone.on("request", lambda request: "decisions" in request.url and decisions.append(request))
    say(phone, "Refund A-1002")
    expect(phone.get_by_role("button", name="Deny")).to_be_enabled()
    assert phone.evaluate("tapped.textContent") == "Deny" and not decisions


def test_a_complaint_goes_once_the_action_has_arrived(page, url):
    page.goto(url)
    alert = page.get_by_role("alert")
    body = page.locator("body")
    fail_now_and_arrive_later(page, "messages", lambda: say(page, "Refund A-1002"), body)
    expect_status(page, "Waiting for approval")
    fail_now_and_arrive_later(page, "stop", lambda: click(page, "Stop"), alert)
    fail_now_and_arrive_later(page, "resume", lambda: click(page, "Carry on"), alert)
    fail_now_and_arrive_later(page, "decisions", lambda: click(page, "Deny"), alert)
    expect(page.locator(".user")).to_have_count(1)


def test_on_a_slow_link_a_message_leaves_the_box_at_once_and_is_never_lost(phone, url):
    phone.goto(url)
    expect_status(phone, "Ready")
    slow_down(phone)
    phone.route("**/messages", lambda route: route.abort(), times=1)
    phone.get_by_label("Message").fill("Check A-1002")
    spot = middle_of(phone.get_by_role("button", name="Send"))
    phone.touchscreen.tap(*spot)
    assert phone.get_by_label("Message").input_value() == ""
    phone.touchscreen.tap(*spot)
    expect(phone.get_by_role("button", name="Send again")).to_be_visible()
    phone.reload()
    phone.get_by_role("button", name="Send again").tap()
    expect(phone.locator(".assistant").first).to_be_visible()
    expect(phone.locator(".user")).to_have_text(["Check A-1002"])


def test_a_message_steers_the_agent_at_work(page, url):
    page.goto(url)
    enter = "document.querySelector('#prompt').value = 'and A-1002'; send.click()"
    once_it_says(page, "I will look", enter)
    say(page, "Refund A-1001")
    expect_status(page, "Waiting for approval")
    expect(page.locator(".user")).to_have_text(["Refund A-1001", "and A-1002"])
    expect(page.get_by_role("button", name="Approve")).to_have_count(2)


def test_only_a_call_that_somebody_denied_is_labelled_denied(page, url):
    page.goto(url)
    say(page, "Refund A-1001 and A-1002")
    click(page, "Deny")
    expect(refund_card(page).locator(".state")).to_have_text("Denied")
    say(page, "Refund A-1002 after all")
    expect(refund_card(page, "A-1002").nth(1)).to_contain_text("Needs approval")
    click(page, "Stop")
    for _ in ("live", "from the store"):
        expect_status(page, "Stopped")
        states = page.locator(".call", has_text="Refund €").locator(".state")
        expect(states).to_have_text(["Denied", "Not run", "Not run"])
        page.reload()


def test_carrying_on_after_a_stop_in_mid_text_answers_the_question(page, url):
    page.goto(url)
    once_it_says(page, "Here is", "document.querySelector('#stop').click()")
    say(page, "Check A-1002, A-1, A-2, A-3 and A-4")
    expect_status(page, "Stopped")
    click(page, "Carry on")
    expect_status(page, "Ready")
    expect(page.locator(".assistant").last).to_contain_text("A-1002: The parcel is at the depot.")
    expect(page.locator(".call")).to_have_count(10)


def test_a_wait_for_approval_is_no_part_of_a_round(page, tmp_path):
    with started(tmp_path) as service:
        page.goto(service.url)
        say(page, "Refund A-1001")
        click(page, "Approve")
        second = page.locator("#rounds section").nth(1)
        expect(second.locator(".lane")).to_have_count(2)
        whole, reply, refund = map(int, re.findall(r"(\d+) ms", second.inner_text()))
        assert whole == pytest.approx(reply + refund, abs=2)


def test_on_a_phone_controls_fit_a_finger_and_sending_scrolls_down(phone, url):
    phone.goto(url)
    say(phone, "Refund A-1001 and A-1002")
    expect_status(phone, "Waiting for approval")
    for control in phone.locator("a:visible, button:visible, input, summary").all():
        box = control.bounding_box()
        assert min(box["width"], box["height"]) >= 44, control
    phone.locator("#log").evaluate("log => log.scrollTop = 0")
    say(phone, "Check A-1002")
    expect(phone.locator(".user", has_text="Check")).to_be_in_viewport()


def test_a_question_outlasts_a_reload_and_a_handed_off_call_ends_at_its_deadline(page, url):
    page.goto(url)
    say(page, "Collect A-1002")
    expect_status(page, "Waiting for your answer")
    page.reload()
    card = page.locator(".call", has_text="Collect A-1002")
    expect(card).to_contain_text("On which day shall the teapot be collected?")
    expect(card).to_contain_text("Until")
    click(page, "Thursday")
    expect_status(page, "Waiting for the carrier")
    path = page.url.replace("#", "conversations/")
    snapshot = page.request.get(path).json()
    assert "carrier_job" not in json.dumps(snapshot)
    mine = {"call_id": snapshot["items"][-1]["id"], "value": "Today."}
    assert page.request.post(f"{path}/answers", data=mine).status == 422
    expect(page.locator(".assistant").last).to_contain_text("comes on Thursday")


def test_a_refund_can_be_approved_for_less(page, tmp_path):
    with started(tmp_path) as service:
        page.goto(service.url)
        say(page, "Refund A-1001")
        page.get_by_label("Euros to refund").fill("20")
        click(page, "Approve")
        expect(refund_card(page)).to_contain_text("Refunded 20 euros.")
        expect(refund_card(page).locator("b")).to_have_text("Refund €20 for A-1001")
        expect_status(page, "Ready")
