"""Approximates a tokenizer from the vocabulary alone, which is all that a device has of the target's.

The tokens are used only for drafting, so a wrong one costs a rejected hint and never changes the reply.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

# Tokenizers split text into words before they merge, most of them as GPT-2 does or as GPT-4 does. A word is capped at
# about 64 characters here, because merging takes quadratic time.
_GPT2_WORDS = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]{1,63}| ?\d{1,63}| ?(?:[^\s\w]|_){1,63}|\s{1,64}(?!\S)|\s")
_GPT4_WORDS = re.compile(
    r"'(?:[stmd]|re|ve|ll)|(?:[^\r\n\w]|_)?[^\W\d_]{1,63}|\d{1,3}| ?(?:[^\s\w]|_){1,63}[\r\n]{0,8}"
    r"|\s{0,63}[\r\n]|\s{1,64}(?!\S)|\s"
)
# Only a tokenizer that splits as GPT-4's does can have learnt this piece.
_GPT4_PIECE = b".\n"
_CACHED_WORDS = 4096


class TokenGuesser:
    """Byte-pair encoding with no merge table. Such vocabularies are numbered in merge order, so the lowest id wins."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        # If a piece occurs twice, it gets its higher id. The lower one is SentencePiece's fallback for a raw byte.
        self._ids = {piece: token for token, piece in enumerate(pieces) if piece}
        self._words = _GPT4_WORDS if _GPT4_PIECE in self._ids else _GPT2_WORDS
        self._is_sentencepiece = pieces.count(b"a") > 1
        self.encode_word = lru_cache(_CACHED_WORDS)(self._encode_word)

    def __call__(self, text: str) -> list[int]:
        return self.encode(text.encode(errors="replace"))

    def encode(self, data: bytes) -> list[int]:
        """`data` need not be whole UTF-8. A byte that the vocabulary lacks is left out."""
        return [token for word in self.split(data) for token in self.encode_word(word)]

    def split(self, data: bytes) -> list[bytes]:
        """Splits `data` into the words that no token crosses."""
        words = self._words.findall(data.decode(errors="surrogateescape"))
        return [word.encode(errors="surrogateescape") for word in words]

    def _encode_word(self, word: bytes) -> tuple[int, ...]:
        ids = self._ids
        if word in ids:
            return (ids[word],)
        parts = self._first_parts(word)
        while True:
            merges = [(ids[a + b], index) for index, (a, b) in enumerate(pairwise(parts)) if a + b in ids]
            if not merges:
                return tuple(ids[part] for part in parts if part in ids)
            _, index = min(merges)
            parts[index : index + 2] = [parts[index] + parts[index + 1]]

    def _first_parts(self, word: bytes) -> list[bytes]:
        """Byte-level BPE starts from bytes. SentencePiece starts from characters, wherever it has a token for one."""
        if not self._is_sentencepiece:
            return [bytes([byte]) for byte in word]
        parts = []
        for character in word.decode(errors="surrogateescape"):
            piece = character.encode(errors="surrogateescape")
            parts += [piece] if piece in self._ids else [bytes([byte]) for byte in piece]
        return parts
