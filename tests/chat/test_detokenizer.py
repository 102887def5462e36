from hypothesis import given, settings
from hypothesis import strategies as st

from edgespec.chat.detokenizer import Detokenizer
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import Open
from edgespec.core.prompt import TokensPrompt

LETTERS = "ab\né👧"


@settings(derandomize=True, max_examples=400)
@given(st.text(LETTERS, max_size=20), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3), st.integers(1, 5))
def test_text_ends_before_the_first_whole_stop_however_tokens_divide_it(whole, stops, size):
    expected = whole
    for end in range(len(whole), 0, -1):
        if ending := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end - max(ending)]
    data = whole.encode()
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    text = Detokenizer(
        Open(TokensPrompt((0,)), stop=tuple(stops)), Vocabulary(pieces, pieces, frozenset([len(pieces)]))
    )
    released = ""
    for token in range(len(pieces) + 1):
        released += (said := text.follow(token, last=False)).text
        if said.finish_reason:
            break
    assert released == expected
    assert (token < len(pieces)) == (expected != whole)
