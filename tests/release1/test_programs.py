"""A program written against release 1 keeps working: today's public surface holds all of surface.json."""

import asyncio
import json

import pytest

import edgespec
from tests.release1 import surface
from tests.release1.rig import attempt, command, find_program
from tests.release1.surface import broken_facts

RELEASE_1 = json.loads(surface.SNAPSHOT.read_text())


def assert_kept(part, facts):
    broken = broken_facts(RELEASE_1[part], facts)
    assert not broken, "\n".join(broken)


def test_every_export_keeps_its_members_arguments_and_defaults():
    assert_kept("python", surface.python_api())


def test_every_command_keeps_its_flags_choices_and_defaults():
    assert_kept("commands", surface.commands())


def test_every_configuration_key_and_variable_of_serve_still_acts_as_its_flag(tmp_path):
    assert_kept("settings", surface.settings(tmp_path))


def test_the_simulator_keeps_its_built_in_names_defaults_and_columns(tmp_path):
    assert_kept("simulator", surface.simulator(tmp_path))


def test_the_protocol_keeps_its_messages_fields_enums_and_methods():
    assert_kept("protocol", surface.protocol())


def test_every_http_route_keeps_its_status_and_keys(site):
    assert_kept("http", surface.http(site))


def test_every_metric_keeps_its_name_type_and_labels(site):
    assert_kept("metrics", surface.metrics(site))


def test_every_mqtt_topic_keeps_its_keys(site, broker):
    find_program("mosquitto")
    assert_kept("mqtt", surface.mqtt(site, broker))


def test_a_client_streams_a_reply_and_its_totals(site):
    with edgespec.connect(site.server) as client:
        reply = client.generate("d", raw=True, temperature=0, stop="i")
        text = "".join(chunk.text for chunk in reply)
    assert text == reply.totals.text == "efgh"
    assert reply.totals.finish_reason == "stop"


def test_an_asynchronous_client_streams_a_reply_and_its_totals(site):
    async def converse():
        async with edgespec.connect_async(site.server) as client:
            reply = client.generate("d", raw=True, temperature=0, max_tokens=3)
            return [token async for chunk in reply for token in chunk.tokens], reply.totals

    tokens, totals = asyncio.run(converse())
    assert tokens == totals.tokens == list(b"efg")
    assert totals.finish_reason == "length"


def test_a_busy_error_says_when_to_retry():
    assert edgespec.BusyError("full", 2.5).retry_after_s == 2.5


def test_generate_finds_its_server_in_the_environment(site):
    assert command("generate", "a", "--max-tokens=3", "--temperature=0", EDGESPEC_SERVER=site.server) == "nop\n"


@pytest.mark.parametrize("arguments", [["top"], ["generate", "a"]], ids=["top", "generate"])
def test_a_command_finds_its_broker_in_the_environment(site, arguments):
    outcome = attempt(*arguments, EDGESPEC_BROKER="not-a-url", EDGESPEC_SERVER=site.server)
    assert outcome.status == 2
    assert "mqtt[s]://" in outcome.errors


@pytest.mark.parametrize(
    ("name", "then", "now", "holds"),
    [
        ("a default", "1", "1", True),
        ("a default", "1", "2", False),
        ("a choices", ["x"], ["x", "y"], True),
        ("a choices", ["x", "y"], ["x"], False),
        ("a requires", ["x", "y"], ["x"], True),
        ("a requires", ["x"], ["x", "y"], False),
    ],
)
def test_an_addition_breaks_no_fact_unless_it_is_required(name, then, now, holds):
    assert (broken_facts({name: then}, {name: now, "another": 1}) == []) == holds
    assert broken_facts({name: then}, {}) == [f"{name}: is gone"]
