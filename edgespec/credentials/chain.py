"""Reads chains of certificates, and decides which of them a device's pin accepts.

A pairing URL *pins* the SHA-256 of the server's first certificate. A renewal makes another certificate for the same
key, and keeps the first one at the end of the chain. So a device accepts a server whose chain holds the pinned
certificate, provided that the server's own certificate has the same public key. The handshake proves that the server
has that key. A stranger can copy the pinned certificate into a chain, but cannot use its key.

A device may have no compiler to build the `cryptography` package with, so this module reads the few fields itself.
"""

import hashlib
import re
import ssl
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

_PEM_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)
_VERSION_TAG = 0xA0
_UTC_TIME_TAG = 0x17
_LONG_LENGTH = 0x80


class _Element(NamedTuple):
    """One value in the DER encoding."""

    tag: int
    content: bytes


class _Fields(NamedTuple):
    """What follows the version in a certificate, as RFC 5280 lists it."""

    serial_number: _Element
    signature_algorithm: _Element
    issuer: _Element
    validity: _Element
    subject: _Element
    public_key: _Element


def parse_chain(pem: str) -> list[bytes]:
    """Returns each certificate in the text, in DER. The server's own comes first."""
    return [ssl.PEM_cert_to_DER_cert(block) for block in _PEM_CERTIFICATE.findall(pem)]


def format_chain(chain: Sequence[bytes]) -> bytes:
    return "".join(map(ssl.DER_cert_to_PEM_cert, chain)).encode()


def pinned_certificate(chain: Sequence[bytes]) -> bytes:
    """Returns the certificate that pairing URLs pin, which is the oldest for the server's key."""
    return _for_servers_key(chain)[-1]


def matches_pin(chain: Sequence[bytes], pin: bytes) -> bool:
    """`chain` comes from a finished TLS handshake, so each certificate in it is well formed."""
    return any(hashlib.sha256(certificate).digest() == pin for certificate in _for_servers_key(chain))


def is_self_issued(certificate: bytes) -> bool:
    fields = _read_fields(certificate)
    return fields.issuer == fields.subject


def expires_at(certificate: bytes) -> datetime:
    _, not_after = _split(_read_fields(certificate).validity.content)
    year_format = "%y" if not_after.tag == _UTC_TIME_TAG else "%Y"
    return datetime.strptime(not_after.content.decode(), f"{year_format}%m%d%H%M%SZ").replace(tzinfo=UTC)


def _for_servers_key(chain: Sequence[bytes]) -> list[bytes]:
    servers_key = _read_fields(chain[0]).public_key
    return [certificate for certificate in chain if _read_fields(certificate).public_key == servers_key]


def _read_fields(certificate: bytes) -> _Fields:
    """Raises a ValueError if the bytes are not a certificate in DER."""
    (whole,) = _split(certificate)
    signed_part, _, _ = _split(whole.content)
    elements = _split(signed_part.content)
    if elements and elements[0].tag == _VERSION_TAG:
        del elements[0]
    if len(elements) < len(_Fields._fields):
        raise ValueError("a certificate lacks a field")
    return _Fields(*elements[: len(_Fields._fields)])


def _split(data: bytes) -> list[_Element]:
    """Returns the values that follow one another in `data`.

    It refuses the looser encodings that OpenSSL also reads, so that the two cannot disagree on where the key is.
    """
    elements = []
    while data:
        tag, length = data[:2]
        start = 2
        if length == _LONG_LENGTH or tag & 0x1F == 0x1F:
            raise ValueError("a certificate is not in DER")
        if length > _LONG_LENGTH:
            start += length - _LONG_LENGTH
            length = int.from_bytes(data[2:start])
        if start + length > len(data):
            raise ValueError("a certificate is cut short")
        elements.append(_Element(tag, data[start : start + length]))
        data = data[start + length :]
    return elements
