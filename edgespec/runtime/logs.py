"""The log of the daemon and the app: one JSON object a line, on standard error.

Add keys to a line with `extra={"fields": {...}}`.
"""

import json
import logging
import traceback
from datetime import UTC, datetime
from pathlib import Path


class _JsonFormatter(logging.Formatter):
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
        return json.dumps(line)


def log_as_json(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("edgespec").setLevel(level.upper())
