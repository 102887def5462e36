"""The speed of a page that drafts, alone and beside other users, and the tab's memory."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median
from threading import Event

from playwright.sync_api import Browser, Page, expect

from benchmarks.page.chromium import largest_tab_bytes, open_page
from benchmarks.serving.long import STORY
from benchmarks.serving.streams import LINK, MAX_TOKENS
from edgespec.bench.cases import at_each_temperature
from edgespec.bench.processes import ServerProcess
from edgespec.bench.runs import BenchRun, Case
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import describe_ratios, take_turns, time_http_reply, time_reply
from edgespec.hub import DEFAULT_TARGET
from edgespec.sim.prompts import TaskPrompt

PROMPTS = 6
NO_DRAFTER = "no drafter"
PLAIN_CLIENT = "a plain client, the server drafts"
BOTH_DRAFT = "the page and the server draft"
USER_COUNTS = (4, 8)
# This sends a message as the Send button does, but with a given seed, and returns the reply's figures.
ASK = """async ([text, seed, temperature]) => {
    const [{ Chat }, { composeReply }] = await Promise.all([import("./chat.js"), import("./reply.js")]);
    const chat = await Chat.open(sessionStorage.getItem("chat"));
    const question = chat.compose("", { role: "user", pieces: [[text, false]] });
    const reply = { ...composeReply(chat, question), seed };
    chat.update({ temperature }, [question, reply]);
    await new Promise((resolve) => chat.addEventListener("change", () => reply.state === "running" || resolve()));
    return reply.figures;
}"""


def time_page_reply(page: Page, case: Case) -> BenchRun:
    figures = page.evaluate(ASK, [case.text, case.seed, case.temperature])
    # The page must have finished with the reply before the next contender starts.
    page.get_by_role("button", name="New").click()
    expect(page.get_by_label("Message")).to_be_enabled()
    return BenchRun(figures["tokens"], figures["tokens_per_s"], figures["accepted"], figures["uplink_bytes"])


@contextmanager
def other_users(server: ServerProcess, count: int) -> Iterator[None]:
    """Plain clients ask for one story after another, for the length of the block."""
    done = Event()

    def keep_asking(user: int) -> None:
        while not done.is_set():
            time_http_reply(server.http_url, STORY._replace(seed=user, max_tokens=MAX_TOKENS - user))

    with ThreadPoolExecutor(count) as pool:
        asking = pool.map(keep_asking, range(count))
        try:
            yield
        finally:
            done.set()
        list(asking)


def run(testbed: Testbed, browser: Browser, prompts: Sequence[TaskPrompt]) -> None:
    drafting = testbed.serve(DEFAULT_TARGET, f"--max-tokens={MAX_TOKENS}")
    not_drafting = testbed.serve(DEFAULT_TARGET, f"--max-tokens={MAX_TOKENS}", "--server-drafting=off")
    contenders = {
        NO_DRAFTER: partial(time_reply, testbed.connect(not_drafting, "none", LINK), server_lookup=False),
        "the page drafts": partial(time_page_reply, open_page(browser, not_drafting, drafts=True)),
        PLAIN_CLIENT: partial(time_http_reply, drafting.http_url),
        BOTH_DRAFT: partial(time_page_reply, open_page(browser, drafting, drafts=True)),
    }
    cases = at_each_temperature(prompts[:PROMPTS], MAX_TOKENS)
    results = take_turns(contenders, cases)

    rows = []
    for name, runs in results.items():
        ratios = [describe_ratios(runs, results[baseline]) for baseline in (NO_DRAFTER, PLAIN_CLIENT)]
        rows.append([name, f"{median(run.tokens_per_s for run in runs):.1f}", *ratios])
    # One core cannot draft for several pages, so the other users are plain clients.
    for count in USER_COUNTS:
        with other_users(drafting, count - 1):
            loaded = take_turns({name: contenders[name] for name in (PLAIN_CLIENT, BOTH_DRAFT)}, cases)
        speed = median(run.tokens_per_s for run in loaded[BOTH_DRAFT])
        ratio = describe_ratios(loaded[BOTH_DRAFT], loaded[PLAIN_CLIENT])
        rows.append([f"the same, as one of {count} users", f"{speed:.1f}", "", ratio])
    print_table(("", "tokens/s", "against no drafter (range)", "against a plain client (range)"), rows)
    print(f"\nThe larger tab's peak resident size was {largest_tab_bytes() / 1e6:.0f} MB.")
