"""One phone's radio channel over time: path loss, shadowing, fading, handovers and outages.

It depends on the seed and the time alone, never on the traffic, so every policy meets the same channel.
"""

import math
from typing import NamedTuple

import numpy as np

from edgespec.core.sampling import Floats
from edgespec.sim.scenario import Cell
from edgespec.sim.traces import Series

SLOT_S = 0.002
BLOCK_SLOTS = 1000
_LIGHT_MPS = 299_792_458.0
_PHONE_HEIGHT_M = 1.5
# People and cars move around a phone that does not.
_LEAST_SPEED_MPS = 0.3
_RAYS = 32
_SHADOW_WAVES = 64


class _Urban(NamedTuple):
    """From 3GPP TR 38.901, tables 7.4.1-1, 7.4.2-1 and 7.5-6. Pairs are without sight and with it."""

    station_height_m: float
    sight: tuple[float, float, float]  # dB at 1 m and 1 GHz, per decade of distance, per decade of the breakpoint term
    hidden: tuple[float, float, float]  # dB at 1 m and 1 GHz, per decade of distance, per decade of frequency
    sight_decay_m: float
    shadowing_db: tuple[float, float]
    shadowing_distance_m: tuple[float, float]


_URBAN = {
    "umi": _Urban(10, (32.4, 21, 9.5), (22.4, 35.3, 21.3), 36, (7.82, 4), (13, 10)),
    "uma": _Urban(25, (28.0, 22, 9.0), (13.54, 39.08, 20), 63, (6, 4), (50, 37)),
}


def path_loss_db(cell: Cell, distance_m: Floats, in_sight: Floats | bool) -> Floats:
    if not (urban := _URBAN.get(cell.path_loss)):
        return np.asarray(cell.loss_at_one_metre_db + 10 * cell.exponent * np.log10(distance_m))
    height_m, distance_m = urban.station_height_m - _PHONE_HEIGHT_M, np.maximum(distance_m, 10)
    decades, band = np.log10(np.hypot(distance_m, height_m)), math.log10(cell.carrier_hz / 1e9)
    breakpoint_m = 4 * (urban.station_height_m - 1) * (_PHONE_HEIGHT_M - 1) * cell.carrier_hz / _LIGHT_MPS
    start, near, bend = urban.sight
    far = 40 * decades - bend * math.log10(breakpoint_m**2 + height_m**2)
    seen = start + 20 * band + np.where(distance_m <= breakpoint_m, near * decades, far)
    hidden = urban.hidden[0] + urban.hidden[1] * decades + urban.hidden[2] * band
    return np.where(in_sight, seen, np.maximum(seen, hidden))


def sight_probability(cell: Cell, distance_m: Floats) -> Floats:
    if cell.sight != "random" or not (urban := _URBAN.get(cell.path_loss)):
        return np.full(len(distance_m), float(cell.sight == "los"))
    near = np.minimum(18 / distance_m, 1)
    return np.asarray(near + np.exp(-distance_m / urban.sight_decay_m) * (1 - near))


class Block(NamedTuple):
    """By slot. Ratios are for the uplink over the whole band."""

    # With no fading: what the phone reports.
    mean_snr: Floats
    # 0 during a handover or an outage.
    snr: Floats
    # Uniform draws, which decide block errors.
    luck: Floats


