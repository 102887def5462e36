"""The settings of the HTTP server, and the parsers of the flags that give them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from edgespec.core.errors import UsageError
from edgespec.credentials.folder import Credentials, credentials_for, default_folder, needs_credentials
from edgespec.wire.address import is_loopback

# As a value of --allow-origin or --allow-host, this allows all.
ANY = "*"

_AUTHORITY = r"(?:\[[0-9a-f:.]+\]|[a-z0-9_.-]+)(?::[0-9]{1,5})?"
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{_AUTHORITY}")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


@dataclass(frozen=True)
class HttpSettings:
    host: str
    port: int
    # With credentials, every API needs a token.
    credentials: Credentials | None = None
    # The address at which users reach a proxy in front of this server.
    public_url: str | None = None
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()

    @property
    def uses_tls(self) -> bool:
        """A proxy on the same machine ends TLS itself, and passes plain HTTP on."""
        behind_local_proxy = self.public_url and is_loopback(self.host)
        return bool(self.credentials and not behind_local_proxy)

    @property
    def tls_credentials(self) -> Credentials | None:
        return self.credentials if self.uses_tls else None

    @property
    def scheme(self) -> str:
        return "https" if self.uses_tls else "http"

    @property
    def public_origin(self) -> str | None:
        if not self.public_url:
            return None
        parts = urlsplit(self.public_url)
        return f"{parts.scheme}://{parts.netloc}"


def make_settings(
    address: tuple[str, int],
    *,
    folder: Path | None,
    insecure: bool,
    public_url: str | None,
    origins: list[str],
    hosts: list[str],
    prepare_folder: Callable[[Credentials], None] | None = None,
) -> HttpSettings:
    """Returns the settings for the values of the flags, or raises a UsageError.

    If they need credentials, `prepare_folder` is called first, and may make them.
    """
    host, port = address
    allowed_origins = tuple(map(_parse_allowed_origin, origins))
    allowed_hosts = [_parse_host(name) for name in hosts]
    if public_url:
        public_url = parse_public_url(public_url)
        allowed_hosts.append(host_name(urlsplit(public_url).netloc))
        # A proxy opens even a loopback address to others, so it needs tokens as any other address does.
        if not insecure:
            folder = folder or default_folder()
    if prepare_folder and needs_credentials(host, folder, insecure=insecure):
        prepare_folder(Credentials(folder or default_folder()))
    return HttpSettings(
        host=host,
        port=port,
        credentials=credentials_for(host, folder, insecure=insecure),
        public_url=public_url,
        allowed_origins=allowed_origins,
        allowed_hosts=tuple(allowed_hosts),
    )


def parse_public_url(text: str) -> str:
    """Returns the URL with its origin spelt as a browser spells it, and with no slash at the end."""
    match = re.fullmatch(r"(https?://[^/]+)([\w./~-]*)", text.strip(), re.ASCII | re.IGNORECASE)
    origin = _normalise_origin(match[1]) if match else None
    if not (match and origin):
        raise UsageError(f"cannot read --public-url {text[:100]!r}; write it as in https://chat.example.org")
    return origin + match[2].rstrip("/")


def host_name(authority: str) -> str:
    """Returns the host of HOST:PORT or [IPV6]:PORT, in lower case."""
    if authority.startswith("["):
        return authority[1:].partition("]")[0].lower()
    return authority.partition(":")[0].lower()


def _parse_allowed_origin(text: str) -> str:
    origin = ANY if text == ANY else _normalise_origin(text)
    if not origin:
        raise UsageError(f"cannot read --allow-origin {text[:100]!r}; write SCHEME://HOST[:PORT] with no path, or *")
    return origin


def _normalise_origin(text: str) -> str | None:
    """Returns the Origin header that a browser would send from there, or None if `text` is not an origin."""
    origin = text.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        return None
    scheme = origin.partition(":")[0]
    return origin.removesuffix(_DEFAULT_PORTS.get(scheme, ""))


def _parse_host(text: str) -> str:
    if text != ANY and not re.fullmatch(_AUTHORITY, text.lower()):
        raise UsageError(f"cannot read --allow-host {text[:100]!r}; write a name such as host.docker.internal, or *")
    return host_name(text)
