"""Questions in GSM8K's form, and the number that a reply gives for one."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from edgespec.config.files import read_json_lines

MAX_QUESTION_CHARACTERS = 4000
# The longest reply.
MAX_TOKENS = 320
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?", re.ASCII)


class Question(NamedTuple):
    text: str
    answer: float

    @property
    def prompt(self) -> str:
        return f"{self.text}\nSolve it step by step, and end with the final number."

    @property
    def digest(self) -> str:
        return hashlib.sha256(" ".join(self.text.split()).encode()).hexdigest()[:12]


def last_number(text: str) -> float | None:
    numbers = _NUMBER.findall(text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def read_questions(path: Path) -> list[Question]:
    """Each once, in the file's order."""
    what = f"question of up to {MAX_QUESTION_CHARACTERS} characters with a number for an answer"
    questions = read_json_lines(path, _question, what, '{"question": "What is 2 + 3?", "answer": "5"}')
    return list({each.digest: each for each in questions}.values())


def _question(entry: Any) -> Question:
    text, answer = entry["question"].strip(), last_number(str(entry["answer"]))
    if answer is None or not (0 < len(text) <= MAX_QUESTION_CHARACTERS and text.encode()):
        raise ValueError
    return Question(text, answer)
