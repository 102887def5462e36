"""Saves a study in a folder, and loads it.

Each run is a JSON file under `runs/`, named by its experiment's digest, and `study.json` lists them. The other files
(CSV tables, the resolved scenario and the report) are for people, and `load` does not read them.
"""

import csv
import io
import json
import logging
import re
from importlib.util import find_spec
from pathlib import Path

import tomli_w

from edgespec.config.files import write_whole
from edgespec.core.errors import UsageError, check_format
from edgespec.sim.results import Result, Row
from edgespec.sim.studies.overview import overview_table
from edgespec.sim.studies.provenance import ProfileSource
from edgespec.sim.studies.report import render_report
from edgespec.sim.studies.tables import RUN_TABLES, Run, StudyTables, scenario_seconds

FORMAT = 1
_INDEX = "study.json"
_OPTIONAL_TABLES = ("rounds", "servers")
# The start of text that a spreadsheet would run as a formula. A negative quantity, such as -10dBm, is not one.
_FORMULA = re.compile(r"[=+@\t\r]|-(?![\w.]+$)")


class Study(StudyTables):
    """The runs of a sweep, or a single run. `table` and `overview` give their results."""

    def overview(self) -> list[list[str]]:
        """Returns the table that the commands print: a header, and then a row of text for each case."""
        return overview_table(self)

    def profile_rows(self) -> list[Row]:
        """Returns the `key`, `profile` and `source` of each profile that the runs used."""
        return [profile._asdict() for profile in self.profiles]

    def save(self, folder: Path) -> None:
        """Writes the index, the tables and the report. The runs themselves are saved one by one, as they end."""
        runs = [{"case": run.case, "seed": run.seed, "digest": run.digest} for run in self.runs]
        index = {"format": FORMAT, "name": self.name, "baseline": dict(self.baseline), "runs": runs}
        index["profiles"] = self.profile_rows()
        _write_text(folder / _INDEX, json.dumps(index, indent=1))
        _write_text(folder / "resolved.toml", tomli_w.dumps(self.runs[0].result.scenario))
        for name in RUN_TABLES:
            if name in _OPTIONAL_TABLES and not any(getattr(run.result, name) for run in self.runs):
                # An earlier study in this folder may have had the table.
                (folder / f"{name}.csv").unlink(missing_ok=True)
            else:
                _write_text(folder / f"{name}.csv", _to_csv(self.table(name)))
        if find_spec("matplotlib") and find_spec("scipy"):
            _write_text(folder / "summary.csv", _to_csv(self.table("summary")))
            _write_text(folder / "report.html", render_report(self))
        else:
            logging.getLogger("edgespec").warning(
                "there is no report and no summary.csv without the 'sim' extra; install it for them"
            )


def load(folder: str | Path) -> Study:
    """Loads the study that a run or a sweep saved in `folder`."""
    folder = Path(folder)
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        check_format(folder, index["format"], FORMAT)
        runs = [Run(**run, result=result) for run in index["runs"] if (result := load_result(folder, run["digest"]))]
        if not runs or len(runs) < len(index["runs"]):
            raise ValueError
        profiles = [ProfileSource(**profile) for profile in index.get("profiles", [])]
        return Study(index["name"], runs, dict(index.get("baseline", {})), profiles)
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(f"{folder} has no whole results; run `edgespec sim sweep` with --out {folder} first") from None


def save_result(folder: Path, digest: str, result: Result) -> None:
    _write_text(_result_path(folder, digest), json.dumps(vars(result)))


def load_result(folder: Path, digest: str) -> Result | None:
    """Returns None if the run's file is missing or damaged."""
    try:
        result = Result(**json.loads(_result_path(folder, digest).read_bytes()))
        if "ttft_samples" not in result.summary:
            _add_columns_since_release_1(result)
        return result
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _add_columns_since_release_1(result: Result) -> None:
    """Derives what the figures and the summary need. The stored percentiles stay, with the counts that they rest on."""
    warmup_s = scenario_seconds(result, "warmup")
    end_s = warmup_s + scenario_seconds(result, "duration")
    for reply in result.replies:
        reply["measured"] = reply["asked_s"] >= warmup_s
        reply["waited_s"] = round(end_s - reply["asked_s"], 6) if reply["latency_s"] is None else reply["latency_s"]
    for metric in ("ttft", "latency"):
        ends_s = [reply["asked_s"] + reply[f"{metric}_s"] for reply in result.replies if reply[f"{metric}_s"]]
        result.summary[f"{metric}_samples"] = sum(each > warmup_s for each in ends_s)


def _result_path(folder: Path, digest: str) -> Path:
    return folder / "runs" / f"{digest}.json"


def _to_csv(rows: list[Row]) -> str:
    if not rows:
        return ""
    columns = list(rows[0])
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_escape_formula, columns))
    for row in rows:
        writer.writerow(_escape_formula(row.get(column)) for column in columns)
    return text.getvalue()


def _escape_formula(value: object) -> object:
    """A leading apostrophe makes a spreadsheet show the text, and not run it."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, text.encode(errors="backslashreplace"))
