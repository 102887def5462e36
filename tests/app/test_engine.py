"""The HTTP layer over an engine that is not the client."""

from contextlib import ExitStack

import openai
import pytest

from edgespec.core.errors import BusyError, EdgespecError, UsageError
from edgespec.core.prompt import TextPart
from tests.app.scripted_engine import ScriptedEngine, serving_http
from tests.app.test_app import chat, client_of

STEPS = [([], "Paris"), ([" is"], " nice")]


def test_each_choice_reaches_the_engine_with_its_text_parts_and_its_own_seed():
    engine = ScriptedEngine(STEPS)
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    with serving_http(engine) as app, client_of(app) as client:
        answer = chat(client, [{"role": "user", "content": parts}], n=2, seed=5)
    assert [choice.message.content for choice in answer.choices] == ["Paris is nice"] * 2
    assert (answer.model, answer.usage.completion_tokens) == ("scripted", 6)
    first, second = (reply.request for reply in engine.replies)
    assert first.prompt.messages[0].parts == second.prompt.messages[0].parts == (TextPart("One"), TextPart("two"))
    assert first.sampling.seed == 5 != second.sampling.seed


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (UsageError("too long", code="context_length_exceeded"), 400, "context_length_exceeded"),
        (UsageError("the server's context holds 512"), 400, None),
        (BusyError("full"), 429, None),
        (EdgespecError("gone"), 503, None),
    ],
)
def test_an_errors_class_and_code_decide_the_response_and_its_words_do_not(error, status, code):
    with (
        serving_http(ScriptedEngine([], error=error)) as app,
        client_of(app) as client,
        pytest.raises(openai.APIStatusError) as caught,
    ):
        chat(client, stream=True)
    assert (caught.value.status_code, caught.value.code) == (status, code)


def test_an_error_after_the_first_chunk_is_the_streams_last_event():
    with serving_http(ScriptedEngine(STEPS, error=EdgespecError("gone"))) as app, client_of(app) as client:
        chunks = chat(client, stream=True)
        assert [next(chunks).choices[0].delta.content for _ in STEPS] == ["Paris", " is nice"]
        with pytest.raises(openai.APIError, match="gone"):
            next(chunks)


def test_open_replies_are_limited_until_their_clients_disconnect():
    engine = ScriptedEngine(STEPS, hangs=True)
    with serving_http(engine) as app, client_of(app) as client:
        with ExitStack() as streams:
            for _ in range(4):
                streams.enter_context(chat(client, n=16, stream=True))
            with pytest.raises(openai.RateLimitError, match="over 64 replies"):
                chat(client, stream=True)
        assert all(reply.cancelled.wait(60) for reply in engine.replies)
        engine.hangs = False
        assert len(chat(client, n=16).choices) == 16
