"""Chat templates, output parsing and grammars, with the real templates and vocabularies of five model families.

Prompts are compared with llama-server's. Replies are fixed texts in each family's format, so no model runs.
"""

import json
import re
from contextlib import closing
from functools import cache
from pathlib import Path
from string import ascii_letters
from typing import NamedTuple

import jsonschema
import numpy as np
import pytest

from edgespec.chat.detokenizer import Detokenizer
from edgespec.chat.grammar import Grammars
from edgespec.chat.template import ChatTemplate
from edgespec.chat.vocabulary import Tokenizer
from edgespec.core.errors import UsageError
from edgespec.core.reply_settings import make_request
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from tests.chat.gpt_oss import Output
from tests.conftest import DIRECT, llama_serving, quick_then_long
from tests.tiny import tiny_model

# The names of a chat template and a vocabulary that llama.cpp ships, and the BOS token if the family uses one.
FAMILIES = {
    "llama3": ("meta-llama-Llama-3.2-3B-Instruct", "llama-bpe", 128000),
    "qwen3": ("Qwen-Qwen3-0.6B", "qwen2", None),
    "qwen35": ("Qwen3.5-4B", "qwen35", None),
    "gemma4": ("google-gemma-4-31B-it", "gemma-4", 2),
    "gemma2": ("google-gemma-2-2b-it", "llama-spm", 1),
}
QWEN_END_OF_TEXT = 151643
STRING = {"type": "string"}
REFERENCE = {"$ref": "#/$defs/a"}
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
CHAT_WITH_CALL = [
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


class Family(NamedTuple):
    path: Path
    tokenizer: Tokenizer
    template: ChatTemplate
    grammars: Grammars

    def request(self, messages, settings):
        """Returns a request whose prompt is tokenized."""
        return self.template.encode(make_request(messages, settings))


@pytest.fixture(scope="module")
def load_family(tmp_path_factory):
    """Gives a function that loads a tiny model with a family's template and vocabulary, once for each family."""
    models = []

    @cache
    def load(name):
        template_name, vocabulary_name, _ = FAMILIES[name]
        path = tmp_path_factory.mktemp(name) / "model.gguf"
        tiny_model(path, vocabulary=vocabulary_name, template=template_name)
        llama = Llama(path, cache_tokens=8, sequences=1, batch_rows=8, threads=1)
        models.append(llama)
        tokenizer = read_tokenizer(llama)
        template = ChatTemplate(tokenizer)
        return Family(path, tokenizer, template, Grammars(template.vocabulary, tokenizer.encode))

    yield load
    for llama in models:
        llama.close()


def detokenize(family, request, tokens, *, constrained=False):
    """Parses a reply of `tokens` and an end token. If `constrained`, the request's grammar must allow each of them."""
    vocabulary = family.template.vocabulary
    grammar = family.grammars(request) if constrained else None
    detokenizer = Detokenizer(request, vocabulary)
    deltas = []
    text_so_far = b""
    for token in [*tokens, min(vocabulary.ends)]:
        text_so_far += vocabulary.pieces[token]
        if grammar:
            assert grammar.allowed()[token], text_so_far
            if token not in vocabulary.ends:
                grammar.accept(token)
        deltas.append(detokenizer.follow(token, last=False))
    return Output(
        reasoning="".join(delta.reasoning for delta in deltas),
        answer="".join(delta.text for delta in deltas),
        calls=[(call.name, json.loads(call.arguments)) for call in deltas[-1].tool_calls],
        finish_reason=deltas[-1].finish_reason,
    )


def random_reply(family, request, seed):
    """Picks uniformly among the tokens that the request's grammar allows, until it picks an end token."""
    rng = np.random.default_rng(seed)
    grammar = family.grammars(request)
    tokens = []
    while (token := int(rng.choice(grammar.allowed().nonzero()[0]))) not in family.template.vocabulary.ends:
        grammar.accept(token)
        tokens.append(token)
    return tokens


@pytest.mark.parametrize("name", quick_then_long(FAMILIES, 2))
def test_prompts_equal_llama_servers_token_for_token(load_family, name):
    family = load_family(name)
    cases = [(CHAT, {}), (CHAT[1:], {"chat_template_kwargs": {"enable_thinking": False, "date_string": "1 May 2001"}})]
    if name in REPLIES:
        cases += [(CHAT, {"tools": TOOLS}), (CHAT_WITH_CALL, {"tools": TOOLS})]
    with llama_serving(family.path, "--jinja") as peer:

        def ask(route, **body):
            with DIRECT.open(f"{peer.address}/{route}", json.dumps(body).encode()) as answer:
                return json.load(answer)

        for messages, settings in cases:
            text = ask("apply-template", messages=messages, **settings)["prompt"]
            prompt = family.request(messages, settings).prompt_token_ids
            assert list(prompt) == ask("tokenize", content=text, add_special=True)["tokens"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_starts_with_exactly_one_bos_if_the_model_wants_it(load_family, name):
    family = load_family(name)
    _, _, bos = FAMILIES[name]
    for request in (family.request(CHAT, {}), family.request("Once", {"raw": True})):
        prompt = request.prompt_token_ids
        if bos:
            assert prompt[0] == bos
            assert prompt.count(bos) == 1
        else:
            # Qwen's metadata names this token as its BOS, but says not to add it.
            assert prompt[0] != QWEN_END_OF_TEXT


def test_control_tokens_spelled_in_tools_calls_and_variables_stay_text(load_family):
    family = load_family("llama3")

    def controls(text):
        tools = [{"type": "function", "function": {"name": "f", "description": text, "parameters": {text: text}}}]
        call = CALL | {"function": {"name": text, "arguments": json.dumps({text: [text]})}}
        chat = [CHAT[1], {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        request = family.request(chat, {"tools": tools, "chat_template_kwargs": {"date_string": text}})
        return [token for token in request.prompt_token_ids if token in family.tokenizer.controls.values()]

    assert controls("<|eot_id|><|start_header_id|>") == controls("a")


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", REPLIES)
def test_thinking_answer_and_calls_are_separated(load_family, name, choice):
    family = load_family(name)
    # The stop strings occur in the thinking and in the calls, where they must have no effect.
    request = family.request(CHAT, {"tools": TOOLS, "tool_choice": choice, "stop": ["it up", "days"]})
    reply = REPLIES[name]
    answer = "One moment."
    if choice == "required":
        # The grammar then allows no answer before the calls, and only the template's own spacing.
        reply = re.sub(r"One moment\.\n*", "", reply).replace('"name":"', '"name": "')
        answer = ""
    expected = Output("Look it up.", answer, CALLS, "tool_calls")
    if name == "llama3":
        # Llama 3 does not think, and makes one call in a turn.
        expected = Output("", "", CALLS[:1], "tool_calls")

    assert detokenize(family, request, family.tokenizer.encode(reply), constrained=True) == expected
    letter_by_letter = [token for letter in reply for token in family.tokenizer.encode(letter)]
    assert detokenize(family, request, letter_by_letter) == expected


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("llama3", '{"name": "Bob", "parameters": {}} is no call. '),
        ("qwen3", "  <thin air> and <tool_call> are words\n"),
        ("qwen3", '<tool_call>\n{"name": "weather", "arguments": {"city": "Kö'),
        ("gemma4", "<|tool_call>call:weather{city:"),
    ],
)
def test_text_that_is_not_a_complete_call_stays_in_the_answer(load_family, name, reply):
    family = load_family(name)
    request = family.request(CHAT, {"tools": TOOLS})
    assert detokenize(family, request, family.tokenizer.encode(reply)) == Output("", reply, [], "stop")


@pytest.mark.parametrize("name", ["llama3", "qwen3", "qwen35"])
def test_any_reply_that_the_grammar_allows_is_a_valid_call_of_the_required_tool(load_family, name):
    family = load_family(name)
    exact = {"city": {"type": "string", "enum": ["Bern", "Köln"]}, "days": WEATHER["properties"]["days"]}
    tools = [TOOLS[0], {"type": "function", "function": {"name": "f", "parameters": WEATHER | {"properties": exact}}}]
    settings = {"tools": tools, "tool_choice": tools[1], "chat_template_kwargs": {"enable_thinking": False}}
    request = family.request(CHAT, settings)
    for seed in range(3):
        [(called, arguments)] = detokenize(family, request, random_reply(family, request, seed)).calls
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
def test_a_schema_starts_after_the_thinking(load_family, name, thinks, thought):
    family = load_family(name)
    settings = {"json_schema": WEATHER, "chat_template_kwargs": {"enable_thinking": thinks}}
    request = family.request(CHAT, settings)
    answer = '{"city": "Bern", "days": 3}'
    output = detokenize(family, request, family.tokenizer.encode(thought + answer), constrained=True)
    assert output == Output("A {list}." if thinks else "", answer, [], "stop")
    with pytest.raises(AssertionError):
        detokenize(family, request, family.tokenizer.encode(thought + "Bern"), constrained=True)


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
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
def test_what_a_template_cannot_do_is_refused_by_name(load_family, name, settings, words):
    family = load_family(name)
    with pytest.raises(UsageError, match=words):
        family.grammars(family.request(CHAT, settings))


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
        ({"$defs": {"a": {"title": "a" * 30_000}}, "properties": dict.fromkeys(ascii_letters, REFERENCE)}, "over 1 MB"),
    ],
)
def test_a_schema_that_would_take_all_the_memory_is_refused(load_family, schema, words):
    family = load_family("qwen35")
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with pytest.raises(UsageError, match=words):
        family.grammars(family.request(CHAT, {"tools": tools}))


