"""Renders a chat with the model's own template, so that only the template can write a control token."""

import json
import re
import secrets
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment

from edgespec.chat import detect_format
from edgespec.chat.vocabulary import Tokenizer
from edgespec.core.errors import UsageError
from edgespec.core.messages import Open
from edgespec.core.prompt import ChatPrompt, Message, TokensPrompt, Tool

_RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
# These tags only mark the assistant's text for training.
_GENERATION_TAG = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")


class ChatTemplate:
    """`source` replaces the model's own templates. `vocabulary` is the model's, with the template's dialect."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        spellings = "|".join(map(re.escape, sorted(tokenizer.controls, key=len, reverse=True))) or "(?!)"
        self._control = re.compile(f"({spellings})")
        self._control_start = re.compile(f"(?=(?:{spellings})).", re.DOTALL)
        own = tokenizer.metadata
        for_tools = source or own("tokenizer.chat_template.tool_use")
        source = source or own("tokenizer.chat_template")
        self._render = self._compile(source) if source else None
        self._render_tools = self._compile(for_tools) if for_tools else self._render
        self.vocabulary = tokenizer.vocabulary
        if source and self._render and self._render_tools:
            self._takes_system = detect_format.takes_system(self._render)
            ends = [each for each, token in tokenizer.controls.items() if token in self.vocabulary.ends]
            output_format = detect_format.detect_output_format(source, self._render_tools, ends)
            # Markers must show in the text, even those that are control tokens.
            pieces, markers = list(self.vocabulary.pieces), "\0".join(detect_format.markers(output_format))
            for spelling in self._control.findall(markers):
                pieces[tokenizer.controls[spelling]] = spelling.encode()
            self.vocabulary = replace(self.vocabulary, pieces=pieces, output_format=output_format)

    def encode(self, request: Open) -> Open:
        """The request with token ids in place of its messages or text."""
        prompt = request.prompt
        if isinstance(prompt, TokensPrompt):
            return request
        tokens = (
            self._chat(prompt, request.tools) if isinstance(prompt, ChatPrompt) else self._tokenizer.encode(prompt.text)
        )
        if (bos := self._tokenizer.bos) is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        if not tokens:
            raise UsageError("the prompt has no tokens; give some text")
        return request.with_token_ids(tuple(tokens))

    def _chat(self, prompt: ChatPrompt, tools: tuple[Tool, ...]) -> list[int]:
        render = self._render_tools if tools else self._render
        if not render:
            raise UsageError("the model has no chat template; serve it with --chat-template, or send a raw prompt")
        if not self.vocabulary.output_format.calls and (tools or any(each.uses_tools for each in prompt.messages)):
            raise UsageError(
                "tools are not supported by the model's chat template; leave them out, or serve with --chat-template"
            )
        given = json.loads(prompt.template_variables or "{}")
        if reserved := given.keys() & _RESERVED:
            raise UsageError(f"chat_template_kwargs cannot set {min(reserved)}; leave it out")
        chat = list(map(_message, prompt.messages))
        if not self._takes_system and chat[0]["role"] == "system" and len(chat) > 1:
            chat[:2] = [chat[1] | {"content": f"{chat[0]['content']}\n{chat[1]['content']}"}]
        variables = {"enable_thinking": bool(self.vocabulary.output_format.thinking)} | given | {"messages": chat}
        variables |= {"tools": list(map(_tool, tools))} if tools else {}
        # A mark inside each control token that a user spells out hides it until the template's own have been found.
        # Digits pass unchanged through whatever filters a template applies.
        mark = f"{secrets.randbits(128):039}"
        try:
            rendered = render(**self._marked(variables, mark), add_generation_prompt=True)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = " ".join(str(error).split())[:300]
            raise UsageError(f"the model's chat template refused the messages: {reason}; change them") from None
        tokens: list[int] = []
        for index, part in enumerate(self._control.split(rendered)):
            if index % 2:
                tokens.append(self._tokenizer.controls[part])
            else:
                text = part.lstrip() if tokens and self._tokenizer.strips_after(tokens[-1]) else part
                tokens += self._tokenizer.encode(text.replace(mark, ""))
        return tokens

    def _marked(self, value: Any, mark: str) -> Any:
        if isinstance(value, dict):
            return {self._marked(key, mark): self._marked(each, mark) for key, each in value.items()}
        if isinstance(value, list):
            return [self._marked(each, mark) for each in value]
        return self._control_start.sub(rf"\g<0>{mark}", value) if isinstance(value, str) else value

    def _compile(self, source: str) -> detect_format.Render:
        environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        # Jinja's own filter sorts keys and escapes for HTML, and no model was trained on that.
        environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        environment.globals |= self._tokenizer.template_variables()
        environment.globals |= {"raise_exception": _raise, "strftime_now": _now}
        try:
            template = environment.from_string(_GENERATION_TAG.sub(r"\1with\2", source))
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise UsageError(f"the chat template is malformed: {error}; give a sound one as --chat-template") from None
        return lambda **variables: template.render({"date_string": _now("%d %b %Y")} | variables)


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"type": "function", "function": {"name": each.name, "arguments": json.loads(each.arguments)}, "id": each.id}
        for each in message.tool_calls
    ]
    optional = {"reasoning_content": message.reasoning, "name": message.name, "tool_call_id": message.tool_call_id}
    present = {name: value for name, value in (optional | {"tool_calls": calls}).items() if value}
    return {"role": message.role, "content": message.text} | present


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": json.loads(tool.parameters)}
    return {"type": "function", "function": function}


def _now(form: str) -> str:
    return datetime.now().strftime(form)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
