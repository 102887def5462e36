import pytest

from tests.conftest import serving
from tests.images.pictures import tiny_vision_flags


@pytest.fixture(scope="session")
def seeing_daemon():
    with serving(*tiny_vision_flags(), "--policy=fixed", "--http=127.0.0.1:0") as process:
        yield process
        assert process.poll() is None
