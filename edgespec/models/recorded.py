"""Records the top logits of a target and a draft model, and replays them in place of the models.

The simulator uses these. Sampling, drafting and the acceptance rules all run for real on the recorded logits, so with
the recorded seed, stream mode reproduces the recorded text. Logits are looked up by position alone. A path that leaves
the recorded text gets that text's logits at the same position, which are about as hard to predict as its own.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edgespec.core import sampling
from edgespec.core.interfaces import Batch, Candidates, DraftBatch, ReplyDraft
from edgespec.core.lockstep_rules import RULES
from edgespec.core.messages import MAX_WEIGHT, MAX_WEIGHTS, Draft, Rule, Weights
from edgespec.core.sampling import Floats, History, Sampling
from edgespec.models import plain
from edgespec.models.decoder import Decoder

# How many candidates are recorded at each position.
_TARGET_WIDTH = 16
_DRAFTER_WIDTH = 32
# Recorded logits are relative to the highest of their row. These stand in for tokens that were not recorded.
_UNRECORDED_LOGIT = -1e3
_FILLER_LOGIT = -80.0


@dataclass(frozen=True)
class Script:
    """One recorded reply. `target` and `drafter` are tables, with one row of candidates for each token of the reply."""

    prompt: tuple[int, ...]
    sampling: Sampling
    target: Candidates
    drafter: Candidates

    @property
    def length(self) -> int:
        return len(self.target.ids)

    @property
    def tokens(self) -> list[int]:
        """The reply's tokens, sampled again from the target's table."""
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
    """Decodes `requests` as one batch on the target, and records both models' top candidates at every position."""
    histories = dict(enumerate(History(settings, len(prompt), list(prompt)) for prompt, settings in requests))
    target_rows: list[list[Candidates]] = [[] for _ in requests]
    plain.prefill_histories(target, histories)
    for sequence, logits in plain.generate(target, histories, length, ends):
        # The sampled token must be in the table, however unlikely it was.
        ranking = logits.copy()
        ranking[histories[sequence].tokens[-1]] = np.inf
        target_rows[sequence].append(_top_candidates(logits, ranking, _TARGET_WIDTH))

    for sequence, (prompt, settings) in enumerate(requests):
        outputs = plain.prefill(drafter, 0, histories[sequence].tokens[:-1], len(prompt) - 1)
        drafter_rows = [_top_candidates(logits, logits, _DRAFTER_WIDTH) for logits, _ in outputs]
        target.remove(sequence, 0)
        drafter.remove(0, 0)
        yield Script(prompt, settings, _stack(target_rows[sequence]), _stack(drafter_rows))


def _top_candidates(logits: Floats, ranking: Floats, width: int) -> Candidates:
    ids = sampling.top_indices(ranking, width)
    return Candidates(ids.astype(np.uint32), logits[ids] - logits.max())


def _stack(rows: list[Candidates]) -> Candidates:
    return Candidates(np.stack([row.ids for row in rows]), np.stack([row.logits for row in rows]))


def _row_at(table: Candidates, script: Script, position: int) -> Candidates:
    index = position - len(script.prompt)
    return Candidates(table.ids[index], table.logits[index])


