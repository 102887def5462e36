"""Run the daemon, which decodes with the target model and verifies the tokens that devices draft."""

import argparse
import logging
import math
import re
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from edgespec.bench.processes import READY
from edgespec.cli.options import (
    BROKER_HELP,
    MODEL_HELP,
    POLICY_HELP,
    SHOW_DEFAULT,
    add_assignments,
    checked_by,
    default_threads,
    whole,
)
from edgespec.cli.service import add_service_arguments, describe_pairing, drain_seconds, http_server, make_credentials
from edgespec.config.paths import user_path
from edgespec.config.units import BITS_PER_SECOND, parse_quantity
from edgespec.core.errors import UsageError, needs_extra
from edgespec.hub import DEFAULT_IMAGE_TOKENS
from edgespec.wire.address import DEFAULT_ADDRESS, WILDCARD_HOSTS, format_address, is_loopback, parse_address

if TYPE_CHECKING:
    from edgespec.app.http_server import HttpServer
    from edgespec.core.interfaces import TimedDrafter
    from edgespec.credentials.folder import Credentials
    from edgespec.schedulers.policy import Policy
    from edgespec.server.daemon import NetworkSettings
    from edgespec.server.startup import LoadedTarget, TargetSettings
    from edgespec.verifier.lossy import Head

_MAX_ALIAS_LENGTH = 256
_MAX_LORAS = 32
_LORA_NAME = re.compile(r"[\w./-]{1,64}", re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="a TOML file with these flags as keys; EDGESPEC_FLAG variables override it, and flags override both",
    )
    _add_model_arguments(parser)
    _add_scheduling_arguments(parser)
    _add_network_arguments(parser)


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", metavar="MODEL", help=f"the target model: {MODEL_HELP}")
    add("--alias", type=_parse_alias, metavar="NAME", help="the model's name for clients (default: that of --target)")
    add(
        "--lora",
        type=_parse_lora,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a LoRA adapter, as a PEFT folder or a GGUF file, that requests may name as their model; may be repeated",
    )
    add("--system-prompt", metavar="TEXT", help="instructions that start every chat, and are cached once for all users")
    add("--system-prompt-file", type=Path, metavar="FILE", help="a text file that holds the system prompt")
    add("--threads", type=whole(1, 256), metavar="N", help="threads for the target (default: one a core, up to 16)")
    add(
        "--context",
        type=whole(16, 1 << 20),
        metavar="N",
        help="the most tokens in one prompt and its reply together (default: the model's, up to 16384, by free memory)",
    )
    add(
        "--max-tokens",
        type=whole(1, 1 << 20),
        metavar="N",
        help="the most tokens in one reply, whatever a request asks for (default: until the context is full)",
    )
    add(
        "--cache-tokens",
        type=whole(16, 1 << 22),
        metavar="N",
        help="the size of the KV cache, which all replies share (default: chosen by free memory)",
    )
    add(
        "--cache-type",
        choices=("f16", "q8_0"),
        default="f16",
        help=f"the KV cache's data type; q8_0 takes half the memory {SHOW_DEFAULT}",
    )
    add(
        "--kernel",
        choices=("auto", "stock"),
        default="auto",
        help=f"auto uses edgespec's CPU kernel where it can, and stock only llama.cpp's own {SHOW_DEFAULT}",
    )
    add(
        "--gpu-layers",
        type=_parse_gpu_layers,
        default="auto",
        metavar="auto|N",
        help="the layers to offload to the GPU (default: auto, which is all that fit)",
    )
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja chat template, in place of the model's own")
    add(
        "--mmproj",
        default="auto",
        metavar="FILE|REPO|none",
        help="the projector that lets the target take images (default: that of the target's repository, if it has one)",
    )
    add(
        "--image-max-tokens",
        type=whole(16, 8192),
        default=DEFAULT_IMAGE_TOKENS,
        metavar="N",
        help=f"the most tokens for an image's tiles; more show finer detail, and take longer {SHOW_DEFAULT}",
    )
    add(
        "--drafter",
        type=_parse_drafter,
        default=_Drafter(),
        metavar="MODEL",
        help="the draft model to run and to recommend to devices, or ngram (default: one that suits the target)",
    )
    add(
        "--server-drafting",
        choices=("auto", "off"),
        default="auto",
        help=f"auto runs the draft model on the server wherever that pays, and off leaves it to devices {SHOW_DEFAULT}",
    )


