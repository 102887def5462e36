"""Starts the daemon's servers and background tasks, and drains them when a signal comes.

One event loop owns the verifier and all the calls, so they need no locks. One other thread runs the models.
"""

import asyncio
import logging
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass
from http.server import HTTPServer
from typing import Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from edgespec.core.engine import Engine
from edgespec.core.errors import EdgespecError
from edgespec.core.messages import Open
from edgespec.credentials.folder import Credentials
from edgespec.credentials.serving import LiveCertificate, keep_renewed, load_for_devices
from edgespec.runtime.signals import catch_stop_signals
from edgespec.server.calls import Calls, stopping_refusal
from edgespec.server.event_loop import GrpcEventLoop
from edgespec.server.heap import release_memory_forever
from edgespec.server.local_engine import LocalEngine
from edgespec.server.metrics import Metrics, serve_metrics
from edgespec.server.servicer import Servicer
from edgespec.server.step_loop import Models, run_steps
from edgespec.verifier.verifier import Verifier
from edgespec.wire import codec
from edgespec.wire.address import format_address

MAX_CALLS = 8192
_STOP_GRACE_S = 2.0
_SWEEP_PERIOD_S = 1.0
_DRAIN_POLL_S = 0.05
# Each step takes the GIL many times. While a worker thread runs Python, it waits this long each time, and not 5 ms.
_SWITCH_INTERVAL_S = 0.0002
_GRPC_OPTIONS = (
    # A second daemon on the same port must fail, and not silently take half of the connections.
    ("grpc.so_reuseport", 0),
    # Devices ping during replies. The server pings too, to free the KV cache of a device that has vanished.
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.keepalive_time_ms", 60_000),
    # gRPC probes bandwidth with pings, and the answers would use up a slow uplink.
    ("grpc.http2.bdp_probe", 0),
)
# The default of 4 MB is too little for a chat's images, which a device sends all at once when it changes its server.
_LARGE_MESSAGES = ("grpc.max_receive_message_length", 16 << 20)

log = logging.getLogger("edgespec")


class HttpRequests(Protocol):
    """What the drain needs of the HTTP layer, which this package does not import."""

    draining: bool
    open_requests: int


# Serves HTTP from an engine, for as long as the context lasts.
ServeHttp = Callable[[Engine], AbstractAsyncContextManager[HttpRequests]]


@dataclass(frozen=True)
class NetworkSettings:
    """The values of the `edgespec serve` flags that have the same names. An address is a host and a port."""

    listen: tuple[str, int]
    credentials: Credentials | None = None
    metrics: tuple[str, int] | None = None
    broker: str | None = None
    advertise: str | None = None
    drain_s: float = 10.0
    device_replies: int = 16
    http: ServeHttp | None = None


