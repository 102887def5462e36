"""Converts between the message objects of core/messages.py and their protobuf form in edgespec.proto.

"Up" messages go from the device to the server, and "down" messages come back. The server does not trust a device, so
`decode_up` raises a UsageError for anything malformed. `decode_down` tolerates what a later version may add.

A field has the same name on both sides. So most fields are copied by name, with `vars` to encode and `_from_fields` to
decode, and the code here spells out only those that differ. Protobuf takes a dict wherever it expects a nested message.
"""

import dataclasses
from collections.abc import Iterable
from itertools import accumulate, repeat
from typing import Any, NamedTuple, TypeVar, get_args

from edgespec.core import messages as m
from edgespec.core.errors import Refusal, check_range
from edgespec.core.prompt import (
    MAX_IMAGES,
    MAX_PROMPT_BYTES,
    ChatPrompt,
    ImagePart,
    Message,
    Part,
    PlacedImage,
    Prompt,
    TextPart,
    TextPrompt,
    TokensPrompt,
    Tool,
    ToolCall,
    check_json_object,
    image_digests,
    missing_prompt_error,
)
from edgespec.core.sampling import Sampling
from edgespec.wire.v1 import edgespec_pb2 as pb

VERSION = 1
FEATURES = (
    "stream",
    "lockstep",
    "logprobs",
    "resume",
    "text",
    "json",
    "tools",
    "chat",
    "lossy",
    "continue_final_message",
    "special_tokens",
    "prefill_only",
    "images",
    "lora",
)
SERVICE = "edgespec.v1.Verifier"
# A load balancer hashes this header, to send all replies of a chat to the daemon that has its prefix cache.
CHAT_HEADER = "edgespec-chat"
# The trailers that may come with a refusal.
RETRY_AFTER_TRAILER = "retry-after"
ERROR_CODE_TRAILER = "edgespec-error-code"
PROMPT_TOKENS_TRAILER = "edgespec-prompt-tokens"

_GRPC_PREFIX_BYTES = 5
_HTTP2_FRAME_HEADER_BYTES = 9

# A Plan has further fields, which stay on the server.
_PLAN_FIELDS = tuple(pb.Plan.DESCRIPTOR.fields_by_name)
# A value's index in its tuple is its number in the wire enum.
_MODES: tuple[m.Mode, ...] = get_args(m.Mode)
_RULES: tuple[m.Rule, ...] = get_args(m.Rule)
_TOOL_CHOICES: tuple[m.ToolChoice, ...] = get_args(m.ToolChoice)
_SOURCES: tuple[m.Source, ...] = get_args(m.Source)
_FINISH_REASONS: tuple[m.FinishReason | None, ...] = (None, *get_args(m.FinishReason))

_T = TypeVar("_T")


def encode_up(message: m.Up) -> pb.Up:
    if isinstance(message, m.Hints):
        return pb.Up(hints=_encode_hints(message))
    if isinstance(message, m.Draft):
        weights = [pb.Weights(tokens=entry.tokens, weights=entry.weights) for entry in message.weights]
        return pb.Up(draft=vars(message) | {"weights": weights})
    if isinstance(message, m.States):
        return pb.Up(states=vars(message))
    if isinstance(message, m.Report):
        return pb.Up(report=vars(message))
    return pb.Up(open=_encode_open(message))


def decode_up(message: pb.Up) -> m.Up:
    match message.WhichOneof("kind"):
        case "hints":
            return _decode_hints(message.hints)
        case "draft":
            draft = message.draft
            weights = tuple(m.Weights(tuple(entry.tokens), tuple(entry.weights)) for entry in draft.weights)
            return m.Draft(draft.position, tuple(draft.tokens), weights, tuple(draft.states))
        case "states":
            return m.States(message.states.position, tuple(message.states.states))
        case "report":
            return _decode_report(message.report)
        case "open":
            return _decode_open(message.open)
    raise Refusal("a message is empty or of an unknown kind; send only what Describe's features allow", "UNIMPLEMENTED")