def _add_scheduling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--policy", default="joint", metavar="NAME|FILE.py", help=f"the scheduler: {POLICY_HELP} {SHOW_DEFAULT}")
    add_assignments(parser, "--set", "set a parameter of the policy; may be repeated")
    add(
        "--uplink",
        type=checked_by(_parse_uplink),
        metavar="RATE",
        help="the uplink rate that devices share, such as 5mbit (default: no limit)",
    )
    add(
        "--lossy",
        action=argparse.BooleanOptionalAction,
        help="let lockstep requests use lossy acceptance rules, which can change the text",
    )
    add("--wisv-head", type=Path, metavar="FILE", help="the head for the wisv rules, from `edgespec wisv train`")
    add("--queue", type=whole(1, 4096), default=128, metavar="N", help=f"the most replies that wait {SHOW_DEFAULT}")
    add(
        "--device-replies",
        type=whole(1, 1024),
        default=16,
        metavar="N",
        help=f"the most replies that one device may have open {SHOW_DEFAULT}",
    )


def _add_network_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    address = checked_by(parse_address)
    add(
        "--listen",
        type=address,
        default=DEFAULT_ADDRESS,
        metavar="HOST:PORT",
        help=f"the address for devices; port 0 picks a free one {SHOW_DEFAULT}",
    )
    add("--http", type=address, metavar="HOST:PORT", help="also serve the HTTP APIs and the chat page, at this address")
    add_service_arguments(parser)
    add("--metrics", type=address, metavar="HOST:PORT", help="serve /metrics and /health over HTTP at this address")
    add("--broker", metavar="URL", help=f"announce this server through {BROKER_HELP}")
    add("--advertise", type=address, metavar="HOST:PORT", help="the address to announce (default: that of --listen)")


def _parse_alias(text: str) -> str:
    name = text.strip()
    if not (0 < len(name) <= _MAX_ALIAS_LENGTH and name.isprintable()):
        raise argparse.ArgumentTypeError(f"give a name of 1 to {_MAX_ALIAS_LENGTH} characters, on one line")
    return name


def _parse_lora(text: str) -> tuple[str, Path]:
    name, _, path = (part.strip() for part in text.partition("="))
    if not (path and _LORA_NAME.fullmatch(name)):
        raise argparse.ArgumentTypeError("give NAME=PATH, with a name of up to 64 of a-z A-Z 0-9 _ . / -")
    return name, user_path(path)


def _parse_uplink(text: str) -> float:
    return parse_quantity("--uplink", text, BITS_PER_SECOND, "1kbit", "100gbit")


def _parse_gpu_layers(text: str) -> int | None:
    return None if text == "auto" else whole(0, 9999)(text)


class _Drafter(NamedTuple):
    """The draft model for the server, and the one to recommend to devices. "" is none, and None is the known pair's."""

    server: str | None = None
    devices: str | None = None


def _parse_drafter(text: str) -> _Drafter:
    from edgespec.hub.known_pairs import is_repository
    from edgespec.hub.links import short_name

    if text == "ngram":
        return _Drafter("", "")
    # A relative path can have the form of owner/repo.
    with suppress(OSError):
        if user_path(text).is_file():
            return _Drafter(text, None)
    # Devices are told owner/repo, since those of release 1 know no other form.
    name = short_name(text)
    if name.startswith("onnx:") and is_repository(name):
        return _Drafter(None, name)
    if is_repository(name):
        return _Drafter(name, name)
    if text.endswith(".gguf"):
        return _Drafter(text, None)
    raise argparse.ArgumentTypeError(f"{text!r} is no draft model: give owner/repo[:QUANT], a .gguf file, or ngram")


