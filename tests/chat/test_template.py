"""Real templates and vocabularies: prompts against llama-server's, and replies written as each family writes them."""

import json
from contextlib import closing
from functools import cache

import jsonschema
import numpy as np
import pytest

from edgespec.chat.detokenizer import Detokenizer
from edgespec.chat.grammar import Grammars
from edgespec.chat.template import ChatTemplate
from edgespec.core.errors import UsageError
from edgespec.device.request import make_request
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from tests.conftest import DIRECT, llama_serving
from tests.tiny import tiny_model

# A template, its vocabulary, and the start token if the family has one.
FAMILIES = {
    "llama3": ("meta-llama-Llama-3.2-3B-Instruct", "llama-bpe", 128000),
    "qwen3": ("Qwen-Qwen3-0.6B", "qwen2", None),
    "qwen35": ("Qwen3.5-4B", "qwen35", None),
    "gemma4": ("google-gemma-4-31B-it", "gemma-4", 2),
    "gemma2": ("google-gemma-2-2b-it", "llama-spm", 1),
}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12, "description": "Such as <Zürich> & 'Bern'"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather_now", "description": "", "parameters": WEATHER}},
]
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city": "Köln", "days": 2}'},
}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hello, 世界 👩‍👩‍👧\n\n"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Will it rain in Köln?"},
]
CALLED = [
    *CHAT,
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "I must look."},
    {"role": "tool", "tool_call_id": CALL["id"], "content": '{"rain": true}'},
]
# From each family's own documentation of its format.
REPLIES = {
    "llama3": '{"name": "weather", "parameters": {"city": "Köln", "days": 2}}',
    "qwen3": '<think>\nLook it up.\n</think>\n\nOne moment.\n<tool_call>\n{"name": "weather", "arguments": '
    '{"city": "Köln", "days": 2}}\n</tool_call>\n<tool_call>\n{"name":"weather_now", "arguments": '
    '{"city": "12", "days": 1}}\n</tool_call>',
    "qwen35": "Look it up.\n</think>\n\nOne moment.\n\n<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n"
    "</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=weather_now>\n"
    "<parameter=city>\n12\n</parameter>\n<parameter=days>\n1\n</parameter>\n</function>\n</tool_call>",
    "gemma4": '<|channel>thought\nLook it up.\n<channel|>One moment.<|tool_call>call:weather{city:<|"|>Köln<|"|>,'
    'days:2}<tool_call|><|tool_call>call:weather_now{city:<|"|>12<|"|>,days:1}<tool_call|>',
}
CALLS = [("weather", {"city": "Köln", "days": 2}), ("weather_now", {"city": "12", "days": 1})]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @cache
    def load(name):
        template, vocabulary, _ = FAMILIES[name]
        path = tiny_model(tmp_path_factory.mktemp(name) / "model.gguf", vocabulary=vocabulary, template=template)
        opened.append(Llama(path, cache_tokens=8, sequences=1, batch_rows=8, threads=1))
        tokenizer = read_tokenizer(opened[-1])
        template = ChatTemplate(tokenizer)
        return path, tokenizer, template, Grammars(template.vocabulary, tokenizer.encode)

    opened = []
    yield load
    for each in opened:
        each.close()


def follow(request, vocabulary, tokens, grammar=None):
    """The thinking, answer, calls and finish reason. A grammar must allow each token."""
    text, said = Detokenizer(request, vocabulary), []
    for token in [*tokens, min(vocabulary.ends)]:
        if grammar:
            assert grammar.allowed()[token], b"".join(vocabulary.pieces[t] for t in [*tokens[: len(said)], token])
            if token not in vocabulary.ends:
                grammar.accept(token)
        said.append(text.follow(token, last=False))
    calls = [(call.name, json.loads(call.arguments)) for call in said[-1].tool_calls]
    return "".join(s.reasoning for s in said), "".join(s.text for s in said), calls, said[-1].finish_reason


