"""The work that a schema costs is bounded. These tests count that work."""

import json
from unittest.mock import patch

import llguidance
import pytest

from edgespec.chat import budget, parameters
from edgespec.chat.grammar_rules import write_grammar
from edgespec.chat.output_parser import OutputParser
from edgespec.core.errors import UsageError
from tests.chat.letters import letter_model, tool
from tests.chat.test_schemas import JSON, TAGGED, closed, tagged_call


@pytest.fixture
def compiles():
    """Yields a function that returns how many grammars llguidance has compiled."""
    with patch("llguidance.LLMatcher", wraps=llguidance.LLMatcher) as matcher:
        yield lambda: matcher.call_count + matcher.validate_grammar_with_warnings.call_count


def grammar_of(schemas, name=JSON):
    model = letter_model(name)
    tools = [tool(schema, f"f{index}") for index, schema in enumerate(schemas)]
    return write_grammar(model.request(tools=tools), model.template.vocabulary)


def names(count):
    return {f"k{index}": {} for index in range(count)}


def patterns(count, first=0):
    return {f"^k{index}$": {"const": index} for index in range(first, first + count)}


def test_a_pattern_is_compiled_for_all_names_at_once(compiles):
    schema = closed(names(9), patternProperties=patterns(8))
    grammar_of([schema])
    assert compiles() == 2 * 8 + 3

    model = letter_model(JSON)
    request = model.request(json_schema=schema, thinking=False)
    values = {f"k{index}": index for index in range(9)}
    assert model.allows(request, json.dumps(values | {"k8": 0}))
    assert not model.allows(request, json.dumps(values | {"k7": 0}))


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (closed(names(1000), patternProperties=patterns(1000)), "32 different patterns"),
        ({"allOf": [{"patternProperties": patterns(20, first)} for first in (0, 20)]}, "32 different patterns"),
        (closed(names(1001), patternProperties=patterns(10)), "10000 pairs"),
        ({"anyOf": [closed(names(501), patternProperties=patterns(10))] * 2}, "10000 pairs"),
    ],
    ids=["patterns", "joined patterns", "pairs", "pairs in two objects"],
)
def test_too_many_patterns_are_refused_before_anything_is_compiled(schema, limit, compiles):
    with pytest.raises(UsageError, match=limit):
        grammar_of([schema])
    assert compiles() == 0


def test_all_tools_share_one_limit_on_the_search_for_faulty_parts(compiles, monkeypatch):
    monkeypatch.setattr(budget, "_MAX_BYTES", 1 << 18)
    schema = closed(names(100) | {"odd": {"type": "string", "pattern": "(?=a)"}})
    grammar_of([schema])
    for_one_tool = compiles()
    with pytest.raises(UsageError, match="once their parts are repeated"):
        grammar_of([schema] * 128)
    assert compiles() - for_one_tool <= 256


TYPED = {name: {"type": "object"} for name in names(30)}
MULTIPLIERS = {
    "pattern": lambda inner: {"properties": TYPED, "patternProperties": {"^k": inner}},
    "additional": lambda inner: {"allOf": [{"properties": TYPED}, {"additionalProperties": inner}]},
    "union": lambda inner: {"properties": {"a": inner}, "anyOf": [{"properties": {"a": TYPED["k0"]}}] * 30},
    "items": lambda inner: {"allOf": [{"prefixItems": list(TYPED.values())}, {"items": inner}]},
}


@pytest.mark.parametrize("by_reference", [None, "#/$defs/{}", "#{}", "urn:{}"])
@pytest.mark.parametrize("wrap", MULTIPLIERS.values(), ids=MULTIPLIERS)
def test_a_schema_that_multiplies_at_each_level_never_reaches_llguidance(wrap, by_reference, monkeypatch):
    """It would take all of the memory there."""
    monkeypatch.setattr(budget, "_MAX_BYTES", 1 << 18)
    schema = {"type": "object"}
    definitions = {}
    for level in range(7):
        if by_reference:
            name = f"d{level}"
            naming = {"#{}": {"$anchor": name}, "urn:{}": {"$id": f"urn:{name}"}}.get(by_reference, {})
            definitions[name] = schema | naming
            schema = {"$ref": by_reference.format(name)}
        schema = wrap(schema)
    with patch("llguidance.LLMatcher", None), pytest.raises(UsageError, match="once their parts are repeated"):
        grammar_of([schema | {"$defs": definitions}])


def test_definitions_that_all_refer_to_each_other_are_counted_once():
    fields = {
        name: {"anyOf": [{"$ref": f"#/$defs/{name}", "description": "d"}, {"type": "null"}], "default": None}
        for name in names(20)
    }
    schema = closed(fields) | {"$defs": dict.fromkeys(fields, closed(fields))}
    assert "arguments_0" in grammar_of([schema])


def test_a_request_may_have_all_its_tools_with_forty_described_parameters_each():
    field = {"type": "string", "enum": ["north", "south", "east", "west"], "description": "The way to go. " * 3}
    assert "arguments_127" in grammar_of([closed(dict.fromkeys(names(40), field))] * 128, TAGGED)


LONG_ENUM = {"enum": [str(index) for index in range(3000)]}
OPTIONS = [{"title": str(index)} for index in range(500)]


@pytest.mark.parametrize(
    "schema",
    [
        closed({"a": LONG_ENUM | {"anyOf": OPTIONS}}),
        closed(names(1000), anyOf=OPTIONS),
        {"required": list(names(1000)), "additionalProperties": {"items": LONG_ENUM}},
    ],
    ids=["choices in each variant", "properties in each variant", "one schema for each name"],
)
def test_tagged_arguments_cannot_multiply_a_schema(schema):
    with pytest.raises(UsageError, match="over 4 MB"):
        parameters.Signature(json.dumps(schema), budget.Budget())


def test_all_tools_share_one_limit_on_the_copies_that_references_need():
    schema = closed({name: {"$ref": "#/$defs/a"} for name in names(40)}) | {"$defs": {"a": {"title": "x" * 20_000}}}
    grammar_of([schema], TAGGED)
    with pytest.raises(UsageError, match="over 4 MB"):
        grammar_of([schema] * 6, TAGGED)


def test_choices_are_intersected_as_json_values_and_never_pair_by_pair():
    class Incomparable(str):
        def __eq__(self, other):
            raise AssertionError

    first = [Incomparable("a"), Incomparable("b"), 1, 0, {"x": 1, "y": [2]}]
    second = [{"y": [2.0], "x": 1}, False, 1.0, "b", "0"]
    variant = parameters.Variant(({"enum": first}, {"enum": second}))
    assert json.dumps(variant.choices) == '["b", 1, {"x": 1, "y": [2]}]'
    assert variant.choices is variant.choices


def test_no_schema_is_read_once_a_reply_has_begun():
    model = letter_model(TAGGED)
    request = model.request(tools=[tool(closed({"a": {"allOf": [LONG_ENUM, LONG_ENUM]}}))], thinking=False)
    parser = OutputParser(request, model.template.vocabulary)
    with patch.object(parameters.Variant, "values", side_effect=AssertionError):
        parser.add(tagged_call(("a", 1), ("other", 2)) * 2, token=0)
        calls = parser.finish()[2]
    assert [json.loads(call.arguments) for call in calls] == [{"a": "1", "other": 2}] * 2
