"""One phone's radio channel over time: path loss, shadowing, fading, handovers and outages.

The channel depends only on the seed and the time, never on the traffic, so every policy meets the same one. It is
computed on demand, in blocks of 1,000 time slots.
"""

import math
from typing import NamedTuple

import numpy as np

from edgespec.core.sampling import Floats
from edgespec.sim.scenario import CellConfig
from edgespec.sim.traces import Series

SLOT_S = 0.002
BLOCK_SLOTS = 1000
_CACHED_BLOCKS = 4
# Path loss and shadowing change slowly, so they are computed once for this many slots.
_COARSE_SLOTS = 25
_LIGHT_MPS = 299_792_458.0
_PHONE_HEIGHT_M = 1.5
# Even a phone at rest fades as if it moved at this speed, because people and cars move around it.
_MIN_FADING_SPEED_MPS = 0.3
_SCATTERED_RAYS = 32
_SHADOW_WAVES = 64


class _UrbanModel(NamedTuple):
    """The constants of 3GPP TR 38.901, tables 7.4.1-1, 7.4.2-1 and 7.5-6. LOS is line of sight, and NLOS is none."""

    station_height_m: float
    # The loss at 1 m and 1 GHz, the loss per decade of distance, and the factor of the breakpoint term.
    los_db: tuple[float, float, float]
    # The loss at 1 m and 1 GHz, the loss per decade of distance, and the loss per decade of frequency.
    nlos_db: tuple[float, float, float]
    los_decay_m: float
    # In these two pairs, NLOS comes first and LOS second.
    shadowing_db: tuple[float, float]
    shadowing_distance_m: tuple[float, float]


_URBAN_MODELS = {
    "umi": _UrbanModel(10, (32.4, 21, 9.5), (22.4, 35.3, 21.3), 36, (7.82, 4), (13, 10)),
    "uma": _UrbanModel(25, (28.0, 22, 9.0), (13.54, 39.08, 20), 63, (6, 4), (50, 37)),
}


class _Building(NamedTuple):
    """The outer wall of TR 38.901, table 7.4.3-2: concrete, and a share of glass."""

    glass_share: float
    # The glass's loss at 0 Hz, and what each GHz adds.
    glass_db: tuple[float, float]
    deviation_db: float


_BUILDINGS = {"low-loss": _Building(0.3, (2, 0.2), 4.4), "high-loss": _Building(0.7, (23, 0.3), 6.5)}
_CONCRETE_DB = (5, 4)
_OBLIQUE_INCIDENCE_DB = 5
_MAX_INDOOR_DEPTH_M = 25
_INDOOR_DB_PER_M = 0.5


def slot_at(time_s: float) -> int:
    # The margin keeps a slot's first moment from being rounded down into the slot before it.
    return int(time_s / SLOT_S + 1e-6)


def building_loss_db(cell: CellConfig, rng: np.random.Generator) -> float:
    """Draws the loss that one indoor phone has on top of its path loss."""
    building = _BUILDINGS.get(cell.building)
    if building is None:
        return 0.0
    ghz = cell.carrier_hz / 1e9
    glass_gain, concrete_gain = (
        10 ** (-(base_db + db_per_ghz * ghz) / 10) for base_db, db_per_ghz in (building.glass_db, _CONCRETE_DB)
    )
    wall_gain = building.glass_share * glass_gain + (1 - building.glass_share) * concrete_gain
    wall_db = _OBLIQUE_INCIDENCE_DB - 10 * math.log10(wall_gain)
    depth_m = _MAX_INDOOR_DEPTH_M * rng.random(2).min()
    return float(wall_db + _INDOOR_DB_PER_M * depth_m + rng.normal(0, building.deviation_db))


def path_loss_db(cell: CellConfig, distance_m: Floats, in_sight: Floats | bool) -> Floats:
    """Returns the path loss at each ground distance from the base station."""
    urban = _URBAN_MODELS.get(cell.path_loss)
    if urban is None:
        return np.asarray(cell.loss_at_one_metre_db + 10 * cell.exponent * np.log10(distance_m))

    distance_m = np.maximum(distance_m, 10)
    height_m = urban.station_height_m - _PHONE_HEIGHT_M
    log_distance = np.log10(np.hypot(distance_m, height_m))
    log_ghz = math.log10(cell.carrier_hz / 1e9)

    base_db, distance_db, breakpoint_db = urban.los_db
    breakpoint_m = 4 * (urban.station_height_m - 1) * (_PHONE_HEIGHT_M - 1) * cell.carrier_hz / _LIGHT_MPS
    near_db = distance_db * log_distance
    far_db = 40 * log_distance - breakpoint_db * math.log10(breakpoint_m**2 + height_m**2)
    los_db = base_db + 20 * log_ghz + np.where(distance_m <= breakpoint_m, near_db, far_db)

    base_db, distance_db, frequency_db = urban.nlos_db
    nlos_db = base_db + distance_db * log_distance + frequency_db * log_ghz
    return np.where(in_sight, los_db, np.maximum(los_db, nlos_db))


