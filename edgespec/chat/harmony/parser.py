"""Divides a harmony reply, as it streams, into thinking, answer and call.

    header --<|message|>--> thinking or answer --<|end|>, <|start|> or <|channel|>--> header
       `-----<|message|>, if the recipient is a listed tool--> call

Markers are told by their tokens, so a message's text is never held back. A call is, until the reply ends. A message to
any other recipient, such as the model's built-in `python`, is thinking or answer as its channel says.
"""

from typing import Literal

from edgespec.chat.harmony.headers import FUNCTIONS, read_header, text_after_fields
from edgespec.chat.tool_call_parser import ToolCallParser, with_ids
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import Open
from edgespec.core.prompt import ToolCall

_Part = Literal["header", "thinking", "answer", "call"]
# This goes between two messages of thinking, or between a preamble and the answer.
_SEPARATOR = "\n\n"


class HarmonyParser:
    """Parses one reply. It has the methods of `OutputParser`."""

    def __init__(self, request: Open, vocabulary: Vocabulary) -> None:
        output_format = vocabulary.output_format
        assert output_format.harmony and output_format.calls
        self._request = request
        self._pieces = vocabulary.pieces
        self._markers = output_format.harmony
        self._call_format = output_format.calls
        self._recipients = {FUNCTIONS + tool.name for tool in request.callable_tools}

        first_part = vocabulary.first_part(request)
        self._part: _Part = "header"
        if first_part == "thinking" or first_part == "answer":
            self._part = first_part
        # The header so far, or the call's arguments so far.
        self._held = ""
        self._recipient = ""
        # The parts that have had text, and whether the current message has.
        self._begun_parts: set[_Part] = set()
        self._message_has_text = False

    def add(self, text: str, token: int) -> tuple[str, str]:
        """Returns the thinking and the answer that are now certain."""
        if token in self._markers:
            return self._add_marker(token)
        if self._part in ("header", "call"):
            self._held += text
            return "", ""
        return self._release(text, self._part)

    def finish(self) -> tuple[str, str, tuple[ToolCall, ...]]:
        """Returns the thinking, answer and call that were held back. Arguments that do not parse count as answer."""
        if self._part != "call":
            return *self._end_message(), ()
        text = self._recipient + self._call_format.after_name + self._held
        if calls := ToolCallParser(self._call_format, self._request.callable_tools).parse(text):
            return "", "", with_ids(calls[:1], self._request, text)
        return *self._release(self._held, "answer"), ()

    def _add_marker(self, token: int) -> tuple[str, str]:
        markers = self._markers
        spelling = self._pieces[token].decode()
        if self._part == "header" and token == markers.message:
            self._begin_text()
        elif self._part == "header" and token in (markers.channel, markers.constrain):
            self._held += spelling
        elif self._part != "call" and token in (markers.end, markers.start, markers.channel):
            released = self._end_message()
            self._held = "" if token == markers.end else spelling
            return released
        return "", ""

    def _begin_text(self) -> None:
        header = read_header(self._held)
        self._held = ""
        self._recipient = header.recipient
        self._part = "call" if header.recipient in self._recipients else header.part

    def _end_message(self) -> tuple[str, str]:
        """If the model has left out `<|message|>`, its text is in what was held as the header."""
        released = self._release(text_after_fields(self._held), read_header(self._held).part)
        self._part = "header"
        self._message_has_text = False
        return released

    def _release(self, text: str, part: _Part) -> tuple[str, str]:
        if text and not self._message_has_text:
            if part in self._begun_parts:
                text = _SEPARATOR + text
            self._begun_parts.add(part)
            self._message_has_text = True
        return (text, "") if part == "thinking" else ("", text)