class Channel:
    """The phone moves along a road, `distance_m` from a row of stations, and is served by the nearest.

    With `trace`, that gives the mean signal-to-noise ratio in dB, in place of path loss and shadowing.
    """

    def __init__(
        self, cell: Cell, distance_m: float, power_dbm: float, speed_mps: float, trace: Series | None, seed: list[int]
    ) -> None:
        self._cell, self._trace, self._seed = cell, trace, seed
        self._distance_m, self._speed_mps = distance_m, speed_mps
        self._budget_db = power_dbm - cell.noise_dbm - 10 * math.log10(cell.bandwidth_hz)
        rng = np.random.default_rng([*seed, 0])
        self._start, self._sight_draw = rng.random(2)
        # Clarke's model: rays from all around, whose sum has the autocorrelation J0(2 pi doppler t).
        doppler_hz = max(speed_mps, _LEAST_SPEED_MPS) * cell.carrier_hz / _LIGHT_MPS
        angles = 2 * np.pi * np.append((np.arange(_RAYS) + rng.random(_RAYS)) / _RAYS, rng.random())
        self._turns = 2j * np.pi * doppler_hz * np.cos(angles)
        k = 10 ** (cell.k_factor_db / 10) if cell.fading == "rician" else 0.0
        self._rays = np.sqrt(np.append(np.full(_RAYS, 1 / _RAYS), k) / (k + 1)) * np.exp(
            2j * np.pi * rng.random(_RAYS + 1)
        )
        # Waves with Cauchy frequencies have the autocorrelation exp(-distance), which is Gudmundson's.
        self._waves, self._wave_phases = rng.standard_cauchy(_SHADOW_WAVES), 2 * np.pi * rng.random(_SHADOW_WAVES)
        self._outage_rng = np.random.default_rng([*seed, 1])
        self._outages = [(-math.inf, 0.0)]
        self._blocks: dict[int, Block] = {}

    def block(self, index: int) -> Block:
        if index not in self._blocks:
            if len(self._blocks) > 3:
                del self._blocks[min(self._blocks)]
            self._blocks[index] = self._make(index)
        return self._blocks[index]

    def _make(self, index: int) -> Block:
        times_s = (index * BLOCK_SLOTS + np.arange(BLOCK_SLOTS)) * SLOT_S
        # The mean changes slowly.
        mean_snr = np.repeat(10 ** (self._mean_db(times_s[::25]) / 10), 25)
        snr = mean_snr * self._connected(times_s)
        if self._cell.fading != "none":
            # exp(turn * (a + b)) = exp(turn * a) * exp(turn * b), which spares most of the exponentials.
            coarse = self._rays * np.exp(times_s[::25, None] * self._turns)
            fine = np.exp(np.arange(25)[:, None] * SLOT_S * self._turns)
            snr *= abs(np.einsum("ar,br->ab", coarse, fine).ravel()) ** 2
        return Block(mean_snr, snr, np.random.default_rng([*self._seed, 2, index]).random(BLOCK_SLOTS))

    def _along_m(self, times_s: Floats) -> Floats:
        """From the last point where the serving station changed. A phone that stands still is opposite its station."""
        spacing_m = self._cell.station_spacing_m
        return ((self._start if self._speed_mps else 0.5) * spacing_m + self._speed_mps * times_s) % spacing_m

    def _mean_db(self, times_s: Floats) -> Floats:
        cell = self._cell
        if self._trace:
            length_s = self._trace.points[-1] + 1
            return np.asarray(np.interp((times_s + self._start * length_s) % length_s, *self._trace))
        distance_m = np.hypot(self._distance_m, self._along_m(times_s) - cell.station_spacing_m / 2)
        in_sight = (self._sight_draw < sight_probability(cell, distance_m)).astype(int)
        urban = _URBAN.get(cell.path_loss)
        sigma_db = np.take(urban.shadowing_db, in_sight) if urban else 0.0
        scale_m = np.take(urban.shadowing_distance_m, in_sight) if urban else 50.0
        moved = self._speed_mps * times_s / (cell.shadowing_distance_m or scale_m)
        shadow = np.cos(moved[:, None] * self._waves + self._wave_phases).sum(1) * math.sqrt(2 / _SHADOW_WAVES)
        shadow_db = shadow * (sigma_db if cell.shadowing_db is None else cell.shadowing_db)
        return np.asarray(self._budget_db - path_loss_db(cell, distance_m, in_sight) + shadow_db)

    def _connected(self, times_s: Floats) -> Floats:
        cell, rng = self._cell, self._outage_rng
        connected = np.ones(len(times_s))
        if self._speed_mps and not self._trace:
            connected[self._along_m(times_s) < self._speed_mps * cell.handover_s] = 0
        while cell.outage_rate_per_s and self._outages[-1][1] <= times_s[-1]:
            start_s = self._outages[-1][1] + rng.exponential(1 / cell.outage_rate_per_s)
            self._outages.append((start_s, start_s + cell.outage_s.at(rng.random())))
        for start_s, end_s in self._outages:
            if end_s > times_s[0] and start_s <= times_s[-1]:
                connected[(start_s <= times_s) & (times_s < end_s)] = 0
        return connected
