"""Incremental detokenization: turns a reply's tokens into text that can be streamed to the user.

Text is released only in whole characters, and never with any part of a stop string.
"""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from edgespec.chat.harmony.parser import HarmonyParser
from edgespec.chat.output_parser import OutputParser
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import FinishReason, Open
from edgespec.core.prompt import ToolCall


class TextDelta(NamedTuple):
    """The output that one more token releases. `finish_reason` is set if the reply ends with that token."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: FinishReason | None = None
    # The stop string that ended the reply, if one did.
    stop: str = ""


class Detokenizer:
    """Detokenizes one reply, whose prompt must already be tokenized. Stop strings apply only to the answer."""

    def __init__(self, request: Open, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # The bytes of an incomplete character wait in the decoder. If the reply ends there, they are dropped.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        is_harmony = vocabulary.output_format.harmony and request.prompt.is_chat
        self._parser = HarmonyParser(request, vocabulary) if is_harmony else OutputParser(request, vocabulary)
        self._stop_checker = _StopChecker(request.stop)

    def follow(self, token: int, *, last: bool) -> TextDelta:
        """Takes the reply's next token. `last` says that the reply has reached its length limit with it."""
        is_end_token = token in self._vocabulary.ends
        piece = "" if is_end_token else self._decoder.decode(self._vocabulary.pieces[token])
        reasoning, answer = self._parser.add(piece, token)
        text = self._stop_checker.add(answer)
        if self._stop_checker.found:
            return TextDelta(text, reasoning, finish_reason="stop", stop=self._stop_checker.found)
        if not (is_end_token or last):
            return TextDelta(text, reasoning)

        held_reasoning, held_answer, calls = self._parser.finish()
        text += self._stop_checker.add(held_answer)
        text += self._stop_checker.finish()
        finish_reason: FinishReason = "length"
        if is_end_token and calls:
            finish_reason = "tool_calls"
        elif is_end_token or self._stop_checker.found:
            finish_reason = "stop"
        return TextDelta(text, reasoning + held_reasoning, calls, finish_reason, self._stop_checker.found)


class _StopChecker:
    """Cuts a stream of text before the first stop string, and holds back any text that may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        # The stop string that has ended the text, or "" while none has.
        self.found = ""

    def add(self, text: str) -> str:
        """Returns the text that is now certain to come before any stop string."""
        if not self._stops:
            return text
        text = self._held + text
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            # The stop string that ends first wins, so that the result does not depend on how tokens divide the text.
            end, start = min(matches)
            self.found = text[start:end]
            self._held = ""
            return text[:start]
        start = self._partial_stop_start(text)
        self._held = text[start:]
        return text[:start]

    def finish(self) -> str:
        """Returns the text that was held back for a stop string that never came."""
        held = self._held
        self._held = ""
        return held

    def _partial_stop_start(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
