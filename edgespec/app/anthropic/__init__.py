"""Anthropic's Messages API: replies, and the count of a prompt's tokens."""

from functools import partial

from starlette.routing import Route

from edgespec.app.anthropic.output import MessageExchange, format_failure
from edgespec.app.anthropic.requests import read_request, wants_thinking
from edgespec.app.body_fields import read_flag
from edgespec.app.exchange import Json
from edgespec.app.gateway import Gateway
from edgespec.core.messages import Open

__all__ = ["PATHS", "format_failure", "make_routes"]

# Some clients expect /v1 in their base URL, and users often leave it out.
PATHS = ("/v1/messages", "/messages")


def make_routes(gateway: Gateway) -> list[Route]:
    routes = []
    for path in PATHS:
        routes += [
            gateway.reply_route(path, partial(_parse_message, gateway)),
            gateway.count_route(f"{path}/count_tokens", _parse_count, lambda count: {"input_tokens": count}),
        ]
    return routes


def _parse_message(gateway: Gateway, body: Json) -> MessageExchange:
    return MessageExchange(
        read_request(body),
        stream=read_flag(body, "stream"),
        shows_thinking=wants_thinking(body),
        context=gateway.context,
    )


def _parse_count(body: Json) -> Open:
    """The reply is cancelled once it is admitted. Its limit bounds the work if the cancellation is slow to arrive."""
    return read_request(body | {"max_tokens": 1})
