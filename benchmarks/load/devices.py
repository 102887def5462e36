"""A device's side of one reply. It replays a script's hints ahead of the commits, and checks every committed token."""

import asyncio
import os
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace

from benchmarks.load.http2 import Http2Call, Http2Connection
from benchmarks.load.synthetic import MODEL, PROMPT_TOKENS, HintScript
from edgespec.core.messages import Open, Report, Resume
from edgespec.core.prompt import TokensPrompt
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb

# A device sends the hints for this many positions past the last commit, which is about four steps.
LEAD_TOKENS = 8
REPORT_PERIOD_S = 0.5
# A call that lasts longer than this counts as hung.
HUNG_S = 60
_REPORT = Report(rtt_s=0.02, has_model=True, pass_s=0.006, acceptance=0.6, token_bits=72)
_ENCODED_REPORT = codec.encode_up(_REPORT).SerializeToString()


@dataclass
class Tally:
    """Totals over all replies."""

    # The keys are tokens, accepted (tokens), commits, wrong (commits), and hints (those that the daemon has read).
    counts: Counter[str] = field(default_factory=Counter)
    # The number of calls that ended in each way.
    outcomes: Counter[str] = field(default_factory=Counter)
    # The longest time to a first token.
    longest_wait_s: float = 0.0


class ReplayedReply:
    """One call, which starts at once. It opens a new reply, or continues that of the call which it `resumes`."""

    def __init__(
        self, connection: Http2Connection, script: HintScript, tally: Tally, resumes: "ReplayedReply | None" = None
    ) -> None:
        self.script = script
        self._tally = tally
        self._committed = resumes._committed if resumes else 0
        self._text_bytes = resumes._text_bytes if resumes else 0
        if resumes:
            resume = Resume(MODEL.fingerprint, tuple(script.tokens[: self._committed]), self._text_bytes)
            self._request = replace(resumes._request, resume=resume)
        else:
            self._request = Open(
                TokensPrompt(script.prompt),
                max_tokens=len(script.tokens),
                credential=connection.device_name.encode(),
                reply_id=os.urandom(16),
                report=_REPORT,
            )
        self._began_at = time.monotonic()
        self._reported_at = self._began_at
        # Whether the server's latest plan asks for hints.
        self._drafting = False
        # The index of the script's first message that has been neither sent nor skipped.
        self._next_message = 0
        # Item n is the number of hints in the first n messages that were sent.
        self._cumulative_hints = [0]
        self._acknowledged_messages = 0
        self.call = Http2Call(connection, self._receive)
        self.call.send(codec.encode_up(self._request).SerializeToString())

    async def outcome(self) -> str:
        """Waits for the call to end. Returns its gRPC status, or a more exact word for what happened."""
        try:
            status, retry_after_s = await asyncio.wait_for(self.call.ended, HUNG_S)
        except TimeoutError:
            status = "HUNG"
        else:
            if status == "OK" and self._committed != len(self.script.tokens):
                status = "CUT_SHORT"
            elif status == "RESOURCE_EXHAUSTED" and retry_after_s:
                status = "RETRY_AFTER"
        self._tally.outcomes[status] += 1
        return status

    def _receive(self, data: bytes) -> None:
        down = pb.Down.FromString(data)
        match down.WhichOneof("kind"):
            case "commit":
                self._check_commit(down.commit)
                self._count_acknowledged_hints(down.commit)
                self._report_if_due()
            case "plan":
                self._drafting = down.plan.draft_length > 0
            case "opened":
                self._drafting = down.opened.plan.draft_length > 0
        if self._drafting:
            self._send_hints()

    def _check_commit(self, commit: pb.Commit) -> None:
        tally = self._tally
        tokens = list(commit.tokens)
        expected = self.script.tokens[self._committed : self._committed + len(tokens)]
        if commit.position != PROMPT_TOKENS + self._committed or tokens != expected:
            tally.counts["wrong"] += 1
        if not self._committed:
            tally.longest_wait_s = max(tally.longest_wait_s, time.monotonic() - self._began_at)
        tally.counts["commits"] += 1
        tally.counts["tokens"] += len(tokens)
        tally.counts["accepted"] += commit.accepted
        self._committed += len(tokens)
        self._text_bytes += len(commit.text)

    def _count_acknowledged_hints(self, commit: pb.Commit) -> None:
        hints = self._cumulative_hints
        acknowledged = min(commit.received, len(hints) - 1)
        self._tally.counts["hints"] += hints[acknowledged] - hints[self._acknowledged_messages]
        self._acknowledged_messages = acknowledged

    def _report_if_due(self) -> None:
        now = time.monotonic()
        if now >= self._reported_at + REPORT_PERIOD_S:
            self._reported_at = now
            self._send(_ENCODED_REPORT, hint_count=0)

    def _send_hints(self) -> None:
        """Sends the messages that are within the lead. Those that a commit has overtaken are skipped."""
        messages = self.script.messages
        position = PROMPT_TOKENS + self._committed
        # A tuple of one position sorts before every message at that position.
        start = max(self._next_message, bisect_left(messages, (position,)))
        self._next_message = bisect_left(messages, (position + LEAD_TOKENS,))
        for message in messages[start : self._next_message]:
            self._send(message.data, message.hint_count)

    def _send(self, data: bytes, hint_count: int) -> None:
        self._cumulative_hints.append(self._cumulative_hints[-1] + hint_count)
        self.call.send(data)
