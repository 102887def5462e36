"""The device's side of one reply: a state machine with no I/O, clock or model.

Theory of operation
-------------------
The server decodes with the target model and never waits for the device. The device runs ahead of it with a small draft
model, and streams its guesses as hints. A *hint* is one drafted token, with its position, the key of the prefix that it
follows, and the probability that the target picks it there. The server verifies the likeliest hints as extra rows of
its next step, and answers with a *commit*: the drafted tokens that it accepted, and one token of its own.

Both sides sample with the same noise, which depends only on the seed, the position and the token (core/noise.py). So
the device can predict the target's very sample, and a hint is accepted only if it equals that sample. Hints change how
soon the text arrives, and never what it is. A hint that is wrong, late or lost needs no repair.

The guesses live in a draft tree (tree.py). Each pass of the draft model grows it, and each commit prunes it. Three
things limit what is drafted and sent:

- The server's *plan* gives a draft length, and a *floor* on the probability of the path that leads to a hint.
- *Lateness* is the number of steps that the server will have begun before a hint that is sent now arrives. Each of them
  commits at least one token, so only hints that lie deeper than that can be used.
- The uplink has a window of unacknowledged bytes (uplink.py), and a draft model that does not pay rests (effort.py).

All of this is stream mode, the default, which is in stream.py. Lockstep mode, in which the server waits for one draft
a round, is in lockstep.py. `Proposer` does what the two have in common.

How to drive it
---------------
Send what `open` returns. Then repeat: call `begin`, run the draft model on the batch, and call `finish`. When `begin`
returns None, wait for a message. Pass each message to `receive`, also during a pass. Send whatever `receive` and
`finish` return. If the call breaks, retry.py decides what comes next, and `open` then resumes the reply on a new call.
"""

from collections.abc import Sequence
from typing import Protocol

from edgespec.core.errors import EdgespecError
from edgespec.core.interfaces import Candidates, DraftBatch, Lookup
from edgespec.core.messages import Commit, Down, Open, Opened, Plan, Resume, Up
from edgespec.core.sampling import History
from edgespec.drafting.lockstep import LockstepMode
from edgespec.drafting.reply_state import ReplyState
from edgespec.drafting.stats import DeviceStats
from edgespec.drafting.stream import StreamMode
from edgespec.drafting.tree import NODES_PER_PASS
from edgespec.drafting.uplink import Uplink

# How many weights go with each token of a lockstep draft.
DEFAULT_TOP_K = 32
_MIN_STEP_S = 1e-6


class DraftingMode(Protocol):
    """The part of drafting that differs between stream mode and lockstep mode."""

    @property
    def token_bytes(self) -> float:
        """The upload that one drafted token costs."""

    @property
    def is_charged(self) -> bool:
        """Whether the draft model's time counts against its credit just now (see effort.py)."""

    def start(self, opened: Opened) -> None:
        """Begins to draft for a call that the server has opened."""

    def stop(self) -> None:
        """Drops what was drafted, because the call is over."""

    def adopt(self, plan: Plan) -> None:
        """Makes `plan` the one that the reply follows."""

    def advance(self, commit: Commit, opened: Opened) -> None:
        """Moves past a commit, whose tokens are already in the history."""

    def next_batch(self, opened: Opened, now: float) -> DraftBatch | None:
        """Returns the next pass of the draft model, or None if no pass is worth running."""

    def add_candidates(self, batch: DraftBatch, candidates: Sequence[Candidates]) -> None:
        """Takes the result of the last batch, unless it has become useless during the pass."""

    def answer(self, message: Down, now: float) -> list[Up]:
        """Returns the messages to send after one from the server."""

    def flush(self, now: float) -> list[Up]:
        """Returns the drafted tokens that are ready to be sent, as messages."""