def run(_: argparse.Namespace) -> None:
    # Until the daemon installs its own handler, SIGTERM is a clean exit.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with needs_extra("server"):
        import llama_cpp  # noqa: F401

        from edgespec.cli.config import resolve
        from edgespec.runtime.logs import log_as_json
        from edgespec.server.assembly import VerifierSettings, assemble_daemon, prepare_target

    # The flags are parsed again, this time on top of the configuration file and the environment.
    arguments = resolve(add_arguments, sys.argv[2:])
    if not arguments.target:
        raise UsageError("no target is given; pass --target MODEL, or set target in the file of --config")
    uplink_bps = math.inf if arguments.uplink is None else _parse_uplink(arguments.uplink)
    policy = _load_policy(arguments)
    _check_ports_differ(arguments)
    http = _http_server(arguments)
    network = _network_settings(arguments, http)
    if getattr(policy, "mode", None) == "lockstep":
        logging.warning("%s is made for lockstep; give the devices --mode lockstep", arguments.policy)
    head = _read_wisv_head(arguments)
    settings = VerifierSettings(policy, arguments.policy, arguments.queue, uplink_bps, bool(arguments.lossy), head)

    # Loading the model is slow, so it comes after every check that can do without it.
    target_settings = _target_settings(arguments)
    loaded = _load_target(arguments, target_settings)
    drafter, drafting = _load_draft_model(arguments, loaded, target_settings)
    daemon = assemble_daemon(prepare_target(loaded, head, drafter), settings, network)
    security = ["devices' port: " + _describe_security(network.listen[0], network.credentials, uses_tls=True)]
    if http:
        http.page_draft_model.name = _draft_model_name(arguments, loaded)
        http.page_draft_model.runs_on_server = drafter is not None
        credentials = http.settings.credentials
        security.append("HTTP: " + _describe_security(http.settings.host, credentials, uses_tls=http.settings.uses_tls))
        if credentials:
            security.append(describe_pairing(credentials))
    print(*loaded.summary, drafting, *security, sep="\n", file=sys.stderr)
    log_as_json(arguments.log_level)

    def report_ready(address: str) -> None:
        print(READY + address, flush=True)
        if http:
            print(READY + http.url, flush=True)

    daemon.serve(report_ready)


def _load_policy(arguments: argparse.Namespace) -> "Policy":
    from edgespec.config.files import read_text
    from edgespec.schedulers.registry import load_policy

    source = read_text(user_path(arguments.policy)) if arguments.policy.endswith(".py") else None
    parameters = {key.removeprefix("policy."): value for key, value in arguments.set}
    return load_policy(arguments.policy, parameters, source)


def _describe_security(host: str, credentials: "Credentials | None", *, uses_tls: bool) -> str:
    if not credentials:
        return "on loopback, so it needs no TLS and no tokens" if is_loopback(host) else "no TLS and no tokens"
    if uses_tls:
        return f"TLS and tokens from {credentials.folder}"
    return f"tokens from {credentials.folder}, and TLS from the proxy"


def _check_ports_differ(arguments: argparse.Namespace) -> None:
    flags_by_address: dict[tuple[str, int], str] = {}
    for flag, text in (("--listen", arguments.listen), ("--http", arguments.http), ("--metrics", arguments.metrics)):
        if not text:
            continue
        host, port = parse_address(text)
        other_flag = flags_by_address.setdefault((host, port), flag)
        if other_flag != flag and port != 0:
            raise UsageError(f"{other_flag} and {flag} are both {text}; give each a port of its own")


def _http_server(arguments: argparse.Namespace) -> "HttpServer | None":
    if arguments.http:
        return http_server(arguments, arguments.http, "--http", partial(make_credentials, arguments))
    if arguments.public_url or arguments.allow_origin or arguments.allow_host:
        raise UsageError("--public-url, --allow-origin and --allow-host are for the HTTP server; give --http HOST:PORT")
    return None


def _network_settings(arguments: argparse.Namespace, http: "HttpServer | None") -> "NetworkSettings":
    """Also checks that the ports are free."""
    from edgespec.credentials.addresses import remember
    from edgespec.credentials.folder import credentials_for
    from edgespec.server.daemon import NetworkSettings, check_free

    listen = parse_address(arguments.listen)
    host, port = listen
    metrics = parse_address(arguments.metrics) if arguments.metrics else None
    credentials = credentials_for(host, arguments.credentials, insecure=arguments.insecure)
    check_free(*listen)
    if metrics:
        check_free(*metrics)
    advertise = format_address(*parse_address(arguments.advertise)) if arguments.advertise else None
    if arguments.broker:
        from edgespec.wire.mqtt import parse_broker

        parse_broker(arguments.broker)
        if host in WILDCARD_HOSTS and not advertise:
            raise UsageError(f"devices cannot connect to {host}; give the address to announce as --advertise")
    if credentials and port:
        remember(credentials, listen=advertise or format_address(host, port))
    elif http and http.settings.credentials and port:
        remember(http.settings.credentials, listen="", plain_listen=format_address(host, port))
    return NetworkSettings(
        listen=listen,
        credentials=credentials,
        metrics=metrics,
        broker=arguments.broker,
        advertise=advertise,
        drain_s=drain_seconds(arguments),
        device_replies=arguments.device_replies,
        http=partial(http.serving, renews=not credentials) if http else None,
    )


