"""The benchmark's runs: a file of JSON lines that grows as they end, and their table."""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from edgespec.config.files import read_text, write_whole
from edgespec.core.errors import UsageError

FORMAT = 1
ALONE = "edgespec, no drafter"
PEER = "llama-server"
PEER_BEST = "llama-server, best drafter setting"
TUNING = "tuning: "


class Case(NamedTuple):
    text: str
    seed: int
    temperature: float
    max_tokens: int


class BenchRun(NamedTuple):
    tokens: int
    tokens_per_s: float
    accepted: int = 0
    uplink_bytes: int = 0
    drafter_busy_s: float = 0.0
    # The most that the server has had resident, or 0 if that is not known.
    memory_bytes: int = 0


class Results:
    """The first line is the set-up. Runs under another one are never mixed in."""

    def __init__(self, path: Path, setup: dict[str, Any]) -> None:
        self.setup = setup
        self.rows: dict[str, dict[tuple[int, float], BenchRun]] = defaultdict(dict)
        self._path = path
        try:
            path.open("a").close()
        except OSError as error:
            raise UsageError(f"cannot save runs in {path}: {error.strerror}; give another file with --out") from None
        lines = [line for line in read_text(path).split("\n") if line.strip()]
        if lines:
            self._load(lines)
            # It may have been cut short, or saved by an editor in another encoding.
            write_whole(path, "".join(f"{line}\n" for line in lines).encode())
        else:
            path.write_text(json.dumps({"format": FORMAT} | setup) + "\n")

    def has(self, row: str, case: Case) -> bool:
        return (case.seed, case.temperature) in self.rows[row]

    def add(self, row: str, case: Case, run: BenchRun) -> None:
        self.rows[row][case.seed, case.temperature] = run
        with self._path.open("a") as file:
            print(
                json.dumps({"row": row, "seed": case.seed, "temperature": case.temperature} | run._asdict()), file=file
            )

    def speeds(self, row: str) -> dict[tuple[int, float], float]:
        """A reply of one token has no speed."""
        return {case: run.tokens_per_s for case, run in self.rows[row].items() if run.tokens_per_s}

    def merit(self, row: str) -> float:
        """The geometric mean, in which long prompts count as much as short ones."""
        return geometric_mean(self.speeds(row).values() or [1e-9])

    def best_setting(self) -> str | None:
        tried = [row for row in self.rows if row.startswith(TUNING)]
        return max(tried, key=self.merit).removeprefix(TUNING) if tried else None

    def _load(self, lines: list[str]) -> None:
        """Drops a last line that a kill cut short."""
        advice = "delete it, or give another file with --out"
        if len(lines) > 1 and not lines[-1].rstrip().endswith("}"):
            lines.pop()
        try:
            saved = dict(json.loads(lines[0]))
            if saved.pop("format") != FORMAT:
                raise UsageError(f"{self._path} is from a later edgespec; upgrade, or give another file with --out")
            for entry in map(json.loads, lines[1:]):
                run = BenchRun._make(BenchRun.__annotations__[name](entry[name]) for name in BenchRun._fields)
                self.rows[str(entry["row"])][entry["seed"], entry["temperature"]] = run
        except (ValueError, LookupError, TypeError, RecursionError):
            raise UsageError(f"{self._path} is not a file of benchmark runs; {advice}") from None
        for name, value in self.setup.items():
            if saved.get(name) != value:
                raise UsageError(f"{self._path} has runs with {name} {saved.get(name)!r}, not {value!r}; {advice}")


def table(results: Results) -> str:
    """In Markdown. A ratio is the median over the cases that both rows ran."""
    peer = max((row for row in (PEER, PEER_BEST) if results.rows.get(row)), key=results.merit, default=None)

    def ratio(row: str, base: str | None) -> str:
        ours, theirs = results.speeds(row), results.speeds(base) if base else {}
        ratios = [ours[case] / theirs[case] for case in ours.keys() & theirs.keys()]
        return f"{np.median(ratios):.2f}x" if ratios else ""

    def per_token(row: str, value: Callable[[BenchRun], float], form: str) -> str:
        runs = results.rows[row].values()
        mean = sum(map(value, runs)) / sum(run.tokens for run in runs)
        return form.format(mean) if mean and row != ALONE else ""

    lines = [
        "| | tokens/s (quartiles) | against llama-server | against no drafter | drafted "
        "| uplink per token | drafter per token | server memory |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for row in [row for row in results.rows if not row.startswith(TUNING) and results.speeds(row)]:
        low, median, high = np.percentile(list(results.speeds(row).values()), [25, 50, 75])
        memory = max(run.memory_bytes for run in results.rows[row].values())
        cells = [
            row,
            f"{median:.1f} ({low:.1f} to {high:.1f})",
            ratio(row, peer),
            ratio(row, ALONE),
            per_token(row, lambda run: run.accepted, "{:.0%}"),
            per_token(row, lambda run: run.uplink_bytes, "{:.0f} B"),
            per_token(row, lambda run: 1e3 * run.drafter_busy_s, "{:.1f} ms"),
            f"{memory / 1e9:.2f} GB" if memory else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    lines.append(f"\nMeasured on {results.setup['cpu']}: medians of {len(results.rows[ALONE])} replies a row.")
    if setting := results.best_setting():
        lines.append(f"llama-server's best drafter setting, found on other prompts: {setting}")
    if peer:
        lines.append(f"Ratios are against its faster one-core row: {peer}.")
    return "\n".join(lines)
