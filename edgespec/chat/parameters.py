"""Reads a tool's JSON Schema for a model that writes each argument in a tag of its own.

A tagged string has no quotes, so only the schema tells the string "12" from the number 12. The grammar
(tagged_rules.py) and the parser (tool_call_parser.py) must agree on that, so both ask this module.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any
from urllib.parse import unquote

from edgespec.chat.budget import Budget
from edgespec.core.errors import Refusal

Schema = dict[str, Any]

# A text that matches one of these is read as JSON, if its parameter may have that type.
JSON_SHAPES = {
    "integer": r"-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
    "boolean": "true|false",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}
_ALL_TYPES = frozenset({*JSON_SHAPES, "string", "null"})
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
# This limit also ends a cycle of $refs.
_MAX_STEPS = 1024
# What the budget is charged for each schema that a step visits, and for each schema of a variant.
BYTES_PER_SCHEMA = 16
# The keywords that are read again for each variant that has them, and whose values can be large.
_LARGE_KEYWORDS = ("const", "enum", "type", "pattern", "properties", "required")


@dataclass(frozen=True)
class Variant:
    """One way to satisfy a schema, which is to satisfy all of `schemas`. Their $ref and unions have been expanded."""

    schemas: tuple[Schema, ...]

    def values(self, keyword: str, kind: type | UnionType = object) -> list[Any]:
        """Returns each schema's value of `keyword`. One that is not of that `kind` is malformed, and is skipped."""
        return [schema[keyword] for schema in self.schemas if keyword in schema and isinstance(schema[keyword], kind)]

    @cached_property
    def choices(self) -> list[Any] | None:
        """The only values that `enum` and `const` allow, or None if there is neither."""
        lists = [[value] for value in self.values("const")] + self.values("enum", list)
        if not lists:
            return None
        keys = [_comparable(values) for values in lists]
        common = set(keys[0]).intersection(*keys[1:])
        return [value for value, key in zip(lists[0], keys[0], strict=True) if key in common]

    @property
    def is_typed(self) -> bool:
        return bool(self.values("type")) or self.choices is not None

    @cached_property
    def types(self) -> frozenset[str]:
        types = _ALL_TYPES
        for declared in self.values("type", str | list):
            names = {declared} if isinstance(declared, str) else set(map(str, declared))
            types &= (names | {"integer"}) if "number" in names else names
        if (choices := self.choices) is not None:
            types &= {_TYPE_NAMES.get(type(choice), "null") for choice in choices}
        return types


class Parameter:
    """The values that one argument may have. `root` is the tool's whole schema, into which any $ref points."""

    def __init__(self, schema: Any, root: Schema, budget: Budget) -> None:
        self.schema = schema
        variants = _expand(schema, root, budget)
        # The variants whose strings are written with no quotes. If there are none, the value is always JSON.
        self.strings = [variant for variant in variants if variant.is_typed and "string" in variant.types]
        choices = (choice for variant in self.strings for choice in variant.choices or ())
        self.string_choices = {choice for choice in choices if isinstance(choice, str)}
        self.other_types = {name for variant in variants for name in variant.types} - {"string"}


class Signature:
    """A tool's parameters, read once from its schema."""

    def __init__(self, schema_text: str, budget: Budget) -> None:
        self.root: Schema = json.loads(schema_text)
        self.variants = _expand(self.root, self.root, budget)
        schemas = _parameter_schemas(self.variants, budget)
        # Each argument that the schema names, in its order.
        self.parameters = {name: Parameter(schema, self.root, budget) for name, schema in schemas.items()}
        self.unlisted = Parameter(True, self.root, budget)
        required = [set(_required(variant)) for variant in self.variants]
        # The arguments that every variant requires.
        self.required = set.intersection(*required) if required else set()


def _parameter_schemas(variants: list[Variant], budget: Budget) -> dict[str, Any]:
    options: dict[str, list[Any]] = {}
    for variant in variants:
        parts: dict[str, list[Any]] = {}
        for properties in variant.values("properties", dict):
            for name, schema in properties.items():
                parts.setdefault(name, []).append(schema)
        additional = variant.values("additionalProperties") or [{}]
        for name in _required(variant):
            if name not in parts:
                budget.spend(len(json.dumps(additional)))
                parts[name] = additional
        for name, schemas in parts.items():
            options.setdefault(name, []).append(schemas[0] if len(schemas) == 1 else {"allOf": schemas})
    return {name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for name, schemas in options.items()}


def _expand(schema: Any, root: Schema, budget: Budget) -> list[Variant]:
    """Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`. It does not look into properties or items."""
    variants = []
    # Each entry has the schemas of a variant so far, and the unions from which it has yet to choose.
    unfinished: list[tuple[tuple[Schema, ...], list[list[Any]]]] = [((), [[schema]])]
    steps = 0
    while unfinished:
        chosen, unions = unfinished.pop()
        if not unions:
            budget.spend(sum(map(_size, chosen)))
            variants.append(Variant(chosen))
            continue
        steps += len(unions[0])
        if steps > _MAX_STEPS:
            raise Refusal(f"an argument's $ref, allOf, anyOf and oneOf expand to over {_MAX_STEPS} schemas; use fewer")
        budget.spend(len(unions[0]) * BYTES_PER_SCHEMA)
        for option in reversed(unions[0]):
            if isinstance(option, dict):
                unfinished.append(((*chosen, option), [*_unions(option, root), *unions[1:]]))
            elif option:
                unfinished.append((chosen, unions[1:]))
    return variants


def _size(schema: Schema) -> int:
    return BYTES_PER_SCHEMA + len(json.dumps([schema[keyword] for keyword in _LARGE_KEYWORDS if keyword in schema]))


def _comparable(values: list[Any]) -> list[str]:
    """Returns a text for each value. As in JSON Schema, 1 is 1.0 and is not true, and keys have no order."""
    return [repr(value) for value in json.loads(json.dumps(values, sort_keys=True), parse_int=float)]


def _unions(schema: Schema, root: Schema) -> Iterator[list[Any]]:
    """Yields lists of schemas. A value must satisfy one schema of each list."""
    alone = Variant((schema,))
    for reference in alone.values("$ref", str):
        yield [resolve(reference, root)]
    for parts in alone.values("allOf", list):
        yield from ([part] for part in parts)
    yield from alone.values("anyOf", list)
    yield from alone.values("oneOf", list)


def objects_in(value: object) -> Iterator[Schema]:
    """Yields every object in a JSON value, at any depth, because a $ref can make any of them a schema."""
    unseen = [value]
    while unseen:
        each = unseen.pop()
        if isinstance(each, dict):
            yield each
            unseen += each.values()
        elif isinstance(each, list):
            unseen += each


def resolve(reference: str, root: Schema) -> Any:
    if reference == "#" or reference.startswith("#/"):
        with suppress(LookupError, TypeError, ValueError):
            target: Any = root
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
            return target
    raise Refusal(f"a tool's schema has the $ref {reference[:80]!r}; point it into that schema, as in #/$defs/Name")


def _required(variant: Variant) -> list[str]:
    return [str(name) for names in variant.values("required", list) for name in names]
