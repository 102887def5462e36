"""Finds each case's baseline: the case that its ratios divide by.

The user names the baseline by some settings, such as `policy=server-only`. Several cases may have them, one at each
*point* of the sweep. So each other swept key must be put in one of two classes.

- A key of the surroundings, such as `users`, belongs to the point. A ratio never crosses it.
- A key of the method, such as `mode` or `policy.v`, belongs to the point only if it is crossed with the baseline's
  keys, as in a grid. Otherwise it is just a part of what one contender is, as in a list of policies with their modes.

A case's baseline is the first case that has the named settings and is at the same point.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from edgespec.sim.studies.cases import Case, select_cases

_METHOD_KEYS = ("policy", "policies", "mode", "rule", "upload_top_k")


class Baselines(NamedTuple):
    """Each case's baseline, or None if there is none at its point, and the keys that make a point."""

    by_case: dict[Case, Case | None]
    point_keys: list[str]


def find_baselines(cases: Sequence[Case], settings: Mapping[str, Any]) -> Baselines:
    """With no `settings`, the baseline has the first case's policy, or else its value of another key that varies."""
    varying = [key for key in cases[0].values if len({case.value(key) for case in cases}) > 1]
    if settings:
        candidates = select_cases(cases, settings, "the baseline")
        named = [key for key in varying if key in settings]
    else:
        named = sorted(varying, key=lambda key: (key != "policy", not _is_method(key)))[:1]
        candidates = [case for case in cases if _values(case, named) == _values(cases[0], named)]

    others = [key for key in varying if key not in named]
    point_keys = [key for key in others if not _is_method(key) or _is_crossed(cases, key, named)]
    # The candidates at a point, for each choice of the keys that they have. Most sweeps have one such choice.
    by_point: dict[tuple[str, ...], dict[tuple[Any, ...], Case]] = defaultdict(dict)
    for candidate in candidates:
        keys = _keys_that_apply(candidate, point_keys)
        by_point[keys].setdefault(_values(candidate, keys), candidate)
    return Baselines({case: _baseline_of(case, by_point) for case in cases}, point_keys)


def _baseline_of(case: Case, by_point: Mapping[tuple[str, ...], Mapping[tuple[Any, ...], Case]]) -> Case | None:
    for keys, candidates in by_point.items():
        if exact := candidates.get(_values(case, keys)):
            return exact
    # A policy that lacks a swept parameter is at the same point as any value of it.
    for keys, candidates in by_point.items():
        shared = _keys_that_apply(case, keys)
        if shared != keys:
            for candidate in candidates.values():
                if _values(candidate, shared) == _values(case, shared):
                    return candidate
    return None


def _is_method(key: str) -> bool:
    return key.split(".")[0] in _METHOD_KEYS


def _is_crossed(cases: Sequence[Case], key: str, named: Sequence[str]) -> bool:
    """Whether at least two contenders have this key, and all of those run with the same values of it."""
    values_by_contender = defaultdict(set)
    for case in cases:
        if _keys_that_apply(case, [key]):
            values_by_contender[_values(case, named)].add(case.value(key))
    first, *others = values_by_contender.values()
    return bool(others) and all(values == first for values in others)


def _keys_that_apply(case: Case, keys: Sequence[str]) -> tuple[str, ...]:
    """Leaves out the parameters that the case's policy lacks."""
    return tuple(key for key in keys if key in case.written or case.values[key] is not None or not _is_method(key))


def _values(case: Case, keys: Sequence[str]) -> tuple[Any, ...]:
    return tuple(case.value(key) for key in keys)
