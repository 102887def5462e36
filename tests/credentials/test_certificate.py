"""What a new certificate promises, and what survives its renewal."""

import asyncio
import hashlib
import ssl
import subprocess
from contextlib import suppress
from datetime import timedelta
from itertools import product

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import edgespec
from edgespec.credentials.certificate import Renewal, make_certificate, renew_certificate
from edgespec.credentials.chain import expires_at, matches_pin
from edgespec.credentials.folder import Credentials
from edgespec.credentials.serving import keep_renewed, renew_if_due
from edgespec.wire.address import Endpoint, parse_servers
from tests.app.raw_http import HELLO, bearer, request
from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.conftest import serving, tiny_target
from tests.credentials.certificates import DER, PEM, handshake, key_pem, presented, sign, stored, write_self_signed
from tests.server.fleet import at, pair, until, whole


@pytest.fixture
def credentials(tmp_path, backdate):
    """Their certificate was made 400 days ago."""
    credentials = Credentials(tmp_path)
    backdate(400)
    make_certificate(credentials, ["edge.example.org", "192.0.2.7"])
    backdate(0)
    return credentials


@pytest.mark.parametrize("is_renewed", [False, True])
def test_a_certificate_meets_apples_rules(credentials, is_renewed):
    """The rules are those of support.apple.com/103769."""
    if is_renewed:
        renew_certificate(credentials)
    chain = stored(credentials.folder)
    server = chain[0]
    assert server.not_valid_after_utc - server.not_valid_before_utc < timedelta(days=825)
    assert list(server.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value) == [
        x509.ObjectIdentifier("1.3.6.1.5.5.7.3.1")
    ]
    assert (
        x509.DNSName("edge.example.org") in server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    )
    assert {(each.signature_hash_algorithm.name, each.public_key().curve.name) for each in chain} == {
        ("sha256", "secp256r1")
    }
    assert [expires_at(each.public_bytes(DER)) for each in chain] == [each.not_valid_after_utc for each in chain]


def test_a_client_that_trusts_the_authority_or_a_copy_of_the_certificate_outlives_renewals(credentials, backdate):
    copies = [credentials.authority.read_text(), credentials.certificate.read_text()]
    pin = credentials.fingerprint()
    for days_ago in (300, 200, 0):
        backdate(days_ago)
        assert renew_certificate(credentials) is Renewal.SAME_AUTHORITY
        assert renew_certificate(credentials) is Renewal.NONE_NEWER
        assert credentials.fingerprint() == pin
        for copy, host in product(copies, ["edge.example.org", "192.0.2.7", "localhost", "::1"]):
            handshake(credentials.certificate, credentials.key, trusting=copy, host=host)
    assert len(stored(credentials.folder)) == 3


def test_no_key_in_the_folder_can_vouch_for_another_site(credentials, tmp_path_factory):
    assert [path for path in credentials.folder.iterdir() if b"PRIVATE KEY" in path.read_bytes()] == [credentials.key]
    key = serialization.load_pem_private_key(credentials.key.read_bytes(), None)
    server, authority = stored(credentials.folder)
    assert authority.public_key() != key.public_key()

    other_key = ec.generate_private_key(ec.SECP256R1())
    other = sign("other.example.org", other_key, subject="CN=other", issuer=server.subject, issuer_key=key)
    both = tmp_path_factory.mktemp("other") / "both.pem"
    both.write_bytes(other.public_bytes(PEM) + server.public_bytes(PEM) + key_pem(other_key))
    with pytest.raises(ssl.SSLCertVerificationError, match="invalid CA"):
        handshake(both, both, trusting=credentials.authority.read_text(), host="other.example.org", strict=False)


def test_a_new_host_takes_a_new_authority_and_keeps_the_pin(credentials):
    pin = credentials.fingerprint()
    assert renew_certificate(credentials, ["chat.edge.example.org"]) is Renewal.NEW_AUTHORITY
    for host in ("edge.example.org", "chat.edge.example.org"):
        handshake(credentials.certificate, credentials.key, trusting=credentials.authority.read_text(), host=host)
    assert matches_pin(credentials.chain(), pin)


def test_a_pin_refuses_a_chain_that_only_quotes_the_pinned_certificate(credentials):
    stranger = sign("edge.example.org", ec.generate_private_key(ec.SECP256R1()), subject="CN=edgespec server")
    assert not matches_pin([stranger.public_bytes(DER), *credentials.chain()], credentials.fingerprint())


@pytest.mark.parametrize(("age_days", "is_renewed"), [(700, False), (810, True), (2000, True)])
def test_a_certificate_is_renewed_only_near_or_past_its_end(tmp_path, backdate, age_days, is_renewed):
    credentials = Credentials(tmp_path)
    backdate(age_days)
    make_certificate(credentials, [])
    backdate(0)
    before = credentials.certificate.read_text()
    renew_if_due(credentials)
    assert (credentials.certificate.read_text() != before) == is_renewed
    handshake(credentials.certificate, credentials.key, trusting=before, host="localhost")


