"""Makes and renews a server's TLS certificate.

Each server has a certificate authority of its own, which browsers and HTTP clients can be told to trust. The key of
an authority can vouch for any site, so this one's is never stored. Before it is dropped, it signs all the certificates
that the server will need: a series with staggered dates, for one key and one list of hosts. A renewal takes the newest
that has begun. So whoever steals the folder can pose as this server, but as no other site.

Name constraints on a stored key would not do as well: BoringSSL, and so gRPC, refuses a constraint on IP addresses.

certificate.pem holds the server's certificate and then the authority's. After a renewal it ends with the first server
certificate, which devices pin (chain.py).
"""

import ipaddress
import os
import secrets
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID

from edgespec.config.files import read_text, write_whole
from edgespec.core.errors import UsageError
from edgespec.credentials.addresses import own_hosts
from edgespec.credentials.chain import format_chain, pinned_certificate
from edgespec.credentials.folder import Credentials

# Apple's systems refuse a server certificate that is valid for more than 825 days, counting both ends.
_SERVER_LIFETIME = timedelta(days=820)
_AUTHORITY_LIFETIME = timedelta(days=20 * 365)
# The time between the starts of two certificates in the series.
_STAGGER = timedelta(days=90)
# A client whose clock is behind by this much still accepts a new certificate.
_CLOCK_SKEW = timedelta(days=1)
_SERVER_NAME = "CN=edgespec server"
_AUTHORITY_PREFIX = "CN=edgespec authority "
# Release 1 made one self-signed certificate, with this name.
_SELF_SIGNED_NAME = "CN=edgespec"


class Renewal(Enum):
    NONE_NEWER = "none newer"
    SAME_AUTHORITY = "same authority"
    NEW_AUTHORITY = "new authority"


class _Authority(NamedTuple):
    name: x509.Name
    key: ec.EllipticCurvePrivateKey


def make_certificate(credentials: Credentials, hosts: Iterable[str]) -> bool:
    """Makes a certificate for `hosts` and for this machine, unless the folder has one. Returns whether it did."""
    # A folder that is ready may be read-only, so it is not locked.
    if credentials.certificate.exists():
        return False
    try:
        credentials.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {credentials.folder}: {error.strerror}; give another as --credentials") from None
    with credentials.lock():
        if credentials.certificate.exists():
            return False
        if credentials.key.exists():
            raise UsageError(f"{credentials.key} has no certificate.pem beside it; put that there, or delete the key")
        names = _general_names([*hosts, *own_hosts()])
        key = _new_key()
        chain = _make_series(credentials, key.public_key(), names)
        _write_key(credentials.key, key)
        write_whole(credentials.certificate, format_chain(chain))
    return True


def renew_certificate(credentials: Credentials, more_hosts: Iterable[str] = ()) -> Renewal:
    """Replaces the certificate with a newer one for the same key.

    That takes a new authority if there are new hosts, or if the folder has no series or has used it up.
    """
    credentials.check()
    with credentials.lock():
        chain = credentials.chain()
        current = _load_current(credentials)
        if not _is_ours(current):
            raise UsageError(
                f"edgespec did not make {credentials.certificate}; get a new one from its issuer, and put it there"
            )
        names = list(dict.fromkeys([*_names_in(current), *_general_names(more_hosts)]))
        newest = _newest_in_series(credentials, current) if names == _names_in(current) else None
        if newest == current:
            return Renewal.NONE_NEWER
        if newest:
            new_chain = [newest.public_bytes(serialization.Encoding.DER), *chain[1:2]]
        else:
            new_chain = _make_series(credentials, current.public_key(), names)
        write_whole(credentials.certificate, format_chain([*new_chain, pinned_certificate(chain)]))
    return Renewal.SAME_AUTHORITY if newest else Renewal.NEW_AUTHORITY


