import pytest

from tests.app.scripted_engine import ScriptedEngine, serving_http


@pytest.fixture(scope="module")
def _scripted_server():
    engine = ScriptedEngine([])
    with serving_http(engine) as server:
        yield engine, server


@pytest.fixture
def engine(_scripted_server):
    """The engine behind `scripted_app`. Its replies say "Paris" until the test gives it other `steps`."""
    engine, _ = _scripted_server
    vars(engine).update(vars(ScriptedEngine([([], "Paris")])))
    return engine


@pytest.fixture
def scripted_app(_scripted_server, engine):
    _, server = _scripted_server
    return server
