"""The engine interface: all that the HTTP layer needs in order to generate a reply.

An engine starts a reply from an `Open` request, streams a `Chunk` for each step of the target model, and can cancel the
reply. The HTTP layer does not know where the target model runs. device/remote_engine.py has the engine that talks to a
daemon over gRPC, and server/local_engine.py the one inside the daemon. Both turn the verifier's `Commit` messages into
chunks and totals with `record_commit`.
"""

import hashlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Protocol

from edgespec.core.messages import Commit, Down, FinishReason, Hints, Logprobs, ModelInfo, Open, Report, Source
from edgespec.core.prompt import ToolCall


@dataclass(frozen=True)
class Chunk:
    """What one step committed.

    The first `accepted` of the tokens were drafted. `accepted_text` is their text, and `text` starts with it.
    """

    text: str
    tokens: tuple[int, ...]
    accepted: int
    accepted_text: str
    logprobs: tuple[Logprobs, ...]
    reasoning: str
    tool_calls: tuple[ToolCall, ...]


@dataclass
class Totals:
    """The output and the statistics of a reply so far. They may be ahead of the last chunk that was read."""

    seed: int
    model: str = ""
    # True if the draft model generated the text by itself, with no target model to verify it.
    alone: bool = False
    queue_place: int = 0
    prompt_tokens: int = 0
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    accepted: int = 0
    # The tokens that a lossy rule accepted although the target model picked others.
    relaxed: int = 0
    steps: int = 0
    ttft_s: float = 0.0
    tokens_per_s: float = 0.0
    rtt_s: float = 0.0
    uplink_bytes: int = 0
    downlink_bytes: int = 0
    drafter_busy_s: float = 0.0
    energy_j: float = 0.0
    # How many of the prompt's tokens the server found in its prefix cache.
    cached_tokens: int = 0
    # The stop string that ended the reply, if one did.
    stop: str | None = None
    # How many tokens arrived at `ttft_s`. They took no time to follow the first, so `tokens_per_s` leaves them out.
    first_commit_tokens: int = 0
    # Who drafted each of `tokens`. It is None for one that was not drafted, or if the server did not say.
    sources: list[Source | None] = field(default_factory=list)


class EngineReply(Protocol):
    """One reply, which is iterated over once. If it fails, the iteration raises an EdgespecError."""

    totals: Totals

    async def wait_until_admitted(self) -> None:
        """Returns once the request has passed every check, which is before its prompt is prefilled, or raises.

        From then on `totals` has the model's name and the number of tokens in the prompt.
        """

    def __aiter__(self) -> AsyncIterator[Chunk]: ...

    def cancel(self) -> None:
        """Stops generating. This is safe to call at any time, so a reader calls it whenever it stops reading."""


class Follower(Protocol):
    """A client of the HTTP layer that follows a reply message by message, and may draft for it: the chat page."""

    def observe(self, message: Down) -> None:
        """Takes a message from the verifier. The reply's totals include it already."""

    def observe_break(self) -> None:
        """Learns that the engine has lost its daemon, and tries to resume the reply."""

    async def next_message(self) -> Hints | Report:
        """Returns the next message for the verifier. An engine that drafts by itself never asks."""


class Engine(Protocol):
    @property
    def target(self) -> ModelInfo | None:
        """The target model, or None if that is not known yet."""

    async def is_healthy(self) -> bool:
        """Returns whether the target model would take a request now."""

    def start_reply(self, request: Open, user: str, follower: Follower | None = None) -> EngineReply:
        """Returns the reply to `request`. The engine may put off the work until the reply is waited for.

        Each user has a separate prefix cache, so that one cannot learn of another's prompts by timing. The engine
        therefore fills in the request's `credential` and `reply_id`. `user` is empty where there is no authentication.
        """


def user_credential(secret: bytes, user: str) -> bytes:
    """Returns the credential of one user's prefix cache. Only the engine that has `secret` can make it."""
    return hashlib.sha256(secret + user.encode()).digest()[:16]


def record_commit(totals: Totals, commit: Commit, elapsed_s: float) -> Chunk:
    """Adds a commit that came `elapsed_s` after the reply began to `totals`, and returns its chunk.

    The engine itself fills in the rest: which model generated the text, and the link's and the device's figures.
    """
    totals.queue_place = 0
    totals.prompt_tokens = commit.position - len(totals.tokens)
    # A resumed reply may find its own tokens in the cache, which saved nothing on the prompt.
    if not totals.tokens:
        totals.cached_tokens = commit.cached_tokens
    totals.text += commit.text
    totals.reasoning += commit.reasoning
    totals.tool_calls += commit.tool_calls
    totals.tokens += commit.tokens
    totals.sources += commit.sources[: len(commit.tokens)]
    totals.sources += [None] * (len(totals.tokens) - len(totals.sources))
    totals.finish_reason = commit.finish_reason
    totals.stop = commit.stop or None
    totals.accepted += commit.accepted
    totals.relaxed += commit.relaxed
    if commit.tokens:
        totals.steps += 1
    if not totals.first_commit_tokens:
        totals.first_commit_tokens = len(commit.tokens)
        totals.ttft_s = elapsed_s
    if elapsed_s > totals.ttft_s:
        totals.tokens_per_s = (len(totals.tokens) - totals.first_commit_tokens) / (elapsed_s - totals.ttft_s)
    return Chunk(
        text=commit.text,
        tokens=commit.tokens,
        accepted=commit.accepted,
        accepted_text=commit.text.encode()[: commit.accepted_bytes].decode(errors="ignore"),
        logprobs=commit.logprobs,
        reasoning=commit.reasoning,
        tool_calls=commit.tool_calls,
    )
