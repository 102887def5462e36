"""A model's vocabulary, and the check that a draft model's vocabulary matches its target model's."""

import hashlib
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from edgespec.chat.harmony import headers
from edgespec.chat.output_format import FirstPart, OutputFormat, without_spaces
from edgespec.core.messages import Open

# No thinking marker takes more tokens than this to spell.
_MAX_MARKER_TOKENS = 32


@dataclass(frozen=True)
class Vocabulary:
    # The bytes of each token, by id. Control and padding tokens are empty, unless they are markers of `output_format`.
    pieces: Sequence[bytes]
    # The same, but every added token is empty too. This is the part that the models of one family share.
    ordinary: Sequence[bytes]
    # The tokens that end a reply: EOS, end of turn and the like.
    ends: frozenset[int]
    output_format: OutputFormat = field(default_factory=OutputFormat)

    def first_part(self, request: Open) -> FirstPart:
        """A chat template can end the prompt with an opening marker to force thinking, or a closing one to skip it."""
        thinking = self.output_format.thinking
        if not (thinking and request.prompt.is_chat):
            return "answer"
        if markers := self.output_format.harmony:
            return headers.first_part(request.prompt_token_ids, self.pieces, markers)
        last_pieces = [self.pieces[token] for token in request.prompt_token_ids[-_MAX_MARKER_TOKENS:]]
        prompt_end = without_spaces(b"".join(last_pieces).decode(errors="replace"))
        if prompt_end.endswith(without_spaces(thinking.closing)):
            return "answer"
        if prompt_end.endswith(without_spaces(thinking.opening)):
            return "thinking"
        return "before_thinking"

    @cached_property
    def fingerprint(self) -> bytes:
        """A digest of the ordinary tokens, by which a device and a server compare vocabularies over the wire."""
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
    """Compares two models' ordinary tokens. Describes the first id that both use differently, or returns None."""
    for token, (draft_piece, target_piece) in enumerate(zip(drafter, target, strict=False)):
        if draft_piece and target_piece and draft_piece != target_piece:
            draft_text = draft_piece.decode(errors="backslashreplace")
            target_text = target_piece.decode(errors="backslashreplace")
            return f"drafter and target disagree on token {token} ({draft_text!r} vs {target_text!r})"
    return None


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of the longest common prefix of two token sequences."""
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)
