"""Splits a step into forward passes. It is one, unless replies use different adapters or the target is recurrent.

llama.cpp applies a LoRA adapter to a whole pass, so each adapter in a step gets a pass of its own.

A recurrent target rolls a draft back from snapshots. llama.cpp loses those when a later pass for several sequences
rearranges the states, and it splits a batch of unequal chains into such passes itself. So the chains run last, in one
pass, padded to the same length. That also reads the weights once, and not once for each length. Only one adapter's
chains can have that pass. Any others follow it one at a time, since a pass for one sequence rearranges nothing.
"""

from collections.abc import Sequence
from dataclasses import replace

from edgespec.core.interfaces import Branch, TokenTree

# Replies with no draft are padded too, if the pass stays this small. A second pass would cost more than their rows.
_MAX_CHEAP_ROWS = 16


def plan_passes(trees: Sequence[TokenTree], *, is_recurrent: bool) -> list[list[TokenTree]]:
    """Returns the trees of each pass, in the order in which the passes must run."""
    by_lora: dict[str, list[TokenTree]] = {}
    for tree in trees:
        by_lora.setdefault(tree.lora, []).append(tree)
    if not is_recurrent:
        return list(by_lora.values())

    plain_passes = []
    chain_passes: list[list[TokenTree]] = []
    for group in by_lora.values():
        chains = [tree for tree in group if tree.branches]
        if chain_passes:
            chain_passes += [[tree] for tree in chains]
        elif chains:
            depth = max(len(tree.branches) for tree in chains)
            decodes = [tree for tree in group if tree.sampled and len(tree.trunk) == 1]
            if len(decodes) * (1 + depth) <= _MAX_CHEAP_ROWS:
                chains = decodes
            chain_passes.append([_padded(tree, depth) for tree in chains])
        if others := [tree for tree in group if tree not in chains]:
            plain_passes.append(others)
    return plain_passes + chain_passes


def _padded(chain: TokenTree, depth: int) -> TokenTree:
    padding = (Branch(token=0, parent=node) for node in range(len(chain.branches), depth))
    return replace(chain, branches=(*chain.branches, *padding))
