"""Describes the target model in the shapes of Ollama's /api/tags, /api/ps and /api/show.

Apps in typed languages fail if a field is missing. So one that the engine does not know is present, and empty or 0.
"""

import hashlib

from edgespec.app.exchange import Json
from edgespec.app.gateway import Gateway

# Clients find the context's length under a key that starts with the architecture's name, whatever that is.
_ARCHITECTURE = "edgespec"
_UNKNOWN_TIME = "1970-01-01T00:00:00Z"
# The model is never unloaded.
_FAR_FUTURE = "2200-01-01T00:00:00Z"
_DETAILS = {
    "parent_model": "",
    "format": "gguf",
    "family": _ARCHITECTURE,
    "families": [_ARCHITECTURE],
    "parameter_size": "",
    "quantization_level": "",
}


def list_models(gateway: Gateway) -> Json:
    return {"models": [summary | {"modified_at": _UNKNOWN_TIME} for summary in _summaries(gateway)]}


def list_running_models(gateway: Gateway) -> Json:
    running = {"expires_at": _FAR_FUTURE, "size_vram": 0, "context_length": gateway.context or 0}
    return {"models": [summary | running for summary in _summaries(gateway)]}


def show_model(gateway: Gateway) -> Json:
    model_info: Json = {"general.architecture": _ARCHITECTURE, "general.basename": gateway.model_name}
    if gateway.context:
        model_info[f"{_ARCHITECTURE}.context_length"] = gateway.context
    return {
        "license": "",
        "modelfile": "",
        "parameters": "",
        "template": "",
        "details": _DETAILS,
        "model_info": model_info,
        "capabilities": ["completion", "tools", *(["vision"] if gateway.image_pixels else [])],
        "modified_at": _UNKNOWN_TIME,
    }


def _summaries(gateway: Gateway) -> list[Json]:
    return [_summary(gateway, lora) for lora in ("", *gateway.loras)]


def _summary(gateway: Gateway, lora: str) -> Json:
    model = lora or gateway.model_name
    # Open WebUI adds :latest to a name that has no tag, and then looks for the result in the list.
    name = model if ":" in model else f"{model}:latest"
    digest = hashlib.sha256(gateway.model_fingerprint + lora.encode()).hexdigest()
    return {"name": name, "model": name, "size": 0, "digest": digest, "details": _DETAILS}
