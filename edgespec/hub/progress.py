"""Shows the progress of a download, a conversion or an export: a bar on a terminal, and a few lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

# Between its first line and its last, a log gets one at each quarter of the work, but no more often than this.
_MIN_LINE_PERIOD_S = 10.0
_LINE_FORMAT = "{desc}: {percentage:.0f}% of {total_fmt}{unit}"


@contextmanager
def show_progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Callable[[int], object]]:
    """Yields a function that takes the amount of work done so far."""
    is_bytes = unit == "B"
    if sys.stderr.isatty():
        with tqdm(desc=title, initial=done, total=total, unit=unit, unit_scale=is_bytes) as bar:
            yield lambda done: bar.update(done - bar.n)
        return

    last_quarter = -1
    last_line_at = 0.0

    def log_progress(done: int) -> None:
        nonlocal last_quarter, last_line_at
        quarter = 4 * done // max(1, total)
        is_due = last_quarter < 0 or done == total or time.monotonic() >= last_line_at + _MIN_LINE_PERIOD_S
        if quarter > last_quarter and is_due:
            last_quarter = quarter
            last_line_at = time.monotonic()
            line = tqdm.format_meter(
                done, total, 0, prefix=title, unit=unit, unit_scale=is_bytes, bar_format=_LINE_FORMAT
            )
            print(line, file=sys.stderr)

    log_progress(done)
    yield log_progress
