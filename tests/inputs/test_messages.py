"""Whatever comes over a network or a command line gives a value or a clear error."""

import json
import random
from contextlib import closing
from dataclasses import replace

import pytest
from google.protobuf.message import DecodeError

from edgespec.app.body_parser import _load_object
from edgespec.app.openai.completion_request import read_completion_request
from edgespec.app.openai.responses_request import read_responses_request
from edgespec.cli import top
from edgespec.core.errors import Refusal, UsageError
from edgespec.core.messages import Cancel, Commit, Open, Report
from edgespec.device.discovery import Discovery
from edgespec.schedulers.registry import BUILT_IN
from edgespec.server.announce import read_channel
from edgespec.wire import codec, mqtt
from edgespec.wire.address import Endpoint, format_address, parse_servers
from edgespec.wire.v1 import edgespec_pb2 as pb
from tests.fakes import Hashing, World, plain, request
from tests.inputs.damage import SCALE, VALUES, check, in_bytes, in_fields, in_table, in_text
from tests.inputs.samples import DOWNS, DRAFT, HINTS, OPENS, REPORT

UPS = [*OPENS, HINTS, DRAFT, REPORT]


def test_any_message_from_a_device_is_decoded_or_refused():
    def read(data):
        try:
            return codec.decode_up(pb.Up.FromString(data))
        except DecodeError:
            raise UsageError("not protobuf; servicer.py refuses this one") from None

    check(codec.decode_up, lambda rng: in_fields(rng, rng.choice(UPS)), 3000)
    check(read, lambda rng: in_bytes(rng, rng.choice(UPS).SerializeToString()), 3000)


def test_any_message_from_a_server_is_decoded_as_its_kind():
    for seed in range(1000 * SCALE):
        rng = random.Random(seed)
        down = in_fields(rng, rng.choice(DOWNS))
        assert type(codec.decode_down(down)).__name__.lower() == down.WhichOneof("kind")


@pytest.mark.parametrize("policy", BUILT_IN)
def test_whatever_the_codec_lets_through_leaves_the_verifier_and_other_replies_sound(policy):
    other = request(max_tokens=8)
    expected = plain(Hashing(), other)

    def converse(ups):
        world = World(policy=BUILT_IN[policy](), context=64)
        answers = []
        other_answers = []
        world.server.call(other_answers.append)(other)
        call = world.server.call(answers.append)
        try:
            for index, message in enumerate(map(codec.decode_up, ups)):
                call(replace(message, device="a") if isinstance(message, Open) else message)
                world.clock.run(0.1 * (index + 1))
        finally:
            call(Cancel())
            world.clock.run()
            commits = [answer for answer in other_answers if isinstance(answer, Commit)]
            assert [token for commit in commits for token in commit.tokens] == expected
        for each in answers:
            if isinstance(each, Refusal):
                raise each
            codec.encode_down(each)

    def damage(rng):
        first = rng.choice(OPENS[:4])
        ups = [first, REPORT, DRAFT if first.open.mode else HINTS]
        ups[index] = in_fields(rng, ups[index := rng.randrange(3)])
        return ups

    check(converse, damage, 60)


def test_any_address_or_pairing_url_is_read_or_refused_without_showing_the_token():
    def read(text):
        try:
            endpoints = parse_servers(text)
        except UsageError as error:
            assert "SECRET" not in str(error) or "@" not in text.split(",")[0]
            raise
        for each in endpoints:
            assert 0 <= each.port <= 65535
            assert parse_servers(each.url if each.token else format_address(each.host, each.port)) == [each]

    texts = [f"edgespec://SECRET@edge.example:7450?certificate={'ab' * 32},[::1]:1", "127.0.0.1:7450"]
    check(read, lambda rng: in_text(rng, rng.choice(texts)), 3000)


def test_any_brokers_url_is_read_or_refused():
    def read(text):
        root, settings = mqtt.parse_broker(text)
        # MQTT carries these as UTF-8.
        assert f"{root}{settings['username']}{settings['password']}".encode()
        assert 0 < settings["port"] <= 65535

    texts = ["mqtt://me:pass%40word@edge.example:1883/site", "mqtt://[::1]"]
    check(read, lambda rng: in_text(rng, rng.choice(texts)), 2000)


def test_any_payload_on_the_broker_is_used_or_ignored(monkeypatch):
    async def stay_away(_):
        pass

    monkeypatch.setattr(mqtt.MqttClient, "_stay_connected", stay_away)
    valid = {
        "servers/a": {"address": "127.0.0.1:2", "model": "m", "running": 1, "waiting": 0, "cache_usage": 0.5},
        "devices/b": {"server": "a", "rtt_s": 0.02, "tokens_per_s": 9, "drafted": 0.5, "battery": 1},
        "plans/a": {"plans": [{"device": "b", "draft_length": 4}]},
        "channels/b": {"uplink_bps": 1e6, "snr": 10},
    }
    listed = Endpoint("127.0.0.1", 1)
    discovery = Discovery("mqtt://127.0.0.1:1", [listed])
    found = set()
    with closing(discovery.board) as client:
        for seed in range(1000 * SCALE):
            rng = random.Random(seed)
            for topic, value in valid.items():
                payload = json.dumps(in_table(rng, value, [*VALUES, None, "\x1b[2J", "\ud800"])).encode()
                client._store(topic, in_bytes(rng, payload) if seed % 3 == 0 else payload)
            servers = discovery.servers(None)
            assert listed in servers
            assert all(line.isprintable() for line in top._view(client))
            measured = read_channel(client, "b")
            assert Report(uplink_bps=measured.get("uplink_bps", 0), snr=measured.get("snr", 0))
            found.add(len(servers))
    assert found == {1, 2}


@pytest.mark.parametrize("chat", [True, False])
def test_any_request_to_the_app_is_read_or_refused(chat):
    function = {"name": "f", "description": "d", "parameters": {"type": "object"}, "strict": True}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    body = {"n": 2, "seed": 1, "stop": ["x"], "temperature": 1, "top_k": 4, "max_tokens": 5, "stream_options": {}}
    body |= {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}}}
    if chat:
        body |= {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
                {"role": "assistant", "tool_calls": [call], "reasoning_content": "So"},
                {"role": "tool", "tool_call_id": "1", "content": "2"},
            ],
            "tools": [{"type": "function", "function": function}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "chat_template_kwargs": {"a": 1},
            "logprobs": True,
            "top_logprobs": 2,
        }
    else:
        body |= {"prompt": "Hi", "logprobs": 2}

    def damage(rng):
        data = json.dumps(in_table(rng, body, [*VALUES, None, "\ud800"])).encode()
        return in_bytes(rng, data) if rng.random() < 0.2 else data

    check(lambda data: read_completion_request(_load_object(data), chat=chat), damage, 1500)


def test_any_request_to_the_responses_api_is_read_or_refused():
    body = {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "So"}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Well"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
        ],
        "tools": [{"type": "function", "name": "f", "description": "d", "parameters": {"type": "object"}}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": "object"}, "strict": True}},
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["message.output_text.logprobs"],
        "metadata": {"title": "Hi"},
    }
    body |= {"top_logprobs": 2, "max_output_tokens": 5, "temperature": 1}

    def read(data):
        echoed_fields = read_responses_request(_load_object(data)).echoed_fields
        assert json.dumps(echoed_fields, ensure_ascii=False, allow_nan=False).encode()

    check(read, lambda rng: json.dumps(in_table(rng, body, [*VALUES, None, "\ud800"])).encode(), 1500)
