"""Reading questions, and finding the answer in a reply."""

import pytest

from edgespec import UsageError
from edgespec.wisv.questions import Question, last_number, read_questions


@pytest.mark.parametrize(
    ("text", "number"),
    [("so <<3*4=12>>\n#### 1,200", 1200), ("It is $3.50.", 3.5), ("9-4", 4), ("x = -4", -4), ("none", None)],
)
def test_the_answer_of_a_reply_is_its_last_number(text, number):
    assert last_number(text) == number


def test_duplicate_questions_and_blank_lines_are_skipped(tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text('{"question": "1 + 1?", "answer": 2}\r\n\r\n' * 2, "utf-8-sig")
    assert read_questions(path) == [Question("1 + 1?", 2)]


@pytest.mark.parametrize(
    "line",
    ['{"question": "Why?", "answer": "because"}', '{"question": "\\ud800", "answer": 2}'],
    ids=["no number", "lone surrogate"],
)
def test_the_error_for_a_bad_question_names_its_line(tmp_path, line):
    path = tmp_path / "questions.jsonl"
    path.write_text(f"\n{line}")
    with pytest.raises(UsageError, match="line 2"):
        read_questions(path)