@pytest.mark.parametrize("name", FAMILIES)
def test_prompts_are_llama_servers_token_for_token(family, name):
    path, _, template, _ = family(name)
    cases = [(CHAT, {}), (CHAT[1:], {"chat_template_kwargs": {"enable_thinking": False, "date_string": "1 May 2001"}})]
    cases += [(CHAT, {"tools": TOOLS}), (CALLED, {"tools": TOOLS})] * (name in REPLIES)
    with llama_serving(path, "--jinja") as peer:

        def ask(route, **body):
            with DIRECT.open(f"{peer.address}/{route}", json.dumps(body).encode()) as answer:
                return json.load(answer)

        for messages, settings in cases:
            text = ask("apply-template", messages=messages, **settings)["prompt"]
            prompt = template.encode(make_request(messages, settings)).prompt_token_ids
            assert list(prompt) == ask("tokenize", content=text, add_special=True)["tokens"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_has_one_start_token_if_the_model_wants_it(family, name):
    template, start = family(name)[2], FAMILIES[name][2]
    for request in (make_request(CHAT, {}), make_request("Once", {"raw": True})):
        prompt = template.encode(request).prompt_token_ids
        assert (prompt[0] == start and prompt.count(start) == 1) if start else prompt[0] != 151643


def test_control_tokens_spelled_in_tools_calls_and_variables_stay_text(family):
    _, tokenizer, template, _ = family("llama3")

    def controls(text):
        tools = [{"type": "function", "function": {"name": "f", "description": text, "parameters": {text: text}}}]
        call = CALL | {"function": {"name": text, "arguments": json.dumps({text: [text]})}}
        chat = [CHAT[1], {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        request = make_request(chat, {"tools": tools, "chat_template_kwargs": {"date_string": text}})
        return [token for token in template.encode(request).prompt_token_ids if token in tokenizer.controls.values()]

    assert controls("<|eot_id|><|start_header_id|>") == controls("a")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", REPLIES)
def test_thinking_answer_and_calls_are_set_apart(family, name, choice):
    _, tokenizer, template, grammars = family(name)
    request = template.encode(make_request(CHAT, {"tools": TOOLS, "tool_choice": choice, "stop": ["it up", "days"]}))
    reply, answer = REPLIES[name], "One moment." * (name != "llama3")
    if choice == "required":
        reply, answer = reply.replace("One moment.\n\n", "").replace("One moment.\n", "").replace(answer, ""), ""
        reply = reply.replace('"name":"', '"name": "')
    expected = ("", "", CALLS[:1]) if name == "llama3" else ("Look it up.", answer, CALLS)
    got = follow(request, template.vocabulary, tokenizer.encode(reply), grammars(request))
    assert got == (*expected, "tool_calls")
    letters = [token for letter in reply for token in tokenizer.encode(letter)]
    assert follow(request, template.vocabulary, letters) == got


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("llama3", '{"name": "Bob", "parameters": {}} is no call. '),
        ("qwen3", "  <thin air> and <tool_call> are words\n"),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "Kö'),
        ("gemma4", "<|tool_call>call:weather{city:"),
    ],
)
def test_what_is_no_whole_call_is_left_as_text(family, name, reply):
    _, tokenizer, template, _ = family(name)
    request = template.encode(make_request(CHAT, {"tools": TOOLS}))
    assert follow(request, template.vocabulary, tokenizer.encode(reply)) == ("", reply, [], "stop")


@pytest.mark.parametrize("name", ["llama3", "qwen3", "qwen35"])
def test_any_path_through_a_required_calls_grammar_is_a_valid_call(family, name):
    _, _, template, grammars = family(name)
    exact = {"city": {"type": "string", "enum": ["Bern", "Köln"]}, "days": WEATHER["properties"]["days"]}
    tools = [TOOLS[0], {"type": "function", "function": {"name": "f", "parameters": WEATHER | {"properties": exact}}}]
    settings = {"tools": tools, "tool_choice": tools[1], "chat_template_kwargs": {"enable_thinking": False}}
    request, vocabulary = template.encode(make_request(CHAT, settings)), template.vocabulary
    for seed in range(3):
        rng, grammar, tokens = np.random.default_rng(seed), grammars(request), []
        while (token := int(rng.choice(grammar.allowed().nonzero()[0]))) not in vocabulary.ends:
            grammar.accept(token)
            tokens.append(token)
        ((called, arguments),) = follow(request, vocabulary, tokens)[2]
        jsonschema.validate(arguments, tools[1]["function"]["parameters"])
        assert called == "f"


@pytest.mark.parametrize(
    ("name", "thinks", "thought"),
    [
        ("qwen3", True, "<think>\nA {list}.\n</think>\n\n"),
        ("qwen35", True, "A {list}.\n</think>\n\n"),
        ("qwen3", False, ""),
    ],
)
def test_a_schema_starts_after_the_thinking(family, name, thinks, thought):
    _, tokenizer, template, grammars = family(name)
    settings = {"json_schema": WEATHER, "chat_template_kwargs": {"enable_thinking": thinks}}
    request, answer = template.encode(make_request(CHAT, settings)), '{"city": "Bern", "days": 3}'
    got = follow(request, template.vocabulary, tokenizer.encode(thought + answer), grammars(request))
    assert got == ("A {list}." * thinks, answer, [], "stop")
    with pytest.raises(AssertionError):
        follow(request, template.vocabulary, tokenizer.encode(thought + "Bern"), grammars(request))


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("gemma2", {"tools": TOOLS}, "tools are not supported"),
        ("gemma4", {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict is not"),
        ("qwen3", {"tools": TOOLS * 2}, "give each its own"),
        ("qwen3", {"tools": [{"type": "retrieval"}]}, "one of tools is not supported"),
        ("qwen3", {"tool_choice": "required"}, "not in tools"),
        ("qwen3", {"tools": TOOLS, "mode": "lockstep"}, "coupled"),
        ("qwen3", {"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ("qwen3", {"chat_template_kwargs": {"a": json.loads("[" * 99 + "]" * 99)}}, "nested over 64"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_a_template_cannot_do_is_refused_by_name(family, name, settings, words):
    _, _, template, grammars = family(name)
    with pytest.raises(UsageError, match=words):
        grammars(template.encode(make_request(CHAT, settings)))


def test_a_word_too_long_for_a_threads_usual_stack_is_tokenised_whole(tmp_path):
    path = tiny_model(tmp_path / "model.gguf", vocabulary="deepseek-coder")
    with closing(Llama(path, cache_tokens=8, sequences=1, batch_rows=8, threads=1)) as llama:
        tokenizer = read_tokenizer(llama)
        tokens = tokenizer.encode("a" * 100_000)
    assert b"".join(tokenizer.vocabulary.pieces[token] for token in tokens) == b"a" * 100_000


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"a": {"items": {"pattern": "a?" * 3000}}}}, "pattern has 6000 characters"),
        ({"$defs": {"a": {"title": "a" * 30_000}}, "properties": {f"{key}": {} for key in range(99)}}, "over 1 MB"),
    ],
)
def test_a_schema_that_would_take_all_the_memory_is_refused(family, schema, words):
    _, _, template, grammars = family("qwen35")
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with pytest.raises(UsageError, match=words):
        grammars(template.encode(make_request(CHAT, {"tools": tools})))


