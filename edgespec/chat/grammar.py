"""What a request lets its reply say, as token masks by llguidance: a JSON Schema, and the form of tool calls."""

import json
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from edgespec.chat.deep_stack import on_deep_stack
from edgespec.chat.output_format import ToolCallFormat, is_text, loose
from edgespec.chat.vocabulary import Vocabulary
from edgespec.core.errors import Refusal
from edgespec.core.messages import Open
from edgespec.core.prompt import Tool

# With free white space, a small model can go on with it for ever.
_SPACE = r"[\x20\x0A\x09]"
_STYLE: dict[str, Any] = {"whitespace_pattern": f"{_SPACE}{{0,12}}"}
# llguidance follows each $ref by recursion. The longest chain in MAX_SCHEMA_BYTES takes under a quarter of this.
_STACK_MB = 192
# A mask can take time and memory by the square of a pattern's length, before any limit of llguidance's is checked.
_MAX_PATTERN = 4096
# It also takes time by the square of the optional properties that may come next, and every reply waits for it.
_MAX_OPTIONAL = 1000
_MAX_REPEATED_BYTES = 1 << 20


class Matcher:
    def __init__(self, matcher: llguidance.LLMatcher, size: int) -> None:
        self._matcher, self._size = matcher, size
        self._check()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(bool)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


class Grammars:
    """Compiles requests' grammars for one target."""

    def __init__(self, vocabulary: Vocabulary, encode: Callable[[str], list[int]]) -> None:
        self._vocabulary, self._encode = vocabulary, encode

    def __call__(self, request: Open) -> Matcher:
        if not self._vocabulary.ends:
            raise _refusal("the target has no end token")
        for schema in (request.json_schema or "{}", *(tool.parameters for tool in request.callable_tools)):
            _check_size(json.loads(schema))
        grammar = "\n".join(self._rules(request))
        matcher = on_deep_stack(partial(llguidance.LLMatcher, self._tokenizer, grammar, log_level=0), _STACK_MB)
        return Matcher(matcher, len(self._vocabulary.pieces))

    def _rules(self, request: Open) -> list[str]:
        """In llguidance's dialect of Lark. A lazy rule ends at its first chance."""
        form, tools = self._vocabulary.output_format.calls, request.callable_tools
        if tools and not form:
            raise Refusal("tools are not supported by the target's chat template; leave them out")
        rules, answers = [f"SPACE: /{_SPACE}{{1,4}}/", "TEXT: /(?s:.*)/"], []
        if form and tools:
            rules += [*_value_rules(form), *(f"arguments_{i}: {_arguments(form, t)}" for i, t in enumerate(tools))]
            if not (request.json_schema or request.tool_choice == "required"):
                return rules + _free_rules(form, tools, request.one_call)
            calls = (f"{_marker(tool.name + form.middle)} arguments_{index}" for index, tool in enumerate(tools))
            more = "" if form.between is None or request.one_call else f"({_marker(form.between)} call)*"
            rules.append(f"call: {' | '.join(calls)}")
            answers.append(f"{_text(form.opening)} call {more} {_marker(form.closing)}")
        if request.json_schema and request.tool_choice != "required":
            answers.append(_json(json.loads(request.json_schema), strict=True))
        thinking = self._vocabulary.thinking_after(request.prompt_token_ids) if request.prompt.is_chat else "over"
        opening, closing = self._vocabulary.output_format.thinking or ("", "")
        thoughts = {"over": "", "begun": "thought SPACE?", "allowed": f"({_text(opening)} thought SPACE?)?"}
        rules += [f"thought[lazy]: TEXT /{loose(closing)}/"] if closing else []
        return [*rules, f"start: {thoughts[thinking]} ({' | '.join(answers)})"]

    @cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        pieces, ends = self._vocabulary.pieces, sorted(self._vocabulary.ends)
        special = [token for token, piece in enumerate(pieces) if not piece or token in ends]

        class Adapter(SimpleNamespace):
            def __call__(_, text: str) -> list[int]:
                return self._spell(text)

        tokens = [piece or f"<[{token}]>".encode() for token, piece in enumerate(pieces)]
        adapter = Adapter(tokens=tokens, special_token_ids=special, eos_token_id=ends[0], bos_token_id=None)
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(adapter), eos_token=ends)

    def _spell(self, text: str) -> list[int]:
        """Tokens for text in the middle of a reply. SentencePiece would put a space first, so a line end takes it."""
        tokens, pieces = self._encode(text), self._vocabulary.pieces
        if b"".join(pieces[token] for token in tokens) != f" {text}".encode():
            return tokens
        tokens = self._encode(f"\n{text}")
        return tokens[2:] if [pieces[token] for token in tokens[:2]] == [b" ", b"\n"] else tokens


