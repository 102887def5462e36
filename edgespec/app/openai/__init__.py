"""OpenAI's HTTP API: chat completions, text completions and the list of models."""

from functools import partial

from starlette.routing import Route

from edgespec.app.exchange import Json
from edgespec.app.gateway import Gateway, refuse_embeddings
from edgespec.app.openai.error_format import format_failure
from edgespec.app.openai.requests import read_request
from edgespec.app.openai.responses import Completion

__all__ = ["format_failure", "make_routes"]


def make_routes(gateway: Gateway) -> list[Route]:
    def describe_model() -> Json:
        return {"id": gateway.model_name, "object": "model", "created": 0, "owned_by": "edgespec"}

    routes = []
    # Users often leave /v1 out of a client's base URL.
    for prefix in ("/v1", ""):
        routes += [
            gateway.reply_route(f"{prefix}/chat/completions", partial(_parse_completion, chat=True)),
            gateway.reply_route(f"{prefix}/completions", partial(_parse_completion, chat=False)),
            gateway.info_route(f"{prefix}/models", lambda: {"object": "list", "data": [describe_model()]}),
            # There is only one model, so the name in the path is not checked.
            gateway.info_route(f"{prefix}/models/{{name:path}}", describe_model),
            gateway.info_route(f"{prefix}/embeddings", refuse_embeddings, "POST"),
        ]
    return routes


def _parse_completion(body: Json, *, chat: bool) -> Completion:
    return Completion(read_request(body, chat=chat))