def test_a_schema_may_have_a_thousand_optional_properties(family):
    _, _, template, grammars = family("qwen35")
    names = list(map(str, range(600)))
    part = {"properties": {name: {} for name in names}, "required": names[:100]}
    schema = {"properties": {"a": part, "b": part}, "required": ["a", "b"]}
    grammars(template.encode(make_request(CHAT, {"json_schema": schema})))
    schema["required"].pop()
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for settings in {"json_schema": schema}, {"tools": tools}:
        with pytest.raises(UsageError, match="over 1000 optional properties"):
            grammars(template.encode(make_request(CHAT, settings)))


def test_a_schema_is_followed_by_a_vocabulary_that_starts_each_text_with_a_space(family):
    _, _, template, grammars = family("gemma2")
    schema = WEATHER | {"properties": {"city": {"const": "Köln am Rhein"}, "days": {"const": 2}}}
    grammar, vocabulary = (
        grammars(template.encode(make_request(CHAT[1:], {"json_schema": schema}))),
        template.vocabulary,
    )
    rng, said = np.random.default_rng(0), b""
    while (token := int(rng.choice(grammar.allowed().nonzero()[0]))) not in vocabulary.ends:
        grammar.accept(token)
        said += vocabulary.pieces[token]
    assert json.loads(said) == {"city": "Köln am Rhein", "days": 2}
