"""Several daemons, with a real mosquitto and a real HAProxy on the shipped configuration."""

import json
import subprocess
from contextlib import ExitStack, closing

import grpc
import paho.mqtt.client as paho
import psutil
import pytest

import edgespec
from edgespec.wire.address import parse_servers
from tests.conftest import EDGESPEC
from tests.server.fleet import (
    LINK,
    SERVER,
    SLOW,
    at,
    broker,
    daemon,
    free_address,
    metrics,
    pair,
    running,
    until,
    whole,
)
from tests.server.test_operation import hold


class Listener:
    """Another MQTT client. It keeps the latest payload on each topic, and all the bytes that it has received."""

    def __init__(self, address):
        self.latest = {}
        self.heard = b""
        self.client = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self.client.on_connect = lambda *_: self.client.subscribe("#")
        self.client.on_message = self.note
        self.client.connect("127.0.0.1", int(address.split(":")[1]))
        self.client.loop_start()

    def note(self, client, data, message):
        self.latest[message.topic] = message.payload
        self.heard += message.payload

    def values(self, kind):
        return [
            json.loads(value)
            for topic, value in self.latest.copy().items()
            if topic.startswith(f"edgespec/{kind}/") and value
        ]

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def start_reply(client, **settings):
    """Starts a slow reply and waits for its first chunk. Returns its totals, and an iterator over the other chunks."""
    reply = client.generate("Hello", **SLOW | settings)
    chunks = iter(reply)
    next(chunks)
    return reply.totals, chunks


@pytest.mark.long
def test_a_device_finds_the_idler_server_and_outlives_the_broker_and_then_the_server(stack, tmp_path):
    address = free_address()
    url = f"mqtt://{address}"
    mosquitto = stack.enter_context(broker(address, tmp_path))
    busy, idle = (stack.enter_context(daemon("--broker", url)) for _ in range(2))
    channel = stack.enter_context(grpc.insecure_channel(busy.address))
    held = [hold(channel, 5) for _ in range(2)]
    with closing(Listener(address)) as heard:
        until(lambda: sorted(each["running"] for each in heard.values("servers")) == [0, 2])
    client = stack.enter_context(edgespec.connect(free_address(), broker=url, link=LINK))
    totals, chunks = start_reply(client, max_tokens=300)
    assert metrics(idle)["vllm:num_requests_running"] == 1

    mosquitto.kill()
    mosquitto.wait()
    stack.enter_context(broker(address, tmp_path))
    heard = stack.enter_context(closing(Listener(address)))
    until(lambda: len(heard.values("servers")) == 2 and heard.values("devices"))
    assert heard.values("devices")[0]["rtt_s"] > 0.02
    view = subprocess.check_output([*EDGESPEC, "top", "--broker", url], text=True)
    assert view.count("serving") == 2
    assert busy.address in view

    idle.kill()
    until(lambda: [each["address"] for each in heard.values("servers")] == [busy.address])
    for each in held:
        each.cancel()
    list(chunks)
    assert totals.tokens == whole(client, seed=1, max_tokens=300).tokens


def test_a_radio_controller_reads_plans_and_reports_channels_and_never_sees_a_token(stack, tmp_path):
    name = "jörg+phone/#1@example.org"
    level = "jörg%2Bphone%2F%231@example.org"
    secret = pair(tmp_path, name)
    address = free_address()
    url = f"mqtt://{address}"
    stack.enter_context(broker(address, tmp_path))
    controller = stack.enter_context(closing(Listener(address)))
    stack.enter_context(daemon("--broker", url, "--credentials", tmp_path))
    until(lambda: controller.values("servers"))
    # The URL's own address is dead. Its token and certificate serve for the server that is announced.
    client = stack.enter_context(edgespec.connect(at(secret, free_address()), broker=url, link=LINK))
    totals, _chunks = start_reply(client, max_tokens=480)

    def plans():
        return [plan for each in controller.values("plans") for plan in each["plans"] if plan["device"] == name]

    assert until(plans)[0]["uplink_share"] == 0
    for junk in ("[", '{"snr": "high"}', '{"uplink_bps": 1e99}'):
        controller.client.publish("edgespec/channels/bob", junk)
    controller.client.publish(f"edgespec/channels/{level}", json.dumps({"uplink_bps": 50_000, "snr": 10}))
    until(lambda: any(0 < plan["uplink_bps"] <= 50_001 for plan in plans()))
    assert f"edgespec/devices/{level}" in controller.latest
    assert not any(each.encode() in controller.heard for each in (parse_servers(secret)[0].token, totals.text[:20]))


COUNTING_POLICY = """
from edgespec.schedulers import Plan


class Counting:
    def plan(self, state, observations):
        state = state or {}
        plans = {}
        for id_, each in observations.devices.items():
            replies = state.setdefault((each.device, each.group), set())
            replies.add(id_)
            fade = each.instant_snr / (each.snr or 1)
            columns = {"replies": len(replies), "staff": each.group == "staff", "fade": fade}
            plans[id_] = Plan(2, transmit_power_w=each.max_transmit_power_w / 4 or None, columns=columns)
        return state, plans
"""


