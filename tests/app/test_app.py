"""The app backend, through the real `openai` package."""

import http.client
import json
import signal

import jiter
import jsonschema
import openai
import pytest

import edgespec
from tests.conftest import SMALL, app_on, serving, tiny_target
from tests.device.test_client import STALL

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
ESSAY = [{"role": "user", "content": "Write a long essay about rivers."}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "size": {"enum": ["small", "large"]}},
    "required": ["city", "size"],
    "additionalProperties": False,
}


def client_of(app):
    return openai.OpenAI(
        base_url=f"{app.address}/v1",
        api_key="unused",
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


@pytest.fixture
def client(app):
    with client_of(app) as client:
        yield client


@pytest.fixture
def tiny_client(tiny_app):
    with client_of(tiny_app) as client:
        yield client


def chat(client, messages=FRANCE, **settings):
    return client.chat.completions.create(model="any", messages=messages, **settings)


def test_a_chat_has_the_daemons_own_text_and_counts(client, server):
    with edgespec.connect(server, drafter="none") as direct:
        reply = direct.generate(ESSAY, seed=5, temperature=1, max_tokens=20)
        list(reply)
    answer = chat(client, ESSAY, seed=5, temperature=1, max_tokens=20)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (reply.totals.text, "length")
    # The template's 30 tokens, and the message's 7.
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (37, 20, 57)
    assert answer.model == SMALL == client.models.list().data[0].id == client.models.retrieve(SMALL).id


def test_text_parts_are_joined_by_line_breaks(tiny_client):
    def reply_to(content):
        return chat(tiny_client, [{"role": "user", "content": content}], temperature=0, max_tokens=8).choices[0]

    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    assert reply_to(parts) == reply_to("One\ntwo") != reply_to("One two")


def test_requests_work_as_real_clients_send_them(client):
    parts = [{"type": "text", "text": "What is the capital of France?"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts, "name": "a"}]
    extras = {"user": "u", "tools": [], "logit_bias": {}, "seed": -1, "extra_body": {"something_new": 1, "top_k": -1}}
    settings = {"max_completion_tokens": 30, "stop": "ris", "temperature": 0, "stream_options": {"include_usage": True}}
    *chunks, last = chat(client, messages, stream=True, **settings, **extras)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).endswith("Pa")
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (last.choices, last.usage.completion_tokens > 0) == ([], True)


def test_choices_differ_repeat_with_their_seed_and_stream_alike(client):
    settings = {"model": "any", "messages": ESSAY, "n": 3, "seed": 1, "temperature": 1.2, "max_tokens": 12}
    whole = client.chat.completions.create(**settings, logprobs=True, top_logprobs=2)
    texts = ["", "", ""]
    for chunk in client.chat.completions.create(**settings, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == [choice.message.content for choice in whole.choices]
    assert (len(set(texts)), whole.usage.completion_tokens) == (3, 36)
    for choice in whole.choices:
        assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
        assert all(entry.logprob <= entry.top_logprobs[0].logprob < 0 for entry in choice.logprobs.content)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_continues_its_text_with_no_template(client, server, stream):
    settings = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 2}
    with edgespec.connect(server, drafter="none") as direct:
        reply = direct.generate(raw=True, server_lookup=False, **settings)
        first, second = (chunk.text for chunk in reply)
    assert reply.totals.prompt_tokens == 5
    answer = client.completions.create(model="any", logprobs=1, stream=stream, **settings)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == first + second
    offsets = [offset for choice in choices if choice.logprobs for offset in choice.logprobs.text_offset]
    assert offsets == [0, len(first)]


@pytest.mark.parametrize("seed", range(3))
def test_a_reply_follows_its_schema(client, seed):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    (choice,) = chat(client, ESSAY, response_format=form, seed=seed, temperature=1.5).choices
    jsonschema.validate(json.loads(choice.message.content), CITY)
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("seed", range(3))
def test_json_mode_gives_an_object(client, seed):
    messages = [{"role": "user", "content": "Give the capital of France as JSON with one key."}]
    (choice,) = chat(client, messages, response_format={"type": "json_object"}, seed=seed, max_tokens=80).choices
    # So small a model may ramble to the limit. What it has written must then be the start of an object.
    partial = "trailing-strings" if choice.finish_reason == "length" else False
    assert isinstance(jiter.from_json(choice.message.content.encode(), partial_mode=partial), dict)


