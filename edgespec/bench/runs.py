"""The results of `edgespec bench`: the file in which its runs are saved, and the table that sums them up.

The file holds JSON lines. The first describes the set-up, and each later one is one timed reply. A line is appended as
soon as its reply ends, so a benchmark that was interrupted can resume.
"""

import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from edgespec.bench.tables import markdown_header, markdown_row
from edgespec.config.files import read_text, write_whole
from edgespec.core.errors import UsageError

FORMAT = 1
# The names of rows, which the file stores too.
NO_DRAFTER = "edgespec, no drafter"
PEER = "llama-server"
PEER_BEST = "llama-server, best drafter setting"
# The prefix of the rows that try one of llama-server's settings. The table leaves them out.
TUNING = "tuning: "

_COLUMNS = (
    "",
    "tokens/s (quartiles)",
    "against llama-server",
    "against no drafter",
    "drafted",
    "uplink per token",
    "drafter per token",
    "server memory",
)

# A case's seed and temperature, which identify it within one set-up.
CaseKey = tuple[int, float]


class Case(NamedTuple):
    """One request. The saved set-up has a hash of the cases' `repr`, so these names are part of the file's format."""

    text: str
    seed: int
    temperature: float
    max_tokens: int


class BenchRun(NamedTuple):
    """One timed reply. The fields are the keys of its line in the file."""

    tokens: int
    tokens_per_s: float
    accepted: int = 0
    uplink_bytes: int = 0
    drafter_busy_s: float = 0.0
    # The server's peak resident size, or 0 if that is not known.
    memory_bytes: int = 0


class Results:
    """The runs in the file at `path`, by row and case. A file that was made with another `setup` is refused.

    Only edgespec's version may differ, since it changes with every commit. The table then says so.
    """

    def __init__(self, path: Path, setup: dict[str, Any]) -> None:
        self.setup = setup
        self.rows: dict[str, dict[CaseKey, BenchRun]] = defaultdict(dict)
        # The versions of edgespec that made the runs.
        self.versions: set[str] = set()
        self._path = path
        try:
            path.open("a").close()
        except OSError as error:
            raise UsageError(f"cannot save runs in {path}: {error.strerror}; give another file with --out") from None
        lines = [line for line in read_text(path).split("\n") if line.strip()]
        if not lines:
            path.write_text(json.dumps({"format": FORMAT} | setup) + "\n")
            return
        if len(lines) > 1 and not lines[-1].rstrip().endswith("}"):
            lines.pop()  # The benchmark was killed while it wrote this line.
        self._load(lines)
        # Appending needs a file that ends in a whole line and is UTF-8, which an editor may have changed.
        write_whole(path, "".join(f"{line}\n" for line in lines).encode())

    def has(self, row: str, case: Case) -> bool:
        return (case.seed, case.temperature) in self.rows[row]

    def add(self, row: str, case: Case, run: BenchRun) -> None:
        self.rows[row][case.seed, case.temperature] = run
        entry = {"row": row, "seed": case.seed, "temperature": case.temperature} | run._asdict()
        if version := self.setup.get("version"):
            entry["version"] = version
            self.versions.add(version)
        with self._path.open("a") as file:
            print(json.dumps(entry), file=file)

    def speeds(self, row: str) -> dict[CaseKey, float]:
        """Returns the row's tokens per second by case. It leaves out replies of one token, which have no speed."""
        return {case: run.tokens_per_s for case, run in self.rows[row].items() if run.tokens_per_s}

    def mean_speed(self, row: str) -> float:
        """Returns the geometric mean, in which slow cases with long prompts count as much as quick ones."""
        return geometric_mean(self.speeds(row).values() or [1e-9])

    def best_setting(self) -> str | None:
        """Returns the flags with which llama-server was fastest in tuning, or None if it was not tuned."""
        tuning_rows = [row for row in self.rows if row.startswith(TUNING)]
        if not tuning_rows:
            return None
        return max(tuning_rows, key=self.mean_speed).removeprefix(TUNING)

    def _load(self, lines: list[str]) -> None:
        advice = "delete it, or give another file with --out"
        field_types = BenchRun.__annotations__
        try:
            saved_setup = dict(json.loads(lines[0]))
            if saved_setup.pop("format") != FORMAT:
                raise UsageError(f"{self._path} is from a later edgespec; upgrade, or give another file with --out")
            for entry in map(json.loads, lines[1:]):
                run = BenchRun._make(field_types[name](entry[name]) for name in BenchRun._fields)
                self.rows[str(entry["row"])][entry["seed"], entry["temperature"]] = run
                # Release 1 wrote its version only in the first line.
                if version := entry.get("version", saved_setup.get("version")):
                    self.versions.add(str(version))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise UsageError(f"{self._path} is not a file of benchmark runs; {advice}") from None
        for name, value in self.setup.items():
            saved = saved_setup.get(name)
            if saved != value and name != "version":
                raise UsageError(f"{self._path} has runs with {name} {saved!r}, not {value!r}; {advice}")


def table(results: Results) -> str:
    """Returns the results as a Markdown table, with notes on how to read it."""
    peer_rows = [row for row in (PEER, PEER_BEST) if results.rows.get(row)]
    fastest_peer = max(peer_rows, key=results.mean_speed, default=None)
    rows = [row for row in results.rows if not row.startswith(TUNING) and results.speeds(row)]

    lines = [markdown_header(_COLUMNS)]
    lines += [markdown_row(_row_values(results, row, fastest_peer)) for row in rows]
    lines.append(f"\nMeasured on {results.setup['cpu']}: medians of {len(results.rows[NO_DRAFTER])} replies a row.")
    if results.versions - {results.setup.get("version")}:
        versions = " and ".join(sorted(results.versions))
        lines.append(
            f"The runs are from edgespec {versions}. To measure only this version, give a new file with --out."
        )
    if setting := results.best_setting():
        lines.append(f"llama-server's best drafter setting, found on other prompts: {setting}")
    if fastest_peer:
        lines.append(f"Ratios are against its faster one-core row: {fastest_peer}.")
    return "\n".join(lines)


def _row_values(results: Results, row: str, fastest_peer: str | None) -> list[str]:
    runs = results.rows[row].values()
    tokens = sum(run.tokens for run in runs)

    def per_token(total: float, template: str) -> str:
        return template.format(total / tokens) if total and row != NO_DRAFTER else ""

    low, median, high = np.percentile(list(results.speeds(row).values()), [25, 50, 75])
    memory_bytes = max(run.memory_bytes for run in runs)
    return [
        row,
        f"{median:.1f} ({low:.1f} to {high:.1f})",
        _speedup(results, row, fastest_peer) if fastest_peer else "",
        _speedup(results, row, NO_DRAFTER),
        per_token(sum(run.accepted for run in runs), "{:.0%}"),
        per_token(sum(run.uplink_bytes for run in runs), "{:.0f} B"),
        per_token(sum(1e3 * run.drafter_busy_s for run in runs), "{:.1f} ms"),
        f"{memory_bytes / 1e9:.2f} GB" if memory_bytes else "",
    ]


def _speedup(results: Results, row: str, baseline: str) -> str:
    """Returns the median ratio of two rows' speeds, over the cases that both of them ran."""
    speeds = results.speeds(row)
    baseline_speeds = results.speeds(baseline)
    ratios = [speeds[case] / baseline_speeds[case] for case in speeds.keys() & baseline_speeds.keys()]
    return f"{np.median(ratios):.2f}x" if ratios else ""
