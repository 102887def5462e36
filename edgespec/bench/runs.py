"""The file in which `edgespec bench` saves its runs.

The file holds JSON lines. The first describes the set-up, and each later one is one timed reply. A line is appended as
soon as its reply ends, so a benchmark that was interrupted can resume.
"""

import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from edgespec.bench.peer_settings import LLAMA_SERVER
from edgespec.config.files import read_text, write_whole
from edgespec.core.errors import UsageError

FORMAT = 1
# A row's name is its server's, then ALL_CORES if it had them, and then its setting or client. The file stores it.
ALL_CORES = "all cores"
BEST = "best drafter setting"
PLAIN_CLIENT = "plain HTTP client"
# The rows that try one of a peer's settings start with this. The table leaves them out.
TUNING = "tuning"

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


def row_name(server: str, *, all_cores: bool) -> str:
    return f"{server}, {ALL_CORES}" if all_cores else server


def tuning_prefix(peer_row: str) -> str:
    """Returns what comes before a setting's label in its row's name. Release 1 tuned only llama-server on one core."""
    return f"{TUNING}: " if peer_row == LLAMA_SERVER.name else f"{TUNING} {peer_row}: "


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
        return (case.seed, case.temperature) in self.rows.get(row, {})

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
        return {case: run.tokens_per_s for case, run in self.rows.get(row, {}).items() if run.tokens_per_s}

    def mean_speed(self, row: str) -> float:
        """Returns the geometric mean, in which slow cases with long prompts count as much as quick ones."""
        return geometric_mean(self.speeds(row).values() or [1e-9])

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
