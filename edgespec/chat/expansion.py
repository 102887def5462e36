"""Pays for what llguidance will make of a schema, before llguidance sees it.

llguidance merges the schemas that apply to one value, and copies them as it does so. For example, each listed property
gets a copy of the schema of a pattern that matches it. Where such objects are nested, 3 kB of schema take all of the
memory before any of llguidance's own limits applies. This module goes through the same merges and only counts them.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote

from edgespec.chat.budget import Budget
from edgespec.chat.parameters import BYTES_PER_SCHEMA, Schema, Variant, objects_in, resolve
from edgespec.core.errors import Refusal

# The keywords whose values are copied whole.
_VALUE_KEYWORDS = ("const", "enum", "pattern", "required", "type")
# A $ref can reach a schema that has one of these by that name.
_NAMING_KEYWORDS = {"$id", "$anchor", "$dynamicAnchor"}
# A $ref is compiled only once, unless it has to be merged with a schema that has one of these.
_CONSTRAINTS = {
    *_VALUE_KEYWORDS,
    *("properties", "patternProperties", "additionalProperties", "minProperties", "maxProperties"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class _Merge(NamedTuple):
    """The schemas that apply to one value: those that have yet to be read, and those that have been."""

    unread: list[Any]
    read: list[Schema]
    # The $refs that led here. None is followed twice, which ends a cycle.
    references: frozenset[str] = frozenset()


def pay_for_expansion(root: Schema, budget: Budget) -> None:
    """Raises a Refusal if the merged schema is over the budget. It takes any name to match any pattern."""
    merges = [_Merge([root], [])]
    named = [each for each in objects_in(root) if not _NAMING_KEYWORDS.isdisjoint(each)]
    # The ids of the schemas that are counted once by themselves: the root, definitions and the targets of $refs.
    counted = {id(root)}

    def count_once(schema: Any) -> None:
        if id(schema) not in counted:
            counted.add(id(schema))
            merges.append(_Merge([schema], []))

    while merges:
        unread, read, references = merges.pop()
        if not unread:
            for parts in _inner_values(read, budget):
                budget.spend(BYTES_PER_SCHEMA + len(read))
                merges.append(_Merge(parts, [], references))
            continue
        schema = unread.pop()
        options: list[Any] = []
        if isinstance(schema, dict):
            budget.spend(_own_size(schema))
            alone = Variant((schema,))
            for definitions in alone.values("$defs", dict) + alone.values("definitions", dict):
                for definition in definitions.values():
                    count_once(definition)
            if not _CONSTRAINTS.isdisjoint(schema):
                read.append(schema)
            unread += [part for parts in alone.values("allOf", list) for part in parts]
            unions = alone.values("anyOf", list) + alone.values("oneOf", list)
            options = unions.pop() if unions else []
            unread += [{"anyOf": union} for union in unions]
            for reference in alone.values("$ref", str):
                budget.spend(len(named))
                targets = _possible_targets(reference, root, named)
                if not (read or unread or options):
                    for target in targets:
                        count_once(target)
                elif reference not in references:
                    references |= {reference}
                    unread += targets if len(targets) < 2 else [{"anyOf": targets}]
            budget.spend(len(references))
        if not options:
            merges.append(_Merge(unread, read, references))
            continue
        budget.spend(len(options) * (1 + len(unread) + len(read)))
        merges += [_Merge([*unread, option], list(read), references) for option in options]


def _possible_targets(reference: str, root: Schema, named: list[Schema]) -> list[Any]:
    """Returns every schema that the $ref could mean, whatever its base URI is. It is empty if that points nowhere."""
    fragment = reference.partition("#")[2]
    if fragment and not fragment.startswith("/"):
        names = (unquote(fragment), f"#{fragment}")
        return [schema for schema in named if any(schema.get(keyword) in names for keyword in _NAMING_KEYWORDS)]
    targets = []
    for document in (root, *(schema for schema in named if "$id" in schema and schema is not root)):
        with suppress(Refusal):
            targets.append(resolve(f"#{fragment}", document))
    return targets


def _own_size(schema: Schema) -> int:
    """The size of a schema with one byte for each of its subschemas."""
    values = [schema[keyword] for keyword in _VALUE_KEYWORDS if keyword in schema]
    children = sum(len(value) for value in schema.values() if isinstance(value, dict | list))
    return BYTES_PER_SCHEMA + len(schema) + children + len(json.dumps(values))


def _inner_values(schemas: list[Schema], budget: Budget) -> Iterator[list[Any]]:
    """Yields the schemas that apply to each property and each item of a value that satisfies all of `schemas`."""
    names: set[str] = set()
    # For each of `schemas`: its listed properties or items, any patterns' schemas, and the schema of all others.
    objects = []
    arrays = []
    for schema in schemas:
        properties = _typed(schema, "properties", dict)
        patterns = _typed(schema, "patternProperties", dict)
        additional = schema.get("additionalProperties")
        own_names = [*properties, *map(str, _typed(schema, "required", list))]
        budget.spend(sum(map(len, [*own_names, *patterns])))
        names.update(own_names)
        objects.append((properties, _any_of([*patterns.values()]), _any_of([*patterns.values(), additional])))
        if isinstance(schema.get("items"), list):
            arrays.append((schema["items"], schema.get("additionalItems")))
        else:
            arrays.append((_typed(schema, "prefixItems", list), schema.get("items")))

    for name in names:
        parts = [[listed[name], matching] if name in listed else [other] for listed, matching, other in objects]
        yield [part for each in parts for part in each if part]
    if others := [other for _, _, other in objects if other]:
        yield others
    for index in range(max((len(listed) for listed, _ in arrays), default=0)):
        yield [part for listed, other in arrays if (part := listed[index] if index < len(listed) else other)]
    if others := [other for _, other in arrays if other]:
        yield others


def _any_of(options: list[Any]) -> Schema | None:
    schemas = [option for option in options if option and isinstance(option, dict)]
    return {"anyOf": schemas} if schemas else None


def _typed(schema: Schema, keyword: str, kind: type) -> Any:
    """Returns a keyword's value, or an empty one if it is missing or malformed."""
    return schema[keyword] if isinstance(schema.get(keyword), kind) else kind()
