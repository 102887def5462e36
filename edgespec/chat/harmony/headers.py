"""Reads the header of a harmony message, which is all that lies between `<|start|>` and `<|message|>`."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from edgespec.chat.output_format import FirstPart, HarmonyTokens

# The recipient of a call is this, followed by the tool's name.
FUNCTIONS = "functions."
# A header may end with one of these, with `<|constrain|>` before it or without.
CONTENT_TYPES = ("json", "code")
# A prompt that ends with this leaves the model to answer or to call, with its thinking behind it.
EMPTY_THINKING = "<|channel|>analysis<|message|><|end|><|start|>assistant"

_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_MARKED_FIELD = r"<\|(?:start|channel|constrain)\|>\s*\w*"
_FIELDS = re.compile(rf"(?:\s*{_MARKED_FIELD}|\s+to=[^\s<]*|\s+(?:{'|'.join(CONTENT_TYPES)})\b)*\s*")


class Header(NamedTuple):
    channel: str
    recipient: str

    @property
    def part(self) -> Literal["thinking", "answer"]:
        """The part of the reply that the message's text belongs to, unless it is a call."""
        return "thinking" if self.channel == "analysis" else "answer"


def read_header(text: str) -> Header:
    """gpt-oss-20b sometimes writes `<|channel|>commentary to=assistant` before the true channel, so the last counts."""
    channels = _CHANNEL.findall(text)
    recipients = _RECIPIENT.findall(text)
    return Header(channels[-1] if channels else "", recipients[-1] if recipients else "")


def text_after_fields(header: str) -> str:
    """Returns what follows the fields of a header that has no `<|message|>`. A field cut short is not text."""
    fields = _FIELDS.match(header)
    assert fields
    text = header[fields.end() :]
    return "" if any(field.startswith(text) for field in ("to=", *CONTENT_TYPES)) else text


def first_part(prompt: Sequence[int], pieces: Sequence[bytes], markers: HarmonyTokens) -> FirstPart:
    """A reply starts in a header, or else in the text of the message that its prompt leaves open."""

    def spelled(tokens: Sequence[int]) -> str:
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    start = next((index for index in reversed(range(len(prompt))) if prompt[index] == markers.start), 0)
    last_message = prompt[start:]
    if markers.message in last_message and markers.end not in last_message:
        return read_header(spelled(last_message[: last_message.index(markers.message)])).part
    # Every token has a character or more.
    has_thought = spelled(prompt[-len(EMPTY_THINKING) :]).endswith(EMPTY_THINKING)
    return "after_thinking" if has_thought else "before_thinking"
