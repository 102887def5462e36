"""Checks what a user's policy returns, and converts it to Python's own types."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from edgespec.core.errors import UsageError, check_range
from edgespec.core.messages import MAX_DRAFT_LENGTH, Plan

MAX_COLUMNS = 32
_COLUMN_NAME = re.compile(r"\w{1,40}")
_MIN_POWER_W = 1e-12
_MAX_POWER_W = 1e6
_LIMITS = {
    "probability_floor": (0, 1),
    "uplink_share": (0, 1),
    "uplink_bps": (0, 1e15),
    "entropy_threshold": (0, 1e6),
    "entropy_limit": (0, 1e6),
    "priority": (1e-30, 1e30),
}


def checked_plan(reply_id: int, plans: Mapping[int, Plan]) -> Plan:
    """Returns the reply's plan with no NumPy values in it, since those can go neither on the wire nor into JSON."""
    plan = plans.get(reply_id) if isinstance(plans, Mapping) else None
    if not isinstance(plan, Plan):
        raise UsageError(f"it gave no Plan for device {reply_id}")
    length = _plain(plan.draft_length)
    # NumPy's rounding gives a float.
    if isinstance(length, float) and length.is_integer():
        length = int(length)
    check_range("a plan's draft_length", length, 0, MAX_DRAFT_LENGTH, whole=True)
    numbers: dict[str, Any] = {name: _number(name, getattr(plan, name), *limits) for name, limits in _LIMITS.items()}
    if plan.transmit_power_w is not None:
        # Water-filling gives a weak channel 0, and inverting a dead one gives infinity.
        power_w = _number("transmit_power_w", plan.transmit_power_w, 0, math.inf)
        numbers["transmit_power_w"] = min(max(power_w, _MIN_POWER_W), _MAX_POWER_W)
    return Plan(
        int(length),
        **numbers,
        alone=bool(plan.alone),
        server_drafts=None if plan.server_drafts is None else bool(plan.server_drafts),
        columns=_checked_columns(plan.columns),
    )


def _checked_columns(columns: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(columns, Mapping):
        raise UsageError(f"a plan's columns are a {type(columns).__name__}, and not a dict of numbers by name")
    if len(columns) > MAX_COLUMNS:
        raise UsageError(f"a plan has {len(columns)} columns, over the limit of {MAX_COLUMNS}")
    known = {}
    for name, value in columns.items():
        if not (isinstance(name, str) and _COLUMN_NAME.fullmatch(name)):
            raise UsageError(f"the column {name!r:.60} is not named with up to 40 letters, digits and _")
        # None, NaN and infinity all mean that there is no value yet.
        value = _plain(value)
        if not (value is None or (isinstance(value, float) and not math.isfinite(value))):
            known[name] = _number(f"the column {name}", value, -1e300, 1e300)
    return known


def _number(name: str, value: Any, lowest: float, highest: float) -> float:
    value = _plain(value)
    check_range(name, value, lowest, highest)
    return float(value)


def _plain(value: Any) -> Any:
    is_numpy_scalar = isinstance(value, np.generic | np.ndarray) and value.size == 1
    return value.item() if is_numpy_scalar else value
