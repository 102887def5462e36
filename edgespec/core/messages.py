"""The messages that a device and a server exchange for one reply. edgespec.proto documents each field.

A stream-mode reply goes like this:

    device -> server   Open, and then Hints and Reports at any time
    server -> device   Opened, and then a Commit for each step, with Queued, Prefilled and Plan as needed

In lockstep mode the device sends one Draft after each Commit, in place of Hints. The `wisv` rule adds one exchange to a
round: the server sends Mismatches, and the device answers with States.

The field names are those on the wire, and the order of each `Literal` gives the numbers of its wire enum.
"""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, get_args

from edgespec.core.errors import UsageError, check_choice, check_range
from edgespec.core.images import HeldImage
from edgespec.core.prompt import (
    MAX_IMAGES,
    MAX_SCHEMA_BYTES,
    PlacedImage,
    Prompt,
    TokensPrompt,
    Tool,
    ToolCall,
    check_json_object,
    check_prompt,
    image_digests,
    utf8_size,
)
from edgespec.core.sampling import Sampling

Mode = Literal["stream", "lockstep"]
Rule = Literal["rejection", "block", "coupled", "margin", "wisv", "wisv-full"]
FinishReason = Literal["stop", "length", "tool_calls"]
ToolChoice = Literal["auto", "none", "required"]
# Who drafted an accepted token: the device, the server's prompt lookup, its draft model, or the reply's grammar.
Source = Literal["device", "server_lookup", "server_model", "server_grammar"]

# Under these lockstep rules, a draft carries the distribution that each token was drawn from.
WEIGHTED_RULES = ("rejection", "block")
# These may accept a token that the target did not pick, and so may change the text.
LOSSY_RULES = ("margin", "wisv", "wisv-full")
# These lossy rules judge a mismatch with a trained head, which reads hidden states.
HEAD_RULES = ("wisv", "wisv-full")

MAX_LORA_NAME_BYTES = 128
MAX_STOPS = 256
MAX_STOP_LENGTH = 256
MAX_LOGPROBS = 20
MAX_CREDENTIAL_BYTES = 64
MAX_HINTS_PER_MESSAGE = 512
# A device may label its hints with this many different sources, such as its draft model and its prompt lookup.
MAX_SOURCES = 8
# A hint may lie at most this many positions past the last commit.
HORIZON = 64
MAX_DRAFT_LENGTH = 32
MAX_WEIGHTS = 1024
MAX_WEIGHT = 65535
# The approximate encoded size of one hint.
HINT_BYTES = 9
# In stream mode, the probability floor that a device uses when its plan gives none.
DEFAULT_FLOOR = 0.02
# A forward pass reads all of the draft model's weights, however few rows it has. So a device runs a pass only when the
# path probabilities of the nodes that it would expand add up to this many times the floor.
MIN_PASS_VALUE_IN_FLOORS = 12
# These limits keep a policy's arithmetic finite. Every field but `weight` may also be 0, which means unknown.
MIN_SNR = 1e-7
MAX_SNR = 1e12
_REPORT_LIMITS = {"uplink_bps": (1, 1e12), "snr": (MIN_SNR, MAX_SNR), "acceptance": (0, 1), "weight": (0.009, 100)}


def check_group(subject: str, name: object) -> None:
    """Raises a UsageError that starts with `subject`, unless `name` can name a group of devices."""
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w -]{0,39}", name)):
        raise UsageError(f"{subject} {name!r:.60}; use up to 40 letters, digits, spaces, - and _")


@dataclass(frozen=True)
class Resume:
    """How far a reply had come when its call broke: the committed tokens, and the bytes of text that were delivered."""

    fingerprint: bytes
    tokens: tuple[int, ...]
    text_bytes: int


@dataclass(frozen=True)
class Report:
    """What a device tells the server's policy about its link, its draft model and its energy."""

    rtt_s: float = 0.0
    uplink_bps: float = 0.0
    snr: float = 0.0
    has_model: bool = False
    pass_s: float = 0.0
    acceptance: float = 0.7
    entropy: float = 0.0
    token_bits: float = 0.0
    energy_j: float = 0.0
    budget_w: float = 0.0
    backlog_j: float = 0.0
    base_w: float = 0.0
    drafting_w: float = 0.0
    bit_j: float = 0.0
    weight: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            lowest, highest = _REPORT_LIMITS.get(name, (0, 1e12))
            if value or name == "weight":
                check_range(f"a report's {name}", value, lowest, highest)


