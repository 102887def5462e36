"""The prompt of a request, and the limits on its size.

A client sends a `ChatPrompt` or a `TextPrompt`. The chat template turns either into a `TokensPrompt`, which is the only
kind that the verifier runs. A chat message holds a sequence of parts, each a text or an image. A prompt names an image
only by its digest. The bytes travel beside it, and only until the server has them.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from edgespec.core.errors import CONTEXT_LENGTH_EXCEEDED, Refusal, UsageError, check_choice, check_range

ROLES = ("system", "user", "assistant", "tool")
# From the least to the most.
REASONING_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MAX_MESSAGES = 4096
MAX_PROMPT_BYTES = 1 << 20
MAX_PROMPT_TOKENS = 1 << 20
MAX_SCHEMA_BYTES = 1 << 16
MAX_TOOLS = 128
MAX_JSON_DEPTH = 64
MAX_IMAGES = 32
MAX_IMAGE_BYTES = 64 << 20
DIGEST_BYTES = 32

_TOOL_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


class Tool(NamedTuple):
    """A function that the model may call. `parameters` is a JSON Schema, as text."""

    name: str
    description: str = ""
    parameters: str = "{}"
    strict: bool = False


class ToolCall(NamedTuple):
    """A call that the model made. `arguments` is a JSON object, as text."""

    id: str
    name: str
    arguments: str


class TextPart(NamedTuple):
    text: str


class ImagePart(NamedTuple):
    """An image, by the SHA-256 of its file."""

    digest: bytes


Part = TextPart | ImagePart


class PlacedImage(NamedTuple):
    """The tokens from `start` to before `end` stand for the image with this digest (see images.py)."""

    start: int
    end: int
    digest: bytes


class Message(NamedTuple):
    """One turn of a chat."""

    role: str
    parts: tuple[Part, ...]
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""

    @classmethod
    def from_text(cls, role: str, text: str) -> "Message":
        return cls(role, (TextPart(text),))

    @property
    def text(self) -> str:
        """The text of all parts, with a line break between two texts that follow each other."""
        return "".join(self.texts_around_images)

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]

    @property
    def texts_around_images(self) -> list[str]:
        """The text before each image, and that after the last."""
        texts: list[list[str]] = [[]]
        for part in self.parts:
            if isinstance(part, TextPart):
                texts[-1].append(part.text)
            else:
                texts.append([])
        return ["\n".join(lines) for lines in texts]

    @property
    def uses_tools(self) -> bool:
        return self.role == "tool" or bool(self.tool_calls)


@dataclass(frozen=True)
class ChatPrompt:
    """Messages for the chat template to render. `template_variables` is `chat_template_kwargs`, as JSON text.

    With `continue_final_message`, the reply goes on from the text of the last message, which is the assistant's.
    """

    messages: tuple[Message, ...]
    template_variables: str = ""
    continue_final_message: bool = False

    @classmethod
    def from_text(cls, text: str) -> "ChatPrompt":
        """Returns a chat of one user message."""
        return cls((Message.from_text("user", text),))

    @property
    def is_chat(self) -> bool:
        return True


@dataclass(frozen=True)
class TextPrompt:
    """Text to continue, with no chat template. With `is_chat`, thinking and tool calls are parsed from the reply.

    With `special_tokens`, a control token that the text spells out is tokenized as that token.
    """

    text: str
    is_chat: bool = False
    special_tokens: bool = False


@dataclass(frozen=True)
class TokensPrompt:
    """A tokenized prompt. With `is_chat`, thinking and tool calls are parsed from the reply."""

    token_ids: tuple[int, ...]
    is_chat: bool = False
    images: tuple[PlacedImage, ...] = ()


Prompt = ChatPrompt | TextPrompt | TokensPrompt


def image_digests(prompt: Prompt) -> list[bytes]:
    if isinstance(prompt, ChatPrompt):
        return [image.digest for message in prompt.messages for image in message.images]
    return [image.digest for image in prompt.images] if isinstance(prompt, TokensPrompt) else []


def no_images_error() -> UsageError:
    return UsageError(
        "the model takes no images; leave them out, or serve a vision model such as SmolVLM, "
        "and if that is a GGUF file, give its projector as --mmproj"
    )


def name_image(prompt: Prompt, digest: bytes) -> str:
    """Returns what an error calls one of the prompt's images."""
    digests = image_digests(prompt)
    return f"image {digests.index(digest) + 1} of {len(digests)}" if len(digests) > 1 else "an image"


def assistant_image_error() -> UsageError:
    return UsageError("a message of the assistant has an image, which no model writes; put it in the user's")


def missing_prompt_error() -> UsageError:
    return UsageError("a request needs messages, a text or the prompt's token ids; give one of the three")


def prompt_too_long_error(size: str, context: int, prompt_tokens: int = 0) -> Refusal:
    """`size` is a number and its unit.

    Clients tell this error by its words, so keep them. litellm looks for "this model's maximum context length is", and
    release 1's HTTP backend for "server's context holds".
    """
    return Refusal(
        f"the prompt has {size}, but the server's context holds {context} tokens with the reply "
        f"(this model's maximum context length is {context}); shorten the prompt, or serve with a larger --context",
        code=CONTEXT_LENGTH_EXCEEDED,
        prompt_tokens=prompt_tokens,
    )


