"""gpt-oss's prompts, parsing and grammars. The replies follow openai/harmony's guide and what llama.cpp accepts."""

import json
import random

import jsonschema
import numpy as np
import pytest

from edgespec.chat.template import ChatTemplate
from edgespec.core.errors import UsageError
from tests.chat.gpt_oss import SPECIAL_IDS, Output, loaded_model
from tests.chat.letters import letter_model, tool
from tests.chat.test_prompts import check_that_nothing_is_lost
from tests.conftest import quick_then_long
from tests.tiny import template_path

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Bern", "Köln", "<|end|>"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [tool(CITY, "weather", strict=True), tool(CITY, "weather.now")]
USER = {"role": "user", "content": "Rain?"}
NEXT = "<|end|><|start|>assistant"
THINK = f"<|channel|>analysis<|message|>Look it up.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>One moment.{NEXT}"
FINAL = "<|channel|>final<|message|>"
ARGUMENTS = '{"city":"Köln"}'
CALL_HEADERS = [
    "<|channel|>commentary to=functions.NAME <|constrain|>json",
    " to=functions.NAME<|channel|>commentary json",
    "<|channel|>commentary to=functions.NAME<|constrain|>json",
    "<|channel|>commentary to=functions.NAME <|constrain|> json",
    "<|channel|>commentary to=functions.NAME",
    "<|channel|>analysis to=functions.NAME code",
    " to=functions.NAME<|channel|>analysis <|constrain|>json",
]


def call(name="weather", header=CALL_HEADERS[0], arguments=ARGUMENTS):
    return f"{header.replace('NAME', name)}<|message|>{arguments}<|call|>"


def past_call(name, city, call_id=""):
    return {"id": call_id, "function": {"name": name, "arguments": {"city": city}}}


def printed_exchange(name, city, result):
    return (
        f' to=functions.{name}<|channel|>commentary json<|message|>{{"city": "{city}"}}<|call|>'
        f'<|start|>functions.{name} to=assistant<|channel|>commentary<|message|>"{result}"{NEXT}'
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with loaded_model(tmp_path_factory.mktemp("gpt-oss")) as model:
        yield model


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        (f"{THINK}{FINAL} Rain.\n", "Look it up.", " Rain.\n"),
        (f"{THINK}{THINK}{PREAMBLE}{FINAL}Rain.", "Look it up.\n\nLook it up.", "One moment.\n\nRain."),
        ("<|channel|>commentary<|message|>Rain.", "", "Rain."),
        ("<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
        (f"<|channel|>commentary to=assistant{THINK}<|channel|>commentary{FINAL}Rain.", "Look it up.", "Rain."),
    ],
)
def test_the_channels_divide_thinking_from_answer_with_tools_and_without(model, reply, reasoning, answer):
    reply += "<|return|>"
    with_tools = model.request(tools=TOOLS)
    assert model.allows(with_tools, reply)
    for request in model.request(), with_tools:
        assert model.parse(request, model.tokens(reply)) == Output(reasoning, answer, [], "stop")


@pytest.mark.parametrize(
    ("reply", "reasoning", "answer"),
    [
        ("Rain, with no header.", "", "Rain, with no header."),
        (f"{THINK}<|channel|>final Rain.", "Look it up.", "Rain."),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Rain.<|end|>", "Hm.", "Rain."),
        ("<|channel|>analysis to=python code<|message|>print(1)", "print(1)", ""),
        (call().removesuffix("<|call|>"), "", ARGUMENTS),
    ],
)
def test_a_malformed_message_or_a_call_to_no_listed_tool_keeps_its_text(model, reply, reasoning, answer):
    assert model.parse(model.request(), model.tokens(f"{reply}<|call|>")) == Output(reasoning, answer, [], "stop")


@pytest.mark.parametrize("header", quick_then_long(CALL_HEADERS, 2))
def test_a_call_is_parsed_and_constrained_in_every_form_of_its_header(model, header):
    for choice, preamble, answer in ("auto", PREAMBLE, "One moment."), ("required", "", ""):
        # The stop strings are in the thinking, the header and the arguments, where they have no effect.
        request = model.request(tools=TOOLS, tool_choice=choice, stop=["it up", "assistant", "city"])
        for name in "weather", "weather.now":
            reply = THINK + preamble + call(name, header)
            assert model.allows(request, reply)
            expected = Output("Look it up.", answer, [(name, {"city": "Köln"})], "tool_calls")
            assert model.parse(request, model.tokens(reply)) == expected
        assert not model.allows(request, call("weather", header, '{"city":"Rome"}'))
        assert not model.allows(request, call("news", header))


