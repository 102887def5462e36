"""Constrained decoding: compiles a request's grammar with llguidance, which gives a mask of tokens for each position.

grammar_rules.py writes the grammar's text. This module checks that it is affordable, and runs it.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import llguidance
import numpy as np
from numpy.typing import NDArray

from edgespec.chat.deep_stack import on_deep_stack
from edgespec.chat.grammar_rules import schema_refusal, write_grammar
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import Open

# llguidance follows each $ref by recursion. The longest chain that fits in MAX_SCHEMA_BYTES needs under a quarter.
_STACK_MB = 192
# A mask's time and memory can grow with the square of a pattern's length, before llguidance checks its own limits.
_MAX_PATTERN_LENGTH = 4096
# Its time also grows with the square of the number of optional properties, and every running reply waits for it.
_MAX_OPTIONAL_PROPERTIES = 1000


class Matcher:
    """One reply's position in its grammar. It implements `core.interfaces.Grammar`."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._vocabulary_size = vocabulary_size
        self._raise_any_error()

    def allowed(self) -> NDArray[np.bool_]:
        """Returns the mask of the tokens that may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_any_error()
        return np.unpackbits(bits, count=self._vocabulary_size, bitorder="little").view(bool)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._raise_any_error()

    def _raise_any_error(self) -> None:
        if self._matcher.is_error():
            raise schema_refusal(self._matcher.get_error())


@dataclass
class _TokenizerAdapter:
    """A tokenizer with the attributes that `llguidance.TokenizerWrapper` reads."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    encode: Callable[[str], list[int]]
    eos_token_id: int
    bos_token_id: int | None = None

    def __call__(self, text: str) -> list[int]:
        return self.encode(text)


class Grammars:
    """Compiles grammars for one target model. Call it with a request whose prompt is already tokenized."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        self._vocabulary = vocabulary
        self._encode = encode

    def __call__(self, request: Open) -> Matcher:
        if not self._vocabulary.ends:
            raise schema_refusal("the target has no end token")
        _check_cost(json.loads(request.json_schema or "{}"))
        for tool in request.callable_tools:
            _check_cost(json.loads(tool.parameters))
        grammar = write_grammar(request, self._vocabulary)
        matcher = on_deep_stack(partial(llguidance.LLMatcher, self._tokenizer, grammar, log_level=0), _STACK_MB)
        return Matcher(matcher, len(self._vocabulary.pieces))

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        """It is built on first use, because that is slow and most servers never get a schema."""
        pieces = self._vocabulary.pieces
        ends = sorted(self._vocabulary.ends)
        adapter = _TokenizerAdapter(
            # llguidance needs some text for every token, even a special one that no rule can match.
            tokens=[piece or f"<[{token}]>".encode() for token, piece in enumerate(pieces)],
            special_token_ids=[token for token, piece in enumerate(pieces) if not piece or token in ends],
            encode=self._encode_continuation,
            eos_token_id=ends[0],
        )
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(adapter), eos_token=ends)

    def _encode_continuation(self, text: str) -> list[int]:
        """Tokenizes text from the middle of a reply, without the space that SentencePiece puts before any text."""
        pieces = self._vocabulary.pieces
        tokens = self._encode(text)
        has_added_space = b"".join(pieces[token] for token in tokens) == f" {text}".encode()
        if not has_added_space:
            return tokens
        # A line break in front keeps the space from merging with the first word, and then both can be dropped.
        tokens = self._encode(f"\n{text}")
        first_pieces = [pieces[token] for token in tokens[:2]]
        return tokens[2:] if first_pieces == [b" ", b"\n"] else tokens


def _check_cost(schema: object) -> int:
    """Refuses a schema whose masks would be too slow. Returns its number of optional properties, at any depth."""
    children: Iterable[object] = ()
    if isinstance(schema, dict):
        children = schema.values()
    elif isinstance(schema, list):
        children = schema
    optional_count = sum(map(_check_cost, children))
    if isinstance(schema, dict):
        for pattern in [schema.get("pattern"), *_names_in(schema.get("patternProperties"))]:
            if isinstance(pattern, str) and len(pattern) > _MAX_PATTERN_LENGTH:
                reason = f"a pattern has {len(pattern)} characters, over the limit of {_MAX_PATTERN_LENGTH}"
                raise schema_refusal(reason)
        optional_count += len(_names_in(schema.get("properties")) - _names_in(schema.get("required")))
    if optional_count > _MAX_OPTIONAL_PROPERTIES:
        raise schema_refusal(f"it has over {_MAX_OPTIONAL_PROPERTIES} optional properties, which is the limit")
    return optional_count


def _names_in(value: object) -> set[str]:
    """Returns the keys of an object or the items of an array. A malformed schema may have anything else there."""
    return set(map(str, value)) if isinstance(value, dict | list) else set()
