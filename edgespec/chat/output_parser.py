"""Divides a reply's text, as it streams, into thinking, answer and tool calls.

A reply has those three parts in that order, and may lack any of them:

    before_thinking --opening marker--> thinking --closing marker--> answer --a known tool's name--> tool_calls
           `--------------------any other text----------------------^

Text that may turn out to be the start of a marker is held back until that is settled. All the text of the tool calls is
held back until the reply ends, and is parsed then.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from edgespec.chat.output_format import FirstPart, without_spaces
from edgespec.chat.tool_call_parser import ToolCallParser, with_ids
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import Open
from edgespec.core.prompt import ToolCall


class _MarkerMatch(NamedTuple):
    # Where a marker starts or may be starting, with any white space before it. If none can, the length of the text.
    start: int
    # The marker's length in the text, or 0 if no marker is complete yet.
    length: int


class OutputParser:
    """Parses one reply. Call `add` with each token and its text, and then `finish`."""

    def __init__(self, request: Open, vocabulary: Vocabulary) -> None:
        self._request = request
        self._part: FirstPart | Literal["tool_calls"] = vocabulary.first_part(request)
        self._held = ""
        # The white space after a thinking marker belongs to neither part.
        self._skips_space = self._part == "thinking"

        # The markers are kept without their white space, as `_find_marker` wants them.
        opening, closing = vocabulary.output_format.thinking or ("", "")
        self._thinking_opening = without_spaces(opening)
        self._thinking_closing = without_spaces(closing)
        self._call_headers: list[str] = []
        self._call_parser: ToolCallParser | None = None
        if (call_format := vocabulary.output_format.calls) and request.callable_tools:
            self._call_parser = ToolCallParser(call_format, request.callable_tools)
            for tool in request.callable_tools:
                self._call_headers.append(without_spaces(call_format.opening + tool.name + call_format.after_name))

    def add(self, text: str, token: int) -> tuple[str, str]:
        """Returns the thinking and the answer that are now certain. Here, a marker may be spelled by any tokens."""
        self._held += text
        reasoning = answer = ""
        if self._part == "before_thinking":
            match = _find_marker(self._held, [self._thinking_opening])
            if match.start > 0:
                self._part = "answer"
            elif match.length:
                self._skip_marker(match.length, next_part="thinking")
        if self._part == "thinking":
            reasoning, marker_length = self._release_until([self._thinking_closing])
            if marker_length:
                self._skip_marker(marker_length, next_part="answer")
        if self._part == "answer":
            answer, marker_length = self._release_until(self._call_headers)
            if marker_length:
                self._part = "tool_calls"
        return reasoning, answer

    def finish(self) -> tuple[str, str, tuple[ToolCall, ...]]:
        """Returns the thinking, answer and calls that were held back. Calls that do not parse count as answer."""
        held = self._held
        self._held = ""
        if self._part == "thinking":
            return held, "", ()
        if self._part == "tool_calls" and (calls := self._tool_calls(held)):
            return "", "", calls
        return "", held, ()

    def _tool_calls(self, text: str) -> tuple[ToolCall, ...]:
        assert self._call_parser
        return with_ids(self._call_parser.parse(text), self._request, text)

    def _skip_marker(self, length: int, next_part: FirstPart) -> None:
        self._held = self._held[length:]
        self._part = next_part
        self._skips_space = True

    def _release_until(self, markers: Sequence[str]) -> tuple[str, int]:
        """Takes the held text up to where one of `markers` may start.

        Returns that text, and the length of the marker that follows it, or 0 if none is complete.
        """
        if self._skips_space:
            self._held = self._held.lstrip()
            self._skips_space = not self._held
        match = _find_marker(self._held, markers)
        released = self._held[: match.start]
        self._held = self._held[match.start :]
        return released, match.length


def _find_marker(text: str, markers: Sequence[str]) -> _MarkerMatch:
    """Finds the first of `markers` in `text`, ignoring white space. One that the text's end cuts short counts too."""
    if markers:
        for start in range(len(text)):
            rest = without_spaces(text[start:])
            for marker in markers:
                if rest.startswith(marker):
                    offsets = [offset for offset, character in enumerate(text[start:]) if not character.isspace()]
                    return _MarkerMatch(start, offsets[len(marker) - 1] + 1)
            if any(marker.startswith(rest) for marker in markers):
                return _MarkerMatch(start, 0)
    return _MarkerMatch(len(text), 0)
