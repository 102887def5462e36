"""Certificates that edgespec's own code did not make, and ways to see which one a server presents."""

import socket
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM
DER = serialization.Encoding.DER


def sign(host, key, *, subject, issuer=None, issuer_key=None, days=3650):
    name = x509.Name.from_rfc4514_string(subject)
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer or name, name, key.public_key(), x509.random_serial_number(), now - timedelta(1), now + timedelta(days)
    )
    names = x509.SubjectAlternativeName([x509.DNSName(host)])
    return builder.add_extension(names, critical=False).sign(issuer_key or key, hashes.SHA256())


def key_pem(key):
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def write_self_signed(folder, subject="CN=edgespec", key=None, days=3650):
    """By default the files are like release 1's. Returns the certificate in DER."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    certificate = sign("localhost", key, subject=subject, days=days)
    (folder / "key.pem").write_bytes(key_pem(key))
    (folder / "certificate.pem").write_bytes(certificate.public_bytes(PEM))
    return certificate.public_bytes(DER)


def stored(folder):
    return x509.load_pem_x509_certificates((folder / "certificate.pem").read_bytes())


def presented(address):
    """Returns the certificate that the server at HOST:PORT gives a new connection, in DER."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_alpn_protocols(["h2", "http/1.1"])
    host, port = address.removeprefix("https://").split(":")
    with context.wrap_socket(socket.create_connection((host, port))) as connection:
        return connection.getpeercert(binary_form=True)


def handshake(chain_file, key_file, *, trusting, host, strict=True):
    """Runs a TLS handshake in memory, through OpenSSL. Raises if the client refuses the server."""
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(chain_file, key_file)
    client_context = ssl.create_default_context(cadata=trusting)
    client_context.verify_flags = ssl.VERIFY_X509_STRICT if strict else ssl.VERIFY_DEFAULT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context.wrap_bio(down, up, server_hostname=host)
    server = server_context.wrap_bio(up, down, server_side=True)
    for side in (client, server):
        try:
            side.do_handshake()
        except ssl.SSLWantReadError:
            continue
    client.do_handshake()
