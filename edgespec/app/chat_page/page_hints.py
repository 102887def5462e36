"""The hints and reports of a page that drafts, on their way from small POSTs to the verifier.

The verifier ends a device's reply if it breaks the protocol. A page's reply must survive whatever its worker does, so
a message that the verifier would refuse is refused or dropped here.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from edgespec.app.body_fields import malformed, read_flag, read_object
from edgespec.app.exchange import Json
from edgespec.core.errors import UsageError, check_range
from edgespec.core.messages import MAX_HINTS_PER_MESSAGE, Hint, Hints, Report
from edgespec.verifier.reply import MAX_HINTS_BETWEEN_COMMITS, message_cost

# A commit renews this allowance a moment after it has renewed the verifier's, which may then see up to twice as much.
_ALLOWANCE = MAX_HINTS_BETWEEN_COMMITS // 2
_REPORT_FIELDS = ("rtt_s", "pass_s", "acceptance")


class HintQueue:
    def __init__(self) -> None:
        # It is 0 until the verifier has opened the reply.
        self.vocabulary_size = 0
        self._messages: asyncio.Queue[Hints | Report] = asyncio.Queue()
        self._queued_cost = 0
        self._allowance = _ALLOWANCE

    def add(self, messages: Sequence[Hints | Report]) -> None:
        for message in messages:
            if isinstance(message, Hints) and any(hint.token >= self.vocabulary_size for hint in message.hints):
                raise UsageError(f"a hint's token is outside the vocabulary; send ids below {self.vocabulary_size}")
            cost = message_cost(message)
            if cost <= self._allowance:
                self._allowance -= cost
                self._queued_cost += cost
                self._messages.put_nowait(message)

    def renew_allowance(self) -> None:
        self._allowance = _ALLOWANCE - self._queued_cost

    async def get(self) -> Hints | Report:
        message = await self._messages.get()
        self._queued_cost -= message_cost(message)
        return message


def read_drafted(body: Json) -> list[Hints | Report]:
    """Each of `hints` is [position, parent key, token, probability]."""
    messages: list[Hints | Report] = []
    if report := read_object(body, "report"):
        figures = {name: report[name] for name in _REPORT_FIELDS if name in report}
        for name, value in figures.items():
            check_range(f"a report's {name}", value, 0, 1e6)
        messages.append(Report(has_model=read_flag(report, "has_model"), **figures))
    hints = body.get("hints", [])
    if not (isinstance(hints, list) and len(hints) <= MAX_HINTS_PER_MESSAGE):
        raise malformed("hints", hints, f"a list of up to {MAX_HINTS_PER_MESSAGE}")
    if hints:
        messages.append(Hints(tuple(map(_read_hint, hints))))
    return messages


def _read_hint(hint: Any) -> Hint:
    match hint:
        case [int(position), int(parent_key), int(token), float(probability) | int(probability)]:
            if min(position, parent_key, token) >= 0 and 0 <= probability <= 1:
                return Hint(position, parent_key, token, probability)
    raise malformed("a hint", hint, "its position, its parent's key, its token and its probability")
