from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ToolChoice(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TOOL_CHOICE_AUTO: _ClassVar[ToolChoice]
    TOOL_CHOICE_NONE: _ClassVar[ToolChoice]
    TOOL_CHOICE_REQUIRED: _ClassVar[ToolChoice]

class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MODE_STREAM: _ClassVar[Mode]
    MODE_LOCKSTEP: _ClassVar[Mode]

class Rule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RULE_REJECTION: _ClassVar[Rule]
    RULE_BLOCK: _ClassVar[Rule]
    RULE_COUPLED: _ClassVar[Rule]
    RULE_MARGIN: _ClassVar[Rule]
    RULE_WISV: _ClassVar[Rule]
    RULE_WISV_FULL: _ClassVar[Rule]

class Source(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SOURCE_DEVICE: _ClassVar[Source]
    SOURCE_SERVER_LOOKUP: _ClassVar[Source]
    SOURCE_SERVER_MODEL: _ClassVar[Source]
    SOURCE_SERVER_GRAMMAR: _ClassVar[Source]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_NONE: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_TOOL_CALLS: _ClassVar[FinishReason]
TOOL_CHOICE_AUTO: ToolChoice
TOOL_CHOICE_NONE: ToolChoice
TOOL_CHOICE_REQUIRED: ToolChoice
MODE_STREAM: Mode
MODE_LOCKSTEP: Mode
RULE_REJECTION: Rule
RULE_BLOCK: Rule
RULE_COUPLED: Rule
RULE_MARGIN: Rule
RULE_WISV: Rule
RULE_WISV_FULL: Rule
SOURCE_DEVICE: Source
SOURCE_SERVER_LOOKUP: Source
SOURCE_SERVER_MODEL: Source
SOURCE_SERVER_GRAMMAR: Source
FINISH_REASON_NONE: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_TOOL_CALLS: FinishReason

class DescribeRequest(_message.Message):
    __slots__ = ("with_tokens",)
    WITH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    with_tokens: bool
    def __init__(self, with_tokens: bool = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("version", "features", "model", "tokens", "device")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    version: int
    features: _containers.RepeatedScalarFieldContainer[str]
    model: Model
    tokens: _containers.RepeatedScalarFieldContainer[bytes]
    device: str
    def __init__(self, version: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., model: _Optional[_Union[Model, _Mapping]] = ..., tokens: _Optional[_Iterable[bytes]] = ..., device: _Optional[str] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("name", "fingerprint", "vocabulary_fingerprint", "vocabulary_size", "context", "exact", "drafter", "image_pixels", "loras")
    NAME_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    IMAGE_PIXELS_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    name: str
    fingerprint: bytes
    vocabulary_fingerprint: bytes
    vocabulary_size: int
    context: int
    exact: bool
    drafter: str
    image_pixels: int
    loras: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[bytes] = ..., vocabulary_fingerprint: _Optional[bytes] = ..., vocabulary_size: _Optional[int] = ..., context: _Optional[int] = ..., exact: bool = ..., drafter: _Optional[str] = ..., image_pixels: _Optional[int] = ..., loras: _Optional[_Iterable[str]] = ...) -> None: ...

class Up(_message.Message):
    __slots__ = ("open", "hints", "draft", "report", "states")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    HINTS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    open: Open
    hints: Hints
    draft: Draft
    report: Report
    states: States
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., hints: _Optional[_Union[Hints, _Mapping]] = ..., draft: _Optional[_Union[Draft, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., states: _Optional[_Union[States, _Mapping]] = ...) -> None: ...

class Down(_message.Message):
    __slots__ = ("opened", "commit", "plan", "queued", "mismatches", "prefilled")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    MISMATCHES_FIELD_NUMBER: _ClassVar[int]
    PREFILLED_FIELD_NUMBER: _ClassVar[int]
    opened: Opened
    commit: Commit
    plan: Plan
    queued: Queued
    mismatches: Mismatches
    prefilled: Prefilled
    def __init__(self, opened: _Optional[_Union[Opened, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., queued: _Optional[_Union[Queued, _Mapping]] = ..., mismatches: _Optional[_Union[Mismatches, _Mapping]] = ..., prefilled: _Optional[_Union[Prefilled, _Mapping]] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("version", "features", "messages", "prompt", "sampling", "max_tokens", "stop", "logprobs", "mode", "rule", "resume", "credential", "report", "text", "json_schema", "tools", "tool_choice", "only_tool", "one_call", "template_variables", "chat", "reply_id", "no_lookup", "continue_final_message", "special_tokens", "lenient_schema", "prefill_only", "details", "uploads", "images", "lora", "model", "group")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    RULE_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    CREDENTIAL_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CHOICE_FIELD_NUMBER: _ClassVar[int]
    ONLY_TOOL_FIELD_NUMBER: _ClassVar[int]
    ONE_CALL_FIELD_NUMBER: _ClassVar[int]
    TEMPLATE_VARIABLES_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    REPLY_ID_FIELD_NUMBER: _ClassVar[int]
    NO_LOOKUP_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_FINAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LENIENT_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    PREFILL_ONLY_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    UPLOADS_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    version: int
    features: _containers.RepeatedScalarFieldContainer[str]
    messages: _containers.RepeatedCompositeFieldContainer[Message]
    prompt: _containers.RepeatedScalarFieldContainer[int]
    sampling: Sampling
    max_tokens: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    logprobs: int
    mode: Mode
    rule: Rule
    resume: Resume
    credential: bytes
    report: Report
    text: str
    json_schema: str
    tools: _containers.RepeatedCompositeFieldContainer[Tool]
    tool_choice: ToolChoice
    only_tool: str
    one_call: bool
    template_variables: str
    chat: bool
    reply_id: bytes
    no_lookup: bool
    continue_final_message: bool
    special_tokens: bool
    lenient_schema: bool
    prefill_only: bool
    details: bool
    uploads: _containers.RepeatedScalarFieldContainer[bytes]
    images: _containers.RepeatedCompositeFieldContainer[PlacedImage]
    lora: str
    model: str
    group: str
    def __init__(self, version: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., messages: _Optional[_Iterable[_Union[Message, _Mapping]]] = ..., prompt: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., max_tokens: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., logprobs: _Optional[int] = ..., mode: _Optional[_Union[Mode, str]] = ..., rule: _Optional[_Union[Rule, str]] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., credential: _Optional[bytes] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., text: _Optional[str] = ..., json_schema: _Optional[str] = ..., tools: _Optional[_Iterable[_Union[Tool, _Mapping]]] = ..., tool_choice: _Optional[_Union[ToolChoice, str]] = ..., only_tool: _Optional[str] = ..., one_call: bool = ..., template_variables: _Optional[str] = ..., chat: bool = ..., reply_id: _Optional[bytes] = ..., no_lookup: bool = ..., continue_final_message: bool = ..., special_tokens: bool = ..., lenient_schema: bool = ..., prefill_only: bool = ..., details: bool = ..., uploads: _Optional[_Iterable[bytes]] = ..., images: _Optional[_Iterable[_Union[PlacedImage, _Mapping]]] = ..., lora: _Optional[str] = ..., model: _Optional[str] = ..., group: _Optional[str] = ...) -> None: ...

class Message(_message.Message):
    __slots__ = ("role", "content", "reasoning", "tool_calls", "tool_call_id", "name", "images")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    reasoning: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    tool_call_id: str
    name: str
    images: _containers.RepeatedCompositeFieldContainer[MessageImage]
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ..., reasoning: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., tool_call_id: _Optional[str] = ..., name: _Optional[str] = ..., images: _Optional[_Iterable[_Union[MessageImage, _Mapping]]] = ...) -> None: ...

class MessageImage(_message.Message):
    __slots__ = ("digest", "offset")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    offset: int
    def __init__(self, digest: _Optional[bytes] = ..., offset: _Optional[int] = ...) -> None: ...

class PlacedImage(_message.Message):
    __slots__ = ("start", "end", "digest")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    digest: bytes
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Tool(_message.Message):
    __slots__ = ("name", "description", "parameters", "strict")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    STRICT_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    parameters: str
    strict: bool
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., parameters: _Optional[str] = ..., strict: bool = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("id", "name", "arguments")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    arguments: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("seed", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
    SEED_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    def __init__(self, seed: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("fingerprint", "tokens", "text_bytes")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEXT_BYTES_FIELD_NUMBER: _ClassVar[int]
    fingerprint: bytes
    tokens: _containers.RepeatedScalarFieldContainer[int]
    text_bytes: int
    def __init__(self, fingerprint: _Optional[bytes] = ..., tokens: _Optional[_Iterable[int]] = ..., text_bytes: _Optional[int] = ...) -> None: ...

class Hints(_message.Message):
    __slots__ = ("position", "offsets", "parent_keys", "tokens", "probabilities", "sources")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    PARENT_KEYS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    position: int
    offsets: bytes
    parent_keys: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    probabilities: bytes
    sources: bytes
    def __init__(self, position: _Optional[int] = ..., offsets: _Optional[bytes] = ..., parent_keys: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., probabilities: _Optional[bytes] = ..., sources: _Optional[bytes] = ...) -> None: ...

class Draft(_message.Message):
    __slots__ = ("position", "tokens", "weights", "states")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    position: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    weights: _containers.RepeatedCompositeFieldContainer[Weights]
    states: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, position: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., weights: _Optional[_Iterable[_Union[Weights, _Mapping]]] = ..., states: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Mismatches(_message.Message):
    __slots__ = ("position", "offsets")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    position: int
    offsets: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, position: _Optional[int] = ..., offsets: _Optional[_Iterable[int]] = ...) -> None: ...

class States(_message.Message):
    __slots__ = ("position", "states")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    position: int
    states: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, position: _Optional[int] = ..., states: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("tokens", "weights")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    weights: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., weights: _Optional[_Iterable[int]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("rtt_s", "uplink_bps", "snr", "has_model", "pass_s", "acceptance", "entropy", "token_bits", "energy_j", "budget_w", "backlog_j", "base_w", "drafting_w", "bit_j", "weight")
    RTT_S_FIELD_NUMBER: _ClassVar[int]
    UPLINK_BPS_FIELD_NUMBER: _ClassVar[int]
    SNR_FIELD_NUMBER: _ClassVar[int]
    HAS_MODEL_FIELD_NUMBER: _ClassVar[int]
    PASS_S_FIELD_NUMBER: _ClassVar[int]
    ACCEPTANCE_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BITS_FIELD_NUMBER: _ClassVar[int]
    ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    BUDGET_W_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_J_FIELD_NUMBER: _ClassVar[int]
    BASE_W_FIELD_NUMBER: _ClassVar[int]
    DRAFTING_W_FIELD_NUMBER: _ClassVar[int]
    BIT_J_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    rtt_s: float
    uplink_bps: float
    snr: float
    has_model: bool
    pass_s: float
    acceptance: float
    entropy: float
    token_bits: float
    energy_j: float
    budget_w: float
    backlog_j: float
    base_w: float
    drafting_w: float
    bit_j: float
    weight: float
    def __init__(self, rtt_s: _Optional[float] = ..., uplink_bps: _Optional[float] = ..., snr: _Optional[float] = ..., has_model: bool = ..., pass_s: _Optional[float] = ..., acceptance: _Optional[float] = ..., entropy: _Optional[float] = ..., token_bits: _Optional[float] = ..., energy_j: _Optional[float] = ..., budget_w: _Optional[float] = ..., backlog_j: _Optional[float] = ..., base_w: _Optional[float] = ..., drafting_w: _Optional[float] = ..., bit_j: _Optional[float] = ..., weight: _Optional[float] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("model", "prompt", "end_position", "step_s", "plan", "images")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    END_POSITION_FIELD_NUMBER: _ClassVar[int]
    STEP_S_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    model: Model
    prompt: _containers.RepeatedScalarFieldContainer[int]
    end_position: int
    step_s: float
    plan: Plan
    images: _containers.RepeatedCompositeFieldContainer[PlacedImage]
    def __init__(self, model: _Optional[_Union[Model, _Mapping]] = ..., prompt: _Optional[_Iterable[int]] = ..., end_position: _Optional[int] = ..., step_s: _Optional[float] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., images: _Optional[_Iterable[_Union[PlacedImage, _Mapping]]] = ...) -> None: ...

class Queued(_message.Message):
    __slots__ = ("place", "wait_s")
    PLACE_FIELD_NUMBER: _ClassVar[int]
    WAIT_S_FIELD_NUMBER: _ClassVar[int]
    place: int
    wait_s: float
    def __init__(self, place: _Optional[int] = ..., wait_s: _Optional[float] = ...) -> None: ...

class Prefilled(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    def __init__(self, tokens: _Optional[int] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("draft_length", "probability_floor", "uplink_bps", "entropy_threshold", "entropy_limit", "uplink_share", "alone")
    DRAFT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PROBABILITY_FLOOR_FIELD_NUMBER: _ClassVar[int]
    UPLINK_BPS_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    ENTROPY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    UPLINK_SHARE_FIELD_NUMBER: _ClassVar[int]
    ALONE_FIELD_NUMBER: _ClassVar[int]
    draft_length: int
    probability_floor: float
    uplink_bps: float
    entropy_threshold: float
    entropy_limit: float
    uplink_share: float
    alone: bool
    def __init__(self, draft_length: _Optional[int] = ..., probability_floor: _Optional[float] = ..., uplink_bps: _Optional[float] = ..., entropy_threshold: _Optional[float] = ..., entropy_limit: _Optional[float] = ..., uplink_share: _Optional[float] = ..., alone: bool = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("position", "tokens", "text", "accepted", "accepted_bytes", "finish_reason", "logprobs", "received", "received_ago_s", "step_s", "reasoning", "tool_calls", "relaxed", "cached_tokens", "stop", "sources", "accepted_ends")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_AGO_S_FIELD_NUMBER: _ClassVar[int]
    STEP_S_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    RELAXED_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_ENDS_FIELD_NUMBER: _ClassVar[int]
    position: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    text: str
    accepted: int
    accepted_bytes: int
    finish_reason: FinishReason
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    received: int
    received_ago_s: float
    step_s: float
    reasoning: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    relaxed: int
    cached_tokens: int
    stop: str
    sources: _containers.RepeatedScalarFieldContainer[Source]
    accepted_ends: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, position: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., text: _Optional[str] = ..., accepted: _Optional[int] = ..., accepted_bytes: _Optional[int] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., received: _Optional[int] = ..., received_ago_s: _Optional[float] = ..., step_s: _Optional[float] = ..., reasoning: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., relaxed: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., stop: _Optional[str] = ..., sources: _Optional[_Iterable[_Union[Source, str]]] = ..., accepted_ends: _Optional[_Iterable[int]] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("chosen", "top")
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    chosen: Logprob
    top: _containers.RepeatedCompositeFieldContainer[Logprob]
    def __init__(self, chosen: _Optional[_Union[Logprob, _Mapping]] = ..., top: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ...) -> None: ...

class Logprob(_message.Message):
    __slots__ = ("token", "piece", "logprob")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    token: int
    piece: bytes
    logprob: float
    def __init__(self, token: _Optional[int] = ..., piece: _Optional[bytes] = ..., logprob: _Optional[float] = ...) -> None: ...
