"""Renders a chat with the model's Jinja chat template, and tokenizes the result.

Only the template may write a control token. If a user types `<|im_end|>`, it must reach the model as plain text, or the
user could forge a turn. So before rendering, a random number is inserted into every control token that the request
spells out. The control tokens that are still intact afterwards are the template's own, and the number is then removed.
"""

import json
import re
import secrets
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment

from edgespec.chat.detect_format import Render, detect_output_format, supports_system_role
from edgespec.chat.vocabulary import Tokenizer, Vocabulary
from edgespec.core.errors import UsageError
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt, Message, TokensPrompt, Tool

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
# Hugging Face's {% generation %} block marks the assistant's text for training, and Jinja does not know it.
_GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")
_MATCHES_NOTHING = "(?!)"


class ChatTemplate:
    """Tokenizes prompts for one model. If `source` is given, it replaces the templates in the model's metadata.

    `vocabulary` is the tokenizer's, together with the output format that was detected from the template.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        # Longer spellings go first, because one can be the start of another.
        spellings = sorted(tokenizer.controls, key=len, reverse=True)
        any_control = "|".join(map(re.escape, spellings)) or _MATCHES_NOTHING
        self._control_token = re.compile(f"({any_control})")
        self._first_character_of_control = re.compile(f"(?=(?:{any_control})).", re.DOTALL)

        # A few models have a second template for requests with tools.
        chat_source = source or tokenizer.metadata("tokenizer.chat_template")
        tools_source = source or tokenizer.metadata("tokenizer.chat_template.tool_use")
        self._render = self._compile(chat_source) if chat_source else None
        self._render_with_tools = self._compile(tools_source) if tools_source else self._render

        self.vocabulary = tokenizer.vocabulary
        if chat_source and self._render and self._render_with_tools:
            self._supports_system_role = supports_system_role(self._render)
            self.vocabulary = self._vocabulary_with_format(chat_source, self._render_with_tools)

    def encode(self, request: Open) -> Open:
        """Returns the request with token ids in place of its messages or its text."""
        prompt = request.prompt
        if isinstance(prompt, TokensPrompt):
            return request
        if isinstance(prompt, ChatPrompt):
            tokens = self._encode_chat(prompt, request.tools)
        elif prompt.special_tokens:
            tokens = self._tokenize(prompt.text, escape="")
        else:
            tokens = self._tokenizer.encode(prompt.text)
        bos = self._tokenizer.bos
        if bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        if not tokens:
            raise UsageError("the prompt has no tokens; give some text")
        return request.with_token_ids(tuple(tokens))

    def _encode_chat(self, prompt: ChatPrompt, tools: tuple[Tool, ...]) -> list[int]:
        render = self._render_with_tools if tools else self._render
        if not render:
            raise UsageError("the model has no chat template; serve it with --chat-template, or send a raw prompt")
        uses_tools = tools or any(message.uses_tools for message in prompt.messages)
        if uses_tools and not self.vocabulary.output_format.calls:
            raise UsageError(
                "tools are not supported by the model's chat template; leave them out, or serve with --chat-template"
            )
        variables = self._variables(prompt, tools)
        # The escape is all digits, because they pass unchanged through any filter that a template applies.
        escape = f"{secrets.randbits(128):039}"
        variables = self._escape_controls(variables, escape)
        if prompt.continue_final_message:
            # The prompt is cut at this mark, which also keeps the template from trimming the text's end.
            variables["messages"][-1]["content"] += f"{escape}END"
        try:
            rendered = render(**variables, add_generation_prompt=not prompt.continue_final_message)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = " ".join(str(error).split())[:300]
            raise UsageError(f"the model's chat template refused the messages: {reason}; change them") from None
        if prompt.continue_final_message:
            rendered, mark, _ = rendered.rpartition(f"{escape}END")
            if not mark:
                raise UsageError("the model's chat template drops the message to continue; send a raw prompt")
        return self._tokenize(rendered, escape)

    def _variables(self, prompt: ChatPrompt, tools: tuple[Tool, ...]) -> dict[str, Any]:
        """Returns the template's variables, in the shapes that Hugging Face's `apply_chat_template` passes."""
        requested = json.loads(prompt.template_variables or "{}")
        if reserved := requested.keys() & _RESERVED_VARIABLES:
            raise UsageError(f"chat_template_kwargs cannot set {min(reserved)}; leave it out")
        messages = [_message_as_dict(message) for message in prompt.messages]
        if not self._supports_system_role and messages[0]["role"] == "system" and len(messages) > 1:
            # As in llama-server, the system prompt then becomes the start of the next message.
            system = messages.pop(0)
            messages[0]["content"] = f"{system['content']}\n{messages[0]['content']}"
        can_think = self.vocabulary.output_format.thinking is not None
        variables = {"enable_thinking": can_think, **requested, "messages": messages}
        if tools:
            variables["tools"] = [_tool_as_dict(tool) for tool in tools]
        return variables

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

    def _compile(self, source: str) -> Render:
        environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        # Jinja's own filter sorts keys and escapes for HTML, and no model was trained on that.
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals |= self._tokenizer.template_variables()
        environment.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        try:
            # A {% with %} block renders its body and does nothing else.
            template = environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise UsageError(f"the chat template is malformed: {error}; give a sound one as --chat-template") from None
        return lambda **variables: template.render({"date_string": _strftime_now("%d %b %Y")} | variables)

    def _vocabulary_with_format(self, source: str, render: Render) -> Vocabulary:
        vocabulary = self._tokenizer.vocabulary
        controls = self._tokenizer.controls
        end_tokens = [spelling for spelling, token in controls.items() if token in vocabulary.ends]
        output_format = detect_output_format(source, render, end_tokens)
        # Control tokens normally have no text, but the output parser must see those that are part of a marker.
        pieces = list(vocabulary.pieces)
        for marker in output_format.markers():
            for spelling in self._control_token.findall(marker):
                pieces[controls[spelling]] = spelling.encode()
        return replace(vocabulary, pieces=pieces, output_format=output_format)


def _message_as_dict(message: Message) -> dict[str, Any]:
    calls = [
        {"type": "function", "function": {"name": call.name, "arguments": json.loads(call.arguments)}, "id": call.id}
        for call in message.tool_calls
    ]
    # Templates test whether these keys are defined, so an empty one is left out.
    optional = {
        "reasoning_content": message.reasoning,
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls,
    }
    return {"role": message.role, "content": message.text} | {key: value for key, value in optional.items() if value}


def _tool_as_dict(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters)}
    return {"type": "function", "function": function}


def _strftime_now(date_format: str) -> str:
    return datetime.now().strftime(date_format)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
