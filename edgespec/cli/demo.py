"""Stream a reply from a local daemon and compare no drafting, the server's and a device's."""

import argparse
from typing import TYPE_CHECKING

from edgespec.cli.options import (
    DRAFTER_HELP,
    LINK_HELP,
    PROMPT_HELP,
    SHOW_DEFAULT,
    add_target_argument,
    check_server_extra,
    read_prompt,
    whole,
)
from edgespec.cli.terminal import print_reply, uses_colour
from edgespec.hub import DEFAULT_DRAFTER

if TYPE_CHECKING:
    from edgespec import Totals

_PROMPT = "Write a Python function that checks whether a number is prime, and explain how it works."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", default=_PROMPT, metavar="PROMPT", help=PROMPT_HELP)
    add_target_argument(parser)
    add("--drafter", default=f"{DEFAULT_DRAFTER}+ngram", help=f"{DRAFTER_HELP} {SHOW_DEFAULT}")
    add("--link", default="rtt=20ms", help=f"{LINK_HELP} {SHOW_DEFAULT}")
    add("--max-tokens", type=whole(2, 4096), default=160, metavar="N", help=f"the longest reply {SHOW_DEFAULT}")


def run(arguments: argparse.Namespace) -> None:
    check_server_extra()
    from edgespec.bench.testbed import Testbed, drafter_flags
    from edgespec.wire.link import parse_link

    prompt = read_prompt(arguments.prompt)
    parse_link(arguments.link)  # A mistake in it shows before any download.
    _download_models(arguments)
    with Testbed() as testbed:
        server = testbed.serve(arguments.target, *drafter_flags(arguments.drafter))
        with_device = _reply_with_drafter(server.address, prompt, arguments)
        replies = {"with the device": with_device}
        for title, server_drafts in (("without the device", True), ("with no drafting", False)):
            replies[title] = _plain_reply(server.address, prompt, with_device.seed, arguments, drafted=server_drafts)
    print()
    for title, totals in replies.items():
        print(_describe(title, totals, replies["with no drafting"]))
    comparison = "the same text" if len({totals.text for totals in replies.values()}) == 1 else "different texts"
    print(f"The three replies have {comparison}. They were measured on one server core, over {arguments.link}.")


def _describe(title: str, totals: "Totals", baseline: "Totals") -> str:
    line = f"{title + ':':20}{totals.tokens_per_s:5.1f} tokens/s"
    if totals is baseline or not baseline.tokens_per_s:
        return line
    by_device = totals.sources.count("device") / len(totals.tokens)
    by_server = totals.accepted / len(totals.tokens) - by_device
    speedup = totals.tokens_per_s / baseline.tokens_per_s
    return f"{line}, {speedup:.2f}x; the device drafted {by_device:.0%} of them, and the server {by_server:.0%}"


def _download_models(arguments: argparse.Namespace) -> None:
    from edgespec.draft_models.loading import parse_drafter
    from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull

    if draft_model := parse_drafter(arguments.drafter).gguf:
        pull(draft_model, DRAFTER_QUANT)
    pull(arguments.target, TARGET_QUANT)


def _reply_with_drafter(address: str, prompt: str, arguments: argparse.Namespace) -> "Totals":
    """Prints the reply as it streams in."""
    from edgespec import connect

    with connect(address, drafter=arguments.drafter, link=arguments.link) as client:
        print(f"\n> {prompt}")
        if uses_colour():
            print("(drafted tokens are green)")
        print()
        reply = client.generate(prompt, max_tokens=arguments.max_tokens)
        print_reply(reply)
    return reply.totals


def _plain_reply(address: str, prompt: str, seed: int, arguments: argparse.Namespace, *, drafted: bool) -> "Totals":
    """Generates the same reply for a client that does not draft. The server does if the reply is to be `drafted`."""
    from edgespec import connect

    with connect(address, drafter="none", link=arguments.link) as client:
        reply = client.generate(prompt, max_tokens=arguments.max_tokens, seed=seed, server_lookup=drafted)
        for _ in reply:
            pass
    return reply.totals
