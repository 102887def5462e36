"""The flags, argument types and help texts that several commands share."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

from edgespec.bench.machine import cores, threads_for
from edgespec.config.units import SECONDS, WATTS, parse_quantity
from edgespec.core.errors import UsageError, needs_extra
from edgespec.draft_models.kinds import KINDS
from edgespec.hub import DEFAULT_DRAFTER, DEFAULT_IMAGE_SHARE, DEFAULT_TARGET
from edgespec.wire.address import DEFAULT_ADDRESS

SHOW_DEFAULT = "(default: %(default)s)"
MODEL_HELP = "a GGUF file, or owner/repo[:QUANT] on Hugging Face"
DRAFTER_HELP = (
    f"a draft model ({', '.join(kind.usage for kind in KINDS)}), to which +ngram adds n-gram lookup; "
    "auto for the one that the server recommends; ngram for lookup alone; or none"
)
LINK_HELP = (
    "emulate a network link: a preset (wifi, 5g, lte, 3g, satellite) or settings such as rtt=20ms,loss=1%%,up=5mbit"
)
BROKER_HELP = "an MQTT broker, as mqtt[s]://[USER:PASSWORD@]HOST[:PORT]"
# The names are spelt out because the registry imports NumPy, which would slow down --help. A test compares them.
POLICY_HELP = "joint, multi-spin, multi-spin-uniform, gelato, fixed, server-only, device-only, or a FILE.py"
PROMPTS_HELP = "JSON lines with `turns` (as in Spec-Bench), `question` or `prompt` (default: a dozen built-in prompts)"
PROMPT_HELP = "one user message, or - to read it from standard input"

# More digits than any limit has. Python refuses to convert a number with thousands of them.
_MAX_DIGITS = 29
# The flags whose values pass unchanged to `connect`, as options of the same names.
_CLIENT_OPTIONS = (
    "drafter",
    "link",
    "threads",
    "profile",
    "weight",
    "group",
    "offline",
    "broker",
    "memory",
    "image_share",
)


def whole(lowest: int, highest: int) -> Callable[[str], int]:
    """Returns an argument type for whole numbers from `lowest` to `highest`."""

    def parse(text: str) -> int:
        is_number = text.isascii() and text.isdigit() and len(text) <= _MAX_DIGITS
        if not (is_number and lowest <= int(text) <= highest):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")
        return int(text)

    return parse


def checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Returns an argument type that keeps the text, if it is empty or `parse` raises no UsageError for it.

    A mistake is then found while the flags are parsed, when its file or its variable is still known.
    """

    def check(text: str) -> str:
        try:
            if text:
                parse(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return check


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key.strip(), value.strip()


def add_subcommand(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]",
    name: str,
    action: Callable[[argparse.Namespace], None],
) -> argparse.ArgumentParser:
    """Adds a subcommand that sets `arguments.action`. The action's docstring is its help text."""
    command = commands.add_parser(name, help=action.__doc__, description=action.__doc__, allow_abbrev=False)
    command.set_defaults(action=action)
    return command


def add_assignments(parser: argparse.ArgumentParser, flag: str, help_text: str, metavar: str = "KEY=VALUE") -> None:
    """Adds a flag that may be repeated. Its value is a list of (key, value) pairs."""
    parser.add_argument(flag, type=_assignment, action="append", default=[], metavar=metavar, help=help_text)


def add_target_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", default=DEFAULT_TARGET, metavar="MODEL", help=f"the target model: {MODEL_HELP} {SHOW_DEFAULT}"
    )


def add_draft_model_argument(parser: argparse.ArgumentParser) -> None:
    """Adds --drafter to a command that takes only a GGUF model for it."""
    parser.add_argument("--drafter", default=DEFAULT_DRAFTER, metavar="MODEL", help=f"the draft model {SHOW_DEFAULT}")


def add_client_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags of a command that acts as a device. `client_options` reads them."""
    add = parser.add_argument
    add(
        "--server",
        default=os.environ.get("EDGESPEC_SERVER") or DEFAULT_ADDRESS,
        metavar="HOST:PORT|URL",
        help=f"the daemon, or several with commas between them (default: {DEFAULT_ADDRESS})",
    )
    add(
        "--broker", default=os.environ.get("EDGESPEC_BROKER"), metavar="URL", help=f"find servers through {BROKER_HELP}"
    )
    add("--drafter", default="ngram", help=f"{DRAFTER_HELP} {SHOW_DEFAULT}")
    add_assignments(
        parser,
        "--drafter-lora",
        "the draft model's own LoRA adapter, for replies that use the server's adapter NAME; may be repeated",
        metavar="NAME=PATH",
    )
    add(
        "--image-share",
        type=float,
        default=DEFAULT_IMAGE_SHARE,
        metavar="X",
        help=f"the share of an image's tokens that a vision model as the drafter sees, from 0 to 1 {SHOW_DEFAULT}",
    )
    add("--memory", metavar="FILE", help="save replies in this file, and let n-gram lookup draft from all its text")
    add("--link", help=LINK_HELP)
    add("--threads", type=whole(1, 256), default=1, metavar="N", help=f"threads for the draft model {SHOW_DEFAULT}")
    add(
        "--profile", metavar="NAME|FILE", help="a profile of the device's power draw (default with a budget: zen5-135m)"
    )
    add("--power-budget", metavar="POWER", help="the mean power that the server should keep this device to, such as 2W")
    add("--weight", type=float, default=1.0, metavar="X", help="this device's weight in scheduling (default: 1)")
    add("--group", metavar="NAME", help="the group that the server's policy sees this device in")
    add("--retry", default="60s", metavar="TIME", help=f"how long to retry after losing the server {SHOW_DEFAULT}")
    add("--offline", action="store_true", help="with no server, let the draft model reply alone, and mark it as such")


def comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def client_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the keyword arguments for `connect`."""
    options = {name: getattr(arguments, name) for name in _CLIENT_OPTIONS}
    options["drafter_loras"] = dict(arguments.drafter_lora)
    options["retry_s"] = parse_quantity("--retry", arguments.retry, SECONDS, "0s", "1440min")
    if arguments.power_budget is not None:
        options["power_budget_w"] = parse_quantity("--power-budget", arguments.power_budget, WATTS, "1mW", "1000W")
    return options


def default_threads() -> int:
    return threads_for(cores())


def check_server_extra() -> None:
    """Lets a command that starts a daemon as a child process fail at once, if the daemon's packages are missing."""
    with needs_extra("server"):
        import grpc  # noqa: F401
        import llama_cpp  # noqa: F401


def read_prompt(argument: str) -> str:
    from edgespec.core.prompt import utf8_size

    # An argument in another encoding is refused here, because a request would replace its characters.
    utf8_size("the prompt", argument)
    prompt = _read_standard_input() if argument == "-" else argument
    if not prompt.strip():
        raise UsageError("the prompt is empty; give some text")
    return prompt


def _read_standard_input() -> str:
    from edgespec.config.files import decode_text
    from edgespec.core.prompt import MAX_PROMPT_BYTES

    # UTF-16 takes up to twice the bytes of UTF-8, after a byte order mark of two.
    max_bytes = 2 * MAX_PROMPT_BYTES + 2
    data = sys.stdin.buffer.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise UsageError(f"the prompt is over the limit of {MAX_PROMPT_BYTES} bytes; shorten it")
    return decode_text(data, "standard input").removesuffix("\n")
