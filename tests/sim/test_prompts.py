"""Reading a file of prompts."""

import json

import pytest

from edgespec.core.errors import UsageError
from edgespec.sim.prompts import load_prompts


def load(tmp_path, *entries):
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, entries)))
    return load_prompts(tmp_path / "prompts.jsonl")


@pytest.mark.parametrize(
    ("categories", "task"),
    [
        (["QA", "qa", " Qa "], "qa"),
        (["Math Reasoning", "math-reasoning", "math_reasoning"], "math_reasoning"),
        (["STEM", "writing"], "conversation"),
        ([None, ""], ""),
    ],
)
def test_the_spellings_of_a_category_are_one_task(tmp_path, categories, task):
    prompts = load(tmp_path, *({"prompt": "Why?", "category": category} for category in categories))
    assert [prompt.task for prompt in prompts] == [task] * len(categories)


def test_keys_may_be_in_capitals(tmp_path):
    assert load(tmp_path, {"Prompt": "Why?", "Category": "qa"}) == [("qa", "Why?")]


@pytest.mark.parametrize("entry", [{"text": "Why?"}, {"prompt": ""}, {"prompt": None}])
def test_a_line_with_no_prompt_is_refused_with_the_keys_that_hold_one(tmp_path, entry):
    with pytest.raises(UsageError, match=r'line 2 .* text under "prompt", "question" or "turns"'):
        load(tmp_path, {"prompt": "Why?"}, entry)
