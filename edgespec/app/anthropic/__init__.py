"""Anthropic's Messages API: replies, and the count of a prompt's tokens."""

from functools import partial

from starlette.routing import Route

from edgespec.app.anthropic.output import MessageExchange, format_failure
from edgespec.app.anthropic.requests import read_request, wants_thinking
from edgespec.app.body_fields import read_flag
from edgespec.app.exchange import Json
from edgespec.app.gateway import Gateway
from edgespec.core.messages import Open

__all__ = ["format_failure", "make_routes"]


def make_routes(gateway: Gateway) -> list[Route]:
    return [
        gateway.reply_route("/v1/messages", partial(_parse_message, gateway)),
        gateway.count_route("/v1/messages/count_tokens", _parse_count, lambda count: {"input_tokens": count}),
    ]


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
