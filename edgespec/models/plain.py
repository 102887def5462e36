"""Plain batched decoding, with no speculation and no verifier. Recordings and WISV's examples are made with it."""

from collections.abc import Iterator, Mapping, Sequence

from edgespec.core.sampling import Floats, History, pick
from edgespec.models.decoder import Decoder

# The rows in one chunk of a prefill.
ROWS = 64


def prefill(decoder: Decoder, sequence: int, tokens: Sequence[int], first: int) -> Iterator[tuple[Floats, Floats]]:
    """Prefills an empty sequence. Yields the logits and the hidden state at each position from `first` on.

    Token 0 stands in for any token that is outside the decoder's vocabulary.
    """
    for start in range(0, len(tokens), ROWS):
        chunk = [token if token < decoder.vocabulary_size else 0 for token in tokens[start : start + ROWS]]
        positions = range(start, start + len(chunk))
        outputs = [position >= first for position in positions]
        logits = decoder.decode(chunk, positions, [[sequence]] * len(chunk), outputs)
        for output, row in enumerate(logits):
            yield row, decoder.state(output)


def prefill_histories(decoder: Decoder, histories: Mapping[int, History]) -> None:
    """Prefills each empty sequence with all of its history but the last token, as `generate` expects."""
    for sequence, history in histories.items():
        list(prefill(decoder, sequence, history.tokens[:-1], len(history.tokens)))


def generate(
    decoder: Decoder, histories: Mapping[int, History], length: int, ends: frozenset[int]
) -> Iterator[tuple[int, Floats]]:
    """Decodes all sequences together, until each has sampled one of `ends` or has a reply of `length` tokens.

    The last token of each history must not be cached yet. After appending a token to a history, it yields the sequence
    and the logits that the token was sampled from.
    """

    def is_finished(history: History) -> bool:
        generated = len(history.tokens) - history.prompt_length
        return generated >= length or (generated > 0 and history.tokens[-1] in ends)

    while running := {sequence: history for sequence, history in histories.items() if not is_finished(history)}:
        tokens = [history.tokens[-1] for history in running.values()]
        positions = [len(history.tokens) - 1 for history in running.values()]
        rows = decoder.decode(tokens, positions, [[sequence] for sequence in running], [True] * len(running))
        for (sequence, history), logits in zip(running.items(), rows, strict=True):
            history.tokens.append(pick(logits, history))
            yield sequence, logits
