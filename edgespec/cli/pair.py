"""Issue a device an access token for the daemon, as a URL and a QR code. Makes a TLS certificate if there is none."""

import argparse
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from edgespec.core.errors import UsageError, needs_extra
from edgespec.wire.address import Endpoint, parse_address

if TYPE_CHECKING:
    from edgespec.credentials.folder import Credentials

_DEFAULT_PORT = 7450
# Loopback and link-local addresses, which other machines cannot count on reaching.
_LOCAL_PREFIXES = ("127.", "169.254.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="the device or user; pairing a name again replaces its token")
    add("--address", metavar="HOST:PORT", help="where devices reach the daemon (default: this machine, port 7450)")
    add("--credentials", type=Path, metavar="DIR", help="the daemon's credentials (default: edgespec in ~/.config)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--revoke", action="store_true", help="revoke NAME's token; a running daemon notices within a second")
    add("--list", action="store_true", help="print the names that have tokens")


def run(arguments: argparse.Namespace) -> None:
    from edgespec.credentials.folder import Credentials, default_folder, named_folder

    credentials = Credentials(arguments.credentials or named_folder() or default_folder())
    if arguments.list:
        for name in credentials.digests():
            print(name)
    elif arguments.revoke:
        if not arguments.name:
            raise UsageError("--revoke needs a name; `edgespec pair --list` shows them")
        credentials.revoke(arguments.name)
    else:
        _pair(credentials, arguments.name or f"device-{os.urandom(3).hex()}", arguments.address)


def _pair(credentials: "Credentials", name: str, address: str | None) -> None:
    """Prints the URL alone on standard output, so that a script can capture it."""
    with needs_extra("server"):
        import segno

        from edgespec.credentials.certificate import lacks_name, make_certificate

    host, port = parse_address(address) if address else (_reachable_host(), _DEFAULT_PORT)
    if host in ("0.0.0.0", "::") or not port:
        raise UsageError(f"devices cannot connect to {address}; give a host and a port that they can reach")
    make_certificate(credentials, [host, socket.gethostname(), "localhost", "127.0.0.1", "::1"])
    credentials.check()
    url = Endpoint(host, port, credentials.issue(name), credentials.fingerprint()).url
    # A terminal with no block characters goes without the QR code.
    with suppress(UnicodeEncodeError):
        segno.make(url, error="l").terminal(sys.stderr, compact=True)
    print(f"This URL is {name}'s secret, and is not shown again. On the device, give it as --server.", file=sys.stderr)
    if lacks_name(credentials, host):
        print(
            f"The certificate was not made for {host}. Devices do not mind, but curl and browsers will refuse it: "
            "for them, pair with this address in a new --credentials folder.",
            file=sys.stderr,
        )
    print(url)


def _reachable_host() -> str:
    """Returns the first IPv4 address of this machine that others may be able to reach, or else loopback."""
    import psutil

    addresses = psutil.net_if_addrs()
    for interface, state in psutil.net_if_stats().items():
        if not state.isup:
            continue
        for entry in addresses.get(interface, ()):
            if entry.family == socket.AF_INET and not entry.address.startswith(_LOCAL_PREFIXES):
                return entry.address
    return "127.0.0.1"
