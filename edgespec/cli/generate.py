"""Act as a device: stream one reply from a daemon, drafting for it."""

import argparse
import json
import os
import re
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from edgespec.cli.options import PROMPT_HELP, add_client_arguments, client_options, read_prompt

if TYPE_CHECKING:
    from edgespec import Reply

_RULES = ("rejection", "block", "coupled", "margin", "wisv", "wisv-full")
# A model's text must not be able to drive the terminal.
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help=PROMPT_HELP)
    add_client_arguments(parser)
    add("--upload-top-k", type=int, default=32, metavar="N", help="weights with each lockstep token (default: 32)")
    add("--json", action="store_true", help="print one JSON object at the end, and no text as it comes")
    add = parser.add_argument_group("the reply's settings").add_argument
    add("--mode", choices=("stream", "lockstep"), help="default: stream")
    add("--rule", choices=_RULES, help="for lockstep; the last three are lossy (default: rejection)")
    add("--no-server-lookup", dest="server_lookup", action="store_false", help="the server adds no hints of its own")
    add("--seed", type=int, metavar="N", help="default: a random one")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: 0.7)")
    add("--top-k", type=int, metavar="N")
    add("--top-p", type=float, metavar="P")
    add("--min-p", type=float, metavar="P")
    add("--repetition-penalty", type=float, metavar="X")
    add("--frequency-penalty", type=float, metavar="X")
    add("--presence-penalty", type=float, metavar="X")
    add("--max-tokens", type=int, metavar="N", help="default: until the context is full")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--logprobs", type=int, metavar="N", help="add log-probabilities to the JSON, with N alternatives each")


def run(arguments: argparse.Namespace) -> None:
    from edgespec import UsageError, connect
    from edgespec.core.messages import LOSSY_RULES
    from edgespec.core.reply_settings import Settings, make_request

    if arguments.logprobs is not None and not arguments.json:
        raise UsageError("log-probabilities are printed only as JSON; add --json")
    prompt = read_prompt(arguments.prompt)
    settings: dict[str, Any] = {name: getattr(arguments, name, None) for name in Settings.__annotations__}
    make_request(prompt, settings)  # A mistake shows before the drafter is fetched.
    with connect(arguments.server, upload_top_k=arguments.upload_top_k, **client_options(arguments)) as client:
        reply = client.generate(prompt, **settings)
        if not arguments.json:
            show(reply)
            if arguments.rule in LOSSY_RULES:
                relaxed, tokens = reply.totals.relaxed, len(reply.totals.tokens)
                print(f"edgespec: {relaxed} of {tokens} tokens were relaxed: the target picked others", file=sys.stderr)
            return
        logprobs = [
            {"token": chosen.token, "logprob": chosen.logprob, "top": [[each.token, each.logprob] for each in top]}
            for chunk in reply
            for chosen, top in chunk.logprobs
        ]
        print(json.dumps(asdict(reply.totals) | ({} if arguments.logprobs is None else {"logprobs": logprobs})))


def coloured() -> bool:
    return not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))


def show(reply: "Reply") -> None:
    """Prints a reply as it comes. On a terminal, drafted tokens are green."""
    for chunk in reply:
        drafted, rest = chunk.accepted_text, chunk.text[len(chunk.accepted_text) :]
        if sys.stdout.isatty():
            drafted, rest = (_TERMINAL_CONTROLS.sub("", text) for text in (drafted, rest))
        print(f"\x1b[32m{drafted}\x1b[0m" if drafted and coloured() else drafted, rest, sep="", end="", flush=True)
    print()
