"""OpenAI's HTTP API: chat completions, text completions, the Responses API and the list of models.

completion_request.py and completion_output.py serve both kinds of completion. The modules named responses_* serve the
Responses API, and those named common_* have what the two share.
"""

from functools import partial

from starlette.exceptions import HTTPException
from starlette.routing import Route

from edgespec.app.exchange import Json
from edgespec.app.gateway import Gateway, refuse_embeddings
from edgespec.app.openai.completion_output import CompletionExchange
from edgespec.app.openai.completion_request import read_completion_request
from edgespec.app.openai.error_format import format_failure
from edgespec.app.openai.responses_output import ResponsesExchange
from edgespec.app.openai.responses_request import read_responses_request

__all__ = ["format_failure", "make_routes"]


def make_routes(gateway: Gateway) -> list[Route]:
    routes = []
    # Users often leave /v1 out of a client's base URL.
    for prefix in ("/v1", ""):
        routes += [
            gateway.reply_route(f"{prefix}/chat/completions", partial(_parse_completion, chat=True)),
            gateway.reply_route(f"{prefix}/completions", partial(_parse_completion, chat=False)),
            gateway.reply_route(f"{prefix}/responses", _parse_responses),
            gateway.info_route(f"{prefix}/responses/{{rest:path}}", _refuse_stored_response),
            gateway.info_route(f"{prefix}/models", partial(_list_models, gateway)),
            gateway.info_route(f"{prefix}/models/{{name:path}}", partial(_get_model, gateway)),
            gateway.info_route(f"{prefix}/embeddings", refuse_embeddings, "POST"),
        ]
    return routes


def _parse_completion(body: Json, *, chat: bool) -> CompletionExchange:
    return CompletionExchange(read_completion_request(body, chat=chat))


def _parse_responses(body: Json) -> ResponsesExchange:
    return ResponsesExchange(read_responses_request(body))


def _list_models(gateway: Gateway) -> Json:
    return {"object": "list", "data": [_describe_model(gateway, name) for name in (gateway.model_name, *gateway.loras)]}


def _get_model(gateway: Gateway, name: str) -> Json:
    return _describe_model(gateway, gateway.find_lora(name) or gateway.model_name)


def _describe_model(gateway: Gateway, name: str) -> Json:
    model = {"id": name, "object": "model", "created": 0, "owned_by": "edgespec"}
    if gateway.context:
        # OpenAI has no field for the context. Clients look for vLLM's or OpenRouter's.
        model |= {"max_model_len": gateway.context, "context_length": gateway.context}
    return model


def _refuse_stored_response(rest: str) -> Json:
    raise HTTPException(404, "edgespec stores no responses; keep the output of each one in the client")
