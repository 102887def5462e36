"""What `serve` and `app` share: their flags, and the start-up of the HTTP server."""

import argparse
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from edgespec.cli.options import SHOW_DEFAULT, checked_by, comma_separated
from edgespec.config.units import SECONDS, parse_quantity
from edgespec.wire.address import parse_address

if TYPE_CHECKING:
    from edgespec.app.http_server import HttpServer
    from edgespec.credentials.folder import Credentials


def add_service_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `serve` and `app` share. `http_server` and `drain_seconds` read most of them."""
    add = parser.add_argument
    add(
        "--credentials", type=Path, metavar="DIR", help="use TLS, and require the tokens that `edgespec pair` put there"
    )
    add("--insecure", action=argparse.BooleanOptionalAction, help="listen beyond loopback with no TLS and no tokens")
    add(
        "--public-url",
        type=checked_by(_parse_public_url),
        metavar="URL",
        help="the address of a TLS proxy in front of the HTTP server, as users type it",
    )
    _add_list(parser, "--allow-origin", "ORIGIN", "let web pages from this origin use the HTTP APIs, or * for all")
    _add_list(parser, "--allow-host", "NAME", "answer HTTP requests to this host name without tokens, or * for all")
    add(
        "--drain",
        type=checked_by(_parse_drain),
        default="10s",
        metavar="TIME",
        help=f"how long replies may go on after SIGTERM {SHOW_DEFAULT}",
    )
    add("--log-level", choices=("info", "warning"), default="info", help=f"info logs every request {SHOW_DEFAULT}")


def _add_list(parser: argparse.ArgumentParser, flag: str, metavar: str, help_text: str) -> None:
    """Adds a flag that may be repeated, or given several values with commas between them."""
    help_text += "; may be repeated"
    parser.add_argument(flag, type=comma_separated, action="extend", default=[], metavar=metavar, help=help_text)


def _parse_public_url(text: str) -> str:
    from edgespec.app.settings import parse_public_url

    return parse_public_url(text)


def _parse_drain(text: str) -> float:
    return parse_quantity("--drain", text, SECONDS, "0s", "60min")


def http_server(
    arguments: argparse.Namespace,
    address: str,
    flag: str,
    prepare_folder: Callable[["Credentials"], None] | None = None,
) -> "HttpServer":
    """Returns the HTTP server for `address`, which `flag` gave, with its port bound. `pair` is told where it is."""
    from edgespec.app.http_server import HttpServer
    from edgespec.app.settings import make_settings
    from edgespec.credentials.addresses import remember
    from edgespec.credentials.folder import named_folder

    settings = make_settings(
        parse_address(address),
        folder=arguments.credentials or named_folder(),
        insecure=bool(arguments.insecure),
        public_url=arguments.public_url,
        origins=arguments.allow_origin,
        hosts=arguments.allow_host,
        prepare_folder=prepare_folder,
    )
    server = HttpServer(settings, flag)
    if settings.credentials:
        remember(settings.credentials, http=server.address, public_url=settings.public_url or "")
    return server


def drain_seconds(arguments: argparse.Namespace) -> float:
    return _parse_drain(arguments.drain)


def make_credentials(serve_arguments: argparse.Namespace, credentials: "Credentials") -> None:
    """Lets `serve --http` start before anyone is paired. Until someone is, it refuses every request."""
    from edgespec.credentials.addresses import Addresses
    from edgespec.credentials.certificate import make_certificate

    addresses = Addresses(listen=serve_arguments.advertise or serve_arguments.listen, http=serve_arguments.http)
    if make_certificate(credentials, addresses.certificate_hosts()):
        print(f"made a TLS certificate in {credentials.folder}", file=sys.stderr)


def describe_pairing(credentials: "Credentials") -> str:
    """Returns the line in which a server that starts tells its operator how to let users in."""
    from edgespec.credentials.folder import default_folder

    command = "edgespec pair NAME"
    if credentials.folder != default_folder():
        command += f" --credentials {shlex.quote(str(credentials.folder.absolute()))}"
    return f"users with a token: {len(credentials.digests())}; to add one, run as this user: {command}"
