"""The sampling noise and the prefix keys that the device and the server both compute.

Sampling uses the Gumbel-max trick: the sampled token is the argmax of logit / temperature plus Gumbel noise. Here that
noise is a hash of the seed, the position and the token id. A draft model that adds the same noise to similar logits
usually picks the token that the target will, at any temperature, and no distribution has to cross the network.

A prefix key is a running hash of a reply's tokens. A hint names its parent by that key.

protos/README.md specifies both, with test vectors. They are part of the protocol, and must never change.
"""

from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

# An array of uint32, whose arithmetic wraps around.
Ids = NDArray[Any]
_Word = TypeVar("_Word", int, Ids)
_MASK = 0xFFFFFFFF
_GOLDEN = 0x9E3779B9
_FIRST_FACTOR = 0x85EBCA6B
_SECOND_FACTOR = 0xC2B2AE35

# Every prompt has this key. The keys of the reply's tokens follow from it.
PROMPT_KEY = 0


def _mix(x: _Word) -> _Word:
    """MurmurHash3's 32-bit finaliser."""
    x = ((x ^ (x >> 16)) * _FIRST_FACTOR) & _MASK
    x = ((x ^ (x >> 13)) * _SECOND_FACTOR) & _MASK
    mixed: _Word = x ^ (x >> 16)
    return mixed


def child_key(parent_key: int, token: int) -> int:
    """Returns the key of a prefix after `token` is appended to it."""
    return _mix(_mix((parent_key + _GOLDEN) & _MASK) ^ token)


def choice_seed(seed: int, index: int) -> int:
    """Returns the seed for one of a request's `n` choices. The first choice keeps the request's own seed."""
    return (seed + index * 0x9E3779B97F4A7C15) % 2**64


def _position_hash(seed: int, position: _Word) -> _Word:
    low_seed = seed & _MASK
    high_seed = seed >> 32
    position_hash: _Word = _mix(_mix(_mix((position + _GOLDEN) & _MASK) ^ low_seed) ^ high_seed)
    return position_hash


def hash32(seed: int, position: _Word, tokens: Ids) -> Ids:
    """Returns the hash from which `gumbel` makes each token's noise at `position`."""
    hashes: Ids = _mix(_mix(tokens) ^ _position_hash(seed, position))
    return hashes


def high_hashes(seed: int, position: int, count: int, least: int) -> NDArray[np.bool_]:
    """Returns a mask of the tokens below `count` whose hash is, in its top 16 bits, at least `least`.

    This makes a quarter of the passes over the vocabulary that `hash32` does. The first step of `_mix` distributes over
    xor, so it can be done once for all positions. Its last step leaves the top 16 bits alone, so it can be left out.
    """
    position_hash = _position_hash(seed, position)
    x = _half_mixed(count) ^ (position_hash ^ (position_hash >> 16))
    x *= _FIRST_FACTOR
    x ^= x >> 13
    x *= _SECOND_FACTOR
    return x >= (least & 0xFFFF0000)


@cache
def _half_mixed(count: int) -> Ids:
    x: Ids = _mix(np.arange(count, dtype=np.uint32))
    x ^= x >> 16
    return x


def gumbel(hashes: Ids) -> NDArray[np.float64]:
    """Returns the noise -log(-log(u)) for u = (hash + 0.5) / 2^32, which lies between -3.13 and 22.88.

    It must be computed in float64, because in float32 the largest u would round to 1.
    """
    return -np.log(-np.log((hashes + 0.5) / 2.0**32))
