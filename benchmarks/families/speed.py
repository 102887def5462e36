"""One user's speed on a real daemon with each draft model, against the same daemon with none."""

from contextlib import closing
from functools import partial
from statistics import geometric_mean

from benchmarks.families.acceptance import is_chat_model
from edgespec.bench.runs import Case
from edgespec.bench.tables import print_table
from edgespec.bench.testbed import Testbed
from edgespec.bench.timing import TEMPERATURES, start_reply, take_turns
from edgespec.core.engine import Totals
from edgespec.device.sync import Client
from edgespec.hub.pull import TARGET_QUANT, pull
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer

COLUMNS = ("Drafter", "Tokens/s", "Against none (lowest)", "Tokens drafted by it", "Device busy", "Same text")
LINK = "rtt=20ms"
NONE = "none"


def report_device(target: str, drafters: list[str], texts: list[str], max_tokens: int) -> None:
    """The daemon has one core and its prompt lookup, and the device has another core."""
    with Testbed() as testbed:
        server = testbed.serve(target, "--server-drafting=off")
        clients = {name: testbed.connect(server, name, LINK) for name in (NONE, *drafters)}
        compare(target, clients, texts, max_tokens, source="device")


def report_server(target: str, drafters: list[str], texts: list[str], max_tokens: int) -> None:
    """Each daemon has all cores, and its client does not draft."""
    with Testbed(all_cores=True) as testbed:
        flags = {NONE: "--server-drafting=off"} | {name: f"--drafter={name}" for name in drafters}
        clients = {name: testbed.connect(testbed.serve(target, flag), NONE, None) for name, flag in flags.items()}
        compare(target, clients, texts, max_tokens, source="server_model")


def compare(target: str, clients: dict[str, Client], texts: list[str], max_tokens: int, source: str) -> None:
    with closing(Llama(pull(target, TARGET_QUANT), cache_tokens=16, sequences=1, batch_rows=1, threads=1)) as llama:
        raw = not is_chat_model(read_tokenizer(llama))

    def whole_reply(client: Client, case: Case) -> Totals:
        reply = start_reply(client, case, raw=raw)
        list(reply)
        return reply.totals

    cases = [Case(text, seed, TEMPERATURES[seed % 2], max_tokens) for seed, text in enumerate(texts)]
    contenders = {name: partial(whole_reply, client) for name, client in clients.items()}
    replies = take_turns(contenders, cases, on_result=lambda *_: None)
    print_table(COLUMNS, (summarize(name, replies[name], replies[NONE], source) for name in clients))


def summarize(name: str, replies: list[Totals], plain_replies: list[Totals], source: str) -> list[str]:
    pairs = list(zip(replies, plain_replies, strict=True))
    # A reply that comes in one commit has no speed.
    timed = [(reply, plain) for reply, plain in pairs if reply.tokens_per_s and plain.tokens_per_s]
    ratios = [reply.tokens_per_s / plain.tokens_per_s for reply, plain in timed]
    sources = [each for reply in replies for each in reply.sources]
    seconds = sum(
        reply.ttft_s + (len(reply.tokens) - reply.first_commit_tokens) / reply.tokens_per_s for reply, _ in timed
    )
    return [
        f"`{name}`",
        f"{geometric_mean(reply.tokens_per_s for reply, _ in timed):.1f}",
        f"{geometric_mean(ratios):.2f}x ({min(ratios):.2f})",
        f"{sources.count(source) / len(sources):.0%}",
        f"{sum(reply.drafter_busy_s for reply, _ in timed) / seconds:.0%}",
        f"{sum(reply.tokens == plain.tokens for reply, plain in pairs)} of {len(pairs)}",
    ]
