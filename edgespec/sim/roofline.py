"""Estimates a profile's times from the size of a model and the peak rates of a processor.

A forward pass reads every weight once, whatever its rows, and does two operations for each weight and row. Reading and
computing overlap, so the pass takes as long as the slower of the two. That is the roofline model.
"""

import math
from dataclasses import dataclass

from edgespec.config.profile import Profile

# A multiplication and an addition.
_OPERATIONS_PER_WEIGHT = 2


@dataclass(frozen=True)
class Roofline:
    """A dense model on a processor. Each efficiency is the share of the peak rate that the software reaches."""

    parameters: float
    bits_per_weight: float
    # What the KV cache holds for one token, over all layers.
    kv_bytes: float
    flops: float
    bytes_per_s: float
    compute_efficiency: float
    memory_efficiency: float

    def profile(self, max_rows: int) -> Profile:
        """The curve is flat and then straight, so its ends and the row counts on each side of its knee give it all."""
        knee_rows = self._weights_s / self._row_s
        row_counts = {1, math.floor(knee_rows), math.ceil(knee_rows), max_rows}
        steps_s = {
            str(rows): _rounded(max(self._weights_s, rows * self._row_s))
            for rows in sorted(row_counts)
            if 1 <= rows <= max_rows
        }
        return Profile(steps_s, source=self._description(), per_reply_s=_rounded(self._reading_s(self.kv_bytes)))

    @property
    def _weights_s(self) -> float:
        return self._reading_s(self.parameters * self.bits_per_weight / 8)

    @property
    def _row_s(self) -> float:
        return _OPERATIONS_PER_WEIGHT * self.parameters / (self.flops * self.compute_efficiency)

    def _reading_s(self, size_bytes: float) -> float:
        return size_bytes / (self.bytes_per_s * self.memory_efficiency)

    def _description(self) -> str:
        return (
            f"Estimated by a roofline: {self.parameters / 1e9:g}B parameters at {self.bits_per_weight:g} bits, "
            f"on {100 * self.compute_efficiency:g}% of {self.flops / 1e12:g} TFLOPS "
            f"and {100 * self.memory_efficiency:g}% of {self.bytes_per_s / 1e9:g} GB/s"
        )


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")
