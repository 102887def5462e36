"""Plain decoding with the draft model alone, which nothing verifies.

A device does this when it is offline, or when the server's `device-only` policy leaves the reply to it.
"""

from collections.abc import Sequence

from edgespec.chat.detokenizer import Detokenizer
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED, UsageError
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import Commit
from edgespec.core.sampling import History, pick
from edgespec.drafting.reply_state import PREFILL_ROWS, ReplyState

# Each token is sampled from this many of the draft model's likeliest candidates.
_WIDTH = 256


class LocalDecoder:
    """Call `begin`, run the draft model on the batch, and call `finish`, until `begin` returns None.

    If a server has opened the reply, its prompt tokens and its length limit apply. Otherwise the request in `state`
    must already be tokenized. `context` is the longest sequence that the draft model can hold.
    """

    def __init__(self, state: ReplyState, vocabulary: Vocabulary, context: int) -> None:
        request = state.request
        if state.opened:
            request = request.with_token_ids(state.opened.prompt)
            context = min(context, state.opened.end_position)
        prompt = request.prompt_token_ids
        if len(prompt) >= context:
            raise UsageError(
                f"the prompt has {len(prompt)} tokens, but the drafter holds {context} "
                f"(this model's maximum context length is {context}); shorten it",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
        self._state = state
        self._history = History(request.sampling, len(prompt), list(prompt))
        self._end_position = min(len(prompt) + (request.max_tokens or context), context)
        self._vocabulary_size = len(vocabulary.pieces)
        self._detokenizer = Detokenizer(request, vocabulary)
        self._began_at = 0.0
        self._finished = False

    def begin(self, now: float) -> DraftBatch | None:
        if self._finished:
            return None
        self._began_at = now
        return DraftBatch(
            prefix=tuple(self._history.tokens),
            paths=((),),
            width=_WIDTH,
            vocabulary_size=self._vocabulary_size,
            prefill_rows=PREFILL_ROWS,
        )

    def finish(self, candidates: Sequence[Candidates], now: float) -> Commit | None:
        """Returns the next token as a commit, or None if the pass only prefilled part of the prompt."""
        self._state.count_pass(now - self._began_at, now)
        if not candidates:
            return None
        position = len(self._history.tokens)
        token = pick(candidates[0].logits, self._history, candidates[0].ids)
        self._history.tokens.append(token)
        delta = self._detokenizer.follow(token, last=position + 1 >= self._end_position)
        self._finished = delta.finish_reason is not None
        return Commit(position, (token,), **delta._asdict())
