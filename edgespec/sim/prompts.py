"""The prompts for benchmarks and recordings: a file of JSON lines, or the twelve that are built in."""

import random
import re
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from edgespec.config.files import read_json_lines

# Spec-Bench splits its conversation task into these eight categories.
_CONVERSATION_LABELS = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")


class TaskPrompt(NamedTuple):
    """A prompt, with the kind of task that it belongs to. The built-in ones follow Spec-Bench's six tasks."""

    task: str
    text: str


_BRIDGE = (
    "The town's old swing bridge closed on Monday after inspectors found cracks in two of the four bearings that let "
    "it turn. About nine thousand cars cross it each day, and they must now take a detour of eleven kilometres. The "
    "council expects repairs to last until October and to cost 2.4 million, a third of its yearly budget for roads. "
    "Shop owners on the east bank fear losing their summer trade, and have asked for a free ferry for people on foot. "
    "The harbour master says that the bridge will be left open to ships, so the port is not affected."
)
_BEES = (
    "Honey bees survive winter by clustering around their queen. Workers in the core shiver their flight muscles to "
    "make heat, while those on the outside pack tightly to keep it in, and the two groups slowly change places. The "
    "colony lives on stored honey, and may eat twenty kilograms before spring. Damp kills more colonies than cold "
    "does, because water that condenses under the roof drips back on the cluster. Keepers therefore leave a small "
    "vent open, and lift the hive in February to judge by its weight whether it needs feeding."
)
_BUILT_IN = (
    TaskPrompt("conversation", "Write a short letter to a neighbour, asking them to water my plants while I am away."),
    TaskPrompt("conversation", "Write a Python function that merges two sorted lists, and explain how it works."),
    TaskPrompt("translation", "Translate German to English: Wegen des Sturms bleiben morgen alle Schulen der Stadt "
               "geschlossen, und die Züge nach Norden fahren erst wieder, wenn die Gleise geräumt sind."),
    TaskPrompt("translation", "Translate French to English: Le musée ouvrira une nouvelle salle au printemps, où les "
               "visiteurs pourront voir des cartes anciennes qui n'ont jamais été montrées au public."),
    TaskPrompt("summarization", f"Summarize: {_BRIDGE}"),
    TaskPrompt("summarization", f"Summarize: {_BEES}"),
    TaskPrompt("qa", "Why is the sea salty, when rivers are not?"),
    TaskPrompt("qa", "What is the difference between a virus and a bacterium?"),
    TaskPrompt("math_reasoning", "A baker makes 12 trays of 18 rolls. She sells three quarters of the rolls and gives "
               "14 away. How many are left? Show your steps."),
    TaskPrompt("math_reasoning", "A train covers 150 km in 2 hours, then 90 km in 1 hour. What is its average speed? "
               "Show your steps."),
    TaskPrompt("rag", f"{_BRIDGE}\n\nWho is hurt by the closure of the bridge, and how?"),
    TaskPrompt("rag", f"{_BEES}\n\nWhat do keepers do to help bees through the winter, and why?"),
)  # fmt: skip


def load_prompts(path: Path | None) -> list[TaskPrompt]:
    """Returns the file's prompts, or the built-in ones.

    Each task's prompts are shuffled in a fixed way, and the tasks take turns. So the first N are a fair sample.
    """
    example = '{"prompt": "Why is the sea salty?"}'
    what = 'JSON object with text under "prompt", "question" or "turns"'
    prompts = read_json_lines(path, _parse_prompt, what, example) if path else _BUILT_IN
    by_task = defaultdict(list)
    for prompt in prompts:
        by_task[prompt.task].append(prompt)
    for task, task_prompts in by_task.items():
        random.Random(task).shuffle(task_prompts)
    return [prompt for turn in zip_longest(*by_task.values()) for prompt in turn if prompt]


def _parse_prompt(entry: Any) -> TaskPrompt:
    """Takes the first of `turns` (Spec-Bench), or `question` (GSM8K), or `prompt` (HumanEval)."""
    entry = {key.strip().lower(): value for key, value in entry.items()}
    turns = entry.get("turns") or [entry.get("question") or entry["prompt"]]
    text = turns[0] if isinstance(turns, list) else turns
    category = _task_name(entry.get("category"))
    if not text.strip():
        raise ValueError
    # JSON can hold a lone surrogate, which is not text. Encoding one raises a ValueError.
    (category + text).encode()
    return TaskPrompt("conversation" if category in _CONVERSATION_LABELS else category, text)


def _task_name(category: object) -> str:
    """Gives one name to a category's spellings, such as "Math Reasoning" and "math_reasoning"."""
    if category is None:
        return ""
    return re.sub(r"[\s_-]+", "_", str(category).strip().casefold())