def test_drafts_that_break_a_schema_are_simply_rejected(server):
    def tokens(drafter, **settings):
        with edgespec.connect(server, drafter=drafter) as client:
            reply = client.generate(ESSAY, seed=2, json_schema=CITY, **settings)
            return [token for chunk in reply for token in chunk.tokens]

    assert tokens(SMALL, mode="lockstep", rule="coupled") == tokens("none")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"logit_bias": {"5": 10}}, "logit_bias is not supported"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 99}, "n is 99"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ({"response_format": {"type": "json_object", "schema": {"type": "colour"}}}, "schema cannot be followed"),
        ({"response_format": {"type": "json_object", "schema": {"$ref": "#/nowhere"}}}, "schema cannot be followed"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_done_is_refused_by_name(tiny_client, settings, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        chat(tiny_client, stream=stream, **settings)
    assert caught.value.type == "invalid_request_error"
    assert caught.value.code is None


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_has_openais_error_code(tiny_client, stream):
    with pytest.raises(openai.BadRequestError, match="context holds 512") as caught:
        chat(tiny_client, [{"role": "user", "content": "word " * 600}], stream=stream)
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", "context_length_exceeded")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("size", [3_000, 400_000, 4_000_000])
@pytest.mark.parametrize("through", ["app", "daemon"])
def test_a_prompt_of_any_size_over_the_context_has_the_code_and_litellms_words(tiny_app, tiny_daemon, through, size):
    text = "word " * (size // 5)
    with client_of(tiny_app if through == "app" else tiny_daemon.http) as client:
        for create, prompt in [
            (client.chat.completions.create, {"messages": [{"role": "user", "content": text}]}),
            (client.completions.create, {"prompt": text}),
            (client.responses.create, {"input": text}),
        ]:
            with pytest.raises(openai.BadRequestError, match="this model's maximum context length is") as caught:
                create(model="any", **prompt)
            assert caught.value.code == "context_length_exceeded"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_raw_prompt_has_control_tokens_only_if_it_asks_or_gives_their_ids(tiny_client):
    def complete(prompt, **extra):
        answer = tiny_client.completions.create(model="any", prompt=prompt, seed=1, max_tokens=4, extra_body=extra)
        return answer.usage.prompt_tokens, [choice.text for choice in answer.choices]

    # In SmolLM2's vocabulary this control token has the id 1. As text it is 7 tokens.
    _, as_text = complete("<|im_start|>")
    _, as_control = complete([1])
    assert complete("<|im_start|>") == (7, as_text)
    assert complete("<|im_start|>", special_tokens=True) == (1, as_control)
    assert complete(["<|im_start|>", [1]]) == (8, as_text + as_control)
    with pytest.raises(openai.BadRequestError, match="vocabulary"):
        complete([10**6])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_continued_message_is_the_same_as_its_prompt_written_out(tiny_client):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Count."},
        {"role": "assistant", "content": "One, two,"},
    ]
    written_out = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nCount.<|im_end|>\n<|im_start|>assistant\nOne, two,"
    )
    settings = {"seed": 3, "max_tokens": 4}
    as_vllm_asks = {"continue_final_message": True, "add_generation_prompt": False}
    continued = chat(tiny_client, messages, **settings, extra_body=as_vllm_asks)
    raw = tiny_client.completions.create(
        model="any", prompt=written_out, **settings, extra_body={"special_tokens": True}
    )
    assert continued.usage.prompt_tokens == raw.usage.prompt_tokens
    assert continued.choices[0].message.content == raw.choices[0].text


def test_a_repeated_prompt_counts_as_cached(tiny_client):
    messages = [{"role": "user", "content": "Nobody else has sent this. " * 20}]
    first, second = (chat(tiny_client, messages, max_tokens=1, n=2).usage for _ in range(2))
    # The first may find the template's system prompt, of under 30 tokens. A prompt's last token is always run.
    assert first.prompt_tokens_details.cached_tokens < 30
    assert second.prompt_tokens_details.cached_tokens == second.prompt_tokens - 1


def test_only_a_strict_schema_is_refused_for_what_no_grammar_can_follow(tiny_client):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}, "required": ["tags"]}

    def ask(**strictness):
        response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **strictness}}
        return chat(tiny_client, response_format=response_format, max_tokens=2).choices[0].message.content

    assert ask().startswith("{")
    with pytest.raises(openai.BadRequestError, match="tags"):
        ask(strict=True)


@pytest.mark.parametrize(
    ("path", "headers", "body", "status"),
    [
        ("/v1/completions", {}, '{"prompt": "a", "max_tokens": 1}', 200),
        ("/v1/completions", {"Origin": "http://elsewhere.example"}, '{"prompt": "a"}', 403),
        ("/v1/completions", {"Origin": "null"}, '{"prompt": "a"}', 403),
        ("/v1/completions", {"Host": "rebound.example", "Origin": "http://rebound.example"}, '{"prompt": "a"}', 403),
        ("/v1/completions", {}, "[", 400),
        ("/v1/completions", {}, '{"prompt": "a", "stop": "\\ud800"}', 400),
        ("/v1/completions", {}, " " * ((8 << 20) + 1), 413),
        ("/v1/completions", {}, '{"prompt": "a", "n_predict": 1}', 200),
        ("/v1/completions", {}, '{"prompt": "a", "skip_special_tokens": false}', 400),
        ("/v1/completions", {}, '{"prompt": "a", "max_tokens": 1, "n_predict": -1, "samplers": []}', 200),
        ("/v1/embeddings", {}, "{}", 404),
        ("/completions", {}, '{"prompt": "a", "max_tokens": 1}', 200),
        ("/v2/completions", {}, "{}", 404),
    ],
    ids=lambda value: str(value)[:24],
)
def test_other_origins_and_malformed_requests_get_an_error_in_openais_shape(tiny_app, path, headers, body, status):
    connection = http.client.HTTPConnection(tiny_app.address.removeprefix("http://"))
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    assert (response.status, "error" in json.load(response)) == (status, status != 200)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_cancels_its_reply(stream):
    with serving("--policy", STALL, target=tiny_target()) as daemon, app_on(daemon.address) as app:
        connection = http.client.HTTPConnection(app.address.removeprefix("http://"))
        connection.request("POST", "/v1/chat/completions", json.dumps({"messages": ESSAY, "stream": stream, "seed": 1}))
        assert daemon.stdout.readline() == "stalled\n"
        connection.close()
        assert daemon.stdout.readline() == "cancelled\n"
        assert client_of(app).models.list().data
        app.send_signal(signal.SIGTERM)
        assert app.wait(30) == 0
