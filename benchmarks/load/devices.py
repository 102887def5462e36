"""A device's side of one reply: it replays a script's hints ahead of the commits, and checks every token."""

import asyncio
import os
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace

from benchmarks.load.http2 import Call
from benchmarks.load.synthetic import MODEL, PROMPT_TOKENS
from edgespec.core.messages import Open, Report, Resume
from edgespec.core.prompt import TokensPrompt
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb

# How many positions past the last commit a device has hinted: about four steps.
LEAD = 8
REPORT_PERIOD_S = 0.5
HANG_S = 60
_REPORT = Report(rtt_s=0.02, has_model=True, pass_s=0.006, acceptance=0.6, token_bits=72)
_ENCODED_REPORT = codec.encode_up(_REPORT).SerializeToString()


@dataclass
class Tally:
    """`counts` has tokens, accepted, commits, hints (those that the daemon has read) and wrong (commits)."""

    counts: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)
    longest_wait_s: float = 0.0


class Reply:
    """It continues the reply of `earlier`, if that is given."""

    def __init__(self, connection, script, tally, earlier=None):
        self.script, self.tally = script, tally
        self.tokens, self.text_bytes = (earlier.tokens, earlier.text_bytes) if earlier else (0, 0)
        self.request = Open(
            TokensPrompt(script.prompt),
            max_tokens=len(script.tokens),
            credential=connection.name.encode(),
            reply_id=os.urandom(16),
            report=_REPORT,
        )
        if earlier:
            resume = Resume(MODEL.fingerprint, tuple(script.tokens[: self.tokens]), self.text_bytes)
            self.request = replace(earlier.request, resume=resume)
        self._began_at = self._reported_at = time.monotonic()
        self._drafting = False
        self._next = 0
        # The hints in the first so many messages, for each count of them, and how many the daemon has read.
        self._hints, self._received = [0], 0
        self.call = Call(connection, self._receive)
        self.call.send(codec.encode_up(self.request).SerializeToString())

    async def outcome(self):
        try:
            status, retry_after_s = await asyncio.wait_for(self.call.ended, HANG_S)
        except TimeoutError:
            status, retry_after_s = "HUNG", 0
        if status == "OK" and self.tokens != len(self.script.tokens):
            status = "CUT_SHORT"
        if status == "RESOURCE_EXHAUSTED" and retry_after_s:
            status = "RETRY_AFTER"
        self.tally.outcomes[status] += 1
        return status

    def _receive(self, data):
        down = pb.Down.FromString(data)
        match down.WhichOneof("kind"):
            case "commit":
                self._check(down.commit)
            case "plan":
                self._drafting = down.plan.draft_length > 0
            case "opened":
                self._drafting = down.opened.plan.draft_length > 0
        if self._drafting:
            self._hint()

    def _check(self, commit):
        counts, now, tokens = self.tally.counts, time.monotonic(), list(commit.tokens)
        expected = PROMPT_TOKENS + self.tokens, self.script.tokens[self.tokens : self.tokens + len(tokens)]
        counts["wrong"] += (commit.position, tokens) != expected
        counts["commits"] += 1
        if not self.tokens:
            self.tally.longest_wait_s = max(self.tally.longest_wait_s, now - self._began_at)
        counts["tokens"] += len(tokens)
        counts["accepted"] += commit.accepted
        self.tokens, self.text_bytes = self.tokens + len(tokens), self.text_bytes + len(commit.text)
        received = min(commit.received, len(self._hints) - 1)
        counts["hints"] += self._hints[received] - self._hints[self._received]
        self._received = received
        if now >= self._reported_at + REPORT_PERIOD_S:
            self._reported_at = now
            self._send(_ENCODED_REPORT, 0)

    def _hint(self):
        messages, position = self.script.messages, PROMPT_TOKENS + self.tokens
        start, self._next = (
            max(self._next, bisect_left(messages, (position,))),
            bisect_left(messages, (position + LEAD,)),
        )
        for _, hints, message in messages[start : self._next]:
            self._send(message, hints)

    def _send(self, message, hints):
        self._hints.append(self._hints[-1] + hints)
        self.call.send(message)
