"""A share of the seeded fault runs, and proof that they can fail."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from edgespec.core.cost import CostCurve
from edgespec.drafting import retry
from edgespec.models.target import DecoderTarget
from edgespec.verifier.kv_cache import KVCacheManager
from edgespec.verifier.reply import ServerReply
from tests.fakes import request
from tests.faults.run import VOCABULARY, Run, prepare

SEEDS = 120
WIDE_CURVE = CostCurve({1: 0.02, 128: 0.3})


def test_every_reply_is_plain_decodings_or_ends_in_a_stated_error_and_nothing_leaks():
    counts = sum((prepare(seed).finish() for seed in range(SEEDS)), Counter())
    # Each of these must occur, or the runs have become too gentle to show anything.
    faults = "cut", "fall_silent", "stall", "mislead", "misbehave", "cancel", "restart"
    assert all(counts[f"fault: {name}"] for name in faults)
    assert all(counts[f"server: {name}"] for name in ("preempted", "reused", "accepted", "passes"))
    endings = "whole: stop", "whole: length", "whole: offline", "refused: full", "gave up", "cancelled"
    assert all(counts[name] for name in endings)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_ten_thousand_seeds():
    assert subprocess.run([sys.executable, "-m", "tests.faults", "10000"]).returncode == 0


def test_fifty_replies_that_resume_at_once_on_a_small_server_all_finish():
    run = Run(
        0,
        vocabulary=VOCABULARY,
        cache_tokens=4096,
        sequences=64,
        max_rollback_tokens=None,
        curve=WIDE_CURVE,
        admission_limits=(64, 64),
        allows_offline=False,
    )
    for index in range(50):
        run.add(request(index, [1, 2, index % 15], 20, credential=b"one", reply_id=bytes([index])), 0)
    while not all(reply.record and reply.record.commits for reply in run.replies):
        run.clock.run(run.clock.now + 0.1)
    assert all(reply.phone.device for reply in run.replies)
    run.cache_tokens = 128
    run.sequences = 4
    run.admission_limits = (8, 64)
    run.restart()
    assert run.finish()["whole: length"] == 50
    assert run.daemon.verifier.counts.tokens > 50 * 10


def forget_to_trim(patch):
    release = KVCacheManager.release

    def planted(self, slot):
        release(self, slot)
        self._trims.pop(slot.id, None)

    patch(KVCacheManager, "release", planted)


def lose_a_sequence_id(patch):
    keep = DecoderTarget._keep

    def planted(self, slot, leaves, ends, node):
        keep(self, slot, leaves, ends, node)
        del self._free[len(self._free) - (len(leaves[0]) > 1) :]

    patch(DecoderTarget, "_keep", planted)


def keep_the_wrong_branch(patch):
    keep = DecoderTarget._keep

    def planted(self, slot, leaves, ends, node):
        keep(self, slot, leaves, ends, ends.index(ends[node]))

    patch(DecoderTarget, "_keep", planted)


def repeat_text_after_a_resume(patch):
    replay = ServerReply._replay
    patch(ServerReply, "_replay", lambda self, tokens, text_bytes: replay(self, tokens, 0))


def never_move_on(patch):
    decide = retry.Retry.decide
    patch(retry.Retry, "decide", lambda *arguments: replace(decide(*arguments), move_on=False))


def forget_that_the_reply_has_begun(patch):
    patch(retry.Retry, "on_commit", lambda self: None)


def give_up_on_a_stopping_server(patch):
    patch(retry, "_RESUMABLE_STATUSES", ("DEADLINE_EXCEEDED",))


def first_failure():
    for seed in range(SEEDS):
        run = prepare(seed)
        try:
            run.finish()
        except (AssertionError, IndexError) as error:
            return seed, run.clock.now, repr(error)


@pytest.mark.parametrize(
    "plant",
    [
        forget_to_trim,
        lose_a_sequence_id,
        keep_the_wrong_branch,
        repeat_text_after_a_resume,
        never_move_on,
        forget_that_the_reply_has_begun,
        give_up_on_a_stopping_server,
    ],
)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    plant(monkeypatch.setattr)
    assert first_failure()


def test_a_seed_replays_exactly_in_another_process():
    script = """
from tests.faults.run import prepare
for seed in range(5):
    run = prepare(seed)
    run.finish()
    print([reply.record for reply in run.replies], [daemon.batches for daemon in run.daemons])
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": salt})
        for salt in "12"
    )
    assert b"Commit(" in first
    assert first == second
