"""One stream-mode reply on the server: its tokens, its hints, and the walk that turns accepted hints into a commit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from edgespec.chat.detokenizer import Detokenizer, TextDelta
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import SERVER_FAULT, EdgespecError, Refusal
from edgespec.core.hints import HintSource, HintTable
from edgespec.core.interfaces import Branch, GrammarFactory, TokenTree, TreeResult
from edgespec.core.messages import (
    Commit,
    Draft,
    FinishReason,
    Hints,
    Logprob,
    Logprobs,
    Mismatches,
    ModelInfo,
    Open,
    Plan,
    Report,
    Resume,
    Source,
    States,
)
from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.core.prompt import ToolCall, prompt_too_long_error
from edgespec.core.sampling import History
from edgespec.verifier.device_hints import DeviceHints
from edgespec.verifier.grammar_hints import GrammarHints
from edgespec.verifier.kv_cache import Slot
from edgespec.verifier.lookup_hints import LookupHints
from edgespec.verifier.model_hints import ModelHints, TrackRecord
from edgespec.verifier.prompt_images import PromptImages
from edgespec.verifier.status import TRANSITIONS, ReplyStatus

MAX_HINTS_BETWEEN_COMMITS = 4096
# Against that limit, any message counts as at least this many hints.
_MIN_MESSAGE_COST = 8

# Samples the token that follows a node of the tree. The history ends at that node.
Picker = Callable[[int, History], int]


@dataclass(frozen=True)
class TargetInfo:
    """What every reply needs to know about the target model."""

    model: ModelInfo
    vocabulary: Vocabulary
    make_grammar: GrammarFactory
    max_rollback_tokens: int | None
    # Whether the server drafts by prompt lookup, and the record of its draft model if it has one.
    lookup: bool
    draft_record: TrackRecord | None


class Verdict(NamedTuple):
    """The outcome of verifying a tree of `drafted` tokens. The KV cache keeps the path to `last_kept_node`."""

    message: Commit | Mismatches
    last_kept_node: int
    drafted: int


class ServerReply:
    """The server's state for one reply. The constructor raises a Refusal if the request cannot be served."""

    # The reply's place in the KV cache. `start` sets it.
    slot: Slot

    def __init__(self, request: Open, target: TargetInfo, now: float) -> None:
        self.request = request
        self.status = ReplyStatus.NEW
        # Of two waiting replies of equal rank (fair_share.py), the one that is due sooner is admitted first, and then
        # the one with the lower ticket.
        self.due_at = 0.0
        self.ticket = 0
        self._target = target
        prompt = request.prompt_token_ids
        self._check_prompt(prompt)
        self.images = PromptImages(request)

        # The text so far. `key` is the hash of its tokens, by which hints name their parent.
        self.history = History(request.sampling, len(prompt), list(prompt))
        self.key = PROMPT_KEY
        context = target.model.context
        self.end_position = min(context, len(prompt) + (request.max_tokens or context))
        self.finish_reason: FinishReason | None = None
        # This is set if the grammar cannot go on, and the reply must then end with it.
        self.failure: Refusal | None = None
        # The constructor gets the first mask. A shell may then wrap the grammar, to compute the rest in the background.
        self.grammar = target.make_grammar(request) if request.constrained and not request.prefill_only else None
        self._last_mask_was_late = False
        self._detokenizer = Detokenizer(request, target.vocabulary)
        self._tool_calls: tuple[ToolCall, ...] = ()
        self._stop_string = ""
        # After a resume, this is the text of committed tokens that never reached the device.
        self._undelivered_text = ""
        # How many of the prompt's tokens were in the prefix cache when the reply first got a slot.
        self._cached_tokens: int | None = None
        # How many tokens were left to prefill when the reply last got a slot.
        self.prefill_tokens = 0

        self.device_hints = DeviceHints(len(prompt))
        self._lookup_hints: LookupHints | None = None
        self._grammar_hints = GrammarHints()
        self.model_hints: ModelHints | None = None
        self.hints = HintTable(self._make_hint_sources())

        # What the policy observes, and what it last decided.
        self.report = request.report or Report()
        self.drafted = 0
        self.accepted = 0
        self.tokens_per_s = 0.0
        self.plan: Plan | None = None
        self.priority = 1.0
        self.server_may_draft = False
        # The time of the first commit, and the position after it.
        self._first_commit: tuple[float, int] | None = None

        # Flow control. Each commit acknowledges the messages so far, and renews the allowance.
        self._messages_received = 0
        self._last_message_at = now
        self._hint_allowance = MAX_HINTS_BETWEEN_COMMITS

        if request.resume:
            self._resume(request.resume)
        if self.grammar and not self.finish_reason:
            self.collect_mask()

    @property
    def position(self) -> int:
        """The position of the next token, counting from the start of the prompt."""
        return len(self.history.tokens)

    @property
    def awaits_mask(self) -> bool:
        """Whether the grammar has yet to give the mask for the next token. Until it does, the reply gets no rows."""
        return self.grammar is not None and self.history.allowed is None and not (self.finish_reason or self.failure)

    @property
    def ready_tokens(self) -> int:
        """How many tokens a reply that has a slot can prefill now: up to a checkpoint, or an image not yet encoded."""
        return self.images.ready_tokens(self.slot.cached, self.slot.next_checkpoint or self.position)

    @property
    def sits_out(self) -> bool:
        """Whether it can take no rows just now, for want of a mask or of an image's embeddings."""
        return self.awaits_mask or (self.status is ReplyStatus.PREFILLING and not self.ready_tokens)

    @property
    def step_end_position(self) -> int:
        """One past the last position that the next step may commit. Rejected tokens must be able to roll back."""
        if self._last_mask_was_late:
            # The next mask will probably be late too. That would end the walk, and waste the rows of any hints.
            return self.position + 1
        if self._target.max_rollback_tokens is None:
            return self.end_position
        return min(self.end_position, self.position + self._target.max_rollback_tokens + 1)

    @property
    def has_heard_from_device(self) -> bool:
        """Whether any message has followed the request. None ever does from a plain HTTP client."""
        return self._messages_received > 0

    @property
    def can_run_on_device(self) -> bool:
        """Whether a first plan may leave the whole reply to the device's draft model."""
        return self.report.has_model and not (self.plan or self.request.resume or self.request.needs_target)

    def set_status(self, status: ReplyStatus) -> None:
        """Every change of status goes through here."""
        if status is not self.status:
            assert status is ReplyStatus.FINISHED or status in TRANSITIONS[self.status], (self.status, status)
            self.status = status

    def start(self, slot: Slot) -> None:
        """Starts running in `slot`, which may hold a prefix of the tokens already."""
        self.slot = slot
        self.prefill_tokens = slot.uncached
        if self._cached_tokens is None:
            self._cached_tokens = min(slot.cached, self.history.prompt_length)
        self.set_status(ReplyStatus.PREFILLING if slot.uncached > 1 else ReplyStatus.DECODING)

    def receive(self, message: Hints | Draft | Report | States, now: float) -> Verdict | None:
        """Takes a message from the device. Only lossy.py's replies can return a verdict."""
        self._messages_received += 1
        self._last_message_at = now
        self._hint_allowance -= message_cost(message)
        if self._hint_allowance < 0:
            raise Refusal(
                f"over {MAX_HINTS_BETWEEN_COMMITS} hints, or too many messages, came between two commits; "
                "wait for commits to acknowledge what was sent",
                "RESOURCE_EXHAUSTED",
            )
        if isinstance(message, Report):
            self.report = message
            return None
        return self._receive_drafted(message, now)

    def collect_mask(self) -> None:
        """Asks the grammar for the next token's mask, which may not be ready yet."""
        assert self.grammar
        self.history.allowed = self.grammar.allowed()
        if self.history.allowed is not None and self.server_may_draft:
            self._grammar_hints.expect(self.grammar.forced())

    def follow(self, plan: Plan) -> None:
        """Takes the parts of a plan that are for the server. They hold at once, even if the plan is not sent."""
        self.priority = plan.priority
        self.server_may_draft = plan.draft_length > 0 if plan.server_drafts is None else bool(plan.server_drafts)
        if self._lookup_hints:
            self._lookup_hints.enabled = self.server_may_draft

    def verify(self, tree: TokenTree, result: TreeResult, step_s: float, now: float) -> Verdict:
        """Commits the target's next token, and one more for each hint in `tree` that is accepted."""
        return self._commit_path(tree, result.pick, result, step_s, now)

    def final_commit_after_resume(self) -> Commit:
        """Returns the last message of a resumed reply whose tokens had all been committed before the break."""
        return Commit(
            position=self.position,
            tokens=(),
            text=self._undelivered_text,
            finish_reason=self.finish_reason,
            stop=self._stop_string,
            tool_calls=self._tool_calls,
        )

    def _make_hint_sources(self) -> list[HintSource]:
        """A new source on the server is added here."""
        sources: list[HintSource] = [self.device_hints]
        if self.request.no_lookup:
            return sources
        if self.grammar:
            sources.append(self._grammar_hints)
        if self._target.lookup:
            self._lookup_hints = LookupHints(self.history.tokens)
            sources.append(self._lookup_hints)
        if self._target.draft_record:
            self.model_hints = ModelHints(self.history, self._target.draft_record, self._lookup_hints)
            sources.append(self.model_hints)
        return sources

    def _receive_drafted(self, message: Hints | Draft | States, now: float) -> Verdict | None:
        if not isinstance(message, Hints):
            raise wrong_mode_refusal()
        self._check_token_ids([hint.token for hint in message.hints])
        self.device_hints.add(message.hints)
        return None

    def _commit_path(
        self,
        tree: TokenTree,
        pick: Picker,
        result: TreeResult | None,
        step_s: float,
        now: float,
        max_accepted: int | None = None,
    ) -> Verdict:
        """Walks down `tree` for as long as `pick` agrees with a drafted token, and commits every token picked.

        A token is picked only when the walk reaches it, so penalties, stop strings and grammars see exactly what they
        would in plain decoding. If a grammar's mask is not ready, the walk ends there, and a later step picks the next
        token. `result` gives log-probabilities, if the request wants them.
        """
        start = self.position
        nodes_by_branch = {branch: node for node, branch in enumerate(tree.branches, 1)}
        node = 0
        # Who drafted each token that has been accepted.
        sources: list[Source] = []
        text = self._undelivered_text
        # The bytes of text that had been released with each of them.
        accepted_ends: list[int] = []
        reasoning = ""
        logprobs = []
        while True:
            token = pick(node, self.history)
            if result and self.request.logprobs is not None:
                logprobs.append(self._logprobs(result, node, token))
            source = self.hints.commit(self.key, token)
            delta = self._append(token)
            text += delta.text
            reasoning += delta.reasoning
            child = nodes_by_branch.get(Branch(token, node))
            if child is None or len(sources) == max_accepted or self.awaits_mask:
                break
            node = child
            sources.append(source)
            accepted_ends.append(len(text.encode()))
            if self.finish_reason or self.failure:
                break

        self._undelivered_text = ""
        self._last_mask_was_late = self.awaits_mask
        self._hint_allowance = MAX_HINTS_BETWEEN_COMMITS
        cached_tokens = self._cached_tokens if self._first_commit is None else None
        if self.model_hints:
            self.model_hints.count_step()
        self._update_speed(len(tree.branches), len(sources), now)
        self._after_commit(now)
        commit = Commit(
            position=start,
            tokens=tuple(self.history.tokens[start:]),
            text=text,
            accepted=len(sources),
            accepted_bytes=accepted_ends[-1] if accepted_ends else 0,
            finish_reason=self.finish_reason,
            stop=self._stop_string,
            logprobs=tuple(logprobs),
            received=self._messages_received,
            received_ago_s=now - self._last_message_at,
            step_s=step_s,
            reasoning=reasoning,
            cached_tokens=cached_tokens or 0,
            tool_calls=self._tool_calls,
            sources=tuple(sources),
            accepted_ends=tuple(accepted_ends) if self.request.details else (),
        )
        return Verdict(commit, node, len(tree.branches))

    def _after_commit(self, now: float) -> None:
        self.set_status(ReplyStatus.DECODING)

    def _append(self, token: int, *, replayed: bool = False) -> TextDelta:
        """Makes one token final, and returns the text that it releases. A replayed token needs no grammar mask."""
        self.key = child_key(self.key, token)
        self.history.tokens.append(token)
        delta = self._detokenizer.follow(token, last=self.position >= self.end_position)
        self.finish_reason = delta.finish_reason
        self._tool_calls = delta.tool_calls
        self._stop_string = delta.stop
        if self.grammar and not self.finish_reason:
            try:
                self.grammar.accept(token)
                self.history.allowed = None
                if not replayed:
                    self.collect_mask()
            except Refusal as refusal:
                self.failure = refusal
        return delta

    def _update_speed(self, drafted: int, accepted: int, now: float) -> None:
        self.drafted += drafted
        self.accepted += accepted
        if self._first_commit is None:
            self._first_commit = (now, self.position)
        first_at, first_position = self._first_commit
        self.tokens_per_s = (self.position - first_position) / max(now - first_at, 1e-9)

    def _logprobs(self, result: TreeResult, node: int, token: int) -> Logprobs:
        pieces = self._target.vocabulary.pieces
        pairs = result.logprobs(node, token, self.request.logprobs or 0)
        chosen, *top = (Logprob(token_id, pieces[token_id], logprob) for token_id, logprob in pairs)
        return Logprobs(chosen, tuple(top))

    def _resume(self, resume: Resume) -> None:
        model = self._target.model
        if resume.fingerprint != model.fingerprint:
            raise Refusal(
                f"the reply began on another target than {model.name}; resume it on a server with the same file",
                "FAILED_PRECONDITION",
            )
        self._replay(resume.tokens, resume.text_bytes)

    def _replay(self, tokens: tuple[int, ...], text_bytes: int) -> None:
        """Appends the tokens that were committed before a break. The device has `text_bytes` of their text."""
        texts = []
        for token in tokens:
            if self.finish_reason:
                raise Refusal("the resumed tokens go past the reply's end; send the first request's settings again")
            self._check_token_ids([token])
            self.hints.commit(self.key, token)
            texts.append(self._append(token, replayed=True).text)
            if self.failure:
                raise self.failure
        text = "".join(texts).encode()
        # In UTF-8, a byte of the form 10xxxxxx continues a character.
        splits_a_character = text_bytes < len(text) and (text[text_bytes] & 0xC0) == 0x80
        if text_bytes > len(text) or splits_a_character:
            raise Refusal(
                f"the resumed tokens give {len(text)} bytes of text, which cannot be split at {text_bytes}; "
                "count the UTF-8 bytes of the commits' text"
            )
        self._undelivered_text = text[text_bytes:].decode()

    def _check_prompt(self, prompt: Sequence[int]) -> None:
        context = self._target.model.context
        if not prompt:
            raise Refusal("the prompt has no tokens; give some text")
        if len(prompt) >= context:
            raise prompt_too_long_error(f"{len(prompt)} tokens", context, prompt_tokens=len(prompt))
        self._check_token_ids(prompt)

    def _check_token_ids(self, tokens: Sequence[int]) -> None:
        """One id outside the vocabulary would fail the whole batch, so ids are checked as they arrive."""
        size = len(self._target.vocabulary.pieces)
        highest = max(tokens, default=0)
        if highest >= size:
            raise Refusal(f"token id {highest} is outside the target's vocabulary; send ids below {size}")


def message_cost(message: Hints | Draft | Report | States) -> int:
    """Returns how many hints a message counts as, against MAX_HINTS_BETWEEN_COMMITS."""
    return max(_MIN_MESSAGE_COST, len(message.hints) if isinstance(message, Hints) else 0)


def failure_refusal(error: Exception) -> Refusal:
    """Returns the Refusal with which a reply ends if decoding it raised `error`. No device retries such a reply."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, EdgespecError) and error.code == SERVER_FAULT:
        return Refusal(str(error), "INTERNAL", code=SERVER_FAULT)
    # This message is logged, and that of an unforeseen error might quote the request.
    reason = f"the server failed on this reply ({type(error).__name__}); report this fault"
    return Refusal(reason, "INTERNAL", code=SERVER_FAULT)


def wrong_mode_refusal() -> Refusal:
    return Refusal("stream mode takes hints and lockstep mode takes drafts; send those of the reply's mode")
