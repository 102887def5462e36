"""How a prompt and its settings become a request, and how commits become totals."""

import numpy as np
import pytest

from edgespec.core.engine import Totals, record_commit
from edgespec.core.errors import UsageError
from edgespec.core.messages import Commit
from edgespec.core.prompt import TextPrompt, TokensPrompt
from edgespec.core.reply_settings import make_request

USER = {"role": "user", "content": "Hi"}
CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}}


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ("<s>", {"raw": True}, TextPrompt("<s>", special_tokens=False)),
        ("<s>", {"raw": True, "special_tokens": True}, TextPrompt("<s>", special_tokens=True)),
        ([0, 7], {}, TokensPrompt((0, 7))),
        ((np.int64(0), 7), {"raw": True}, TokensPrompt((0, 7))),
    ],
)
def test_a_raw_prompt_is_a_text_or_token_ids(prompt, settings, expected):
    assert make_request(prompt, settings).prompt == expected


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ([1, -1], {}, "a token id is -1"),
        ([2**32], {}, "a token id is 4294967296"),
        ([1, "a"], {}, "a token id is 'a'"),
        ([], {"raw": True}, "a raw prompt is empty"),
        ("Hi", {"special_tokens": True}, "only for a raw prompt"),
        ("Hi", {"raw": True, "continue_final_message": True}, "only for a chat"),
        ([USER], {"continue_final_message": True}, "no text to continue"),
        ([USER, {"role": "assistant", "tool_calls": [CALL]}], {"continue_final_message": True}, "no text to continue"),
        ("Hi", {"stop": ["a"] * 257}, "the number of stop strings is 257"),
    ],
)
def test_a_setting_that_does_not_fit_the_prompt_is_refused_by_name(prompt, settings, words):
    with pytest.raises(UsageError, match=words):
        make_request(prompt, settings)


def test_a_request_may_have_256_stop_strings():
    stops = tuple(map(str, range(256)))
    assert make_request("Hi", {"stop": stops}).stop == stops


def test_a_schema_is_strict_by_default():
    assert make_request("Hi", {"json_schema": {}}).strict_schema
    assert not make_request("Hi", {"json_schema": {}, "strict_schema": False}).strict_schema


def test_totals_have_the_first_commits_cached_tokens_and_the_last_ones_stop_string():
    totals = Totals(seed=0)
    record_commit(totals, Commit(10, (1,), "a", cached_tokens=8), 1.0)
    assert (totals.cached_tokens, totals.stop) == (8, None)
    # This is the first commit after a resume, which found the whole prompt in the cache.
    record_commit(totals, Commit(11, (2,), "", finish_reason="stop", cached_tokens=10, stop="b"), 2.0)
    assert (totals.cached_tokens, totals.stop) == (8, "b")
