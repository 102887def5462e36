"""Makes a JSON Schema fit for llguidance, or refuses it at the start and says where the trouble is.

llguidance itself is the judge of what a grammar can follow. When it refuses a schema, the subschemas are put to it one
by one. All of this recurses in native code, so call it on a deep stack.
"""

import json
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llguidance

from edgespec.chat.budget import Budget
from edgespec.chat.expansion import pay_for_expansion
from edgespec.chat.lark import json_value
from edgespec.chat.parameters import Schema, objects_in
from edgespec.core.errors import Refusal

# A mask's time and memory can grow with the square of a pattern's length, before llguidance checks its own limits.
_MAX_PATTERN_LENGTH = 4096
# Its time also grows with the square of the number of optional properties.
_MAX_OPTIONAL_PROPERTIES = 1000
# llguidance compares each pattern of `patternProperties` with the others, also those that an `allOf` or a $ref joins.
_MAX_KEY_PATTERNS = 32
# Each of those patterns is also matched with each name in its object.
_MAX_PATTERN_NAME_PAIRS = 10_000
# To compile even the smallest schema takes about as long as to compile this many more bytes.
_MIN_COMPILED_BYTES = 1024

# The keywords whose value is an object of subschemas, and those whose value is one subschema or a list of them.
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_UNNAMED_SUBSCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
# What a schema that is not strict may lose, with the most valuable first. The rest gives a value its shape.
_DISPENSABLE_KEYWORDS = (
    *("const", "enum", "required", "items", "prefixItems", "additionalItems", "additionalProperties"),
    *("patternProperties", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("multipleOf", "maxLength", "minLength", "maxItems", "minItems", "maxProperties", "minProperties"),
    *("$schema", "$id", "id"),
)
# The second of each pair applies to whatever the first does not cover, so by itself it would rule out valid values.
_DEPENDENT_KEYWORDS = {"patternProperties": "additionalProperties", "prefixItems": "items"}
# An object that has only these keywords neither allows nor needs any key by other means than `properties`.
_PLAIN_OBJECT_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs", "definitions"}

# The keys that lead from the top of a schema to a subschema.
_Path = tuple[str, ...]


def schema_refusal(reason: str, place: str = "") -> Refusal:
    first_line = reason.strip().splitlines()[0][:300]
    return Refusal(f"the JSON schema cannot be followed{place}: {first_line}; simplify or correct it")


def enforceable_schema(schema: Schema, budget: Budget, *, strict: bool, tool_name: str = "") -> Schema:
    """Returns the schema without what no grammar can follow. If it is `strict`, that is refused instead."""
    _check_cost(schema)
    pay_for_expansion(schema, budget)
    if _compile_error(schema, budget, strict=strict):
        schema = _repair(schema, (), budget=budget, strict=strict, tool_name=tool_name)
        # What is left can only be wrong in its $refs, or in how its parts combine.
        if error := _compile_error(schema, budget, strict=strict):
            raise schema_refusal(error, _describe_place((), tool_name))
    return _without_dead_ends(schema, (), budget=budget)


def without_unlisted_keys(schema: Schema) -> Schema:
    """Closes an object that lists its properties and says nothing of others, as most tools' parameters do.

    JSON Schema allows any other key there. But the function behind a tool takes no others, and a small model that may
    invent them often does so until the context is full.
    """
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (schema.keys() <= _PLAIN_OBJECT_KEYWORDS and isinstance(properties, dict) and isinstance(required, list)):
        return schema
    return schema | {"additionalProperties": False} if all(str(name) in properties for name in required) else schema


def _repair(schema: Schema, path: _Path, *, budget: Budget, strict: bool, tool_name: str) -> Schema:
    def error_in(part: Schema) -> str:
        return _compile_error(_without_references(part, ()), budget, strict=strict)

    # Definitions are compiled only where a $ref uses them, so a sound schema may hold faulty ones.
    if not (error_in(schema) or schema.keys() & {"$defs", "definitions"}):
        return schema
    schema = _map_subschemas(schema, path, partial(_repair, budget=budget, strict=strict, tool_name=tool_name))
    error = error_in(schema)
    if not error:
        return schema
    kept = {keyword: value for keyword, value in schema.items() if keyword not in _DISPENSABLE_KEYWORDS}
    if strict or (error := error_in(kept)):
        raise schema_refusal(error, _describe_place(path, tool_name))
    for keyword in _DISPENSABLE_KEYWORDS:
        if keyword in schema and not error_in(kept | {keyword: schema[keyword]}):
            kept[keyword] = schema[keyword]
    for keyword, dependent in _DEPENDENT_KEYWORDS.items():
        if keyword in schema and keyword not in kept:
            kept.pop(dependent, None)
    return {keyword: value for keyword, value in schema.items() if keyword in kept}


def _without_references(schema: Schema, path: _Path) -> Schema:
    """Lets a subschema be compiled by itself. Its options may then overlap, so `oneOf` has to become `anyOf`."""
    stripped = _map_subschemas(schema, path, _without_references)
    stripped.pop("$ref", None)
    if stripped.get("oneOf") != schema.get("oneOf"):
        stripped["anyOf"] = stripped.pop("oneOf")
    return stripped


def _without_dead_ends(schema: Schema, path: _Path, *, budget: Budget) -> Schema:
    """Returns an equivalent schema that never lets a reply write a comma after which no key is possible.

    llguidance does that if every key that a pattern matches is listed in `properties`, or if the patterns leave no key
    for `additionalProperties`.
    """
    schema = _map_subschemas(schema, path, partial(_without_dead_ends, budget=budget))
    patterns = schema.get("patternProperties")
    if not (patterns and isinstance(patterns, dict)):
        return schema
    if _compile_error(_without_references(schema, ()), budget, strict=False):
        return schema
    properties = dict(schema.get("properties", {}))
    names = list(dict.fromkeys([*properties, *schema.get("required", ())]))
    taken = {"type": "object", "properties": dict.fromkeys(names, False), "minProperties": 1}
    open_patterns = {}
    for pattern, value_schema in patterns.items():
        if _allows_a_key(taken | {"patternProperties": {pattern: True}, "additionalProperties": False}, budget):
            open_patterns[pattern] = value_schema
            continue
        matching_names = _names_that_match(pattern, names, budget)
        budget.spend(len(matching_names) * len(json.dumps(value_schema)))
        for name in matching_names:
            properties[name] = {"allOf": [properties.get(name, True), value_schema]}
    schema |= {"properties": properties, "patternProperties": open_patterns}
    if not _allows_a_key(taken | {"patternProperties": dict.fromkeys(open_patterns, False)}, budget):
        schema["additionalProperties"] = False
    return schema


def _map_subschemas(schema: Schema, path: _Path, change: Callable[[Schema, _Path], Schema]) -> Schema:
    """Returns a copy of the schema with `change` applied to each of its direct subschemas."""

    def changed(value: Any, *keys: str) -> Any:
        return change(value, (*path, *keys)) if isinstance(value, dict) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
            copy[keyword] = {name: changed(each, keyword, name) for name, each in value.items()}
        elif keyword in _UNNAMED_SUBSCHEMAS and isinstance(value, list):
            copy[keyword] = [changed(each, keyword, str(index)) for index, each in enumerate(value)]
        elif keyword in _UNNAMED_SUBSCHEMAS:
            copy[keyword] = changed(value, keyword)
    return copy


def _describe_place(path: _Path, tool_name: str) -> str:
    place = f" at {'/'.join(path)[-200:]!r}" if path else ""
    return f"{place} in the tool {tool_name}" if tool_name else place


def _compile_error(schema: Schema, budget: Budget, *, strict: bool) -> str:
    """Returns llguidance's reason to refuse the schema, or "" if it has none."""
    grammar = _grammar(schema, budget, strict=strict)
    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, _byte_tokenizer())
    if not is_error:
        return ""
    reason = messages[0].rpartition("failed to compile JSON schema: ")[2]
    # llguidance's own words name an option that users cannot set.
    if "Enable 'coerce_one_of'" in reason:
        return "the options of a oneOf may overlap, so write it as anyOf"
    # An error in a pattern has its cause on a later line, after a picture of the place.
    cause = re.search("^error: (.*)", reason, re.MULTILINE)
    return f"a pattern is not supported ({cause[1]})" if cause else reason