class Daemon:
    """Serves a verifier and its target over gRPC and HTTP. `encode` tokenizes the prompt of a request."""

    def __init__(
        self, verifier: Verifier, models: Models, encode: Callable[[Open], Open], network: NetworkSettings
    ) -> None:
        self._verifier = verifier
        self._models = models
        self._network = network
        self._metrics = Metrics(verifier)
        # A reply that resumes has two calls for a moment.
        max_calls = 2 * network.device_replies + 2
        self._calls = Calls(verifier, encode, self._metrics, network.credentials, max_calls)
        self._http: HttpRequests | None = None

    def serve(self, ready: Callable[[str], None]) -> None:
        """Serves until SIGTERM or SIGINT. Calls `ready` with the address once connections are accepted."""
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        with asyncio.Runner(loop_factory=None if sys.platform == "win32" else GrpcEventLoop) as runner:
            runner.run(self._serve(ready))

    async def _serve(self, ready: Callable[[str], None]) -> None:
        health_service = health.aio.HealthServicer()
        server = self._make_server(health_service)
        address = self._bind(server)
        async with AsyncExitStack() as stack:
            if self._network.metrics:
                metrics_server = self._start_metrics_server(*self._network.metrics)
                stack.callback(metrics_server.server_close)
            await health_service.set(codec.SERVICE, health_pb2.HealthCheckResponse.SERVING)
            await server.start()
            if self._network.http:
                engine = LocalEngine(self._calls, self._verifier.model)
                self._http = await stack.enter_async_context(self._network.http(engine))
            target_thread = stack.enter_context(ThreadPoolExecutor(1))
            tasks = self._start_tasks(address, target_thread, health_service)
            try:
                ready(address)
                # Only the drain ends by itself. Any other task that ends has failed, and `result` raises its error.
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
            finally:
                self._calls.draining = True
                for task in tasks:
                    task.cancel()
                self._calls.send([(reply_id, stopping_refusal()) for reply_id in self._calls.open])
                await server.stop(_STOP_GRACE_S)

    def _make_server(self, health_service: health.aio.HealthServicer) -> grpc.aio.Server:
        options = (*_GRPC_OPTIONS, _LARGE_MESSAGES) if self._verifier.model.image_pixels else _GRPC_OPTIONS
        server = grpc.aio.server(options=options, maximum_concurrent_rpcs=MAX_CALLS)
        Servicer(self._calls).add_to(server)
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        reflection.enable_server_reflection((codec.SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        return server

    def _bind(self, server: grpc.aio.Server) -> str:
        """Returns the address that the server listens on. If the port was given as 0, this has the real one."""
        host, port = self._network.listen
        address = format_address(host, port)
        credentials = self._network.credentials
        try:
            if credentials:
                bound_port = server.add_secure_port(address, _live_server_credentials(credentials))
            else:
                bound_port = server.add_insecure_port(address)
        except RuntimeError:
            raise _cannot_listen(host, port, "it is in use") from None
        return format_address(host, bound_port)

    def _start_metrics_server(self, host: str, port: int) -> HTTPServer:
        server = serve_metrics(host, port, self._metrics, is_serving=lambda: not self._calls.draining)
        log.info("metrics", extra={"fields": {"address": format_address(host, server.server_port)}})
        return server

    def _start_tasks(
        self, address: str, target_thread: Executor, health_service: health.aio.HealthServicer
    ) -> list[asyncio.Task[None]]:
        network = self._network
        coroutines = [
            run_steps(self._verifier, self._models, self._calls, self._metrics, target_thread),
            self._sweep_forever(),
            release_memory_forever(),
            self._drain_on_signal(catch_stop_signals(), health_service),
        ]
        if network.credentials:
            coroutines.append(keep_renewed(network.credentials))
        if network.broker:
            from edgespec.server.announce import announce  # MQTT is an optional extra.

            public_address = network.advertise or address
            tls = network.credentials is not None
            coroutines.append(announce(network.broker, public_address, self._verifier, self._calls, tls=tls))
        return [asyncio.create_task(coroutine) for coroutine in coroutines]

    async def _sweep_forever(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_PERIOD_S)
            self._calls.sweep()
            # Queued replies may be due an update of their place, which the step loop sends.
            self._calls.wakeup.set()

    async def _drain_on_signal(self, signals: asyncio.Queue[None], health_service: health.aio.HealthServicer) -> None:
        """Waits for a signal, and then gives the open replies `drain_s` to finish. A second signal ends that early.

        A device's reply with no token yet is refused at once, so that the device moves it to another server.
        """
        await signals.get()
        deadline = time.monotonic() + self._network.drain_s
        calls = self._calls
        calls.draining = True
        if self._http:
            self._http.draining = True
        await health_service.enter_graceful_shutdown()
        log.info("draining", extra={"fields": {"calls": len(calls.open)}})
        while self._has_work() and signals.empty() and time.monotonic() < deadline:
            movable = [call for call in calls.open.values() if not (call.stats.tokens or call.identity.via_http)]
            for call in movable:
                calls.refuse(call, stopping_refusal())
            await asyncio.sleep(_DRAIN_POLL_S)

    def _has_work(self) -> bool:
        return bool(self._calls.open or (self._http and self._http.open_requests))


def _live_server_credentials(credentials: Credentials) -> grpc.ServerCredentials:
    """Returns TLS credentials that give each new connection the folder's latest certificate."""
    live = LiveCertificate(credentials, load_for_devices)
    in_use = live.latest()

    # gRPC calls this before each handshake. None means that nothing has changed.
    def fetch_if_changed() -> grpc.ServerCertificateConfiguration | None:
        nonlocal in_use
        latest = live.latest()
        if latest == in_use:
            return None
        in_use = latest
        return grpc.ssl_server_certificate_configuration([latest])

    first = grpc.ssl_server_certificate_configuration([in_use])
    return grpc.dynamic_ssl_server_credentials(first, fetch_if_changed)  # type: ignore[arg-type]


def check_free(host: str, port: int) -> None:
    """Raises an EdgespecError if the address cannot be bound. Call it before the slow work of loading a model."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        for family, _, _, _, address in addresses:
            with socket.socket(family) as probe:
                # On Windows, this option would let the probe bind a port that is in use.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, sys.platform != "win32")
                probe.bind(address)
    except OSError as error:
        raise _cannot_listen(host, port, error.strerror or str(error)) from None


def _cannot_listen(host: str, port: int, cause: str) -> EdgespecError:
    return EdgespecError(
        f"cannot listen on port {port} of {host}: {cause}; stop what holds it, or pick another address"
    )
