"""Measures a decoder's cost curve: how long a step takes, by its number of rows and by the length of their context."""

import time
from collections.abc import Callable, Iterable

from edgespec.core.cost import CostCurve
from edgespec.models.decoder import Decoder

# Every small batch size is measured, because backends work in tiles and the cost is not smooth.
_SMALL_ROWS = (1, 2, 3, 4, 5, 6, 7, 8)
_LARGE_ROWS = (10, 12, 16, 24, 32, 64, 128)
# A step of up to this many rows is timed with logits for every row. A larger one is mostly prefill, and gets one.
_MAX_SAMPLED_ROWS = 32


def measure_curve(
    decoder: Decoder,
    max_rows: int,
    cache_tokens: int,
    repeats: int = 3,
    typical: Callable[[Iterable[float]], float] = min,
) -> CostCurve:
    """Times steps of up to `max_rows` rows. It takes as long as a prefill of about 600 tokens, and empties the cache.

    `typical` reduces the `repeats` timings of a step to one. The default is the minimum, because other work on the
    machine can only add time.
    """
    # Small steps, with no context.
    small_rows = [rows for rows in _SMALL_ROWS if rows <= max_rows]
    widest = small_rows[-1]
    _time_step(decoder, widest, 0)  # A warm-up, since the first step takes page faults.
    sweeps = [[_time_step(decoder, rows, 0) for rows in small_rows] for _ in range(repeats)]
    base_s = {rows: typical(sweep[index] for sweep in sweeps) for index, rows in enumerate(small_rows)}

    # Large steps, each after the last, so that they also fill the KV cache.
    large_rows = {rows for rows in _LARGE_ROWS if rows < max_rows} | {max_rows}
    large_steps = []
    context = 0
    for rows in sorted(large_rows - set(small_rows), reverse=True):
        if context + rows + widest > cache_tokens:
            context = 0
        large_steps.append((rows, context, _time_step(decoder, rows, context)))
        context += rows

    # Small steps again, after that context. The extra time is attention's, for each token of context.
    per_reply_s = 0.0
    per_row_s = 0.0
    starts = [context + repeat * (1 + widest) for repeat in range(repeats)]
    if 0 < context <= cache_tokens - repeats * (1 + widest):
        pairs = [(_time_step(decoder, 1, start), _time_step(decoder, widest, start + 1)) for start in starts]
        one_row_extra_s = typical(one_row_s for one_row_s, _ in pairs) - base_s[1]
        widest_extra_s = typical(widest_s for _, widest_s in pairs) - base_s[widest]
        median_context = starts[repeats // 2]
        per_row_s = max(0.0, (widest_extra_s - one_row_extra_s) / (widest - 1) / median_context)
        per_reply_s = max(0.0, one_row_extra_s / median_context - per_row_s)

    # The curve's base is for an empty context, so attention's share comes off the large steps.
    for rows, context, seconds in large_steps:
        base_s[rows] = max(base_s[widest], seconds - (per_reply_s + per_row_s * rows) * context)
    decoder.remove(0, 0)
    return CostCurve(base_s, per_reply_s, per_row_s)


def measure_pruned_curve(decoder: Decoder, max_rows: int, cache_tokens: int) -> CostCurve:
    """Times a drafter's passes that compute only the part of the vocabulary that is never pruned.

    A pass for several replies computes all of it. The running mean of passes' overruns makes up for that.
    """
    decoder.prune_vocabulary((0,) * 16)
    curve = measure_curve(decoder, max_rows, cache_tokens)
    decoder.prune_vocabulary(())
    return curve


def _time_step(decoder: Decoder, rows: int, context: int) -> float:
    """Returns the seconds that one step takes after `context` cached tokens.

    `context` must be 0 or the end of the last step, because a recurrent model cannot roll back to anywhere else.
    """
    decoder.remove(0, context)
    outputs = [rows <= _MAX_SAMPLED_ROWS] * (rows - 1) + [True]
    began = time.perf_counter()
    decoder.decode([1] * rows, range(context, context + rows), [[0]] * rows, outputs)
    return time.perf_counter() - began
