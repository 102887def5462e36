"""The doctor's output: one line for each check, with its verdict, its topic and what was found."""

import logging


class Checklist(logging.Handler):
    """Prints each line at once, and counts the failures. As a log handler, it turns every record into a failure."""

    def __init__(self) -> None:
        super().__init__()
        self.failures = 0

    def ok(self, topic: str, text: str) -> None:
        _print_line("ok", topic, text)

    def note(self, topic: str, text: str) -> None:
        """Reports something that is missing or could be better, and that does not stop edgespec from working."""
        _print_line("-", topic, text)

    def fail(self, topic: str, text: str) -> None:
        self.failures += 1
        _print_line("FAIL", topic, text)

    def next_step(self, text: str) -> None:
        _print_line("", "next", text)

    def emit(self, record: logging.LogRecord) -> None:
        self.fail("warning", record.getMessage())


def _print_line(verdict: str, topic: str, text: str) -> None:
    print(f"{verdict:5}{topic:12}{text}", flush=True)
