"""What the two state machines ask of a target model and of a drafter.

Whole rows of logits and llama.cpp's sequence ids stay behind these interfaces. That is why the same verifier and
proposer can run on a real model, on a recording, or on a test's fake.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from edgespec.core.cost import CostCurve
from edgespec.core.images import HeldImage
from edgespec.core.messages import Draft, Open, Rule
from edgespec.core.noise import Ids
from edgespec.core.prompt import PlacedImage
from edgespec.core.sampling import Floats, History

# Says for each token of the vocabulary whether it is allowed.
Mask = NDArray[np.bool_]


class Branch(NamedTuple):
    """One drafted token in a TokenTree, with the number of its parent node."""

    token: int
    parent: int


@dataclass(frozen=True)
class TokenTree:
    """One reply's rows in a step.

    The `trunk` holds final tokens that the KV cache lacks, from position `start`. That is a chunk of the prompt during
    prefill, and one token during decode. The `branches` are drafted tokens. Node 0 is the last token of the trunk, and
    node i + 1 is branch i. A parent always comes before its children.
    """

    slot: int
    start: int
    trunk: tuple[int, ...]
    branches: tuple[Branch, ...] = ()
    # Whether the nodes need logits. A chunk of a prompt that has more to come does not.
    sampled: bool = True
    # The embeddings that take the place of an image's placeholders, by their index in the trunk.
    embeddings: Mapping[int, Floats] = field(default_factory=dict, compare=False, repr=False)
    # The lengths at which a recurrent target keeps this slot's state. If the trunk ends at one, the step saves it.
    checkpoints: tuple[int, ...] = ()
    # The name of the reply's LoRA adapter, or "" for none.
    lora: str = ""

    @property
    def rows(self) -> int:
        return len(self.trunk) + len(self.branches)

    @property
    def forks(self) -> int:
        """The number of leaves beyond the first. The tree borrows a sequence id for each."""
        return len(self.branches) - len({branch.parent for branch in self.branches})

    def depth(self, node: int) -> int:
        """Returns the number of drafted tokens on the path to `node`."""
        depth = 0
        while node:
            node = self.branches[node - 1].parent
            depth += 1
        return depth


@dataclass(frozen=True)
class Batch:
    """One step of the target model, with the changes to make to the KV cache before it."""

    trees: tuple[TokenTree, ...]
    # First, for each (slot, length), cut the slot's cache to that length. A length of 0 frees the slot.
    trims: tuple[tuple[int, int], ...] = ()
    # Then, for each (source slot, new slot, length), let the new slot share that many of the source's first tokens.
    # A recurrent target can do either only at one of the slot's checkpoints, or roll back a part of its last step.
    copies: tuple[tuple[int, int, int], ...] = ()

    def seconds(self, curve: CostCurve) -> float:
        """Returns how long the step should take."""
        rows = sum(tree.rows for tree in self.trees)
        reply_context = sum(tree.start for tree in self.trees)
        row_context = sum(tree.rows * tree.start for tree in self.trees)
        return curve.seconds(rows, reply_context, row_context)


class TreeResult(Protocol):
    """The target's output for one tree. It is valid until the target's next step."""

    def pick(self, node: int, history: History) -> int:
        """Samples the token that follows `node`. `history` must end with that node's token."""

    def verify_draft(self, draft: Draft, rule: Rule, history: History, rng: np.random.Generator) -> list[int]:
        """Applies a weighted lockstep rule. Returns the accepted start of the draft, and one more token."""

    def logprobs(self, node: int, token: int, top: int) -> list[tuple[int, float]]:
        """Returns the id and log-probability of `token` after `node`, and then those of the `top` likeliest tokens."""

    def features(self, node: int, token: int, pick: int, history: History) -> Floats:
        """Describes a mismatch for the lossy rules, where `token` was drafted after `node` and the target chose `pick`.

        Returns the gap between their logits, the entropy there, and the hidden state after `token` if that is kept.
        """

    def keep(self, node: int) -> None:
        """Keeps the path to `node` in the KV cache, and rolls back all other branches. Call it once for every tree."""