def _read_wisv_head(arguments: argparse.Namespace) -> "Head | None":
    from edgespec.server.head_file import read_head

    if not arguments.wisv_head:
        return None
    if not arguments.lossy:
        raise UsageError("a head serves only lossy rules; allow them with --lossy, or leave out --wisv-head")
    return read_head(user_path(arguments.wisv_head))


def _read_chat_template(path: Path) -> str:
    from edgespec.config.files import read_text

    template = read_text(user_path(path))
    if "{" not in template:
        raise UsageError(f"{path} is not a Jinja template; give a file such as chat_template.jinja")
    return template


def _read_system_prompt(arguments: argparse.Namespace) -> str:
    from edgespec.config.files import read_text

    if not arguments.system_prompt_file:
        return (arguments.system_prompt or "").strip()
    if arguments.system_prompt:
        raise UsageError("both --system-prompt and --system-prompt-file are set, by flag or by key; keep one of them")
    path = user_path(arguments.system_prompt_file)
    text = read_text(path).strip()
    if not text:
        raise UsageError(f"{path} is empty; write the system prompt in it, or leave out --system-prompt-file")
    return text


def _target_settings(arguments: argparse.Namespace) -> "TargetSettings":
    with needs_extra("server"):
        from edgespec.server.startup import TargetSettings

    return TargetSettings(
        threads=arguments.threads or default_threads(),
        context=arguments.context,
        cache_tokens=arguments.cache_tokens,
        cache_type=arguments.cache_type,
        kernel=arguments.kernel,
        gpu_layers=arguments.gpu_layers,
        chat_template=_read_chat_template(arguments.chat_template) if arguments.chat_template else None,
        drafter=arguments.drafter.devices,
        system_prompt=_read_system_prompt(arguments),
        max_tokens=arguments.max_tokens,
        wants_mtp_head=arguments.server_drafting != "off" and arguments.drafter.server is None,
        loras=_read_loras(arguments),
    )


def _read_loras(arguments: argparse.Namespace) -> dict[str, Path]:
    loras = dict(arguments.lora)
    if len(loras) > _MAX_LORAS:
        raise UsageError(f"there are {len(loras)} adapters; give at most {_MAX_LORAS}")
    # A request's model is matched in any letter case. A name may be given twice only with the same path.
    names = [name.lower() for name, _ in set(arguments.lora)]
    names.append((arguments.alias or arguments.target).lower())
    for name, path in loras.items():
        if names.count(name.lower()) > 1:
            raise UsageError(f"the adapter {name} has the name of the model or of another adapter; rename it")
        if not path.exists():
            raise UsageError(f"there is no adapter at {path}; give a PEFT folder or a GGUF file")
    return loras


def _load_target(arguments: argparse.Namespace, settings: "TargetSettings") -> "LoadedTarget":
    from edgespec.hub.projectors import has_projector
    from edgespec.hub.pull import TARGET_QUANT, pull
    from edgespec.server.startup import load_target
    from edgespec.server.vision import VisionSettings

    path = pull(arguments.target, TARGET_QUANT)
    if arguments.mmproj not in ("auto", "none"):
        settings = replace(settings, vision=VisionSettings(arguments.mmproj, arguments.image_max_tokens, True))
    elif arguments.mmproj == "auto" and has_projector(arguments.target):
        settings = replace(settings, vision=VisionSettings(arguments.target, arguments.image_max_tokens, False))
    # Devices see the model's name, so for a local file it leaves out the server's folders.
    name = path.name if path == user_path(arguments.target) else arguments.target
    print(f"loading {name} and measuring its cost curve", file=sys.stderr)
    return load_target(path, arguments.alias or name, settings)


def _load_draft_model(
    arguments: argparse.Namespace, target: "LoadedTarget", settings: "TargetSettings"
) -> tuple["TimedDrafter | None", str]:
    """Also returns the line that tells the operator how the server drafts."""
    from edgespec.server.draft_model import LOOKUP_ALONE, try_draft_model
    from edgespec.server.startup import describe_curve

    if head := target.mtp_drafter:
        return head, f"the server drafts with the target's MTP head, whose pass of {describe_curve(head.curve)}"
    if arguments.server_drafting == "off" or arguments.drafter.server == "":
        return None, LOOKUP_ALONE
    return try_draft_model(_draft_model_name(arguments, target), target, settings)


def _draft_model_name(arguments: argparse.Namespace, target: "LoadedTarget") -> str:
    """Returns the GGUF draft model for the server and for the chat page, or "" if there is none."""
    name: str | None = arguments.drafter.server
    return target.known_drafter if name is None else name
