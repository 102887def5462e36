"""Reads the fields that the bodies of several APIs have in common, the way that their senders mean them.

A value that makes no sense is passed on as it is, for `make_request` (core/reply_settings.py) to refuse by name.
"""

from collections.abc import Iterable
from typing import Any

from edgespec.app.exchange import Json
from edgespec.core.errors import UsageError, check_range
from edgespec.core.reply_settings import random_seed


def read_flag(body: Json, name: str, default: bool = False) -> bool:
    value = body.get(name)
    if value not in (None, True, False):
        raise malformed(name, value, "true or false")
    return default if value is None else bool(value)


def read_object(body: Json, name: str) -> Json:
    """Returns a nested object without its null fields, or an empty one if it is absent."""
    value = body.get(name) or {}
    if not isinstance(value, dict):
        raise malformed(name, value, "an object")
    return {key: item for key, item in value.items() if item is not None}


def read_objects(body: Json, name: str) -> list[Json]:
    value = body.get(name) or []
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise malformed(name, value, "a list of objects")
    return value


def read_text(body: Json, name: str) -> str:
    value = body.get(name)
    if not isinstance(value, str | None):
        raise malformed(name, value, "a string")
    return value or ""


def read_whole_number(value: Any) -> Any:
    """JSON has one kind of number, and some languages write 6 as 6.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_limit(value: Any) -> Any:
    """Reads `max_tokens` or `top_k`. The clients of llama.cpp, vLLM and Ollama ask for no limit with -1."""
    return None if value == -1 else read_whole_number(value)


def read_seed(value: Any) -> int:
    """The clients of llama.cpp and Ollama ask for a random seed with -1."""
    if value in (None, -1):
        return random_seed()
    seed: int = read_whole_number(value)
    check_range("seed", seed, -(2**63), 2**64 - 1, whole=True)
    return seed % (1 << 64)


def read_stops(value: Any) -> list[Any]:
    """An empty stop string is what a blank box in a client's settings sends."""
    stops = value if isinstance(value, list) else [value]
    return [stop for stop in stops if stop not in (None, "")]


def refuse_fields(body: Json, names: Iterable[str]) -> None:
    """Clients often send an unsupported field with a value that is empty, zero or false. That is let through."""
    for name in names:
        if body.get(name):
            raise unsupported(name)


def malformed(name: str, value: object, wanted: str) -> UsageError:
    return UsageError(f"{name} is {repr(value)[:40]}; give {wanted}")


def unsupported(what: str) -> UsageError:
    return UsageError(f"{what} is not supported, and would change the reply; leave it out")