class Proposer:
    """Drafts for one reply, over as many calls as it takes.

    `model_context` is the longest prefix that the draft model can hold, or 0 if there is no draft model.
    """

    def __init__(
        self,
        request: Open,
        stats: DeviceStats,
        model_context: int,
        lookup: Lookup | None,
        top_k: int = DEFAULT_TOP_K,
    ) -> None:
        self.state = ReplyState(request, stats, lookup, History(request.sampling, 0, []), model_context)
        self._mode: DraftingMode = (
            StreamMode(self.state) if request.mode == "stream" else LockstepMode(self.state, top_k)
        )
        self._text_bytes = 0
        self._open_sent_at = 0.0
        # The batch that the draft model is running, and when it began.
        self._pass: tuple[DraftBatch, float] | None = None

    @property
    def plan(self) -> Plan:
        return self.state.plan

    @property
    def rtt_s(self) -> float:
        return self.state.uplink.rtt_s

    @property
    def busy_s(self) -> float:
        return self.state.busy_s

    def open(self, now: float) -> Open:
        """Returns the first message of a call. If a server has opened the reply before, it asks to resume."""
        state = self.state
        self._stop_drafting()
        self._open_sent_at = now
        state.committed_at = None
        state.reported_at = now
        request = state.request.copy_unchecked(report=state.report(self._mode.token_bytes, now))
        if not state.opened:
            return request
        committed = tuple(state.history.tokens[state.history.prompt_length :])
        resume = Resume(state.opened.model.fingerprint, committed, self._text_bytes)
        return request.with_token_ids(state.opened.prompt, state.opened.images).copy_unchecked(resume=resume)

    def receive(self, message: Down, now: float) -> list[Up]:
        """Takes a message from the server, and returns those to send."""
        if isinstance(message, Opened):
            self._on_opened(message, now)
        elif not self.state.opened:
            raise EdgespecError("the server did not start with Opened; check that it is an edgespec daemon")
        elif isinstance(message, Plan):
            self._mode.adopt(message)
        elif isinstance(message, Commit):
            self._on_commit(message, self.state.opened, now)
        return self._mode.answer(message, now)

    def begin(self, now: float) -> DraftBatch | None:
        """Returns a batch for the draft model, or None if there is nothing to do until a message comes."""
        if not (self.state.opened and self.state.model_may_draft):
            return None
        batch = self._mode.next_batch(self.state.opened, now)
        if batch:
            self._pass = (batch, now)
        return batch

    def finish(self, candidates: Sequence[Candidates], now: float) -> list[Up]:
        """Takes the result of a pass, and returns the messages to send. A pass that only prefills has no candidates."""
        assert self._pass
        batch, began_at = self._pass
        was_first_pass = not self.state.busy_s
        self._charge_pass(batch, now - began_at, now, prefill_done=bool(candidates))
        if candidates:
            self._mode.add_candidates(batch, candidates)
        messages: list[Up] = []
        # The first pass has measured the draft model's speed, which the server's policy needs.
        if was_first_pass and self.state.plan.draft_length:
            messages.append(self.state.send_report(self._mode.token_bytes, now))
        return messages + self._mode.flush(now)

    def flush(self, now: float) -> list[Up]:
        """Returns what is ready to be sent. `receive` and `finish` do so too, so this is for a pass that never ends."""
        return self._mode.flush(now)

    def attach_model(self, context: int, *, scores_trees: bool, is_mapped: bool) -> None:
        """Lets the reply use a draft model that holds `context` tokens, and may score a whole tree in one pass."""
        self.state.model_context = context
        self.state.model_scores_trees = scores_trees
        self.state.model_is_mapped = is_mapped

    def detach_model(self) -> None:
        """Goes on without the draft model, which is busy, has failed, or does not match the target."""
        self.state.model_context = 0

    def go_offline(self) -> None:
        """Leaves the reply to the draft model, because no server has answered."""
        self.state.opened = None
        self.state.alone = True

    def _on_opened(self, opened: Opened, now: float) -> None:
        state = self.state
        if not state.opened:
            state.history = History(state.request.sampling, len(opened.prompt), list(opened.prompt))
        state.opened = opened
        state.alone = opened.plan.alone
        if state.alone:
            return
        state.step_s = max(_MIN_STEP_S, opened.step_s)
        state.uplink = Uplink(rtt_s=now - self._open_sent_at)
        self._mode.adopt(opened.plan)
        self._mode.start(opened)

    def _on_commit(self, commit: Commit, opened: Opened, now: float) -> None:
        state = self.state
        if commit.position != len(state.history.tokens):
            raise EdgespecError(
                f"the server sent position {commit.position} after {len(state.history.tokens) - 1}; report this fault"
            )
        # A call's first step also prefills the prompt, so its time says nothing about the next step.
        if state.committed_at is not None:
            state.step_s = max(_MIN_STEP_S, state.step_s + 0.25 * (commit.step_s - state.step_s))
        state.committed_at = now
        # What the server's own draft model or a grammar got right says nothing for the device's drafters.
        by_server = commit.sources.count("server_model") + commit.sources.count("server_grammar")
        # A model of another family often adds nothing to the server's lookup, whose hits must not keep it running.
        if state.model_is_mapped:
            by_server += commit.sources.count("server_lookup")
        state.stats.effort.earn(commit.accepted - by_server, state.step_s, now)
        state.uplink.acknowledge(commit, now)
        state.history.tokens += commit.tokens
        self._text_bytes += len(commit.text.encode())
        self._mode.advance(commit, opened)
        if commit.finish_reason:
            self._stop_drafting()

    def _charge_pass(self, batch: DraftBatch, seconds: float, now: float, *, prefill_done: bool) -> None:
        state = self.state
        state.count_pass(seconds, now)
        # Only a pass of a few rows measures the draft model's speed. One that catches up after a rest would make the
        # model look slow, and so would make the rest last.
        was_up_to_date = prefill_done and len(batch.prefix) - state.prefilled_tokens <= NODES_PER_PASS
        few_rows = was_up_to_date or batch.prefill_rows <= NODES_PER_PASS
        state.stats.effort.spend(seconds, state.step_s, timed=few_rows, charged=self._mode.is_charged)
        state.prefilled_tokens = len(batch.prefix) if prefill_done else 0

    def _stop_drafting(self) -> None:
        self._mode.stop()
        self.state.plan = Plan(0)
