import openai
import pytest

from tests.app.scripted_engine import ScriptedEngine, serving_http


@pytest.fixture(scope="module")
def _shared_engine():
    return ScriptedEngine([])


@pytest.fixture(scope="module")
def scripted_client(_shared_engine):
    """OpenAI's client, for a server whose replies come from `engine`."""
    http_client = openai.DefaultHttpxClient(trust_env=False)
    with (
        serving_http(_shared_engine) as server,
        openai.OpenAI(base_url=f"{server.address}/v1", api_key="unused", http_client=http_client) as client,
    ):
        yield client


@pytest.fixture
def engine(_shared_engine):
    """Its replies say "Paris" until the test gives it other `steps`."""
    vars(_shared_engine).update(vars(ScriptedEngine([([], "Paris")])))
    return _shared_engine
