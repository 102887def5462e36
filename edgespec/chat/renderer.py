"""Runs a model's Jinja chat template, and makes sure that all of a chat's instructions and tools reach its text."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError

from edgespec.chat.generic_tools import with_calls_as_text
from edgespec.chat.layouts import Turn, layouts
from edgespec.chat.sandbox import Sandbox
from edgespec.core.errors import UsageError
from edgespec.core.prompt import REASONING_EFFORTS

# Hugging Face's {% generation %} block marks the assistant's text for training, and Jinja does not know it.
_GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")
# Most templates read a past turn's thinking from `reasoning_content`. The others use one of these keys.
_OTHER_THINKING_KEYS = ("reasoning", "thinking", "thought")


class Renderer:
    """A compiled template. `special_tokens` has the spellings of `bos_token` and `eos_token`."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._sandbox = Sandbox()
        # Jinja's own filter sorts keys and escapes for HTML, and no model was trained on that.
        self._sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        self._sandbox.globals |= {**special_tokens, "raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            # A {% with %} block renders its body and does nothing else.
            self._template = self._sandbox.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise UsageError(f"the chat template is malformed: {error}; give a sound one as --chat-template") from None
        self.thinking_keys = ("reasoning_content",) if "reasoning_content" in source else _OTHER_THINKING_KEYS
        # Some templates of vision models read a message's content only as a list of parts.
        self._needs_parts = not self._prints("Hello") and self._prints(_as_parts("Hello"))

    def render(self, **variables: Any) -> str:
        """Runs the template once. A template is a program, so this can raise any exception."""
        if self._needs_parts:
            variables["messages"] = [turn | {"content": _as_parts(turn["content"])} for turn in variables["messages"]]
        return self._sandbox.run(self._template, {"date_string": _strftime_now("%d %b %Y")} | variables)

    def render_whole(self, turns: list[Turn], variables: dict[str, Any]) -> str:
        """Renders the first layout of the chat from which nothing is left out, or raises a UsageError."""
        variables = self._with_known_effort(variables)
        probe = _Probe(turns)
        reasons = []
        for layout, probe_layout in zip(_all_layouts(turns), _all_layouts(probe.turns), strict=True):
            try:
                if probe.marks:
                    probe.check(self.render(messages=probe_layout, **variables))
                text = self.render(messages=layout, **variables)
                _check_has_tools(text, variables.get("tools", ()))
            except UsageError:  # The chat is too much work for the sandbox, and would be in any layout.
                raise
            except Exception as error:
                reasons.append(" ".join(str(error).split())[:300])
            else:
                return text
        raise UsageError(f"the model's chat template refused the messages: {reasons[0]}; change them")

    def _prints(self, content: object) -> bool:
        try:
            return "Hello" in self._sandbox.run(self._template, {"messages": [{"role": "user", "content": content}]})
        except Exception:
            return False

    def _with_known_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """A template may refuse some levels of effort. It then gets the nearest that it knows."""
        effort = variables.get("reasoning_effort")
        if effort not in REASONING_EFFORTS:
            return variables
        level = REASONING_EFFORTS.index(effort)
        # No other level can stand in for "none".
        candidates = REASONING_EFFORTS[1:] if level else (effort,)
        for candidate in sorted(candidates, key=lambda other: abs(REASONING_EFFORTS.index(other) - level)):
            changed = variables | {"reasoning_effort": candidate}
            try:
                self.render(messages=[{"role": "user", "content": "Hi"}], **changed)
            except Exception:
                continue
            return changed
        return {name: value for name, value in variables.items() if name != "reasoning_effort"}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _all_layouts(turns: list[Turn]) -> Iterator[list[Turn]]:
    yield from layouts(turns)
    # A template may insist that each of the assistant's turns has its thinking, even if that is empty.
    turns = [{"reasoning_content": ""} | turn if turn["role"] == "assistant" else turn for turn in turns]
    yield from layouts(turns)
    # A template with a form of calls may still refuse a chat's history, such as two calls in one turn.
    yield from layouts(with_calls_as_text(turns))


class _Probe:
    """A copy of a chat with a mark in place of each part that must not be lost.

    The parts themselves cannot be looked for in a template's text, because it may escape or edit them.
    """

    def __init__(self, turns: list[Turn]) -> None:
        self._prefix = f"{secrets.randbits(64):020}"
        # What each mark stands for.
        self.marks: dict[str, str] = {}
        self.turns = [self._marked(turn) for turn in turns]

    def check(self, text: str) -> None:
        if lost := self.marks.keys() - re.findall(rf"{self._prefix}\d{{7}}", text):
            raise TemplateError(f"it leaves out {self.marks[min(lost)]}")

    def _marked(self, turn: Turn) -> Turn:
        if turn["role"] in ("system", "tool"):
            return turn | {"content": self._new_mark(f"a {turn['role']} message")}
        if "tool_calls" not in turn:
            return turn
        calls = [
            call | {"function": call["function"] | {"name": self._new_mark("a tool call")}}
            for call in turn["tool_calls"]
        ]
        return turn | {"tool_calls": calls}

    def _new_mark(self, meaning: str) -> str:
        mark = f"{self._prefix}{len(self.marks):07}"
        self.marks[mark] = meaning
        return mark


def _check_has_tools(text: str, tools: list[dict[str, Any]]) -> None:
    for tool in tools:
        if tool["function"]["name"] not in text:
            raise TemplateError(f"it leaves out the tool {tool['function']['name']}")


def _strftime_now(date_format: str) -> str:
    return datetime.now().strftime(date_format)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
