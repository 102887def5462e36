"""The daemon's life. The event loop owns the verifier, and one other thread runs the target."""

import asyncio
import logging
import signal
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVarTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from edgespec.core.errors import EdgespecError
from edgespec.core.interfaces import Target
from edgespec.core.messages import Open
from edgespec.credentials.folder import Credentials
from edgespec.server.calls import Calls, stopping
from edgespec.server.metrics import Metrics, serve_metrics
from edgespec.verifier.verifier import Verifier
from edgespec.wire import codec
from edgespec.wire.address import format_address
from edgespec.wire.v1 import edgespec_pb2 as pb

MAX_CALLS = 8192
_STOP_GRACE_S = 2.0
_OPTIONS = (
    ("grpc.so_reuseport", 0),
    # Devices ping during replies. The server pings too, to free the cache of a device that has vanished.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_time_ms", 60_000),
    # Bandwidth probes are pings, whose answers would take up a thin uplink.
    ("grpc.http2.bdp_probe", 0),
)

_Ts = TypeVarTuple("_Ts")
log = logging.getLogger("edgespec")


@dataclass(frozen=True)
class NetworkSettings:
    """`serve`'s flags of the same names."""

    listen: tuple[str, int]
    credentials: Credentials | None = None
    metrics: tuple[str, int] | None = None
    broker: str | None = None
    advertise: str | None = None
    drain_s: float = 10.0
    device_replies: int = 16


class _Loop(asyncio.SelectorEventLoop):
    """gRPC signals each event with a byte on a socket, and reads one byte for each turn of the loop.

    Under load that socket fills, and all calls together then get one event a turn. Here a turn reads every byte.
    """

    def add_reader(self, fd: Any, callback: Callable[[*_Ts], object], *args: *_Ts) -> None:
        def read_all() -> None:
            with suppress(BlockingIOError):
                for _ in fd.recv(4096, socket.MSG_PEEK):
                    callback(*args)

        # The MQTT client passes a number.
        super().add_reader(fd, read_all if isinstance(fd, socket.socket) else partial(callback, *args))


class Daemon:
    def __init__(
        self, verifier: Verifier, target: Target, encode: Callable[[Open], Open], network: NetworkSettings
    ) -> None:
        self._verifier = verifier
        self._target = target
        self._network = network
        self._metrics = Metrics(verifier)
        # A reply that resumes has two calls for a moment.
        self._calls = Calls(verifier, encode, self._metrics, network.credentials, 2 * network.device_replies + 2)
        self._signals: asyncio.Queue[None] = asyncio.Queue()

    def serve(self, ready: Callable[[str], None]) -> None:
        """Serves until SIGTERM or SIGINT. Calls `ready` with the address once connections are accepted."""
        with asyncio.Runner(loop_factory=None if sys.platform == "win32" else _Loop) as runner:
            runner.run(self._serve(ready))

    async def _serve(self, ready: Callable[[str], None]) -> None:
        network, checks = self._network, health.aio.HealthServicer()
        server = self._make_server(checks)
        port = self._bind(server)
        with ExitStack() as stack:
            if network.metrics:
                http = serve_metrics(*network.metrics, self._metrics, lambda: not self._calls.draining)
                stack.callback(http.server_close)
                log.info("metrics", extra={"fields": {"address": format_address(network.metrics[0], http.server_port)}})
            await checks.set(codec.SERVICE, health_pb2.HealthCheckResponse.SERVING)
            await server.start()
            self._catch_signals()
            address = format_address(network.listen[0], port)
            work = [self._step_forever(stack.enter_context(ThreadPoolExecutor(1))), self._sweep(), self._drain(checks)]
            if network.broker:
                from edgespec.server.announce import announce

                known_as, tls = network.advertise or address, bool(network.credentials)
                work.append(announce(network.broker, known_as, self._verifier, self._calls, tls=tls))
            tasks = list(map(asyncio.create_task, work))
            try:
                ready(address)
                for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                    task.result()
            finally:
                self._calls.draining = True
                for task in tasks:
                    task.cancel()
                self._calls.send([(reply_id, stopping()) for reply_id in self._calls.open])
                await server.stop(_STOP_GRACE_S)

    def _make_server(self, checks: health.aio.HealthServicer) -> grpc.aio.Server:
        server = grpc.aio.server(options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
        methods = {
            "Describe": grpc.unary_unary_rpc_method_handler(
                self._calls.describe, pb.DescribeRequest.FromString, pb.Description.SerializeToString
            ),
            "Reply": grpc.stream_stream_rpc_method_handler(self._calls.reply, None, pb.Down.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(codec.SERVICE, methods)])
        health_pb2_grpc.add_HealthServicer_to_server(checks, server)
        reflection.enable_server_reflection((codec.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        return server

    def _bind(self, server: grpc.aio.Server) -> int:
        address, own = format_address(*self._network.listen), self._network.credentials
        try:
            if not own:
                return server.add_insecure_port(address)
            pair = own.key.read_bytes(), own.certificate.read_bytes()
            return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError:
            raise _cannot_listen(*self._network.listen, "it is in use") from None

    def _catch_signals(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            if sys.platform == "win32":
                signal.signal(number, lambda *_: loop.call_soon_threadsafe(self._signals.put_nowait, None))
            else:
                loop.add_signal_handler(number, self._signals.put_nowait, None)

    async def _drain(self, checks: health.aio.HealthServicer) -> None:
        """After a signal, running replies have some time to finish. Others move at once, and all at a second signal."""
        await self._signals.get()
        calls, until = self._calls, time.monotonic() + self._network.drain_s
        calls.draining = True
        await checks.enter_graceful_shutdown()
        log.info("draining", extra={"fields": {"calls": len(calls.open)}})
        while calls.open and self._signals.empty() and time.monotonic() < until:
            for reply_id in [id_ for id_, call in calls.open.items() if not call.record.tokens]:
                calls.end(reply_id, stopping())
            await asyncio.sleep(0.05)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._calls.sweep()
            self._calls.woken.set()  # News for the queue may be due.

    async def _step_forever(self, thread: ThreadPoolExecutor) -> None:
        loop, verifier, calls = asyncio.get_running_loop(), self._verifier, self._calls
        while True:
            calls.send(verifier.expire(began_at := time.monotonic()))
            batch = verifier.begin(began_at)
            calls.send(verifier.news(began_at))
            if batch:
                results = await loop.run_in_executor(thread, self._target.run, batch)
                self._metrics.steps.observe(time.monotonic() - began_at)
                calls.send(verifier.finish(results, time.monotonic()))
                await asyncio.sleep(0)  # The commits leave before the next step takes the core.
            else:
                calls.woken.clear()
                wake_at = verifier.wake_at()
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if wake_at is None else wake_at - time.monotonic()):
                        await calls.woken.wait()


def check_free(host: str, port: int) -> None:
    """Fails before a model is loaded, if the address cannot be had."""
    try:
        for family, _, _, _, address in socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        ):
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
                probe.bind(address)
    except OSError as error:
        raise _cannot_listen(host, port, error.strerror or str(error)) from None


def _cannot_listen(host: str, port: int, cause: str) -> EdgespecError:
    return EdgespecError(
        f"cannot listen on port {port} of {host}: {cause}; stop what holds it, or pick another address"
    )
