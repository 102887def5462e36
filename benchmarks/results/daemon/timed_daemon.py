"""Runs `edgespec`, and logs the size and the time of each forward pass. The first argument is the log's file."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from edgespec.cli import main
from edgespec.core.interfaces import Batch, ReplyDraft
from edgespec.models.drafter import DecoderServerDrafter
from edgespec.models.target import DecoderTarget


class Pass(NamedTuple):
    model: str
    began_at: float
    seconds: float
    # For each reply in the pass: its rows, and the tokens that it had in the KV cache.
    replies: list[tuple[int, int]]


def read_passes(log: Path, since: float) -> list[Pass]:
    passes = (Pass(*json.loads(line)) for line in log.read_text().splitlines())
    return [each for each in passes if each.began_at >= since]


def _target_replies(batch: Batch) -> list[tuple[int, int]]:
    return [(tree.rows, tree.start) for tree in batch.trees]


def _drafter_replies(drafts: Sequence[ReplyDraft]) -> list[tuple[int, int]]:
    return [
        (draft.unread_tokens + len(draft.batch.paths), len(draft.batch.prefix) - draft.unread_tokens)
        for draft in drafts
    ]


def _log_passes(kind: Any, model: str, describe: Callable[[Any], list[tuple[int, int]]], log: IO[str]) -> None:
    run = kind.run

    def timed_run(self: object, work: object) -> object:
        began_at = time.monotonic()
        result = run(self, work)
        print(json.dumps(Pass(model, began_at, time.monotonic() - began_at, describe(work))), file=log, flush=True)
        return result

    kind.run = timed_run


def run() -> None:
    with Path(sys.argv.pop(1)).open("w") as log:
        _log_passes(DecoderTarget, "target", _target_replies, log)
        _log_passes(DecoderServerDrafter, "drafter", _drafter_replies, log)
        main()