def test_a_live_policy_knows_a_device_across_replies_and_sets_its_power_from_its_channel(stack, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING_POLICY)
    address = free_address()
    stack.enter_context(broker(address, tmp_path))
    controller = stack.enter_context(closing(Listener(address)))
    server = stack.enter_context(daemon("--broker", f"mqtt://{address}", "--policy", tmp_path / "counting.py"))
    client = stack.enter_context(edgespec.connect(server.address, link=LINK, group="staff"))
    list(client.generate("a", max_tokens=1))
    _totals, _chunks = start_reply(client, max_tokens=480)

    def plans():
        return [plan for each in controller.values("plans") for plan in each["plans"]]

    (plan,) = until(lambda: [plan for plan in plans() if plan["columns"]["replies"] == 2])
    assert (plan["columns"]["staff"], plan["transmit_power_w"]) == (1, None)
    channel = {"uplink_bps": 1e6, "snr": 10, "instant_snr": 5, "max_transmit_power_w": 0.2}
    controller.client.publish(f"edgespec/channels/{plan['device']}", json.dumps(channel))
    (plan,) = until(lambda: [plan for plan in plans() if plan["transmit_power_w"]])
    assert (plan["transmit_power_w"], plan["columns"]["fade"]) == (0.05, 0.5)


def test_a_controller_that_comes_late_hears_a_plan_that_does_not_change(stack, tmp_path):
    address = free_address()
    url = f"mqtt://{address}"
    lost = subprocess.run([*EDGESPEC, "top", "--broker", url], capture_output=True, text=True)
    assert (lost.returncode, len(lost.stderr.splitlines()), "refused" in lost.stderr) == (1, 1, True)
    stack.enter_context(broker(address, tmp_path))
    server = stack.enter_context(daemon("--broker", url, "--policy=fixed"))
    _held = hold(stack.enter_context(grpc.insecure_channel(server.address)), 5)
    for _ in range(2):
        with closing(Listener(address)) as heard:
            until(lambda heard=heard: any(each["plans"] for each in heard.values("plans")), 10)


@pytest.mark.long
def test_a_device_leaves_the_broker_between_replies(stack, tmp_path):
    address = free_address()
    url = f"mqtt://{address}"
    stack.enter_context(broker(address, tmp_path))
    stack.enter_context(daemon("--broker", url))
    with closing(Listener(address)) as heard:
        until(lambda: heard.values("servers"))
    client = stack.enter_context(edgespec.connect(free_address(), broker=url, link=LINK))

    def connected():
        ports = [each.raddr.port for each in psutil.Process().net_connections() if each.status == "ESTABLISHED"]
        return int(address.split(":")[1]) in ports

    until(lambda: not connected())
    _, chunks = start_reply(client, max_tokens=100)
    until(connected)
    list(chunks)
    until(lambda: not connected())


def test_a_broker_with_no_server_is_named_beside_the_address_that_was_tried(tmp_path, caplog):
    with broker(address := free_address(), tmp_path), pytest.raises(edgespec.EdgespecError, match="no edgespec server"):
        edgespec.connect(free_address(), broker=f"mqtt://{address}").__enter__()
    assert caplog.text.count(f"the broker at {address} announces no server") == 1


@pytest.mark.long
def test_behind_haproxy_a_chat_finds_its_prefix_cache_and_a_killed_daemon_loses_no_token(stack, tmp_path):
    secret = pair(tmp_path, "ann")
    address = free_address()
    (tmp_path / "haproxy.pem").write_text("".join((tmp_path / f"{n}.pem").read_text() for n in ("certificate", "key")))
    daemons = [stack.enter_context(daemon("--credentials", tmp_path)) for _ in range(3)]
    variables = {"CREDENTIALS": str(tmp_path), "LISTEN": address}
    for number, each in enumerate(daemons, 1):
        variables |= {f"SERVER_{number}": each.address, f"HEALTH_{number}": each.metrics.split(":")[1]}
    stack.enter_context(running("haproxy", "-f", SERVER / "haproxy.cfg", address=address, **variables))
    clients = [stack.enter_context(edgespec.connect(at(secret, address), link=LINK)) for _ in range(12)]

    # Each client asks twice. Its second request must reach the daemon that cached the first one's prompt.
    for _ in range(2):
        replies = [whole(client, seed=1, max_tokens=3) for client in clients]
    counts = [metrics(each) for each in daemons]
    assert sum(each["vllm:prefix_cache_hits_total"] for each in counts) == 12 * (replies[0].prompt_tokens - 1)
    assert sum(each["vllm:generation_tokens_total"] > 0 for each in counts) > 1

    expected = whole(clients[0], seed=1, max_tokens=100).tokens
    replies = [start_reply(client, max_tokens=100) for client in clients]
    victim = max(daemons, key=lambda each: metrics(each)["vllm:num_requests_running"])
    assert metrics(victim)["vllm:num_requests_running"] > 0
    victim.kill()
    for totals, chunks in replies:
        list(chunks)
        assert totals.tokens == expected
