"""Messages to and from protobuf. Whatever a device sends that is malformed raises a UsageError."""

from collections.abc import Iterable
from dataclasses import fields
from itertools import repeat
from typing import Any, NamedTuple, TypeVar, get_args

from edgespec.core import messages as m
from edgespec.core.errors import Refusal, check_range
from edgespec.core.prompt import (
    ChatPrompt,
    Message,
    Prompt,
    TextPart,
    TextPrompt,
    TokensPrompt,
    Tool,
    ToolCall,
    missing_prompt_error,
)
from edgespec.core.sampling import Sampling
from edgespec.wire.v1 import edgespec_pb2 as pb

VERSION = 1
FEATURES = ("stream", "lockstep", "logprobs", "resume", "text", "json", "tools", "chat", "lossy")
SERVICE = "edgespec.v1.Verifier"
CHAT_HEADER = "edgespec-chat"
# The trailers that may come with a refusal.
RETRY_AFTER_TRAILER = "retry-after"
ERROR_CODE_TRAILER = "edgespec-error-code"

# In the order of the enums' numbers.
_MODES: tuple[m.Mode, ...] = get_args(m.Mode)
_RULES: tuple[m.Rule, ...] = get_args(m.Rule)
_TOOL_CHOICES: tuple[m.ToolChoice, ...] = get_args(m.ToolChoice)
_FINISH_REASONS: tuple[m.FinishReason | None, ...] = (None, *get_args(m.FinishReason))

_T = TypeVar("_T")
_Record = TypeVar("_Record", bound=NamedTuple)


def encode_up(message: m.Up) -> pb.Up:
    if isinstance(message, m.Hints):
        positions, keys, tokens, probabilities, sources = zip(*message.hints, strict=True)
        first = min(positions)
        hints = pb.Hints(
            position=first,
            offsets=bytes(position - first for position in positions),
            parent_keys=keys,
            tokens=tokens,
            probabilities=bytes(round(255 * probability) for probability in probabilities),
            sources=bytes(sources) if any(sources) else b"",
        )
        return pb.Up(hints=hints)
    if isinstance(message, m.Draft):
        weights = [pb.Weights(tokens=each.tokens, weights=each.weights) for each in message.weights]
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
            weights = tuple(m.Weights(tuple(each.tokens), tuple(each.weights)) for each in draft.weights)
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
        logprobs = [pb.Logprobs(chosen=chosen._asdict(), top=_dicts(top)) for chosen, top in message.logprobs]
        changed = {"finish_reason": _FINISH_REASONS.index(message.finish_reason), "logprobs": logprobs}
        return pb.Down(commit=vars(message) | changed | {"tool_calls": _dicts(message.tool_calls)})
    if isinstance(message, m.Queued):
        return pb.Down(queued=vars(message))
    if isinstance(message, m.Mismatches):
        return pb.Down(mismatches=vars(message))
    if isinstance(message, m.Plan):
        return pb.Down(plan=_encode_plan(message))
    return pb.Down(opened=vars(message) | {"model": vars(message.model), "plan": _encode_plan(message.plan)})


def decode_down(message: pb.Down) -> m.Down | None:
    """None for a kind of message from a later version."""
    match message.WhichOneof("kind"):
        case "commit":
            commit = message.commit
            entries = (_tuples(m.Logprob, [each.chosen, *each.top]) for each in commit.logprobs)
            logprobs = tuple(m.Logprobs(each[0], each[1:]) for each in entries)
            # A reason from a later version still ends the reply.
            known = 0 <= commit.finish_reason < len(_FINISH_REASONS)
            reason = _FINISH_REASONS[commit.finish_reason] if known else "stop"
            tokens, calls = tuple(commit.tokens), _tuples(ToolCall, commit.tool_calls)
            return _plain(m.Commit, commit, tokens=tokens, finish_reason=reason, logprobs=logprobs, tool_calls=calls)
        case "queued":
            return _plain(m.Queued, message.queued)
        case "mismatches":
            return m.Mismatches(message.mismatches.position, tuple(message.mismatches.offsets))
        case "plan":
            return _plain(m.Plan, message.plan, priority=1.0)
        case "opened":
            opened = message.opened
            model, plan = decode_model(opened.model), _plain(m.Plan, opened.plan, priority=1.0)
            return _plain(m.Opened, opened, model=model, prompt=tuple(opened.prompt), plan=plan)
    return None


def decode_model(model: pb.Model) -> m.ModelInfo:
    return _plain(m.ModelInfo, model)


def framed_size(message: pb.Up | pb.Down) -> int:
    """With gRPC's prefix and HTTP/2's frame header."""
    return message.ByteSize() + 5 + 9


def _encode_plan(plan: m.Plan) -> dict[str, Any]:
    return {name: value for name, value in vars(plan).items() if name != "priority"}


def _decode_report(report: pb.Report) -> m.Report:
    unset = {name: getattr(m.Report, name) for name in ("acceptance", "weight") if not report.HasField(name)}
    return _plain(m.Report, report, **unset)