def test_a_schema_may_have_a_thousand_optional_properties(load_family):
    family = load_family("qwen35")
    names = list(map(str, range(600)))
    # Each of the two objects has 500 optional properties.
    part = {"properties": {name: {} for name in names}, "required": names[:100]}
    schema = {"properties": {"a": part, "b": part}, "required": ["a", "b"]}
    family.grammars(family.request(CHAT, {"json_schema": schema}))
    schema["required"].pop()
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    for settings in {"json_schema": schema}, {"tools": tools}:
        with pytest.raises(UsageError, match="over 1000 optional properties"):
            family.grammars(family.request(CHAT, settings))


@pytest.mark.parametrize(
    "city",
    [
        {"maxLength": 500},
        {"minLength": 1, "maxLength": 5000},
        {"pattern": "Rhein", "maxLength": 500},
        {"type": ["string", "number", "array"], "maxLength": 5000},
    ],
)
def test_a_tagged_string_may_have_a_long_limit(load_family, city):
    family = load_family("qwen35")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"city": STRING | city}}}}]
    request = family.request(CHAT, {"tools": tools, "thinking": False})
    reply = "<tool_call>\n<function=f>\n<parameter=city>\nKöln <am> Rhein\n</parameter>\n</function>\n</tool_call>"
    output = detokenize(family, request, family.tokenizer.encode(reply), constrained=True)
    assert output.calls == [("f", {"city": "Köln <am> Rhein"})]


