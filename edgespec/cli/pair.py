"""Give a user or a device an access token, as a QR code, a link to the chat page, and a URL for --server."""

import argparse
import io
import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from edgespec.core.errors import UsageError, needs_extra
from edgespec.wire.address import WILDCARD_HOSTS, Endpoint, format_address, parse_address

if TYPE_CHECKING:
    from edgespec.credentials.addresses import Addresses
    from edgespec.credentials.folder import Credentials

_WHITE_ON_BLACK = "\x1b[97;40m"
_DEFAULT_COLOURS = "\x1b[0m"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "name",
        nargs="?",
        metavar="NAME",
        help="the user or device (default: a new name); pairing a name again replaces its token",
    )
    add(
        "--address",
        metavar="HOST:PORT",
        help="where devices reach the daemon; it is remembered (default: this machine, at the daemon's port)",
    )
    add("--public-url", metavar="URL", help="where browsers reach the chat page (default: where the server last ran)")
    add("--credentials", type=Path, metavar="DIR", help="the daemon's credentials (default: edgespec in ~/.config)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--revoke", action="store_true", help="revoke NAME's token; a running daemon notices within a second")
    add("--list", action="store_true", help="print the names that have tokens")
    add("--renew", action="store_true", help="renew the certificate, also for new addresses; all stay paired")


def run(arguments: argparse.Namespace) -> None:
    from edgespec.credentials.folder import Credentials, default_folder, named_folder

    credentials = Credentials(arguments.credentials or named_folder() or default_folder())
    _say(f"The credentials are in {credentials.folder.absolute()}")
    if arguments.list:
        for name in credentials.digests():
            print(name)
    elif arguments.revoke:
        if not arguments.name:
            raise UsageError("--revoke needs a name; `edgespec pair --list` shows them")
        credentials.revoke(arguments.name)
    elif arguments.renew:
        if arguments.name:
            raise UsageError("--renew is for the certificate, and takes no name; for a new token, leave --renew out")
        _renew(credentials, _given_addresses(arguments))
    else:
        _pair(credentials, arguments.name or f"device-{os.urandom(3).hex()}", _given_addresses(arguments))


def _given_addresses(arguments: argparse.Namespace) -> dict[str, str]:
    """Returns the fields of `Addresses` that the flags give."""
    from edgespec.app.settings import parse_public_url

    given = {}
    if arguments.address:
        host, port = parse_address(arguments.address)
        if host in WILDCARD_HOSTS or not port:
            raise UsageError(
                f"devices cannot connect to {arguments.address}; give a host and a port that they can reach"
            )
        given["address"] = format_address(host, port)
    if arguments.public_url:
        given["public_url"] = parse_public_url(arguments.public_url)
    return given


def _pair(credentials: "Credentials", name: str, given: dict[str, str]) -> None:
    """Prints the device's URL alone on standard output, so that a script can capture it."""
    with needs_extra("server"):
        from edgespec.credentials.addresses import read_addresses, remember
        from edgespec.credentials.certificate import find_weakness, is_operators_own, make_certificate

    addresses = replace(read_addresses(credentials), **given)
    make_certificate(credentials, addresses.certificate_hosts())
    credentials.check()
    host, port = addresses.for_devices()
    endpoint = Endpoint(host, port, credentials.issue(name), credentials.fingerprint())
    remember(credentials, **given)

    _show_link(credentials, addresses, endpoint)
    _say(f"These are {name}'s secret, and are not shown again. A device that runs edgespec takes the URL as --server.")
    if addresses.http and not (addresses.listen or addresses.address):
        _say(f"For that, the daemon also needs --listen {endpoint.address}.")
    if weakness := find_weakness(credentials, addresses.certificate_hosts()):
        _say(f"{weakness} Devices do not mind. To mend it, run `edgespec pair --renew` on the same folder.")
    if is_operators_own(credentials):
        _say("The URL pins your own certificate. To outlast its renewal, remove the ? and all after it.")
    print(endpoint.url)


def _show_link(credentials: "Credentials", addresses: "Addresses", endpoint: Endpoint) -> None:
    page = addresses.for_browsers()
    if not page:
        _show_qr_code(endpoint.url)
        _say("The daemon has no chat page, so the code is of the URL. For a page, start it with --http HOST:PORT.")
        return
    # A browser never sends the fragment, so the token reaches no proxy's log.
    link = f"{page}/#{endpoint.token}"
    _show_qr_code(link)
    _say(f"To chat, scan the code or open {link}")
    if not (addresses.http or addresses.public_url):
        _say(
            f"No server has used {credentials.folder} yet. The link will work once one runs with "
            f"--http {page.removeprefix('https://')}."
        )


def _show_qr_code(text: str) -> None:
    with needs_extra("server"):
        import segno

    drawing = io.StringIO()
    segno.make_qr(text, error="l").terminal(drawing, compact=True)
    lines = drawing.getvalue().splitlines()
    if sys.stderr.isatty():
        # The blocks are the code's light parts. A light theme would invert it, which some cameras cannot read.
        lines = [f"{_WHITE_ON_BLACK}{line}{_DEFAULT_COLOURS}" for line in lines]
    # A terminal with no block characters goes without the code. Python would print escapes in their place.
    with suppress(UnicodeEncodeError):
        drawing.getvalue().encode(sys.stderr.encoding or "utf-8")
        _say("\n".join(lines))


def _renew(credentials: "Credentials", given: dict[str, str]) -> None:
    with needs_extra("server"):
        from edgespec.credentials.addresses import read_addresses, remember
        from edgespec.credentials.certificate import Renewal, renew_certificate
        from edgespec.credentials.chain import expires_at

    addresses = replace(read_addresses(credentials), **given)
    renewal = renew_certificate(credentials, addresses.certificate_hosts())
    remember(credentials, **given)
    end = expires_at(credentials.chain()[0])
    if renewal is Renewal.NONE_NEWER:
        _say(f"The certificate is already the newest, and names every address. It lasts until {end:%Y-%m-%d}.")
        return
    _say(f"The new certificate lasts until {end:%Y-%m-%d}. A running server uses it at once, and all stay paired.")
    if renewal is Renewal.NEW_AUTHORITY:
        _say(f"It has a new authority. Browsers and HTTP clients that trusted the old one need {credentials.authority}")


def _say(text: str) -> None:
    print(text, file=sys.stderr)
