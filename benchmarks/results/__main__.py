"""Runs the studies of docs/reference/results.md, and puts their tables and plots into it.

A table replaces the one that follows its marker, such as <!-- policies -->. The text around it stays as it is.
"""

import argparse
import re
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.results import budgets, drafting_map, policies, servers, speed
from benchmarks.results.daemon import comparison
from benchmarks.results.studies import Section, Table, Workspace
from edgespec.bench.tables import markdown_header, markdown_row

DOCS = Path(__file__).parents[2] / "docs"
SECTIONS: dict[str, Section] = {
    "policies": policies.compare,
    "breakdown": policies.break_down,
    "radio": budgets.control_radio,
    "trade-off": budgets.trade_off,
    "moves": servers.move_replies,
    "short-first": servers.run_short_first,
    "map": drafting_map.map_drafting,
    "speed": speed.time_simulator,
}
# These sections read a file, which the flag of the same name gives.
SECTIONS_WITH_FILES = {"arrivals": servers.replay_arrivals, "prompts": comparison.compare_with_daemon}


def put_table(page: Path, name: str, table: Table) -> None:
    header, rows = table
    text = "\n".join([f"<!-- {name} -->", "", markdown_header(header), *map(markdown_row, rows)]) + "\n"
    changed, count = re.subn(rf"<!-- {name} -->\n(\n(\|.*\n)+)?", lambda _: text, page.read_text("utf-8"))
    if count != 1:
        raise SystemExit(f"{page} has {count} markers <!-- {name} -->; give it one")
    page.write_text(changed, "utf-8")
    print(text, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.results", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=SECTIONS, help="run these sections, and those whose files are given")
    add("--arrivals", type=Path, metavar="FILE", help="Azure's trace, to run short replies first on real lengths")
    add("--prompts", type=Path, metavar="FILE", help="Spec-Bench's prompts, to compare with a real daemon")
    add("--docs", type=Path, default=DOCS, metavar="DIR", help="the docs to change (default: the repository's)")
    add(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir(), "edgespec-results"),
        metavar="DIR",
        help="keeps the runs and the recordings, so that the command resumes (default: %(default)s)",
    )
    arguments = parser.parse_args()
    sections = [SECTIONS[name] for name in (SECTIONS if arguments.only is None else arguments.only)]
    for flag, section in SECTIONS_WITH_FILES.items():
        if path := getattr(arguments, flag):
            if not path.is_file():
                parser.error(f"there is no file {path}; docs/reference/data.md says where to get it")
            sections.append(partial(section, **{flag: path}))

    arguments.work.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(arguments.work, arguments.docs / "images")
    for section in sections:
        for name, table in section(workspace).items():
            put_table(arguments.docs / "reference/results.md", name, table)


if __name__ == "__main__":
    main()
