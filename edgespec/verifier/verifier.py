"""The verifier: the server's half of speculative decoding, as a state machine with no I/O, clock or model.

Theory of operation
-------------------

The verifier serves many replies from one target model by continuous batching. Its shell (the daemon, or the simulator)
runs this loop, and calls `receive` whenever a message arrives, even between `begin` and `finish`:

    while drafts := verifier.begin_pass(now):   # only on a server that has a draft model
        verifier.finish_pass(drafter.run(drafts), now)
    batch = verifier.begin(now)                 # schedule
    results = target.run(batch)                 # one forward pass of the target model, called a step
    outgoing = verifier.finish(results, now)    # accept or reject drafted tokens, and commit

The daemon also sends what `queue_updates` and `expire` return. When there is no batch, it sleeps until `wake_at`.
Between steps it encodes a slice of any `image_to_encode`.

`begin` first manages the KV cache. It frees the slots of finished replies, preempts while the cache is overfull, and
admits waiting replies, in orders that are fair between devices (fair_share.py). Then it fills the batch
(step_builder.py). A *row* is one token in the batch. Each decoding reply gets a row for its last token. More rows go to
*hints*: drafted tokens that came from the device, from the server's prompt lookup, or from the passes of the server's
draft model (draft_passes.py). Chunks of prompts take the rest. A step that no reply wants goes to a
prefill-only request, if there is one (idle_prefill.py).

The hints that got rows form a tree under the reply's last token. `finish` walks down that tree (reply.py). At each
node it samples the target's next token. If a child holds that token, the hint is accepted and the walk goes on, since
the child's logits have been computed already. Otherwise the walk ends. All tokens sampled on the way are the *commit*.

Three properties follow, and every change must keep them:

- The verifier never waits. A reply whose hints are late, wrong or absent still gets one token from every step.
- Hints never change the text. Every committed token was sampled from the target, with noise that depends only on the
  seed and the position. A hint only decides whether the next logits are ready in this step or in the next.
- One reply cannot stop the others. If sampling or verifying it raises, it alone ends. If its grammar's mask or its
  image is not ready, it sits steps out.

All of this is stream mode, the default. Lockstep mode, in which a reply waits for one draft each round, is in
lockstep.py, and its lossy rules are in lossy.py.
"""

import hmac
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.cost import CostCurve, Overrun, Slowdown
from edgespec.core.errors import Refusal
from edgespec.core.images import HeldImage
from edgespec.core.interfaces import Batch, Candidates, Grammar, GrammarFactory, ReplyDraft, TokenTree, TreeResult
from edgespec.core.messages import (
    LOSSY_RULES,
    Cancel,
    Commit,
    Down,
    ModelInfo,
    Open,
    Opened,
    Plan,
    Prefilled,
    Source,
    Up,
)
from edgespec.verifier.admission import Admission
from edgespec.verifier.draft_passes import DraftPasses
from edgespec.verifier.fair_share import admission_order, preemption_order
from edgespec.verifier.idle_prefill import IdlePrefill
from edgespec.verifier.kv_cache import KVCacheManager, PrefixKey
from edgespec.verifier.lockstep import LockstepReply, LockstepRounds
from edgespec.verifier.lossy import Head, LossyRules
from edgespec.verifier.planner import Planner
from edgespec.verifier.reply import ServerReply, TargetInfo, Verdict, failure_refusal
from edgespec.verifier.status import WAITING, ReplyStatus
from edgespec.verifier.step_builder import StepBuilder

# A message for the shell to send, with the id of its reply. A Refusal also ends the call.
Outgoing = tuple[int, Down | Refusal]

_AWAITING_STEP = (ReplyStatus.NEW, ReplyStatus.PREFILLING, ReplyStatus.DRAFT_READY)


