"""A target and a drafter that replay tables of logits, by position.

Sampling, drafting and the acceptance rules run for real on those logits. With the recorded seed, stream mode gives
the recorded text. A path that leaves it gets the logits of the same position, which are as hard to guess.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from edgespec.core import sampling
from edgespec.core.interfaces import Batch, Candidates, DraftBatch
from edgespec.core.lockstep_rules import RULES
from edgespec.core.messages import MAX_WEIGHT, MAX_WEIGHTS, Draft, Rule, Weights
from edgespec.core.sampling import Floats, History, Sampling
from edgespec.models import plain
from edgespec.models.decoder import Decoder

_TARGET_WIDTH = 16
_DRAFTER_WIDTH = 32


@dataclass(frozen=True)
class Script:
    """One reply. The tables have a row of candidates for each of its tokens."""

    prompt: tuple[int, ...]
    sampling: Sampling
    target: Candidates
    drafter: Candidates

    @property
    def length(self) -> int:
        return len(self.target.ids)

    @property
    def tokens(self) -> list[int]:
        history = History(self.sampling, len(self.prompt), list(self.prompt))
        for ids, logits in zip(self.target.ids, self.target.logits, strict=True):
            history.tokens.append(sampling.pick(logits, history, ids))
        return history.tokens[len(self.prompt) :]


def record(
    target: Decoder,
    drafter: Decoder,
    requests: Sequence[tuple[tuple[int, ...], Sampling]],
    length: int,
    ends: frozenset[int],
) -> Iterator[Script]:
    """Decodes some prompts plainly, together, and notes what both models thought likeliest on the way."""
    histories = dict(enumerate(History(settings, len(prompt), list(prompt)) for prompt, settings in requests))
    rows: list[list[Candidates]] = [[] for _ in requests]
    plain.begin(target, histories)
    for sequence, logits in plain.write(target, histories, length, ends):
        ranked = logits.copy()
        ranked[histories[sequence].tokens[-1]] = np.inf
        rows[sequence].append(_likeliest(logits, ranked, _TARGET_WIDTH))
    for sequence, (prompt, settings) in enumerate(requests):
        read = plain.read(drafter, 0, histories[sequence].tokens[:-1], len(prompt) - 1)
        guesses = [_likeliest(logits, logits, _DRAFTER_WIDTH) for logits, _ in read]
        target.remove(sequence, 0)
        drafter.remove(0, 0)
        yield Script(prompt, settings, _table(rows[sequence]), _table(guesses))


def _table(rows: list[Candidates]) -> Candidates:
    return Candidates(np.stack([each.ids for each in rows]), np.stack([each.logits for each in rows]))


def _likeliest(logits: Floats, ranked: Floats, width: int) -> Candidates:
    ids = sampling.top_indices(ranked, width)
    return Candidates(ids.astype(np.uint32), logits[ids] - logits.max())


def _row(table: Candidates, script: Script, position: int) -> Candidates:
    index = position - len(script.prompt)
    return Candidates(table.ids[index], table.logits[index])


class RecordedTarget:
    """Finds each reply's script by its seed. It has no cache, so it is its own result for every tree."""

    def __init__(self, scripts: Mapping[int, Script]) -> None:
        self._scripts = scripts

    def run(self, batch: Batch) -> list["RecordedTarget"]:
        return [self] * len(batch.trees)

    def pick(self, node: int, history: History) -> int:
        script = self._scripts[history.sampling.seed]
        ids, logits, _ = _row(script.target, script, len(history.tokens))
        return sampling.pick(logits, history, ids)

    def verify_draft(self, draft: Draft, rule: Rule, history: History, rng: np.random.Generator) -> list[int]:
        """Runs the rule over a vocabulary of only the tokens that matter to it."""
        script = self._scripts[history.sampling.seed]
        rows = [_row(script.target, script, draft.position + node) for node in range(len(draft.tokens) + 1)]
        tokens = sorted({*draft.tokens, *(token for row in rows for token in row.ids.tolist())})
        place = {token: index for index, token in enumerate(tokens)}

        def renamed(weights: Weights) -> Weights:
            drawn = compress(zip(weights.tokens, weights.weights, strict=True), weights.weights)
            kept = {place[token]: weight for token, weight in drawn if token in place}
            # One more id stands for all that the target would never pick.
            kept[len(tokens)] = min(sum(weights.weights) - sum(kept.values()), MAX_WEIGHT)
            return Weights(tuple(kept), tuple(kept.values()))

        def chances(node: int) -> Floats:
            ids, logits, _ = rows[node]
            spread = np.zeros(len(tokens) + 1)
            spread[np.searchsorted(tokens, ids)] = sampling.distribution(logits, history, draft.tokens[:node], ids)
            return spread

        small = Draft(draft.position, tuple(place[token] for token in draft.tokens), tuple(map(renamed, draft.weights)))
        return [tokens[index] for index in RULES[rule](small, chances, rng)]

    def logprobs(self, node: int, token: int, top: int) -> list[tuple[int, float]]:
        return []

    def features(self, node: int, token: int, pick: int, history: History) -> Floats:
        """In place of a hidden state, one number that is uniform from 0 to 1."""
        seed, position = history.sampling.seed, len(history.tokens)
        ids, logits, _ = _row(self._scripts[seed].target, self._scripts[seed], position)
        gap = logits[ids == pick][0] - logits[ids == token].max(initial=-1e3)
        return np.array([gap, sampling.entropy(sampling.softmax(logits)), random.Random(f"{seed} {position}").random()])

    def keep(self, node: int) -> None:
        pass


class RecordedDrafter:
    """Drafts for one script at a time, and takes as many passes to read its prompt as a model would.

    Where a lockstep upload has more weights than a table has columns, `filled` makes up the rest, at no chance, from
    the vocabulary's last ids. No script may use those. Its hidden states are `state_size` zeros.
    """

    context = 2**31

    def __init__(self, *, filled: bool = False, state_size: int = 0) -> None:
        self._filled = filled
        self._state = bytes(2 * state_size)

    def start(self, script: Script) -> None:
        self._script, self._read = script, 0

    def run(self, batch: DraftBatch) -> list[Candidates]:
        self._read = batch.prefilled_after(self._read)
        if self._read < len(batch.prefix):
            return []
        rows = (_row(self._script.drafter, self._script, len(batch.prefix) + len(path)) for path in batch.paths)
        fitted = [self._fitted(row, batch) for row in rows]
        return [each._replace(state=self._state) for each in fitted] if batch.states else fitted

    def _fitted(self, row: Candidates, batch: DraftBatch) -> Candidates:
        missing = min(batch.width, MAX_WEIGHTS) - len(row.ids)
        if missing < 0:
            places = sampling.top_indices(row.logits, batch.width)
            return Candidates(row.ids[places], row.logits[places])
        if missing and self._filled:
            ids = np.arange(batch.vocabulary_size - missing, batch.vocabulary_size, dtype=np.uint32)
            return Candidates(np.concatenate([row.ids, ids]), np.concatenate([row.logits, np.full(missing, -80.0)]))
        return row
