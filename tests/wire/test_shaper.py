"""Real sockets and a real clock. A busy machine only makes things later, so every bound on time is a lower one."""

import asyncio
import random
import socket
import struct
import time
from contextlib import asynccontextmanager

import pytest

from edgespec.wire.link import Link
from edgespec.wire.shaper import shaped

pytestmark = pytest.mark.timeout(60)


@asynccontextmanager
async def connected(link):
    """Yields both ends of a shaped connection, and checks that leaving it leaves no task or socket behind."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with shaped(*listener.getsockname(), link) as client:
            server, _ = listener.accept()
            server.setblocking(False)
            with server:
                yield client, server
    assert client.fileno() == -1
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def read_to_end(sock):
    data = bytearray()
    while chunk := await asyncio.get_running_loop().sock_recv(sock, 1 << 16):
        data += chunk
    return data


async def transfer(source, sink, data):
    """Sends `data` and a close, checks that both arrive, and returns the seconds that it took."""

    async def write():
        await asyncio.get_running_loop().sock_sendall(source, data)
        source.shutdown(socket.SHUT_WR)

    start = time.monotonic()
    assert (await asyncio.gather(read_to_end(sink), write()))[0] == data
    return time.monotonic() - start


def test_each_direction_takes_half_the_round_trip():
    async def run():
        async with connected(Link(rtt_s=0.1)) as (client, server):
            for source, sink in [(client, server), (server, client)] * 2:
                start = time.monotonic()
                source.send(b"x")
                assert await asyncio.get_running_loop().sock_recv(sink, 1) == b"x"
                assert time.monotonic() - start >= 0.049

    asyncio.run(run())


@pytest.mark.parametrize("slow", ["up_bps", "down_bps"])
def test_a_rate_holds_back_its_own_direction(slow):
    async def run():
        async with connected(Link(**{slow: 400e3})) as ends:
            source, sink = ends if slow == "up_bps" else reversed(ends)
            assert await transfer(source, sink, bytes(10_000)) >= 0.199
            # At the slow rate this would outlast the test's time limit.
            await transfer(sink, source, bytes(4_000_000))

    asyncio.run(run())


def test_bytes_arrive_whole_and_in_order_both_ways_at_once_despite_loss_and_jitter():
    async def run():
        up, down = random.Random(0).randbytes(2_000_000), random.Random(1).randbytes(2_000_000)
        async with connected(Link(rtt_s=0.01, jitter_s=0.01, loss=0.01)) as (client, server):
            await asyncio.gather(transfer(client, server, up), transfer(server, client, down))

    asyncio.run(run())


def test_a_slow_link_stops_a_fast_writer():
    async def run():
        async with connected(Link(down_bps=1e3)) as (_, server):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.get_running_loop().sock_sendall(server, bytes(64_000_000)), 0.5)

    asyncio.run(run())


def test_what_was_sent_before_leaving_still_arrives():
    async def run():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            async with shaped(*listener.getsockname(), Link(rtt_s=0.1)) as client:
                client.send(b"goodbye")
            with listener.accept()[0] as server:
                server.setblocking(False)
                assert await read_to_end(server) == b"goodbye"

    asyncio.run(run())


def test_a_reset_by_the_server_reaches_a_transport_as_a_close():
    async def run():
        async with connected(Link(rtt_s=0.02)) as (client, server):
            reader, writer = await asyncio.open_connection(sock=client)
            server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            server.close()
            writer.write(b"too late")
            assert await reader.read() == b""
            writer.close()
            await writer.wait_closed()

    asyncio.run(run())


def test_a_cancelled_user_leaves_nothing_running():
    async def run():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout, connected(Link(rtt_s=10)) as (client, _):
                client.send(b"never")
                timeout.reschedule(0)
                await asyncio.Event().wait()
        assert client.fileno() == -1
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())


def test_no_server_is_refused_as_without_shaping():
    async def run():
        with socket.socket() as deaf, pytest.raises(ConnectionRefusedError):
            deaf.bind(("127.0.0.1", 0))
            async with shaped(*deaf.getsockname(), Link()):
                pass

    asyncio.run(run())
