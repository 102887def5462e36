"""The MQTT client, against a real mosquitto."""

import re
from contextlib import closing

from edgespec.wire.mqtt import MqttClient
from tests.server.fleet import free_address, running, until


def test_each_client_has_its_own_id_and_keeps_it_when_it_reconnects(tmp_path):
    address = free_address()
    log = tmp_path / "log"
    (tmp_path / "conf").write_text(f"""
listener {address.split(":")[1]} 127.0.0.1
allow_anonymous true
allow_zero_length_clientid false
user root
log_dest file {log}
""")

    def ids_so_far():
        return re.findall(r"New client connected from \S+ as (\S+)", log.read_text())

    with (
        running("mosquitto", "-c", tmp_path / "conf", address=address),
        closing(MqttClient(f"mqtt://{address}", [])) as first,
    ):
        until(lambda: first.connected)
        first.rest()
        until(lambda: not first.connected)
        first.wake()
        until(lambda: first.connected)
        with closing(MqttClient(f"mqtt://{address}", [])):
            until(lambda: len(ids_so_far()) == 3)
    before, after, other = ids_so_far()
    assert before == after != other
    # MQTT 3.1.1 obliges a broker to accept only ids of this form.
    assert re.fullmatch(r"[0-9a-zA-Z]{1,23}", before)
