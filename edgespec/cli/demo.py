"""Start a daemon and a device over a shaped link, stream a reply, and compare its speed with and without drafts."""

import argparse

from edgespec.bench.machine import pin
from edgespec.bench.processes import daemon
from edgespec.cli.generate import coloured, show
from edgespec.cli.options import DRAFTER_HELP, LINK_HELP, MODEL_HELP, PROMPT_HELP, cores, read_prompt, whole
from edgespec.core.errors import needs_extra
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_TARGET

_PROMPT = "Write a Python function that checks whether a number is prime, and explain how it works."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", nargs="?", default=_PROMPT, metavar="PROMPT", help=PROMPT_HELP)
    add("--target", default=DEFAULT_TARGET, metavar="MODEL", help=f"{MODEL_HELP} (default: %(default)s)")
    add("--drafter", default=f"{DEFAULT_DRAFTER}+ngram", help=f"{DRAFTER_HELP} (default: %(default)s)")
    add("--link", default="rtt=20ms", help=f"{LINK_HELP} (default: %(default)s)")
    add("--max-tokens", type=whole(2, 4096), default=160, metavar="N", help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    with needs_extra("server"):
        import grpc  # noqa: F401
        import llama_cpp  # noqa: F401
    from edgespec import connect
    from edgespec.draft_models.loading import parse_drafter
    from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull
    from edgespec.wire.link import parse_link

    prompt = read_prompt(arguments.prompt)
    parse_link(arguments.link)
    if model := parse_drafter(arguments.drafter).gguf:
        pull(model, DRAFTER_QUANT)
    pull(arguments.target, TARGET_QUANT)
    # As in the benchmark, the server has one core, and the device, which stands for a phone, another.
    with daemon(arguments.target, cores()[:1], "--cache-tokens=4096") as (address, _):
        pin(cores()[-1:])
        with connect(address, drafter=arguments.drafter, link=arguments.link) as client:
            print(f"\n> {prompt}\n" + "(drafted tokens are green)\n" * coloured())
            reply = client.generate(prompt, max_tokens=arguments.max_tokens)
            show(reply)
        drafted = reply.totals
        share = drafted.accepted / len(drafted.tokens)
        print(f"\nwith the device:    {drafted.tokens_per_s:5.1f} tokens/s, {share:.0%} of them drafted", flush=True)
        with connect(address, drafter="none", link=arguments.link) as client:
            reply = client.generate(prompt, max_tokens=arguments.max_tokens, seed=drafted.seed)
            same = "".join(chunk.text for chunk in reply) == drafted.text
        alone = reply.totals.tokens_per_s
    print(f"without the device: {alone:5.1f} tokens/s, {'the same' if same else 'another'} text")
    if alone:
        print(f"{drafted.tokens_per_s / alone:.2f}x, measured on one server core over {arguments.link}")
