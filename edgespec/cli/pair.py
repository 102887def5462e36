"""Give a device a token for the daemon, as a URL and a QR code. Makes a certificate if there is none."""

import argparse
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from edgespec.core.errors import UsageError, needs_extra
from edgespec.wire.address import Endpoint, parse_address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "name",
        nargs="?",
        metavar="NAME",
        help="the device or user; a name that has a token gets a new one in its place",
    )
    add("--address", metavar="HOST:PORT", help="where devices reach the daemon (default: this machine, port 7450)")
    add("--credentials", type=Path, metavar="DIR", help="the daemon's (default: edgespec in ~/.config)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--revoke", action="store_true", help="take NAME's token away; a running daemon follows within a second")
    add("--list", action="store_true", help="print the names that have tokens")


def run(arguments: argparse.Namespace) -> None:
    from edgespec.credentials.folder import Credentials, default_folder, named_folder

    credentials = Credentials(arguments.credentials or named_folder() or default_folder())
    if arguments.list:
        print(*(f"{name}\n" for name in credentials.digests()), sep="", end="")
        return
    if arguments.revoke and not arguments.name:
        raise UsageError("--revoke needs a name; `edgespec pair --list` shows them")
    if arguments.revoke:
        credentials.revoke(arguments.name)
        return
    with needs_extra("server"):
        import segno

        from edgespec.credentials.certificate import lacks_name, make_certificate

    host, port = parse_address(arguments.address) if arguments.address else (own_address(), 7450)
    if host in ("0.0.0.0", "::") or not port:
        raise UsageError(f"devices cannot connect to {arguments.address}; give a host and a port that they can reach")
    make_certificate(credentials, [host, socket.gethostname(), "localhost", "127.0.0.1", "::1"])
    credentials.check()
    name = arguments.name or f"device-{os.urandom(3).hex()}"
    url = Endpoint(host, port, credentials.issue(name), credentials.fingerprint()).url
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


def own_address() -> str:
    """The first of this machine's addresses that others may be able to reach."""
    import psutil

    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    addresses = (each for name in up for each in psutil.net_if_addrs().get(name, ()) if each.family == socket.AF_INET)
    return next((each.address for each in addresses if not each.address.startswith(("127.", "169.254."))), "127.0.0.1")
