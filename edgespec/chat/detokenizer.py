"""A reply's text, released only in whole characters and never with any part of a stop string."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from edgespec.chat.output_parser import OutputParser
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import FinishReason, Open
from edgespec.core.prompt import ToolCall


class TextDelta(NamedTuple):
    """What one token makes final."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: FinishReason | None = None


class Detokenizer:
    """`request` has the prompt's ids. Stop strings apply to the answer alone."""

    def __init__(self, request: Open, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # A character that the reply's end cuts short stays in here.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._sections = OutputParser(request, vocabulary)
        self._stops = StopChecker(request.stop)

    def follow(self, token: int, *, last: bool) -> TextDelta:
        ended = token in self._vocabulary.ends
        reasoning, answer = self._sections.add("" if ended else self._decoder.decode(self._vocabulary.pieces[token]))
        text = self._stops.add(answer)
        if self._stops.stopped or not (ended or last):
            return TextDelta(text, reasoning, finish_reason="stop" if self._stops.stopped else None)
        thought, answer, calls = self._sections.end()
        text += self._stops.add(answer) + self._stops.end()
        reason: FinishReason = "tool_calls" if calls and ended else "stop" if ended or self._stops.stopped else "length"
        return TextDelta(text, reasoning + thought, calls, reason)


class StopChecker:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        """Returns the text that has become final."""
        if not self._stops:
            return text
        text = self._held + text
        # The stop that is complete first wins, so that the text does not depend on how tokens divide it.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        end = next(
            (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops)),
            len(text),
        )
        self._held = text[end:]
        return text[:end]

    def end(self) -> str:
        """What was held back for a stop that never came."""
        held, self._held = self._held, ""
        return held