@dataclass(frozen=True)
class Open:
    """The request: a prompt and its settings. It is the first message of every call, and is validated when made."""

    prompt: Prompt
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    mode: Mode = "stream"
    rule: Rule = "rejection"
    resume: Resume | None = None
    # Requests with the same credential share a prefix cache. With none, nothing is cached.
    credential: bytes = b""
    report: Report | None = None
    json_schema: str = ""
    # If false, the keywords of `json_schema` that no grammar can enforce are left out. If true, they are refused.
    strict_schema: bool = True
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    only_tool: str = ""
    one_call: bool = False
    # A call with the credential and reply id of an open one takes that reply over.
    reply_id: bytes = b""
    # Stops the server from drafting, by prompt lookup, with its draft model and from a grammar.
    no_lookup: bool = False
    # Asks for no token, but only for the prompt to be in the prefix cache (see verifier/idle_prefill.py).
    prefill_only: bool = False
    # Asks for Prefilled messages, and for the `accepted_ends` of each commit.
    details: bool = False
    # The files of those of the prompt's images that the server may not have.
    uploads: tuple[bytes, ...] = field(default=(), repr=False)
    # The name of one of the server's LoRA adapters, or "" for the target as it is.
    lora: str = ""
    # The model that an HTTP client asked for. Without `lora`, the server applies its adapter of that name, if any.
    model: str = ""
    # The group that the device declares itself to be in. Only the policy reads it.
    group: str = ""
    # The daemon fills in the name of the device that sent the request. This field is not on the wire.
    device: str = ""
    # The daemon also fills in how many of the prompt's first tokens are its operator's, whose KV cache all users share.
    shared_tokens: int = 0
    # It also puts the prompt's images here, by digest, and drops the uploads.
    held_images: Mapping[bytes, HeldImage] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        check_prompt(self.prompt, self.tools)
        self._check_limits()
        self._check_constraints()
        self._check_rule()
        if self.resume and not self.prompt_token_ids:
            raise UsageError("a resume never renders messages again; give the prompt's token ids from Opened")

    @property
    def prompt_token_ids(self) -> tuple[int, ...]:
        """The prompt's tokens. This is empty until the prompt has been tokenized."""
        return self.prompt.token_ids if isinstance(self.prompt, TokensPrompt) else ()

    @property
    def placed_images(self) -> tuple[PlacedImage, ...]:
        """Where the images are among those tokens."""
        return self.prompt.images if isinstance(self.prompt, TokensPrompt) else ()

    @property
    def callable_tools(self) -> list[Tool]:
        """The tools that `tool_choice` lets the reply call."""
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if self.only_tool in ("", tool.name)]

    @property
    def constrained(self) -> bool:
        """Whether the reply must follow a grammar."""
        return bool(self.json_schema or self.callable_tools)

    @property
    def needs_target(self) -> bool:
        """Whether the request asks for something that a draft model cannot give by itself."""
        needs_own_model = bool(self.lora or image_digests(self.prompt))
        return self.constrained or self.logprobs is not None or self.prefill_only or needs_own_model

    def lora_on(self, target: "ModelInfo") -> str:
        """Returns the adapter that the request gets from a server with `target`."""
        return self.lora or target.find_lora(self.model)

    def with_token_ids(self, token_ids: tuple[int, ...], images: tuple[PlacedImage, ...] = ()) -> "Open":
        """Returns the same request with its prompt tokenized."""
        prompt = TokensPrompt(token_ids, self.prompt.is_chat, images)
        check_prompt(prompt, ())
        return self.copy_unchecked(prompt=prompt)

    def with_seed(self, seed: int) -> "Open":
        return self.copy_unchecked(sampling=replace(self.sampling, seed=seed))

    def with_credential(self, credential: bytes, reply_id: bytes = b"") -> "Open":
        request = self.copy_unchecked(credential=credential, reply_id=reply_id)
        request._check_limits()
        return request

    def copy_unchecked(self, **changes: object) -> "Open":
        """Returns a copy with other values in some fields. The caller must know that those values are valid.

        `replace` would check the prompt and the tools again, and large ones would hold up the event loop.
        """
        request = copy.copy(self)
        vars(request).update(changes)
        return request

    def _check_limits(self) -> None:
        if self.max_tokens is not None:
            check_range("max_tokens", self.max_tokens, 1, 2**32 - 1, whole=True)
        check_range("the number of stop strings", len(self.stop), 0, MAX_STOPS)
        for stop in self.stop:
            utf8_size("a stop string", stop)
            check_range("the length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
        if self.logprobs is not None:
            check_range("logprobs", self.logprobs, 0, MAX_LOGPROBS, whole=True)
        check_range("the length of lora", utf8_size("lora", self.lora), 0, MAX_LORA_NAME_BYTES)
        if self.group:
            check_group("the device's group is", self.group)
        check_range("the number of uploads", len(self.uploads), 0, MAX_IMAGES)
        check_range("the length of the credential", len(self.credential), 0, MAX_CREDENTIAL_BYTES)
        check_range("the length of the reply's id", len(self.reply_id), 0, MAX_CREDENTIAL_BYTES)

    def _check_constraints(self) -> None:
        check_choice("tool_choice", self.tool_choice, get_args(ToolChoice))
        if (self.tool_choice == "required" or self.only_tool) and not self.callable_tools:
            raise UsageError("tool_choice asks for a tool that is not in tools; list it there")
        schema_bytes = utf8_size("the JSON schema", self.json_schema)
        check_range("the length of the JSON schema", schema_bytes, 0, MAX_SCHEMA_BYTES)
        check_json_object("the JSON schema", self.json_schema or "{}")

    def _check_rule(self) -> None:
        check_choice("mode", self.mode, get_args(Mode))
        check_choice("rule", self.rule, get_args(Rule))
        if self.rule in LOSSY_RULES and self.mode != "lockstep":
            raise UsageError(f"the {self.rule} rule is lossy, and runs only in lockstep mode; ask for that mode too")
        if self.rule in LOSSY_RULES and self.logprobs is not None:
            raise UsageError(f"the {self.rule} rule gives no log-probabilities; use an exact rule, or stream mode")
        if self.constrained and self.mode == "lockstep" and self.rule != "coupled":
            raise UsageError(
                f"the {self.rule} rule cannot follow a JSON schema or tools; use the coupled rule, or stream mode"
            )


class Hint(NamedTuple):
    """One drafted token: after the prefix whose key is `parent_key`, `token` comes at `position` with `probability`.

    A key is a 32-bit hash of the reply's tokens so far (see noise.py), so a hint names its place in the draft tree
    without spelling out the path to it. `source` tells the device's drafters apart.
    """

    position: int
    parent_key: int
    token: int
    probability: float
    source: int = 0


@dataclass(frozen=True)
class Hints:
    hints: tuple[Hint, ...]


@dataclass(frozen=True)
class Weights:
    """The distribution that one drafted token was drawn from: the draft model's top-k ids, with integer weights."""

    tokens: tuple[int, ...]
    weights: tuple[int, ...]


@dataclass(frozen=True)
class Draft:
    """One lockstep round's chain of drafted tokens, with the weights or the hidden states that its rule needs."""

    position: int
    tokens: tuple[int, ...]
    weights: tuple[Weights, ...] = ()
    states: tuple[bytes, ...] = ()

    def __post_init__(self) -> None:
        check_range("the length of a draft", len(self.tokens), 0, MAX_DRAFT_LENGTH)
        if self.weights and len(self.weights) != len(self.tokens):
            raise UsageError("a draft has weights for only some tokens; send them with each token")
        if self.states and len(self.states) != len(self.tokens):
            raise UsageError("a draft has hidden states for only some tokens; send an empty one where there is none")
        for token, each in zip(self.tokens, self.weights, strict=False):
            if not (
                len(set(each.tokens)) == len(each.tokens) == len(each.weights) <= MAX_WEIGHTS
                and token in each.tokens
                and each.weights[each.tokens.index(token)] > 0
                and max(each.weights) <= MAX_WEIGHT
            ):
                raise UsageError(
                    f"the weights of drafted token {token} are malformed; send up to {MAX_WEIGHTS} distinct ids, "
                    f"each with a weight up to {MAX_WEIGHT}, and that one with a weight above 0"
                )


@dataclass(frozen=True)
class Mismatches:
    """Asks the device for the draft model's hidden states at the offsets where the target picked another token."""

    position: int
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class States:
    """The device's answer to Mismatches, with one hidden state for each offset."""

    position: int
    states: tuple[bytes, ...]


@dataclass(frozen=True)
class Cancel:
    """The device has gone. On the wire, this is the end of the call."""


@dataclass(frozen=True)
class ModelInfo:
    """Describes the server's target model. `drafter` is the draft model that the server recommends for it."""

    name: str
    fingerprint: bytes
    vocabulary_fingerprint: bytes
    vocabulary_size: int
    context: int
    exact: bool
    drafter: str = ""
    # The number of pixels to shrink an image to. It is 0 if the model takes no images.
    image_pixels: int = 0
    # The names of the LoRA adapters that a request may ask for.
    loras: tuple[str, ...] = ()

    def find_lora(self, model: str) -> str:
        """Returns the adapter that a client means by `model`. Any other name means the target, and gives no name."""
        # Ollama's clients add a tag.
        name = model.removesuffix(":latest").lower()
        return next((lora for lora in self.loras if lora.lower() == name), "")


@dataclass(frozen=True)
class Plan:
    """A policy's decision for one reply: how much to draft, and how much of the uplink to use."""

    # In lockstep mode, the tokens in a draft. In stream mode, how deep to draft for each step ahead. 0 stops drafting.
    draft_length: int
    # The device drafts no path that is less probable than this.
    probability_floor: float = 0.0
    # The device's share of a shared channel, and the highest rate at which it may send. 0 means no limit.
    uplink_share: float = 0.0
    uplink_bps: float = 0.0
    # A lockstep draft ends early once the draft model's entropy above the threshold has added up to the limit.
    entropy_threshold: float = 0.0
    entropy_limit: float = 0.0
    # Whether the device is to generate the reply with its draft model alone.
    alone: bool = False
    # How much this reply's tokens count when the verifier shares out rows. This field is not on the wire.
    priority: float = 1.0
    # Whether the server may draft for the reply. None means that it may if the device may. This is not on the wire.
    server_drafts: bool | None = None
    # The power to radiate. None, or more than the device has, means all that it has. A base station sets a phone's
    # power, so this goes to the radio controller and is not on the wire.
    transmit_power_w: float | None = None
    # The policy's own figures for this device, by name. They go into the simulator's results, and are not on the wire.
    columns: Mapping[str, float] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Opened:
    """The server's first message. It has the prompt's token ids, so a device needs no tokenizer to draft."""

    model: ModelInfo
    prompt: tuple[int, ...]
    end_position: int
    step_s: float
    plan: Plan
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True)
class Queued:
    """Tells a reply that waits for KV cache space its place in the queue, and the likely wait."""

    place: int
    wait_s: float


