"""Divides a reply's text, as it comes, into thinking, answer and tool calls."""

import hashlib
from collections.abc import Sequence

from edgespec.chat.output_format import squeezed
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import Open
from edgespec.core.prompt import ToolCall


class OutputParser:
    """Thinking can only come first. From the first call to a known tool, the text is held until the reply ends."""

    def __init__(self, request: Open, vocabulary: Vocabulary) -> None:
        self._request, self._form = request, vocabulary.output_format.calls
        self._thinking = vocabulary.output_format.thinking or ("", "")
        self._state: str = vocabulary.thinking_after(request.prompt_token_ids) if request.prompt.is_chat else "over"
        heads = (
            [self._form.opening + tool.name + self._form.middle for tool in request.callable_tools]
            if self._form
            else []
        )
        self._heads = list(map(squeezed, heads))
        self._held = ""
        # White space after a marker is the format's.
        self._after_marker = self._state == "begun"

    def add(self, text: str) -> tuple[str, str]:
        """The thinking and the answer that have become final."""
        self._held += text
        thought = ""
        if self._state == "allowed":
            start, end = _find(self._held, [squeezed(self._thinking[0])])
            if start:
                self._state = "over"
            elif end:
                self._pass_marker(end, "begun")
        if self._state == "begun":
            thought, end = self._release([squeezed(self._thinking[1])])
            if end:
                self._pass_marker(end, "over")
        if self._state != "over":
            return thought, ""
        answer, end = self._release(self._heads)
        self._state = "calling" if end else "over"
        return thought, answer

    def end(self) -> tuple[str, str, tuple[ToolCall, ...]]:
        """What was held back. Calls that cannot be read are left as the answer's text."""
        held, self._held = self._held, ""
        if self._form and self._state == "calling" and (calls := self._form.read(held, self._request.callable_tools)):
            # Some templates demand ids of nine letters and digits.
            salt = f"{self._request.sampling.seed} {len(self._request.prompt_token_ids)} {held}"
            ids = (hashlib.sha256(f"{index} {salt}".encode()).hexdigest()[:9] for index in range(len(calls)))
            return "", "", tuple(ToolCall(id_, *call) for id_, call in zip(ids, calls, strict=True))
        return (held, "", ()) if self._state == "begun" else ("", held, ())

    def _pass_marker(self, end: int, state: str) -> None:
        self._held, self._state, self._after_marker = self._held[end:], state, True

    def _release(self, markers: Sequence[str]) -> tuple[str, int]:
        """The text before any of `markers`, and where in the rest a whole one ends, or 0."""
        if self._after_marker:
            self._held = self._held.lstrip()
            self._after_marker = not self._held
        start, end = _find(self._held, markers)
        text, self._held = self._held[:start], self._held[start:]
        return text, end and end - start


def _find(text: str, markers: Sequence[str]) -> tuple[int, int]:
    """Where a marker, with the white space before it, starts or may yet start; and where it ends, or 0."""
    for start in range(len(text) if markers else 0):
        rest = squeezed(text[start:])
        for marker in markers:
            if rest.startswith(marker):
                ends = [index + 1 for index in range(start, len(text)) if not text[index].isspace()]
                return start, ends[len(marker) - 1]
        if any(marker.startswith(rest) for marker in markers):
            return start, 0
    return len(text), 0
