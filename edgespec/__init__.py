"""Phones draft, an edge server verifies. The names here are the whole Python API; see docs/reference/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from edgespec.core.errors import BusyError, EdgespecError, UsageError

if TYPE_CHECKING:
    from edgespec.device.client import AsyncClient, AsyncReply, Chunk, Totals, connect_async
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


def __getattr__(name: str) -> object:
    """Imports the client on first use, so that `edgespec --help` does not wait for numpy and gRPC."""
    if name not in __all__:
        raise AttributeError(f"module 'edgespec' has no attribute {name!r}")
    module = "sync" if name in ("Client", "Reply", "connect") else "client"
    return getattr(import_module(f"edgespec.device.{module}"), name)
