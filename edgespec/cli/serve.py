"""Run the daemon, which verifies devices' drafts with the target."""

import argparse
import gc
import logging
import math
import signal
import sys
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from edgespec.cli.options import BROKER_HELP, MODEL_HELP, POLICY_HELP, add_security_arguments, assignment, cores, whole
from edgespec.config.paths import user_path
from edgespec.config.units import BITS_PER_SECOND, SECONDS, parse_quantity
from edgespec.core.errors import UsageError, needs_extra
from edgespec.wire.address import DEFAULT_ADDRESS, format_address, parse_address

if TYPE_CHECKING:
    from edgespec.server.daemon import NetworkSettings
    from edgespec.server.startup import LoadedTarget

READY = "listening on "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="TOML with these flags as keys; EDGESPEC_FLAG and flags override it")
    add("--target", metavar="MODEL", help=MODEL_HELP)
    add("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="port 0 picks a free one (default: %(default)s)")
    add("--threads", type=whole(1, 256), metavar="N", help="default: one for each core, up to 16")
    add("--context", type=whole(16, 1 << 20), metavar="N", help="tokens in one reply, prompt included (default: 4096)")
    add("--cache-tokens", type=whole(16, 1 << 22), metavar="N", help="the pool for all replies (default: by memory)")
    add("--cache-type", choices=("f16", "q8_0"), default="f16", help="q8_0 takes half the memory (default: f16)")
    add("--kernel", choices=("auto", "stock"), default="auto", help="stock is llama.cpp's own code (default: auto)")
    add("--gpu-layers", type=_gpu_layers, default="auto", metavar="auto|N", help="auto: all that fit")
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja template, in place of the model's own")
    add("--drafter", type=_drafter, metavar="MODEL", help="what to recommend to devices, or ngram (default: by target)")
    add("--policy", default="joint", metavar="NAME|FILE.py", help=f"{POLICY_HELP} (default: %(default)s)")
    add("--set", type=assignment, action="append", default=[], metavar="KEY=VALUE", help="a parameter of the policy")
    add("--uplink", metavar="RATE", help="a rate such as 5mbit, for the policy to share out (default: no limit)")
    add("--lossy", action=argparse.BooleanOptionalAction, help="let lockstep requests ask for rules that change text")
    add("--wisv-head", type=Path, metavar="FILE", help="for the wisv rules, from `edgespec wisv train`")
    add("--queue", type=whole(1, 4096), default=128, metavar="N", help="replies that may wait (default: %(default)s)")
    add("--device-replies", type=whole(1, 1024), default=16, metavar="N", help="open at once (default: %(default)s)")
    add("--drain", default="10s", metavar="TIME", help="for replies to finish after SIGTERM (default: %(default)s)")
    add_security_arguments(parser)
    add("--metrics", metavar="HOST:PORT", help="serve /metrics and /health over HTTP")
    add("--log-level", choices=("info", "warning"), default="info", help="info has a line for each reply (the default)")
    add("--broker", metavar="URL", help=BROKER_HELP)
    add("--advertise", metavar="HOST:PORT", help="the address to announce to the broker (default: that of --listen)")


def run(_: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with needs_extra("server"):
        import llama_cpp  # noqa: F401

        from edgespec.cli.config import resolve
        from edgespec.config.files import read_text
        from edgespec.schedulers.registry import load_policy
        from edgespec.server.daemon import Daemon
        from edgespec.server.head_file import check_fit, read_head
        from edgespec.server.logs import log_as_json
        from edgespec.verifier.admission import Admission
        from edgespec.verifier.planner import Planner
        from edgespec.verifier.verifier import Verifier

    arguments = resolve(add_arguments, sys.argv[2:])
    if not arguments.target:
        raise UsageError("no target is given; pass --target MODEL, or set target in the file of --config")
    uplink_bps = math.inf
    if arguments.uplink is not None:
        uplink_bps = parse_quantity("--uplink", arguments.uplink, BITS_PER_SECOND, "1kbit", "100gbit")
    source = read_text(user_path(arguments.policy)) if arguments.policy.endswith(".py") else None
    policy = load_policy(arguments.policy, {key.removeprefix("policy."): value for key, value in arguments.set}, source)
    network = _network(arguments)
    if getattr(policy, "mode", None) == "lockstep":
        logging.warning("%s is made for lockstep; give the devices --mode lockstep", arguments.policy)
    if arguments.wisv_head and not arguments.lossy:
        raise UsageError("a head serves only lossy rules; allow them with --lossy, or leave out --wisv-head")
    head = read_head(user_path(arguments.wisv_head)) if arguments.wisv_head else None
    loaded = _load(arguments)
    if head:
        check_fit(head, loaded.model.fingerprint, loaded.llama.state_size)
        loaded.llama.keep_states()
    verifier = Verifier(
        loaded.model,
        loaded.template.vocabulary,
        loaded.curve,
        Planner(policy, arguments.policy, uplink_bps, lambda fault: logging.error("%s; going on with joint", fault)),
        cache_tokens=loaded.llama.cache_tokens,
        sequences=loaded.llama.sequences,
        grammars=loaded.grammars,
        max_rollback_tokens=loaded.llama.max_rollback_tokens,
        admission=Admission(arguments.queue, arguments.device_replies),
        lossy=bool(arguments.lossy),
        head=head,
    )
    guard = f"TLS and tokens from {network.credentials.folder}" if network.credentials else "no TLS and no tokens"
    print(*loaded.summary, guard, sep="\n", file=sys.stderr)
    log_as_json(arguments.log_level)
    gc.freeze()  # Or each full collection would walk the vocabulary again, in the middle of a step.
    daemon = Daemon(verifier, loaded.target, loaded.template.encode, network)
    daemon.serve(lambda address: print(READY + address, flush=True))


def _network(arguments: argparse.Namespace) -> "NetworkSettings":
    """Fails before the model is loaded."""
    from edgespec.credentials.folder import credentials_for
    from edgespec.server.daemon import NetworkSettings, check_free

    listen, metrics = parse_address(arguments.listen), arguments.metrics and parse_address(arguments.metrics)
    credentials = credentials_for(listen[0], arguments.credentials, insecure=arguments.insecure)
    if listen == metrics and listen[1]:
        raise UsageError(f"--listen and --metrics are both {arguments.listen}; give each a port of its own")
    for address in filter(None, (listen, metrics)):
        check_free(*address)
    advertise = arguments.advertise and format_address(*parse_address(arguments.advertise))
    if arguments.broker:
        from edgespec.wire.mqtt import parse_broker

        parse_broker(arguments.broker)
        if listen[0] in ("0.0.0.0", "::") and not advertise:
            raise UsageError(f"devices cannot connect to {listen[0]}; give the address to announce as --advertise")
    drain_s = parse_quantity("--drain", arguments.drain, SECONDS, "0s", "60min")
    return NetworkSettings(listen, credentials, metrics, arguments.broker, advertise, drain_s, arguments.device_replies)


def _load(arguments: argparse.Namespace) -> "LoadedTarget":
    from edgespec.config.files import read_text
    from edgespec.hub.pull import TARGET_QUANT, pull
    from edgespec.server.startup import TargetSettings, load_target

    template = arguments.chat_template and read_text(user_path(arguments.chat_template))
    if template is not None and "{" not in template:
        raise UsageError(f"{arguments.chat_template} is not a Jinja template; give a file such as chat_template.jinja")
    path = pull(arguments.target, TARGET_QUANT)
    # Devices see the name, so it leaves out the server's folders.
    name = path.name if path == user_path(arguments.target) else arguments.target
    print(f"loading {name} and measuring its cost curve", file=sys.stderr)
    flags = {each.name: getattr(arguments, each.name) for each in fields(TargetSettings)}
    flags.update(threads=arguments.threads or min(16, len(cores())), chat_template=template)
    return load_target(path, name, TargetSettings(**flags))


def _gpu_layers(text: str) -> int | None:
    return None if text == "auto" else whole(0, 9999)(text)


def _drafter(text: str) -> str:
    from edgespec.hub.known_pairs import is_repository

    if text != "ngram" and not is_repository(text):
        raise argparse.ArgumentTypeError(f"devices cannot fetch {text!r}: give owner/repo[:QUANT], or ngram")
    return "" if text == "ngram" else text
