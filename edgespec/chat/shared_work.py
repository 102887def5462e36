"""Lets the choices of one request, which differ only in their seeds, share the work of opening a reply."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

_T = TypeVar("_T")
_MAX_RESULTS = 8


@dataclass
class _Entry(Generic[_T]):
    result: _T | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class SharedWork(Generic[_T]):
    """Keeps the last few results. Unlike with `lru_cache`, threads that want the same one at once compute it once."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry[_T]] = {}
        self._lock = threading.Lock()

    def result(self, credential: bytes, key: Hashable, compute: Callable[[], _T]) -> _T:
        """As in the prefix cache, only requests with the same credential share, so that timing gives nothing away."""
        if not credential:
            return compute()
        with self._lock:
            entry = self._entries.pop((credential, key), _Entry())
            self._entries[credential, key] = entry
            if len(self._entries) > _MAX_RESULTS:
                del self._entries[next(iter(self._entries))]
        with entry.lock:
            if entry.result is None:
                entry.result = compute()
            return entry.result
