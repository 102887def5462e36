"""Approximates a tokenizer from the vocabulary alone, for a device that has no tokenizer.

The tokens are used only for drafting, so a wrong one costs a rejected hint and never changes the reply.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

# Most tokenizers split text into words like this before they merge. A word is capped at 64 characters here, because
# merging takes quadratic time.
_WORDS = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]{1,63}|\d{1,3}| ?(?:[^\s\w]|_){1,63}|\s{1,64}(?!\S)|\s")


class TokenGuesser:
    """Byte-pair encoding with no merge table. Such vocabularies are numbered in merge order, so the lowest id wins."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        # If a piece occurs twice, it keeps its lower id.
        self._ids = {piece: token for token, piece in reversed(list(enumerate(pieces))) if piece}

    def __call__(self, text: str) -> list[int]:
        words = _WORDS.findall(text)
        tokens_by_word = {word: self._encode_word(word.encode(errors="replace")) for word in set(words)}
        return [token for word in words for token in tokens_by_word[word]]

    def _encode_word(self, word: bytes) -> list[int]:
        ids = self._ids
        if word in ids:
            return [ids[word]]
        parts = [bytes([byte]) for byte in word]
        while True:
            merges = [(ids[a + b], index) for index, (a, b) in enumerate(pairwise(parts)) if a + b in ids]
            if not merges:
                return [ids[part] for part in parts if part in ids]
            _, index = min(merges)
            parts[index : index + 2] = [parts[index] + parts[index + 1]]
