"""Parses a request for a chat completion or a text completion into an `Open` request for each of its choices."""

from dataclasses import dataclass
from typing import Any

from edgespec.app.body_fields import read_flag, read_limit, read_object, read_whole_number
from edgespec.app.exchange import Json
from edgespec.app.limits import MAX_REPLIES_PER_USER
from edgespec.app.openai.common_request import (
    read_common_settings,
    read_content,
    read_schema_settings,
    refuse_unsupported_fields,
)
from edgespec.core.errors import UsageError, check_range
from edgespec.core.messages import Open
from edgespec.core.noise import choice_seed
from edgespec.core.reply_settings import PromptInput, make_request

# A request with more could never be admitted.
MAX_CHOICES = MAX_REPLIES_PER_USER
# OpenAI's default for /v1/completions. A chat has no limit by default.
_DEFAULT_TEXT_TOKENS = 16


@dataclass(frozen=True)
class CompletionRequest:
    chat: bool
    # The choices of the first prompt, then those of the second, and so on. A prompt's choices differ only in seeds.
    choices: list[Open]
    choices_per_prompt: int
    stream: bool
    # Whether a stream ends with an event that counts the tokens.
    include_usage: bool
    # Whether each streamed chunk says which text was drafted, with the reply's statistics.
    include_details: bool


def read_completion_request(body: Json, *, chat: bool) -> CompletionRequest:
    """Parses the body of /v1/chat/completions, or of /v1/completions if not `chat`. May raise a UsageError."""
    refuse_unsupported_fields(body)
    settings = read_common_settings(body) | _read_response_format(body)
    settings |= {"tools": body.get("tools"), "tool_choice": body.get("tool_choice")}
    prompts: list[PromptInput]
    if chat:
        prompts = [_read_messages(body.get("messages"))]
        settings |= _read_chat_settings(body)
    else:
        prompts = _read_text_prompts(body.get("prompt"))
        settings |= _read_text_settings(body)
    choices_per_prompt = _read_choices_per_prompt(body, len(prompts))
    seeds = [choice_seed(settings["seed"], index) for index in range(choices_per_prompt)]
    # Checking a request is costly, so each prompt is checked once and then copied.
    requests = [make_request(prompt, settings) for prompt in prompts]
    if read_flag(body, "prefill_only"):
        if len(prompts) * choices_per_prompt > 1:
            raise UsageError("a prefill-only request replaces the one before it; give one prompt, and leave out n")
        requests = [requests[0].copy_unchecked(prefill_only=True)]
    stream_options = body.get("stream_options")
    return CompletionRequest(
        chat=chat,
        choices=[request.with_seed(seed) for request in requests for seed in seeds],
        choices_per_prompt=choices_per_prompt,
        stream=read_flag(body, "stream"),
        include_usage=isinstance(stream_options, dict) and read_flag(stream_options, "include_usage"),
        include_details=read_flag(body, "edgespec"),
    )


def _read_chat_settings(body: Json) -> Json:
    wants_logprobs = read_flag(body, "logprobs")
    if body.get("top_logprobs") and not wants_logprobs:
        raise UsageError("top_logprobs needs logprobs; set that to true")
    return {
        "max_tokens": _read_token_limit(body, default=None),
        "logprobs": read_whole_number(body.get("top_logprobs", 0)) if wants_logprobs else None,
    }


def _read_text_settings(body: Json) -> Json:
    # Here `logprobs` is the number of alternatives. So 0 asks for log-probabilities, although false does not.
    logprobs = body.get("logprobs")
    return {
        "max_tokens": _read_token_limit(body, default=_DEFAULT_TEXT_TOKENS),
        "logprobs": None if logprobs is False else read_whole_number(logprobs),
        "raw": True,
        "special_tokens": read_flag(body, "special_tokens"),
    }


def _read_token_limit(body: Json, default: int | None) -> Any:
    for name in ("max_completion_tokens", "max_tokens"):
        if name in body:
            return read_limit(body[name])
    # This is llama-server's name for it. Its clients send -1 when their user has set nothing.
    return read_limit(body.get("n_predict")) or default


def _read_choices_per_prompt(body: Json, prompt_count: int) -> int:
    choices: int = read_whole_number(body.get("n", 1))
    check_range("n", choices, 1, MAX_CHOICES, whole=True)
    if prompt_count * choices > MAX_CHOICES:
        raise UsageError(
            f"{prompt_count} prompts with n = {choices} are over the limit of {MAX_CHOICES} choices; "
            "send them in smaller batches"
        )
    return choices


def _read_response_format(body: Json) -> Json:
    response_format = read_object(body, "response_format") or {"type": "text"}
    if response_format.get("type") == "json_schema":
        response_format = read_object(response_format, "json_schema") | {"type": "json_schema"}
    return read_schema_settings("response_format", response_format)


def _read_messages(messages: Any) -> list[Json]:
    if not (messages and isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise UsageError("messages is missing or malformed; give a list of objects with role and content")
    return [_read_message(message) for message in messages]


def _read_message(message: Json) -> Json:
    if message.get("function_call"):
        raise UsageError("function_call is not supported; use tool_calls")
    return message | {"content": read_content(message.get("content"))}


def _read_text_prompts(prompt: Any) -> list[PromptInput]:
    """`make_request` checks each of the prompts."""
    match prompt:
        case str() | [int(), *_]:
            return [prompt]
        case [str() | list(), *_]:
            return list(prompt)
    raise UsageError("prompt is missing or malformed; give a string, a list of token ids, or a list of either")
