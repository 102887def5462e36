"""The chat page in Chromium, at a phone's size."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from edgespec.wire.address import token_in
from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.conftest import EDGESPEC, app_on, serving, tiny_target
from tests.credentials.qr_code import scan
from tests.server.fleet import pair

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HOSTILE = '<img src=x onerror="window.broken=1"><script>window.broken=1</script> [a](javascript:alert(1)) ![b](x)'

pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="Chromium is not on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def open_page(browser, app):
    """Yields the page, and then checks that it had no script error, no outside request and no sideways scrolling."""
    context = browser.new_context(viewport={"width": 390, "height": 844}, is_mobile=True, has_touch=True)
    page, urls, errors = context.new_page(), [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", errors.append)
    page.goto(app.address)
    yield page
    assert errors == [url for url in urls if not url.startswith(app.address)] == []
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    context.close()


@pytest.fixture
def page(browser, tiny_app):
    with open_page(browser, tiny_app) as page:
        yield page


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def answer_with(page, text, thinking="", finish=None, **marks):
    numbers = {"tokens": 4, "accepted": 3, "tokens_per_s": 40, "rtt_s": 0.02, "uplink_bytes": 1500, "energy_j": 2}
    chunk = {"choices": [{"delta": {"content": text, "reasoning_content": thinking}, "finish_reason": finish}]}
    chunk["edgespec"] = numbers | marks | {"accepted_text": text[:5]}
    page.route(
        "**/v1/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")
    )


def test_a_reply_shows_while_it_streams_can_be_stopped_and_is_kept(browser):
    engine = ScriptedEngine([([], "Rivers"), ([" run"], " far")], hangs=True)
    with serving_http(engine) as app, open_page(browser, app) as page:
        send(page, "Write a long essay about rivers.")
        expect(page.locator(".assistant")).to_have_text("Rivers run far")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        assert engine.replies[0].cancelled.wait(60)
        page.reload()
        expect(page.locator(".assistant")).to_have_text("Rivers run far")


def test_a_real_reply_is_kept_in_the_history_until_it_is_deleted(page):
    def shorten(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | {"max_tokens": 20, "seed": 1}))

    page.route("**/v1/chat/completions", shorten)
    send(page, "Write a long essay about rivers.")
    expect(page.locator(".assistant p").first).to_be_visible()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    reply = page.locator(".assistant").inner_text()
    page.reload()
    page.get_by_role("button", name="New").click()
    expect(page.locator("article")).to_have_count(0)
    page.get_by_role("button", name="Chats").click()
    page.get_by_role("button", name="Write a long essay").click()
    assert page.locator(".assistant").inner_text() == reply
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Chats").click()
    page.get_by_role("button", name="Delete").click()
    assert page.evaluate("localStorage.length") == 0


def test_exactly_the_accepted_draft_tokens_are_coloured(browser):
    # Each step commits its accepted draft tokens, and then the target model's own pick.
    engine = ScriptedEngine(
        [
            ([], "The"),
            ([" Rhône", " flows"], " past"),
            ([], " the"),
            ([" the"], " the"),
            ([" 🌊", " at", " 北"], "京"),
            (["."], ""),
        ]
    )
    # For each character of the reply, whether the browser paints a background behind it.
    find_painted = """reply => {
        const walker = document.createTreeWalker(reply, NodeFilter.SHOW_TEXT), painted = [];
        while (walker.nextNode()) {
            const colour = getComputedStyle(walker.currentNode.parentElement).backgroundColor;
            for (const character of walker.currentNode.data) painted.push([character, colour !== "rgba(0, 0, 0, 0)"]);
        }
        return painted;
    }"""

    def coloured_text(page):
        characters = page.locator(".assistant > div").evaluate(find_painted)
        assert "".join(character for character, _ in characters) == "The Rhône flows past the the the 🌊 at 北京."
        return "".join(character if is_painted else "_" for character, is_painted in characters)

    with serving_http(engine) as app, open_page(browser, app) as page:
        send(page, "hi")
        expect(page.locator(".assistant")).to_contain_text("北京.")
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        assert set(coloured_text(page)) == {"_"}
        page.get_by_role("switch").check()
        assert coloured_text(page) == "___ Rhône flows_________ the____ 🌊 at 北_."
        expect(page.locator("footer")).to_contain_text("58% drafted")  # 7 of the 12 tokens.


def test_markdown_is_rendered_and_the_switch_shows_drafts_and_figures(page):
    answer_with(
        page, f"## Plan\n1. **Go** `now`\n   - far\n\n2. Stay\n\n| a | b |\n|---|---|\n| 1 | 2 |\n```\n{'x' * 200}"
    )
    send(page, "hi")
    parts = {"h2": ["Plan"], "ol > li strong": ["Go"], "ol ul li": ["far"], "td": ["1", "2"], "pre": ["x" * 200]}
    for selector, texts in parts.items():
        expect(page.locator(f".assistant {selector}")).to_have_text(texts)
    expect(page.locator("ol > li")).to_have_count(2)
    page.get_by_role("switch").check()
    expect(page.locator("mark")).to_have_text("## Pl")
    expect(page.locator("footer")).to_have_text("40.0 tokens/s · 75% drafted · 20 ms round trip · 1.5 kB up · 2.0 J")


def test_rules_bold_italics_and_narrow_tables_are_rendered(page):
    answer_with(page, "***Both***\n---\n* * *\na | b\n:-|-:\n1 | 2")
    send(page, "hi")
    expect(page.locator("strong em")).to_have_text("Both")
    expect(page.locator("hr")).to_have_count(2)
    expect(page.locator("td")).to_have_text(["1", "2"])


def test_a_reply_that_fills_the_context_while_it_thinks_says_so_and_has_figures(page):
    answer_with(page, "", thinking="Hm", finish="length")
    send(page, "hi")
    page.get_by_role("switch").check()
    expect(page.locator("footer")).to_contain_text(["tokens/s", "filled the model's context"])
    expect(page.locator(".assistant")).not_to_contain_text("…")


def test_the_page_asks_for_a_token_until_one_is_right_and_then_keeps_it(browser, tiny_server, tmp_path):
    answers = ["wrong", pair(tmp_path, "ann")]
    with app_on(tiny_server, "--credentials", str(tmp_path)) as app, browser.new_page(ignore_https_errors=True) as page:
        page.on("dialog", lambda dialog: dialog.accept(answers.pop(0)))
        page.goto(app.address)
        expect(page.get_by_role("alert")).to_contain_text("open your link")
        send(page, "Say yes.")
        expect(page.get_by_role("alert")).to_contain_text("no valid token")
        for _ in range(2):
            send(page, "Say yes.")
            expect(page.locator(".assistant p").first).to_be_visible()
            page.get_by_role("button", name="New").click()


def test_a_link_replaces_a_working_token_only_if_the_user_agrees(browser, tiny_server, tmp_path):
    anna, bob = (token_in(pair(tmp_path, name)) for name in ("anna", "bob"))
    questions = []

    def token_after_link(token, *, agrees=False):
        def answer(dialog):
            questions.append(dialog.message)
            dialog.accept() if agrees else dialog.dismiss()

        page.on("dialog", answer)
        page.goto(f"{app.address}/#{token}")
        expect(page).to_have_url(f"{app.address}/")
        page.get_by_role("button", name="New").click()
        with page.expect_request("**/completions") as sent:
            send(page, "hi")
        page.remove_listener("dialog", answer)
        return sent.value.headers["authorization"].removeprefix("Bearer ")

    with app_on(tiny_server, "--credentials", str(tmp_path)) as app, browser.new_page(ignore_https_errors=True) as page:
        answer_with(page, "Yes")
        assert [token_after_link(each) for each in (anna, anna, "unknown")] == [anna] * 3
        assert not questions
        assert token_after_link(bob) == anna
        assert "someone else's link" in questions.pop()
        # A server that cannot say whether Anna's token works is no reason to drop it.
        page.route("**/v1/models", lambda route: route.fulfill(status=429))
        assert token_after_link(bob) == anna
        page.unroute("**/v1/models")
        assert token_after_link(bob, agrees=True) == bob
        assert len(questions) == 2
        page.evaluate("localStorage.setItem('edgespec.token', 'revoked')")
        assert token_after_link(anna) == anna
        assert len(questions) == 2


def test_no_text_becomes_markup(page):
    answer_with(page, HOSTILE)
    send(page, HOSTILE)
    for _ in range(2):
        expect(page.locator("article")).to_contain_text([HOSTILE] * 2)
        page.get_by_role("switch").click()
    page.get_by_role("button", name="Chats").click()
    assert page.locator("body img, body script, body a").count() == 0


def test_a_refused_message_is_explained_and_not_lost(page):
    send(page, "word " * 600)
    expect(page.get_by_role("alert")).to_contain_text("context holds 512")
    expect(page.get_by_label("Message")).to_have_value(("word " * 600).strip())


def test_the_page_follows_the_phones_light_and_dark(page):
    for scheme, colour in {"light": "rgb(255, 255, 255)", "dark": "rgb(22, 24, 28)"}.items():
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)


def test_a_chat_stored_in_format_1_opens(page):
    chat = {
        "id": "1",
        "messages": [{"role": "user", "pieces": [["Kept", False]]}, {"role": "assistant", "pieces": [["Yes", False]]}],
    }
    page.evaluate("chat => localStorage.setItem('edgespec.chat.1.1', chat)", json.dumps(chat))
    page.get_by_role("button", name="Chats").click()
    page.get_by_role("button", name="Kept").click()
    expect(page.locator("article")).to_have_text(["Kept", "Yes"])


def test_thinking_is_folded_stays_text_and_is_not_sent_back_and_an_offline_reply_is_marked(page):
    answer_with(page, "Four.", thinking=HOSTILE, alone=True)
    send(page, "Two and two?")
    expect(page.locator("article.assistant")).to_contain_text("small model alone")
    page.reload()
    expect(page.get_by_text(HOSTILE)).to_be_hidden()
    page.get_by_text("Thinking").click()
    expect(page.get_by_text(HOSTILE)).to_be_visible()
    assert page.evaluate("window.broken") is None
    with page.expect_request("**/completions") as sent:
        send(page, "Sure?")
    assert sent.value.post_data_json["messages"][1] == {"role": "assistant", "content": "Four."}


def test_scanning_the_code_of_a_new_server_is_all_that_a_phone_needs(browser, tmp_path, monkeypatch):
    """Neither command gets a flag about credentials or addresses, beyond the folder that loopback needs."""

    def run_pair(name):
        return scan(subprocess.run([*EDGESPEC, "pair", name], capture_output=True, text=True, check=True).stderr)

    def check_chats():
        expect(page).to_have_url(daemon.http.address + "/")
        page.get_by_role("button", name="New").click()
        with page.expect_response("**/completions") as answer:
            send(page, "Say yes.")
        assert answer.value.status == 200

    monkeypatch.setenv("EDGESPEC_CREDENTIALS", str(tmp_path / "new"))
    with (
        serving("--http=127.0.0.1:0", target=tiny_target(), stderr=subprocess.PIPE) as daemon,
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


def test_comments_in_a_stream_are_skipped_and_a_proxys_own_error_is_explained(page):
    chunk = {"choices": [{"delta": {"content": "Yes"}}], "edgespec": {"tokens": 1, "accepted_text": ""}}
    body = f": keep-alive\n\ndata: {json.dumps(chunk)}\n\ndata: [DONE]\n\n"
    page.route("**/completions", lambda route: route.fulfill(body=body))
    send(page, "hi")
    expect(page.locator(".assistant")).to_have_text("Yes")
    page.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"))
    send(page, "hi")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached (status 502)")
