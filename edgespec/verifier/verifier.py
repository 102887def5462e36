"""The verifier: a state machine with no I/O, clock or model. Call `begin`, run the batch, then call `finish`.

Messages may arrive at any time, also between the two.
"""

import hmac
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.cost import CostCurve
from edgespec.core.errors import Refusal
from edgespec.core.interfaces import Batch, Branch, Grammar, TokenTree, TreeResult
from edgespec.core.messages import HEAD_RULES, LOSSY_RULES, Cancel, Down, Mismatches, ModelInfo, Open, Opened, Plan, Up
from edgespec.schedulers.rows import Root, StepLoad, choose_branches, choose_prefill_rows
from edgespec.verifier.admission import Admission
from edgespec.verifier.kv_cache import KVCacheManager, Slot
from edgespec.verifier.lossy import Head, Review
from edgespec.verifier.planner import Planner
from edgespec.verifier.reply import ServerReply

Outgoing = tuple[int, Down | Refusal]

DRAFT_TIMEOUT_S = 60.0


@dataclass
class Counts:
    """For metrics. The first three are as of the last step's start, and the others are totals."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0
    prompt_tokens: int = 0
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    relaxed: int = 0
    looked_up: int = 0
    reused: int = 0
    preempted: int = 0


def _no_grammar(_: Open) -> Grammar:
    raise Refusal("this server has no feature 'json' or 'tools'; do without", "UNIMPLEMENTED")


class Verifier:
    """Serves replies, each under an id of the caller's choice, from a cache of `cache_tokens` cells and `sequences` ids.

    A lockstep round starts when every lockstep reply has a draft, or the planner's barrier after the first one came.
    `max_rollback_tokens` is for a recurrent target, which can take back only so many rows of one chain.
    Requests may ask for `lossy` rules only if that is set, and some of those need a `head`.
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
        grammars: Callable[[Open], Grammar] = _no_grammar,
        max_rollback_tokens: int | None = None,
        admission: Admission | None = None,
        lossy: bool = False,
        head: Head | None = None,
    ) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.counts = Counts()
        self._admission = admission or Admission()
        self._cache_tokens = cache_tokens
        self._curve = curve
        self._planner = planner
        self._grammars = grammars
        self._allocator = KVCacheManager(
            cache_tokens, sequences, max_running=curve.max_rows // 2, rewinds=max_rollback_tokens is None
        )
        self._max_rollback_tokens = max_rollback_tokens
        self._lossy, self._head = lossy, head
        self._replies: dict[int, ServerReply] = {}  # oldest first
        self._slots: dict[int, Slot] = {}  # of the running replies, and of ended ones until the next step
        self._step: dict[int, TokenTree] = {}
        self._began_at = 0.0
        # By how much steps have lately overrun the curve. While memory is busy, rows cost relatively less.
        self._extra_s = 0.0
        self._queued: set[int] = set()
        # In order, those of them that wait for room, and not for another's reading of their prompt.
        self._line: list[int] = []
        # Whether drafts that passed the barrier are left over for want of rows.
        self._overflowed = False

    def prepare(self, request: Open, now: float) -> ServerReply:
        """The slow part of receiving an Open. It changes nothing, so it may run on another thread."""
        if (request.rule in LOSSY_RULES and not self._lossy) or (request.rule in HEAD_RULES and not self._head):
            flags = "--lossy --wisv-head FILE" if request.rule in HEAD_RULES else "--lossy"
            reason = f"this server does not allow the {request.rule} rule; use an exact one, or serve with {flags}"
            raise Refusal(reason, "UNIMPLEMENTED")
        if request.rule == "wisv" and self._max_rollback_tokens is not None:
            raise Refusal("a recurrent target cannot hold a draft while it asks; use wisv-full", "UNIMPLEMENTED")
        return ServerReply(request, self.model, self.vocabulary, self._grammars, self._head, now)

    def receive(self, reply_id: int, message: Up | ServerReply | Cancel, now: float) -> list[Outgoing]:
        try:
            if isinstance(message, Open | ServerReply):
                return self._open(
                    reply_id, message if isinstance(message, ServerReply) else self.prepare(message, now), now
                )
            if isinstance(message, Cancel):
                self._replies.pop(reply_id, None)
            elif reply := self._replies.get(reply_id):
                reply.receive(message, now)
                if reply.held and reply.held[0].states:
                    review, step_s = reply.held
                    outgoing, node = self._commit(reply_id, review.tree, review, step_s, now)
                    self._allocator.rewind(self._slots[reply_id], review.tree.start + 1 + node)
                    return outgoing
        except Refusal as refusal:
            self._replies.pop(reply_id, None)
            return [(reply_id, refusal)]
        return []

    def begin(self, now: float) -> Batch | None:
        """The next step, or None if there is nothing to do until a message comes or `wake_at`."""
        self._admit()
        unread = {id_: len(slot.tokens) - slot.cached for id_, slot in self._slots.items()}
        reading = sorted((id_ for id_, count in unread.items() if count > 1), key=unread.__getitem__)
        ready = [id_ for id_, count in unread.items() if count == 1 and self._replies[id_].waiting_since is None]
        max_rows = self._curve.max_rows - bool(reading)
        branches = self._round(max_rows - len(ready), now)
        if ready:
            branches |= {id_: [] for id_ in ready}
            branches |= self._hinted(ready, branches, max_rows)
        self._step = {id_: self._tree(id_, 1, each) for id_, each in branches.items()}
        if reading:
            load = self._load(branches)
            context = max(self._slots[id_].cached for id_ in reading)
            # Lockstep replies that are away drafting will have to wait for this step too.
            waiting = not load.rows and any(reply.waiting_since is not None for reply in self._replies.values())
            held_up = StepLoad(1) if waiting else load
            rows = choose_prefill_rows(self._curve, held_up, context, self._curve.max_rows - held_up.rows)
            # Equal shares, shortest prompt first, so that what one does not need goes to the longer ones.
            for index, id_ in enumerate(reading):
                if share := min(unread[id_], math.ceil(rows / (len(reading) - index))):
                    self._step[id_] = self._tree(id_, share, [])
                    rows -= share
        if not self._step:
            return None
        self._began_at = now
        return self._allocator.batch(tuple(self._step.values()))

    def finish(self, results: Sequence[TreeResult], now: float) -> list[Outgoing]:
        outgoing: list[Outgoing] = []
        judged, step_s = False, now - self._began_at
        for (id_, tree), result in zip(self._step.items(), results, strict=True):
            node = 0
            if tree.sampled and (reply := self._replies.get(id_)):
                judged |= bool(reply.draft)
                if isinstance(review := reply.review(tree, result, step_s, now), Mismatches):
                    outgoing.append((id_, review))
                    node = len(tree.branches)
                else:
                    commits, node = self._commit(id_, tree, review or result, step_s, now)
                    outgoing += commits
            result.keep(node)
            self._slots[id_].cached += len(tree.trunk) + tree.depth(node)
        if all(len(tree.trunk) == 1 for tree in self._step.values()):
            expected_s = Batch(tuple(self._step.values())).seconds(self._curve)
            self._extra_s += 0.1 * (min(now - self._began_at - expected_s, expected_s) - self._extra_s)
        self._step = {}
        # Plans go first, so that a lockstep device drafts its next round by them.
        due = self._planner.due(now) or (judged and self._planner.barrier_s)
        if not due:
            return outgoing
        queued = {id_: self._replies[id_] for id_ in self._queued if id_ in self._replies}
        return [*self._planner.plan(self._running(), self._curve, now), *self._planner.rest(queued), *outgoing]

    def news(self, now: float) -> list[Outgoing]:
        """For the replies that `begin` has left waiting."""
        return [*self._admission.news(self._line, now)]

    def plans(self) -> dict[int, Plan]:
        return {id_: reply.plan for id_, reply in self._running().items() if reply.plan}

    def expire(self, now: float) -> list[Outgoing]:
        """Ends the lockstep replies whose devices have fallen silent, since they hold cache cells."""
        silent = [id_ for id_, since in self._waiting(drafted=False).items() if now >= since + DRAFT_TIMEOUT_S]
        for id_ in silent:
            del self._replies[id_]
        reason = f"no draft came for {DRAFT_TIMEOUT_S:.0f} s; send one after each commit, or use stream mode"
        return [(id_, Refusal(reason, "DEADLINE_EXCEEDED")) for id_ in silent]

    def wake_at(self) -> float | None:
        """When to call `expire` and `begin` again, if no message comes first."""
        times = [since + self._planner.barrier_s for since in self._waiting(drafted=True).values()]
        times += [since + DRAFT_TIMEOUT_S for since in self._waiting(drafted=False).values()]
        return min(times, default=None)

    def _commit(
        self, reply_id: int, tree: TokenTree, result: TreeResult | Review, step_s: float, now: float
    ) -> tuple[list[Outgoing], int]:
        """Also returns the last node that stands."""
        reply, counts = self._replies[reply_id], self.counts
        commit, node = reply.commit(tree, result, step_s, now)
        counts.tokens, counts.drafted = counts.tokens + len(commit.tokens), counts.drafted + len(tree.branches)
        counts.accepted, counts.relaxed = counts.accepted + commit.accepted, counts.relaxed + commit.relaxed
        if commit.finish_reason or reply.failure:
            del self._replies[reply_id]
            self._admission.ended(now)
        return [(reply_id, each) for each in (commit, reply.failure) if each], node

    def _open(self, reply_id: int, reply: ServerReply, now: float) -> list[Outgoing]:
        if reply_id in self._replies or reply_id in self._slots:
            raise Refusal("the reply is open already; start a new call for each reply")
        request, outgoing = reply.request, self._replace(reply_id, reply)
        if not outgoing:
            others = (each.request for each in self._replies.values())
            self._admission.check(request, others, len(self._replies.keys() - self._slots.keys()), now)
            self._replies[reply_id] = reply
            self.counts.prompt_tokens += len(request.prompt_token_ids)
        outgoing += [
            each for each in self._planner.open(reply, self._running(), self._curve, now) if each[0] != reply_id
        ]
        assert reply.plan
        step_s = self._curve.seconds(1, reply.position, reply.position)
        outgoing.append(
            (reply_id, Opened(self.model, request.prompt_token_ids, reply.end_position, step_s, reply.plan))
        )
        if reply.finish_reason:
            outgoing.append((reply_id, self._replies.pop(reply_id).last_words()))
        elif reply.plan.alone:
            del self._replies[reply_id]
        return outgoing

    def _replace(self, reply_id: int, reply: ServerReply) -> list[Outgoing]:
        """Puts a reply in the place of its earlier call, if that is still open. Admission then finds its cache."""
        identity = reply.request.credential, reply.request.reply_id
        for old, each in self._replies.items() if all(identity) else ():
            if hmac.compare_digest(each.request.credential, identity[0]) and each.request.reply_id == identity[1]:
                self._replies = dict((reply_id, reply) if pair[0] == old else pair for pair in self._replies.items())
                return [(old, Refusal("a later call has taken this reply over; read that one", "ABORTED"))]
        return []

    def _running(self) -> dict[int, ServerReply]:
        """With those that have opened since the last step, which may be about to run."""
        return {id_: reply for id_, reply in self._replies.items() if id_ not in self._queued}

    def _admit(self) -> None:
        """Frees the slots of ended replies, pauses the youngest while the cache is overfull, and admits in order."""
        counts = self.counts
        for id_ in self._slots.keys() - self._replies.keys():
            self._allocator.release(self._slots.pop(id_))
        while self._allocator.free_tokens < 0:
            id_, slot = self._slots.popitem()
            self._allocator.release(slot)
            self._replies[id_].pause()
            counts.preempted += 1
        self._line = []
        for id_, reply in self._replies.items():
            claim = reply.request.credential, reply.history.tokens
            if id_ in self._slots or (not self._line and self._allocator.follows_another(*claim)):
                continue
            if self._line or not (admitted := self._allocator.admit(*claim)):
                self._line.append(id_)
            else:
                self._slots[id_] = admitted
                counts.looked_up, counts.reused = (
                    counts.looked_up + len(admitted.tokens),
                    counts.reused + admitted.cached,
                )
        self._queued = self._replies.keys() - self._slots.keys()
        counts.running, counts.waiting = len(self._slots), len(self._queued)
        counts.cache_usage = 1 - self._allocator.free_tokens / self._cache_tokens

    def _waiting(self, *, drafted: bool) -> dict[int, float]:
        return {
            id_: reply.waiting_since
            for id_, reply in self._replies.items()
            if reply.waiting_since is not None and bool(reply.draft) == drafted
        }

    def _round(self, rows: int, now: float) -> dict[int, list[Branch]]:
        """The lockstep drafts that run in this step, oldest first. Those that do not fit wait for the next."""
        drafted = self._waiting(drafted=True)
        barrier_s, self._overflowed = 0 if self._overflowed else self._planner.barrier_s, False
        if not drafted or (now < min(drafted.values()) + barrier_s and self._waiting(drafted=False)):
            return {}
        chains: dict[int, list[Branch]] = {}
        cache_tokens = self._allocator.free_tokens
        for id_ in sorted(drafted, key=drafted.__getitem__):
            reply = self._replies[id_]
            assert reply.draft
            if chains and len(reply.draft.tokens) >= rows:
                self._overflowed = True
                break
            # Cutting a draft at a length that does not depend on its tokens keeps the rules exact.
            tokens = reply.draft.tokens[: min(rows - 1, cache_tokens, self._reach(reply) - reply.position - 1)]
            chains[id_] = [Branch(token, parent) for parent, token in enumerate(tokens)]
            rows, cache_tokens = rows - 1 - len(tokens), cache_tokens - len(tokens)
        return chains

    def _hinted(self, ready: list[int], branches: dict[int, list[Branch]], max_rows: int) -> dict[int, list[Branch]]:
        replies = [self._replies[id_] for id_ in ready]
        for reply in replies:
            reply.look_up()
        roots = [Root(each.hints, each.position, each.key, self._reach(each), each.priority) for each in replies]
        load = self._load(branches)
        rows = min(max_rows - load.rows, self._allocator.free_tokens - (load.rows - len(branches)))
        tokens = sum(self._replies[id_].priority for id_ in branches)
        forks = self._allocator.spare_sequences if self._max_rollback_tokens is None else 0
        chosen = choose_branches(roots, self._curve, load, tokens, rows, forks, max(0, self._extra_s))
        return dict(zip(ready, chosen, strict=True))

    def _reach(self, reply: ServerReply) -> int:
        """One past the last position that the next step may commit."""
        return (
            reply.end_position
            if self._max_rollback_tokens is None
            else min(reply.end_position, reply.position + self._max_rollback_tokens + 1)
        )

    def _load(self, branches: dict[int, list[Branch]]) -> StepLoad:
        load = StepLoad()
        for id_, each in branches.items():
            load = load.plus(1 + len(each), self._slots[id_].cached, reply=True)
        return load

    def _tree(self, reply_id: int, trunk_rows: int, branches: list[Branch]) -> TokenTree:
        slot = self._slots[reply_id]
        end = slot.cached + trunk_rows
        trunk = tuple(slot.tokens[slot.cached : end])
        return TokenTree(slot.id, slot.cached, trunk, tuple(branches), sampled=end == len(slot.tokens))