def sight_probability(cell: CellConfig, distance_m: Floats) -> Floats:
    """Returns the probability of a line of sight at each distance."""
    urban = _URBAN_MODELS.get(cell.path_loss)
    if cell.sight != "random" or urban is None:
        return np.full(len(distance_m), float(cell.sight == "los"))
    near = np.minimum(18 / distance_m, 1)
    return np.asarray(near + np.exp(-distance_m / urban.los_decay_m) * (1 - near))


class ChannelBlock(NamedTuple):
    """The channel in each slot of a block. Signal-to-noise ratios are for the uplink's whole band, at full power."""

    # The ratio without fading, which is what the phone reports.
    mean_snr: Floats
    # The ratio with fading. It is 0 during a handover or an outage.
    snr: Floats
    # The base station's estimate of that.
    estimated_snr: Floats
    # Uniform random numbers. A slot's data is lost if its number is below the block error rate.
    error_draws: Floats


class RadioChannel:
    """The channel of a phone on a straight road, `distance_m` from a row of base stations. The nearest one serves it.

    If there is a `trace`, it gives the mean signal-to-noise ratio in dB, in place of path loss and shadowing.
    """

    def __init__(
        self,
        cell: CellConfig,
        distance_m: float,
        power_dbm: float,
        speed_mps: float,
        trace: Series | None,
        seed: list[int],
    ) -> None:
        self._cell = cell
        self._distance_m = distance_m
        self._speed_mps = speed_mps
        self._trace = trace
        self._seed = seed
        # A recorded trace has its own handovers in it. A trace of one value is just a mean.
        self._has_recorded_handovers = trace is not None and len(trace.points) > 1
        noise_dbm = cell.noise_dbm + 10 * math.log10(cell.bandwidth_hz) + cell.noise_figure_db
        self._snr_before_path_loss_db = (
            power_dbm - noise_dbm - building_loss_db(cell, np.random.default_rng([*seed, 3]))
        )

        rng = np.random.default_rng([*seed, 0])
        # The phone starts this fraction of the way between two handovers, or through its trace.
        self._start_fraction = rng.random()
        self._sight_draw = rng.random()

        # Fading follows Clarke's model: a sum of rays from all directions, with the autocorrelation J0(2 pi doppler t).
        # The last ray is the direct one, and has K times the power of the others together.
        doppler_hz = max(speed_mps, _MIN_FADING_SPEED_MPS) * cell.carrier_hz / _LIGHT_MPS
        scattered_directions = (np.arange(_SCATTERED_RAYS) + rng.random(_SCATTERED_RAYS)) / _SCATTERED_RAYS
        angles = 2 * np.pi * np.append(scattered_directions, rng.random())
        self._ray_exponents_per_s = 2j * np.pi * doppler_hz * np.cos(angles)
        k_factor = 10 ** (cell.k_factor_db / 10) if cell.fading == "rician" else 0.0
        ray_powers = np.append(np.full(_SCATTERED_RAYS, 1 / _SCATTERED_RAYS), k_factor) / (k_factor + 1)
        self._ray_amplitudes = np.sqrt(ray_powers) * np.exp(2j * np.pi * rng.random(_SCATTERED_RAYS + 1))

        # Shadowing is a sum of waves. Cauchy frequencies give it Gudmundson's autocorrelation, exp(-distance).
        self._wave_frequencies = rng.standard_cauchy(_SHADOW_WAVES)
        self._wave_phases = 2 * np.pi * rng.random(_SHADOW_WAVES)

        self._outage_rng = np.random.default_rng([*seed, 1])
        # The start and the end of each outage that has been drawn so far.
        self._outages = [(-math.inf, 0.0)]
        self._blocks: dict[int, ChannelBlock] = {}

    def block(self, index: int) -> ChannelBlock:
        if index not in self._blocks:
            if len(self._blocks) == _CACHED_BLOCKS:
                del self._blocks[min(self._blocks)]
            self._blocks[index] = self._compute_block(index)
        return self._blocks[index]

    def station(self, time_s: float) -> int:
        """Returns the number of the serving station. The phone starts at station 0."""
        return int(self._start_fraction + self._speed_mps * time_s / self._cell.station_spacing_m + 1e-9)

    def next_handover_at(self, time_s: float) -> float:
        if not self._speed_mps:
            return math.inf
        return (self.station(time_s) + 1 - self._start_fraction) * self._cell.station_spacing_m / self._speed_mps

    def _compute_block(self, index: int) -> ChannelBlock:
        times_s = (index * BLOCK_SLOTS + np.arange(BLOCK_SLOTS)) * SLOT_S
        coarse_times_s = times_s[::_COARSE_SLOTS]
        mean_snr = np.repeat(10 ** (self._mean_snr_db(coarse_times_s) / 10), _COARSE_SLOTS)
        unfaded_snr = mean_snr * self._connected(times_s)
        gain = np.ones(BLOCK_SLOTS) if self._cell.fading == "none" else self._fading_gain(coarse_times_s)
        error_draws = np.random.default_rng([*self._seed, 2, index]).random(BLOCK_SLOTS)
        return ChannelBlock(mean_snr, unfaded_snr * gain, unfaded_snr * self._estimate(gain, index), error_draws)

    def _estimate(self, gain: Floats, index: int) -> Floats:
        """For the amplitude h and the error e, the estimate is sqrt(1 - e) h + sqrt(e) w, where w is CN(0, 1)."""
        error = self._cell.csi_error
        if not error:
            return gain
        # The phase of h does not matter, since that of w is uniform.
        in_phase, quadrature = np.random.default_rng([*self._seed, 4, index]).normal(
            0, math.sqrt(error / 2), (2, BLOCK_SLOTS)
        )
        return np.asarray((np.sqrt((1 - error) * gain) + in_phase) ** 2 + quadrature**2)

    def _fading_gain(self, coarse_times_s: Floats) -> Floats:
        """Returns the power gain in every slot, from the first of `coarse_times_s` on."""
        # Each time is a coarse time plus a fine offset, and exp(a + b) = exp(a) exp(b) saves most of the exponentials.
        coarse = self._ray_amplitudes * np.exp(coarse_times_s[:, None] * self._ray_exponents_per_s)
        fine = np.exp(np.arange(_COARSE_SLOTS)[:, None] * SLOT_S * self._ray_exponents_per_s)
        amplitudes = np.einsum("ar,br->ab", coarse, fine).ravel()
        return np.asarray(abs(amplitudes) ** 2)

    def _since_handover_m(self, times_s: Floats) -> Floats:
        """Returns the distance along the road from the last handover. A phone at rest is opposite its station."""
        spacing_m = self._cell.station_spacing_m
        start_fraction = self._start_fraction if self._speed_mps else 0.5
        return (start_fraction * spacing_m + self._speed_mps * times_s) % spacing_m

    def _mean_snr_db(self, times_s: Floats) -> Floats:
        if self._trace:
            points_s = self._trace.points
            # The last value lasts as long as the one before it, or for a second at most.
            last_interval_s = points_s[-1] - points_s[-2] if len(points_s) > 1 else 0
            period_s = points_s[-1] + min(1, last_interval_s or 1)
            trace_times_s = (times_s + self._start_fraction * period_s) % period_s
            return np.asarray(np.interp(trace_times_s, *self._trace))
        cell = self._cell
        past_station_m = self._since_handover_m(times_s) - cell.station_spacing_m / 2
        distance_m = np.hypot(self._distance_m, past_station_m)
        in_sight = (self._sight_draw < sight_probability(cell, distance_m)).astype(int)
        loss_db = path_loss_db(cell, distance_m, in_sight)
        return np.asarray(self._snr_before_path_loss_db - loss_db + self._shadowing_db(times_s, in_sight))

    def _shadowing_db(self, times_s: Floats, in_sight: np.ndarray) -> Floats:
        """The scenario's own values, if it has any, replace those of its path loss model."""
        cell = self._cell
        urban = _URBAN_MODELS.get(cell.path_loss)
        model_sigma_db = np.take(urban.shadowing_db, in_sight) if urban else 0.0
        model_correlation_m = np.take(urban.shadowing_distance_m, in_sight) if urban else 50.0
        sigma_db = model_sigma_db if cell.shadowing_db is None else cell.shadowing_db
        correlation_m = cell.shadowing_distance_m or model_correlation_m

        travelled = self._speed_mps * times_s / correlation_m
        waves = np.cos(travelled[:, None] * self._wave_frequencies + self._wave_phases)
        unit_normal = waves.sum(1) * math.sqrt(2 / _SHADOW_WAVES)
        return np.asarray(unit_normal * sigma_db)

    def _connected(self, times_s: Floats) -> Floats:
        """Returns 0 for each time in a handover or an outage, and 1 for the others."""
        connected = np.ones(len(times_s))
        if self._speed_mps and not self._has_recorded_handovers:
            handover_m = self._speed_mps * self._cell.handover_s
            connected[self._since_handover_m(times_s) < handover_m] = 0
        self._draw_outages_until(times_s[-1])
        for start_s, end_s in self._outages:
            if end_s > times_s[0] and start_s <= times_s[-1]:
                connected[(start_s <= times_s) & (times_s < end_s)] = 0
        return connected

    def _draw_outages_until(self, time_s: float) -> None:
        cell = self._cell
        _, end_s = self._outages[-1]
        while cell.outage_rate_per_s and end_s <= time_s:
            start_s = end_s + self._outage_rng.exponential(1 / cell.outage_rate_per_s)
            end_s = start_s + cell.outage_s.at(self._outage_rng.random())
            self._outages.append((start_s, end_s))