@dataclass(frozen=True)
class Prefilled:
    """Tells a reply whose prefill goes on how many of its tokens the KV cache holds."""

    tokens: int


class Logprob(NamedTuple):
    token: int
    piece: bytes
    logprob: float


class Logprobs(NamedTuple):
    chosen: Logprob
    top: tuple[Logprob, ...]


@dataclass(frozen=True)
class Commit:
    """The tokens that one step made final, starting at `position`. The first `accepted` of them were drafted."""

    position: int
    tokens: tuple[int, ...]
    text: str
    accepted: int = 0
    accepted_bytes: int = 0
    finish_reason: FinishReason | None = None
    logprobs: tuple[Logprobs, ...] = ()
    # These acknowledge the device's messages, from which it works out the round trip.
    received: int = 0
    received_ago_s: float = 0.0
    step_s: float = 0.0
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    relaxed: int = 0
    # How many of the prompt's tokens were found in the prefix cache. A reader takes this from a reply's first commit.
    cached_tokens: int = 0
    # The stop string that ended the reply, if one did.
    stop: str = ""
    # Who drafted each accepted token. A server of release 1 does not say.
    sources: tuple[Source, ...] = ()
    # With `Open.details`: for each accepted token, how many bytes of `text` had been released with it.
    accepted_ends: tuple[int, ...] = ()


# From the device to the server, and from the server to the device.
Up = Open | Hints | Draft | Report | States
Down = Opened | Plan | Commit | Queued | Prefilled | Mismatches
