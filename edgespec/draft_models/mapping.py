"""Makes a draft model with another vocabulary look like one with the target's, by mapping tokens through their bytes.

Theory of operation
-------------------
A batch comes in the target's tokens, and its candidates go back in the target's tokens. So the draft tree, the shared
noise, calibration and resting work as they do for any draft model, and a wrong guess changes only the speed. In
between, the draft model reads and writes its *own* tokens.

Reading. The target's tokens become bytes, and the bytes are tokenized afresh, since a model guesses badly after a text
that is split in a way that it has never seen. Only the last few words can still change as the text grows, so only they
are tokenized again. A control token has no bytes that a device knows of, and is read as a line break.

Guessing. Each candidate is *spelled* in the target's tokens. Mostly that gives one token with the same bytes. Otherwise
the candidate's probability goes to the first token of its spelling, and the rest of the spelling is carried over to the
pass that scores that token. Say that the draft model wants " 1990", and the target has a token for each digit. After
the target's " ", the guess is then "1", although the draft model would find nothing sensible to say after a bare space.

The reverse has no such remedy. A token of the target's that spans several of the draft model's would take several
passes to guess, and is left to prompt lookup.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from edgespec.chat.vocabulary import common_length
from edgespec.core.interfaces import Candidates, DraftBatch, Drafter, ReplyDraft, ServerDrafter
from edgespec.core.messages import HORIZON
from edgespec.core.sampling import softmax
from edgespec.draft_models.backend import Backend, full_candidates
from edgespec.draft_models.guess_tokens import TokenGuesser

Tokens = tuple[int, ...]
# The probability of each spelling that may come next.
_Spellings = dict[Tokens, float]

_CONTROL_TEXT = b"\n"
# More text can change how this many of the last words are split, as when it completes a character or a contraction.
_OPEN_WORDS = 3
# This many of the prefix's last own tokens go with the paths. A path may merge with them, and to shorten the prefix
# then would drop every drafted branch from the KV cache.
_HELD_BACK_TOKENS = 2
# A text that outgrows the context keeps this many of its first tokens, on which a transformer's attention rests.
_FIRST_TOKENS = 4
# A scored node is known by its position and this many of its last tokens, and this many nodes are remembered.
_KEY_TOKENS = 8
_REMEMBERED_NODES = 256
_CACHED_SPELLINGS = 1 << 14
# The probability of a token that was not among the candidates.
_UNSEEN_PROBABILITY = 1e-4


class TokenMap:
    """Translates between two vocabularies, each given as the bytes of its tokens.

    `start` is what the draft model wants before any text, which is its BOS or nothing.
    """

    def __init__(self, own_pieces: Sequence[bytes], start: Tokens, target_pieces: Sequence[bytes]) -> None:
        self.start = start
        self.own_size = len(own_pieces)
        self.own_guesser = TokenGuesser(own_pieces)
        self._target_pieces = target_pieces
        target_guesser = TokenGuesser(target_pieces)
        # Gives the target's tokens for one of the draft model's. A control token has none.
        self.spell = lru_cache(_CACHED_SPELLINGS)(lambda token: target_guesser.encode_word(own_pieces[token]))

    def text(self, target_tokens: Sequence[int]) -> bytes:
        pieces = self._target_pieces
        return b"".join(pieces[token] or _CONTROL_TEXT for token in target_tokens if token < len(pieces))


class Room(NamedTuple):
    """The most own tokens that the draft model's KV cache holds for one reply's prefix, and for each of its paths."""

    prefix: int
    path: int


class MappedDrafter:
    """Implements `Drafter` in the target's tokens, on a `drafter` with another vocabulary."""

    def __init__(self, drafter: Drafter, token_map: TokenMap) -> None:
        self.context = drafter.context
        self._drafter = drafter
        # The paths must fit in the context too, since a model with learnt positions has none beyond it.
        path_tokens = min(HORIZON, math.ceil(drafter.context / 4))
        self._reply = _MappedReply(token_map, Room(drafter.context - path_tokens, path_tokens))

    def run(self, batch: DraftBatch) -> list[Candidates]:
        return self._reply.target_candidates(batch, self._drafter.run(self._reply.own_batch(batch)))


def map_backend(backend: Backend, target_pieces: Sequence[bytes]) -> MappedDrafter:
    return MappedDrafter(backend.drafter, TokenMap(backend.vocabulary.pieces, backend.start, target_pieces))


class MappedServerDrafter:
    """Implements `ServerDrafter` in the target's tokens, on a `drafter` with another vocabulary."""

    def __init__(self, drafter: ServerDrafter, token_map: TokenMap, room: Room) -> None:
        self._drafter = drafter
        self._token_map = token_map
        self._room = room
        self._replies: dict[int, _MappedReply] = {}

    def run(self, drafts: Sequence[ReplyDraft]) -> list[list[Candidates]]:
        for draft in drafts:
            if draft.is_new:
                self._replies[draft.slot] = _MappedReply(self._token_map, self._room)
        own_drafts = [draft._replace(batch=self._replies[draft.slot].own_batch(draft.batch)) for draft in drafts]
        return [
            self._replies[draft.slot].target_candidates(draft.batch, candidates)
            for draft, candidates in zip(drafts, self._drafter.run(own_drafts), strict=True)
        ]