def _free_rules(form: ToolCallFormat, tools: list[Tool], one_call: bool) -> list[str]:
    """Any text, but once it has begun a call, the arguments follow their schema."""
    rules, branches, names = [], [], [tool.name + form.middle for tool in tools]
    for index, name in enumerate(names):
        heads = "|".join(loose(each + name) for each in (form.opening, form.between) if each)
        rules.append(f"head_{index}[lazy]: TEXT /{heads}/")
        # Where nothing ends a name, one that starts another is matched first.
        first = min((each for each in names if name.startswith(each)), key=len)
        branches.append(f"head_{names.index(first)} {_text(name.removeprefix(first))} arguments_{index}")
    calls = " | ".join(branches)
    ended = _marker(form.closing) if form.between is None or one_call else None
    # Tagged arguments have no end of their own.
    end = _marker(form.closing) if form.arguments == "tagged" else ""
    return [*rules, f"start: ({calls}) {ended} | TEXT" if ended is not None else f"start: (({calls}) {end})* TEXT"]


def _value_rules(form: ToolCallFormat) -> list[str]:
    if form.arguments == "tagged":
        return [f"string[lazy]: TEXT /{loose(form.marks[2])}/"]
    if form.arguments == "json":
        return []
    return [
        f"string[lazy]: TEXT {_text(form.marks[0])}",
        r"SCALAR: /true|false|null|-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?([eE][+-]?[0-9]{1,2})?/",
        f'value: {_text(form.marks[0])} string | SCALAR | object | "[" (value ("," value)*)? "]"',
        r'entry: /[^\s:,{}\[\]<]+/ ":" value',
        'object: "{" (entry ("," entry)*)? "}"',
    ]


def _arguments(form: ToolCallFormat, tool: Tool) -> str:
    schema = json.loads(tool.parameters)
    if form.arguments == "json":
        return "SPACE? " + _json(schema | {"type": "object"}, strict=tool.strict)
    if form.arguments == "bare":
        if tool.strict:
            raise Refusal(f"strict is not supported with the target's form of calls; leave it out of {tool.name}")
        return "object"
    before, inside, after = form.marks
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        raise _refusal(f"the parameters of {tool.name} are malformed")
    shared, entries = {key: schema[key] for key in ("$defs", "definitions") if key in schema}, []
    if len(json.dumps(shared)) * len(properties) > _MAX_REPEATED_BYTES:
        raise _refusal(f"the definitions of {tool.name}, repeated for each of its parameters, are over 1 MB")
    for key, each in properties.items():
        choices = each.get("enum") if isinstance(each, dict) else None
        if not is_text(each):
            value = _json(shared | each if isinstance(each, dict) else {}, strict=tool.strict) + _marker(after)
        elif choices and isinstance(choices, list):
            value = f"({' | '.join(_text(f'{choice}{after.rstrip()}') for choice in choices)})"
        else:
            value = "string"
        entries.append(f"(SPACE? {_text(before + key + inside)} {value}){'' if key in required else '?'}")
    return " ".join(entries) or '""'


def _json(schema: dict[str, Any], *, strict: bool) -> str:
    """Unless `strict`, keywords that no grammar can follow are left out."""
    options = _STYLE if strict else _STYLE | {"lenient": True, "coerce_one_of": True}
    return f"%json {json.dumps(schema | {'x-guidance': options})} "


def _check_size(value: object) -> int:
    """Returns the number of optional properties, at any depth."""
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    optional = sum(map(_check_size, inside))
    if isinstance(value, dict):
        for pattern in [value.get("pattern"), *_names(value.get("patternProperties"))]:
            if isinstance(pattern, str) and len(pattern) > _MAX_PATTERN:
                raise _refusal(f"a pattern has {len(pattern)} characters, over the limit of {_MAX_PATTERN}")
        optional += len(_names(value.get("properties")) - _names(value.get("required")))
    if optional > _MAX_OPTIONAL:
        raise _refusal(f"it has over {_MAX_OPTIONAL} optional properties, which is the limit")
    return optional


def _names(value: object) -> set[str]:
    return set(map(str, value)) if isinstance(value, dict | list) else set()


def _marker(text: str) -> str:
    """The lexer never backs up, so the white space that markers start with must be a lexeme apart."""
    return f"{'SPACE? ' * text[:1].isspace()}{_text(text.strip())}"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _refusal(reason: str) -> Refusal:
    return Refusal(
        f"the JSON schema cannot be followed: {reason.strip().splitlines()[0][:300]}; simplify or correct it"
    )
