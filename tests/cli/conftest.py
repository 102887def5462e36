import socket

import pytest


@pytest.fixture
def closed_address():
    """A loopback address that refuses connections. The test holds its port, so no other program can listen there."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"
