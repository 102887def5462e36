"""A set of runs, and the folder that keeps them."""

import csv
import io
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tomli_w

from edgespec.config.files import write_whole
from edgespec.core.errors import UsageError, check_format, needs_extra
from edgespec.sim.results import Result, Row

FORMAT = 1
TABLES = ("runs", "devices", "replies", "timeline")
_INDEX = "study.json"


class Run(NamedTuple):
    # The values of the swept keys, as they were given.
    case: dict[str, str]
    seed: int
    digest: str
    result: Result


@dataclass(frozen=True)
class Study:
    name: str
    runs: list[Run]

    @property
    def keys(self) -> list[str]:
        return list(self.runs[0].case)

    def table(self, name: str) -> list[Row]:
        """One of TABLES. Each row starts with the swept keys and the seed."""
        return [
            run.case | {"seed": run.seed} | row
            for run in self.runs
            for row in ([run.result.summary] if name == "runs" else getattr(run.result, name))
        ]

    def overview(self) -> list[list[str]]:
        """A header, and a row for each case with means over seeds. Intervals are 95%, and the ratio's is paired."""
        cases = grouped(self.table("runs"), self.keys)
        first = next(iter(cases.values()))
        shown = {"accepted_share": "drafted", "fairness": "fairness", "ttft_p95_s": "first token p95 (s)"}
        shown |= {"energy_j_per_token": "J/token", "worst_power_over_budget": "worst power / budget"}
        shown |= {"mean_backlog_j": "backlog (J)"}
        lines = [[*self.keys, "goodput (tokens/s)", "against the first", *shown.values()]]
        for case, rows in cases.items():
            goodputs = [[row["goodput_tokens_per_s"] for row in each] for each in (rows, first)]
            ratios = [ours / theirs for ours, theirs in zip(*goodputs, strict=True) if theirs]
            means = [[row[name] for row in rows if row[name] is not None] for name in shown]
            others = [f"{np.mean(values):.3g}" if values else "" for values in means]
            lines.append([*case, _with_interval(goodputs[0], 1), _with_interval(ratios, 3), *others])
        return lines

    def save(self, folder: Path) -> None:
        """Writes the index, the tables and the report. Each run has been saved as it ended."""
        index = [{"case": run.case, "seed": run.seed, "digest": run.digest} for run in self.runs]
        _write(folder / _INDEX, json.dumps({"format": FORMAT, "name": self.name, "runs": index}, indent=1))
        _write(folder / "resolved.toml", tomli_w.dumps(self.runs[0].result.scenario))
        for name in TABLES:
            _write(folder / f"{name}.csv", _csv(self.table(name)))
        if find_spec("matplotlib") and find_spec("scipy"):
            from edgespec.sim.studies.report import report

            _write(folder / "report.html", report(self))
        else:
            logging.getLogger("edgespec").warning("there is no report without the 'sim' extra; install it for one")


def load(folder: str | Path) -> Study:
    """The study that a run or a sweep saved in `folder`."""
    folder = Path(folder)
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        check_format(folder, index["format"], FORMAT)
        runs = [Run(**run, result=result) for run in index["runs"] if (result := load_result(folder, run["digest"]))]
        if not runs or len(runs) < len(index["runs"]):
            raise ValueError
        return Study(index["name"], runs)
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(f"{folder} has no whole results; run `edgespec sim sweep` with --out {folder} first") from None


def save_result(folder: Path, digest: str, result: Result) -> None:
    _write(folder / "runs" / f"{digest}.json", json.dumps(vars(result)))


def load_result(folder: Path, digest: str) -> Result | None:
    try:
        return Result(**json.loads((folder / "runs" / f"{digest}.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def grouped(rows: list[Row], keys: Sequence[str]) -> dict[tuple[str, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def interval(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and half the width of its 95% confidence interval by Student's t. That is 0 for a single value."""
    if len(values) < 2:
        return (values[0] if values else math.nan), 0.0
    with needs_extra("sim"):
        from scipy.special import stdtrit
    return float(np.mean(values)), float(
        stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / math.sqrt(len(values))
    )


def _with_interval(values: Sequence[float], digits: int) -> str:
    mean, half = interval(values)
    return f"{mean:.{digits}f}" * bool(values) + f" ± {half:.{digits}f}" * bool(half)


def _csv(rows: list[Row]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for cells in [*map(list, rows[:1]), *(map(row.get, rows[0]) for row in rows)]:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and re.match(r"[=+@\t\r]|-(?![\w.]+$)", cell) else cell
            for cell in cells
        )
    return text.getvalue()


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, text.encode(errors="backslashreplace"))
