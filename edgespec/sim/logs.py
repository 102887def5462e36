"""Records a run as it goes: the policy's plans, each round, and samples of each phone."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from edgespec.core.messages import Plan
from edgespec.sim.phone import Phone, Round
from edgespec.sim.results import PHONE_COUNTERS, Row
from edgespec.sim.scenario import Scenario
from edgespec.verifier.plan_check import MAX_COLUMNS

log = logging.getLogger("edgespec")

MAX_ROUNDS = 200_000
# How many times each phone is sampled after the warm-up.
_SAMPLES = 120
# These are in the order of RoundParts.
_ROUND_PARTS = ("draft_s", "upload_s", "wait_s", "verify_s", "download_s")


class PlanLog:
    """Keeps what the policy last planned for each device, by the device's name."""

    def __init__(self) -> None:
        # The policy's own columns, as they are named in the results, in order of first use.
        self.column_names: dict[str, str] = {}
        self._plans: dict[str, Plan] = {}
        self._has_warned = False

    def add(self, device: str, plan: Plan) -> None:
        self._plans[device] = plan
        for name in plan.columns:
            if name not in self.column_names:
                self._add_column(name)

    def columns(self, device: int) -> Row:
        plan = self._plans.get(str(device))
        if not (plan and plan.columns):
            return {}
        return {column: plan.columns.get(name) for name, column in self.column_names.items()}

    def transmit_power_w(self, device: int, highest_w: float) -> float:
        plan = self._plans.get(str(device))
        return min(plan.transmit_power_w or math.inf, highest_w) if plan else highest_w

    def fill_in(self, rows: list[Row]) -> None:
        """Gives every row every one of the policy's columns, in one order."""
        for column in self.column_names.values():
            for row in rows:
                row[column] = row.pop(column, None)

    def _add_column(self, name: str) -> None:
        if len(self.column_names) < MAX_COLUMNS:
            self.column_names[name] = f"policy_{name}"
        elif not self._has_warned:
            self._has_warned = True
            log.warning(
                "the policy names over %d columns, so %s and later ones are left out; use the same names in every plan",
                MAX_COLUMNS,
                name,
            )


class RoundLog:
    """Keeps a row for each of the first MAX_ROUNDS rounds, if the scenario wants them, and the means of all."""

    def __init__(self, scenario: Scenario, plans: PlanLog) -> None:
        self.rows: list[Row] = []
        self._keeps_rows = scenario.rounds is not False
        self._warmup_s = scenario.warmup_s
        self._plans = plans
        self._rows_left_out = 0
        # These are totals over the rounds that the means cover.
        self._count = 0
        self._accepted = 0
        self._tokens = 0
        self._parts_us = [0] * len(_ROUND_PARTS)

    def add(self, device: int, round_: Round) -> None:
        commit = round_.commit
        is_measured = round_.time_s > self._warmup_s
        if is_measured and not round_.is_first:
            self._count += 1
            self._accepted += commit.accepted
            self._tokens += len(commit.tokens)
            for index, part_us in enumerate(round_.parts):
                self._parts_us[index] += part_us
        if not self._keeps_rows:
            return
        if len(self.rows) == MAX_ROUNDS:
            self._leave_out(round_)
            return
        row: Row = {
            "device": device,
            "reply": round_.reply,
            "server": round_.server,
            "time_s": round(1e6 * round_.time_s) / 1e6,
            "measured": is_measured,
            "first": round_.is_first,
            "drafted": round_.drafted,
            "accepted": commit.accepted,
            "tokens": len(commit.tokens),
        }
        for name, part_us in zip(_ROUND_PARTS, round_.parts, strict=True):
            row[name] = part_us / 1e6
        row.update(self._plans.columns(device))
        self.rows.append(row)

    def summary(self) -> Row:
        totals = {f"round_{name}": total_us / 1e6 for name, total_us in zip(_ROUND_PARTS, self._parts_us, strict=True)}
        totals |= {"accepted_length": self._accepted, "round_tokens": self._tokens}
        means = {name: total / self._count if self._count else None for name, total in totals.items()}
        return means | {"rounds_left_out": self._rows_left_out}

    def _leave_out(self, round_: Round) -> None:
        if not self._rows_left_out:
            log.warning(
                "the table of rounds ends at %.1f s, with its limit of %d rows; shorten the run, or set rounds = false",
                round_.time_s,
                MAX_ROUNDS,
            )
        self._rows_left_out += 1


class Timeline:
    """Call `sample` at each of `times_s`, to get a row for each phone at each."""

    def __init__(self, scenario: Scenario, phones: Sequence[Phone], plans: PlanLog) -> None:
        warmup_samples = math.ceil(_SAMPLES * min(1, scenario.warmup_s / scenario.duration_s))
        warmup_times_s = np.linspace(0, scenario.warmup_s, warmup_samples + 1)[1:]
        measured_times_s = scenario.warmup_s + np.linspace(0, scenario.duration_s, _SAMPLES + 1)[1:]
        self.times_s: list[float] = [*warmup_times_s.tolist(), *measured_times_s.tolist()]
        self.rows: list[Row] = []
        self._phones = phones
        self._plans = plans
        self._highest_powers_w = [phone.route.measure(0.0).get("max_transmit_power_w") for phone in phones]
        self._sampled_at = 0.0
        self._previous_totals = [_totals(phone, 0.0) for phone in phones]

    def sample(self, now: float) -> None:
        interval_s = now - self._sampled_at
        self._sampled_at = now
        for device, phone in enumerate(self._phones):
            totals = _totals(phone, now)
            increases = {name: total - self._previous_totals[device][name] for name, total in totals.items()}
            self._previous_totals[device] = totals
            rates = {"tokens_per_s": increases["tokens"] / interval_s, "power_w": increases["energy_j"] / interval_s}
            self.rows.append({"device": device, "time_s": now} | increases | rates | self._gauges(device, now))

    def _gauges(self, device: int, now: float) -> Row:
        """Returns the phone's state at this moment. A value that does not apply is None."""
        phone = self._phones[device]
        plan = phone.device.plan if phone.device else None
        _, snr = phone.stats.channel(now)
        highest_w = self._highest_powers_w[device]
        gauges = {
            "backlog_j": phone.stats.meter.backlog_j,
            "draft_length": plan.draft_length if plan else None,
            "uplink_share": plan.uplink_share if plan and plan.uplink_share else None,
            "snr_db": 10 * math.log10(snr) if snr else None,
            "transmit_power_w": self._plans.transmit_power_w(device, highest_w) if plan and highest_w else None,
        }
        return gauges | self._plans.columns(device) if plan else gauges


def _totals(phone: Phone, now: float) -> Row:
    """Returns the phone's counters since the start of the run."""
    phone.stats.meter.advance(now)
    return {name: getattr(phone, name) for name in PHONE_COUNTERS} | {"energy_j": phone.stats.meter.energy_j}
