"""Opens a target's multi-token-prediction head as the server's drafter, and measures its cost curve."""

from collections.abc import Sequence

from edgespec.core.interfaces import Target, TimedDrafter
from edgespec.models.drafter import BATCH_ROWS
from edgespec.models.llamacpp.llama import Llama
from edgespec.models.llamacpp.mtp_head import LlamaMtpHead
from edgespec.models.mtp import MtpDrafter, StateNotingTarget
from edgespec.models.timing import measure_pruned_curve
from edgespec.verifier.draft_passes import CACHE_TOKENS, SEQUENCES, SLOTS


def attach_mtp_head(llama: Llama, padding: Sequence[int], threads: int) -> tuple[Target, TimedDrafter]:
    """Returns the target, and the drafter that follows its hidden states."""
    head = LlamaMtpHead(llama, cache_tokens=CACHE_TOKENS, sequences=SEQUENCES, batch_rows=BATCH_ROWS, threads=threads)
    noting_target = StateNotingTarget(llama, llama.sequences, head)
    curve = measure_pruned_curve(head, BATCH_ROWS, CACHE_TOKENS)
    return noting_target, TimedDrafter(MtpDrafter(head, noting_target, SLOTS, padding), curve)
