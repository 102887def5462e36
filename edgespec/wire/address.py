"""Parses and formats server addresses: HOST:PORT, and the `edgespec://` URL that `edgespec pair` prints."""

import ipaddress
import re
from dataclasses import dataclass, field, replace

from edgespec.core.errors import UsageError

DEFAULT_PORT = 7450
DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
# A server that listens on one of these takes connections on every interface. No client can connect to them.
WILDCARD_HOSTS = ("0.0.0.0", "::")
MAX_SERVERS = 64

_ADDRESS = re.compile(
    r"""
    (?: \[ (?P<ipv6> [0-9a-fA-F:.]+ ) \]
      | (?P<name> (?:[\w-]{1,63}\.)* [\w-]{1,63} \.? )
    )
    : (?P<port> [0-9]{1,5} )
    """,
    re.ASCII | re.VERBOSE,
)
_URL = re.compile(
    r"edgespec://(?P<token>[\w-]{1,256})@(?P<address>[^/?]+)/?(?:\?certificate=(?P<pin>[0-9a-f]{64}))?",
    re.ASCII | re.IGNORECASE,
)
# The link to the chat page, which `edgespec pair` also prints.
_LINK = re.compile(r"https?://[^#]+#(?P<token>[\w-]+)", re.ASCII | re.IGNORECASE)
# People used to other servers write an address as a base URL.
_BASE_URL = re.compile(r"(?:http|grpc)://(?P<address>[^/]+)(?:/v1)?/?", re.IGNORECASE)


@dataclass(frozen=True)
class Endpoint:
    """A server to connect to.

    With a token, the connection uses TLS. It then trusts only the certificate whose SHA-256 is `pin`. Without a pin,
    it trusts the system's certificate authorities.
    """

    host: str
    port: int
    token: str = field(default="", repr=False)
    pin: bytes = b""

    @property
    def address(self) -> str:
        return format_address(self.host, self.port)

    @property
    def url(self) -> str:
        query = f"?certificate={self.pin.hex()}" if self.pin else ""
        return f"edgespec://{self.token}@{self.address}{query}"


def parse_servers(text: str) -> list[Endpoint]:
    """Parses a comma-separated list of addresses and URLs. An address after a URL shares its token and its pin."""
    endpoints: list[Endpoint] = []
    for entry in text.split(",", MAX_SERVERS):
        if len(endpoints) == MAX_SERVERS:
            raise UsageError(f"over {MAX_SERVERS} servers are listed; give fewer, or a load balancer")
        entry = entry.strip()
        if entry.lower().startswith("https:") or "#" in entry:
            # The message does not quote the link, because it may hold a token.
            raise UsageError(
                "that address is for browsers and HTTP clients; give the edgespec:// URL that `edgespec pair` printed"
            )
        if "@" in entry or entry.lower().startswith("edgespec:"):
            endpoints.append(_parse_url(entry))
            continue
        base_url = _BASE_URL.fullmatch(entry)
        host, port = parse_address(base_url["address"] if base_url else entry)
        endpoints.append(replace(endpoints[-1], host=host, port=port) if endpoints else Endpoint(host, port))
    return endpoints


def token_in(text: str) -> str:
    """Returns the token in a URL or a link from `edgespec pair`. Any other text is taken to be a token itself."""
    text = text.strip()
    match = _URL.match(text) or _LINK.fullmatch(text)
    return match["token"] if match else text


def parse_address(text: str) -> tuple[str, int]:
    """Returns the host and the port of HOST:PORT. An IPv6 host is written in brackets, and returned without them."""
    match = _ADDRESS.fullmatch(text.strip())
    if not match or int(match["port"]) > 65535:
        raise UsageError(f"cannot read the address {text!r}; write HOST:PORT, as in {DEFAULT_ADDRESS} or [::1]:7450")
    return match["ipv6"] or match["name"], int(match["port"])


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _parse_url(text: str) -> Endpoint:
    match = _URL.fullmatch(text.strip())
    if not match:
        # The message does not quote the URL, because it holds a token.
        raise UsageError("cannot read the server's URL; copy the whole line that `edgespec pair` printed")
    host, port = parse_address(match["address"])
    return Endpoint(host, port, match["token"], bytes.fromhex(match["pin"] or ""))