REPLIES = {
    "text": f"{FINAL}Rain.<|return|>",
    "json": f"{FINAL}{ARGUMENTS}<|return|>",
    "typed json": f"<|channel|>final <|constrain|>json<|message|>{ARGUMENTS}<|return|>",
    "call": call(),
    "other call": call("weather.now"),
    "preamble": PREAMBLE + call(),
}


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        pytest.param({"tools": TOOLS}, set(REPLIES), marks=pytest.mark.long),
        ({"tools": TOOLS, "tool_choice": "required"}, {"call", "other call"}),
        ({"tools": TOOLS, "tool_choice": tool({}, "weather")}, {"call"}),
        ({"json_schema": CITY}, {"json", "typed json"}),
        pytest.param(
            {"json_schema": CITY, "tools": TOOLS}, {"json", "typed json", "call", "other call"}, marks=pytest.mark.long
        ),
    ],
)
def test_a_schema_or_a_required_call_holds_after_the_thinking(model, settings, allowed):
    request = model.request(**settings)
    for thinking in "", THINK:
        assert {name for name, reply in REPLIES.items() if model.allows(request, thinking + reply)} == allowed
    assert not model.allows(request, "<|channel|>analysis<|message|>Hm.<|return|>")


@pytest.mark.parametrize("seeds", quick_then_long([range(10), range(10, 200)], 1))
def test_any_reply_is_divided_the_same_however_it_is_cut_into_tokens_and_wherever_it_stops(model, seeds):
    request = model.request(tools=TOOLS)
    words = ["final", "analysis", " to=functions.weather", "<|", "|>", "\n", " ", "世界", "👩", "{", "assistant"]
    for seed in seeds:
        rng = random.Random(seed)
        thinking, answer = ("".join(rng.choices(words, k=4)) + "." for _ in range(2))
        reply = f"<|channel|>analysis<|message|>{thinking}{NEXT}"
        if seed % 2:
            reply += f"<|channel|>commentary<|message|>{answer}{NEXT}{call(header=rng.choice(CALL_HEADERS))}"
            expected = Output(thinking, answer, [("weather", {"city": "Köln"})], "tool_calls")
        else:
            reply += f"{FINAL}{answer}<|return|>"
            expected = Output(thinking, answer, [], "stop")
        tokens = model.tokens(reply, rng)
        assert model.parse(request, tokens) == expected
        for length in range(1, len(tokens)):
            cut = model.parse(request, tokens[:length])
            assert thinking.startswith(cut.reasoning)
            assert f"{answer}\n\n{ARGUMENTS}".startswith(cut.answer)
            assert cut.calls == (expected.calls if length == len(tokens) - 1 else [])
            assert cut.finish_reason == "length"


@pytest.mark.long
@pytest.mark.parametrize("thinking", [True, False])
def test_any_reply_that_the_grammar_allows_is_a_valid_call_or_answer(model, thinking):
    request = model.request(tools=TOOLS, json_schema=CITY, thinking=thinking)
    weights = np.ones(len(model.template.vocabulary.pieces))
    weights[list(SPECIAL_IDS.values())] = 50
    for seed in range(20):
        rng = np.random.default_rng(seed)
        grammar = model.grammars(request)
        tokens = []
        while not tokens or tokens[-1] not in model.template.vocabulary.ends:
            if tokens:
                grammar.accept(tokens[-1])
            odds = weights * grammar.allowed()
            tokens.append(int(rng.choice(len(odds), p=odds / odds.sum())))
        output = model.parse(request, tokens)
        jsonschema.validate(output.calls[0][1] if output.calls else json.loads(output.answer), CITY)
        assert not (output.calls and output.answer)
        assert thinking or not output.reasoning


def test_text_streams_at_once_and_a_marker_in_ordinary_tokens_is_text(model):
    quoted = f"Say {NEXT}{FINAL}"
    tokens = model.tokens("<|channel|>analysis<|message|>") + list(quoted.encode())
    assert [delta.reasoning for delta in model.deltas(model.request(), tokens)][3:] == list(quoted)


def test_a_stop_string_ends_the_answer(model):
    output = model.parse(model.request(stop=[" "]), model.tokens(f"{THINK}{FINAL}Rain today.<|return|>"))
    assert output == Output("Look it up.", "Rain", [], "stop")


def test_a_raw_prompts_reply_is_not_divided(model):
    request = model.request("<|start|>assistant", raw=True, special_tokens=True)
    assert request.prompt_token_ids[0] == SPECIAL_IDS["<|start|>"]
    assert model.parse(request, model.tokens(f"{THINK}<|return|>")).answer == THINK
    assert model.allows(model.request("Hi", raw=True, json_schema=CITY), f"{ARGUMENTS}<|return|>")


def test_thinking_is_switched_off_by_opening_the_answer(model):
    request = model.request(thinking=False, json_schema=CITY)
    prompt = model.spell(request.prompt_token_ids)
    assert "Reasoning: low\n" in prompt
    assert prompt.endswith(f"Hi{NEXT}{FINAL}")
    assert model.allows(request, f"{ARGUMENTS}<|return|>")
    assert model.parse(request, model.tokens(f"{ARGUMENTS}<|return|>")) == Output("", ARGUMENTS, [], "stop")


