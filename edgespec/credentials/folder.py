"""The credentials folder: a server's TLS certificate, its key, and the SHA-256 digests of the tokens that it accepts.

A token is a device's password. `edgespec pair` shows it once, and it is never stored.
"""

import hashlib
import logging
import os
import re
import secrets
import ssl
import unicodedata
from pathlib import Path

import tomli_w
from filelock import BaseFileLock, FileLock

from edgespec.config.files import read_text, stamp, write_whole
from edgespec.config.paths import user_path
from edgespec.config.toml_file import read_toml
from edgespec.core.errors import UsageError, suggest
from edgespec.credentials.chain import expires_at, parse_chain, pinned_certificate
from edgespec.wire.address import is_loopback

MAX_NAME_LENGTH = 64
MAX_TOKENS = 5000
_DIGEST = re.compile("[0-9a-fA-F]{64}")
# Persian and Indic names are spelt with the zero-width non-joiner and joiner, which do not count as printable.
_JOINERS = re.compile("[\u200c\u200d]")

log = logging.getLogger("edgespec")


def is_valid_name(name: str) -> bool:
    """A user's or a device's name is any short text with no control characters, which could drive a terminal."""
    visible = _JOINERS.sub("", name)
    return bool(visible.strip()) and visible.isprintable() and len(name) <= MAX_NAME_LENGTH


def named_folder() -> Path | None:
    """Returns the folder that EDGESPEC_CREDENTIALS names, if that is set."""
    name = os.environ.get("EDGESPEC_CREDENTIALS")
    return Path(name) if name else None


