"""Makes a self-signed certificate. Devices trust it by its fingerprint, so its names matter only to other clients."""

import ipaddress
import os
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from filelock import FileLock

from edgespec.config.files import write_whole
from edgespec.core.errors import UsageError
from edgespec.credentials.folder import Credentials

_DAYS = 3650
_SUBJECT = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "edgespec")])


def make_certificate(credentials: Credentials, hosts: Iterable[str]) -> None:
    """Unless there is one."""
    try:
        credentials.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make {credentials.folder}: {error.strerror}; give another as --credentials") from None
    with FileLock(credentials.folder / "tokens.lock"):
        if credentials.certificate.exists():
            return
        if credentials.key.exists():
            raise UsageError(f"{credentials.key} has no certificate.pem beside it; put that there, or delete the key")
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        names = x509.SubjectAlternativeName([_name(host) for host in dict.fromkeys(hosts) if host.isascii()])
        period = now - timedelta(days=1), now + timedelta(days=_DAYS)
        builder = x509.CertificateBuilder(_SUBJECT, _SUBJECT, key.public_key(), x509.random_serial_number(), *period)
        certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
        pem = serialization.Encoding.PEM
        with open(credentials.key, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        write_whole(credentials.certificate, certificate.public_bytes(pem))


def lacks_name(credentials: Credentials, host: str) -> bool:
    """Whether the certificate is one that was made here, for other hosts."""
    certificate = x509.load_pem_x509_certificate(credentials.certificate.read_bytes())
    names = (each.value for each in certificate.extensions if isinstance(each.value, x509.SubjectAlternativeName))
    return certificate.issuer == _SUBJECT and not any(_name(host) in each for each in names)


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host.lower())
