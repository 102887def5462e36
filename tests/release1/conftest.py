import pytest

from tests.release1 import rig


@pytest.fixture(scope="session")
def broker():
    """None without mosquitto, so that only the test of MQTT is skipped."""
    try:
        rig.find_program("mosquitto")
    except pytest.skip.Exception:
        yield None
        return
    with rig.running_broker() as address:
        yield address


@pytest.fixture(scope="session")
def site(tmp_path_factory, broker):
    with rig.running_site(tmp_path_factory.mktemp("site"), broker) as running:
        yield running