class RecordedTarget:
    """Replays the target model. `scripts` is keyed by seed, which is how a reply finds its own.

    There is no KV cache, and nothing depends on the tree. So this object is also the `TreeResult` of every tree.
    """

    def __init__(self, scripts: Mapping[int, Script]) -> None:
        self._scripts = scripts

    def run(self, batch: Batch) -> list["RecordedTarget"]:
        return [self] * len(batch.trees)

    def pick(self, node: int, history: History) -> int:
        script = self._scripts[history.sampling.seed]
        row = _row_at(script.target, script, len(history.tokens))
        return sampling.pick(row.logits, history, row.ids)

    def verify_draft(self, draft: Draft, rule: Rule, history: History, rng: np.random.Generator) -> list[int]:
        """Runs the rule over a compact vocabulary, of only the drafted tokens and the target's candidates."""
        script = self._scripts[history.sampling.seed]
        rows = [_row_at(script.target, script, draft.position + node) for node in range(len(draft.tokens) + 1)]
        tokens = sorted({*draft.tokens, *(token for row in rows for token in row.ids.tolist())})
        compact_id = {token: index for index, token in enumerate(tokens)}
        # One extra id stands for all other tokens, which the target would never sample.
        other_id = len(tokens)

        def compact_weights(weights: Weights) -> Weights:
            pairs = zip(weights.tokens, weights.weights, strict=True)
            compact = {compact_id[token]: weight for token, weight in pairs if weight and token in compact_id}
            compact[other_id] = min(sum(weights.weights) - sum(compact.values()), MAX_WEIGHT)
            return Weights(tuple(compact), tuple(compact.values()))

        def target_distribution(node: int) -> Floats:
            ids, logits, _ = rows[node]
            compact = np.zeros(other_id + 1)
            compact[np.searchsorted(tokens, ids)] = sampling.distribution(logits, history, draft.tokens[:node], ids)
            return compact

        compact_tokens = tuple(compact_id[token] for token in draft.tokens)
        compact_draft = Draft(draft.position, compact_tokens, tuple(map(compact_weights, draft.weights)))
        return [tokens[index] for index in RULES[rule](compact_draft, target_distribution, rng)]

    def logprobs(self, node: int, token: int, top: int) -> list[tuple[int, float]]:
        return []

    def features(self, node: int, token: int, pick: int, history: History) -> Floats:
        """A recording has no hidden states. One number takes their place, which is uniform from 0 to 1."""
        seed = history.sampling.seed
        script = self._scripts[seed]
        position = len(history.tokens)
        ids, logits, _ = _row_at(script.target, script, position)
        gap = logits[ids == pick][0] - logits[ids == token].max(initial=_UNRECORDED_LOGIT)
        entropy = sampling.entropy(sampling.softmax(logits))
        return np.array([gap, entropy, random.Random(f"{seed} {position}").random()])

    def keep(self, node: int) -> None:
        pass


class RecordedServerDrafter:
    """Replays the draft model on the server. A recording was made with the whole prompt, and knows of no window."""

    def __init__(self, scripts: Mapping[int, Script]) -> None:
        self._scripts = scripts

    def run(self, drafts: Sequence[ReplyDraft]) -> list[list[Candidates]]:
        results = []
        for draft in drafts:
            script = self._scripts[draft.seed]
            results.append([_row_at(script.drafter, script, draft.position + len(path)) for path in draft.batch.paths])
        return results


class RecordedDrafter:
    """Replays the draft model, for one script at a time. Its prefill takes as many passes as a real model's would.

    A lockstep upload may carry more weights than the recording has candidates. With `filled`, the missing ones are
    made up from the vocabulary's last ids, with a negligible probability, so no script may use those ids.
    A hidden state is `state_size` zeros.
    """

    context = 2**31

    def __init__(self, *, filled: bool = False, state_size: int = 0) -> None:
        self._filled = filled
        self._state = bytes(2 * state_size)

    def start(self, script: Script) -> None:
        self._script = script
        self._prefilled = 0

    def run(self, batch: DraftBatch) -> list[Candidates]:
        self._prefilled = batch.prefilled_after(self._prefilled)
        if self._prefilled < len(batch.prefix):
            return []
        rows = (_row_at(self._script.drafter, self._script, len(batch.prefix) + len(path)) for path in batch.paths)
        candidates = [self._fit_to_width(row, batch) for row in rows]
        if batch.states:
            return [row._replace(state=self._state) for row in candidates]
        return candidates

    def _fit_to_width(self, row: Candidates, batch: DraftBatch) -> Candidates:
        missing = min(batch.width, MAX_WEIGHTS) - len(row.ids)
        if missing < 0:
            top = sampling.top_indices(row.logits, batch.width)
            return Candidates(row.ids[top], row.logits[top])
        if missing and self._filled:
            filler_ids = np.arange(batch.vocabulary_size - missing, batch.vocabulary_size, dtype=np.uint32)
            filler_logits = np.full(missing, _FILLER_LOGIT)
            return Candidates(np.concatenate([row.ids, filler_ids]), np.concatenate([row.logits, filler_logits]))
        return row
