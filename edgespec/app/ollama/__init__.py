"""Ollama's HTTP API, which many phone and desktop apps speak: chat, generate, and what describes the model."""

from functools import partial

from starlette.exceptions import HTTPException
from starlette.routing import Route

from edgespec.app.body_fields import read_flag
from edgespec.app.exchange import Exchange, Json
from edgespec.app.gateway import Gateway, refuse_embeddings
from edgespec.app.ollama.models import list_models, list_running_models, show_model
from edgespec.app.ollama.output import Generation, LoadRequest, format_failure
from edgespec.app.ollama.requests import read_chat, read_generate

__all__ = ["format_failure", "make_routes"]

# Apps choose their features by Ollama's version, so this is not edgespec's own.
_OLLAMA_VERSION = "0.13.0"


def make_routes(gateway: Gateway) -> list[Route]:
    return [
        gateway.reply_route("/api/chat", partial(_parse, gateway, chat=True)),
        gateway.reply_route("/api/generate", partial(_parse, gateway, chat=False)),
        gateway.info_route("/api/version", lambda: {"version": _OLLAMA_VERSION}),
        gateway.info_route("/api/tags", partial(list_models, gateway)),
        gateway.info_route("/api/ps", partial(list_running_models, gateway)),
        gateway.info_route("/api/show", partial(show_model, gateway), "POST"),
        *(gateway.info_route(f"/api/{name}", refuse_embeddings, "POST") for name in ("embed", "embeddings")),
        *(gateway.info_route(f"/api/{name}", _refuse_change, "POST") for name in ("pull", "push", "create", "copy")),
        gateway.info_route("/api/delete", _refuse_change, "DELETE"),
    ]


def _parse(gateway: Gateway, body: Json, *, chat: bool) -> Exchange:
    request = read_chat(body) if chat else read_generate(body)
    if request is None:
        return LoadRequest(gateway.model_name, chat=chat)
    return Generation([request], chat=chat, stream=read_flag(body, "stream", default=True))


def _refuse_change() -> Json:
    raise HTTPException(
        403, "clients cannot add or remove models; use the one in /api/tags, or ask the operator to serve another"
    )
