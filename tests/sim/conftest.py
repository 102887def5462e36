import pytest

SERVER_PROFILE = """
[steps]
1 = "40ms"
64 = "40ms"
"""
DEVICE_PROFILE = """
drafting_power = "4W"
idle_power = "1W"
[steps]
1 = "10ms"
64 = "10ms"
"""
SCENARIO = """
duration = "200s"
server.profile = "server.toml"
workload.reply_tokens = 16000
devices.one = { profile = "device.toml", link = "rtt=20ms", acceptance = 0.8 }
"""


@pytest.fixture
def one_phone(tmp_path):
    """A scenario whose results can be worked out by hand.

    The server's steps take 40 ms, the draft model's passes 10 ms and the round trip 20 ms. The reply never ends.
    """
    (tmp_path / "server.toml").write_text(SERVER_PROFILE)
    (tmp_path / "device.toml").write_text(DEVICE_PROFILE)
    (tmp_path / "one-phone.toml").write_text(SCENARIO)
    return tmp_path / "one-phone.toml"
