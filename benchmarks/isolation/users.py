"""One user of the daemon, over gRPC or over HTTP. Neither drafts, and both use TLS and a token."""

import http.client
import json
import ssl
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import grpc

from edgespec.core.messages import Open, Up
from edgespec.core.prompt import ChatPrompt, Tool
from edgespec.core.sampling import Sampling
from edgespec.wire import codec
from edgespec.wire.v1 import edgespec_pb2 as pb

_TIMEOUT_S = 300


@dataclass(frozen=True)
class Ask:
    """A request, in terms that both transports have. Only HTTP has `choices`."""

    text: str
    max_tokens: int = 48
    schema: str = ""
    tools: tuple[Tool, ...] = ()
    choices: int = 1
    logprobs: int | None = None


class RefusedError(Exception):
    """The daemon refused a request, or ended its reply with an error. The message is the status."""


class OpenReply(NamedTuple):
    # Yields once for each message that has tokens. Nothing is read until it is iterated.
    commits: Iterator[object]
    cancel: Callable[[], object]


class GrpcUser:
    transport = "gRPC"

    def __init__(self, address: str, token: str, authority: Path) -> None:
        channel = grpc.secure_channel(address, grpc.ssl_channel_credentials(authority.read_bytes()))
        self._call = channel.stream_stream(f"/{codec.SERVICE}/Reply", response_deserializer=pb.Down.FromString)
        self._metadata = [("authorization", f"Bearer {token}")]

    def encode(self, ask: Ask) -> bytes:
        request = Open(
            ChatPrompt.from_text(ask.text),
            Sampling(temperature=0),
            ask.max_tokens,
            logprobs=ask.logprobs,
            json_schema=ask.schema,
            tools=ask.tools,
            credential=b"benchmark",
        )
        return codec.encode_up(request).SerializeToString()

    def start(self, request: bytes, answer: Callable[[pb.Commit], list[Up]] = lambda _: []) -> OpenReply:
        """`answer` returns the messages to send after each commit."""
        outbox: SimpleQueue[bytes | None] = SimpleQueue()
        outbox.put(request)
        call = self._call(iter(outbox.get, None), metadata=self._metadata, timeout=_TIMEOUT_S)
        call.add_callback(lambda: outbox.put(None))

        def commits() -> Iterator[pb.Commit]:
            try:
                for down in call:
                    if down.HasField("commit"):
                        for message in answer(down.commit):
                            outbox.put(codec.encode_up(message).SerializeToString())
                        yield down.commit
            except grpc.RpcError as error:
                raise RefusedError(error.code().name) from None

        return OpenReply(commits(), call.cancel)


class HttpUser:
    transport = "HTTP"

    def __init__(self, address: str, token: str, authority: Path) -> None:
        self._address = address
        self._token = token
        self._tls = ssl.create_default_context(cafile=authority)

    def encode(self, ask: Ask) -> bytes:
        body = {
            "messages": [{"role": "user", "content": ask.text}],
            "temperature": 0,
            "max_tokens": ask.max_tokens,
            "n": ask.choices,
            "stream": True,
        }
        if ask.logprobs:
            body |= {"logprobs": True, "top_logprobs": ask.logprobs}
        if ask.schema:
            json_schema = {"name": "answer", "strict": True, "schema": json.loads(ask.schema)}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        if ask.tools:
            body["tools"] = [_tool_as_json(tool) for tool in ask.tools]
        return json.dumps(body).encode()

    def start(self, request: bytes, missing_bytes: int = 0) -> OpenReply:
        """With `missing_bytes`, the body is announced as that much longer than it is, so it never finishes."""
        connection = http.client.HTTPSConnection(self._address, timeout=_TIMEOUT_S, context=self._tls)
        headers = {"authorization": f"Bearer {self._token}", "content-length": str(len(request) + missing_bytes)}
        connection.request("POST", "/v1/chat/completions", request, headers)
        return OpenReply(_read_stream(connection), connection.close)


User = GrpcUser | HttpUser


def _tool_as_json(tool: Tool) -> dict[str, object]:
    function = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters)}
    return {"type": "function", "function": function}


def _read_stream(connection: http.client.HTTPConnection) -> Iterator[object]:
    response = connection.getresponse()
    if response.status != 200:
        raise RefusedError(response.status)
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise RefusedError("an error event")
        if any(choice["delta"].get("content") for choice in event["choices"]):
            yield event