def _encode_open(request: m.Open) -> pb.Open:
    prompt = _encode_prompt(request.prompt)
    messages = request.prompt.messages if isinstance(request.prompt, ChatPrompt) else ()
    used = {
        "logprobs": request.logprobs is not None,
        "resume": request.resume,
        "text": prompt.get("text"),
        "json": request.json_schema,
        "tools": request.tools or any(message.uses_tools for message in messages),
        "chat": prompt.get("template_variables") or prompt.get("chat"),
        "lossy": request.rule in m.LOSSY_RULES,
    }
    features = [request.mode, *(name for name, value in used.items() if value)]
    changed: dict[str, Any] = {
        "version": VERSION,
        "features": features,
        "tools": _dicts(request.tools),
        "tool_choice": _TOOL_CHOICES.index(request.tool_choice),
        "sampling": vars(request.sampling),
        "mode": _MODES.index(request.mode),
        "rule": _RULES.index(request.rule),
        "resume": request.resume and vars(request.resume),
        "report": request.report and vars(request.report),
    }
    unchanged = {name: value for name, value in vars(request).items() if name not in ("prompt", "device")}
    return pb.Open(**unchanged | changed | prompt)


def _encode_prompt(prompt: Prompt) -> dict[str, Any]:
    """Returns the fields of an Open that carry the prompt."""
    if isinstance(prompt, TokensPrompt):
        return {"prompt": prompt.token_ids, "chat": prompt.is_chat}
    if isinstance(prompt, TextPrompt):
        return {"text": prompt.text, "chat": prompt.is_chat}
    return {"messages": list(map(_encode_message, prompt.messages)), "template_variables": prompt.template_variables}


def _encode_message(message: Message) -> pb.Message:
    return pb.Message(
        role=message.role,
        content=message.text,
        reasoning=message.reasoning,
        tool_calls=_dicts(message.tool_calls),
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _decode_prompt(request: pb.Open) -> Prompt:
    if sum(map(bool, (request.messages, request.text, request.prompt))) != 1:
        raise missing_prompt_error()
    if request.prompt:
        return TokensPrompt(tuple(request.prompt), request.chat)
    if request.text:
        return TextPrompt(request.text, request.chat)
    return ChatPrompt(tuple(map(_decode_message, request.messages)), request.template_variables)


def _decode_message(message: pb.Message) -> Message:
    return Message(
        role=message.role,
        parts=(TextPart(message.content),),
        reasoning=message.reasoning,
        tool_calls=_tuples(ToolCall, message.tool_calls),
        tool_call_id=message.tool_call_id,
        name=message.name,
    )


def _decode_open(request: pb.Open) -> m.Open:
    if request.version != VERSION:
        raise Refusal(
            f"the request has protocol version {request.version}, and this server speaks {VERSION}; "
            "set Open.version, or upgrade the server",
            "UNIMPLEMENTED",
        )
    missing = [f"feature {name[:40]!r}" for name in request.features if name not in FEATURES]
    missing += [f"mode {request.mode}"] * (not 0 <= request.mode < len(_MODES))
    missing += [f"rule {request.rule}"] * (not 0 <= request.rule < len(_RULES))
    missing += [f"tool choice {request.tool_choice}"] * (not 0 <= request.tool_choice < len(_TOOL_CHOICES))
    if missing:
        raise Refusal(f"this server has no {missing[0]}; upgrade it, or do without", "UNIMPLEMENTED")
    unset = {name: 1.0 for name in ("top_p", "repetition_penalty") if not request.sampling.HasField(name)}
    resume = request.resume
    return _plain(
        m.Open,
        request,
        tools=tuple(tool._replace(parameters=tool.parameters or "{}") for tool in _tuples(Tool, request.tools)),
        tool_choice=_TOOL_CHOICES[request.tool_choice],
        prompt=_decode_prompt(request),
        device="",
        sampling=_plain(Sampling, request.sampling, **unset),
        max_tokens=request.max_tokens or None,
        stop=tuple(request.stop),
        logprobs=request.logprobs if request.HasField("logprobs") else None,
        mode=_MODES[request.mode],
        rule=_RULES[request.rule],
        resume=_plain(m.Resume, resume, tokens=tuple(resume.tokens)) if request.HasField("resume") else None,
        report=_decode_report(request.report) if request.HasField("report") else None,
    )


def _decode_hints(hints: pb.Hints) -> m.Hints:
    count = len(hints.tokens)
    check_range("the number of hints in a message", count, 0, m.MAX_HINTS_PER_MESSAGE)
    sources = hints.sources or bytes(count)
    if not len(hints.offsets) == len(hints.parent_keys) == len(hints.probabilities) == len(sources) == count:
        raise Refusal("the columns of a Hints message differ in length; give each hint a value in all of them")
    check_range("a hint's source", max(sources, default=0), 0, m.MAX_SOURCES - 1)
    # A daemon decodes some twenty hints for each token, so no Python code runs for any one of them.
    positions = map(hints.position.__add__, hints.offsets)
    probabilities = map((255).__rtruediv__, hints.probabilities)
    rows = zip(positions, hints.parent_keys[:], hints.tokens[:], probabilities, sources, strict=True)
    return m.Hints(tuple(map(tuple.__new__, repeat(m.Hint), rows)))


def _dicts(records: Iterable[NamedTuple]) -> list[dict[str, Any]]:
    return [each._asdict() for each in records]


def _tuples(kind: type[_Record], messages: Iterable[object]) -> tuple[_Record, ...]:
    return tuple(kind._make(getattr(each, name) for name in kind._fields) for each in messages)


def _plain(kind: type[_T], message: object, **converted: Any) -> _T:
    """A dataclass from the message's fields of the same names, but for those that the caller has `converted`."""
    names = (field.name for field in fields(kind) if field.name not in converted)  # type: ignore[arg-type]
    return kind(**{name: getattr(message, name) for name in names} | converted)
