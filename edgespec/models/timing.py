"""Measures a decoder's cost curve."""

import time
from collections.abc import Callable, Iterable

from edgespec.core.cost import CostCurve
from edgespec.models.decoder import Decoder

# Every small count, since back ends work in tiles and a cheap one can follow a dear one.
_SMALL = (1, 2, 3, 4, 5, 6, 7, 8)
_LARGE = (10, 12, 16, 24, 32, 64, 128)


def measure_curve(
    decoder: Decoder,
    max_rows: int,
    cache_tokens: int,
    repeats: int = 3,
    typical: Callable[[Iterable[float]], float] = min,
) -> CostCurve:
    """Takes as long as reading about 600 tokens of prompt, and leaves the cache empty.

    By default each figure is the least of a few, since whatever else the machine does only ever adds time.
    """

    def step_s(rows: int, context: int) -> float:
        """Goes on from the last step, or starts afresh: a recurrent model cannot go back."""
        decoder.remove(0, context)
        # Small steps sample every row. Large ones mostly read prompts.
        outputs = [rows <= 32] * (rows - 1) + [True]
        began = time.perf_counter()
        decoder.decode([1] * rows, range(context, context + rows), [[0]] * rows, outputs)
        return time.perf_counter() - began

    small = [rows for rows in _SMALL if rows <= max_rows]
    step_s(small[-1], 0)  # The first step faults memory in.
    sweeps = [[step_s(rows, 0) for rows in small] for _ in range(repeats)]
    base = dict(zip(small, map(typical, zip(*sweeps, strict=True)), strict=True))

    # The large steps also fill the cache, for the steps that measure attention.
    large = sorted({*(rows for rows in _LARGE if rows < max_rows), max_rows} - set(small), reverse=True)
    context, filled = 0, {}
    for rows in large:
        context = context if context + rows + small[-1] <= cache_tokens else 0
        filled[rows] = step_s(rows, context), context
        context += rows
    per_reply_s = per_row_s = 0.0
    pair = 1 + small[-1]
    if 0 < context <= cache_tokens - repeats * pair:
        starts = range(context, context + repeats * pair, pair)
        ones, manys = zip(*[(step_s(1, start), step_s(small[-1], start + 1)) for start in starts], strict=True)
        one_s, many_s, context = typical(ones) - base[1], typical(manys) - base[small[-1]], starts[repeats // 2]
        per_row_s = max(0.0, (many_s - one_s) / (small[-1] - 1) / context)
        per_reply_s = max(0.0, one_s / context - per_row_s)
    for rows, (seconds, context) in filled.items():
        base[rows] = max(base[small[-1]], seconds - (per_reply_s + per_row_s * rows) * context)
    decoder.remove(0, 0)
    return CostCurve(base, per_reply_s, per_row_s)