@dataclass
class Counts:
    """The verifier's figures for metrics. The first three are as of the last step's start, and the rest are totals."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    prompt_tokens: int = 0
    tokens: int = 0
    # The trees that held any drafted tokens, and the tokens that they held.
    drafts: int = 0
    drafted: int = 0
    accepted: int = 0
    accepted_by_source: Counter[Source] = field(default_factory=Counter)
    relaxed: int = 0
    # The passes of the server's draft model, and the time that they took.
    passes: int = 0
    pass_seconds: float = 0.0
    # The tokens that were looked for in the prefix cache, and those that were found.
    looked_up: int = 0
    reused: int = 0
    preempted: int = 0


def _refuse_grammar(_: Open) -> Grammar:
    raise Refusal("this server has no feature 'json' or 'tools'; do without", "UNIMPLEMENTED")


class Verifier:
    """Serves replies, each under an integer id that the shell chooses for its call.

    That id is not `Open.reply_id`, which the device chooses, and which stays the same when a reply resumes.

    The KV cache holds `cache_tokens` tokens in up to `sequences` sequences. `max_rollback_tokens` is None for a
    transformer, which can roll back any number. `lossy` allows the lossy lockstep rules, and two of them need a `head`.
    The server drafts by prompt `lookup`, and with a draft model if that has a `draft_curve`.
    """

    def __init__(
        self,
        model: ModelInfo,
        vocabulary: Vocabulary,
        curve: CostCurve,
        planner: Planner,
        *,
        cache_tokens: int,
        sequences: int,
        grammars: GrammarFactory = _refuse_grammar,
        max_rollback_tokens: int | None = None,
        admission: Admission | None = None,
        lossy: bool = False,
        head: Head | None = None,
        lookup: bool = True,
        draft_curve: CostCurve | None = None,
    ) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.counts = Counts()
        self.planner = planner
        # Given a new reply and the time, returns its place in the order of admission. Equals go in order of arrival.
        self.due_at: Callable[[ServerReply, float], float] = lambda reply, now: 0.0
        # Hears each reply that has run to its end.
        self.on_finish: Callable[[ServerReply], None] = lambda reply: None
        self._draft_passes = DraftPasses(draft_curve, model.vocabulary_size) if draft_curve else None
        draft_record = self._draft_passes.record if self._draft_passes else None
        self._target = TargetInfo(model, vocabulary, grammars, max_rollback_tokens, lookup, draft_record)
        self._curve = curve
        self._admission = admission or Admission()
        self._kv_cache = KVCacheManager(
            cache_tokens, sequences, max_running=curve.max_rows // 2, can_roll_back=max_rollback_tokens is None
        )
        self._idle_prefill = IdlePrefill(curve, self._kv_cache)
        self._rounds = LockstepRounds()
        self._lossy_rules = LossyRules(lossy, head)
        # All unfinished replies, in order of arrival.
        self._replies: dict[int, ServerReply] = {}
        # The replies that hold a slot, in order of admission. A finished one stays until the next step begins.
        self._running: dict[int, ServerReply] = {}
        self._tickets = count()
        # The step in flight, between `begin` and `finish`.
        self._step: dict[int, TokenTree] = {}
        self._step_began_at = 0.0
        # When the pass in flight began, and the time of all passes since the last step.
        self._pass_began_at = 0.0
        self._drafting_s = 0.0
        # This times the steps with no prefill, from one `begin` to the next, so it includes the draft model's passes.
        # The more they overrun, the cheaper extra rows are by comparison, and the more hints deserve one.
        self._overrun = Overrun()
        self._prefill_slowdown = Slowdown()

    @property
    def replies(self) -> Mapping[int, ServerReply]:
        """All unfinished replies, by id."""
        return self._replies

    @property
    def step(self) -> Mapping[int, TokenTree]:
        """The trees of the step in flight, by reply id."""
        return self._step

    def prepare(self, request: Open, now: float) -> ServerReply:
        """Does the slow part of opening a reply, such as compiling its grammar. Pass the result to `receive`.

        It changes nothing in the verifier, so a shell may call it on another thread.
        """
        request = request.copy_unchecked(lora=request.lora_on(self.model))
        if request.lora and request.lora not in self.model.loras:
            advice = f"use one of {', '.join(self.model.loras)}" if self.model.loras else "serve it with --lora"
            raise Refusal(f"this server has no LoRA adapter {request.lora!r}; {advice}")
        if request.mode == "stream" or request.prefill_only:
            return ServerReply(request, self._target, now)
        if request.rule in LOSSY_RULES:
            return self._lossy_rules.make_reply(request, self._target, now)
        return LockstepReply(request, self._target, now)

    def receive(self, reply_id: int, message: Up | ServerReply | Cancel, now: float) -> list[Outgoing]:
        """Handles one message from a device. A message that breaks the protocol ends its reply, and no other."""
        try:
            if isinstance(message, Open):
                message = self.prepare(message, now)
            if isinstance(message, ServerReply):
                return self._open(reply_id, message, now)
            if isinstance(message, Cancel):
                self._idle_prefill.cancel(reply_id)
                self._end(reply_id)
                return []
            reply = self._replies.get(reply_id)
            verdict = reply.receive(message, now) if reply else None
            return self._settle_between_steps(reply_id, verdict, now) if verdict else []
        except Refusal as refusal:
            self._end(reply_id)
            return [(reply_id, refusal)]

    def collect_masks(self, now: float) -> list[Outgoing]:
        """Takes the late masks that are ready, and ends the replies whose grammars failed. Call it before `begin`."""
        outgoing: list[Outgoing] = []
        awaiting = {reply_id: reply for reply_id, reply in self._replies.items() if reply.awaits_mask}
        for reply_id, reply in awaiting.items():
            try:
                reply.collect_mask()
            except Exception as error:
                outgoing += self._fail(reply_id, error, now)
        return outgoing

    def image_to_encode(self, *, expects_reply: bool = False) -> HeldImage | None:
        """Returns the image that should get the encoder's time. Replies take turns, an image at a time."""
        wanted = self._wanted_images()
        if wanted:
            return wanted[min(wanted, key=lambda reply_id: self._running[reply_id].images.encoded_count)]
        return None if self._replies or expects_reply else self._idle_prefill.image_to_encode()

    def end_failed_images(self, now: float) -> list[Outgoing]:
        """Ends the replies that need an image which could not be encoded. Call it before `image_to_encode`."""
        outgoing: list[Outgoing] = [*self._idle_prefill.end_failed()]
        for reply_id, image in self._wanted_images().items():
            if image.failure:
                outgoing += self._fail(reply_id, image.failure, now)
        return outgoing

    def begin_pass(self, now: float) -> list[ReplyDraft]:
        """Schedules a pass of the server's draft model. Returns nothing once it is time to `begin` the step."""
        if not self._draft_passes:
            return []
        # Nobody's first token waits for drafting, and nor does a lockstep round.
        if any(reply.status in _AWAITING_STEP and not reply.sits_out for reply in self._replies.values()):
            return []
        step = StepBuilder(self._running, self._curve, self._kv_cache)
        if not step.has_decodes:
            return []
        self._pass_began_at = now
        return self._draft_passes.begin(self._running, step.choose_hints(self._overrun.seconds), now)

    def finish_pass(self, results: Sequence[Sequence[Candidates]], now: float) -> None:
        """Takes the draft model's results for what `begin_pass` returned."""
        assert self._draft_passes
        self._draft_passes.finish(results)
        self._drafting_s += now - self._pass_began_at
        self.counts.passes += 1
        self.counts.pass_seconds += now - self._pass_began_at

    def stop_draft_model(self) -> None:
        """Schedules no more passes. A shell calls this in place of `finish_pass` if the draft model has failed."""
        self._draft_passes = None

    def begin(self, now: float, *, expects_reply: bool = False) -> Batch | None:
        """Schedules the next step. Returns None if there is nothing to run until a message comes, or `wake_at`.

        `expects_reply` says that a request is being prepared, which a prefill-only request must not hold up.
        """
        self._overrun.measure(now)
        self._free_finished()
        while self._kv_cache.free_tokens < 0:
            self._preempt(preemption_order(self._running)[0].reply_id)
        self._admit()

        step = StepBuilder(self._running, self._curve, self._kv_cache)
        self._rounds.add_drafts(step, self._replies, self.planner.barrier_s, now)
        step.add_decodes(self._overrun.seconds)
        step.add_prefills(self._prefill_slowdown.ratio)
        self._step = step.trees
        if not self._step:
            return None if self._replies or expects_reply else self._idle_prefill.begin()
        self._step_began_at = now
        return self._kv_cache.make_batch(tuple(self._step.values()))

    def finish(self, results: Sequence[TreeResult], now: float) -> list[Outgoing]:
        """Takes the target's results for the batch from `begin`. Returns the commits, and any new plans."""
        if self._idle_prefill.has_step_in_flight:
            return [*self._idle_prefill.finish(results[0])]
        step_s = self._drafting_s + now - self._step_began_at
        self._drafting_s = 0.0
        if self._draft_passes:
            self._draft_passes.count_step()
        replan = self.planner.due(self._replies, now) or self._rounds.passed_barrier(self._replies)
        commits: list[Outgoing] = []
        for (reply_id, tree), result in zip(self._step.items(), results, strict=True):
            commits += self._finish_tree(reply_id, tree, result, step_s, now)
        trees = tuple(self._step.values())
        expected_s = Batch(trees).seconds(self._curve)
        if all(len(tree.trunk) == 1 for tree in trees):
            self._overrun.expect(expected_s, self._step_began_at)
        else:
            self._prefill_slowdown.measure(now - self._step_began_at, expected_s)
        self._step = {}
        # Plans go first, so that a device drafts by the new plan as soon as it has the commit.
        return self._replan(now) + commits if replan else commits

    def queue_updates(self, now: float) -> list[Outgoing]:
        """Returns the messages that tell queued replies their places. Call it after `begin`."""
        waiting = admission_order(self._replies, self._running)
        queue = [reply_id for reply_id, reply, _ in waiting if reply.status is ReplyStatus.QUEUED]
        return [*self._admission.queue_updates(queue, now)]

    def plans(self) -> dict[int, Plan]:
        """Returns the current plan of each reply that the policy sees."""
        return {reply_id: reply.plan for reply_id, reply in self._active().items() if reply.plan}

    def expire(self, now: float) -> list[Outgoing]:
        """Ends the lockstep replies whose devices have fallen silent, because they hold KV cache."""
        timeouts = self._rounds.timeouts(self._replies, now)
        for reply_id, _ in timeouts:
            self._end(reply_id)
        return [*timeouts]

    def wake_at(self) -> float | None:
        """Returns when to call `expire` and `begin` again, if no message comes first."""
        return self._rounds.next_deadline(self._replies, self.planner.barrier_s)

    # Opening and ending replies

    def _open(self, reply_id: int, reply: ServerReply, now: float) -> list[Outgoing]:
        if reply_id in self._replies or reply_id in self._running:
            raise Refusal("the reply is open already; start a new call for each reply")
        if reply.request.prefill_only:
            opened = self._opened(reply, Plan(0))
            return [(reply_id, opened), *self._idle_prefill.open(reply_id, reply.request)]
        outgoing: list[Outgoing] = []
        earlier_id = self._find_earlier_call(reply.request)
        if earlier_id is None:
            self._enqueue(reply_id, reply, now)
        else:
            self._take_over(earlier_id, reply_id, reply)
            outgoing.append((earlier_id, Refusal("a later call has taken this reply over; read that one", "ABORTED")))
        outgoing += self._idle_prefill.give_way_to(reply.request)

        # A newcomer may change the others' plans. Its own plan travels inside Opened.
        new_plans = self.planner.plan_newcomer(reply, self._active(), self._curve, now)
        outgoing += [(other_id, plan) for other_id, plan in new_plans if other_id != reply_id]
        assert reply.plan
        outgoing.append((reply_id, self._opened(reply, reply.plan)))

        if reply.finish_reason:
            outgoing.append((reply_id, reply.final_commit_after_resume()))
        if reply.finish_reason or reply.plan.alone:
            self._end(reply_id)
        return outgoing

    def _opened(self, reply: ServerReply, plan: Plan) -> Opened:
        step_s = self._curve.seconds(1, reply.position, reply.position)
        request = reply.request
        return Opened(self.model, request.prompt_token_ids, reply.end_position, step_s, plan, request.placed_images)

    def _enqueue(self, reply_id: int, reply: ServerReply, now: float) -> None:
        open_requests = (other.request for other in self._replies.values())
        waiting = len(self._replies.keys() - self._running.keys())
        self._admission.check(reply.request, open_requests, waiting, now)
        reply.due_at = self.due_at(reply, now)
        reply.ticket = next(self._tickets)
        self._replies[reply_id] = reply
        self.counts.prompt_tokens += len(reply.request.prompt_token_ids)

    def _find_earlier_call(self, request: Open) -> int | None:
        """Returns the id of a call that still carries this reply. A device may resume before we notice the break."""
        if not (request.credential and request.reply_id):
            return None
        for reply_id, reply in self._replies.items():
            same_client = hmac.compare_digest(reply.request.credential, request.credential)
            if same_client and reply.request.reply_id == request.reply_id:
                return reply_id
        return None

    def _take_over(self, earlier_id: int, reply_id: int, reply: ServerReply) -> None:
        """Gives `reply` the earlier call's place in the order. It will find its tokens in the prefix cache."""
        self._replies[earlier_id].set_status(ReplyStatus.FINISHED)
        reply.due_at = self._replies[earlier_id].due_at
        reply.ticket = self._replies[earlier_id].ticket
        entries = list(self._replies.items())
        entries[list(self._replies).index(earlier_id)] = (reply_id, reply)
        self._replies = dict(entries)

    def _end(self, reply_id: int) -> None:
        if reply := self._replies.pop(reply_id, None):
            reply.set_status(ReplyStatus.FINISHED)
            if reply_id in self._running:
                self._send_to_back(reply.request.device)
                if self._draft_passes:
                    self._draft_passes.count_reply(reply.position - reply.history.prompt_length)

    def _send_to_back(self, device: str) -> None:
        """Puts the waiting replies of a device that has had its turn behind all others of their rank."""
        for reply_id, reply in self._replies.items():
            if reply.request.device == device and reply_id not in self._running:
                reply.ticket = next(self._tickets)

    def _fail(self, reply_id: int, error: Exception, now: float) -> list[Outgoing]:
        self._end(reply_id)
        self._admission.reply_ended(now)
        return [(reply_id, failure_refusal(error))]

    # Sharing out the KV cache

    def _free_finished(self) -> None:
        finished = [reply_id for reply_id, reply in self._running.items() if reply.status is ReplyStatus.FINISHED]
        for reply_id in finished:
            self._kv_cache.release(self._running.pop(reply_id).slot)

    def _preempt(self, reply_id: int) -> None:
        reply = self._running.pop(reply_id)
        self._kv_cache.release(reply.slot)
        reply.set_status(ReplyStatus.QUEUED)
        self.counts.preempted += 1

    def _make_room(self, tokens: list[int]) -> None:
        """Preempts replies until `tokens` fit, or none at all if that would not be enough.

        Every device keeps one running reply. So none that loses a reply here may preempt in return.
        """
        spare = [each for each in preemption_order(self._running) if each.rank > 0]
        if self._kv_cache.has_room(tokens, without=[each.reply.slot for each in spare]):
            while not self._kv_cache.has_room(tokens):
                self._preempt(spare.pop(0).reply_id)

    def _admit(self) -> None:
        """Gives slots to waiting replies. One that does not fit holds back the later replies of its own device.

        If that device has nothing running, it holds back all later replies, or small ones could keep it out for ever.
        """
        blocked_devices = set()
        all_are_blocked = False
        # An admitted reply may copy its prefix from a running slot, which must then stay until the step has run.
        may_preempt = True
        for reply_id, reply, rank in admission_order(self._replies, self._running):
            if reply.awaits_mask:
                continue
            request = reply.request
            tokens = reply.history.tokens
            if all_are_blocked or request.device in blocked_devices:
                reply.set_status(ReplyStatus.QUEUED)
                continue
            if self._kv_cache.prefix_is_coming(PrefixKey.of(request), tokens):
                reply.set_status(ReplyStatus.AWAITING_PREFIX)
                continue
            if rank == 0 and may_preempt:
                self._make_room(tokens)
            if slot := self._kv_cache.admit(PrefixKey.of(request), tokens):
                reply.start(slot)
                self._running[reply_id] = reply
                self.counts.looked_up += len(slot.tokens)
                self.counts.reused += slot.cached
                may_preempt = False
            else:
                reply.set_status(ReplyStatus.QUEUED)
                blocked_devices.add(request.device)
                all_are_blocked = rank == 0
        self.counts.running = len(self._running)
        self.counts.waiting = len(self._replies) - len(self._running)
        self.counts.cache_usage = self._kv_cache.usage

    # After a step

    def _finish_tree(
        self, reply_id: int, tree: TokenTree, result: TreeResult, step_s: float, now: float
    ) -> list[Outgoing]:
        """Verifies one reply's tree, and keeps only the accepted path in the KV cache."""
        reply = self._running[reply_id]
        outgoing: list[Outgoing] = []
        last_kept_node = 0
        if tree.sampled and reply.status is not ReplyStatus.FINISHED:
            try:
                verdict = reply.verify(tree, result, step_s, now)
            except Exception as error:
                # The cause may be a NaN in the KV cache, which must not reach a later request.
                self._kv_cache.distrust(reply.slot)
                outgoing = self._fail(reply_id, error, now)
            else:
                outgoing = self._settle(reply_id, verdict, now)
                last_kept_node = verdict.last_kept_node
        result.keep(last_kept_node)
        reply.slot.cached += len(tree.trunk) + tree.depth(last_kept_node)
        if reply.status is ReplyStatus.PREFILLING and reply.slot.uncached == 1:
            reply.set_status(ReplyStatus.DECODING)
        if reply.request.details and not tree.sampled:
            outgoing.append((reply_id, Prefilled(reply.slot.cached)))
        return outgoing

    def _settle(self, reply_id: int, verdict: Verdict, now: float) -> list[Outgoing]:
        """Counts a verdict, ends its reply if that was the last commit, and returns the messages to send."""
        reply = self._replies[reply_id]
        message = verdict.message
        outgoing: list[Outgoing] = [(reply_id, message)]
        if isinstance(message, Commit):
            self.counts.tokens += len(message.tokens)
            self.counts.drafts += 1 if verdict.drafted else 0
            self.counts.drafted += verdict.drafted
            self.counts.accepted += message.accepted
            self.counts.accepted_by_source.update(message.sources)
            self.counts.relaxed += message.relaxed
        if reply.failure:
            outgoing.append((reply_id, reply.failure))
        if reply.finish_reason:
            self.on_finish(reply)
        if reply.finish_reason or reply.failure:
            self._end(reply_id)
            self._admission.reply_ended(now)
        return outgoing

    def _settle_between_steps(self, reply_id: int, verdict: Verdict, now: float) -> list[Outgoing]:
        """Settles a verdict that had to wait for the device. Its whole draft is in the KV cache, so that rolls back."""
        assert isinstance(verdict.message, Commit)
        self._kv_cache.roll_back(self._running[reply_id].slot, verdict.message.position + verdict.message.accepted)
        return self._settle(reply_id, verdict, now)

    def _wanted_images(self) -> dict[int, HeldImage]:
        """Returns the next image that each prefill lacks, by reply id."""
        return {
            reply_id: image
            for reply_id, reply in self._running.items()
            if reply.status is ReplyStatus.PREFILLING and (image := reply.images.next_to_encode(reply.slot.cached))
        }

    def _replan(self, now: float) -> list[Outgoing]:
        waiting = {reply_id: reply for reply_id, reply in self._replies.items() if reply.status in WAITING}
        return [*self.planner.plan(self._active(), self._curve, now), *self.planner.stop_drafting(waiting)]

    def _active(self) -> dict[int, ServerReply]:
        """Returns the replies that the policy plans for: those that are running, or new and not yet queued."""
        return {reply_id: reply for reply_id, reply in self._replies.items() if reply.status not in WAITING}
