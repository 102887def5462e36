"""The kinds of trouble that a user can make.

Each is a generator. It prepares, and then makes its trouble once for each `next`, and yields how the daemon answered.
The `Event` tells it when to give up.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import count
from threading import Event
from typing import NamedTuple

from benchmarks.isolation.office import POISON
from benchmarks.isolation.users import Ask, GrpcUser, HttpUser, RefusedError, User
from edgespec.core.messages import MAX_HINTS_PER_MESSAGE, Hint, Hints, Up
from edgespec.core.noise import PROMPT_KEY, child_key
from edgespec.core.prompt import Tool
from edgespec.wire.v1 import edgespec_pb2 as pb

_STORY = Ask("Write a story about a lighthouse.", max_tokens=400)
_MB = 1 << 20


def _read_reply(user: User, request: bytes, stop: Event, **options: object) -> str:
    reply = user.start(request, **options)
    try:
        for _ in reply.commits:
            if stop.is_set():
                break
    except RefusedError as refusal:
        return str(refusal)
    finally:
        reply.cancel()
    return "a reply"


def _asking(ask: Ask) -> Callable[[User, Event], Iterator[str]]:
    """Returns the trouble of sending one request again as soon as it has been answered."""

    def repeat(user: User, stop: Event) -> Iterator[str]:
        request = user.encode(ask)
        while True:
            yield _read_reply(user, request, stop)

    return repeat


def _cancel_large_prompts(user: User, stop: Event) -> Iterator[str]:
    for number in count():
        # Each prompt is new, so that no cache can help.
        reply = user.start(user.encode(Ask(f"{number} " + "The tide comes in. " * 17_000)))
        stop.wait(0.25)
        reply.cancel()
        yield "cancelled"


def _never_finish_uploads(user: HttpUser, stop: Event) -> Iterator[str]:
    body = b" " * (7 * _MB)
    with ExitStack() as uploads:
        for _ in range(20):
            # The daemon may hang up on an upload that it has refused.
            with suppress(OSError):
                uploads.callback(user.start(body, missing_bytes=_MB // 2).cancel)
            yield "held or refused"
        stop.wait()


def _send_wrong_hints(user: GrpcUser, stop: Event) -> Iterator[str]:
    key = PROMPT_KEY

    def answer(commit: pb.Commit) -> list[Up]:
        nonlocal key
        for token in commit.tokens:
            key = child_key(key, token)
        position = commit.position + len(commit.tokens)
        # The device claims to be sure of several long chains of tokens.
        hints = []
        for first_token in range(MAX_HINTS_PER_MESSAGE // 32):
            parent_key = key
            for depth in range(32):
                hints.append(Hint(position + depth, parent_key, 1000 + first_token, 1.0))
                parent_key = child_key(parent_key, 1000 + first_token)
        return [Hints(tuple(hints))]

    request = user.encode(_STORY)
    while True:
        key = PROMPT_KEY
        yield _read_reply(user, request, stop, answer=answer)


def _many_tools() -> tuple[Tool, ...]:
    properties = {f"field_{index}": {"type": "string", "description": "A value. " * 10} for index in range(48)}
    parameters = json.dumps({"type": "object", "properties": properties})
    return tuple(Tool(f"tool_{index}", "Does a thing.", parameters) for index in range(128))


class Trouble(NamedTuple):
    title: str
    make: Callable[..., Iterator[str]]
    users: tuple[type[User], ...] = (GrpcUser, HttpUser)


_SLOW_SCHEMA = json.dumps({"type": "string", "pattern": "^a{100000}$"})
_SPACES = (Tool("look_up", " " * 1_000_000),)
TROUBLES = (
    Trouble("An ordinary reply, for comparison", _asking(_STORY)),
    Trouble("Prompts that give NaN logits", _asking(Ask(f"A{POISON}"))),
    Trouble("A schema whose masks are slow", _asking(Ask("Write.", max_tokens=400, schema=_SLOW_SCHEMA))),
    Trouble("Prompts of 320 kB, each cancelled after 0.25 s", _cancel_large_prompts),
    Trouble("A tool described by 1 MB of spaces", _asking(Ask("Hello", tools=_SPACES))),
    Trouble("128 tools of 800 kB, with 16 choices on HTTP", _asking(Ask("Hello", tools=_many_tools(), choices=16))),
    Trouble("20 uploads of 7 MB that never finish", _never_finish_uploads, (HttpUser,)),
    Trouble("512 wrong hints after every commit", _send_wrong_hints, (GrpcUser,)),
)
