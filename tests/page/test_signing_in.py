"""How the page gets its token."""

import json
import subprocess

import pytest
from playwright.sync_api import expect

from edgespec.credentials.certificate import make_certificate
from edgespec.credentials.folder import Credentials
from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.conftest import EDGESPEC, serving, tiny_target
from tests.credentials.qr_code import scan
from tests.page.browsing import open_page, press, send, texts, wait_for_end


@pytest.fixture
def app(tmp_path):
    credentials = Credentials(tmp_path)
    make_certificate(credentials, [])
    with serving_http(ScriptedEngine([([], "Yes")]), credentials=credentials) as app:
        app.issue = credentials.issue
        yield app


def test_the_form_asks_until_a_token_is_right_and_the_waiting_reply_then_starts(browser, app):
    with open_page(browser, app.address) as page:
        expect(page.get_by_role("dialog")).to_contain_text("open your link")
        press(page, "Close")
        send(page, "Say yes.")
        page.get_by_label("Link or token").fill("wrong")
        press(page, "Sign in")
        expect(page.get_by_role("alert")).to_contain_text("does not know this one")
        page.get_by_label("Link or token").fill(f" {app.address}/#{app.issue('ann')} ")
        press(page, "Sign in")
        expect(texts(page)).to_have_text(["Say yes.", "Yes"])
        page.reload()
        send(page, "Again.")
        expect(texts(page)).to_have_text(["Say yes.", "Yes", "Again.", "Yes"])


def test_a_link_replaces_a_working_token_only_if_the_user_agrees(browser, app):
    anna, bob = app.issue("anna"), app.issue("bob")
    questions = []

    def token_after_link(token, *, agrees=False):
        def answer(dialog):
            questions.append(dialog.message)
            dialog.accept() if agrees else dialog.dismiss()

        page.on("dialog", answer)
        page.goto(f"{app.address}/#{token}")
        expect(page).to_have_url(f"{app.address}/")
        header = page.evaluate("import('./token.js').then((module) => module.authorization())")
        page.remove_listener("dialog", answer)
        return header.removeprefix("Bearer ")

    with open_page(browser, app.address) as page:
        expect(page.get_by_role("dialog")).to_be_visible()
        assert [token_after_link(each) for each in (anna, anna, "unknown")] == [anna] * 3
        assert not questions
        assert token_after_link(bob) == anna
        assert "someone else's link" in questions.pop()
        # A server that cannot say whether Anna's token works is no reason to drop it.
        page.route("**/page/info", lambda route: route.fulfill(status=429))
        assert token_after_link(bob) == anna
        page.unroute("**/page/info")
        assert token_after_link(bob, agrees=True) == bob
        assert len(questions) == 2
        page.evaluate("localStorage.setItem('edgespec.token', 'revoked')")
        assert token_after_link(anna) == anna
        assert len(questions) == 2


@pytest.mark.long
def test_scanning_the_code_of_a_new_server_is_all_that_a_phone_needs(browser, tmp_path, monkeypatch):
    """Neither command gets a flag about credentials or addresses, beyond the folder that loopback needs."""

    def run_pair(name):
        return scan(subprocess.run([*EDGESPEC, "pair", name], capture_output=True, text=True, check=True).stderr)

    def check_chats():
        expect(page).to_have_url(daemon.http.address + "/")
        press(page, "New")
        send(page, "Say yes.")
        wait_for_end(page)
        expect(page.locator(".end")).to_contain_text("as long as the server lets")

    monkeypatch.setenv("EDGESPEC_CREDENTIALS", str(tmp_path / "new"))
    with (
        serving("--http=127.0.0.1:0", "--max-tokens=5", target=tiny_target(), stderr=subprocess.PIPE) as daemon,
        browser.new_page(ignore_https_errors=True) as page,
    ):
        old_link = run_pair("jörg@example.org")
        page.goto(old_link)
        check_chats()
        page.reload()
        check_chats()
        # The page is open already, so these links change only the fragment.
        page.goto(run_pair("jörg@example.org"))
        check_chats()
        page.goto(old_link)
        expect(page.get_by_role("alert")).to_contain_text("no longer valid")
        check_chats()
        daemon.kill()
        log = daemon.stderr.read()
    assert f"edgespec pair NAME --credentials {tmp_path / 'new'}" in log
    assert old_link.partition("#")[2] not in log
    assert "jörg@example.org" in [json.loads(line).get("user") for line in log.splitlines() if line.startswith("{")]
