"""The wait for the first token after a paste of 1,000 tokens, and what its prefill costs another user."""

import time
from collections.abc import Sequence
from statistics import median, quantiles

from playwright.sync_api import Browser, Page, expect

from benchmarks.page.chromium import open_page
from benchmarks.serving.long import STORY, make_documents
from benchmarks.serving.streams import MAX_TOKENS
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import time_http_reply, time_reply
from edgespec.hub import DEFAULT_TARGET
from edgespec.sim.prompts import TaskPrompt

# The other user asks once before each paste, and once while it is being prefilled.
PASTES = 15
PAUSE_MS = 1500
TIME_FIRST_TOKEN = """() => new Promise((resolve) => {
    const sentAt = performance.now();
    const check = () => document.querySelector(".assistant .text")?.textContent && resolve(performance.now() - sentAt);
    new MutationObserver(check).observe(document.querySelector("main"), { subtree: true, childList: true });
    document.querySelector("#send").click();
})"""


def paste(page: Page, text: str) -> None:
    page.get_by_role("button", name="New").click()
    page.get_by_label("Message").fill(text)


def first_token_s(page: Page) -> float:
    """Presses Send, and times the first text on the page."""
    waited_ms = page.evaluate(TIME_FIRST_TOKEN)
    expect(page.locator('.assistant[aria-busy="false"]')).to_be_visible()
    page.get_by_role("button", name="New").click()
    return waited_ms / 1000


def run(testbed: Testbed, browser: Browser, prompts: Sequence[TaskPrompt]) -> None:
    server = testbed.serve(DEFAULT_TARGET, f"--max-tokens={MAX_TOKENS}", cache_tokens=8192)
    page = open_page(browser, server, drafts=False)
    other = testbed.connect(server, "none", None)
    time_http_reply(server.http_url, STORY)

    def others_reply_s() -> float:
        page.wait_for_timeout(PAUSE_MS)
        began_at = time.monotonic()
        time_reply(other, STORY)
        return time.monotonic() - began_at

    others_reply_s()
    document, *_ = make_documents(prompts)
    waits_s = []
    slowdowns = []
    # Its first word makes each text new to the prefix cache.
    for number in range(PASTES):
        alone_s = others_reply_s()
        with page.expect_response("**/v1/chat/completions"):
            paste(page, f"{number}. {document}")
            slowdowns.append(others_reply_s() / alone_s)
        waits_s.append(first_token_s(page))
    paste(page, f"Summarize: {document}")
    cold_s = first_token_s(page)
    step_s = 1 / time_reply(other, STORY, server_lookup=False).tokens_per_s
    lower, middle, upper = quantiles(slowdowns)

    rows = [
        ["first token, sent at once", f"{cold_s:.2f} s"],
        ["first token, sent after the prefill", f"{median(waits_s):.2f} s, or {median(waits_s) / step_s:.1f} steps"],
        [
            "another user's whole reply, against its time alone (quartiles)",
            f"{middle:.3f}x ({lower:.3f} to {upper:.3f})",
        ],
    ]
    print_table(("measure", "result"), rows)
