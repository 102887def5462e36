"""The chat settings through the Python client and a real daemon, with SmolLM2."""

import json
from urllib.error import HTTPError

import jsonschema
import pytest

import edgespec
from tests.chat.letters import tool
from tests.conftest import DIRECT

CITY = {"properties": {"city": {"enum": ["Bern", "Köln"]}}, "required": ["city"], "additionalProperties": False}
TOOLS = [tool(CITY, "weather", description="The forecast")]
# SmolLM2's control tokens.
IM_START, IM_END = 1, 2


@pytest.fixture
def generate(tiny_server):
    with edgespec.connect(tiny_server, drafter="none") as client:

        def totals(prompt, **settings):
            reply = client.generate(prompt, **{"temperature": 0, "max_tokens": 4} | settings)
            list(reply)
            return reply.totals

        yield totals


def test_smollm2_calls_a_tool_and_reads_its_result(generate):
    chat = [{"role": "user", "content": "Will it rain in Bern? \ud83d"}]
    first = generate(chat, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=200)
    [call] = first.tool_calls
    assert (call.name, first.finish_reason, first.text) == ("weather", "tool_calls", "")
    jsonschema.validate(json.loads(call.arguments), CITY)
    chat += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call.id, "content": "No."}]
    auto, none = (generate(chat, tools=TOOLS, tool_choice=choice).prompt_tokens for choice in ("auto", "none"))
    assert auto > none == generate(chat).prompt_tokens


def test_token_ids_control_tokens_and_a_continued_message_make_the_same_prompt(generate):
    assert generate("<|im_start|>", raw=True).prompt_tokens == 7
    as_text = generate("<|im_start|><|im_end|>", raw=True, special_tokens=True)
    assert (as_text.prompt_tokens, as_text.tokens) == (2, generate([IM_START, IM_END]).tokens)

    chat = [{"role": "system", "content": "Rhyme."}, {"role": "assistant", "content": "Roses are "}]
    continued = generate(chat, continue_final_message=True)
    spelled = generate(
        "<|im_start|>system\nRhyme.<|im_end|>\n<|im_start|>assistant\nRoses are ", raw=True, special_tokens=True
    )
    assert (continued.prompt_tokens, continued.tokens) == (spelled.prompt_tokens, spelled.tokens)


def test_a_lenient_schema_and_the_stop_string_cross_the_wire(generate):
    schema = {"type": "string", "enum": ["one two"], "format": "path"}
    totals = generate("Hi", json_schema=schema, strict_schema=False, stop=[*map(str, range(99)), " t"], max_tokens=20)
    assert (totals.text, totals.stop) == ('"one', " t")
    with pytest.raises(edgespec.UsageError, match="path"):
        generate("Hi", json_schema=schema)


def test_the_tokens_that_a_schema_forces_are_drafted_and_the_text_is_the_same(generate):
    words = "The rain in Spain stays mainly in the plain"
    drafted, plain = (
        generate("Hi", json_schema={"const": words}, max_tokens=30, server_lookup=on) for on in (True, False)
    )
    assert json.loads(drafted.text) == words
    assert drafted.tokens == plain.tokens
    assert drafted.sources.count("server_grammar") >= len(words.split()) / 2
    assert not plain.accepted


def test_a_repeated_prompt_is_reported_as_cached(generate):
    first, second = (generate("word " * 50) for _ in range(2))
    assert first.cached_tokens < 50 < second.cached_tokens < second.prompt_tokens


@pytest.mark.parametrize(
    "prompt",
    [
        "word " * 600,
        "word " * 80_000,
        "word " * 10**6,
        [5] * 600,
        [40_000] * (2**20 + 1),
        [{"role": "user", "content": "a"}] * 5000,
    ],
    ids=["3 kB", "400 kB", "5 MB", "ids", "a million ids", "messages"],
)
def test_a_prompt_of_any_size_over_the_context_has_the_code_and_the_words_that_litellm_knows(generate, prompt):
    with pytest.raises(edgespec.UsageError, match="this model's maximum context length is") as caught:
        generate(prompt)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("size", [400_000, 2_000_000, (8 << 20) + 1])
def test_an_http_request_of_any_size_over_the_context_has_them_too(tiny_daemon, size):
    body = json.dumps({"messages": [{"role": "user", "content": "a" * size}]}).encode()
    with pytest.raises(HTTPError) as caught:
        DIRECT.open(f"{tiny_daemon.http.address.rstrip('/')}/v1/chat/completions", body)
    with caught.value as response:
        error = json.load(response)["error"]
    assert error["code"] == "context_length_exceeded"
    assert "this model's maximum context length is" in error["message"]
