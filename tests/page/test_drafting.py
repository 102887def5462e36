"""The draft model in the page, against a real daemon. The 135M model is both the target and the draft model."""

import json

import pytest
from playwright.sync_api import expect

from tests.app.raw_http import request
from tests.conftest import SMALL, serving
from tests.page.browsing import QUESTION, greedy_text, open_page, press, send, set_greedy, texts, wait_for_end

# A target that is no slower than its draft model would make the page rest. The cost curve must show the delay too.
SLOW_STEPS = """
import time
from edgespec.models.llamacpp.llama import Llama
from edgespec.schedulers.baselines import Fixed

decode = Llama.decode
Llama.decode = lambda *arguments: (time.sleep(0.1), decode(*arguments))[1]

class Slow(Fixed):
    pass
"""
SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


@pytest.fixture(scope="module")
def slow_daemon(tmp_path_factory):
    policy = tmp_path_factory.mktemp("policy") / "slow.py"
    policy.write_text(SLOW_STEPS)
    flags = ["--http=127.0.0.1:0", "--max-tokens=20", "--drafter", SMALL, "--server-drafting=off", "--policy", policy]
    with serving(*flags) as daemon:
        yield daemon


def test_the_page_drafts_with_consent_and_the_text_is_the_same_whatever_befalls_the_worker(browser, slow_daemon):
    def ask(meanwhile=lambda: None):
        """Returns how much of the reply the page drafted."""
        press(page, "New")
        send(page, QUESTION)
        meanwhile()
        wait_for_end(page)
        expect(texts(page).last).to_have_text(expected)
        return len("".join(page.locator(".text mark.device").all_text_contents()))

    def crash_worker():
        expect(page.locator(".text mark.device").first).to_be_visible()
        page.workers[-1].evaluate("void setTimeout(() => { throw new Error('out of memory') })")

    expected = greedy_text(slow_daemon)
    with open_page(browser, slow_daemon.http.address) as page:
        downloads = []
        page.context.on("request", lambda sent: downloads.append(sent.url) if "draft-model/" in sent.url else None)
        page.get_by_role("switch").check()
        set_greedy(page)
        press(page, "See how")
        expect(page.get_by_role("dialog")).to_contain_text("downloads 144 MB", timeout=90_000)
        assert not downloads
        press(page, "Download")
        expect(page.locator("#drafter-status")).to_contain_text("ready", timeout=90_000)
        assert ask() > len(expected) / 4

        downloads.clear()
        page.reload()
        expect(page.locator("#drafter-status")).to_contain_text("ready")
        assert not downloads
        page.evaluate(SET_HIDDEN, True)
        assert ask() == 0
        page.evaluate(SET_HIDDEN, False)
        assert ask(crash_worker) > 0
        expect(page.locator("#drafter-status")).to_contain_text("out of memory")

        press(page, "Settings")
        page.get_by_label("Draft on this device").uncheck()
        first_piece = "import('./store.js').then(store => store.loadPiece(key))"
        key = json.load(request(slow_daemon.http, "/page/draft-model", method="GET"))["id"] + "/0"
        assert page.evaluate(f"key => {first_piece}.then(Boolean)", key) is False
