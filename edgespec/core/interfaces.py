"""What the state machines ask of a target and of a drafter. Logits and sequence ids stay behind these interfaces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.core.cost import CostCurve
from edgespec.core.messages import Draft, Rule
from edgespec.core.noise import Ids
from edgespec.core.sampling import Floats, History


class Branch(NamedTuple):
    """A drafted row. Node 0 is the last row of the trunk, and node i + 1 is branch i. Parents come first."""

    token: int
    parent: int


@dataclass(frozen=True)
class TokenTree:
    """One reply's rows in a step: committed tokens from position `start`, then drafted ones."""

    slot: int
    start: int
    trunk: tuple[int, ...]
    branches: tuple[Branch, ...] = ()
    # False for a chunk of a prompt that has more to come.
    sampled: bool = True

    @property
    def rows(self) -> int:
        return len(self.trunk) + len(self.branches)

    @property
    def forks(self) -> int:
        """How many sequence ids the tree must borrow."""
        return len(self.branches) - len({branch.parent for branch in self.branches})

    def depth(self, node: int) -> int:
        return node and 1 + self.depth(self.branches[node - 1].parent)


@dataclass(frozen=True)
class Batch:
    trees: tuple[TokenTree, ...]
    # (slot, length): first cut these slots' caches to these lengths. At 0 the slot is gone.
    trims: tuple[tuple[int, int], ...] = ()
    # (slot, new slot, length): then let each new slot share so much of the other's cache.
    copies: tuple[tuple[int, int, int], ...] = ()

    def seconds(self, curve: CostCurve) -> float:
        rows, row_context = sum(tree.rows for tree in self.trees), sum(tree.rows * tree.start for tree in self.trees)
        return curve.seconds(rows, sum(tree.start for tree in self.trees), row_context)


class TreeResult(Protocol):
    """The target's view of one tree, valid until its next step."""

    def pick(self, node: int, history: History) -> int:
        """The token that follows `node`, where `history` ends."""

    def verify_draft(self, draft: Draft, rule: Rule, history: History, rng: np.random.Generator) -> list[int]:
        """The part of a lockstep draft that stands, and one more token."""

    def logprobs(self, node: int, token: int, top: int) -> list[tuple[int, float]]: ...

    def features(self, node: int, token: int, pick: int, history: History) -> Floats:
        """For a chain whose `token` after `node` is not the `pick`: the gap between their logits, the entropy there,
        and the hidden state after `token`, if the target keeps those."""

    def keep(self, node: int) -> None:
        """Keeps the path to `node` in the slot's cache, and frees the other branches. Called once for every tree."""


class Grammar(Protocol):
    """What one reply may say. Both methods raise a Refusal if it cannot go on."""

    def allowed(self) -> NDArray[np.bool_]: ...

    def accept(self, token: int) -> None: ...


class Target(Protocol):
    def run(self, batch: Batch) -> Sequence[TreeResult]: ...


@dataclass(frozen=True)
class DraftBatch:
    """Asks a drafter for the `width` likeliest tokens below `vocabulary_size`, after `prefix` and each path."""

    prefix: tuple[int, ...]
    paths: tuple[tuple[int, ...], ...]
    width: int
    vocabulary_size: int
    # A drafter that lacks more of the prefix than this reads only so much of it, and gives no candidates.
    prefill_rows: int
    # Whether to give hidden states too, if it can.
    states: bool = False
    # Whether it may save time by scoring only a working vocabulary.
    prune_vocabulary: bool = False

    def prefilled_after(self, read: int) -> int:
        """How much of the prefix a drafter holds after this pass, if it held `read` tokens before."""
        return min(read + self.prefill_rows, len(self.prefix))


class Candidates(NamedTuple):
    ids: Ids  # ascending
    logits: Floats
    # As in a Draft.
    state: bytes = b""


class Drafter(Protocol):
    # The longest prefix that it can hold.
    context: int

    def run(self, batch: DraftBatch) -> Sequence[Candidates]:
        """For each path, and equally many."""


class Match(NamedTuple):
    token: int
    length: int
    # Whether it was found outside the reply and its prompt.
    elsewhere: bool = False


class Lookup(Protocol):
    """A drafter so quick that the device calls it in line."""

    def __call__(self, prefix: Sequence[int], path: Sequence[int]) -> Match | None: ...
