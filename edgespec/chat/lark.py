"""Writes the smallest parts of a grammar in llguidance's dialect of Lark, for grammar_rules.py and tagged_rules.py."""

import json
from typing import Any

# Runs of white space are limited, because a small model can otherwise generate it for ever.
_WHITE_SPACE = r"[\x20\x0A\x09]"
TERMINALS = (f"SPACE: /{_WHITE_SPACE}{{1,4}}/", "TEXT: /(?s:.*)/")
_STRICT_JSON_OPTIONS: dict[str, Any] = {"whitespace_pattern": f"{_WHITE_SPACE}{{0,12}}"}
_LENIENT_JSON_OPTIONS = _STRICT_JSON_OPTIONS | {"lenient": True, "coerce_one_of": True}


def json_value(schema: dict[str, Any], *, strict: bool) -> str:
    """If a schema has keywords that llguidance does not implement, it refuses it if `strict`, or else ignores them."""
    options = _STRICT_JSON_OPTIONS if strict else _LENIENT_JSON_OPTIONS
    return f"%json {json.dumps(schema | {'x-guidance': options})} "


def marker(text: str) -> str:
    """llguidance's lexer never backtracks, so the white space at the start of a marker must be a separate lexeme."""
    stripped = literal(text.strip())
    return f"SPACE? {stripped}" if text[:1].isspace() else stripped


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
