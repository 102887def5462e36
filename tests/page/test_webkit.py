"""The page in WebKitGTK, which is the nearest thing to Safari that Linux has."""

import json
import os
import shutil
import signal
import subprocess
import urllib.request
from contextlib import suppress

import pytest

from tests.app.raw_http import wait_until
from tests.conftest import DIRECT
from tests.page import test_drafting
from tests.page.browsing import QUESTION, greedy_text
from tests.server.fleet import free_address

slow_daemon = test_drafting.slow_daemon
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(
        not (shutil.which("WebKitWebDriver") and shutil.which("xvfb-run")),
        reason="it needs Debian's webkit2gtk-driver, xvfb and xauth",
    ),
]


@pytest.fixture
def webkit():
    """Yields a function that sends a WebDriver command."""
    address = free_address()

    def call(path, body=None):
        with DIRECT.open(
            urllib.request.Request(f"http://{address}{path}", body and json.dumps(body).encode())
        ) as answer:
            return json.load(answer)["value"]

    def is_up():
        with suppress(OSError):
            return call("/status")

    command = ["xvfb-run", "--auto-servernum", "WebKitWebDriver", f"--port={address.partition(':')[2]}"]
    with subprocess.Popen(command, start_new_session=True) as driver:
        try:
            wait_until(is_up)
            session = call("/session", {"capabilities": {}})["sessionId"]
            yield lambda name, **body: call(f"/session/{session}/{name}", body)
        finally:
            os.killpg(driver.pid, signal.SIGTERM)


def test_it_chats_drafts_and_keeps_the_chat(webkit, slow_daemon):
    def run(script):
        return webkit("execute/sync", script=f"const $ = (it) => document.querySelector(it); return {script}", args=[])

    def click(selector):
        wait_until(lambda: run(f"$('{selector}')?.matches(':enabled') && $('{selector}').getClientRects().length"))
        run(f"$('{selector}').click()")

    def set_value(selector, value):
        run(f"($('{selector}').value = {json.dumps(value)}, $('{selector}').dispatchEvent(new Event('input')))")

    def is_reply_shown():
        return run("""Boolean($('.assistant[aria-busy="false"] .text p') && !$('.plain'))""")

    webkit("url", url=slow_daemon.http.address)
    for selector in ("#accept-offer", "#agree", "#details", "#open-settings"):
        click(selector)
    set_value("#temperature", 0)
    click("#settings button")
    wait_until(lambda: "ready" in run("$('#drafter-status').textContent"))
    set_value("#text", QUESTION)
    click("#send")
    wait_until(is_reply_shown)
    webkit("url", url=slow_daemon.http.address)
    wait_until(is_reply_shown)
    assert run("$('.assistant .text').textContent") == greedy_text(slow_daemon)
    assert run("document.querySelectorAll('.text mark.device').length") > 0
