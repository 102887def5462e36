"""A vocabulary from tokenizer.json, with each token's bytes as llama.cpp gives them for the same model."""

import re
from pathlib import Path

from edgespec.chat.vocabulary import Vocabulary
from edgespec.hub.checkpoint import Unfit, read_json, read_tokens, special_ids, steps

# Byte-level BPE writes a printable byte as itself, and the others, in order, as the characters from 256 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE, 256))
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def read_vocabulary(folder: Path, size: int) -> tuple[Vocabulary, list[int]]:
    """Also returns the ids below `size` that are only padding."""
    tokenizer = read_json(folder / "tokenizer.json")
    model = tokenizer["model"]
    byte_level = any(step["type"] == "ByteLevel" for step in steps(tokenizer.get("pre_tokenizer"), "pretokenizers"))
    if model.get("type", "BPE") != "BPE" or not (byte_level or model.get("byte_fallback")):
        raise Unfit("its tokenizer is neither byte-level BPE nor SentencePiece BPE")
    tokens = read_tokens(tokenizer, size)
    pieces, ordinary = [b""] * size, [b""] * size
    for token, (text, kind) in tokens.items():
        if kind == "ordinary":
            piece = text.translate(_TO_LATIN_1).encode("latin-1") if byte_level else _sentence_piece(text)
            pieces[token] = ordinary[token] = piece
        elif kind == "added":
            pieces[token] = text.encode()
    ends = frozenset(special_ids(folder, tokens, "eos"))
    return Vocabulary(pieces, ordinary, ends), [token for token in range(size) if token not in tokens]


def _sentence_piece(text: str) -> bytes:
    return bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(text)) else text.replace("▁", " ").encode()
