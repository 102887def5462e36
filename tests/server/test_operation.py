"""Configuration, admission, health, metrics and the drain, on live daemons."""

import json
import re
import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import edgespec
from edgespec.cli import config, serve
from edgespec.wire.v1 import edgespec_pb2 as pb
from tests.app.test_app import client_of
from tests.conftest import DIRECT, app_on
from tests.server.fleet import LINK, SERVER, SLOW, daemon, metrics, until, whole
from tests.server.test_daemon import call, opening


@pytest.fixture(scope="module")
def small():
    """A daemon whose KV cache has room for only one reply of 200 tokens."""
    with daemon("--config", SERVER / "edgespec.toml", "--context=256", "--cache-tokens=256", "--queue=2") as process:
        yield process


def hold(channel, tokens=200, **fields):
    """Opens a lockstep reply that never drafts, and so holds its KV cache until it is cancelled."""
    request = opening(messages=[], prompt=[9] * tokens, mode=pb.MODE_LOCKSTEP, rule=pb.RULE_COUPLED, **fields)
    return call(channel, [request])


def test_flags_override_the_environment_which_overrides_the_file(tmp_path, monkeypatch):
    text = 'target = "m.gguf"\nqueue = 1\ncache-tokens = 100\nthreads = 3\ninsecure = true\n[set]\nbarrier = "5ms"\n'
    (tmp_path / "e.toml").write_text(text.replace("\n", "\r\n"), "utf-16")
    for name, value in {"CONFIG": tmp_path / "e.toml", "QUEUE": 2, "CACHE_TOKENS": 200, "INSECURE": "no"}.items():
        monkeypatch.setenv(f"EDGESPEC_{name}", str(value))
    got = config.resolve(serve.add_arguments, ["--queue=3"])
    assert (got.queue, got.cache_tokens, got.threads, got.device_replies, got.insecure) == (3, 200, 3, 16, False)
    assert (got.target, got.set) == (str(tmp_path / "m.gguf"), [("barrier", "5ms")])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("queu = 1", "did you mean queue"),
        ("queue = 0", "e.toml, argument --queue"),
        ("listen = [1]", "one value"),
        ("drain = 10", "e.toml, argument --drain: .* unit"),
        ("http = 17451", "e.toml, argument --http: .* HOST:PORT"),
        ('target = "\\u0000"', "e.toml, target has a zero"),
        ("uplink = 5", "e.toml, argument --uplink"),
        ("public_url = 'chat'", "e.toml, argument --public-url"),
        ("queue = 1\nqueue = 2", "e.toml .* set twice"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_the_file(tmp_path, text, words):
    (tmp_path / "e.toml").write_text(text)
    with pytest.raises(edgespec.UsageError, match=words):
        config.resolve(serve.add_arguments, ["--config", str(tmp_path / "e.toml")])


def test_the_shipped_file_shows_every_flag_with_a_value_that_works(tmp_path):
    (tmp_path / "e.toml").write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", (SERVER / "edgespec.toml").read_text()))
    got = config.resolve(serve.add_arguments, ["--config", str(tmp_path / "e.toml")])
    assert {name for name, value in vars(got).items() if value is None} == {"gpu_layers"}


def test_a_key_can_be_appended_to_the_shipped_file(tmp_path):
    (tmp_path / "e.toml").write_text((SERVER / "edgespec.toml").read_text() + 'alias = "office"\n')
    got = config.resolve(serve.add_arguments, ["--config", str(tmp_path / "e.toml")])
    assert (got.alias, got.set) == ("office", [])


def test_health_and_reflection_answer_a_stock_client(small):
    with grpc.insecure_channel(small.address) as channel:
        ask = health_pb2.HealthCheckRequest(service="edgespec.v1.Verifier")
        assert health_pb2_grpc.HealthStub(channel).Check(ask).status == health_pb2.HealthCheckResponse.SERVING
        file = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol("edgespec.v1.Verifier")
    assert [method.name for method in file.service[0].method] == ["Describe", "Reply"]


def test_metrics_count_a_reply_and_cover_the_dashboard_and_the_manual(small):
    before = metrics(small)
    with edgespec.connect(small.address) as client:
        totals = whole(client, max_tokens=20)
        with pytest.raises(edgespec.UsageError):
            whole(client, "word " * 300)
    after = until(lambda: (now := metrics(small)).get("edgespec_refusals_total") and now)
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert (grown["vllm:generation_tokens_total"], grown["vllm:prompt_tokens_total"]) == (20, totals.prompt_tokens)
    assert grown["vllm:request_success_total"] == grown["vllm:time_to_first_token_seconds_count"] == 1
    panels = json.loads((SERVER / "grafana.json").read_text())["panels"]
    drawn = re.findall(r"(?:vllm:|edgespec_|process_)\w+", " ".join(t["expr"] for p in panels for t in p["targets"]))
    assert set(drawn) <= after.keys()
    ours = {re.sub("_(bucket|count|sum|created)$", "", name) for name in after if not name.startswith("process_")}
    assert ours == set(
        re.findall(r"`((?:vllm:|edgespec_)\w+)`", (SERVER.parent / "docs/reference/operating.md").read_text())
    )


def test_a_full_server_tells_each_queued_reply_its_place_and_then_refuses_saying_when_to_retry(small):
    with grpc.insecure_channel(small.address) as channel, app_on(small.address) as app, client_of(app) as http:
        running = hold(channel)
        next(down for down in running if down.HasField("commit"))
        waiting = []
        for place in (1, 2):
            waiting.append(hold(channel))
            assert next(down.queued.place for down in waiting[-1] if down.HasField("queued")) == place
        with edgespec.connect(small.address) as client, pytest.raises(edgespec.BusyError, match="again in") as caught:
            whole(client)
        assert 1 <= caught.value.retry_after_s <= 60
        with pytest.raises(openai.RateLimitError) as refused:
            http.chat.completions.create(model="any", messages=[{"role": "user", "content": "a"}])
        assert int(refused.value.response.headers["retry-after"]) >= 1
        running.cancel()
        next(down for down in waiting[0] if down.HasField("commit"))
        assert next(down.queued.place for down in waiting[1] if down.HasField("queued")) == 1
        for each in waiting:
            each.cancel()


def test_replies_that_outgrow_the_cache_are_preempted_and_not_lost(small):
    def ask(seed):
        with edgespec.connect(small.address) as client:
            return whole(client, seed=seed, max_tokens=200).tokens

    expected = [ask(0), ask(1)]
    before = metrics(small)["vllm:num_preemptions_total"]
    with ThreadPoolExecutor() as pool:
        until(lambda: list(pool.map(ask, (0, 1))) == expected and metrics(small)["vllm:num_preemptions_total"] > before)
        assert list(pool.map(ask, (0, 1))) == expected


def test_one_device_cannot_take_more_than_its_share_and_a_reader_that_stops_is_dropped(tmp_path):
    (tmp_path / "p.py").write_text("""
from edgespec.schedulers import Plan
from edgespec.server import calls
calls.MAX_UNREAD = 50
class NoDrafts:
    def plan(self, state, seen):
        return None, dict.fromkeys(seen.devices, Plan(0))
""")
    small_window = [("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0)]
    with (
        daemon("--device-replies=2", "--policy", tmp_path / "p.py", "--context=2000") as process,
        grpc.insecure_channel(process.address, small_window) as channel,
        edgespec.connect(process.address) as other,
    ):
        held = [hold(channel, 5), hold(channel, 5)]
        for each in held:
            next(each)
        with pytest.raises(grpc.RpcError, match="2 replies open"):
            list(hold(channel, 5))
        for each in held:
            each.cancel()
        until(lambda: metrics(process).get("vllm:request_success_total") == 2)
        unread = call(channel, [opening(max_tokens=1900, logprobs=20, sampling={"temperature": 1})])
        until(lambda: metrics(process)["vllm:request_success_total"] == 3)
        assert metrics(process)["vllm:generation_tokens_total"] < 1000
        assert len(whole(other, max_tokens=5).tokens) == 5
        unread.cancel()


@pytest.mark.long
def test_sigterm_lets_a_short_reply_finish_and_moves_a_long_one(caplog):
    with ExitStack() as stack:
        first = stack.enter_context(daemon("--drain=2s"))
        second = stack.enter_context(daemon())
        client = stack.enter_context(edgespec.connect(f"{first.address},{second.address}", link=LINK))
        replies = [client.generate("Hello", **SLOW | {"max_tokens": count}) for count in (8, 120)]
        streams = [iter(reply) for reply in replies]
        for chunks in streams:
            next(chunks)
        first.send_signal(signal.SIGTERM)
        list(streams[0])
        with pytest.raises(urllib.error.HTTPError, match="404"):
            DIRECT.open(f"http://{first.metrics}/health")
        assert not caplog.records
        list(streams[1])
        assert first.wait(30) == 0
        assert 0 < metrics(second)["vllm:generation_tokens_total"] < 120
        assert replies[1].totals.tokens == whole(client, seed=1, max_tokens=120).tokens
