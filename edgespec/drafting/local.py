"""The device's own model writes the reply, and nothing verifies it: with no server, or by the `device-only` policy."""

from collections.abc import Sequence

from edgespec.chat.detokenizer import Detokenizer
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import UsageError
from edgespec.core.interfaces import Candidates, DraftBatch
from edgespec.core.messages import Commit, Opened
from edgespec.core.sampling import History, pick
from edgespec.drafting.energy import EnergyMeter
from edgespec.drafting.proposer import Proposer

# It samples among this many of its likeliest tokens.
_WIDTH = 256
_READ_ROWS = 64


class LocalDecoder:
    """Call `begin`, run the drafter, and call `finish`, until `begin` gives None.

    Unless a server has `opened` the reply, the device's request has the prompt's ids.
    """

    def __init__(
        self, device: Proposer, meter: EnergyMeter, vocabulary: Vocabulary, context: int, opened: Opened | None
    ) -> None:
        request = device.request.with_token_ids(opened.prompt) if opened else device.request
        prompt, context = request.prompt_token_ids, min(context, opened.end_position) if opened else context
        if len(prompt) >= context:
            raise UsageError(f"the prompt has {len(prompt)} tokens, but the drafter holds {context}; shorten it")
        self._history = History(request.sampling, len(prompt), list(prompt))
        self._end_position = min(len(prompt) + (request.max_tokens or context), context)
        self._device, self._meter, self._vocabulary = device, meter, vocabulary
        self._text = Detokenizer(request, vocabulary)
        self._began_at, self._ended = 0.0, False

    def begin(self, now: float) -> DraftBatch | None:
        self._began_at, size = now, len(self._vocabulary.pieces)
        return None if self._ended else DraftBatch(tuple(self._history.tokens), ((),), _WIDTH, size, _READ_ROWS)

    def finish(self, candidates: Sequence[Candidates], now: float) -> Commit | None:
        self._device.busy_s += now - self._began_at
        self._meter.drafted(now - self._began_at, now)
        if not candidates:
            return None
        position, token = len(self._history.tokens), pick(candidates[0].logits, self._history, candidates[0].ids)
        self._history.tokens.append(token)
        said = self._text.follow(token, last=position + 1 >= self._end_position)
        self._ended = bool(said.finish_reason)
        return Commit(position, (token,), **said._asdict())
