"""Parses OpenAI's completion requests into `Open` requests.

A known field that would change the reply is either honoured or refused by name. Any other field is ignored.
"""

from dataclasses import dataclass, fields
from typing import Any

from edgespec.core.errors import UsageError, check_range
from edgespec.core.messages import Open
from edgespec.core.noise import choice_seed
from edgespec.core.prompt import Part, TextPart
from edgespec.core.reply_settings import PromptInput, make_request, random_seed
from edgespec.core.sampling import Sampling

MAX_CHOICES = 16
# OpenAI's default for /v1/completions. A chat has no limit by default.
_DEFAULT_TEXT_TOKENS = 16

# These fields have the same name and meaning among the Python API's settings.
_SHARED_FIELDS = (*(field.name for field in fields(Sampling)), "stop", "tools", "tool_choice", "chat_template_kwargs")

# The rest are fields of OpenAI, llama-server and vLLM that are not implemented. Clients often send them with values
# that change nothing, so an empty, zero or false value is let through.
_UNSUPPORTED_FIELDS = (
    "functions",
    "logit_bias",
    "suffix",
    "echo",
    "audio",
    "web_search_options",
    "grammar",
    "json_schema",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
    "chat_template",
    "continue_final_message",
    "ignore_eos",
    "min_tokens",
    "stop_token_ids",
    "bad_words",
    "use_beam_search",
    "mirostat",
    "dry_multiplier",
    "xtc_probability",
    "dynatemp_range",
    "allowed_token_ids",
    "truncate_prompt_tokens",
    "include_stop_str_in_output",
    "documents",
    "samplers",
    "lora",
    "n_probs",
    "prompt_logprobs",
    "reasoning",
)
# For these, the listed values change nothing either.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "n_predict": (-1,),
    "top_n_sigma": (-1,),
    "best_of": (1,),
    "typical_p": (1,),
    "repeat_penalty": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
}
# For these it is false that would change the reply.
_ALWAYS_TRUE_FIELDS = ("add_generation_prompt", "skip_special_tokens")


@dataclass(frozen=True)
class CompletionRequest:
    chat: bool
    # One request for each of the `n` choices. They differ only in their seeds.
    choices: list[Open]
    stream: bool
    # Whether a stream ends with an event that counts the tokens.
    include_usage: bool
    # Whether each streamed chunk says which text was drafted, with the reply's statistics.
    include_details: bool


def read_request(body: dict[str, Any], *, chat: bool) -> CompletionRequest:
    """Parses the body of /v1/chat/completions, or of /v1/completions if not `chat`. May raise a UsageError."""
    _refuse_unsupported_fields(body)
    settings = _read_common_settings(body)
    prompt: PromptInput
    if chat:
        prompt = _read_messages(body.get("messages"))
        settings |= _read_chat_settings(body)
    else:
        prompt = _read_text_prompt(body.get("prompt"))
        settings |= _read_text_settings(body)
    choices = [make_request(prompt, settings | {"seed": seed}) for seed in _read_seeds(body)]
    stream_options = body.get("stream_options")
    return CompletionRequest(
        chat=chat,
        choices=choices,
        stream=_read_flag(body, "stream"),
        include_usage=isinstance(stream_options, dict) and _read_flag(stream_options, "include_usage"),
        include_details=_read_flag(body, "edgespec"),
    )


def _refuse_unsupported_fields(body: dict[str, Any]) -> None:
    refused = [name for name in _UNSUPPORTED_FIELDS if body.get(name)]
    refused += [name for name, neutral in _NEUTRAL_VALUES.items() if body.get(name) and body[name] not in neutral]
    refused += [name for name in _ALWAYS_TRUE_FIELDS if body.get(name) not in (None, True)]
    if refused:
        raise UsageError(f"{refused[0]} is not supported, and would change the reply; leave it out")


def _read_common_settings(body: dict[str, Any]) -> dict[str, Any]:
    settings = {name: body[name] for name in _SHARED_FIELDS if name in body}
    # vLLM's clients turn top-k off with -1.
    if settings.get("top_k") == -1:
        del settings["top_k"]
    settings["json_schema"] = _read_schema(body.get("response_format", {"type": "text"}))
    if "parallel_tool_calls" in body:
        settings["parallel_tool_calls"] = _read_flag(body, "parallel_tool_calls")
    # The only effort that was let through is "none".
    template_variables = settings.get("chat_template_kwargs", {})
    if "reasoning_effort" in body and isinstance(template_variables, dict):
        settings["chat_template_kwargs"] = {"enable_thinking": False} | template_variables
    return settings


def _read_chat_settings(body: dict[str, Any]) -> dict[str, Any]:
    wants_logprobs = _read_flag(body, "logprobs")
    if body.get("top_logprobs") and not wants_logprobs:
        raise UsageError("top_logprobs needs logprobs; set that to true")
    return {
        "max_tokens": _read_max_tokens(body, default=None),
        "logprobs": body.get("top_logprobs", 0) if wants_logprobs else None,
    }


def _read_text_settings(body: dict[str, Any]) -> dict[str, Any]:
    # Here `logprobs` is the number of alternatives. So 0 asks for log-probabilities, although false does not.
    logprobs = body.get("logprobs")
    return {
        "max_tokens": _read_max_tokens(body, default=_DEFAULT_TEXT_TOKENS),
        "logprobs": None if logprobs is False else logprobs,
        "raw": True,
    }


def _read_max_tokens(body: dict[str, Any], default: int | None) -> Any:
    return body.get("max_completion_tokens", body.get("max_tokens", default))


def _read_seeds(body: dict[str, Any]) -> list[int]:
    """Returns a seed for each choice."""
    count = body.get("n", 1)
    check_range("n", count, 1, MAX_CHOICES, whole=True)
    seed = body.get("seed", random_seed())
    check_range("seed", seed, -(2**63), 2**64 - 1, whole=True)
    return [choice_seed(seed, index) for index in range(count)]


def _read_flag(body: dict[str, Any], name: str) -> bool:
    if body.get(name) not in (None, True, False):
        raise UsageError(f"{name} is {repr(body[name])[:40]}; give true or false")
    return bool(body.get(name))


def _read_messages(messages: Any) -> list[dict[str, Any]]:
    if not (messages and isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise UsageError("messages is missing or malformed; give a list of objects with role and content")
    return [_read_message(message) for message in messages]


def _read_message(message: dict[str, Any]) -> dict[str, Any]:
    if message.get("function_call"):
        raise UsageError("function_call is not supported; use tool_calls")
    role = str(message.get("role"))
    if role == "developer":
        role = "system"
    content = message.get("content") or ""
    if isinstance(content, list):
        content = tuple(map(_read_part, content))
    return message | {"role": role, "content": content}


def _read_part(part: Any) -> Part:
    match part:
        case {"text": str(text)}:
            return TextPart(text)
    raise UsageError("a message's content has a part that is not text; send text parts only")


def _read_text_prompt(prompt: Any) -> str:
    match prompt:
        case str(text) | [str(text)]:
            return text
    raise UsageError("prompt is missing, or is not one string; send one text in each request")


def _read_schema(response_format: Any) -> Any:
    """Returns the JSON Schema that the reply must follow, or None for plain text."""
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return response_format.get("schema") or {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise UsageError("response_format is malformed; give the type text, json_object, or json_schema with a schema")
