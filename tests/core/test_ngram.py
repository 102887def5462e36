import random

from edgespec.core.interfaces import Match
from edgespec.core.ngram import Corpus, Ngram
from edgespec.draft_models.guess_tokens import TokenGuesser


def followers(text, tail):
    """By brute force: (length of the match, token) for each place."""
    for place, token in enumerate(text):
        length = 0
        while length < min(place, len(tail), 32) and text[place - length - 1] == tail[-length - 1]:
            length += 1
        yield length, token


def test_lookup_follows_the_latest_of_the_longest_matches():
    for seed in range(60):
        rng, lookup, prefix = random.Random(seed), Ngram(), []
        # One of them would be a surrogate in a string.
        ids = [0, 0xD800, 150_000][: 1 + seed % 3]
        for _ in range(12):
            prefix += rng.choices(ids, k=rng.randint(1, 8))
            path = rng.choices(ids, k=rng.randint(0, 3))
            length, token = max(reversed(list(followers(prefix, prefix + path))), key=lambda each: each[0])
            assert lookup(prefix, path) == (Match(token, length) if length else None)


def test_a_corpus_gives_the_commonest_token_after_its_longest_match():
    for seed in range(100):
        rng = random.Random(seed)
        texts, tail = [rng.choices(range(4), k=rng.randint(0, 40)) for _ in range(3)], rng.choices(range(4), k=8)
        found = [each for text in texts for each in followers(text, tail)]
        longest, match = max((length for length, _ in found), default=0), Corpus(texts).find(tail, 1)
        if longest < 2:
            assert match is None
        else:
            assert (match.length, match.from_corpus) == (longest, True)
            assert found.count((longest, match.token)) == max(found.count((longest, each)) for each in range(4))


def test_the_reply_s_own_match_wins_a_tie_with_the_corpus():
    assert Ngram(Corpus([[1, 2, 7]]))([1, 2, 3, 1, 2], ()) == Match(3, 2)
    assert Ngram(Corpus([[3, 1, 2, 7]]))([1, 2, 3, 1, 2], ()) == Match(7, 3, from_corpus=True)
    assert Ngram(Corpus([]))([1, 2, 3], ()) is None


def test_the_speller_merges_the_lowest_ids_first():
    assert TokenGuesser([b"a", b"b", b"c", b" ", b"bc", b"ab", b" a", b""])("abc ab?") == [0, 4, 3, 5]
