"""The log of the daemon and the app: one JSON object a line, on standard error.

Add keys to a line with `extra={"fields": {...}}`.
"""

import json
import logging
import traceback
from datetime import UTC, datetime
from pathlib import Path


class _JsonFormatter(logging.Formatter):
    """Unless `ascii_only`, printable characters are written as they are, so that grep finds a name such as jörg."""

    def __init__(self, *, ascii_only: bool) -> None:
        super().__init__()
        self._ascii_only = ascii_only

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            # An exception's message may quote a request, so only its type and its place are logged.
            _, error, trace = record.exc_info
            line["error"] = type(error).__name__
            line["trace"] = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in traceback.extract_tb(trace)]
        text = json.dumps(line, ensure_ascii=self._ascii_only)
        return text if text.isprintable() else "".join(map(_escape_unprintable, text))


def _escape_unprintable(character: str) -> str:
    """JSON lets some characters through that control a terminal, end a line, or have no UTF-8."""
    return character if character.isprintable() else json.dumps(character).strip('"')


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    # JSON is UTF-8. On a stream of another encoding, only ASCII is sure to be valid.
    handler.setFormatter(_JsonFormatter(ascii_only=handler.stream.encoding != "utf-8"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("edgespec").setLevel(level.upper())
