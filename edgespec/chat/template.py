"""Renders a chat with the model's Jinja chat template, and tokenizes the result.

Only the template may write a control token. If a user types `<|im_end|>`, it must reach the model as plain text, or the
user could forge a turn. So before rendering, a random number is inserted into every control token that the request
spells out. The control tokens that are still intact afterwards are the template's own, and the number is then removed.

An image is a random number in its message's text too. Where that comes out of the template, the image's tokens go.
"""

import json
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from edgespec.chat.detect_format import detect_output_format
from edgespec.chat.generic_tools import GENERIC_CALLS, with_calls_as_text, with_tools_described
from edgespec.chat.harmony.prompt import fit_to_template, skip_thinking
from edgespec.chat.harmony.tokenizer import as_harmony
from edgespec.chat.layouts import Turn
from edgespec.chat.renderer import Renderer
from edgespec.chat.shared_work import SharedWork
from edgespec.chat.vocabulary import Tokenizer, Vocabulary
from edgespec.core.errors import UsageError
from edgespec.core.messages import Open
from edgespec.core.prompt import (
    ChatPrompt,
    Message,
    PlacedImage,
    TokensPrompt,
    Tool,
    count_characters,
    image_digests,
    prompt_too_long_error,
)

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
_MATCHES_NOTHING = "(?!)"
# Prose has about 4 characters a token. A prompt with more than this many for each token of the context is refused
# unread, because tokenizing takes seconds for a megabyte, and some tokenizers take minutes over a run of one character.
_MAX_CHARACTERS_PER_TOKEN = 16
# A prompt of up to this length is tokenized however small the context is, so that its refusal can give a count.
_ALWAYS_TOKENIZED_CHARACTERS = 1 << 16


