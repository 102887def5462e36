"""An event loop that keeps up with gRPC under load.

gRPC signals each event by writing one byte to a socket, and its callback reads one byte. asyncio runs that callback
once for each turn of the loop. Under load the socket fills up, and all calls together then get only one event a turn.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVarTuple

_Ts = TypeVarTuple("_Ts")


class GrpcEventLoop(asyncio.SelectorEventLoop):
    """Runs a socket's callback once for each byte that is waiting, so that one turn handles all of gRPC's events."""

    def add_reader(self, fd: Any, callback: Callable[[*_Ts], object], *args: *_Ts) -> None:
        def call_for_each_byte() -> None:
            with suppress(BlockingIOError):
                for _ in fd.recv(4096, socket.MSG_PEEK):
                    callback(*args)

        # gRPC passes a socket object. The MQTT client passes a file descriptor, and needs the usual behaviour.
        super().add_reader(fd, call_for_each_byte if isinstance(fd, socket.socket) else partial(callback, *args))
