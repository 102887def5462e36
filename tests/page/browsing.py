"""Opens the chat page in Chromium, at a phone's size."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.app.raw_http import request
from tests.app.scripted_engine import serving_http

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUESTION = "Tell me about rivers."
HOSTILE = '<img src=x onerror="window.broken=1"><script>window.broken=1</script> [a](javascript:alert(1)) ![b](x)'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM or os.environ.get("CI")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextmanager
def open_page(browser, address, width=390, **options):
    """Yields the page, and then checks that it had no script error, no outside request and no sideways scrolling."""
    options = {"service_workers": "block", "ignore_https_errors": True} | options
    with browser.new_context(
        viewport={"width": width, "height": 844}, is_mobile=True, has_touch=True, **options
    ) as context:
        urls, errors = [], []
        context.on("request", lambda request: urls.append(request.url))
        context.on("weberror", lambda error: errors.append(error.error))
        page = context.new_page()
        page.goto(address)
        yield page
        assert errors == []
        assert [url for url in urls if not url.startswith(address.partition("#")[0])] == []
        assert page.evaluate("document.documentElement.scrollWidth") == width


@contextmanager
def scripted_page(browser, engine, **options):
    with serving_http(engine) as app, open_page(browser, app.address, **options) as page:
        yield page


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def type_text(page, text):
    page.get_by_label("Message").fill(text)


def send(page, text):
    type_text(page, text)
    press(page, "Send")


def wait_for_end(page, replies=1):
    expect(page.locator('.assistant[aria-busy="false"]')).to_have_count(replies)


def wait_in(page, condition):
    """Unlike a sleep, this lets Playwright deliver the page's events."""
    while not condition():
        page.wait_for_timeout(20)


def texts(page):
    return page.locator("article .text")


def turns(request):
    return [(message.role, message.text) for message in request.prompt.messages]


def set_greedy(page):
    press(page, "Settings")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Let the server read as I type").uncheck()
    press(page, "Close")


def greedy_text(daemon):
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
    return json.load(request(daemon.http, body=body))["choices"][0]["message"]["content"]
