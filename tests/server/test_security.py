"""TLS, tokens, and what keeps devices apart."""

import json
import ssl
import subprocess

import grpc
import openai
import psutil
import pytest

import edgespec
from edgespec.wire.address import parse_servers
from edgespec.wire.v1 import edgespec_pb2 as pb
from tests.conftest import EDGESPEC, app_on
from tests.server.fleet import LINK, SLOW, at, daemon, metrics, pair, until, whole

SECRET = "The combination is 4711."


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operator") / "credentials"
    urls = {name: pair(folder, name) for name in ("ann", "bob")}
    with daemon("--credentials", folder) as process:
        process.folder = folder
        process.urls = {name: at(url, process.address) for name, url in urls.items()}
        yield process


def stream(process, name, **fields):
    """Opens a reply through grpcio, which checks the certificate as any TLS client would."""
    trust = grpc.ssl_channel_credentials((process.folder / "certificate.pem").read_bytes())
    method = grpc.secure_channel(process.address, trust).stream_stream(
        "/edgespec.v1.Verifier/Reply", pb.Up.SerializeToString, pb.Down.FromString
    )
    token = parse_servers(process.urls[name])[0].token
    return method(iter([pb.Up(open={"version": 1} | fields)]), metadata=[("authorization", f"Bearer {token}")])


def test_pair_keeps_no_token_and_guards_its_key(secured):
    stored = "".join(path.read_text() for path in secured.folder.iterdir())
    assert parse_servers(secured.urls["ann"])[0].token not in stored
    assert (secured.folder / "key.pem").stat().st_mode & 0o077 == 0
    assert pair(secured.folder, "--list").split()[:2] == ["ann", "bob"]


def test_pair_names_an_address_or_a_folder_that_will_not_work(tmp_path):
    def run_pair(folder, address="127.0.0.1:1"):
        command = [*EDGESPEC, "pair", "ann", "--credentials", tmp_path / folder, "--address", address]
        result = subprocess.run(command, capture_output=True, text=True)
        return result.returncode, result.stderr.splitlines()[-1]

    for address in ("One.example:1", "one.example:2", "127.0.0.1:1"):
        assert "not made for" not in run_pair("a", address)[1]
    assert "not made for two.example" in run_pair("a", "two.example:1")[1]
    (tmp_path / "a" / "certificate.pem").unlink()
    for words, (status, line) in {
        "delete the key": run_pair("a"),
        "cannot make": run_pair("a/key.pem"),
        "cannot connect to 0.0.0.0": run_pair("b", "0.0.0.0:7450"),
    }.items():
        assert (status, words in line) == (2, True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda url: url.replace("://", "://x"), "token is unknown or revoked"),
        (lambda url: url[:-64] + "0" * 64, "certificate is not the one in the URL"),
        (lambda url: url.partition("?")[0], "TLS failed: self.signed"),
        (lambda url: url.partition("@")[2].partition("?")[0], "if it has TLS, the URL"),
        (lambda url: url[:-3], "copy the whole line"),
    ],
)
def test_a_device_with_a_wrong_url_is_told_why_and_its_token_is_not_shown(secured, change, words):
    with pytest.raises(edgespec.EdgespecError, match=words) as caught, edgespec.connect(change(secured.urls["ann"])):
        pass
    assert parse_servers(secured.urls["ann"])[0].token not in str(caught.value)


def test_closing_a_client_closes_its_socket_even_if_the_server_does_not_answer(secured):
    def sockets_to_the_daemon():
        port = int(secured.address.rpartition(":")[2])
        return {each.laddr for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port}

    before = sockets_to_the_daemon()
    server = psutil.Process(secured.pid)
    try:
        with edgespec.connect(secured.urls["ann"]):
            assert sockets_to_the_daemon() - before
            server.suspend()
        assert not sockets_to_the_daemon() - before
    finally:
        server.resume()


def test_a_token_works_at_once_and_its_revocation_ends_a_running_reply(secured):
    with edgespec.connect(at(pair(secured.folder, "eve"), secured.address), link=LINK) as client:
        chunks = iter(client.generate("Hello", **SLOW | {"max_tokens": 490}))
        next(chunks)
        pair(secured.folder, "eve", "--revoke")
        with pytest.raises(edgespec.UsageError, match="revoked"):
            list(chunks)
    with edgespec.connect(secured.urls["ann"]) as client:
        assert len(whole(client, max_tokens=5).tokens) == 5


def test_a_stolen_credential_and_reply_id_reach_nothing_of_another_device(secured):
    def hits(name, **fields):
        before = metrics(secured)["vllm:prefix_cache_hits_total"]
        list(stream(secured, name, **ask | fields))
        return metrics(secured)["vllm:prefix_cache_hits_total"] - before

    ask = {"prompt": range(100, 200), "max_tokens": 2, "credential": b"same", "reply_id": b"same"}
    assert [hits("ann"), hits("bob"), hits("ann")] == [0, 0, 99]
    # This lockstep reply stays open, because it waits for a draft.
    held = stream(secured, "ann", **ask | {"mode": pb.MODE_LOCKSTEP, "rule": pb.RULE_COUPLED})
    next(down for down in held if down.HasField("commit"))
    hits("bob")
    assert held.is_active()
    assert hits("ann") == 99
    with pytest.raises(grpc.RpcError, match="ABORTED"):
        list(held)


@pytest.mark.parametrize("command", [["serve", "--target=a/b"], ["app"]])
def test_listening_beyond_loopback_needs_pairing_or_a_flag(command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    result = subprocess.run([*EDGESPEC, *command, "--listen=0.0.0.0:0"], capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "edgespec pair" in line, "--insecure" in line) == (2, True, True)


def test_no_prompt_or_token_reaches_the_log(tmp_path, capfd):
    url = pair(tmp_path, "ann")
    with daemon("--credentials", tmp_path) as process, edgespec.connect(at(url, process.address)) as client:
        reply = whole(client, SECRET, max_tokens=20)
        with pytest.raises(edgespec.UsageError, match="4711"):
            whole(client, json_schema={"type": SECRET})
        until(lambda: metrics(process).get("edgespec_refusals_total"))
        process.terminate()
        process.wait()
    printed = capfd.readouterr().err
    assert not any(each in printed for each in ("4711", parse_servers(url)[0].token, reply.text[:12]))
    replies = [json.loads(line) for line in printed.splitlines() if "reply ended" in line]
    assert [(each["device"], each["outcome"], each["tokens"]) for each in replies] == [
        ("ann", "length", 20),
        ("ann", "INVALID_ARGUMENT", 0),
    ]


def test_the_app_beside_the_daemon_wants_tls_and_keeps_each_users_cache_apart(secured):
    def ask(name, token=None):
        trust = ssl.create_default_context(cafile=secured.folder / "certificate.pem")
        http = openai.DefaultHttpxClient(verify=trust, trust_env=False)
        key = parse_servers(secured.urls[name])[0].token
        before = metrics(secured)["vllm:prefix_cache_hits_total"]
        with openai.OpenAI(base_url=f"{app.address}/v1", api_key=token or key, http_client=http) as client:
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": SECRET}], max_tokens=2)
        return metrics(secured)["vllm:prefix_cache_hits_total"] > before

    with app_on(secured.urls["ann"], "--credentials", str(secured.folder)) as app:
        assert app.address.startswith("https://")
        assert [ask("ann"), ask("bob"), ask("bob")] == [False, False, True]
        with pytest.raises(openai.AuthenticationError):
            ask("ann", "guess")
