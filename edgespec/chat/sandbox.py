"""Jinja's sandbox, with a limit on the work of one run of a chat template.

For each message, some templates search all the later ones, as gpt-oss's does for each tool call. Their time then grows
with the square of the chat's length, and a thread that runs a template cannot be cancelled. So the work is counted, in
look-ups of a field such as `message.role`. Unlike a deadline, that count is the same on every machine.
"""

import threading
from typing import Any

from jinja2 import Template
from jinja2.sandbox import SandboxedEnvironment

from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED, UsageError

_MAX_LOOKUPS = 1_000_000


class _Count(threading.local):
    """The look-ups of the run on this thread."""

    lookups = 0


class Sandbox(SandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        self._count = _Count()

    def run(self, template: Template, variables: dict[str, Any]) -> str:
        """Renders one of this sandbox's templates. Raises a UsageError once that is over the limit."""
        self._count.lookups = 0
        return template.render(variables)

    def getattr(self, obj: Any, attribute: str) -> Any:
        self._count_lookup()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        self._count_lookup()
        return super().getitem(obj, argument)

    def _count_lookup(self) -> None:
        self._count.lookups += 1
        if self._count.lookups > _MAX_LOOKUPS:
            # To a client, this is a context that is full, so the message has the words that litellm looks for.
            raise UsageError(
                f"the chat template takes over {_MAX_LOOKUPS:,} look-ups for this chat, which is the limit "
                "whatever this model's maximum context length is; leave out older messages and tool calls",
                code=CONTEXT_LENGTH_EXCEEDED,
            )
