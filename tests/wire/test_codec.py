"""How each kind of prompt crosses the wire."""

import pytest

from edgespec.core.errors import UsageError
from edgespec.core.messages import Commit, Open
from edgespec.core.prompt import ChatPrompt, Message, TextPart, TextPrompt, TokensPrompt, ToolCall
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb

USER = Message.from_text("user", "Hi")
BEGUN = Message.from_text("assistant", "Once")
TOOL_CALL = Message("assistant", (TextPart(""),), reasoning="So", tool_calls=(ToolCall("1", "f", "{}"),))


def decode(**fields):
    return codec.decode_up(pb.Up(open={"version": 1} | fields))


@pytest.mark.parametrize(
    ("prompt", "features"),
    [
        (ChatPrompt((USER,)), []),
        (ChatPrompt((USER,), '{"enable_thinking": false}'), ["chat"]),
        (ChatPrompt((USER, TOOL_CALL)), ["tools"]),
        (ChatPrompt((USER, BEGUN), continue_final_message=True), ["continue_final_message"]),
        (TextPrompt("Hi"), ["text"]),
        (TextPrompt("Hi", special_tokens=True), ["text", "special_tokens"]),
        (TextPrompt("Hi", is_chat=True), ["text", "chat"]),
        (TokensPrompt((1, 2)), []),
        (TokensPrompt((1, 2), is_chat=True), ["chat"]),
    ],
)
def test_a_prompt_arrives_unchanged_and_names_only_the_features_that_it_needs(prompt, features):
    encoded = codec.encode_up(Open(prompt))
    assert encoded.open.features == ["stream", *features]
    assert codec.decode_up(encoded) == Open(prompt)


@pytest.mark.parametrize("fields", [{}, {"text": "Hi", "prompt": [1]}, {"text": "Hi", "messages": [{"role": "user"}]}])
def test_a_request_has_exactly_one_prompt(fields):
    with pytest.raises(UsageError, match="give one of the three"):
        decode(**fields)


def test_a_schema_is_strict_unless_the_request_says_otherwise():
    assert decode(text="Hi", json_schema="{}").strict_schema
    lenient = Open(TextPrompt("Hi"), json_schema="{}", strict_schema=False)
    encoded = codec.encode_up(lenient)
    # A server of release 1 knows these features, so it serves every schema that it can enforce.
    assert encoded.open.features == ["stream", "text", "json"]
    assert codec.decode_up(encoded) == lenient


def test_a_commit_carries_its_cached_tokens_and_its_stop_string():
    commit = Commit(9, (1,), "a", finish_reason="stop", cached_tokens=7, stop="END")
    assert codec.decode_down(codec.encode_down(commit)) == commit


def test_template_variables_beside_token_ids_are_checked_and_then_ignored():
    assert decode(prompt=[1], template_variables='{"a": 1}').prompt == TokensPrompt((1,))
    with pytest.raises(UsageError, match="chat_template_kwargs"):
        decode(prompt=[1], template_variables="[")