def default_folder() -> Path:
    return user_path(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "edgespec"


class Credentials:
    """One credentials folder. A running server follows the changes that another process makes to its tokens."""

    def __init__(self, folder: Path) -> None:
        self.folder = user_path(folder)
        self.certificate = self.folder / "certificate.pem"
        self.key = self.folder / "key.pem"
        # Only a certificate that edgespec made has these two.
        self.authority = self.folder / "authority.crt"
        self.renewals = self.folder / "renewals.pem"
        self._tokens_file = self.folder / "tokens.toml"
        # The tokens file as `identify` last read it, and its stamp at that time.
        self._names_by_digest: dict[str, str] = {}
        self._loaded_stamp: object = None

    def check(self) -> None:
        """Raises a UsageError unless the certificate and the key can serve TLS, and the tokens file can be read."""
        if not self.certificate.exists():
            raise UsageError(f"{self.folder} has no certificate; run `edgespec pair NAME --credentials {self.folder}`")
        self.tls_context()
        self.chain()
        self.digests()

    def tls_context(self) -> ssl.SSLContext:
        """Returns a server's context with the certificate and the key as they are now."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            advice = "let this user read both" if isinstance(error, PermissionError) else "give both as PEM, unlocked"
            raise UsageError(
                f"cannot use {self.certificate} with {self.key.name} ({error.strerror}); {advice}"
            ) from None
        return context

    def chain(self) -> list[bytes]:
        """Returns the certificates in DER, the server's own first. The functions of chain.py can read them all."""
        try:
            chain = parse_chain(read_text(self.certificate))
            for certificate in chain:
                expires_at(certificate)
        except ValueError:
            chain = []
        if not chain:
            raise UsageError(f"{self.certificate} is damaged; put the certificate there again, as PEM")
        return chain

    def lock(self) -> BaseFileLock:
        """Returns the lock that a process holds while it changes the folder."""
        return FileLock(self.folder / "tokens.lock")

    def fingerprint(self) -> bytes:
        """Returns the SHA-256 that devices pin. It stays the same when the certificate is renewed."""
        return hashlib.sha256(pinned_certificate(self.chain())).digest()

    def digests(self) -> dict[str, str]:
        """Reads the tokens file, and returns the digest of each device's token, by the device's name."""
        document = read_toml(self._tokens_file) if self._tokens_file.exists() else {}
        table = document.get("tokens", {})
        if not _is_token_table(table):
            raise UsageError(f'{self._tokens_file} is malformed; under [tokens], each line is NAME = "DIGEST"')
        table = {_normalise(name): digest.strip().lower() for name, digest in table.items()}
        digests = {name: digest for name, digest in table.items() if _DIGEST.fullmatch(digest)}
        # A bad entry is only a warning. After an error a running daemon keeps its old tokens, so it would go on
        # accepting a token whose digest the operator had blanked in order to revoke it.
        without_digest = table.keys() - digests.keys()
        outside_table = document.keys() - {"format", "tokens"}
        if ignored := without_digest | outside_table:
            log.warning("%s has no SHA-256 under [tokens] for %.80r; pair it again", self._tokens_file, min(ignored))
        return digests

    def issue(self, name: str) -> str:
        """Returns a new token for the device `name`. It replaces any token that the device had."""
        name = _normalise(name)
        if not is_valid_name(name):
            raise UsageError(f"cannot use the name {name[:80]!r}; give up to {MAX_NAME_LENGTH} printable characters")
        token = secrets.token_urlsafe(24)
        with self.lock():
            self._write_digests(self.digests() | {name: _digest(token)})
        return token

    def revoke(self, name: str) -> None:
        name = _normalise(name)
        # Check before taking the lock, which would create a folder that was named by mistake.
        names = self.digests().keys()
        if name not in names:
            advice = suggest(name, names) if names else "check --credentials"
            raise UsageError(f"{name[:80]!r} has no token in {self.folder}; {advice}")
        with self.lock():
            digests = self.digests()
            digests.pop(name, None)
            self._write_digests(digests)

    def identify(self, authorization: str) -> str | None:
        """Returns the name of the device whose token is in an Authorization header, or None if it is not valid."""
        current_stamp = stamp(self._tokens_file)
        if current_stamp is None:
            return None
        if current_stamp != self._loaded_stamp:
            self._loaded_stamp = current_stamp
            self._reload()
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            return None
        return self._names_by_digest.get(_digest(token.strip()))

    def _reload(self) -> None:
        try:
            self._names_by_digest = {digest: name for name, digest in self.digests().items()}
        except UsageError as error:
            log.error("the tokens stay as they were: %s", error)

    def _write_digests(self, digests: dict[str, str]) -> None:
        if len(digests) > MAX_TOKENS:
            raise UsageError(f"{self.folder} has {MAX_TOKENS} tokens, which is the limit; revoke some")
        write_whole(self._tokens_file, tomli_w.dumps({"format": 1, "tokens": digests}).encode())


def needs_credentials(host: str, folder: Path | None, *, insecure: bool) -> bool:
    """A server does without TLS and tokens only on loopback when no folder is given, or with --insecure."""
    if insecure and folder:
        raise UsageError("--insecure and --credentials contradict each other; leave one out")
    return not insecure and (bool(folder) or not is_loopback(host))


def credentials_for(host: str, folder: Path | None, *, insecure: bool) -> Credentials | None:
    """Returns the credentials to listen on `host` with, or None to listen without TLS and tokens."""
    if not needs_credentials(host, folder, insecure=insecure):
        return None
    credentials = Credentials(folder or default_folder())
    if not folder and not credentials.certificate.exists():
        raise UsageError(
            f"listening on {host} needs TLS and tokens; run `edgespec pair NAME` first, "
            "or pass --insecure on a network that you trust"
        )
    credentials.check()
    return credentials


def _is_token_table(table: object) -> bool:
    if not isinstance(table, dict):
        return False
    return all(is_valid_name(name) and isinstance(digest, str) for name, digest in table.items())


def _normalise(name: str) -> str:
    """Keyboards differ in whether they send an accented letter as one character or as two."""
    return unicodedata.normalize("NFC", name).strip()


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
