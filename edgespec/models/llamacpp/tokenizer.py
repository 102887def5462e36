"""A GGUF model's vocabulary and tokenizer."""

import ctypes
from dataclasses import dataclass

import llama_cpp.llama_cpp as lib

from edgespec.chat.deep_stack import on_deep_stack
from edgespec.chat.vocabulary import Vocabulary
from edgespec.models.llamacpp.llama import Llama

_ORDINARY = lib.LLAMA_TOKEN_ATTR_NORMAL | lib.LLAMA_TOKEN_ATTR_BYTE
# Control tokens are those that llama.cpp matches in a prompt only when it is asked to parse special tokens.
_CONTROL = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
# Some vocabularies split text with std::regex, which recurses once for each character of a word. So a text that is not
# short is tokenized on a thread with a stack in proportion to it.
_MAX_SHORT_TEXT_BYTES = 1024
_BASE_STACK_MB = 8
_STACK_BYTES_PER_TEXT_BYTE = 1024


@dataclass(frozen=True)
class LlamaTokenizer:
    """`controls` maps each control token's spelling to its id. `padding` lists the ids that only pad the embedding."""

    model: Llama
    vocabulary: Vocabulary
    controls: dict[str, int]
    padding: list[int]

    def encode(self, text: str) -> list[int]:
        """Tokenizes plain text. It never yields a control token, even if the text spells one.

        It is safe to call while another thread runs the model.
        """
        data = text.encode()
        if len(data) <= _MAX_SHORT_TEXT_BYTES:
            return self._encode(data)
        stack_mb = _BASE_STACK_MB + len(data) * _STACK_BYTES_PER_TEXT_BYTE // 2**20
        return on_deep_stack(lambda: self._encode(data), stack_mb)

    def _encode(self, data: bytes) -> list[int]:
        tokens = (lib.llama_token * (len(data) + 8))()
        count: int = lib.llama_tokenize(self.model.vocab, data, len(data), tokens, len(tokens), False, False)
        # A negative count is the size of buffer that llama.cpp needs.
        if count < 0:
            tokens = (lib.llama_token * -count)()
            count = lib.llama_tokenize(self.model.vocab, data, len(data), tokens, len(tokens), False, False)
        return list(tokens[:count])

    def strips_after(self, token: int) -> bool:
        """Returns whether the token absorbs the white space that follows it."""
        return bool(lib.llama_vocab_get_attr(self.model.vocab, token) & lib.LLAMA_TOKEN_ATTR_RSTRIP)

    @property
    def bos(self) -> int | None:
        """The token that every prompt must start with, if the model wants one."""
        return lib.llama_vocab_bos(self.model.vocab) if lib.llama_vocab_get_add_bos(self.model.vocab) else None

    @property
    def start(self) -> tuple[int, ...]:
        """The tokens that go before any text: `bos`, or none."""
        return () if self.bos is None else (self.bos,)

    def metadata(self, key: str) -> str | None:
        return self.model.metadata(key)

    def template_variables(self) -> dict[str, str]:
        vocab = self.model.vocab
        special = {"bos_token": lib.llama_vocab_bos(vocab), "eos_token": lib.llama_vocab_eos(vocab)}
        return {name: _spelling(self.model, token) if token >= 0 else "" for name, token in special.items()}


def read_tokenizer(model: Llama) -> LlamaTokenizer:
    pieces = []
    ordinary = []
    ends = set()
    controls = {}
    padding = []
    buffer = ctypes.create_string_buffer(256)
    for token in range(model.vocabulary_size):
        size = lib.llama_token_to_piece(model.vocab, token, buffer, len(buffer), 0, False)
        if size < 0:
            buffer = ctypes.create_string_buffer(-size)
            size = lib.llama_token_to_piece(model.vocab, token, buffer, len(buffer), 0, False)
        piece = buffer.raw[:size]
        attributes = lib.llama_vocab_get_attr(model.vocab, token)
        pieces.append(piece)
        ordinary.append(piece if attributes & _ORDINARY else b"")
        if attributes & _CONTROL:
            spelling = _spelling(model, token)
            if spelling:
                controls[spelling] = token
        if attributes & lib.LLAMA_TOKEN_ATTR_UNUSED:
            padding.append(token)
        if lib.llama_vocab_is_eog(model.vocab, token):
            ends.add(token)
    return LlamaTokenizer(model, Vocabulary(pieces, ordinary, frozenset(ends)), controls, padding)


def _spelling(model: Llama, token: int) -> str:
    text: bytes = lib.llama_vocab_get_text(model.vocab, token)
    return text.decode(errors="replace")