class _MappedReply:
    """Translates the batches of one reply at a time, and their results."""

    def __init__(self, token_map: TokenMap, room: Room) -> None:
        self._map = token_map
        self._room = room
        # The last prefix. Its text is that of the own tokens that are settled, and then the open words.
        self._prefix: Tokens = ()
        self._settled = token_map.start
        self._open_text = b""
        # What may follow each of the nodes that were scored last, oldest first.
        self._scored: dict[Tokens, _Spellings] = {}

    def own_batch(self, batch: DraftBatch) -> DraftBatch:
        self._read(batch.prefix)
        encode = self._map.own_guesser.encode
        open_tokens = tuple(encode(self._open_text))
        tails = [tuple(encode(self._open_text + self._map.text(path))) for path in batch.paths]
        shared = min(common_length(open_tokens[:-_HELD_BACK_TOKENS], tail) for tail in tails)
        # A prefix needs a token. That fails only for a text of one word, and then a poor guess will do.
        prefix = self._settled + open_tokens[:shared]
        if not prefix:
            prefix = open_tokens[:1] or (0,)
            shared = 1
        return replace(
            batch,
            prefix=_window(prefix, self._room.prefix),
            paths=tuple(tail[shared:][-self._room.path :] for tail in tails),
            vocabulary_size=self._map.own_size,
        )

    def target_candidates(self, batch: DraftBatch, own_candidates: Sequence[Candidates]) -> list[Candidates]:
        if not own_candidates:
            return []
        results = []
        for path, candidates in zip(batch.paths, own_candidates, strict=True):
            position = len(batch.prefix) + len(path)
            recent = (batch.prefix[-_KEY_TOKENS - 1 :] + path)[-_KEY_TOKENS - 1 :]
            parent = self._scored.get((position - 1, *recent[:-1]))
            spellings = self._spellings(candidates, parent, recent[-1])
            self._remember((position, *recent[-_KEY_TOKENS:]), spellings)
            results.append(_first_tokens(spellings, batch)._replace(state=candidates.state))
        return results

    def _read(self, prefix: Tokens) -> None:
        if prefix[: len(self._prefix)] != self._prefix:
            self._prefix = ()
            self._settled = self._map.start
            self._open_text = b""
        guesser = self._map.own_guesser
        words = guesser.split(self._open_text + self._map.text(prefix[len(self._prefix) :]))
        self._settled += tuple(token for word in words[:-_OPEN_WORDS] for token in guesser.encode_word(word))
        self._open_text = b"".join(words[-_OPEN_WORDS:])
        self._prefix = prefix

    def _spellings(self, candidates: Candidates, parent: _Spellings | None, last_token: int) -> _Spellings:
        """Returns what may follow a node that ends in `last_token`. `parent` is the same for the node before it.

        Either that token ended one of the parent's spellings, and the candidates follow, or a spelling goes on.
        """
        parent = parent or {}
        weights: _Spellings = defaultdict(float)
        for spelling, probability in parent.items():
            if spelling[0] == last_token and len(spelling) > 1:
                weights[spelling[1:]] = probability
        ended = max(_UNSEEN_PROBABILITY, parent.get((last_token,), 0.0))
        for token, probability in zip(candidates.ids.tolist(), softmax(candidates.logits).tolist(), strict=True):
            if probability and (spelling := self._map.spell(token)):
                weights[spelling] += ended * probability
        total = sum(weights.values())
        return {spelling: weight / total for spelling, weight in weights.items() if weight}

    def _remember(self, key: Tokens, spellings: _Spellings) -> None:
        self._scored.pop(key, None)
        self._scored[key] = spellings
        if len(self._scored) > _REMEMBERED_NODES:
            del self._scored[next(iter(self._scored))]


def _window(tokens: Tokens, room: int) -> Tokens:
    """Cuts out the oldest text that does not fit. It cuts half the room at a time, since each cut costs a prefill."""
    if len(tokens) <= room:
        return tokens
    first = min(_FIRST_TOKENS, room // 4)
    stride = max(1, room // 2)
    excess = len(tokens) - room
    skipped = (excess + stride - 1) // stride * stride
    return tokens[:first] + tokens[first + skipped :]


def _first_tokens(spellings: _Spellings, batch: DraftBatch) -> Candidates:
    """Adds up the probabilities of the spellings by their first tokens, and returns the likeliest of those."""
    probabilities: dict[int, float] = defaultdict(float)
    for spelling, probability in spellings.items():
        if spelling[0] < batch.vocabulary_size:
            probabilities[spelling[0]] += probability
    width = min(batch.width, batch.vocabulary_size)
    likeliest = sorted(probabilities, key=probabilities.__getitem__, reverse=True)[:width]
    return full_candidates({token: math.log(probabilities[token]) for token in likeliest}, width)
