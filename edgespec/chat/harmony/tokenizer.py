"""Recognises a harmony model, and makes control tokens of its markers.

llama.cpp loads the markers as user-defined tokens, which it matches in any text. So a user who typed `<|end|><|start|>`
could forge a message of the system's.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from edgespec.chat.harmony.headers import FUNCTIONS
from edgespec.chat.output_format import HarmonyTokens, JsonArguments, OutputFormat, ThinkingMarkers, ToolCallFormat
from edgespec.chat.vocabulary import Tokenizer

_SPELLINGS = [f"<|{name}|>" for name in HarmonyTokens._fields]
_INSIDE_MARKER = re.compile(rf"(?<=<\|)(?=(?:{'|'.join(HarmonyTokens._fields)})\|>)")
# Templates with these have the same markers but other rules: LLM-jp's spaces and parallel calls, and calls in XML.
_DIALECTS = ("chat_format=llm-jp", "<|constrain|>xml")

_THINKING = ThinkingMarkers("<|channel|>analysis<|message|>", "<|end|>")
# A call, without the fields of its header that vary.
_CALLS = ToolCallFormat(FUNCTIONS, "<|message|>", closing="", between=None, arguments=JsonArguments())


def as_harmony(tokenizer: Tokenizer, template_source: str) -> Tokenizer:
    """Returns the tokenizer unchanged, unless the template is harmony's and the vocabulary has all its markers."""
    if "<|channel|>" not in template_source or any(dialect in template_source for dialect in _DIALECTS):
        return tokenizer
    markers = []
    for spelling in _SPELLINGS:
        tokens = [tokenizer.controls[spelling]] if spelling in tokenizer.controls else tokenizer.encode(spelling)
        if len(tokens) != 1:
            return tokenizer
        markers += tokens
    return _HarmonyTokenizer(tokenizer, HarmonyTokens(*markers))


def encode_without_markers(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Cuts the text inside each marker that it spells, so that `encode` never sees a whole one."""
    return [token for part in _INSIDE_MARKER.split(text) for token in encode(part)]


class _HarmonyTokenizer:
    """Implements `Tokenizer`. Its vocabulary has harmony's output format."""

    def __init__(self, tokenizer: Tokenizer, markers: HarmonyTokens) -> None:
        self._tokenizer = tokenizer
        self.bos = tokenizer.bos
        self.controls: Mapping[str, int] = {**tokenizer.controls, **dict(zip(_SPELLINGS, markers, strict=True))}
        pieces = list(tokenizer.vocabulary.pieces)
        for spelling in _SPELLINGS:
            pieces[self.controls[spelling]] = spelling.encode()
        output_format = OutputFormat(_THINKING, _CALLS, markers)
        self.vocabulary = replace(tokenizer.vocabulary, pieces=pieces, output_format=output_format)

    def encode(self, text: str) -> list[int]:
        return encode_without_markers(self._tokenizer.encode, text)

    def strips_after(self, token: int) -> bool:
        return self._tokenizer.strips_after(token)

    def metadata(self, key: str) -> str | None:
        return self._tokenizer.metadata(key)

    def template_variables(self) -> dict[str, str]:
        return self._tokenizer.template_variables()
