"""Reads what the requests for completions and for the Responses API have in common.

A known field that would change the reply is either honoured or refused by name. Any other field is ignored.
"""

from dataclasses import fields
from typing import Any

from edgespec.app.body_fields import (
    read_flag,
    read_limit,
    read_object,
    read_seed,
    read_stops,
    refuse_fields,
    unsupported,
)
from edgespec.app.exchange import Json
from edgespec.core.content import read_part
from edgespec.core.errors import UsageError
from edgespec.core.sampling import Sampling

# These are fields of OpenAI, llama-server and vLLM that are not implemented. Clients often send them with values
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
)
# For these, the listed values change nothing either.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "top_n_sigma": (-1,),
    "best_of": (1,),
    "typical_p": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}


def refuse_unsupported_fields(body: Json) -> None:
    refuse_fields(body, _UNSUPPORTED_FIELDS)
    refuse_fields(body, [name for name, neutral in _NEUTRAL_VALUES.items() if body.get(name) not in neutral])
    if not read_flag(body, "skip_special_tokens", default=True):
        raise unsupported("skip_special_tokens")
    # vLLM's clients must turn this off in order to continue a message.
    if not (read_flag(body, "add_generation_prompt", default=True) or body.get("continue_final_message")):
        raise unsupported("add_generation_prompt")


def read_common_settings(body: Json) -> Json:
    """Returns settings for `make_request`."""
    settings = {field.name: body[field.name] for field in fields(Sampling) if field.name in body}
    # This is llama-server's name for it.
    if body.get("repeat_penalty"):
        settings.setdefault("repetition_penalty", body["repeat_penalty"])
    # The Responses API has this object, and OpenRouter's clients send it with a chat too.
    reasoning = read_object(body, "reasoning")
    return settings | {
        "top_k": read_limit(body.get("top_k")),
        "seed": read_seed(body.get("seed")),
        "stop": read_stops(body.get("stop")),
        "parallel_tool_calls": read_flag(body, "parallel_tool_calls", default=True),
        "continue_final_message": read_flag(body, "continue_final_message"),
        "reasoning_effort": body.get("reasoning_effort") or reasoning.get("effort") or None,
        "thinking": reasoning.get("enabled"),
        "chat_template_kwargs": body.get("chat_template_kwargs"),
    }


def read_schema_settings(name: str, text_format: Json) -> Json:
    """Returns the settings for a format whose `type`, `schema` and `strict` stand side by side."""
    match text_format:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            schema = text_format.get("schema") or {"type": "object"}
        case {"type": "json_schema", "schema": dict(schema)}:
            pass
        case _:
            raise UsageError(f"{name} is malformed; give the type text, json_object, or json_schema with a schema")
    return {"json_schema": schema, "strict_schema": read_flag(text_format, "strict")}


def read_content(content: Any) -> Any:
    """Returns a message's content as `make_request` takes it: a string, or a tuple of parts."""
    if not content:
        return ""
    return tuple(map(read_part, content)) if isinstance(content, list) else content
