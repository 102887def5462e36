"""Reads the fields that the bodies of several APIs have in common, the way that their senders mean them.

A value that makes no sense is passed on as it is, for `make_request` (core/reply_settings.py) to refuse by name.
"""

from typing import Any

from edgespec.app.exchange import Json
from edgespec.core.errors import UsageError, check_range
from edgespec.core.reply_settings import random_seed


def read_flag(body: Json, name: str, default: bool = False) -> bool:
    value = body.get(name)
    if value not in (None, True, False):
        raise UsageError(f"{name} is {repr(value)[:40]}; give true or false")
    return default if value is None else bool(value)


def read_object(body: Json, name: str) -> Json:
    """Returns a nested object without its null fields, or an empty one if it is absent."""
    value = body.get(name) or {}
    if not isinstance(value, dict):
        raise UsageError(f"{name} is {repr(value)[:40]}; give an object")
    return {key: item for key, item in value.items() if item is not None}


def read_whole_number(value: Any) -> Any:
    """JSON has one kind of number, and some languages write 6 as 6.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read_max_tokens(value: Any) -> Any:
    """The clients of llama.cpp and Ollama ask for no limit with -1."""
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
