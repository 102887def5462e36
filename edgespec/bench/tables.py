"""Markdown tables, in the form that the pages under docs/ use."""

from collections.abc import Iterable, Sequence


def markdown_row(values: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, values))} |"


def markdown_header(columns: Sequence[object]) -> str:
    """Returns the line of column titles and the rule below it."""
    titles = "".join(f" {title} |" if title else " |" for title in columns)
    return f"|{titles}\n|{'---|' * len(columns)}"


def print_table(columns: Sequence[object], rows: Iterable[Iterable[object]]) -> None:
    """Prints each row as soon as `rows` yields it, because measuring one can take minutes."""
    print(markdown_header(columns), flush=True)
    for row in rows:
        print(markdown_row(row), flush=True)