def test_an_authority_that_has_run_out_is_replaced_and_the_pin_holds(tmp_path, backdate):
    credentials = Credentials(tmp_path)
    backdate(20 * 365)
    make_certificate(credentials, [])
    backdate(0)
    pin = credentials.fingerprint()
    renew_if_due(credentials)
    handshake(credentials.certificate, credentials.key, trusting=credentials.authority.read_text(), host="localhost")
    assert matches_pin(credentials.chain(), pin)


def test_an_operators_own_certificate_is_never_replaced_and_its_end_is_logged(tmp_path, caplog):
    async def check_once():
        task = asyncio.create_task(keep_renewed(Credentials(tmp_path)))
        while not caplog.records:
            await asyncio.sleep(0.01)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    own = write_self_signed(tmp_path, "CN=Example Ltd", days=5)
    asyncio.run(check_once())
    assert "get a new one from its issuer" in caplog.text
    assert Credentials(tmp_path).chain() == [own]


def test_an_http_server_renews_its_certificate_by_itself(tmp_path, backdate):
    backdate(810)
    make_certificate(Credentials(tmp_path), [])
    backdate(0)
    first = stored(tmp_path)[0].public_bytes(DER)
    with serving_http(ScriptedEngine([]), credentials=Credentials(tmp_path)) as app:
        until(lambda: presented(app.address) != first)
        assert presented(app.address) == stored(tmp_path)[0].public_bytes(DER)


@pytest.mark.long
def test_a_running_daemon_takes_each_new_certificate_on_both_ports_and_all_stay_paired(tmp_path, backdate):
    def check_paired():
        with edgespec.connect(at(url, daemon.address)) as client:
            assert len(whole(client, max_tokens=2, seed=1).tokens) == 2
        with grpc.secure_channel(daemon.address, grpc.ssl_channel_credentials(trusted.read_bytes())) as channel:
            assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.SERVING
        body = HELLO | {"max_tokens": 1}
        assert request(daemon.http, body=body, headers=bearer(token), certificate=trusted).status == 200

    def both_present():
        (certificate,) = {presented(daemon.address), presented(daemon.http.address)}
        return certificate

    folder = tmp_path / "credentials"
    backdate(810)
    url = pair(folder, "ann")
    backdate(0)
    (endpoint,) = parse_servers(url)
    token = endpoint.token
    trusted = tmp_path / "copy.pem"
    trusted.write_bytes((folder / "certificate.pem").read_bytes())
    flags = "--credentials", folder, "--http=127.0.0.1:0"
    with serving(*flags, target=tiny_target(), stderr=subprocess.PIPE) as daemon:
        until(lambda: hashlib.sha256(presented(daemon.address)).digest() != endpoint.pin)
        check_paired()
        pair(folder, "--renew", address="edge.example.org:7450")
        trusted.write_bytes((folder / "authority.crt").read_bytes())
        renewed = stored(folder)[0].public_bytes(DER)
        assert both_present() == renewed
        check_paired()

        # An operator copies two files, and connections arrive between the two.
        own_key = rsa.generate_private_key(65537, 2048)
        (folder / "key.pem").write_bytes(key_pem(own_key))
        assert both_present() == renewed
        own = write_self_signed(folder, "CN=Example Ltd", own_key)
        assert both_present() == own
        with pytest.raises(edgespec.EdgespecError, match="not the one in the URL"):
            check_paired()
        daemon.terminate()
        assert "the certificate stays as it was" in daemon.stderr.read()


def test_after_a_renewal_of_release_1s_folder_devices_still_get_the_very_certificate_that_they_pin(tmp_path):
    old = write_self_signed(tmp_path)
    token = Credentials(tmp_path).issue("ann")
    with serving("--credentials", tmp_path, "--http=127.0.0.1:0", target=tiny_target()) as daemon:
        assert presented(daemon.http.address) == old
        pair(tmp_path, "--renew")
        assert presented(daemon.address) == old
        assert presented(daemon.http.address) == stored(tmp_path)[0].public_bytes(DER) != old
        handshake(
            tmp_path / "certificate.pem",
            tmp_path / "key.pem",
            trusting=(tmp_path / "authority.crt").read_text(),
            host="localhost",
        )
        url = Endpoint("127.0.0.1", 1, token, hashlib.sha256(old).digest()).url
        with edgespec.connect(at(url, daemon.address)) as client:
            assert len(whole(client, max_tokens=2, seed=1).tokens) == 2
    assert pair(tmp_path, "bob").endswith(hashlib.sha256(old).hexdigest())