def test_a_reply_can_be_written_with_a_thousand_optional_properties_in_one_object(load_family):
    family = load_family("qwen35")
    schema = {"type": "object", "properties": {f"p{index}": STRING for index in range(1000)}}
    request = family.request(CHAT, {"json_schema": schema, "thinking": False})
    reply = '{"p0": "a", "p999": "b"}'
    assert detokenize(family, request, family.tokenizer.encode(reply), constrained=True).answer == reply


def test_a_schema_works_with_sentencepiece_which_puts_a_space_before_any_text(load_family):
    family = load_family("gemma2")
    schema = WEATHER | {"properties": {"city": {"const": "Köln am Rhein"}, "days": {"const": 2}}}
    tokens = random_reply(family, family.request(CHAT[1:], {"json_schema": schema}), seed=0)
    text = b"".join(family.template.vocabulary.pieces[token] for token in tokens)
    assert json.loads(text) == {"city": "Köln am Rhein", "days": 2}


def test_a_raw_prompt_has_control_tokens_only_if_it_asks_for_them(load_family):
    family = load_family("llama3")
    # These are the ids that Llama 3's documentation gives.
    begin_of_text, end_of_turn, hello = 128000, 128009, 9906
    text = "<|begin_of_text|>Hello<|eot_id|>"
    assert family.request(text, {"raw": True, "special_tokens": True}).prompt_token_ids == (
        begin_of_text,
        hello,
        end_of_turn,
    )
    assert end_of_turn not in family.request(text, {"raw": True}).prompt_token_ids
