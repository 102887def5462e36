"""Reads a tool's JSON Schema for a model that writes each argument in a tag of its own.

A tagged string has no quotes, so only the schema tells the string "12" from the number 12. The grammar
(tagged_rules.py) and the parser (tool_call_parser.py) must agree on that, so both ask this module.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import UnionType
from typing import Any
from urllib.parse import unquote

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


@dataclass(frozen=True)
class Variant:
    """One way to satisfy a schema, which is to satisfy all of `schemas`. Their $ref and unions have been expanded."""

    schemas: tuple[Schema, ...]

    def values(self, keyword: str, kind: type | UnionType = object) -> list[Any]:
        """Returns each schema's value of `keyword`. One that is not of that `kind` is malformed, and is skipped."""
        return [schema[keyword] for schema in self.schemas if keyword in schema and isinstance(schema[keyword], kind)]

    @property
    def choices(self) -> list[Any] | None:
        """The only values that `enum` and `const` allow, or None if there is neither."""
        lists = [[value] for value in self.values("const")] + self.values("enum", list)
        if not lists:
            return None
        return [value for value in lists[0] if all(value in other for other in lists[1:])]

    @property
    def is_typed(self) -> bool:
        return bool(self.values("type")) or self.choices is not None

    @property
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

    def __init__(self, schema: Any, root: Schema) -> None:
        variants = expand(schema, root)
        # The variants whose strings are written with no quotes. If there are none, the value is always JSON.
        self.strings = [variant for variant in variants if variant.is_typed and "string" in variant.types]
        self.other_types = {name for variant in variants for name in variant.types} - {"string"}


def parameter_schemas(root: Schema) -> dict[str, Any]:
    """Returns the schema of each argument that a tool's schema names, in its order."""
    options: dict[str, list[Any]] = {}
    for variant in expand(root, root):
        parts: dict[str, list[Any]] = {}
        for properties in variant.values("properties", dict):
            for name, schema in properties.items():
                parts.setdefault(name, []).append(schema)
        for name in _required(variant):
            parts.setdefault(name, variant.values("additionalProperties") or [{}])
        for name, schemas in parts.items():
            options.setdefault(name, []).append(schemas[0] if len(schemas) == 1 else {"allOf": schemas})
    return {name: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for name, schemas in options.items()}


def required_names(root: Schema) -> set[str]:
    """Returns the arguments that every variant of a tool's schema requires."""
    required = [set(_required(variant)) for variant in expand(root, root)]
    return set.intersection(*required) if required else set()


def expand(schema: Any, root: Schema) -> list[Variant]:
    """Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`. It does not look into properties or items."""
    variants = []
    # Each entry has the schemas of a variant so far, and the unions from which it has yet to choose.
    unfinished: list[tuple[tuple[Schema, ...], list[list[Any]]]] = [((), [[schema]])]
    steps = 0
    while unfinished:
        chosen, unions = unfinished.pop()
        if not unions:
            variants.append(Variant(chosen))
            continue
        steps += len(unions[0])
        if steps > _MAX_STEPS:
            raise Refusal(f"an argument's $ref, allOf, anyOf and oneOf expand to over {_MAX_STEPS} schemas; use fewer")
        for option in reversed(unions[0]):
            if isinstance(option, dict):
                unfinished.append(((*chosen, option), [*_unions(option, root), *unions[1:]]))
            elif option:
                unfinished.append((chosen, unions[1:]))
    return variants


def _unions(schema: Schema, root: Schema) -> Iterator[list[Any]]:
    """Yields lists of schemas. A value must satisfy one schema of each list."""
    alone = Variant((schema,))
    for reference in alone.values("$ref", str):
        yield [_resolve(reference, root)]
    for parts in alone.values("allOf", list):
        yield from ([part] for part in parts)
    yield from alone.values("anyOf", list)
    yield from alone.values("oneOf", list)


def _resolve(reference: str, root: Schema) -> Any:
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