def _allows_a_key(schema: Schema, budget: Budget) -> bool:
    return _can_start(_matcher(schema, budget), '{"')


def _names_that_match(pattern: str, names: list[str], budget: Budget) -> list[str]:
    matcher = _matcher({"type": "string", "pattern": pattern}, budget)
    return [name for name in names if _can_start(matcher, json.dumps(name, ensure_ascii=False))]


def _can_start(matcher: llguidance.LLMatcher, text: str) -> bool:
    """Whether some text that the matcher allows starts with `text`. The matcher stays at its start."""
    tokens = list(text.encode())
    return matcher.validate_tokens(tokens) == len(tokens)


def _matcher(schema: Schema, budget: Budget) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(_byte_tokenizer(), _grammar(schema, budget, strict=False), log_level=0)


def _grammar(schema: Schema, budget: Budget, *, strict: bool) -> str:
    """Returns the schema as a grammar, and pays for compiling it."""
    grammar = f"start: {json_value(schema, strict=strict)}"
    budget.spend(max(len(grammar), _MIN_COMPILED_BYTES))
    return grammar


@cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")


def _check_cost(schema: Schema) -> None:
    """Refuses a schema that would be too slow to compile, or whose masks would be."""
    optional_count = 0
    pair_count = 0
    all_key_patterns: set[str] = set()
    for part in objects_in(schema):
        key_patterns = _names_in(part.get("patternProperties"))
        properties = _names_in(part.get("properties"))
        required = _names_in(part.get("required"))
        for pattern in [part.get("pattern"), *key_patterns]:
            if isinstance(pattern, str) and len(pattern) > _MAX_PATTERN_LENGTH:
                reason = f"a pattern has {len(pattern)} characters, over the limit of {_MAX_PATTERN_LENGTH}"
                raise schema_refusal(reason)
        optional_count += len(properties - required)
        pair_count += len(key_patterns) * len(properties | required)
        all_key_patterns |= key_patterns
    for count, limit, what in (
        (optional_count, _MAX_OPTIONAL_PROPERTIES, "optional properties"),
        (len(all_key_patterns), _MAX_KEY_PATTERNS, "different patterns in patternProperties"),
        (pair_count, _MAX_PATTERN_NAME_PAIRS, "pairs of a property and a pattern in patternProperties"),
    ):
        if count > limit:
            raise schema_refusal(f"it has over {limit} {what}, which is the limit")


def _names_in(value: object) -> set[str]:
    """Returns the keys of an object or the items of an array. A malformed schema may have anything else there."""
    return set(map(str, value)) if isinstance(value, dict | list) else set()
