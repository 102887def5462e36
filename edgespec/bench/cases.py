"""Chooses the prompts of a benchmark script, and makes its cases."""

from collections.abc import Sequence
from pathlib import Path

from edgespec.bench.runs import Case
from edgespec.bench.timing import TEMPERATURES
from edgespec.core.errors import UsageError
from edgespec.sim.prompts import TaskPrompt, load_prompts

# With longer prompts, most of a run would be prefill.
_MAX_SHORT_CHARACTERS = 400


def load_short_texts(path: Path | None, count: int) -> list[str]:
    """Returns the first `count` short prompts of a file, or with no `path`, of the built-in ones."""
    texts = [prompt.text for prompt in load_prompts(path) if len(prompt.text) <= _MAX_SHORT_CHARACTERS]
    if not texts:
        raise UsageError(f"no prompt has {_MAX_SHORT_CHARACTERS} characters or fewer; give shorter ones")
    return texts[:count]


def at_each_temperature(prompts: Sequence[TaskPrompt], max_tokens: int) -> list[Case]:
    """Returns a greedy case and a sampled one for each prompt."""
    return [
        Case(prompt.text, seed, temperature, max_tokens)
        for seed, prompt in enumerate(prompts)
        for temperature in TEMPERATURES
    ]
