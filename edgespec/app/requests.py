"""Reads OpenAI's requests. A field that would change the reply is either followed or refused by name."""

import json
import secrets
from dataclasses import dataclass, fields
from typing import Any

from edgespec.core.errors import UsageError, check_range
from edgespec.core.noise import choice_seed
from edgespec.core.sampling import Sampling
from edgespec.device.request import PromptInput, make_request

MAX_CHOICES = 16
_SAME = (*(each.name for each in fields(Sampling)), "stop", "tools", "tool_choice", "chat_template_kwargs")
# Of OpenAI, llama-server and vLLM, with the values at which they change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("functions", "logit_bias", "suffix", "echo", "audio", "web_search_options"), ()),
    **dict.fromkeys(("grammar", "json_schema", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "chat_template", "continue_final_message"), ()),
    **dict.fromkeys(("ignore_eos", "min_tokens", "stop_token_ids", "bad_words", "use_beam_search"), ()),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), ()),
    **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "include_stop_str_in_output", "documents"), ()),
    **dict.fromkeys(("samplers", "lora", "n_probs", "prompt_logprobs", "reasoning"), ()),
    **dict.fromkeys(("n_predict", "top_n_sigma"), (-1,)),
    **dict.fromkeys(("best_of", "typical_p", "repeat_penalty"), (1,)),
    "function_call": ("none", "auto"),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}


@dataclass(frozen=True)
class Asked:
    chat: bool
    prompt: PromptInput
    # For each choice.
    settings: list[dict[str, Any]]
    stream: bool
    stream_usage: bool
    # Whether to add the `edgespec` field to each chunk.
    details: bool
    # Whose token came with it.
    user: str


def read_request(data: bytes, user: str, *, chat: bool) -> Asked:
    try:
        body = {name: value for name, value in json.loads(data).items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise UsageError("the request is not a JSON object; send one, as OpenAI's clients do") from None
    for name, harmless in _UNSUPPORTED.items():
        if (body.get(name) or (name in body and harmless == (True,))) and body[name] not in harmless:
            raise UsageError(f"{name} is not supported, and would change the reply; leave it out")
    settings = {name: body[name] for name in _SAME if name in body}
    if settings.get("top_k") == -1:
        del settings["top_k"]
    settings["max_tokens"] = body.get("max_completion_tokens", body.get("max_tokens", None if chat else 16))
    settings["json_schema"] = _schema(body.get("response_format", {"type": "text"}))
    settings["parallel_tool_calls"] = "parallel_tool_calls" not in body or _flag(body, "parallel_tool_calls")
    if "reasoning_effort" in body and isinstance(variables := settings.get("chat_template_kwargs", {}), dict):
        settings["chat_template_kwargs"] = {"enable_thinking": False} | variables
    if chat:
        prompt: PromptInput = _messages(body.get("messages"))
        if body.get("top_logprobs") and not _flag(body, "logprobs"):
            raise UsageError("top_logprobs needs logprobs; set that to true")
        settings["logprobs"] = body.get("top_logprobs", 0) if _flag(body, "logprobs") else None
    else:
        prompt, settings["logprobs"], settings["raw"] = _text(body.get("prompt")), body.get("logprobs"), True
        if body.get("logprobs") is False:  # Where 0 asks for them.
            settings["logprobs"] = None
    count, seed = body.get("n", 1), body.get("seed", secrets.randbits(53))
    check_range("n", count, 1, MAX_CHOICES, whole=True)
    check_range("seed", seed, -(2**63), 2**64 - 1, whole=True)
    choices = [settings | {"seed": choice_seed(seed, index)} for index in range(count)]
    make_request(prompt, choices[0])
    options = body.get("stream_options", {})
    usage = isinstance(options, dict) and _flag(options, "include_usage")
    return Asked(chat, prompt, choices, _flag(body, "stream"), usage, _flag(body, "edgespec"), user)


def _flag(body: dict[str, Any], name: str) -> bool:
    if body.get(name) not in (None, True, False):
        raise UsageError(f"{name} is {repr(body[name])[:40]}; give true or false")
    return bool(body.get(name))


def _messages(messages: Any) -> list[dict[str, Any]]:
    if not (messages and isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        raise UsageError("messages is missing or malformed; give a list of objects with role and content")
    chat = []
    for message in messages:
        role, content = message.get("role"), message.get("content") or ""
        if message.get("function_call"):
            raise UsageError("function_call is not supported; use tool_calls")
        if isinstance(content, list):
            if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
                raise UsageError("a message's content has a part that is not text; send text parts only")
            content = "\n".join(part["text"] for part in content)
        chat.append(message | {"role": "system" if role == "developer" else str(role), "content": content})
    return chat


def _text(prompt: Any) -> str:
    text = prompt[0] if isinstance(prompt, list) and len(prompt) == 1 else prompt
    if not isinstance(text, str):
        raise UsageError("prompt is missing, or is not one string; send one text in each request")
    return text


def _schema(form: Any) -> Any:
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return form.get("schema") or {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise UsageError("response_format is malformed; give the type text, json_object, or json_schema with a schema")
