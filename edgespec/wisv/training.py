"""Trains a head: collects examples into a folder, and fits a logistic regression to them."""

import io
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats
from tqdm import tqdm

from edgespec.config.files import write_whole
from edgespec.core.errors import UsageError
from edgespec.core.sampling import Floats
from edgespec.hub.pull import DRAFTER_QUANT, TARGET_QUANT, pull
from edgespec.models.plain import ROWS
from edgespec.server.startup import fingerprint
from edgespec.sim.model_pair import ModelPair
from edgespec.verifier.lossy import Head
from edgespec.wisv.examples import Examples, collect
from edgespec.wisv.questions import Question

_FOLDS = 5
# The strengths of L2 regularisation that cross-validation chooses among.
_PENALTIES = (100, 300, 1000, 3000, 10_000, 100_000)
# The logit gap and the entropy are two features among thousands. Scaling them up by this factor lets them have small
# weights, so that the penalty hardly affects them.
_GAP_AND_ENTROPY_SCALE = 100


class Fit(NamedTuple):
    """A trained head, with the figures that say how good it is."""

    head: Head
    examples: int
    # The number of examples in which the answer changed.
    changed: int
    # The areas under the ROC curve of the head, on held-out questions, and of the margin rule.
    head_auc: float
    margin_auc: float


def train(questions: Sequence[Question], target: str, drafter: str, folder: Path, threads: int) -> Fit:
    """Trains a head for two models. Each question's examples are saved in `folder`, and a later run reuses them."""
    target_fingerprint = fingerprint(pull(target, TARGET_QUANT))
    drafter_fingerprint = fingerprint(pull(drafter, DRAFTER_QUANT))
    folder /= f"examples-{target_fingerprint.hex()[:8]}-{drafter_fingerprint.hex()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)

    by_question = {question: _load_examples(folder / f"{question.digest}.npz") for question in questions}
    missing = [question for question, examples in by_question.items() if examples is None]
    if missing:
        with ExitStack() as stack:
            pair = ModelPair(stack, target, drafter, [question.prompt for question in missing], ROWS, threads)
            for question, examples in tqdm(collect(pair, missing), total=len(missing), unit="question", disable=None):
                _save_examples(folder / f"{question.digest}.npz", examples)
                by_question[question] = examples

    all_examples = [examples for examples in by_question.values() if examples is not None]
    return fit(all_examples, target_fingerprint, tuple(question.digest for question in questions))


def fit(by_question: Sequence[Examples], target_fingerprint: bytes, question_digests: tuple[str, ...]) -> Fit:
    """Fits a head, and chooses its penalty by cross-validation. The head records the fingerprint and the digests."""
    by_question = [examples for examples in by_question if len(examples.changed)]
    with_both_labels = sum(0 < examples.changed.mean() < 1 for examples in by_question)
    if with_both_labels < _FOLDS:
        raise UsageError(
            f"under {_FOLDS} questions were answered rightly and have both harmful and harmless mismatches; "
            "give more questions, or easier ones"
        )

    target_features = np.concatenate([examples.target_features for examples in by_question], dtype=np.float64)
    draft_states = np.concatenate([examples.draft_states for examples in by_question], dtype=np.float64)
    labels = np.concatenate([examples.changed for examples in by_question], dtype=np.float64)
    # The examples of one question are alike, so they all go into the same fold.
    folds = np.concatenate([np.full(len(each.changed), index % _FOLDS) for index, each in enumerate(by_question)])

    raw_inputs = np.hstack([target_features, draft_states])
    mean = raw_inputs.mean(axis=0)
    scale = 1 / (raw_inputs.std(axis=0) + 1e-6)
    scale[:2] *= _GAP_AND_ENTROPY_SCALE
    inputs = (raw_inputs - mean) * scale

    scores_by_penalty = {penalty: _held_out_scores(inputs, labels, folds, penalty) for penalty in _PENALTIES}
    best_penalty = max(_PENALTIES, key=lambda penalty: _auc(scores_by_penalty[penalty], labels))
    scores = scores_by_penalty[best_penalty]

    # The head reads raw inputs, so the scale moves into its weights, and the mean into its thresholds.
    weights = _logistic_regression(inputs, labels, best_penalty) * scale
    quantiles = np.quantile(scores, np.linspace(0, 1, 101)) + mean @ weights
    target_size = target_features.shape[1]
    head = Head(weights[:target_size], weights[target_size:], quantiles, target_fingerprint, question_digests)

    gaps = target_features[:, 0]
    entropies = target_features[:, 1]
    return Fit(
        head,
        examples=len(labels),
        changed=int(labels.sum()),
        head_auc=_auc(scores, labels),
        margin_auc=_auc(gaps / (entropies + 1e-9), labels),
    )


def _held_out_scores(inputs: Floats, labels: Floats, folds: Floats, penalty: float) -> Floats:
    """Scores each example with weights that were fitted to the other folds."""
    scores = np.zeros(len(labels))
    for fold in range(_FOLDS):
        held_out = folds == fold
        weights = _logistic_regression(inputs[~held_out], labels[~held_out], penalty)
        scores[held_out] = inputs[held_out] @ weights
    return scores


def _logistic_regression(inputs: Floats, labels: Floats, penalty: float) -> Floats:
    """Returns the weights that minimise the log loss plus `penalty * |weights|^2 / 2`.

    An intercept is fitted with no penalty. It is not returned, because the head's threshold takes its place.
    """

    def loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        intercept = parameters[0]
        weights = parameters[1:]
        scores = inputs @ weights + intercept
        log_loss = np.logaddexp(0, scores).sum() - scores @ labels
        errors = special.expit(scores) - labels
        gradient = np.append(errors.sum(), errors @ inputs + penalty * weights)
        return float(log_loss + penalty * weights @ weights / 2), gradient

    start = np.zeros(1 + inputs.shape[1])
    solution = optimize.minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B")
    return solution.x[1:]


def _auc(scores: Floats, labels: Floats) -> float:
    """Returns the area under the ROC curve: the chance that a harmful mismatch scores above a harmless one."""
    harmful = scores[labels == 1]
    harmless = scores[labels == 0]
    return float(stats.mannwhitneyu(harmful, harmless).statistic) / len(harmful) / len(harmless)


def _save_examples(path: Path, examples: Examples) -> None:
    archive = io.BytesIO()
    np.savez(archive, *examples)
    write_whole(path, archive.getvalue())


def _load_examples(path: Path) -> Examples | None:
    """Returns None if the file is missing or damaged, so that its examples are made again."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return Examples(*arrays.values())
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile):
        return None
