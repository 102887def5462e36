"""The gRPC service of edgespec.proto. It only translates: the logic of a call is in calls.py."""

from collections.abc import Awaitable
from dataclasses import asdict
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from edgespec.core.errors import Refusal
from edgespec.core.messages import Down, Up
from edgespec.server.callers import Identity
from edgespec.server.calls import CallBroken, Calls
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb

Context = grpc.aio.ServicerContext[Any, Any]


class Servicer:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def add_to(self, server: grpc.aio.Server) -> None:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Describe": grpc.unary_unary_rpc_method_handler(
                self._describe, pb.DescribeRequest.FromString, pb.Description.SerializeToString
            ),
            # The device's messages arrive as bytes and are parsed below, so that a malformed one gets a clear refusal.
            "Reply": grpc.stream_stream_rpc_method_handler(self._reply, None, pb.Down.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(codec.SERVICE, methods)])

    async def _describe(self, request: pb.DescribeRequest, context: Context) -> pb.Description:
        try:
            description = await self._calls.describe(_identity(context), with_tokens=request.with_tokens)
        except Refusal as refusal:
            _set_status(context, refusal)
            return pb.Description()
        return pb.Description(
            version=codec.VERSION,
            features=codec.FEATURES,
            model=asdict(description.model),
            tokens=description.tokens,
            device=description.device,
        )

    async def _reply(self, _: object, context: Context) -> None:
        try:
            refusal = await self._calls.carry(_identity(context), _GrpcTransport(context))
        except grpc.aio.InternalError:
            return  # A write failed because the device has just gone.
        if refusal:
            _set_status(context, refusal)


class _GrpcTransport:
    """One Reply call, as a `calls.Transport`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # gRPC leaks a read that is cancelled (grpc/grpc#43360). So one that is under way is left to end with the call.
        self.can_cancel_read = True
        self.bytes_read = 0

    async def read(self) -> Up | None:
        self.can_cancel_read = False
        try:
            data: object = await self._context.read()
        except grpc.aio.BaseError:
            raise CallBroken from None
        self.can_cancel_read = True
        if not isinstance(data, bytes):  # The end of the device's stream.
            return None
        self.bytes_read += len(data)
        try:
            return codec.decode_up(pb.Up.FromString(data))
        except DecodeError:
            raise Refusal("a message is not a valid edgespec.v1.Up; check the client's generated code") from None

    def write(self, message: Down) -> Awaitable[None]:
        return self._context.write(codec.encode_down(message))


def _identity(context: Context) -> Identity:
    metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
    peer = context.peer()
    return Identity(peer, metadata.get(codec.CHAT_HEADER, peer), metadata.get("authorization", ""))


def _set_status(context: Context, refusal: Refusal) -> None:
    """Sets the status and the trailers with which the call will end.

    `context.abort` would make a reference cycle, which keeps the request and the call until a full garbage collection.
    """
    trailers = []
    if refusal.retry_after_s:
        trailers.append((codec.RETRY_AFTER_TRAILER, str(refusal.retry_after_s)))
    if refusal.code:
        trailers.append((codec.ERROR_CODE_TRAILER, refusal.code))
    if refusal.prompt_tokens:
        trailers.append((codec.PROMPT_TOKENS_TRAILER, str(refusal.prompt_tokens)))
    context.set_code(grpc.StatusCode[refusal.status])
    context.set_details(str(refusal))
    context.set_trailing_metadata(tuple(trailers))