def encode_down(message: m.Down) -> pb.Down:
    if isinstance(message, m.Commit):
        converted = {
            "finish_reason": _FINISH_REASONS.index(message.finish_reason),
            "logprobs": [pb.Logprobs(chosen=chosen._asdict(), top=_to_dicts(top)) for chosen, top in message.logprobs],
            "tool_calls": _to_dicts(message.tool_calls),
            "sources": map(_SOURCES.index, message.sources),
        }
        return pb.Down(commit=vars(message) | converted)
    if isinstance(message, m.Queued):
        return pb.Down(queued=vars(message))
    if isinstance(message, m.Prefilled):
        return pb.Down(prefilled=vars(message))
    if isinstance(message, m.Mismatches):
        return pb.Down(mismatches=vars(message))
    if isinstance(message, m.Plan):
        return pb.Down(plan=_encode_plan(message))
    nested = {"model": vars(message.model), "plan": _encode_plan(message.plan), "images": _to_dicts(message.images)}
    return pb.Down(opened=vars(message) | nested)


def decode_down(message: pb.Down) -> m.Down | None:
    """Returns None for a kind of message from a later version, which the device should skip."""
    match message.WhichOneof("kind"):
        case "commit":
            return _decode_commit(message.commit)
        case "queued":
            return _from_fields(m.Queued, message.queued)
        case "prefilled":
            return _from_fields(m.Prefilled, message.prefilled)
        case "mismatches":
            return m.Mismatches(message.mismatches.position, tuple(message.mismatches.offsets))
        case "plan":
            return _decode_plan(message.plan)
        case "opened":
            return _decode_opened(message.opened)
    return None


def decode_model(model: pb.Model) -> m.ModelInfo:
    return _from_fields(m.ModelInfo, model, loras=tuple(model.loras))


def framed_size(message: pb.Up | pb.Down) -> int:
    """Returns the bytes that a message takes on a connection, with its gRPC and HTTP/2 framing."""
    return message.ByteSize() + _GRPC_PREFIX_BYTES + _HTTP2_FRAME_HEADER_BYTES


# Hints travel as columns, with each position as a one-byte offset and each probability in 255ths.


def _encode_hints(message: m.Hints) -> pb.Hints:
    positions, parent_keys, tokens, probabilities, sources = zip(*message.hints, strict=True)
    first_position = min(positions)
    return pb.Hints(
        position=first_position,
        offsets=bytes(position - first_position for position in positions),
        parent_keys=parent_keys,
        tokens=tokens,
        probabilities=bytes(round(255 * probability) for probability in probabilities),
        sources=bytes(sources) if any(sources) else b"",
    )


def _decode_hints(hints: pb.Hints) -> m.Hints:
    count = len(hints.tokens)
    check_range("the number of hints in a message", count, 0, m.MAX_HINTS_PER_MESSAGE)
    sources = hints.sources or bytes(count)
    if not len(hints.offsets) == len(hints.parent_keys) == len(hints.probabilities) == len(sources) == count:
        raise Refusal("the columns of a Hints message differ in length; give each hint a value in all of them")
    check_range("a hint's source", max(sources, default=0), 0, m.MAX_SOURCES - 1)

    # This is the daemon's hottest path, at some twenty hints for each committed token. So it uses only built-ins, and
    # no Python code runs for any one hint. For each i, it computes
    #     Hint(position + offsets[i], parent_keys[i], tokens[i], probabilities[i] / 255, sources[i])
    # A slice copies a repeated field in one call, and `tuple.__new__` skips the NamedTuple's constructor.
    positions = map(hints.position.__add__, hints.offsets)
    probabilities = map((255).__rtruediv__, hints.probabilities)
    rows = zip(positions, hints.parent_keys[:], hints.tokens[:], probabilities, sources, strict=True)
    return m.Hints(tuple(map(tuple.__new__, repeat(m.Hint), rows)))


# The request.


def _encode_open(request: m.Open) -> pb.Open:
    fields = dict(vars(request))
    del fields["device"], fields["shared_tokens"], fields["held_images"]  # Only the daemon fills these in.
    del fields["prompt"]
    # A field that is absent reads as false, and requests of release 1 are strict.
    fields["lenient_schema"] = not fields.pop("strict_schema")
    fields |= _encode_prompt(request.prompt)
    fields |= {
        "version": VERSION,
        "features": _features_used(request),
        "sampling": vars(request.sampling),
        "mode": _MODES.index(request.mode),
        "rule": _RULES.index(request.rule),
        "resume": vars(request.resume) if request.resume else None,
        "report": vars(request.report) if request.report else None,
        "tools": _to_dicts(request.tools),
        "tool_choice": _TOOL_CHOICES.index(request.tool_choice),
    }
    return pb.Open(**fields)


