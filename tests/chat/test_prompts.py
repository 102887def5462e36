"""What reaches the model, with the chat templates that llama.cpp ships."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from edgespec.core.errors import UsageError
from edgespec.core.reply_settings import make_request
from tests.chat.letters import LetterModel, letter_model, tool
from tests.tiny import sdist_models

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOLS = [tool({"properties": {"city": {"type": "string"}}}, "weather", description="PURPOSE")]
CALLS = [
    {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Cologne"}'}},
    {"id": "call_2", "function": {"name": "weather", "arguments": '{"city": "Bern"}'}},
]


def chat(*roles):
    return [{"role": role, "content": f"TEXT{index}."} for index, role in enumerate(roles)]


CHAT_WITH_CALLS = [
    *chat("system", "user"),
    {"role": "assistant", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_1", "content": "RAIN"},
    {"role": "tool", "tool_call_id": "call_2", "content": "SNOW"},
]
CHATS_WITH_INSTRUCTIONS = [
    chat("system", "user"),
    chat("system", "system", "user"),
    chat("system", "developer", "user", "user"),
    chat("user", "system"),
    chat("system", "assistant", "user"),
    chat("system", "user", "assistant", "system", "user"),
    chat("system", "user", "system", "assistant", "user", "developer"),
    chat("system"),
]


def check_that_nothing_is_lost(model):
    for settings in {}, {"tools": TOOLS}:
        for messages in CHATS_WITH_INSTRUCTIONS:
            prompt = model.prompt(messages, **settings)
            assert [message for message in messages if message["content"] not in prompt] == []
            assert ("PURPOSE" in prompt) == bool(settings)
        prompt = model.prompt(CHAT_WITH_CALLS, **settings)
        assert [text for text in ("TEXT0", "TEXT1", "Cologne", "Bern", "RAIN", "SNOW") if text not in prompt] == []
    assert model.prompt(chat("user", "assistant"), continue_final_message=True).endswith("TEXT1.")


@pytest.mark.parametrize(
    "name",
    ["Qwen3.5-4B", "google-gemma-2-2b-it", "meta-llama-Llama-3.2-3B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"],
)
def test_every_instruction_tool_call_and_result_reaches_the_model(name):
    check_that_nothing_is_lost(letter_model(name))


@pytest.mark.long
def test_nothing_is_lost_with_any_chat_template_that_llama_cpp_ships():
    names = sorted(path.stem for path in (sdist_models() / "templates").glob("*.jinja"))
    # These are for speech and translation, or need variables of their own.
    chat_names = [
        name for name in names if not name.endswith(("-tts", "-ASR", "translategemma-4b-it", "firefunction-v2"))
    ]
    assert len(chat_names) > 70
    for name in chat_names:
        print(name)
        check_that_nothing_is_lost(letter_model(name))


def test_a_template_that_takes_the_chat_as_it_is_gets_it_unchanged():
    assert LetterModel(CHATML).prompt(chat("system", "system", "user", "system")) == (
        "<|im_start|>system\nTEXT0.<|im_end|>\n<|im_start|>system\nTEXT1.<|im_end|>\n<|im_start|>user\nTEXT2.<|im_end|>\n"
        "<|im_start|>system\nTEXT3.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_later_instruction_joins_the_users_turn_if_the_template_takes_only_a_first_one():
    prompt = letter_model("Qwen3.5-4B").prompt(chat("system", "system", "user", "assistant", "system", "user"))
    assert "<|im_start|>system\nTEXT0.\n\nTEXT1.<|im_end|>" in prompt
    assert "<|im_start|>user\nTEXT4.\nTEXT5.<|im_end|>" in prompt


def test_an_instruction_that_no_layout_gets_through_is_refused():
    with pytest.raises(UsageError, match="leaves out a system message"):
        LetterModel("{{ messages[-1].content }}").request(chat("system", "user", "assistant", "user"))


def test_a_template_with_no_form_of_calls_gets_a_generic_one():
    model = LetterModel(CHATML)
    prompt = model.prompt(CHAT_WITH_CALLS, tools=TOOLS)
    assert prompt.startswith("<|im_start|>system\nTEXT0.\n\n")
    calls = (
        '<tool_call>[{"name": "weather", "arguments": {"city": "Cologne"}}, '
        '{"name": "weather", "arguments": {"city": "Bern"}}]</tool_call>'
    )
    assert prompt.endswith(
        f"<|im_start|>assistant\n{calls}<|im_end|>\n<|im_start|>user\nThe tool weather returned:\nRAIN\n\n"
        "The tool weather returned:\nSNOW\n\nIf that is enough, answer me in plain text.<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    for choice in "auto", "required":
        request = model.request(tools=TOOLS, tool_choice=choice)
        assert model.allows(request, calls)
        assert not model.allows(request, calls.replace('"Bern"', "1"))
        assert model.allows(request, "It rains.") == (choice == "auto")
        expected = [("weather", {"city": "Cologne"}), ("weather", {"city": "Bern"})]
        assert model.parse(request, calls) == ("", expected, "tool_calls")


@pytest.mark.parametrize("settings", [{"tools": TOOLS, "tool_choice": "none"}, {}])
def test_a_reply_that_may_not_call_is_shown_past_calls_and_results_but_no_form_to_copy(settings):
    prompt = LetterModel(CHATML).prompt(CHAT_WITH_CALLS, **settings)
    assert all(words in prompt for words in ('weather was called with city "Cologne"', '"Bern"', "RAIN", "SNOW"))
    assert "<tool" not in prompt
    # Some templates insist that the user and the assistant take turns.
    alternating = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ raise_exception('out of turn') if (m.role == 'user') != (loop.index0 is even) else '' }}{% endfor %}"
    )
    assert "RAIN" in LetterModel(alternating + CHATML).prompt(CHAT_WITH_CALLS, **settings)


@pytest.mark.parametrize("text", ["The answer is", "The answer is ", '{"a":\n', "<|im_end|>"])
def test_a_continued_message_ends_the_prompt_exactly(text):
    model = letter_model("Qwen3.5-4B")
    messages = [*chat("user"), {"role": "assistant", "content": text}]
    assert model.request(messages, continue_final_message=True).prompt_token_ids[-len(text) :] == tuple(text.encode())


@pytest.mark.parametrize(
    ("name", "settings", "ending"),
    [
        ("Qwen3.5-4B", {"thinking": True}, "<think>"),
        ("Qwen3.5-4B", {"thinking": False}, "</think>"),
        ("Qwen3.5-4B", {"reasoning_effort": "none"}, "</think>"),
        ("deepseek-ai-DeepSeek-V3.1", {"thinking": True}, "<think>"),
        ("deepseek-ai-DeepSeek-V3.1", {"thinking": False}, "</think>"),
        # This template has no switch.
        ("MiniMax-M2", {"thinking": True}, "<think>"),
        ("MiniMax-M2", {"thinking": False}, "</think>"),
    ],
)
def test_thinking_is_switched_on_and_off(name, settings, ending):
    assert letter_model(name).prompt(**settings).rstrip().endswith(ending)


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("openai-gpt-oss-120b", "low", "Reasoning: low"),
        ("tencent-Hy3", "minimal", "reasoning_effort:low"),
        ("tencent-Hy3", "max", "reasoning_effort:high"),
        ("tencent-Hy3", "none", "reasoning_effort:no_think"),
    ],
)
def test_a_template_gets_the_nearest_effort_that_it_knows(name, effort, expected):
    assert expected in letter_model(name).prompt(reasoning_effort=effort)


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "MiniMax-M2", "LFM2.5-8B-A1B"])
def test_the_thinking_that_led_to_a_call_is_passed_back(name):
    messages = [*chat("user"), CHAT_WITH_CALLS[2] | {"reasoning": "THOUGHT"}, *CHAT_WITH_CALLS[3:]]
    # LFM2.5 reads the key `thinking`, and only with this variable.
    assert "THOUGHT" in letter_model(name).prompt(
        messages, tools=TOOLS, chat_template_kwargs={"preserve_thinking": True}
    )


@pytest.mark.parametrize("place", ["content", "description", "arguments", "reasoning", "variable"])
def test_a_prompt_far_over_the_context_is_refused_before_it_is_tokenized(place):
    model = LetterModel("{{ messages }}{{ extra }}")
    texts = dict.fromkeys(("content", "description", "arguments", "reasoning", "variable"), "a") | {place: " " * 10**6}
    call = {"function": {"name": "f", "arguments": {"a": texts["arguments"]}}}
    message = {"role": "assistant", "content": texts["content"] + ".", "tool_calls": [call]}
    if place == "reasoning":
        model = LetterModel("{{ messages }}{{ messages[-1].reasoning_content }}")
    settings = {"tools": [tool({}, description=texts["description"])]}
    settings["chat_template_kwargs"] = {"extra": texts["variable"]}
    request = make_request([message | {"reasoning": texts["reasoning"]}], settings)
    with pytest.raises(UsageError, match="this model's maximum context length is 16384") as caught:
        model.template.encode(request, context=16384)
    assert caught.value.code == "context_length_exceeded"
    assert model.tokenizer.encoded_characters == 0


def test_a_chat_that_takes_a_template_too_many_lookups_is_refused_and_the_next_is_not(monkeypatch):
    monkeypatch.setattr("edgespec.chat.sandbox._MAX_LOOKUPS", 1000)
    model = LetterModel("{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}")
    # 32 * 32 is 1,024. Another layout would join these into one message.
    with pytest.raises(UsageError, match="over 1,000 look-ups") as caught:
        model.request(chat(*["user"] * 32))
    assert caught.value.code == "context_length_exceeded"
    assert model.prompt(chat(*["user"] * 31)).count("TEXT0.") == 31


def test_the_choices_of_one_user_share_their_tokens_and_get_grammars_of_their_own():
    model = LetterModel(CHATML)
    request = replace(make_request("Hi", {"tools": TOOLS, "tool_choice": "required"}), credential=b"ann")
    first = model.template.encode(replace(request, credential=b"bob"))
    cost = model.tokenizer.encoded_characters
    choices = [replace(request, sampling=replace(request.sampling, seed=seed)) for seed in range(16)]
    with ThreadPoolExecutor(4) as threads:
        encoded = list(threads.map(model.template.encode, choices))
    assert model.tokenizer.encoded_characters == 2 * cost
    assert [(each.sampling.seed, each.prompt) for each in encoded] == [(seed, first.prompt) for seed in range(16)]
    for choice in encoded[:2]:
        assert model.allows(choice, '<tool_call>[{"name": "weather", "arguments": {}}]</tool_call>')
