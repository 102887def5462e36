"""Predicts the length of a reply from the replies that a server has finished, to place and order replies by it.

The idea of placing requests by their predicted output length, and running the shortest first, is from the paper
OUTLETS. The predictor and the guard against starvation are our own, since we have not read that paper's.
"""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from statistics import fmean

from edgespec.verifier.reply import ServerReply

# Each class of requests remembers this many lengths, and predicts once it has the smaller number.
_REMEMBERED = 64
_MIN_LENGTHS = 8
# Until any reply has finished, all are predicted alike, and the value does not matter.
_FIRST_GUESS_TOKENS = 100


class LengthPredictor:
    """Predicts the mean of the recent lengths in the narrowest class that has enough of them.

    It reads only a request's device, group and prompt length. A simulated request's `max_tokens` is its true length,
    which no real server would know.
    """

    def __init__(self) -> None:
        self._lengths: defaultdict[Hashable, deque[int]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    @property
    def mean_tokens(self) -> float:
        return fmean(self._lengths[()] or [_FIRST_GUESS_TOKENS])

    def learn(self, finished: ServerReply) -> None:
        for key in _classes(finished):
            self._lengths[key].append(_generated(finished))

    def tokens_left(self, reply: ServerReply) -> float:
        """A reply that has outlasted all that its class remembers is taken to be half done."""
        generated = _generated(reply)
        left = [length - generated for length in self._lengths_like(reply) if length > generated]
        return fmean(left) if left else generated

    def share_shorter(self, reply: ServerReply) -> float:
        """Returns the share of all recent replies that were shorter than what is predicted to be left of `reply`."""
        predicted = self.tokens_left(reply)
        return fmean([length < predicted for length in self._lengths[()]] or [0])

    def _lengths_like(self, reply: ServerReply) -> Sequence[int]:
        for key in _classes(reply):
            if len(self._lengths[key]) >= _MIN_LENGTHS:
                return self._lengths[key]
        return self._lengths[()] or [_FIRST_GUESS_TOKENS]


def _classes(reply: ServerReply) -> tuple[Hashable, ...]:
    """Returns the reply's classes, narrowest first. Prompts are alike if their lengths are in one half of an octave."""
    request = reply.request
    prompt_class = int(2 * math.log2(reply.history.prompt_length))
    return (request.group, prompt_class, request.device), (request.group, prompt_class), (request.group,), ()


def _generated(reply: ServerReply) -> int:
    return reply.position - reply.history.prompt_length
