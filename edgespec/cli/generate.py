"""Stream one reply from a daemon, while this device drafts tokens for it."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgespec.cli.options import PROMPT_HELP, SHOW_DEFAULT, add_client_arguments, client_options, read_prompt
from edgespec.cli.terminal import print_reply
from edgespec.core.errors import UsageError

if TYPE_CHECKING:
    from edgespec import Reply

# These are spelt out because core/messages.py imports NumPy, which would slow down --help. A test compares them.
_RULES = ("rejection", "block", "coupled", "margin", "wisv", "wisv-full")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", metavar="PROMPT", help=PROMPT_HELP)
    add(
        "--image",
        dest="images",
        type=Path,
        action="append",
        metavar="FILE",
        help="a photo to ask about; may be repeated",
    )
    add_client_arguments(parser)
    add(
        "--upload-top-k",
        type=int,
        default=32,
        metavar="N",
        help=f"in lockstep, send this many draft probabilities with each token {SHOW_DEFAULT}",
    )
    add("--json", action="store_true", help="print one JSON object at the end, in place of the streamed text")

    add = parser.add_argument_group("the reply's settings").add_argument
    add(
        "--mode",
        choices=("stream", "lockstep"),
        help="stream drafts while the server decodes, and in lockstep the two take turns (default: stream)",
    )
    add("--rule", choices=_RULES, help="lockstep's acceptance rule; the last three are lossy (default: rejection)")
    add("--no-server-lookup", dest="server_lookup", action="store_false", help="stop the server from drafting")
    add("--lora", metavar="NAME", help="answer with this LoRA adapter of the server's")
    add("--seed", type=int, metavar="N", help="the sampling seed (default: a random one)")
    add("--temperature", type=float, metavar="T", help="0 is greedy decoding (default: 0.7)")
    add("--top-k", type=int, metavar="N", help="sample from the N likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens whose probabilities add up to P")
    add("--min-p", type=float, metavar="P", help="sample from the tokens at least P times as likely as the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="scale down the logits of repeated tokens; 1 is none")
    add("--frequency-penalty", type=float, metavar="X", help="lower a token's logit by X for each time it has appeared")
    add("--presence-penalty", type=float, metavar="X", help="lower a token's logit by X once it has appeared")
    add("--max-tokens", type=int, metavar="N", help="the longest reply (default: until the context is full)")
    add("--stop", action="append", metavar="TEXT", help="end the reply before this text; may be repeated")
    add("--logprobs", type=int, metavar="N", help="add log-probabilities to the JSON, with N alternatives a token")


def run(arguments: argparse.Namespace) -> None:
    from edgespec import connect
    from edgespec.core.content import read_image
    from edgespec.core.messages import LOSSY_RULES
    from edgespec.core.reply_settings import Settings, make_request

    if arguments.logprobs is not None and not arguments.json:
        raise UsageError("log-probabilities are printed only as JSON; add --json")
    prompt = read_prompt(arguments.prompt)
    settings: dict[str, Any] = {name: getattr(arguments, name, None) for name in Settings.__annotations__}
    # A file may be a pipe, which can be read only once.
    settings["images"] = [read_image(path).data for path in arguments.images or ()]
    make_request(prompt, settings)  # A mistake in them shows before the draft model is downloaded.
    with connect(arguments.server, upload_top_k=arguments.upload_top_k, **client_options(arguments)) as client:
        reply = client.generate(prompt, **settings)
        if arguments.json:
            _print_json(reply, with_logprobs=arguments.logprobs is not None)
            return
        print_reply(reply)
        if arguments.rule in LOSSY_RULES:
            count = f"{reply.totals.relaxed} of {len(reply.totals.tokens)}"
            print(f"edgespec: {count} tokens were relaxed: the target picked others", file=sys.stderr)


def _print_json(reply: "Reply", *, with_logprobs: bool) -> None:
    logprobs = []
    for chunk in reply:
        for chosen, alternatives in chunk.logprobs:
            top = [[alternative.token, alternative.logprob] for alternative in alternatives]
            logprobs.append({"token": chosen.token, "logprob": chosen.logprob, "top": top})
    output = asdict(reply.totals)
    if with_logprobs:
        output["logprobs"] = logprobs
    print(json.dumps(output))
