"""Speculative decoding between phones and an edge server: the phone drafts tokens, and the server verifies them.

The names exported here are the whole Python API. Start with `connect` or `connect_async`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from edgespec.core.errors import BusyError, EdgespecError, UsageError

if TYPE_CHECKING:
    from edgespec.core.engine import Chunk, Totals
    from edgespec.device.client import AsyncClient, AsyncReply, connect_async
    from edgespec.device.sync import Client, Reply, connect

__all__ = [
    "AsyncClient",
    "AsyncReply",
    "BusyError",
    "Chunk",
    "Client",
    "EdgespecError",
    "Reply",
    "Totals",
    "UsageError",
    "connect",
    "connect_async",
]

_LAZY_MODULES = {
    "Chunk": "edgespec.core.engine",
    "Totals": "edgespec.core.engine",
    "AsyncClient": "edgespec.device.client",
    "AsyncReply": "edgespec.device.client",
    "connect_async": "edgespec.device.client",
    "Client": "edgespec.device.sync",
    "Reply": "edgespec.device.sync",
    "connect": "edgespec.device.sync",
}


def __getattr__(name: str) -> object:
    """Imports the client on first use, so that `edgespec --help` does not wait for numpy and gRPC."""
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'edgespec' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