def _features_used(request: m.Open) -> list[str]:
    """Lists the features that a request relies on, so that an older server refuses it and ignores no field."""
    prompt = request.prompt
    uses_tools = bool(request.tools)
    if isinstance(prompt, ChatPrompt):
        uses_tools = uses_tools or any(message.uses_tools for message in prompt.messages)
        # Every server renders plain messages. The feature "chat" is only for `template_variables` and `chat`.
        uses_chat_fields = bool(prompt.template_variables)
    else:
        uses_chat_fields = prompt.is_chat
    features = {
        "logprobs": request.logprobs is not None,
        "resume": request.resume is not None,
        "text": isinstance(prompt, TextPrompt),
        "json": bool(request.json_schema),
        "tools": uses_tools,
        "chat": uses_chat_fields,
        "lossy": request.rule in m.LOSSY_RULES,
        "continue_final_message": isinstance(prompt, ChatPrompt) and prompt.continue_final_message,
        "special_tokens": isinstance(prompt, TextPrompt) and prompt.special_tokens,
        "prefill_only": request.prefill_only,
        "images": bool(image_digests(prompt)),
        "lora": bool(request.lora),
    }
    return [request.mode, *(name for name, is_used in features.items() if is_used)]


def _decode_open(request: pb.Open) -> m.Open:
    _check_supported(request)
    return _from_fields(
        m.Open,
        request,
        sampling=_decode_sampling(request.sampling),
        max_tokens=request.max_tokens or None,
        stop=tuple(request.stop),
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        mode=_MODES[request.mode],
        rule=_RULES[request.rule],
        resume=_decode_resume(request.resume) if request.HasField("resume") else None,
        report=_decode_report(request.report) if request.HasField("report") else None,
        strict_schema=not request.lenient_schema,
        tools=tuple(map(_decode_tool, request.tools)),
        tool_choice=_TOOL_CHOICES[request.tool_choice],
        prompt=_decode_prompt(request),
        device="",
        shared_tokens=0,
        uploads=tuple(request.uploads),
        held_images={},
    )


def _check_supported(request: pb.Open) -> None:
    """Refuses a request that needs another protocol version, or a feature or enum value from a later release."""
    if request.version != VERSION:
        raise Refusal(
            f"the request has protocol version {request.version}, and this server speaks {VERSION}; "
            "set Open.version, or upgrade the server",
            "UNIMPLEMENTED",
        )
    for feature in request.features:
        if feature not in FEATURES:
            raise _unsupported(f"feature {feature[:40]!r}")
    if not 0 <= request.mode < len(_MODES):
        raise _unsupported(f"mode {request.mode}")
    if not 0 <= request.rule < len(_RULES):
        raise _unsupported(f"rule {request.rule}")
    if not 0 <= request.tool_choice < len(_TOOL_CHOICES):
        raise _unsupported(f"tool choice {request.tool_choice}")


def _unsupported(what: str) -> Refusal:
    return Refusal(f"this server has no {what}; upgrade it, or do without", "UNIMPLEMENTED")


def _decode_sampling(sampling: pb.Sampling) -> Sampling:
    return _from_fields(
        Sampling,
        sampling,
        top_p=sampling.top_p if sampling.HasField("top_p") else 1.0,
        repetition_penalty=sampling.repetition_penalty if sampling.HasField("repetition_penalty") else 1.0,
    )


def _decode_resume(resume: pb.Resume) -> m.Resume:
    return m.Resume(resume.fingerprint, tuple(resume.tokens), resume.text_bytes)


def _decode_report(report: pb.Report) -> m.Report:
    return _from_fields(
        m.Report,
        report,
        acceptance=report.acceptance if report.HasField("acceptance") else m.Report.acceptance,
        weight=report.weight if report.HasField("weight") else m.Report.weight,
    )


def _decode_tool(tool: pb.Tool) -> Tool:
    return Tool(tool.name, tool.description, tool.parameters or "{}", tool.strict)


# The prompt. On the wire, each kind of prompt has its own fields of the Open.


def _encode_prompt(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, TokensPrompt):
        return {"prompt": prompt.token_ids, "chat": prompt.is_chat, "images": _to_dicts(prompt.images)}
    if isinstance(prompt, TextPrompt):
        return {"text": prompt.text, "chat": prompt.is_chat, "special_tokens": prompt.special_tokens}
    return {
        "messages": [_encode_chat_message(message) for message in prompt.messages],
        "template_variables": prompt.template_variables,
        "continue_final_message": prompt.continue_final_message,
    }


