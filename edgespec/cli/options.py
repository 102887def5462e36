"""What several commands' arguments have in common."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from edgespec.bench.machine import cores as cores
from edgespec.config.units import SECONDS, WATTS, parse_quantity
from edgespec.core.errors import UsageError
from edgespec.wire.address import DEFAULT_ADDRESS

LINK_HELP = "shape the link: a preset (wifi, 5g, lte, 3g, satellite) or settings such as rtt=20ms,loss=1%%,up=5mbit"
DRAFTER_HELP = "MODEL, onnx:MODEL, qnn:MODEL, a llama-server's URL, each with +ngram or not; auto, ngram or none"
BROKER_HELP = "an MQTT broker, as mqtt[s]://[USER:PASSWORD@]HOST[:PORT]"
MODEL_HELP = "a GGUF file, or owner/repo[:QUANT] on Hugging Face"
POLICY_HELP = "joint, multi-spin, multi-spin-uniform, gelato, fixed, server-only, device-only, or a FILE.py"
PROMPTS_HELP = "JSON lines with `turns` (as in Spec-Bench), `question` or `prompt` (default: a dozen built in)"
PROMPT_HELP = "one user message, or - for standard input"


def whole(lowest: int, highest: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and len(text) < 30 and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def add_client_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    server, broker = os.environ.get("EDGESPEC_SERVER") or DEFAULT_ADDRESS, os.environ.get("EDGESPEC_BROKER")
    add(
        "--server",
        default=server,
        metavar="HOST:PORT|URL",
        help=f"or several, with commas (default: {DEFAULT_ADDRESS})",
    )
    add("--broker", default=broker, metavar="URL", help=f"find servers through {BROKER_HELP}")
    add("--drafter", default="ngram", help=f"{DRAFTER_HELP} (default: %(default)s)")
    add("--memory", metavar="FILE", help="keep replies in this file, and let ngram draw on all that it holds")
    add("--link", help=LINK_HELP)
    add("--threads", type=whole(1, 256), default=1, metavar="N", help="for the drafter (default: 1)")
    add("--profile", metavar="NAME|FILE", help="the device's power draw (default with a budget: zen5-135m)")
    add("--power-budget", metavar="POWER", help="the mean power for the server's policy to keep it to, such as 2W")
    add("--weight", type=float, default=1.0, metavar="X", help="how much the policy values its tokens (default: 1)")
    add("--retry", default="60s", metavar="TIME", help="how long to try after a break (default: %(default)s)")
    add("--offline", action="store_true", help="let the drafter answer alone, marked so, while no server does")


def add_security_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--credentials", type=Path, metavar="DIR", help="serve TLS, and take the tokens that `edgespec pair` made there"
    )
    add("--insecure", action=argparse.BooleanOptionalAction, help="listen beyond loopback with no TLS and no tokens")


def client_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options = {
        name: getattr(arguments, name)
        for name in ("drafter", "link", "threads", "profile", "weight", "offline", "broker", "memory")
    }
    options["retry_s"] = parse_quantity("--retry", arguments.retry, SECONDS, "0s", "1440min")
    if arguments.power_budget is not None:
        options["power_budget_w"] = parse_quantity("--power-budget", arguments.power_budget, WATTS, "1mW", "1000W")
    return options


def read_prompt(argument: str) -> str:
    from edgespec.config.files import decode_text
    from edgespec.core.prompt import MAX_PROMPT_BYTES

    if argument == "-":
        # UTF-16 takes up to twice the bytes.
        data = sys.stdin.buffer.read(2 * MAX_PROMPT_BYTES + 3)
        if len(data) > 2 * MAX_PROMPT_BYTES + 2:
            raise UsageError(f"the prompt is over the limit of {MAX_PROMPT_BYTES} bytes; shorten it")
        argument = decode_text(data, "standard input").removesuffix("\n")
    if not argument.strip():
        raise UsageError("the prompt is empty; give some text")
    return argument


def assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key.strip(), value.strip()
