"""Rearranges a chat for a template that would refuse it as it is, or silently leave a part of it out.

Many templates take only one system message, at the start, and some take none. Some insist that the user and the
assistant alternate. Clients know none of this, so template.py tries each layout until one is rendered whole.
"""

from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import Any

# A message, in the shape that a chat template reads.
Turn = dict[str, Any]


def layouts(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Yields the chat as it is, then with one system message at most, and then with none."""
    yield turns
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
    yield _merge_neighbours(leading + _without_system_role(turns[len(leading) :]))
    yield _merge_neighbours(_without_system_role(turns))


def _merge_neighbours(turns: list[Turn]) -> list[Turn]:
    """Joins each run of turns of one role. A tool's results and the turns that call tools stay as they are."""
    merged = []
    for (_, uses_tools), group in groupby(turns, lambda turn: (turn["role"], _uses_tools(turn))):
        run = list(group)
        if uses_tools:
            merged += run
        else:
            merged.append(run[-1] | {"content": "\n\n".join(turn["content"] for turn in run)})
    return merged


def _uses_tools(turn: Turn) -> bool:
    return turn["role"] == "tool" or "tool_calls" in turn


def _without_system_role(turns: list[Turn]) -> list[Turn]:
    """As in llama-server, a system message becomes the first line of the user's message that follows it.

    If none follows, it becomes a message of the user's by itself.
    """
    rewritten: list[Turn] = []
    follows_system = False
    for turn in _merge_neighbours(turns):
        if turn["role"] == "system":
            rewritten.append({"role": "user", "content": turn["content"]})
        elif turn["role"] == "user" and follows_system:
            rewritten[-1] = turn | {"content": f"{rewritten[-1]['content']}\n{turn['content']}"}
        else:
            rewritten.append(turn)
        follows_system = turn["role"] == "system"
    return rewritten
