"""Describes how a model marks its thinking and its tool calls.

A *marker* is the fixed text round such a part of a reply, such as `<think>` or `<tool_call>`. Models vary the white
space in and around their markers, so markers are always matched without regard to it.
"""

from dataclasses import astuple, dataclass
from typing import Literal, NamedTuple

# The part of the output that a reply starts in. In "before_thinking", the model chooses whether to think. Only harmony
# has "after_thinking", where the model has yet to choose between an answer and a call.
FirstPart = Literal["before_thinking", "thinking", "after_thinking", "answer"]


class ThinkingMarkers(NamedTuple):
    opening: str
    closing: str


@dataclass(frozen=True)
class JsonArguments:
    """A call's arguments are a JSON object, as in Llama 3 and Qwen3: `{"city": "Bern", "days": 2}`."""


@dataclass(frozen=True)
class BareArguments:
    """They are like JSON, with bare keys and a special quote for strings, as in Gemma 4: `{city:<|"|>Bern<|"|>}`."""

    quote: str


@dataclass(frozen=True)
class TaggedArguments:
    """Each is in its own tag, and a string has no quotes, as in Qwen3.5: `<parameter=city>Bern</parameter>`."""

    before_key: str
    before_value: str
    after_value: str


ArgumentSyntax = JsonArguments | BareArguments | TaggedArguments


@dataclass(frozen=True)
class ToolCallFormat:
    """The markers of a turn's tool calls, which are laid out like this:

    opening NAME after_name ARGUMENTS [between NAME after_name ARGUMENTS]... closing
    """

    opening: str
    after_name: str
    closing: str
    # None if the chat template allows only one call in a turn.
    between: str | None
    arguments: ArgumentSyntax

    @property
    def before_name(self) -> list[str]:
        """The markers that can come before a tool's name: that of the first call, and that of a later one."""
        return [marker for marker in (self.opening, self.between) if marker]


class HarmonyTokens(NamedTuple):
    """The ids of gpt-oss's markers, `<|start|>` and so on (see harmony/)."""

    start: int
    channel: int
    constrain: int
    message: int
    end: int


@dataclass(frozen=True)
class OutputFormat:
    """`thinking` is None if the model does not think, and `calls` is None if it has no chat template."""

    thinking: ThinkingMarkers | None = None
    calls: ToolCallFormat | None = None
    harmony: HarmonyTokens | None = None

    def markers(self) -> list[str]:
        markers = list(self.thinking or ())
        if calls := self.calls:
            markers += [*calls.before_name, calls.after_name, calls.closing, *astuple(calls.arguments)]
        return markers


def without_spaces(text: str) -> str:
    return "".join(text.split())


def marker_pattern(marker: str) -> str:
    """Returns a regular expression that matches `marker` with any white space between its characters.

    Punctuation is escaped in hex, which means the same to Python's `re` and to llguidance.
    """
    escaped = [
        character if character.isalnum() or character > "~" else rf"\x{ord(character):02x}"
        for character in without_spaces(marker)
    ]
    return r"\s*".join(escaped)
