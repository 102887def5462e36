"""The randomness and the prefix keys that both sides compute. protos/README.md specifies them; they never change."""

from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[Any]  # uint32, whose arithmetic wraps
_Word = TypeVar("_Word", int, Ids)
_MASK = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9
_FIRST, _SECOND = 0x85EBCA6B, 0xC2B2AE35

# The key of the prompt, where every reply's keys start.
PROMPT_KEY = 0


def _mix(x: _Word) -> _Word:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * _FIRST & _MASK
    x = (x ^ x >> 13) * _SECOND & _MASK
    mixed: _Word = x ^ x >> 16
    return mixed


def child_key(parent_key: int, token: int) -> int:
    return _mix(_mix(parent_key + _GOLDEN & _MASK) ^ token)


def choice_seed(seed: int, index: int) -> int:
    """The seed of each of several replies to one request. The first keeps the request's."""
    return (seed + index * 0x9E3779B97F4A7C15) % 2**64


def _stream(seed: int, position: _Word) -> _Word:
    stream: _Word = _mix(_mix(_mix(position + _GOLDEN & _MASK) ^ seed & _MASK) ^ seed >> 32)
    return stream


def hash32(seed: int, position: _Word, tokens: Ids) -> Ids:
    hashes: Ids = _mix(_mix(tokens) ^ _stream(seed, position))
    return hashes


def high_hashes(seed: int, position: int, count: int, least: int) -> NDArray[np.bool_]:
    """Which of the first `count` tokens have a hash whose top 16 bits reach those of `least`.

    It takes a quarter of hash32's passes: a mix's first step distributes over xor, and its last keeps the top bits.
    """
    stream = _stream(seed, position)
    x = _half_mixed(count) ^ (stream ^ stream >> 16)
    x *= _FIRST
    x ^= x >> 13
    x *= _SECOND
    return x >= least & 0xFFFF0000


@cache
def _half_mixed(count: int) -> Ids:
    x: Ids = _mix(np.arange(count, dtype=np.uint32))
    x ^= x >> 16
    return x


def gumbel(hashes: Ids) -> NDArray[np.float64]:
    """-log(-log(u)) with u = (hash + 0.5) / 2^32, which lies between -3.13 and 22.88. In float32, u would reach 1."""
    return -np.log(-np.log((hashes + 0.5) / 2.0**32))
