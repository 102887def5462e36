"""Runs the studies of docs/reference/results.md, and puts their tables and plots into it.

A table replaces the one that follows its marker, such as <!-- policies -->. The text around it stays as it is.
"""

import argparse
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.results import budgets, drafting_map, policies, servers, speed
from benchmarks.results.daemon import comparison, setups
from benchmarks.results.studies import Section, Table, Workspace
from edgespec.bench.tables import markdown_header, markdown_row
from edgespec.core.errors import EdgespecError, UsageError

DOCS = Path(__file__).parents[2] / "docs"
PAGE = "reference/results.md"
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


def put_table(page: Path, name: str, table: Table) -> None:
    header, rows = table
    text = "\n".join([f"<!-- {name} -->", "", markdown_header(header), *map(markdown_row, rows)]) + "\n"
    changed, count = re.subn(rf"<!-- {name} -->\n(\n(\|.*\n)+)?", lambda _: text, page.read_text("utf-8"))
    if count != 1:
        raise UsageError(f"{page} has {count} markers <!-- {name} -->; give it one")
    page.write_text(changed, "utf-8")
    print(text, flush=True)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.results", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="*", choices=SECTIONS, help="run only these sections, and those whose files are given")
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
    return parser


def choose_sections(arguments: argparse.Namespace) -> list[Section]:
    """Reads the user's files now, so that a mistake in one is reported before an hour of work."""
    sections = [SECTIONS[name] for name in (SECTIONS if arguments.only is None else arguments.only)]
    if arguments.arrivals:
        servers.check_arrivals(arguments.arrivals)
        sections.append(partial(servers.replay_arrivals, arrivals=arguments.arrivals))
    if arguments.prompts:
        sections.append(partial(comparison.compare_with_daemon, texts=setups.read_texts(arguments.prompts)))
    if not sections:
        raise UsageError("there is nothing to run; name a section after --only, or give --arrivals or --prompts")
    return sections


def redraw(arguments: argparse.Namespace) -> None:
    page = arguments.docs / PAGE
    if not page.is_file():
        raise UsageError(f"there is no file {page}; give --docs a copy of the repository's docs folder")
    sections = choose_sections(arguments)
    arguments.work.mkdir(parents=True, exist_ok=True)
    workspace = Workspace(arguments.work, arguments.docs / "images")
    for section in sections:
        for name, table in section(workspace).items():
            put_table(page, name, table)


def main() -> None:
    try:
        redraw(make_parser().parse_args())
    except (EdgespecError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("stopped; run the same command to resume")


if __name__ == "__main__":
    main()
