"""What the operator has set for every request: a system prompt, and a cap on the length of a reply.

The system prompt's tokens are the one prefix that users share in the KV cache. To find them, two made-up chats are
rendered, and the tokens that both start with are taken. So no token that a user chose can ever be among them.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from functools import lru_cache

from edgespec.chat.vocabulary import common_length
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt, Message, TextPart

_PROBES = (
    ChatPrompt.from_text("a"),
    ChatPrompt((Message.from_text("system", "b"), Message.from_text("user", "c"))),
)


class OperatorRules:
    """Wraps `encode`, which applies the chat template to a request and tokenizes it."""

    def __init__(self, encode: Callable[[Open], Open], system_prompt: str, max_tokens: int | None) -> None:
        self._encode = encode
        self._system_prompt = system_prompt
        self._max_tokens = max_tokens
        # Some templates write the date before the system prompt.
        self._shared_prefix_on = lru_cache(1)(lambda _day: self._find_shared_prefix())

    @property
    def shared_prefix(self) -> tuple[int, ...]:
        """The tokens that a chat starts with, up to the end of the system prompt."""
        return self._shared_prefix_on(date.today())

    def encode(self, request: Open) -> Open:
        """A raw prompt gets no system prompt. Nor does a resumed reply, whose tokens have it already."""
        if self._system_prompt and isinstance(request.prompt, ChatPrompt):
            request = replace(request, prompt=self._with_system_prompt(request.prompt))
        request = self._encode(request)
        if self._system_prompt:
            request = request.copy_unchecked(shared_tokens=common_length(request.prompt_token_ids, self.shared_prefix))
        if self._max_tokens:
            request = request.copy_unchecked(max_tokens=min(request.max_tokens or self._max_tokens, self._max_tokens))
        return request

    def _with_system_prompt(self, prompt: ChatPrompt) -> ChatPrompt:
        """Many templates take only one system message, so a user's own is joined to the operator's."""
        first, *rest = prompt.messages
        if first.role == "system":
            joined = first._replace(parts=(TextPart(self._system_prompt + "\n"), *first.parts))
            return replace(prompt, messages=(joined, *rest))
        return replace(prompt, messages=(Message.from_text("system", self._system_prompt), first, *rest))

    def _find_shared_prefix(self) -> tuple[int, ...]:
        first, second = (self._encode(Open(self._with_system_prompt(probe))).prompt_token_ids for probe in _PROBES)
        return first[: common_length(first, second)]