def test_with_thinking_off_a_tool_can_still_be_called(model):
    request = model.request(reasoning_effort="none", tools=TOOLS)
    assert model.spell(request.prompt_token_ids).endswith(f"Hi{NEXT}<|channel|>analysis<|message|>{NEXT}")
    for reply in REPLIES.values():
        assert model.allows(request, reply)
        assert not model.allows(request, THINK + reply)


@pytest.mark.parametrize(
    ("effort", "level"), [(None, "medium"), ("none", "low"), ("minimal", "low"), ("high", "high"), ("max", "high")]
)
def test_the_model_gets_the_nearest_effort_that_it_was_trained_on(model, effort, level):
    assert f"Reasoning: {level}\n" in model.prompt(reasoning_effort=effort)


def test_a_continued_message_goes_on_as_the_answer(model):
    chat = [USER, {"role": "assistant", "content": "It will " * 50, "reasoning": "Hm."}]
    request = model.request(chat, continue_final_message=True, tools=TOOLS)
    assert model.allows(request, "rain.<|return|>")
    assert model.parse(request, model.tokens("rain.<|return|>")) == Output("", "rain.", [], "stop")
    request = model.request(chat, continue_final_message=True, tools=TOOLS, tool_choice="required")
    assert model.allows(request, NEXT + call())
    assert not model.allows(request, "rain.<|return|>")


@pytest.mark.long
def test_every_instruction_tool_call_and_result_reaches_the_model(model):
    check_that_nothing_is_lost(model)


@pytest.mark.parametrize(
    "results",
    [
        [{"tool_call_id": "b", "content": "SNOW"}, {"tool_call_id": "a", "content": "RAIN"}],
        [{"name": "weather.now", "content": "SNOW"}, {"name": "weather", "content": "RAIN"}],
        [{"content": "RAIN"}, {"content": "SNOW"}],
    ],
    ids=["by id", "by name", "by order"],
)
def test_each_past_call_is_followed_by_its_own_result(model, results):
    calls = [past_call("weather", "Bern", "a"), past_call("weather.now", "Köln", "b")]
    turn = {"role": "assistant", "reasoning": "Look it up.", "content": "One moment.", "tool_calls": calls}
    chat = [USER, turn, *({"role": "tool"} | result for result in results)]
    exchanges = printed_exchange("weather", "Bern", "RAIN") + printed_exchange("weather.now", "Köln", "SNOW")
    thinking = f"<|channel|>analysis<|message|>Look it up.\n\nOne moment.{NEXT}"
    assert model.prompt(chat, tools=TOOLS).endswith(f"Rain?{NEXT}{thinking}{exchanges}")
    # Harmony drops the thinking once an answer has followed it.
    chat += [{"role": "assistant", "reasoning": "Hm.", "content": "Yes."}, USER]
    assert f"Rain?{NEXT}{exchanges}{FINAL}Yes.<|end|>" in model.prompt(chat, tools=TOOLS)


def test_each_past_call_counts_against_the_limit_on_messages(model):
    with pytest.raises(UsageError, match="4097 messages"):
        model.request([USER, {"role": "assistant", "tool_calls": [past_call("weather", "Bern")] * 4096}])


def test_tools_are_listed_whatever_their_defaults_unless_none_may_be_called(model):
    tools = [tool({"properties": {"days": {"type": "integer", "enum": [1, 2], "default": 1}, "any": True}})]
    assert "days?: number, // default: 1,\n" in model.prompt(tools=tools)
    assert model.prompt(tools=tools, tool_choice="none") == model.prompt()


def test_no_text_of_a_request_becomes_a_special_token(model):
    def special_tokens(text):
        chat = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": text},
            {"role": "assistant", "reasoning": text, "content": text, "tool_calls": [past_call(text, text)]},
            {"role": "tool", "content": text},
        ]
        tools = [tool({"properties": {text: {"description": text}}}, description=text)]
        tokens = model.request(chat, tools=tools, chat_template_kwargs={"model_identity": text}).prompt_token_ids
        assert model.spell(tokens).count(text) == 13
        tokens += model.request(text, raw=True).prompt_token_ids
        return [token for token in tokens if token in SPECIAL_IDS.values()]

    # llama.cpp by itself takes the markers out of any text.
    assert model.tokenizer.encode("<|end|>") == [SPECIAL_IDS["<|end|>"]]
    assert special_tokens("".join(SPECIAL_IDS) + FINAL) == special_tokens("TEXT")


@pytest.mark.long
def test_other_templates_and_other_vocabularies_are_not_taken_for_harmony(model):
    assert not model.template.has_generic_tools
    dialect = template_path("llm-jp-llm-jp-4.1-8b-thinking").read_text()
    assert ChatTemplate(model.tokenizer, dialect).has_generic_tools
    assert letter_model("openai-gpt-oss-120b").template.has_generic_tools
