"""Constrained decoding: compiles a request's grammar with llguidance, which gives a mask of tokens for each position.

grammar_rules.py writes the grammar's text. This module compiles it, and runs it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import llguidance
import numpy as np
from numpy.typing import NDArray

from edgespec.chat.deep_stack import on_deep_stack
from edgespec.chat.grammar_rules import write_grammar
from edgespec.chat.harmony.tokenizer import encode_without_markers
from edgespec.chat.schemas import schema_refusal
from edgespec.chat.shared_work import SharedWork
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import Open

# llguidance follows each $ref by recursion. The longest chain that fits in MAX_SCHEMA_BYTES needs under a quarter.
_STACK_MB = 192
# llguidance's parser ends a reply that passes these. A row has about four items for each optional property that may
# come next, and a mask's items grow with the square of that. The defaults fall short of the 1,000 in schemas.py.
_MAX_ITEMS_IN_ROW = 10_000
_MAX_ITEMS_PER_MASK = 5_000_000
# More would seldom fit in one step.
_MAX_FORCED_TOKENS = 32


class Matcher:
    """One reply's position in its grammar. It implements `core.interfaces.Grammar`.

    Where a mask has only one token, llguidance is moved past that token at once. So the tokens of a forced run are
    known ahead, and nothing is left to compute until the reply has passed them.
    """

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._vocabulary_size = vocabulary_size
        # The tokens by which llguidance is ahead of the reply.
        self._forced: list[int] = []
        # The mask at llguidance's position, once it is computed.
        self._mask: NDArray[np.bool_] | None = None
        self._raise_any_error()

    def allowed(self) -> NDArray[np.bool_]:
        """Returns the mask of the tokens that may come next."""
        if self._mask is None:
            self._mask = self._skip_forced_tokens()
        if self._forced:
            only_the_forced = np.zeros(self._vocabulary_size, bool)
            only_the_forced[self._forced[0]] = True
            return only_the_forced
        self._raise_any_error()
        return self._mask

    def forced(self) -> list[int]:
        return self._forced

    def accept(self, token: int) -> None:
        if self._forced:
            forced_token = self._forced.pop(0)
            assert token == forced_token
            return
        self._mask = None
        self._matcher.consume_token(token)
        self._raise_any_error()

    def _skip_forced_tokens(self) -> NDArray[np.bool_]:
        """Moves llguidance to the next position that has a choice, and returns the mask there."""
        while True:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            mask = np.unpackbits(bits, count=self._vocabulary_size, bitorder="little").view(bool)
            if np.count_nonzero(mask) != 1 or self._matcher.is_stopped() or len(self._forced) == _MAX_FORCED_TOKENS:
                return mask
            self._forced.append(int(mask.argmax()))
            self._matcher.consume_token(self._forced[-1])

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
        self._encode = partial(encode_without_markers, encode) if vocabulary.output_format.harmony else encode
        self._shared_matchers: SharedWork[llguidance.LLMatcher] = SharedWork()

    def __call__(self, request: Open) -> Matcher:
        if not self._vocabulary.ends:
            raise schema_refusal("the target has no end token")
        tools = tuple(request.callable_tools)
        first_part = self._vocabulary.first_part(request)
        key = (request.json_schema, request.strict_schema, tools, request.tool_choice, request.one_call, first_part)

        def compile_or_copy() -> llguidance.LLMatcher:
            return self._shared_matchers.result(request.credential, key, partial(self._compile, request)).deep_copy()

        return Matcher(on_deep_stack(compile_or_copy, _STACK_MB), len(self._vocabulary.pieces))

    def _compile(self, request: Open) -> llguidance.LLMatcher:
        grammar = write_grammar(request, self._vocabulary)
        limits = llguidance.LLParserLimits(max_items_in_row=_MAX_ITEMS_IN_ROW, step_max_items=_MAX_ITEMS_PER_MASK)
        return llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        """It is built on first use, because that is slow and most servers never get a schema."""
        pieces = self._vocabulary.pieces
        ends = sorted(self._vocabulary.ends)
        special = {*ends, *(self._vocabulary.output_format.harmony or ())}
        adapter = _TokenizerAdapter(
            # llguidance needs some text for every token, even a special one that no rule can match.
            tokens=[piece or f"<[{token}]>".encode() for token, piece in enumerate(pieces)],
            special_token_ids=[token for token, piece in enumerate(pieces) if not piece or token in special],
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
