"""One reply on the server: what it accepts from its device, and what a step commits to it."""

from collections.abc import Callable, Sequence

import numpy as np

from edgespec.chat.detokenizer import Detokenizer, TextDelta
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED, Refusal
from edgespec.core.hints import HintTable
from edgespec.core.interfaces import Branch, Grammar, TokenTree, TreeResult
from edgespec.core.messages import (
    HEAD_RULES,
    LOSSY_RULES,
    WEIGHTED_RULES,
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
    States,
)
from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.core.prompt import ToolCall
from edgespec.core.sampling import History
from edgespec.verifier.lookup import OwnHints
from edgespec.verifier.lossy import Head, Review, check_state, hardship

MAX_HINTS_BETWEEN_COMMITS = 4096
_MIN_MESSAGE_COST = 8


class ServerReply:
    def __init__(
        self,
        request: Open,
        model: ModelInfo,
        vocabulary: Vocabulary,
        grammars: Callable[[Open], Grammar],
        head: Head | None,
        now: float,
    ) -> None:
        self.request = request
        # Set if the grammar gave out, after which the reply must end.
        self.failure: Refusal | None = None
        self._vocabulary = vocabulary
        prompt, resume = request.prompt_token_ids, request.resume
        if not prompt:
            raise Refusal("the prompt has no tokens; give some text")
        if len(prompt) >= model.context:
            raise Refusal(
                f"the prompt has {len(prompt)} tokens, but the server's context holds {model.context} with the reply; "
                "shorten the prompt, or serve with a larger --context",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        self._check_ids(prompt)
        self._grammar = grammar = grammars(request) if request.constrained else None
        self.history = History(request.sampling, len(prompt), list(prompt))
        self.end_position = min(model.context, len(prompt) + (request.max_tokens or model.context))
        self.key = PROMPT_KEY
        self.hints = HintTable(len(prompt))
        self.finish_reason: FinishReason | None = None
        self.report = request.report or Report()
        self.plan: Plan | None = None
        self.priority = 1.0
        self.drafted = self.accepted = 0
        self.tokens_per_s = 0.0
        self._first_commit: tuple[float, int] | None = None
        # Lockstep: the round's draft, and since when the reply has waited for it or with it.
        self.draft: Draft | None = None
        self.waiting_since: float | None = None
        # The verdict on a draft, while it waits for the drafter's states, and how long its step took.
        self.held: tuple[Review, float] | None = None
        self._head = head if request.rule in HEAD_RULES else None
        self._own = OwnHints() if request.mode == "stream" and not request.no_lookup else None
        self._text = Detokenizer(request, vocabulary)
        self._calls: tuple[ToolCall, ...] = ()
        self._received = 0
        self._received_at = now
        self._allowance = MAX_HINTS_BETWEEN_COMMITS
        self._unsent = ""
        if resume:
            if resume.fingerprint != model.fingerprint:
                raise Refusal(
                    f"the reply began on another target than {model.name}; resume it on a server with the same file",
                    "FAILED_PRECONDITION",
                )
            self._replay(resume.tokens, resume.text_bytes)
        if grammar and not self.finish_reason:
            self.history.allowed = grammar.allowed()
        # One generator for the whole reply, so that every round has fresh draws.
        self._rng = np.random.default_rng([request.sampling.seed, self.position, 1])

    @property
    def position(self) -> int:
        return len(self.history.tokens)

    @property
    def may_go_alone(self) -> bool:
        """Whether the device's own model could write all of the reply."""
        return self.report.has_model and not (self.plan or self.request.resume or self.request.needs_target)

    def receive(self, message: Hints | Draft | Report | States, now: float) -> None:
        self._received, self._received_at = self._received + 1, now
        self._allowance -= max(_MIN_MESSAGE_COST, len(message.hints) if isinstance(message, Hints) else 0)
        if self._allowance < 0:
            raise Refusal(
                f"over {MAX_HINTS_BETWEEN_COMMITS} hints or their worth in messages came between two commits; "
                "wait for commits to acknowledge what was sent",
                "RESOURCE_EXHAUSTED",
            )
        if isinstance(message, Report):
            self.report = message
        elif isinstance(message, Hints) != (self.request.mode == "stream"):
            raise Refusal("stream mode takes hints and lockstep mode takes drafts; send those of the reply's mode")
        elif isinstance(message, Hints):
            self._check_ids([hint.token for hint in message.hints])
            self.hints.add(*message.hints)
        elif isinstance(message, States):
            self._take_states(message)
        elif message.position >= self.position:
            self._take_draft(message, now)

    def look_up(self) -> None:
        """A plan to rest holds for the server's own hints too."""
        if self._own and self.plan:
            self.hints.own = self._own.guess(self.history.tokens, self.key) if self.plan.draft_length else {}

    def pause(self) -> None:
        self.draft = self.waiting_since = self.held = None

    def review(self, tree: TokenTree, result: TreeResult, step_s: float, now: float) -> Review | Mismatches | None:
        """Under a lossy rule: the verdict, or what to ask the device for while that is held."""
        if not (self.request.rule in LOSSY_RULES and self.draft):
            return None
        link = hardship(self.report.rtt_s, (self.plan and self.plan.uplink_bps) or self.report.uplink_bps)
        states = None if self.request.rule == "wisv" else dict(enumerate(self.draft.states))
        review = Review(tree, result, self.history, self._vocabulary, self._head, link, states)
        if states is None and review.mismatches:
            self.draft, self.waiting_since, self.held = None, now, (review, step_s)
            return Mismatches(self.position, tuple(review.mismatches))
        return review

    def commit(self, tree: TokenTree, result: TreeResult | Review, step_s: float, now: float) -> tuple[Commit, int]:
        """Walks down the tree for as long as the target agrees. Returns the commit, and the last node that stands."""
        position, node = self.position, 0
        nodes = {branch: index for index, branch in enumerate(tree.branches, 1)}
        judged = [] if isinstance(result, Review) else self._judge(tree, result)
        text, reasoning, accepted, accepted_text, logprobs = self._unsent, "", 0, "", []
        while True:
            token = judged[node] if judged else result.pick(node, self.history)
            if self.request.logprobs is not None and not isinstance(result, Review):
                logprobs.append(self._logprobs(result, node, token))
            said = self._append(token)
            text, reasoning = text + said.text, reasoning + said.reasoning
            child = nodes.get(Branch(token, node))
            if child is None or len(judged) == node + 1:
                break
            node, accepted, accepted_text = child, accepted + 1, text
            if self.finish_reason or self.failure:
                break
        self._unsent, self._allowance, self.draft, self.held = "", MAX_HINTS_BETWEEN_COMMITS, None, None
        self.waiting_since = now if self.request.mode == "lockstep" else None
        self.drafted, self.accepted = self.drafted + len(tree.branches), self.accepted + accepted
        began_at, began_position = self._first_commit = self._first_commit or (now, self.position)
        self.tokens_per_s = (self.position - began_position) / max(now - began_at, 1e-9)
        commit = Commit(
            position=position,
            tokens=tuple(self.history.tokens[position:]),
            text=text,
            accepted=accepted,
            accepted_bytes=len(accepted_text.encode()),
            finish_reason=self.finish_reason,
            logprobs=tuple(logprobs),
            received=self._received,
            received_ago_s=now - self._received_at,
            step_s=step_s,
            reasoning=reasoning,
            tool_calls=self._calls,
            relaxed=result.relaxed if isinstance(result, Review) else 0,
        )
        return commit, node

    def last_words(self) -> Commit:
        """The end of a resumed reply whose tokens were all committed already."""
        return Commit(self.position, (), self._unsent, finish_reason=self.finish_reason, tool_calls=self._calls)

    def _judge(self, tree: TokenTree, result: TreeResult) -> list[int]:
        """The verdict on a weighted draft, as far as it got rows. Empty where the target picks by shared noise."""
        if not (tree.branches and self.draft and self.draft.weights):
            return []
        length = len(tree.branches)
        draft = Draft(self.position, self.draft.tokens[:length], self.draft.weights[:length])
        return result.verify_draft(draft, self.request.rule, self.history, self._rng)

    def _append(self, token: int, *, replayed: bool = False) -> TextDelta:
        self.hints.commit(self.key, token)
        if self._own:
            self._own.commit(self.key, token)
        self.key = child_key(self.key, token)
        self.history.tokens.append(token)
        said = self._text.follow(token, last=self.position >= self.end_position)
        self.finish_reason, self._calls = said.finish_reason, said.tool_calls
        if self._grammar and not self.finish_reason:
            try:
                self._grammar.accept(token)
                self.history.allowed = None if replayed else self._grammar.allowed()
            except Refusal as refusal:
                self.failure = refusal
        return said

    def _replay(self, tokens: tuple[int, ...], text_bytes: int) -> None:
        texts = []
        for token in tokens:
            if self.finish_reason:
                raise Refusal("the resumed tokens go past the reply's end; send the first request's settings again")
            self._check_ids([token])
            texts.append(self._append(token, replayed=True).text)
            if self.failure:
                raise self.failure
        text = "".join(texts).encode()
        if text_bytes > len(text) or (text_bytes < len(text) and text[text_bytes] & 0xC0 == 0x80):
            raise Refusal(
                f"the resumed tokens give {len(text)} bytes of text, which cannot be split at {text_bytes}; "
                "count the UTF-8 bytes of the commits' text"
            )
        self._unsent = text[text_bytes:].decode()

    def _take_draft(self, draft: Draft, now: float) -> None:
        if draft.position > self.position or self.draft or self.held:
            raise Refusal(f"a draft came out of turn; send one after each commit, now for position {self.position}")
        rule, carried = self.request.rule, (bool(draft.weights), bool(draft.states))
        if draft.tokens and carried != (rule in WEIGHTED_RULES, rule == "wisv-full"):
            raise Refusal(
                "only the rejection and block rules take weights, and wisv-full hidden states, and they need them; "
                "follow the request's rule"
            )
        self._check_states(draft.states)
        self._check_ids(draft.tokens)
        for weights in draft.weights:
            self._check_ids(weights.tokens)
        if self.waiting_since is not None:
            self.draft, self.waiting_since = draft, now

    def _take_states(self, message: States) -> None:
        """A reply that has been paused since it asked no longer needs them."""
        if self.held and message.position == self.position:
            review, _ = self.held
            if len(message.states) != len(review.mismatches):
                raise Refusal(f"{len(review.mismatches)} hidden states were asked for; send one for each offset")
            self._check_states(message.states)
            review.states = dict(zip(review.mismatches, message.states, strict=True))

    def _check_states(self, states: Sequence[bytes]) -> None:
        if self._head:
            for state in states:
                check_state(state, self._head)

    def _logprobs(self, result: TreeResult, node: int, token: int) -> Logprobs:
        pairs = result.logprobs(node, token, self.request.logprobs or 0)
        chosen, *top = (Logprob(each, self._vocabulary.pieces[each], logprob) for each, logprob in pairs)
        return Logprobs(chosen, tuple(top))

    def _check_ids(self, tokens: Sequence[int]) -> None:
        size = len(self._vocabulary.pieces)
        if (token := max(tokens, default=0)) >= size:
            raise Refusal(f"token id {token} is outside the target's vocabulary; send ids below {size}")
