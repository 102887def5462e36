"""Chooses where a recurrent or hybrid target saves checkpoints of its state while it prefills a prompt.

A transformer's KV cache can be cut at any length. A recurrent state has all its tokens mixed in, so a slot can be cut
back or copied only at a length where that state was saved. A chunk of prefill ends at each such length. A checkpoint
therefore costs up to one more step, and tens of megabytes, and only these places get one:

- Just before the prompt's end. The chat's next turn starts from there, as do a retry and the other `n` choices.
- The end of the operator's system prompt.
- Where the prompt parts from an earlier one, such as after a document, since a third is likely to part there too.
"""

MAX_CHECKPOINTS = 3
# A chat template may rewrite the end of a prompt at the next turn. Qwen3.5's drops the four tokens of `<think>` there.
_TOKENS_BEFORE_END = 8
# A parting gets a checkpoint only if that would have saved this many tokens.
_MIN_GAIN_TOKENS = 64


def plan_checkpoints(saved: tuple[int, ...], cached: int, length: int, shared: int, parting: int) -> tuple[int, ...]:
    """Returns the checkpoints of a slot that has the `saved` ones, and is to prefill from `cached` up to `length`.

    The first `shared` tokens are the operator's, and the first `parting` are also those of an earlier prompt.
    """
    last = length - _TOKENS_BEFORE_END
    wanted = {shared, last}
    if cached + _MIN_GAIN_TOKENS <= parting < last:
        wanted.add(parting)
    lengths = [*saved, *sorted(each for each in wanted if cached < each < length)]
    # The first and the last stay. Of the others, the one nearest to its predecessor goes. So the checkpoint
    # after a long question outlasts short rounds of tool calls, whose thinking the template may strip at the next turn.
    while len(lengths) > MAX_CHECKPOINTS:
        del lengths[min(range(1, len(lengths) - 1), key=lambda index: lengths[index] - lengths[index - 1])]
    return tuple(lengths)
