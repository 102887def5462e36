"""Describes the cases of a study. A case is one choice of values for the swept keys, and runs on each seed.

A study stores the values as text, as the user wrote them. Their types and units come from the run's resolved scenario.
So a study has the same columns whether it came from Python, from the command line or from a folder.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from edgespec.config.units import BY_SUFFIX, parse_quantity, split_quantity
from edgespec.core.errors import UsageError, suggest
from edgespec.core.messages import WEIGHTED_RULES
from edgespec.schedulers.registry import BEST_FIXED
from edgespec.sim.results import Row
from edgespec.sim.scenario import policy_key

_LONGEST_LABEL_VALUE = 20


class Quantity(NamedTuple):
    """A value in SI units, with the suffix that names its unit, such as "_hz"."""

    value: float
    suffix: str


@dataclass(frozen=True, eq=False)
class Case:
    """One case of a study.

    `written` has the keys that the case sets. `values` has every swept key of the study, since a case that leaves one
    alone still has the scenario's value. That is None if there is none, as for a parameter that its policy lacks.
    `protocol` has the mode, and the payload if the study's cases differ in it.
    """

    written: Mapping[str, str]
    values: Row
    quantities: Mapping[str, Quantity]
    policy: str
    protocol: Row

    def value(self, key: str) -> Any:
        """Returns a key's value in the form in which to compare it: 1s and 1000ms are both 1.0."""
        return self.quantities[key].value if key in self.quantities else self.values[key]

    def matches(self, settings: Mapping[str, Any]) -> bool:
        """Whether the case has all these settings. A policy's file may be given by its name alone."""
        return all(self._has(key, str(wanted)) for key, wanted in settings.items())

    def label(self, leave_out: Collection[str] = ()) -> str:
        """Names the case for a legend, as in "gelato, lockstep, v 0.1"."""
        parts = [] if "policy" in leave_out else [Path(self.policy).name]
        if "mode" not in leave_out:
            parts.append(self.protocol["mode"])
        # Another key may already say what the payload is, or change it along the line that is being labelled.
        is_implied = "upload_top_k" in self.written or "rule" in leave_out or "mode" in leave_out
        if self.protocol["mode"] == "lockstep" and "payload" in self.protocol and not is_implied:
            parts.append(self.protocol["payload"])
        for key, text in self.written.items():
            if key not in ("policy", "mode", *leave_out):
                short_text = Path(text).name if len(text) > _LONGEST_LABEL_VALUE else text
                parts.append(f"{key.split('.')[-1]} {short_text}")
        return ", ".join(parts)

    def _has(self, key: str, wanted: str) -> bool:
        if key == "policy":
            return wanted in (self.policy, Path(self.policy).name)
        if key == "mode":
            return bool(wanted == self.protocol["mode"])
        if key in self.quantities:
            value, suffix = self.quantities[key]
            return wanted == self.values[key] or _in_si(wanted, suffix) == value
        return wanted == self.written.get(key) or _typed(wanted) == self.values[key]


def describe_cases(cases: Sequence[tuple[Mapping[str, str], Row]]) -> list[Case]:
    """Takes each case's keys as they were written, with the resolved scenario of one of its runs."""
    keys = list(dict.fromkeys(key for written, _ in cases for key in written))
    protocols = [_protocol(scenario) for _, scenario in cases]
    # Cases differ in rule only if it is swept, and then it is shown as a key. The payload also follows from the mode.
    payloads_differ = len({protocol["payload"] for protocol in protocols}) > 1
    shown = ["mode", "payload"] if payloads_differ else ["mode"]

    described = []
    for (written, scenario), protocol in zip(cases, protocols, strict=True):
        values, quantities = _read_keys(keys, written, scenario)
        policy = written.get("policy", scenario["policy"])
        described.append(Case(written, values, quantities, policy, {name: protocol[name] for name in shown}))
    for key in keys:
        _blank_unset_numbers(described, key)
    return described


def select_cases(cases: Sequence[Case], settings: Mapping[str, Any], purpose: str) -> list[Case]:
    """Returns the cases that have these settings. `purpose` names the option that gave them, for errors."""
    keys = list(dict.fromkeys([*cases[0].values, "policy", "mode"]))
    for key in settings:
        if key not in keys:
            raise UsageError(f"{purpose} names {key!r}, which is not swept; {suggest(key, keys)}")
    if selected := [case for case in cases if case.matches(settings)]:
        return selected
    wanted = " and ".join(f"{key}={value}" for key, value in settings.items())
    labels = " | ".join(case.label() for case in cases[:20])
    raise UsageError(f"{purpose} asks for {wanted}, which no case has; choose among {labels}")


def _protocol(scenario: Row) -> Row:
    """Returns how drafts travel: the mode, and what a device uploads for each token."""
    if scenario["mode"] != "lockstep":
        return {"mode": scenario["mode"], "payload": "hints"}
    payload = f"top-{scenario['upload_top_k']}" if scenario["rule"] in WEIGHTED_RULES else "tokens"
    return {"mode": "lockstep", "payload": payload}


def _read_keys(keys: Iterable[str], written: Mapping[str, str], scenario: Row) -> tuple[Row, dict[str, Quantity]]:
    values: Row = {}
    quantities = {}
    for key in keys:
        resolved = _look_up(scenario, key)
        # The search of best-fixed ends at another length on each seed.
        is_searched = key == "policy.length" and written.get("policy") == BEST_FIXED
        if key not in written and (resolved is None or is_searched):
            values[key] = None
            continue
        text = written.get(key, str(resolved))
        if quantity := _quantity(text if resolved is None else str(resolved)):
            quantities[key] = quantity
            values[key] = text
        else:
            values[key] = resolved if key == "mode" else _typed(text)
    return values, quantities


def _look_up(scenario: Row, key: str) -> Any:
    """Returns the value of a dotted key. It is None if the key is unset, or has a * whose tables disagree."""
    names = key.split(".")
    if names[0] == "policy" and len(names) > 1:
        names = ["policies", policy_key(scenario["policy"]), *names[1:]]
    found: list[Any] = [scenario]
    for name in names:
        if not found or not all(isinstance(table, dict) for table in found):
            return None
        if name == "*":
            found = [value for table in found for value in table.values()]
        else:
            found = [table.get(name) for table in found]
    return found[0] if found and all(value == found[0] for value in found) else None


def _typed(text: str) -> bool | int | float | str:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?\d{1,18}", text, re.ASCII):
        return int(text)
    match split_quantity(text):
        case (number, ""):
            return number
        case (number, "%"):
            return number / 100
    return text


def _quantity(text: str) -> Quantity | None:
    """Reads a quantity as edgespec writes it, in a unit that belongs to one suffix alone."""
    if number_and_unit := split_quantity(text):
        for suffix, units in BY_SUFFIX.items():
            if number_and_unit[1] in units and (value := _in_si(text, suffix)) is not None:
                return Quantity(value, suffix)
    return None


def _in_si(text: str, suffix: str) -> float | None:
    units = BY_SUFFIX[suffix]
    unit = next(iter(units))
    try:
        return parse_quantity("", text, units, f"-1e30{unit}", f"1e30{unit}")
    except UsageError:
        return None


def _blank_unset_numbers(cases: Sequence[Case], key: str) -> None:
    """Turns "none" into None where the key's other values are numbers, so that the column stays numeric."""
    texts = {case.values[key] for case in cases if isinstance(case.values[key], str)}
    has_numbers = any(isinstance(case.values[key], int | float) for case in cases)
    if has_numbers and texts <= {"none", "None"}:
        for case in cases:
            if case.values[key] in texts:
                case.values[key] = None
