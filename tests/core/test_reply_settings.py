"""How a prompt and its settings become a request, and how commits become totals."""

import json
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from edgespec.core.engine import Totals, record_commit
from edgespec.core.errors import UsageError
from edgespec.core.messages import Commit
from edgespec.core.prompt import TextPrompt, TokensPrompt
from edgespec.core.reply_settings import make_request

USER = {"role": "user", "content": "Hi"}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ("<s>", {"raw": True}, TextPrompt("<s>", special_tokens=False)),
        ("<s>", {"raw": True, "special_tokens": True}, TextPrompt("<s>", special_tokens=True)),
        ([0, 7], {}, TokensPrompt((0, 7))),
        ((np.int64(0), 7), {"raw": True}, TokensPrompt((0, 7))),
    ],
)
def test_a_raw_prompt_is_a_text_or_token_ids(prompt, settings, expected):
    assert make_request(prompt, settings).prompt == expected


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ([1, -1], {}, "a token id is -1"),
        ([2**32], {}, "a token id is 4294967296"),
        ([1, "a"], {}, "a token id is 'a'"),
        ([], {"raw": True}, "a raw prompt is empty"),
        ("Hi", {"special_tokens": True}, "only for a raw prompt"),
        ("Hi", {"raw": True, "continue_final_message": True}, "only for a chat"),
        ([USER], {"continue_final_message": True}, "no text to continue"),
        ([USER, {"role": "assistant", "tool_calls": [CALL]}], {"continue_final_message": True}, "no text to continue"),
        ("Hi", {"reasoning_effort": "extreme"}, "reasoning_effort is 'extreme'"),
        ("Hi", {"thinking": "no"}, "thinking is 'no'"),
        ("Hi", {"stop": ["a"] * 257}, "the number of stop strings is 257"),
    ],
)
def test_a_setting_that_does_not_fit_the_prompt_is_refused_by_name(prompt, settings, words):
    with pytest.raises(UsageError, match=words):
        make_request(prompt, settings)


def test_a_request_may_have_256_stop_strings():
    stops = tuple(map(str, range(256)))
    assert make_request("Hi", {"stop": stops}).stop == stops


def test_a_schema_is_strict_by_default():
    assert make_request("Hi", {"json_schema": {}}).strict_schema
    assert not make_request("Hi", {"json_schema": {}, "strict_schema": False}).strict_schema


def test_totals_have_the_first_commits_cached_tokens_and_the_last_ones_stop_string():
    totals = Totals(seed=0)
    record_commit(totals, Commit(10, (1,), "a", cached_tokens=8), 1.0)
    assert (totals.cached_tokens, totals.stop) == (8, None)
    # This is the first commit after a resume, which found the whole prompt in the cache.
    record_commit(totals, Commit(11, (2,), "", finish_reason="stop", cached_tokens=10, stop="b"), 2.0)
    assert (totals.cached_tokens, totals.stop) == (8, "b")


@pytest.mark.parametrize(
    ("settings", "variables"),
    [
        ({"thinking": False}, {"enable_thinking": False}),
        ({"reasoning_effort": "low"}, {"enable_thinking": True, "reasoning_effort": "low"}),
        ({"reasoning_effort": "none"}, {"enable_thinking": False, "reasoning_effort": "none"}),
        ({"thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
    ],
)
def test_thinking_and_effort_become_template_variables(settings, variables):
    assert json.loads(make_request("Hi", settings).prompt.template_variables) == variables


def test_a_message_may_use_the_newer_names_of_its_role_and_its_thinking():
    chat = [{"role": "developer", "content": "Be brief."}, USER, {"role": "assistant", "reasoning": "Hm."}, USER]
    system, _, assistant, _ = make_request(chat, {}).prompt.messages
    assert system.role == "system"
    assert (assistant.reasoning, assistant.text) == ("Hm.", "")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (" ", {}),
        (None, {}),
        ("null", {}),
        ("[]", {}),
        ({"a": 1}, {"a": 1}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ('{"a": "\\ud83d"}', {"a": "\ufffd"}),
        ('{"a": "Kö', {"arguments": '{"a": "Kö'}),
        ('{"a": NaN}', {"arguments": '{"a": NaN}'}),
        ("[1]", {"arguments": "[1]"}),
        ("[" * 5000, {"arguments": "[" * 5000}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_no_arguments_of_a_past_call_can_end_a_chat(given, expected):
    call = {"id": "1", "function": {"name": "f", "arguments": given}}
    request = make_request([USER, {"role": "assistant", "tool_calls": [call]}], {})
    assert json.loads(request.prompt.messages[1].tool_calls[0].arguments) == expected


def test_half_an_emoji_is_replaced_wherever_a_prompt_has_text():
    def requests(text):
        call = {"id": text, "function": {"name": text, "arguments": {text: text}}}
        chat = [
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text, "name": text},
        ]
        tool = {"type": "function", "function": {"name": "f", "description": text, "parameters": {"title": text}}}
        settings = {"seed": 0, "tools": [tool], "chat_template_kwargs": {"a": text}}
        return [make_request(chat, settings), make_request(text, settings), make_request(text, {"seed": 0, "raw": 1})]

    assert requests("\ud83d\ude00 and \ud83d") == requests("😀 and \ufffd")


def test_the_copies_of_a_request_do_not_parse_its_json_again():
    tools = [{"type": "function", "function": {"name": f"f{index}"}} for index in range(128)]
    chat = [USER, {"role": "assistant", "tool_calls": [CALL]}]
    request = make_request(chat, {"tools": tools, "json_schema": {"type": "object"}})
    with patch("json.loads", side_effect=AssertionError):
        assert request.with_credential(b"user").with_seed(1).with_token_ids((1,)).tools == request.tools
    with pytest.raises(UsageError, match="a request needs"):
        request.with_token_ids(())


def test_a_request_that_repeats_another_costs_as_much_to_check():
    """Otherwise its speed would tell one user what another has sent."""
    chat = [USER, {"role": "assistant", "tool_calls": [CALL]}]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"title": "tool"}}}]
    request = make_request(chat, {"tools": tools, "json_schema": {"title": "reply"}})
    with patch("json.loads", wraps=json.loads) as loads:
        replace(request, credential=b"another user")
    parsed = [json.loads(call.args[0]) for call in loads.call_args_list]
    assert parsed == [{"title": "tool"}, {}, {}, {"title": "reply"}]
