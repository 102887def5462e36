"""A reply goes on, with no gap and no repeat, whatever happens to the page, the link or the server."""

import signal
import threading

import pytest
from playwright.sync_api import expect

from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.app.test_service import GATE
from tests.conftest import app_on, serving
from tests.page.browsing import (
    QUESTION,
    greedy_text,
    open_page,
    press,
    scripted_page,
    send,
    set_greedy,
    texts,
    type_text,
    wait_for_end,
    wait_in,
)
from tests.server.fleet import free_address


def test_reloads_and_changes_of_network_lose_and_repeat_nothing(browser):
    gates = [threading.Event() for _ in range(3)]
    engine = ScriptedEngine([gates[0], ([], "One"), gates[1], ([], " two"), gates[2], ([], " three")])
    with scripted_page(browser, engine) as page:
        send(page, "Count")
        wait_in(page, lambda: engine.replies)
        type_text(page, "Not sent yet")
        page.reload()
        expect(page.get_by_label("Message")).to_have_value("Not sent yet")
        gates[0].set()
        expect(texts(page)).to_have_text(["Count", "One"])

        page.context.set_offline(True)
        page.context.set_offline(False)
        gates[1].set()
        expect(texts(page)).to_have_text(["Count", "One two"])

        # The phone closes the page, and the reply ends meanwhile.
        address = page.url
        page.goto("about:blank")
        gates[2].set()
        wait_in(page, engine.replies[0].cancelled.is_set)
        page.goto(address)
        wait_for_end(page)
        expect(texts(page)).to_have_text(["Count", "One two three"])
    assert len(engine.replies) == 1


def test_a_proxys_error_becomes_a_lasting_mark_and_the_reply_can_go_on(browser):
    finish = threading.Event()
    engine = ScriptedEngine([([], "Half"), finish, ([], " and whole")])
    with scripted_page(browser, engine) as page:
        page.clock.install()
        send(page, "Hello")
        expect(texts(page).last).to_have_text("Half")
        page.route("**/page/replies/*", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
        page.evaluate("dispatchEvent(new Event('online'))")
        expect(page.get_by_role("status")).to_have_text("Reconnecting…")
        page.clock.fast_forward(31_000)
        expect(page.locator(".end")).to_have_text(
            "This reply is not complete: the server cannot be reached (status 502)."
        )
        page.unroute("**/page/replies/*")
        page.reload()
        expect(page.locator(".end")).to_contain_text("not complete")
        expect(page.get_by_role("button", name="Retry")).to_be_enabled()
        finish.set()
        press(page, "Continue")
        expect(texts(page).last).to_have_text("Half and whole")
    assert len(engine.replies) == 1


def test_the_page_and_a_formatted_chat_open_while_the_server_is_away(browser):
    with browser.new_context() as context:
        page = context.new_page()
        with serving_http(ScriptedEngine([([], "**Bold**")])) as app:
            page.goto(app.address)
            send(page, "Hello")
            wait_for_end(page)
            expect(page.locator("strong")).to_have_text("Bold")
            page.evaluate("navigator.serviceWorker.ready.then(() => {})")
            wait_in(page, lambda: page.evaluate("caches.match('main.js').then(Boolean)"))
        page.reload()
        expect(page.locator("strong")).to_have_text("Bold")


@pytest.mark.long
def test_a_reply_goes_on_after_the_daemon_has_been_killed(browser):
    http = f"--http={free_address()}"
    with serving(http, "--policy", GATE) as daemon, open_page(browser, daemon.http.address) as page:
        set_greedy(page)
        send(page, QUESTION)
        assert daemon.stdout.readline() == "waiting\n"
        expect(texts(page).last).not_to_be_empty()
        daemon.kill()
        expect(page.get_by_role("status")).to_have_text("Reconnecting…")
        begun = texts(page).last.inner_text()
        with serving(http, "--max-tokens=12") as restarted:
            wait_for_end(page)
            expected = greedy_text(restarted)
        assert len(begun) < len(expected)
        assert texts(page).last.inner_text().startswith(expected)


@pytest.mark.long
@pytest.mark.parametrize("frozen", ["backend", "daemon"])
def test_a_reply_goes_on_after_a_freeze(browser, frozen):
    with (
        serving("--http=127.0.0.1:0", "--policy", GATE, "--max-tokens=12") as daemon,
        app_on(daemon.address, "--drafter=none") as app,
        open_page(browser, app.address) as page,
    ):
        process = app if frozen == "backend" else daemon
        set_greedy(page)
        send(page, QUESTION)
        assert daemon.stdout.readline() == "waiting\n"
        expect(texts(page).last).not_to_be_empty()
        process.send_signal(signal.SIGSTOP)
        expect(page.get_by_role("status")).to_have_text("Reconnecting…", timeout=15_000)
        process.send_signal(signal.SIGCONT)
        daemon.send_signal(signal.SIGUSR1)
        wait_for_end(page)
        expect(texts(page).last).to_have_text(greedy_text(daemon))
