"""A real daemon, seen through a plain grpcio client that knows only the .proto."""

import queue
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat

import grpc
import pytest

from edgespec.wire.v1 import edgespec_pb2 as pb
from tests.conftest import EDGESPEC, serving, tiny_target

QUESTION = {"role": "user", "content": "What is the capital of France?"}
ESSAY = {"role": "user", "content": "Write a long essay about rivers."}


def opening(**fields):
    return pb.Up(open={"version": 1, "messages": [QUESTION], "max_tokens": 8} | fields)


def call(channel, messages):
    method = channel.stream_stream("/edgespec.v1.Verifier/Reply", None, pb.Down.FromString)
    return method((each if isinstance(each, bytes) else each.SerializeToString() for each in messages), timeout=120)


def text(downs):
    return "".join(down.commit.text for down in downs)


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server) as channel:
        yield channel


def test_a_plain_client_gets_a_reply(channel):
    opened, *commits = call(channel, [opening(max_tokens=0, logprobs=1)])
    assert opened.opened.prompt[0] == 1
    assert text(commits).startswith("The capital of France is Paris")
    assert all(-3 < each.chosen.logprob < 0 for down in commits for each in down.commit.logprobs)
    assert commits[-1].commit.finish_reason == pb.FINISH_REASON_STOP


def test_a_plain_client_can_draft_in_lockstep(channel):
    expected = [token for down in call(channel, [opening()]) for token in down.commit.tokens]
    ups = queue.Queue()
    ups.put(opening(mode=pb.MODE_LOCKSTEP, rule=pb.RULE_COUPLED))
    downs = call(channel, iter(ups.get, None))
    first = next(down.commit for down in downs if down.HasField("commit"))
    ups.put(pb.Up(draft={"position": first.position + 1, "tokens": [*expected[1:5], 77]}))
    second = next(down.commit for down in downs if down.HasField("commit"))
    ups.put(None)
    downs.cancel()
    assert (list(second.tokens), second.accepted) == (expected[1:6], 4)


def hints(token, count=1):
    columns = {"offsets": bytes(count), "probabilities": bytes(count)}
    return pb.Up(hints=columns | {"parent_keys": [0] * count, "tokens": [token] * count})


LONG = opening(messages=[ESSAY], max_tokens=400)
BAD = [
    ([], "INVALID_ARGUMENT", "must start with Open"),
    ([hints(1)], "INVALID_ARGUMENT", "must start with Open"),
    ([b"\xff\xff"], "INVALID_ARGUMENT", "not a valid edgespec.v1.Up"),
    ([opening(version=2)], "UNIMPLEMENTED", "version 2"),
    ([opening(features=["telepathy"])], "UNIMPLEMENTED", "telepathy"),
    ([opening(messages=[], prompt=[1, 49152])], "INVALID_ARGUMENT", "49152"),
    ([opening(messages=[], prompt=[1] * 600)], "INVALID_ARGUMENT", "600 tokens, but the server's context holds 512"),
    ([opening(messages=[{"role": "user", "content": "a" * 1_000_000}])], "INVALID_ARGUMENT", "512"),
    ([opening(messages=[{"role": "user", "content": " " * 1_000_000}])], "INVALID_ARGUMENT", "512"),
    ([opening(messages=[{"role": "wizard"}])], "INVALID_ARGUMENT", "wizard"),
    ([opening(sampling={"temperature": float("nan")})], "INVALID_ARGUMENT", "temperature"),
    ([LONG, hints(2**32 - 1)], "INVALID_ARGUMENT", "outside the target's vocabulary"),
    ([LONG, pb.Up(hints={"tokens": [1]})], "INVALID_ARGUMENT", "differ in length"),
    ([LONG, LONG], "INVALID_ARGUMENT", "open already"),
    # No commit can come during this prefill, so the hints pass their limit however fast the CPU is.
    (chain([opening(messages=[], prompt=[9] * 500)], repeat(hints(1, 512))), "RESOURCE_EXHAUSTED", "hints"),
]


def test_bad_input_gets_one_clear_error_and_disturbs_no_other_reply(channel):
    other = opening(messages=[ESSAY], max_tokens=100)
    expected = text(call(channel, [other]))
    with ThreadPoolExecutor() as pool:
        during = pool.submit(lambda: text(call(channel, [other])))
        for messages, status, words in BAD:
            with pytest.raises(grpc.RpcError) as caught:
                list(call(channel, messages))
            assert (caught.value.code().name, words in caught.value.details()) == (status, True), caught.value
        assert during.result() == expected


@pytest.mark.parametrize(
    ("fields", "words", "code"),
    [
        ({"prompt": [1] * 512}, "512 tokens", "context_length_exceeded"),
        ({"text": "a" * 1_000_000}, "1000000 characters", "context_length_exceeded"),
        ({"prompt": [49152]}, "49152", None),
    ],
)
def test_a_refusal_with_a_code_sends_it_in_a_trailer(tiny_server, fields, words, code):
    with grpc.insecure_channel(tiny_server) as channel, pytest.raises(grpc.RpcError, match=words) as caught:
        list(call(channel, [opening(messages=[], **fields)]))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert dict(caught.value.trailing_metadata()).get("edgespec-error-code") == code


def test_cancelling_one_of_four_leaves_the_others_unchanged(channel):
    requests = [
        opening(messages=[ESSAY], max_tokens=24, sampling={"seed": seed, "temperature": 1}) for seed in range(3)
    ]
    expected = [text(call(channel, [each])) for each in requests]
    doomed, *others = (call(channel, [each]) for each in [LONG, *requests])
    for _ in range(4):
        next(doomed)
    doomed.cancel()
    assert [text(each) for each in others] == expected


def test_a_second_daemon_on_the_port_exits_and_names_it(tiny_server):
    command = [*EDGESPEC, "serve", "--target", tiny_target(), "--listen", tiny_server]
    second = subprocess.run(command, capture_output=True, text=True)
    (line,) = second.stderr.splitlines()
    assert second.returncode == 1
    assert f"port {tiny_server.split(':')[1]}" in line


def test_sigterm_during_a_reply_stops_the_daemon_cleanly(capfd):
    with serving("--kernel=stock", target=tiny_target()) as daemon, grpc.insecure_channel(daemon.address) as channel:
        downs = call(channel, [LONG])
        assert not next(downs).opened.model.exact
        next(downs)
        daemon.send_signal(signal.SIGTERM)
        assert daemon.wait(30) == 0
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(daemon.address.split(":"))
    assert "Traceback" not in capfd.readouterr().err
