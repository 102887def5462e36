"""Keeps a running server's certificate fresh: it follows the files in the folder, and renews them in time."""

import asyncio
import logging
import ssl
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Generic, TypeVar

from edgespec.config.files import read_bytes, stamp
from edgespec.core.errors import EdgespecError, needs_extra
from edgespec.credentials.chain import expires_at, format_chain, is_self_issued, pinned_certificate
from edgespec.credentials.folder import Credentials

# Let's Encrypt's clients renew with 30 days left, so this is late enough to raise no false alarm about them.
_RENEW_WITHIN = timedelta(days=20)
_CHECK_PERIOD_S = 6 * 3600

_T = TypeVar("_T")

log = logging.getLogger("edgespec")


class LiveCertificate(Generic[_T]):
    """Holds what `load` makes of the folder's certificate and key, and loads them again when they change."""

    def __init__(self, credentials: Credentials, load: Callable[[Credentials], _T]) -> None:
        self._credentials = credentials
        self._load = load
        self._loaded_stamps = self._read_stamps()
        self._refused_stamps: object = None
        self._value = load(credentials)

    def latest(self) -> _T:
        """Call this for each handshake. While the files are unusable, as in the middle of a copy, nothing changes."""
        stamps = self._read_stamps()
        if stamps == self._loaded_stamps:
            return self._value
        try:
            value = self._load(self._credentials)
        except EdgespecError as error:
            if stamps != self._refused_stamps:
                log.error("the certificate stays as it was: %s", error)
            self._refused_stamps = stamps
            return self._value
        # A file that changed during the load may not be the one that was checked.
        if stamps == self._read_stamps():
            self._value = value
            self._loaded_stamps = stamps
            log.info("certificate loaded")
        return self._value

    def _read_stamps(self) -> object:
        return stamp(self._credentials.certificate), stamp(self._credentials.key)


def live_tls_context(credentials: Credentials) -> ssl.SSLContext:
    """Returns a server's context that gives each new connection the folder's latest certificate."""
    live = LiveCertificate(credentials, Credentials.tls_context)

    # This is called for every handshake, also one that names no host.
    def use_latest(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = live.latest()

    context = credentials.tls_context()
    context.sni_callback = use_latest
    return context


def load_for_devices(credentials: Credentials) -> tuple[bytes, bytes]:
    """Returns the key and the chain for the gRPC port, in PEM.

    A device that still runs release 1 accepts nothing but the pinned certificate itself. So in a folder that release 1
    made, devices go on getting its self-signed certificate for as long as that is valid, which is ten years.
    """
    credentials.tls_context()
    chain = credentials.chain()
    pinned = pinned_certificate(chain)
    if pinned != chain[0] and is_self_issued(pinned) and not _expires_soon(pinned):
        chain = [pinned]
    return read_bytes(credentials.key), format_chain(chain)


def renew_if_due(credentials: Credentials) -> None:
    if not _expires_soon(credentials.chain()[0]):
        return
    with needs_extra("server"):
        from edgespec.credentials.certificate import renew_certificate

    renewal = renew_certificate(credentials)
    log.info("certificate renewed", extra={"fields": {"outcome": renewal.value}})


async def keep_renewed(credentials: Credentials) -> None:
    """Runs until it is cancelled. An operator's own certificate cannot be renewed here, so it gets a warning."""
    while True:
        try:
            await asyncio.to_thread(renew_if_due, credentials)
        except (EdgespecError, OSError) as error:
            log.warning("the certificate is near or past its end, and was not renewed: %s", error)
        await asyncio.sleep(_CHECK_PERIOD_S)


def _expires_soon(certificate: bytes) -> bool:
    return expires_at(certificate) < datetime.now(UTC) + _RENEW_WITHIN
