"""Guesses a text's tokens from the vocabulary alone, for a device that has no tokenizer. A wrong guess costs a hint."""

import re
from collections.abc import Sequence
from itertools import pairwise

# How most tokenizers cut text before they merge. No part is longer than 64 characters.
_WORDS = re.compile(r"'(?:[stmd]|re|ve|ll)| ?[^\W\d_]{1,63}|\d{1,3}| ?(?:[^\s\w]|_){1,63}|\s{1,64}(?!\S)|\s")


class TokenGuesser:
    """Byte-pair encoding that takes a lower id for an earlier merge, which is how such vocabularies are numbered."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self._ids = {piece: token for token, piece in reversed(list(enumerate(pieces))) if piece}

    def __call__(self, text: str) -> list[int]:
        words = _WORDS.findall(text)
        tokens = {word: self._merged(word.encode(errors="replace")) for word in set(words)}
        return [token for word in words for token in tokens[word]]

    def _merged(self, word: bytes) -> list[int]:
        ids, parts = self._ids, [word] if word in self._ids else [bytes([byte]) for byte in word]
        while merges := [(ids[a + b], place) for place, (a, b) in enumerate(pairwise(parts)) if a + b in ids]:
            place = min(merges)[1]
            parts[place : place + 2] = [parts[place] + parts[place + 1]]
        return [ids[part] for part in parts if part in ids]
