"""Makes a self-signed TLS certificate.

A device trusts the certificate by its fingerprint, so the host names in it matter only to other clients, such as curl.
"""

import ipaddress
import os
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from edgespec.config.files import write_whole
from edgespec.core.errors import UsageError
from edgespec.credentials.folder import Credentials

_LIFETIME = timedelta(days=3650)
# A client whose clock is behind by this much still accepts a new certificate.
_CLOCK_SKEW = timedelta(days=1)
_SUBJECT = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "edgespec")])


def make_certificate(credentials: Credentials, hosts: Iterable[str]) -> None:
    """Writes a key and a certificate for `hosts` into the folder, unless it has a certificate already."""
    try:
        credentials.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {credentials.folder}: {error.strerror}; give another as --credentials") from None
    with credentials.lock():
        if credentials.certificate.exists():
            return
        if credentials.key.exists():
            raise UsageError(f"{credentials.key} has no certificate.pem beside it; put that there, or delete the key")
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = _self_sign(key, hosts)
        _write_key(credentials.key, key)
        write_whole(credentials.certificate, certificate.public_bytes(serialization.Encoding.PEM))


def lacks_name(credentials: Credentials, host: str) -> bool:
    """Returns whether the certificate is a self-signed one from `make_certificate` that does not name `host`."""
    certificate = x509.load_pem_x509_certificate(credentials.certificate.read_bytes())
    if certificate.issuer != _SUBJECT:
        return False
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName) and _general_name(host) in extension.value:
            return False
    return True


def _self_sign(key: ec.EllipticCurvePrivateKey, hosts: Iterable[str]) -> x509.Certificate:
    names = [_general_name(host) for host in dict.fromkeys(hosts) if host.isascii()]
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=_SUBJECT,
        subject_name=_SUBJECT,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _CLOCK_SKEW,
        not_valid_after=now + _LIFETIME,
    )
    return builder.add_extension(x509.SubjectAlternativeName(names), critical=False).sign(key, hashes.SHA256())


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    """Writes the key to a file that only its owner can read, from the moment that it is made."""
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(pem)


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.lower())
