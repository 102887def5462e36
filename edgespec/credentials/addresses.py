"""Remembers in the credentials folder where its server can be reached, so that `edgespec pair` needs no flags."""

import logging
import socket
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

import tomli_w

from edgespec.config.files import write_whole
from edgespec.config.toml_file import read_toml
from edgespec.core.errors import UsageError
from edgespec.credentials.folder import Credentials
from edgespec.wire.address import DEFAULT_PORT, WILDCARD_HOSTS, format_address, is_loopback, parse_address

DEFAULT_HTTP_PORT = 7451
# Loopback and link-local addresses, which other machines cannot count on reaching.
_LOCAL_PREFIXES = ("127.", "169.254.")

log = logging.getLogger("edgespec")


@dataclass(frozen=True)
class Addresses:
    """The last value of each flag, or "" if it is not known. `pair` takes the first, and a server the others."""

    address: str = ""
    listen: str = ""
    # The value of --listen where that port has no TLS, so that paired devices cannot use it yet.
    plain_listen: str = ""
    http: str = ""
    public_url: str = ""

    def for_devices(self) -> tuple[str, int]:
        """Returns the host and the port of the daemon's gRPC service."""
        if not (self.address or self.listen):
            return _reachable_host(), parse_address(self.plain_listen)[1] if self.plain_listen else DEFAULT_PORT
        host, port = parse_address(self.address or self.listen)
        return (_reachable_host() if host in WILDCARD_HOSTS else host), port

    def for_browsers(self) -> str | None:
        """Returns the URL of the chat page, or None if the daemon has none. Before any server has run, it guesses."""
        if self.public_url:
            return self.public_url
        if self.listen and not self.http:
            return None
        return "https://" + format_address(*self._http_address())

    def certificate_hosts(self) -> list[str]:
        """Returns the hosts that clients will use. A proxy has a certificate of its own."""
        device_host, _ = self.for_devices()
        http_host, _ = self._http_address()
        return [device_host, http_host]

    def _http_address(self) -> tuple[str, int]:
        if not self.http:
            host, port = self.for_devices()
            return host, DEFAULT_HTTP_PORT if port == DEFAULT_PORT else port
        host, port = parse_address(self.http)
        if self.address and not is_loopback(host):
            # The operator has said by which name the machine is known.
            host, _ = parse_address(self.address)
        return (_reachable_host() if host in WILDCARD_HOSTS else host), port


def read_addresses(credentials: Credentials) -> Addresses:
    path = _path(credentials)
    table = read_toml(path) if path.exists() else {}
    values = {field.name: table.get(field.name, "") for field in fields(Addresses)}
    if not all(isinstance(value, str) and value.isprintable() for value in values.values()):
        raise UsageError(f"{path} is malformed; delete it, and start the server again")
    return Addresses(**values)


def remember(credentials: Credentials, **values: str) -> None:
    """Stores some fields of `Addresses`. A server works without them, so a read-only folder only gets a warning."""
    try:
        known = read_addresses(credentials)
        if replace(known, **values) == known:
            return
        with credentials.lock():
            table = asdict(read_addresses(credentials)) | values
            write_whole(_path(credentials), tomli_w.dumps({"format": 1} | table).encode())
    except (UsageError, OSError) as error:
        log.warning("cannot store the address, so give `edgespec pair` --address or --public-url: %s", error)


def own_hosts() -> list[str]:
    """Returns the usual names of this machine."""
    name = socket.gethostname()
    multicast_name = name.partition(".")[0] + ".local"
    return [_reachable_host(), name, multicast_name, "localhost", "127.0.0.1", "::1"]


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


def _path(credentials: Credentials) -> Path:
    return credentials.folder / "addresses.toml"
