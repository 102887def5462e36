"""Reads questions in GSM8K's format, and extracts the numeric answer from a reply."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from edgespec.config.files import read_json_lines

MAX_QUESTION_CHARACTERS = 4000
MAX_REPLY_TOKENS = 320
# A number may have thousands separators and decimals. A "-" after a word or a ")" is a subtraction, and not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?", re.ASCII)


class Question(NamedTuple):
    text: str
    answer: float

    @property
    def prompt(self) -> str:
        return f"{self.text}\nSolve it step by step, and end with the final number."

    @property
    def digest(self) -> str:
        """Identifies the question in file names and in a head's file. Differences in white space do not change it."""
        normalized = " ".join(self.text.split())
        return hashlib.sha256(normalized.encode()).hexdigest()[:12]


def last_number(text: str) -> float | None:
    """Returns the last number in `text`, which counts as its answer, or None if it has no number."""
    numbers = _NUMBER.findall(text)
    if not numbers:
        return None
    return float(numbers[-1].replace(",", ""))


def read_questions(path: Path) -> list[Question]:
    """Returns the questions in a file of JSON lines, in order and without duplicates."""
    what = f"question of up to {MAX_QUESTION_CHARACTERS} characters with a number for an answer"
    questions = read_json_lines(path, _parse_question, what, '{"question": "What is 2 + 3?", "answer": "5"}')
    by_digest = {question.digest: question for question in questions}
    return list(by_digest.values())


def _parse_question(entry: Any) -> Question:
    """Raises a ValueError for a bad entry, which `read_json_lines` reports with its line number."""
    text = entry["question"].strip()
    answer = last_number(str(entry["answer"]))
    if answer is None or not 0 < len(text) <= MAX_QUESTION_CHARACTERS:
        raise ValueError
    # JSON can hold a lone surrogate, which cannot be tokenized. Encoding one raises a ValueError.
    text.encode()
    return Question(text, answer)