def check_prompt_size(size: int, limit: int, unit: str) -> None:
    """Refuses a prompt that is too large to send to any server.

    To a client, that too is a context that is full, so the message has the words that litellm looks for.
    """
    if size > limit:
        raise UsageError(
            f"the prompt has {size} {unit}, and edgespec takes {limit} at most, "
            "whatever this model's maximum context length is; shorten the prompt",
            code=CONTEXT_LENGTH_EXCEEDED,
        )


def count_characters(prompt: ChatPrompt | TextPrompt, tools: Sequence[Tool]) -> int:
    """Returns the length of the texts that any chat template prints."""
    if isinstance(prompt, TextPrompt):
        return len(prompt.text)
    in_tools = sum(len(tool.description) + len(tool.parameters) for tool in tools)
    return in_tools + sum(len(message.text) for message in prompt.messages)


def check_prompt(prompt: Prompt, tools: Sequence[Tool]) -> None:
    """Raises a UsageError if the prompt or its tools are malformed, or over a limit."""
    match prompt:
        case ChatPrompt(messages=()) | TextPrompt(text="") | TokensPrompt(token_ids=()):
            raise missing_prompt_error()
    messages = prompt.messages if isinstance(prompt, ChatPrompt) else ()
    check_prompt_size(len(messages), MAX_MESSAGES, "messages")
    if isinstance(prompt, TokensPrompt):
        check_prompt_size(len(prompt.token_ids), MAX_PROMPT_TOKENS, "tokens")
    _check_images(prompt)
    _check_tools(tools)
    if tools and not prompt.is_chat:
        raise UsageError("tools need a chat; give messages, and not a raw prompt")

    size = sum(map(_message_size, messages)) + sum(map(_tool_size, tools))
    if isinstance(prompt, ChatPrompt):
        size += utf8_size("the prompt", prompt.template_variables)
    elif isinstance(prompt, TextPrompt):
        size += utf8_size("the prompt", prompt.text)
    check_prompt_size(size, MAX_PROMPT_BYTES, "bytes")

    # JSON is parsed only now that its size is known to be bounded.
    for tool in tools:
        check_json_object(f"the parameters of {tool.name}", tool.parameters)
    for message in messages:
        check_choice("a message's role", message.role, ROLES)
        for call in message.tool_calls:
            check_json_object(f"the arguments of a call to {call.name[:64]!r}", call.arguments)
    if isinstance(prompt, ChatPrompt):
        check_json_object("chat_template_kwargs", prompt.template_variables or "{}")
        if prompt.continue_final_message and (messages[-1].role != "assistant" or messages[-1].tool_calls):
            raise UsageError("continue_final_message has no text to continue; end the chat with the assistant's text")


def check_json_object(name: str, text: str) -> None:
    """Raises a UsageError unless `text` is a JSON object of bounded depth, with no NaN and no lone surrogate."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise UsageError(f"{name} cannot be read; give a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [child for each in level for child in _json_children(each)]
        if not level:
            return
    raise UsageError(f"{name} is nested over {MAX_JSON_DEPTH} deep; flatten it")


def utf8_size(name: str, text: str) -> int:
    """Returns the size of `text` in bytes. Raises a UsageError that cites `name` if it is not valid text."""
    if not isinstance(text, str):
        raise UsageError(f"{name} is a {type(text).__name__}; give a string")
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise UsageError(f"{name} is not valid text at character {error.start}; encode it as UTF-8") from None


def _check_images(prompt: Prompt) -> None:
    digests = image_digests(prompt)
    check_prompt_size(len(digests), MAX_IMAGES, "images")
    if any(len(digest) != DIGEST_BYTES for digest in digests):
        raise UsageError("an image's digest is malformed; give the SHA-256 of its file")
    if isinstance(prompt, ChatPrompt):
        if any(message.images and message.role == "assistant" for message in prompt.messages):
            raise assistant_image_error()
    elif isinstance(prompt, TokensPrompt):
        # The last token is the one whose logits are needed, so it cannot be part of an image.
        edges = [edge for image in prompt.images for edge in (image.start, image.end)] + [len(prompt.token_ids) - 1]
        if edges != sorted(edges):
            raise UsageError("the prompt's images overlap or lie outside it; give those of Opened")


def _check_tools(tools: Sequence[Tool]) -> None:
    check_range("the number of tools", len(tools), 0, MAX_TOOLS)
    names = [tool.name for tool in tools]
    for tool in tools:
        name = tool.name
        if not (isinstance(name, str) and _TOOL_NAME.fullmatch(name)) or names.count(name) > 1:
            raise UsageError(f"a tool is named {repr(name)[:80]}; give each its own, of up to 64 of a-z 0-9 _ - .")
        check_range(f"the length of {name}'s parameters", len(tool.parameters), 0, MAX_SCHEMA_BYTES)


def _message_size(message: Message) -> int:
    size = sum(utf8_size("a message's content", part.text) for part in message.parts if isinstance(part, TextPart))
    for text in (message.reasoning, message.tool_call_id, message.name):
        size += utf8_size("a field of a message", text)
    for call in message.tool_calls:
        size += sum(utf8_size("a field of a tool call", text) for text in call)
    return size


def _tool_size(tool: Tool) -> int:
    return sum(utf8_size("a field of a tool", text) for text in (tool.name, tool.description, tool.parameters))


def _json_children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else []