class Target(Protocol):
    """The large model, whose text the user gets."""

    def run(self, batch: Batch) -> Sequence[TreeResult]: ...


class ImageEncoder(Protocol):
    def work_on(self, image: HeldImage, seconds: float) -> None:
        """Encodes a waiting image for about that long. In the end, it gives the image its embeddings or its failure."""


class Grammar(Protocol):
    """Constrains one reply, as to a JSON schema. A grammar that cannot go on raises a Refusal."""

    def allowed(self) -> Mask | None:
        """Returns a mask of the tokens that may come next, or None if it is not ready. The verifier then asks again."""

    def forced(self) -> Sequence[int]:
        """Returns the tokens that are sure to come next, as of the mask that `allowed` last returned.

        To accept one of them and to get the mask after it takes no time.
        """

    def accept(self, token: int) -> None: ...


GrammarFactory = Callable[[Open], Grammar]


@dataclass(frozen=True)
class DraftBatch:
    """One forward pass of a draft model. It asks for the `width` likeliest tokens after `prefix` and each of `paths`.

    Only ids below `vocabulary_size`, which is the target's, may be offered.
    """

    prefix: tuple[int, ...]
    paths: tuple[tuple[int, ...], ...]
    width: int
    vocabulary_size: int
    # The most tokens of the prefix to prefill. If the KV cache lacks more, the pass returns no candidates.
    prefill_rows: int
    # Whether to return hidden states too, if the model can.
    states: bool = False
    # Whether the model may save time by scoring only its pruned vocabulary.
    prune_vocabulary: bool = False
    # The images in the prefix. The draft model's process replaces their tokens with what the model can read.
    images: tuple[PlacedImage, ...] = ()
    # The name of the reply's LoRA adapter. A device's draft model applies its own adapter of that name, if it has one.
    lora: str = ""

    def prefilled_after(self, cached: int) -> int:
        """Returns how much of the prefix is in the KV cache after this pass, if `cached` tokens were before it."""
        return min(cached + self.prefill_rows, len(self.prefix))


class Candidates(NamedTuple):
    """A draft model's likeliest tokens after one path. `ids` are ascending, and `state` is as in a Draft."""

    ids: Ids
    logits: Floats
    state: bytes = b""


class Drafter(Protocol):
    """A draft model on a device."""

    # The longest prefix that its KV cache can hold.
    context: int

    def run(self, batch: DraftBatch) -> Sequence[Candidates]:
        """Returns equally many candidates for each path, or an empty sequence if the pass only prefilled."""


class ReplyDraft(NamedTuple):
    """One reply's part in a pass of the server's draft model. The batch's prefix is a window of the reply's text."""

    # The reply's place in the draft model's KV cache, and whether what that holds must be dropped first.
    slot: int
    is_new: bool
    batch: DraftBatch
    # How many tokens of the prefix the KV cache lacks, besides the last.
    unread_tokens: int
    # By these two, a recording finds the reply and the end of its committed text.
    seed: int
    position: int
    # The reply's slot in the target's KV cache, by which an MTP head finds the target's hidden states.
    target_slot: int


class ServerDrafter(Protocol):
    """A draft model on the server."""

    def run(self, drafts: Sequence[ReplyDraft]) -> Sequence[Sequence[Candidates]]:
        """Scores the paths of all `drafts` in one batch. Returns, for each draft, the candidates after each path."""


class TimedDrafter(NamedTuple):
    """A server's draft model, and the cost curve of its passes."""

    model: ServerDrafter
    curve: CostCurve


class Match(NamedTuple):
    """The token that prompt lookup predicts, and the length of the n-gram that it matched."""

    token: int
    length: int
    # Whether the n-gram was found in the device's memory, and not in the prompt or the reply.
    from_corpus: bool = False


class Lookup(Protocol):
    """A drafter with no model. It is so quick that the state machines call it directly."""

    def __call__(self, prefix: Sequence[int], path: Sequence[int]) -> Match | None: ...
