"""A folder with a server's certificate, its key, and the digests of the tokens that it accepts."""

import hashlib
import logging
import os
import re
import secrets
import ssl
from pathlib import Path

import tomli_w
from filelock import FileLock

from edgespec.config.files import read_text, stamp, write_whole
from edgespec.config.paths import user_path
from edgespec.config.toml_file import read_toml
from edgespec.core.errors import UsageError, suggest
from edgespec.wire.address import is_loopback

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
MAX_TOKENS = 5000
_DIGEST = re.compile("[0-9a-fA-F]{64}")

log = logging.getLogger("edgespec")


def named_folder() -> Path | None:
    return Path(name) if (name := os.environ.get("EDGESPEC_CREDENTIALS")) else None


def default_folder() -> Path:
    return user_path(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "edgespec"


class Credentials:
    def __init__(self, folder: Path) -> None:
        self.folder = folder = user_path(folder)
        self.certificate, self.key = folder / "certificate.pem", folder / "key.pem"
        self._tokens = folder / "tokens.toml"
        self._names: dict[str, str] = {}  # by digest
        self._stamp: object = None

    def check(self) -> None:
        """Fails unless TLS can be served, and the tokens read."""
        if not self.certificate.exists():
            raise UsageError(f"{self.folder} has no certificate; run `edgespec pair NAME --credentials {self.folder}`")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            advice = "let this user read both" if isinstance(error, PermissionError) else "give both as PEM, unlocked"
            raise UsageError(
                f"cannot use {self.certificate} with {self.key.name} ({error.strerror}); {advice}"
            ) from None
        self.digests()

    def fingerprint(self) -> bytes:
        found = re.search(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", read_text(self.certificate), re.DOTALL)
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(found[0]) if found else b"").digest()

    def digests(self) -> dict[str, str]:
        """By name."""
        whole = read_toml(self._tokens) if self._tokens.exists() else {}
        table = whole.get("tokens", {})
        if not (isinstance(table, dict) and all(NAME.fullmatch(n) and isinstance(d, str) for n, d in table.items())):
            raise UsageError(f'{self._tokens} is malformed; under [tokens], each line is NAME = "DIGEST"')
        digests = {name: digest.strip().lower() for name, digest in table.items() if _DIGEST.fullmatch(digest.strip())}
        # Not an error, which would leave a running daemon taking a token whose digest was blanked to revoke it.
        if ignored := sorted((table.keys() - digests.keys()) | (whole.keys() - {"format", "tokens"})):
            log.warning("%s has no SHA-256 under [tokens] for %.80r; pair it again", self._tokens, ignored[0])
        return digests

    def issue(self, name: str) -> str:
        """A new token for `name`, which replaces any that it had."""
        if not NAME.fullmatch(name):
            raise UsageError(f"cannot use the name {name[:80]!r}; give up to 64 of a-z, A-Z, 0-9, _, . and -")
        token = secrets.token_urlsafe(24)
        self._change(name, _digest(token))
        return token

    def revoke(self, name: str) -> None:
        if name not in (names := self.digests()):
            advice = suggest(name, names) if names else "check --credentials"
            raise UsageError(f"{name[:80]!r} has no token in {self.folder}; {advice}")
        self._change(name, None)

    def identify(self, authorization: str) -> str | None:
        """Whose token is in an Authorization header, by the file as it is now."""
        scheme, _, token = authorization.partition(" ")
        if not (now := stamp(self._tokens)):
            return None
        if now != self._stamp:
            self._stamp = now
            try:
                self._names = {digest: name for name, digest in self.digests().items()}
            except UsageError as error:
                log.error("the tokens stay as they were: %s", error)
        return self._names.get(_digest(token.strip())) if scheme.lower() == "bearer" else None

    def _change(self, name: str, digest: str | None) -> None:
        with FileLock(self.folder / "tokens.lock"):
            table = {each: value for each, value in (self.digests() | {name: digest}).items() if value}
            if len(table) > MAX_TOKENS:
                raise UsageError(f"{self.folder} has {MAX_TOKENS} tokens, which is the limit; revoke some")
            write_whole(self._tokens, tomli_w.dumps({"format": 1, "tokens": table}).encode())


def credentials_for(host: str, folder: Path | None, *, insecure: bool) -> Credentials | None:
    """What to listen on `host` with. Only loopback, or the operator's word, does without."""
    if insecure and folder:
        raise UsageError("--insecure and --credentials contradict each other; leave one out")
    if insecure or (not folder and is_loopback(host)):
        return None
    credentials = Credentials(folder or default_folder())
    if not (folder or credentials.certificate.exists()):
        raise UsageError(
            f"listening on {host} needs TLS and tokens; run `edgespec pair NAME` first, "
            "or pass --insecure on a network that you trust"
        )
    credentials.check()
    return credentials


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
