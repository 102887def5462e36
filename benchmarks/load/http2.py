"""A minimal gRPC client over HTTP/2. With a full one, the devices would take more CPU than the daemon under test."""

import asyncio
import struct
from collections.abc import Callable
from itertools import count
from typing import Self

import hpack
from grpclib.const import Status

from edgespec.wire import codec

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# Frame types.
_DATA = 0
_HEADERS = 1
_RST_STREAM = 3
_SETTINGS = 4
_PING = 6
_WINDOW_UPDATE = 8
# Frame flags.
_END_STREAM = 1
_ACK = 1
_END_HEADERS = 4

_INITIAL_WINDOW_SETTING = 4
_CANCEL_ERROR = 8
_DEFAULT_WINDOW_BYTES = 65535
_MAX_WINDOW_BYTES = 2**31 - 1
_MAX_FRAME_BYTES = 16384

# The first word holds 24 bits of length and 8 of type. The flags and the stream's id follow.
_FRAME_HEADER = struct.Struct(">IBI")
# gRPC's prefix of a message: a compression flag, which is always 0 here, and the length.
_MESSAGE_HEADER = struct.Struct(">xI")
_SETTING = struct.Struct(">HI")
_WORD = struct.Struct(">I")


class Http2Connection(asyncio.Protocol):
    """One device's connection. Stream 0 stands for the connection as a whole."""

    def __init__(self, device_name: str) -> None:
        self.device_name = device_name
        self.calls: dict[int, Http2Call] = {}
        # The bytes that flow control lets us send on the whole connection, and on a new stream.
        self.send_window = _DEFAULT_WINDOW_BYTES
        self.initial_stream_window = _DEFAULT_WINDOW_BYTES
        self._stream_ids = count(1, 2)
        self._encoder = hpack.Encoder()
        self._decoder = hpack.Decoder()
        self._buffer = b""

    @classmethod
    async def open(cls, host: str, port: int, device_name: str) -> Self:
        _, connection = await asyncio.get_running_loop().create_connection(lambda: cls(device_name), host, port)
        return connection

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        transport.write(_PREFACE)
        self.write_frame(_SETTINGS, 0, 0, b"")
        # With the largest receive window, only the streams' windows ever need an update.
        self.write_frame(_WINDOW_UPDATE, 0, 0, _WORD.pack(_MAX_WINDOW_BYTES - _DEFAULT_WINDOW_BYTES))

    def connection_lost(self, _error: Exception | None) -> None:
        for call in list(self.calls.values()):
            call.end("BROKEN")

    def open_stream(self, call: "Http2Call") -> int:
        """Sends the headers of a Reply call, and returns its stream's id."""
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": f"/{codec.SERVICE}/Reply",
            ":authority": "load",
            "te": "trailers",
            "content-type": "application/grpc",
            codec.CHAT_HEADER: self.device_name,
        }
        stream_id = next(self._stream_ids)
        self.calls[stream_id] = call
        self.write_frame(_HEADERS, _END_HEADERS, stream_id, self._encoder.encode(headers))
        return stream_id

    def write_frame(self, frame_type: int, flags: int, stream_id: int, payload: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(_FRAME_HEADER.pack(len(payload) << 8 | frame_type, flags, stream_id) + payload)

    def data_received(self, data: bytes) -> None:
        data = self._buffer + data
        start = 0
        while start + _FRAME_HEADER.size <= len(data):
            length_and_type, flags, stream_id = _FRAME_HEADER.unpack_from(data, start)
            payload_start = start + _FRAME_HEADER.size
            end = payload_start + (length_and_type >> 8)
            if end > len(data):
                break
            self._receive_frame(length_and_type & 0xFF, flags, stream_id, data[payload_start:end])
            start = end
        self._buffer = data[start:]

    def _receive_frame(self, frame_type: int, flags: int, stream_id: int, payload: bytes) -> None:
        call = self.calls.get(stream_id)
        if frame_type == _DATA and call:
            call.receive_data(payload)
        elif frame_type == _HEADERS:
            # HPACK has state, so the headers of a call that has ended must be decoded too.
            headers = dict(self._decoder.decode(payload))
            if call and flags & _END_STREAM:
                call.end(Status(int(headers["grpc-status"])).name, int(headers.get("retry-after", 0)))
        elif frame_type == _RST_STREAM and call:
            call.end("RESET")
        elif frame_type == _PING and not flags & _ACK:
            self.write_frame(_PING, _ACK, 0, payload)
        elif frame_type == _SETTINGS and not flags & _ACK:
            settings = dict(_SETTING.iter_unpack(payload))
            self.initial_stream_window = settings.get(_INITIAL_WINDOW_SETTING, self.initial_stream_window)
            self.write_frame(_SETTINGS, _ACK, 0, b"")
        elif frame_type == _WINDOW_UPDATE and (call or stream_id == 0):
            (increment,) = _WORD.unpack(payload)
            if call:
                call.extra_window += increment
            else:
                self.send_window += increment
            for open_call in self.calls.values():
                open_call.flush()


class Http2Call:
    """One streaming call. It passes each message that arrives to `on_message`."""

    def __init__(self, connection: Http2Connection, on_message: Callable[[bytes], None]) -> None:
        # Its result is the status, and the seconds of any retry-after.
        self.ended: asyncio.Future[tuple[str, int]] = asyncio.get_running_loop().create_future()
        # The stream's send window less its initial one, which the server may still change.
        self.extra_window = 0
        self._connection = connection
        self._on_message = on_message
        self._unsent = bytearray()
        self._buffer = b""
        self._bytes_since_update = 0
        self._stream_id = connection.open_stream(self)

    def send(self, message: bytes) -> None:
        self._unsent += _MESSAGE_HEADER.pack(len(message)) + message
        self.flush()

    def flush(self) -> None:
        """Sends as much as flow control allows."""
        connection = self._connection
        while True:
            stream_window = connection.initial_stream_window + self.extra_window
            size = min(len(self._unsent), _MAX_FRAME_BYTES, connection.send_window, stream_window)
            if size <= 0:
                return
            connection.write_frame(_DATA, 0, self._stream_id, self._unsent[:size])
            del self._unsent[:size]
            connection.send_window -= size
            self.extra_window -= size

    def receive_data(self, payload: bytes) -> None:
        self._bytes_since_update += len(payload)
        if self._bytes_since_update > _DEFAULT_WINDOW_BYTES // 2:
            self._connection.write_frame(_WINDOW_UPDATE, 0, self._stream_id, _WORD.pack(self._bytes_since_update))
            self._bytes_since_update = 0
        data = self._buffer + payload
        while len(data) >= _MESSAGE_HEADER.size:
            (length,) = _MESSAGE_HEADER.unpack_from(data)
            end = _MESSAGE_HEADER.size + length
            if end > len(data):
                break
            self._on_message(data[_MESSAGE_HEADER.size : end])
            data = data[end:]
        self._buffer = data

    def cancel(self) -> None:
        if self._stream_id in self._connection.calls:
            self._connection.write_frame(_RST_STREAM, 0, self._stream_id, _WORD.pack(_CANCEL_ERROR))
            self.end("CANCELLED")

    def end(self, status: str, retry_after_s: int = 0) -> None:
        del self._connection.calls[self._stream_id]
        if not self.ended.done():
            self.ended.set_result((status, retry_after_s))