def _decode_prompt(request: pb.Open) -> Prompt:
    given = [field for field in (request.messages, request.text, request.prompt) if field]
    if len(given) != 1:
        raise missing_prompt_error()
    if request.messages:
        messages = tuple(_decode_chat_message(message) for message in request.messages)
        return ChatPrompt(messages, request.template_variables, request.continue_final_message)
    _check_unused_variables(request.template_variables)
    if request.text:
        return TextPrompt(request.text, is_chat=request.chat, special_tokens=request.special_tokens)
    return TokensPrompt(tuple(request.prompt), is_chat=request.chat, images=_decode_placed_images(request.images))


def _decode_placed_images(images: Iterable[pb.PlacedImage]) -> tuple[PlacedImage, ...]:
    return tuple(PlacedImage(image.start, image.end, image.digest) for image in images)


def _check_unused_variables(variables: str) -> None:
    """A resume may repeat the template variables of its first Open. No template reads them, but they must be valid."""
    check_range("the length of chat_template_kwargs", len(variables.encode()), 0, MAX_PROMPT_BYTES)
    check_json_object("chat_template_kwargs", variables or "{}")


def _encode_chat_message(message: Message) -> pb.Message:
    offsets = accumulate(map(len, message.texts_around_images))
    images = zip(message.images, offsets, strict=False)
    return pb.Message(
        images=[pb.MessageImage(digest=image.digest, offset=offset) for image, offset in images],
        role=message.role,
        content=message.text,
        reasoning=message.reasoning,
        tool_calls=_to_dicts(message.tool_calls),
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _decode_chat_message(message: pb.Message) -> Message:
    return Message(
        role=message.role,
        parts=_decode_parts(message),
        reasoning=message.reasoning,
        tool_calls=tuple(map(_decode_tool_call, message.tool_calls)),
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _decode_parts(message: pb.Message) -> tuple[Part, ...]:
    check_range("the number of images in a message", len(message.images), 0, MAX_IMAGES)
    content = message.content
    parts: list[Part] = []
    start = 0
    for image in message.images:
        check_range("an image's offset", image.offset, start, len(content))
        parts += [TextPart(content[start : image.offset]), ImagePart(image.digest)]
        start = image.offset
    return (*parts, TextPart(content[start:]))


def _decode_tool_call(call: pb.ToolCall) -> ToolCall:
    return ToolCall(call.id, call.name, call.arguments)


# The server's messages.


def _decode_opened(opened: pb.Opened) -> m.Opened:
    return _from_fields(
        m.Opened,
        opened,
        model=decode_model(opened.model),
        prompt=tuple(opened.prompt),
        plan=_decode_plan(opened.plan),
        images=_decode_placed_images(opened.images),
    )


def _encode_plan(plan: m.Plan) -> dict[str, Any]:
    return {name: getattr(plan, name) for name in _PLAN_FIELDS}


def _decode_plan(plan: pb.Plan) -> m.Plan:
    return m.Plan(**{name: getattr(plan, name) for name in _PLAN_FIELDS})


def _decode_commit(commit: pb.Commit) -> m.Commit:
    # A finish reason from a later version must still end the reply.
    is_known = 0 <= commit.finish_reason < len(_FINISH_REASONS)
    sources_are_known = all(0 <= source < len(_SOURCES) for source in commit.sources)
    return _from_fields(
        m.Commit,
        commit,
        tokens=tuple(commit.tokens),
        finish_reason=_FINISH_REASONS[commit.finish_reason] if is_known else "stop",
        logprobs=tuple(map(_decode_logprobs, commit.logprobs)),
        tool_calls=tuple(map(_decode_tool_call, commit.tool_calls)),
        sources=tuple(_SOURCES[source] for source in commit.sources) if sources_are_known else (),
        accepted_ends=tuple(commit.accepted_ends),
    )


def _decode_logprobs(logprobs: pb.Logprobs) -> m.Logprobs:
    return m.Logprobs(_decode_logprob(logprobs.chosen), tuple(map(_decode_logprob, logprobs.top)))


def _decode_logprob(logprob: pb.Logprob) -> m.Logprob:
    return m.Logprob(logprob.token, logprob.piece, logprob.logprob)


# Copying fields by name.


def _to_dicts(records: Iterable[NamedTuple]) -> list[dict[str, Any]]:
    return [record._asdict() for record in records]


def _from_fields(cls: type[_T], message: object, **converted: Any) -> _T:
    """Makes a dataclass. Each field comes from `converted` if it is there, and otherwise from the protobuf message."""
    names = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
    copied = {name: getattr(message, name) for name in names if name not in converted}
    return cls(**copied, **converted)
