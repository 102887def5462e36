"""Reads a vocabulary from tokenizer.json. Each token gets the same bytes that llama.cpp gives it for that model."""

import re
from pathlib import Path
from typing import NamedTuple

from edgespec.chat.vocabulary import Vocabulary
from edgespec.hub.checkpoint import UnusableModel, adds_special_token, read_json, read_tokens, special_ids, stage_steps

# Byte-level BPE writes a printable byte as itself, and the others, in order, as the characters from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE, 256))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class ModelTokens(NamedTuple):
    vocabulary: Vocabulary
    # The ids that only pad the embedding.
    padding: list[int]
    # The tokens that go before any text: BOS, or none.
    start: tuple[int, ...]


def read_model_tokens(folder: Path, size: int) -> ModelTokens:
    """`size` is the number of ids that the model has logits for."""
    tokenizer = read_json(folder / "tokenizer.json")
    model = tokenizer["model"]
    pre_tokenizers = stage_steps(tokenizer.get("pre_tokenizer"), "pretokenizers")
    byte_level = any(step["type"] == "ByteLevel" for step in pre_tokenizers)
    if model.get("type", "BPE") != "BPE" or not (byte_level or model.get("byte_fallback")):
        raise UnusableModel("its tokenizer is neither byte-level BPE nor SentencePiece BPE")
    tokens = read_tokens(tokenizer, size)
    pieces = [b""] * size
    ordinary = [b""] * size
    for token, (text, kind) in tokens.items():
        if kind == "ordinary":
            piece = _byte_level_bytes(text) if byte_level else _sentencepiece_bytes(text)
            pieces[token] = piece
            ordinary[token] = piece
        elif kind == "added":
            pieces[token] = text.encode()
    ends = frozenset(special_ids(folder, tokens, "eos"))
    padding = [token for token in range(size) if token not in tokens]
    start = special_ids(folder, tokens, "bos")[:1] if adds_special_token(tokenizer, "bos") else []
    return ModelTokens(Vocabulary(pieces, ordinary, ends), padding, tuple(start))


def _byte_level_bytes(text: str) -> bytes:
    return text.translate(_TO_LATIN_1).encode("latin-1")


def _sentencepiece_bytes(text: str) -> bytes:
    if byte_token := _BYTE_TOKEN.fullmatch(text):
        return bytes.fromhex(byte_token[1])
    return text.replace("▁", " ").encode()
