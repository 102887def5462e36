"""How each kind of prompt crosses the wire."""

import pytest

from edgespec.core.errors import UsageError
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt, Message, TextPart, TextPrompt, TokensPrompt, ToolCall
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb

USER = Message.from_text("user", "Hi")
TOOL_CALL = Message("assistant", (TextPart(""),), reasoning="So", tool_calls=(ToolCall("1", "f", "{}"),))


def decode(**fields):
    return codec.decode_up(pb.Up(open={"version": 1} | fields))


@pytest.mark.parametrize(
    ("prompt", "features"),
    [
        (ChatPrompt((USER,)), []),
        (ChatPrompt((USER,), '{"enable_thinking": false}'), ["chat"]),
        (ChatPrompt((USER, TOOL_CALL)), ["tools"]),
        (TextPrompt("Hi"), ["text"]),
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


def test_template_variables_beside_token_ids_are_checked_and_then_ignored():
    assert decode(prompt=[1], template_variables='{"a": 1}').prompt == TokensPrompt((1,))
    with pytest.raises(UsageError, match="chat_template_kwargs"):
        decode(prompt=[1], template_variables="[")
