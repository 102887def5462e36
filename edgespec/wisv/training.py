"""Collects examples into a folder, and fits a head to them by logistic regression."""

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
_PENALTIES = (100, 300, 1000, 3000, 10_000, 100_000)
# The gap and the entropy are two features among thousands. Scaled up by this, they are hardly penalised.
_SCALAR_WEIGHT = 100


class Fit(NamedTuple):
    head: Head
    examples: int
    changed: int
    # Areas under the ROC curve, on examples from other questions than those fitted to.
    head_auc: float
    margin_auc: float


def train(questions: Sequence[Question], target: str, drafter: str, folder: Path, threads: int) -> Fit:
    """Each question's examples are saved as they come, and are not made again."""
    ours, theirs = fingerprint(pull(target, TARGET_QUANT)), fingerprint(pull(drafter, DRAFTER_QUANT))
    folder /= f"examples-{ours.hex()[:8]}-{theirs.hex()[:8]}"
    folder.mkdir(parents=True, exist_ok=True)
    examples = {each: _read(folder / f"{each.digest}.npz") for each in questions}
    if missing := [question for question, saved in examples.items() if saved is None]:
        with ExitStack() as stack:
            pair = ModelPair(stack, target, drafter, [each.prompt for each in missing], ROWS, threads)
            for question, made in tqdm(collect(pair, missing), total=len(missing), unit="question", disable=None):
                np.savez(data := io.BytesIO(), *made)
                write_whole(folder / f"{question.digest}.npz", data.getvalue())
                examples[question] = made
    return fit([each for each in examples.values() if each], ours, tuple(each.digest for each in questions))


def fit(questions: Sequence[Examples], target: bytes, digests: tuple[str, ...]) -> Fit:
    """Picks the penalty by cross-validation. A question's examples stay in one fold."""
    questions = [each for each in questions if len(each.changed)]
    if sum(0 < each.changed.mean() < 1 for each in questions) < _FOLDS:
        raise UsageError(
            f"under {_FOLDS} questions were answered rightly and have both harmful and harmless mismatches; "
            "give more questions, or easier ones"
        )
    ours, theirs, labels = (np.concatenate(each).astype(np.float64) for each in zip(*questions, strict=True))
    folds = np.concatenate([np.full(len(each.changed), index % _FOLDS) for index, each in enumerate(questions)])
    raw = np.hstack([ours, theirs])
    scale = 1 / (raw.std(0) + 1e-6)
    scale[:2] *= _SCALAR_WEIGHT
    values = (raw - raw.mean(0)) * scale

    def held_out(penalty: float) -> Floats:
        scores = np.zeros(len(labels))
        for fold in range(_FOLDS):
            scores[folds == fold] = values[folds == fold] @ _regress(
                values[folds != fold], labels[folds != fold], penalty
            )
        return scores

    scores = {penalty: held_out(penalty) for penalty in _PENALTIES}
    penalty = max(scores, key=lambda each: _auc(scores[each], labels))
    weights = _regress(values, labels, penalty) * scale
    quantiles = np.quantile(scores[penalty], np.linspace(0, 1, 101)) + raw.mean(0) @ weights
    head = Head(weights[: ours.shape[1]], weights[ours.shape[1] :], quantiles, target, digests)
    margins = ours[:, 0] / (ours[:, 1] + 1e-9)
    return Fit(head, len(labels), int(labels.sum()), _auc(scores[penalty], labels), _auc(margins, labels))


def _regress(values: Floats, labels: Floats, penalty: float) -> Floats:
    """Minimises the log loss + penalty * |weights|^2 / 2. The intercept is free, and left out of the result."""

    def loss(parameters: Floats) -> tuple[float, Floats]:
        weights, scores = parameters[1:], values @ parameters[1:] + parameters[0]
        errors = special.expit(scores) - labels
        total = np.logaddexp(0, scores).sum() - scores @ labels + penalty * weights @ weights / 2
        return float(total), np.append(errors.sum(), errors @ values + penalty * weights)

    return optimize.minimize(loss, np.zeros(1 + values.shape[1]), jac=True, method="L-BFGS-B").x[1:]


def _auc(scores: Floats, labels: Floats) -> float:
    changed, kept = scores[labels == 1], scores[labels == 0]
    return float(stats.mannwhitneyu(changed, kept).statistic) / len(changed) / len(kept)


def _read(path: Path) -> Examples | None:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return Examples(*arrays.values())
    except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile):
        return None
