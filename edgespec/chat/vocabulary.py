"""A model's tokens, and whether a drafter's agree with a target's."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

from edgespec.chat.output_format import OutputFormat, squeezed

# Enough tokens to spell any marker.
_TAIL = 32


@dataclass(frozen=True)
class Vocabulary:
    # The text of each token. Control and padding tokens have none, unless they are the dialect's markers.
    pieces: Sequence[bytes]
    # The same, with added tokens empty too: what models of one family have in common.
    ordinary: Sequence[bytes]
    ends: frozenset[int]
    output_format: OutputFormat = field(default_factory=OutputFormat)

    def thinking_after(self, prompt: Sequence[int]) -> Literal["allowed", "begun", "over"]:
        """A template may open the reply's thinking itself, or open and close it."""
        if not self.output_format.thinking:
            return "over"
        tail = squeezed(b"".join(self.pieces[token] for token in prompt[-_TAIL:]).decode(errors="replace"))
        opening, closing = map(squeezed, self.output_format.thinking)
        return "over" if tail.endswith(closing) else "begun" if tail.endswith(opening) else "allowed"

    @cached_property
    def fingerprint(self) -> bytes:
        entries = (struct.pack("<II", token, len(piece)) + piece for token, piece in enumerate(self.ordinary) if piece)
        return hashlib.sha256(b"".join(entries)).digest()[:16]


class Tokenizer(Protocol):
    """What a chat template needs from a model."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def controls(self) -> Mapping[str, int]:
        """The ids of the control tokens, by their spelling."""

    @property
    def bos(self) -> int | None:
        """The token that every prompt must start with, if the model wants one."""

    def encode(self, text: str) -> list[int]:
        """Tokenizes plain text. It never yields a control token, whatever the text spells."""

    def strips_after(self, token: int) -> bool:
        """Whether the token swallows the white space that follows it."""

    def metadata(self, key: str) -> str | None:
        """Returns a value of the model's GGUF metadata."""

    def template_variables(self) -> dict[str, str]:
        """Returns the spellings of `bos_token` and `eos_token`."""


def disagreement(drafter: Sequence[bytes], target: Sequence[bytes]) -> str | None:
    """Names the first id that is an ordinary token of both models, but not the same one."""
    for token, (ours, theirs) in enumerate(zip(drafter, target, strict=False)):
        if ours and theirs and ours != theirs:
            shown = " vs ".join(repr(piece.decode(errors="backslashreplace")) for piece in (ours, theirs))
            return f"drafter and target disagree on token {token} ({shown})"
    return None


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences start with in common."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)
