"""Stream a reply from a local daemon over an emulated link, and compare its speed with and without drafting."""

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
    from edgespec.bench.testbed import Testbed
    from edgespec.wire.link import parse_link

    prompt = read_prompt(arguments.prompt)
    parse_link(arguments.link)  # A mistake in it shows before any download.
    _download_models(arguments)
    with Testbed() as testbed:
        server = testbed.serve(arguments.target)
        drafted = _reply_with_drafter(server.address, prompt, arguments)
        plain = _reply_without_drafter(server.address, prompt, drafted.seed, arguments)
    comparison = "the same text" if plain.text == drafted.text else "another text"
    print(f"without the device: {plain.tokens_per_s:5.1f} tokens/s, {comparison}")
    if plain.tokens_per_s:
        print(f"{drafted.tokens_per_s / plain.tokens_per_s:.2f}x, measured on one server core over {arguments.link}")


def _download_models(arguments: argparse.Namespace) -> None:
    from edgespec.draft_models.loading import parse_drafter
    from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull

    if draft_model := parse_drafter(arguments.drafter).gguf:
        pull(draft_model, DRAFTER_QUANT)
    pull(arguments.target, TARGET_QUANT)


def _reply_with_drafter(address: str, prompt: str, arguments: argparse.Namespace) -> "Totals":
    """Prints the reply as it streams in, and then its speed."""
    from edgespec import connect

    with connect(address, drafter=arguments.drafter, link=arguments.link) as client:
        print(f"\n> {prompt}")
        if uses_colour():
            print("(drafted tokens are green)")
        print()
        reply = client.generate(prompt, max_tokens=arguments.max_tokens)
        print_reply(reply)
    totals = reply.totals
    drafted_share = totals.accepted / len(totals.tokens)
    print(f"\nwith the device:    {totals.tokens_per_s:5.1f} tokens/s, {drafted_share:.0%} of them drafted", flush=True)
    return totals


def _reply_without_drafter(address: str, prompt: str, seed: int, arguments: argparse.Namespace) -> "Totals":
    from edgespec import connect

    with connect(address, drafter="none", link=arguments.link) as client:
        reply = client.generate(prompt, max_tokens=arguments.max_tokens, seed=seed)
        for _ in reply:
            pass
    return reply.totals