def find_weakness(credentials: Credentials, hosts: Iterable[str]) -> str | None:
    """Returns why some clients would refuse the certificate even if they trust it, where a renewal would mend that."""
    certificate = _load_current(credentials)
    if not _is_ours(certificate):
        return None
    for name in _general_names(hosts):
        if name not in _names_in(certificate):
            return f"The certificate was not made for {name.value}, so curl and browsers will refuse it there."
    if certificate.issuer.rfc4514_string() == _SELF_SIGNED_NAME:
        return "The certificate is from an earlier release, and does not meet the rules of iPhones and Macs."
    return None


def is_operators_own(credentials: Credentials) -> bool:
    return not _is_ours(_load_current(credentials))


def _load_current(credentials: Credentials) -> x509.Certificate:
    return x509.load_der_x509_certificate(credentials.chain()[0])


def _is_ours(certificate: x509.Certificate) -> bool:
    issuer = certificate.issuer.rfc4514_string()
    return issuer == _SELF_SIGNED_NAME or issuer.startswith(_AUTHORITY_PREFIX)


def _newest_in_series(credentials: Credentials, current: x509.Certificate) -> x509.Certificate | None:
    """Returns the newest certificate from the authority of `current` that has begun, if it has long enough to run."""
    if not credentials.renewals.exists():
        return None
    try:
        series = x509.load_pem_x509_certificates(read_text(credentials.renewals).encode())
    except (ValueError, x509.InvalidVersion):
        raise UsageError(f"{credentials.renewals} is damaged; restore it, or delete it for a new authority") from None
    now = datetime.now(UTC)
    usable = [
        certificate
        for certificate in series
        if certificate.issuer == current.issuer
        and certificate.not_valid_before_utc + _CLOCK_SKEW <= now < certificate.not_valid_after_utc - _STAGGER
    ]
    return usable[-1] if usable else None


def _make_series(
    credentials: Credentials, server_key: CertificatePublicKeyTypes, names: Sequence[x509.GeneralName]
) -> list[bytes]:
    """Writes a new authority's certificate and the series that it signs. Returns the chain to begin with."""
    # A user may trust the authorities of several servers, which must then have different names.
    authority = _Authority(x509.Name.from_rfc4514_string(_AUTHORITY_PREFIX + secrets.token_hex(4)), _new_key())
    start = datetime.now(UTC) - _CLOCK_SKEW
    extensions = [x509.BasicConstraints(ca=True, path_length=0), _key_usage(signs_certificates=True)]
    root = _sign(authority, authority.name, authority.key.public_key(), start, _AUTHORITY_LIFETIME, extensions)

    subject = x509.Name.from_rfc4514_string(_SERVER_NAME)
    extensions = [
        x509.BasicConstraints(ca=False, path_length=None),
        _key_usage(signs_certificates=False),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.SubjectAlternativeName(names),
    ]
    starts = [start + index * _STAGGER for index in range((_AUTHORITY_LIFETIME - _SERVER_LIFETIME) // _STAGGER + 1)]
    series = [_sign(authority, subject, server_key, each, _SERVER_LIFETIME, extensions) for each in starts]
    write_whole(credentials.renewals, format_chain(series))
    write_whole(credentials.authority, format_chain([root]))
    return [series[0], root]


def _sign(
    authority: _Authority,
    subject: x509.Name,
    key: CertificatePublicKeyTypes,
    start: datetime,
    lifetime: timedelta,
    extensions: Iterable[x509.ExtensionType],
) -> bytes:
    """Returns a certificate in DER."""
    builder = x509.CertificateBuilder(
        issuer_name=authority.name,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=start,
        not_valid_after=start + lifetime,
    )
    key_identifiers = [
        x509.SubjectKeyIdentifier.from_public_key(key),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.key.public_key()),
    ]
    for extension in [*extensions, *key_identifiers]:
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(authority.key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    """Writes the key to a file that only its owner can read, from the moment that it is made."""
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(pem)


def _names_in(certificate: x509.Certificate) -> list[x509.GeneralName]:
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            return list(extension.value)
    return []


def _general_names(hosts: Iterable[str]) -> list[x509.GeneralName]:
    return list(dict.fromkeys(_general_name(host) for host in hosts if host.isascii()))


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.lower().removesuffix("."))