class ChatTemplate:
    """Tokenizes prompts for one model. If `source` is given, it replaces the templates in the model's metadata.

    `vocabulary` is the tokenizer's, together with the output format that was detected from the template.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        chat_source = source or tokenizer.metadata("tokenizer.chat_template")
        tokenizer = as_harmony(tokenizer, chat_source or "")
        self._tokenizer = tokenizer
        self._shared_tokens: SharedWork[TokensPrompt] = SharedWork()
        # Longer spellings go first, because one can be the start of another.
        spellings = sorted(tokenizer.controls, key=len, reverse=True)
        any_control = "|".join(map(re.escape, spellings)) or _MATCHES_NOTHING
        self._control_token = re.compile(f"({any_control})")
        # A pattern that starts with a set of characters skips all others at once, and one with a look-ahead does not.
        first_characters = "|".join({re.escape(spelling[0]) for spelling in spellings})
        self._first_character_of_control = re.compile(f"(?:{first_characters})(?<=(?={any_control}).)", re.DOTALL)

        # A few models have a second template for requests with tools.
        tools_source = source or tokenizer.metadata("tokenizer.chat_template.tool_use") or chat_source
        self._renderer = Renderer(chat_source, tokenizer.template_variables()) if chat_source else None
        self._tools_renderer = self._renderer
        if tools_source and tools_source != chat_source:
            self._tools_renderer = Renderer(tools_source, tokenizer.template_variables())

        self.vocabulary = tokenizer.vocabulary
        if chat_source and self._tools_renderer and not self.vocabulary.output_format.harmony:
            self.vocabulary = self._vocabulary_with_format(chat_source, self._tools_renderer)

    @property
    def has_generic_tools(self) -> bool:
        """Whether the template has no form of calls that edgespec can parse, so that generic_tools.py stands in."""
        return self.vocabulary.output_format.calls is GENERIC_CALLS

    def encode(self, request: Open, context: int | None = None) -> Open:
        """Returns the request with token ids in place of its messages or its text.

        A prompt that is far too long for a `context` of that many tokens is refused before it is tokenized.
        """
        if isinstance(request.prompt, TokensPrompt):
            return request
        _check_length(count_characters(request.prompt, request.tools), context)
        # A template may print the time.
        minute = time.time() // 60
        key = (request.prompt, request.tools, request.tool_choice, minute)
        encoded = self._shared_tokens.result(request.credential, key, partial(self._encode, request, context))
        return request.with_token_ids(encoded.token_ids, encoded.images)

    def _encode(self, request: Open, context: int | None) -> TokensPrompt:
        if self.vocabulary.output_format.harmony:
            request = fit_to_template(request)
        prompt = request.prompt
        assert not isinstance(prompt, TokensPrompt)
        images: list[PlacedImage] = []
        if isinstance(prompt, ChatPrompt):
            # The escape is all digits, because they pass unchanged through any filter that a template applies.
            escape = _random_digits()
            image_mark = _random_digits()
            rendered = self._render(prompt, request, escape, image_mark)
            _check_length(len(rendered) - len(escape) * rendered.count(escape), context)
            first_text, *texts = rendered.split(image_mark)
            digests = image_digests(prompt)
            if len(texts) != len(digests):
                raise UsageError("the model's chat template drops or repeats an image; put images in the user's turns")
            tokens = self._tokenize(first_text, escape)
            for digest, text in zip(digests, texts, strict=True):
                start = len(tokens)
                tokens += request.held_images[digest].layout.tokens
                images.append(PlacedImage(start, len(tokens), digest))
                tokens += self._tokenize(text, escape)
        elif prompt.special_tokens:
            tokens = self._tokenize(prompt.text, escape="")
        else:
            tokens = self._tokenizer.encode(prompt.text)
        bos = self._tokenizer.bos
        if bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
            images = [PlacedImage(start + 1, end + 1, digest) for start, end, digest in images]
        if not tokens:
            raise UsageError("the prompt has no tokens; give some text")
        return TokensPrompt(tuple(tokens), images=tuple(images))

    def _render(self, prompt: ChatPrompt, request: Open, escape: str, image_mark: str) -> str:
        """The template gets its variables in the shapes that Hugging Face's `apply_chat_template` passes."""
        tools = [_tool_as_dict(tool) for tool in request.tools]
        renderer = self._tools_renderer if tools and not self.has_generic_tools else self._renderer
        if not renderer:
            raise UsageError("the model has no chat template; serve it with --chat-template, or send a raw prompt")
        variables = self._variables(prompt)
        turns = [_message_as_turn(message, renderer.thinking_keys, image_mark) for message in prompt.messages]
        if self.has_generic_tools:
            turns = with_calls_as_text(turns, may_call=bool(request.callable_tools))
            if request.callable_tools:
                turns = with_tools_described(turns, tools)
        elif tools:
            variables["tools"] = tools
        turns, variables = self._escape_controls([turns, variables], escape)
        if not prompt.continue_final_message:
            rendered = renderer.render_whole(turns, variables)
            return self._with_thinking_ended(rendered, request) if variables["enable_thinking"] is False else rendered

        # The prompt is cut at this mark, which also keeps the template from trimming the text's end.
        end_mark = _random_digits()
        turns[-1]["content"] += end_mark
        rendered, found, _ = renderer.render_whole(turns, variables).rpartition(end_mark)
        if not found:
            raise UsageError("the model's chat template drops the message to continue; send a raw prompt")
        return rendered

    def _variables(self, prompt: ChatPrompt) -> dict[str, Any]:
        requested = json.loads(prompt.template_variables or "{}")
        if reserved := requested.keys() & _RESERVED_VARIABLES:
            raise UsageError(f"chat_template_kwargs cannot set {min(reserved)}; leave it out")
        defaults = {
            "add_generation_prompt": not prompt.continue_final_message,
            "enable_thinking": self.vocabulary.output_format.thinking is not None,
        }
        if "enable_thinking" in requested:
            # This is the name of the same switch in the templates of DeepSeek, Granite and Kimi.
            defaults["thinking"] = requested["enable_thinking"]
        return defaults | dict(requested)

    def _with_thinking_ended(self, rendered: str, request: Open) -> str:
        """Some templates have no switch, and always open the thinking. Closing it at once is what switches it off."""
        if self.vocabulary.output_format.harmony:
            return rendered + skip_thinking(request)
        thinking = self.vocabulary.output_format.thinking
        if thinking and rendered.rstrip().endswith(thinking.opening):
            return rendered + thinking.closing
        return rendered

    def _escape_controls(self, value: Any, escape: str) -> Any:
        """Inserts `escape` after the first character of each control token that a string in `value` spells."""
        if isinstance(value, str):
            return self._first_character_of_control.sub(rf"\g<0>{escape}", value)
        if isinstance(value, list):
            return [self._escape_controls(item, escape) for item in value]
        if isinstance(value, dict):
            return {
                self._escape_controls(key, escape): self._escape_controls(item, escape) for key, item in value.items()
            }
        return value

    def _tokenize(self, rendered: str, escape: str) -> list[int]:
        tokens: list[int] = []
        # The parts alternate between plain text and control tokens.
        for index, part in enumerate(self._control_token.split(rendered)):
            if index % 2:
                tokens.append(self._tokenizer.controls[part])
            else:
                text = part.lstrip() if tokens and self._tokenizer.strips_after(tokens[-1]) else part
                tokens += self._tokenizer.encode(text.replace(escape, ""))
        return tokens

    def _vocabulary_with_format(self, source: str, renderer: Renderer) -> Vocabulary:
        vocabulary = self._tokenizer.vocabulary
        controls = self._tokenizer.controls
        end_tokens = [spelling for spelling, token in controls.items() if token in vocabulary.ends]
        output_format = detect_output_format(source, renderer.render, end_tokens)
        # Control tokens normally have no text, but the output parser must see those that are part of a marker.
        pieces = list(vocabulary.pieces)
        for marker in output_format.markers():
            for spelling in self._control_token.findall(marker):
                pieces[controls[spelling]] = spelling.encode()
        return replace(vocabulary, pieces=pieces, output_format=output_format)


def _random_digits() -> str:
    return f"{secrets.randbits(128):039}"


def _check_length(characters: int, context: int | None) -> None:
    if context and characters > max(context * _MAX_CHARACTERS_PER_TOKEN, _ALWAYS_TOKENIZED_CHARACTERS):
        raise prompt_too_long_error(f"{characters} characters", context)


def _message_as_turn(message: Message, thinking_keys: Sequence[str], image_mark: str) -> Turn:
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": json.loads(call.arguments)}, "id": call.id}
        for call in message.tool_calls
    ]
    # Templates test whether these keys are defined, so an empty one is left out.
    optional = {
        **dict.fromkeys(thinking_keys, message.reasoning),
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls,
    }
    content = image_mark.join(message.texts_around_images)
    return {"role": message.role, "content": content} | {key: value for key, value in optional.items() if value}


def _tool_as_dict(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters)}
    return {"type": "function", "function": function}
