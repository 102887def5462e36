"""Formats a study's results as tables of text, for the terminal and the report. The first line is the header."""

from collections.abc import Sequence

from edgespec.config.units import BY_SUFFIX
from edgespec.sim.results import Row
from edgespec.sim.studies.cases import Case
from edgespec.sim.studies.intervals import Estimate
from edgespec.sim.studies.tables import PERCENTILE, StudyTables, columns_of

_GOODPUT = "goodput_tokens_per_s"
_MAX_NAMED_CASES = 4
# The columns of the overview that follow the goodput, with their headings.
_OVERVIEW_COLUMNS = {
    "accepted_share": "drafted",
    "fairness": "fairness",
    "ttft_p50_s": "first token p50 (s)",
    "ttft_p95_s": "p95 (s)",
    "energy_j_per_token": "J/token",
    "worst_power_over_budget": "worst power / budget",
    "mean_backlog_j": "backlog (J)",
}
_DEVICE_COLUMNS = "device group acceptance pass_s snr_db draft_length uplink_share tokens_per_s power_w budget_w"
# The unit that each suffix of a column's name stands for. The first suffix that matches is taken.
_UNITS = {
    "_tokens_per_s": "tokens/s",
    "_j_per_token": "J/token",
    "_bytes_per_token": "bytes/token",
    **{suffix: unit for suffix, units in BY_SUFFIX.items() for unit, size in reversed([*units.items()]) if size == 1},
    "_bps": "bit/s",
}
_ACRONYMS = {"snr": "SNR", "ttft": "TTFT", "rtt": "RTT", "csi": "CSI"}


def overview_table(study: StudyTables) -> list[list[str]]:
    """Returns a row for each case, with its means over the seeds and its goodput's ratio to the baseline's."""
    lines = [[*_case_cells(next(iter(study.cases))), "goodput (tokens/s)", "ratio", *_OVERVIEW_COLUMNS.values()]]
    for case in study.cases:
        seeds, goodput, ratio, _ = study.statistics(case, _GOODPUT)
        line = [*_case_cells(case).values(), _format_interval(goodput, 1, seeds), _format_interval(ratio, 3, seeds)]
        lines.append(line + [_format_mean(study, case, metric) for metric in _OVERVIEW_COLUMNS])
    return lines


def overview_notes(study: StudyTables) -> list[str]:
    """Returns the sentences that say how to read the overview."""
    seeds = len({run.seed for run in study.runs})
    if seeds == 1:
        notes = ["Simulated on one seed, so there are no intervals."]
    else:
        notes = [f"Simulated, with 95% intervals over {seeds} seeds."]
    notes += estimate_notes(study)
    point_keys = study.baselines.point_keys
    at_point = f", at the same {' and '.join(point_keys)}" if point_keys else ""
    notes.append(f"Each ratio is of goodput, seed by seed, against {' or '.join(baseline_labels(study))}{at_point}.")
    notes.append("n counts the replies of all seeds. A seed with too few has no percentile.")
    flattered = [
        case.label()
        for case, runs in study.cases.items()
        if any(run.result.summary.get("unsampled_devices") for run in runs)
    ]
    if flattered:
        which = " | ".join(flattered) if len(flattered) <= _MAX_NAMED_CASES else f"{len(flattered)} cases"
        notes.append(f"The percentiles miss devices that never finished a reply from the warm-up, in {which}.")
    return notes


def estimate_notes(study: StudyTables) -> list[str]:
    """Returns a sentence that names the estimated profiles, if there are any."""
    estimated = [f"{each.key}={each.profile}" for each in study.profiles if each.is_estimated]
    if not estimated:
        return []
    return [f"These results rest on times that were estimated, and not measured: {', '.join(estimated)}."]


def baseline_labels(study: StudyTables) -> list[str]:
    """Names the baseline, without the keys that it shares with each case that is compared with it."""
    by_case, point_keys = study.baselines
    return list(dict.fromkeys(baseline.label(leave_out=point_keys) for baseline in by_case.values() if baseline))


def profile_table(study: StudyTables) -> list[list[str]]:
    """Returns a row for each use of a profile, with the source of its figures."""
    rows = [[each.key, each.profile, each.source or "Not stated"] for each in study.profiles]
    return [["key", "profile", "source"], *rows]


def latency_table(study: StudyTables) -> list[list[str]]:
    """Returns a row for each case, with the mean of each percentile over the seeds."""
    metrics = [name for name in columns_of(run.result.summary for run in study.runs) if PERCENTILE.fullmatch(name)]
    metrics.append("unfinished_replies")
    lines = [[*_case_cells(next(iter(study.cases))), *map(column_label, metrics)]]
    for case in study.cases:
        lines.append([*_case_cells(case).values(), *(_format_mean(study, case, metric) for metric in metrics)])
    return lines


def device_table(devices: list[Row]) -> list[list[str]]:
    """Returns a row for each device, with its main columns and those that the policy added."""
    added = [name for name in columns_of(devices) if name.startswith("policy_")]
    return row_table(devices, [*_DEVICE_COLUMNS.split(), *added])


def row_table(rows: list[Row], columns: Sequence[str]) -> list[list[str]]:
    """Formats these columns of the rows. A column that is empty in every row is left out."""
    shown = [name for name in columns if any(row.get(name) is not None for row in rows)]
    return [[column_label(name) for name in shown], *([format_value(row.get(name)) for name in shown] for row in rows)]


def format_value(value: object) -> str:
    """Formats a value for a table. A float gets three significant digits, or all of those before its point."""
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def column_label(column: str, unit: str = "") -> str:
    """Turns a column's name into a label with its unit: "power_w" becomes "power (W)"."""
    # The underscore in front lets a name that is only a unit, such as "tokens_per_s", match its suffix.
    name = "_" + column.removeprefix("devices.*.").replace(".", "_")
    if suffix := next((suffix for suffix in _UNITS if name.endswith(suffix)), None):
        name = name.removesuffix(suffix)
        unit = _UNITS[suffix]
    words = " ".join(_ACRONYMS.get(word, word) for word in name.split("_") if word)
    return f"{words} ({unit})" if words and unit else words or unit


def _case_cells(case: Case) -> dict[str, str]:
    texts = {key: case.written.get(key, "" if value is None else str(value)) for key, value in case.values.items()}
    return texts | case.protocol


def _format_mean(study: StudyTables, case: Case, metric: str) -> str:
    seeds, value, _, samples = study.statistics(case, metric)
    text = format_value(value.mean) + _missing_seeds(value, seeds)
    return text if samples is None else f"{text} (n={samples})".strip()


def _format_interval(value: Estimate, digits: int, seeds: int) -> str:
    if value.mean is None:
        return ""
    interval = f" ± {value.half_width:.{digits}f}" if value.half_width else ""
    return f"{value.mean:.{digits}f}{interval}{_missing_seeds(value, seeds)}"


def _missing_seeds(value: Estimate, seeds: int) -> str:
    """A mean over only some seeds is biased, since those without a value tend to be the worst. So the table says so."""
    return f" ({value.n} of {seeds} seeds)" if 0 < value.n < seeds else ""
