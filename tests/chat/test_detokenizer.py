from hypothesis import given, settings
from hypothesis import strategies as st

from edgespec.chat.detokenizer import Detokenizer
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.messages import Open
from edgespec.core.prompt import TokensPrompt

# Characters of one, two and four bytes, so that tokens often end inside one.
LETTERS = "ab\né👧"


def text_before_first_stop(text, stops):
    """The first stop string is the one that ends first. Of those that end together, it is the longest."""
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)]
    return text


@settings(derandomize=True, max_examples=400)
@given(
    text=st.text(LETTERS, max_size=20),
    stops=st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3),
    token_bytes=st.integers(1, 5),
)
def test_text_ends_before_the_first_stop_string_however_tokens_divide_it(text, stops, token_bytes):
    data = text.encode()
    pieces = [data[start : start + token_bytes] for start in range(0, len(data), token_bytes)]
    end_token = len(pieces)
    request = Open(TokensPrompt((0,)), stop=tuple(stops))
    detokenizer = Detokenizer(request, Vocabulary(pieces, pieces, frozenset([end_token])))

    released = ""
    for token in range(end_token + 1):
        delta = detokenizer.follow(token, last=False)
        released += delta.text
        if delta.finish_reason:
            break

    expected = text_before_first_stop(text, stops)
    assert released == expected
    stopped_early = token < end_token
    assert stopped_early == (expected != text)
    assert delta.stop in (stops if stopped_early else [""])
    assert text.startswith(released + delta.stop)
