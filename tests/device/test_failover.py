"""The real client and real daemons, when a link or a server fails."""

import socket
import threading
from contextlib import closing, suppress

import grpc
import pytest

import edgespec
from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED
from edgespec.wire.v1 import edgespec_pb2 as pb
from tests.conftest import serving, tiny_target

ESSAY = "Write a long essay about rivers."
SETTINGS = {"seed": 3, "max_tokens": 120}
LIST = {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 12, "maxItems": 12}
# A reply's first commits fit in this many bytes, and its last does not.
MID_REPLY_BYTES = 1500


class Tunnel:
    """Relays connections to `server`. The first goes silent, with no reset, after `down_bytes` have come down."""

    def __init__(self, server, down_bytes):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self._bytes_left = down_bytes
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[server], daemon=True).start()

    def close(self):
        for sock in [self._listener, *self._sockets]:
            # Closing alone would leave a socket open for as long as a thread waits on it.
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def _accept(self, server):
        with suppress(OSError):
            while True:
                device, _ = self._listener.accept()
                daemon = socket.create_connection(server.split(":"))
                is_first = not self._sockets
                self._sockets += [device, daemon]
                relay_down = self._relay_until_silent if is_first else self._relay
                threading.Thread(target=relay_down, args=[daemon, device], daemon=True).start()
                relay_up = self._relay_while_audible if is_first else self._relay
                threading.Thread(target=relay_up, args=[device, daemon], daemon=True).start()

    def _relay(self, source, sink):
        with suppress(OSError):
            while data := source.recv(4096):
                sink.sendall(data)

    def _relay_until_silent(self, source, sink):
        with suppress(OSError):
            while data := source.recv(4096):
                passed = data[: self._bytes_left]
                self._bytes_left -= len(passed)
                sink.sendall(passed)

    def _relay_while_audible(self, source, sink):
        with suppress(OSError):
            while data := source.recv(4096):
                if self._bytes_left:
                    sink.sendall(data)


def text(address, **settings):
    with edgespec.connect(address) as client:
        return "".join(chunk.text for chunk in client.generate(ESSAY, **SETTINGS, **settings))


@pytest.mark.long
def test_a_link_that_swallows_packets_is_noticed_and_the_reply_resumes_inside_json(tiny_server, caplog):
    with closing(Tunnel(tiny_server, MID_REPLY_BYTES)) as tunnel, edgespec.connect(tunnel.address) as client:
        chunks = iter(client.generate(ESSAY, **SETTINGS, json_schema=LIST))
        start = next(chunks).text
        assert "lost the server" not in caplog.text
        assert start + "".join(chunk.text for chunk in chunks) == text(tiny_server, json_schema=LIST)
    assert caplog.text.count("lost the server") == 1


def test_a_reply_moves_to_the_next_server_when_its_own_dies(tiny_server, caplog):
    # The tunnel holds back the reply's end, so that the server dies in the middle of it on any CPU.
    with (
        serving(target=tiny_target()) as first,
        closing(Tunnel(first.address, MID_REPLY_BYTES)) as tunnel,
        edgespec.connect(f"{tunnel.address},{tiny_server}") as client,
    ):
        chunks = iter(client.generate(ESSAY, **SETTINGS))
        start = next(chunks).text
        first.kill()
        tunnel.close()
        assert start + "".join(chunk.text for chunk in chunks) == text(tiny_server)
    assert f"lost the server at {tunnel.address}" in caplog.text


def test_servers_that_do_not_answer_are_skipped_or_all_named(tiny_server):
    with socket.socket() as one, socket.socket() as two:
        for sock in (one, two):
            sock.bind(("127.0.0.1", 0))
        dead = [f"127.0.0.1:{sock.getsockname()[1]}" for sock in (one, two)]
        assert text(",".join([*dead, tiny_server])) == text(tiny_server)
        with pytest.raises(edgespec.EdgespecError, match=f"{dead[0]} .* or {dead[1]} .*--server HOST:PORT"):
            text(",".join(dead))


def test_a_refusal_is_not_retried_and_keeps_its_code(tiny_server, caplog):
    with edgespec.connect(tiny_server) as client, pytest.raises(edgespec.UsageError) as raised:
        list(client.generate("one two " * 300))
    assert raised.value.code == CONTEXT_LENGTH_EXCEEDED
    assert not caplog.records


@pytest.mark.long
def test_pings_during_a_long_silence_do_not_end_a_call(caplog):
    lockstep = pb.Up(open={"version": 1, "prompt": [1, 2, 3], "max_tokens": 8, "mode": pb.MODE_LOCKSTEP})
    with (
        serving("--policy=fixed", "--set=barrier=10s", target=tiny_target()) as daemon,
        edgespec.connect(daemon.address) as client,
        grpc.insecure_channel(daemon.address) as channel,
    ):
        # A lockstep reply that never drafts holds the other's round at the barrier, for five pings.
        reply = channel.stream_stream("/edgespec.v1.Verifier/Reply", pb.Up.SerializeToString, pb.Down.FromString)
        silent = reply(iter([lockstep]))
        next(down for down in silent if down.HasField("commit"))
        chunks = client.generate(ESSAY, seed=3, mode="lockstep", max_tokens=2)
        assert sum(len(chunk.tokens) for chunk in chunks) == 2
    assert not caplog.records
