"""Grammars from schemas as people write them. The jsonschema package judges the replies."""

import json
import random

import jsonschema
import pytest

from edgespec.core.errors import UsageError
from tests.chat.letters import letter_model, tool
from tests.inputs.damage import in_table

TAGGED = "Qwen3.5-4B"
JSON = "Qwen-Qwen3-0.6B"
UNIT = {"anyOf": [{"type": "string", "enum": ["C", "F"]}, {"type": "null"}]}
DEFINITIONS = {"Unit": {"type": "string", "enum": ["C", "F"]}, "Days": {"type": "integer", "minimum": 1, "maximum": 9}}


def object_of(properties, **keywords):
    return {"type": "object", "properties": properties, "required": list(properties)} | keywords


def closed(properties, **keywords):
    return object_of(properties, additionalProperties=False, **keywords)


def call_request(model, schema, *, strict=True):
    tools = [tool(schema, strict=strict)]
    return model.request(tools=tools, tool_choice=tools[0], thinking=False)


def tagged_call(*arguments):
    tags = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in arguments)
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


# A parameter's schema, the texts that it allows with their values, and texts that it does not allow.
VALUES = [
    (UNIT, {"C": "C", "null": None, "None": None}, ["value_1", ""]),
    ({"$ref": "#/$defs/Unit", "description": "d"}, {"F": "F"}, ['"F"', "K"]),
    ({"allOf": [{"$ref": "#/$defs/Days"}]}, {"3": 3}, ["0", "a"]),
    ({"anyOf": [{"$ref": "#/$defs/Unit"}, {"$ref": "#/$defs/Days"}]}, {"C": "C", "3": 3}, ["10"]),
    ({"const": "a b"}, {"a b": "a b"}, ["a"]),
    ({"enum": ["1", 2, True, None, ""]}, {"1": "1", "2": 2, "true": True, "null": None, "": ""}, ["3", "false"]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, {"äö": "äö", "12": "12", "a\nb": "a\nb"}, ["a", "abcd"]),
    ({"type": "string", "pattern": "^[A-Z]{2}/\\d+$"}, {"CH/12": "CH/12"}, ["CH/", "xCH/1"]),
    ({"type": "string", "pattern": "[^a]b"}, {"a cb c": "a cb c"}, ["ab"]),
    ({"type": "string", "pattern": "^a$|^b$"}, {"a": "a", "b": "b"}, ["ab"]),
    ({"type": "string", "format": "date"}, {"2024-02-29": "2024-02-29"}, ["2023-02-29", "today"]),
    ({"type": "string", "format": "ipv6"}, {"fe80::1": "fe80::1"}, ["1::2::3"]),
    ({"type": ["string", "null"]}, {"null": None, "12": "12", "[a": "[a"}, []),
    ({"type": ["string", "integer"], "minimum": 5}, {"12": 12, "1 Main St": "1 Main St"}, ["1"]),
    ({"type": ["string", "array"], "items": {"type": "null"}}, {"[null]": [None], "a": "a"}, ["[1]"]),
    ({"type": "array", "items": {"$ref": "#/$defs/Unit"}, "maxItems": 2}, {'["C"]': ["C"]}, ['["K"]']),
    ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, {'{"a": null}': {"a": None}}, ["{}"]),
    ({}, {"a b": "a b", "12": 12}, []),
]


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), VALUES, ids=[json.dumps(row[0])[:50] for row in VALUES])
def test_a_tagged_value_follows_its_whole_schema(schema, allowed, forbidden):
    model = letter_model(TAGGED)
    request = call_request(model, closed({"a": schema}) | {"$defs": DEFINITIONS})
    for text, value in allowed.items():
        assert model.allows(request, tagged_call(("a", text))), text
        assert model.parse(request, tagged_call(("a", text)))[1] == [("f", {"a": value})]
    for text in forbidden:
        assert not model.allows(request, tagged_call(("a", text))), text


@pytest.mark.parametrize("name", [TAGGED, "GLM-4.7-Flash", "MiniMax-M2", "google-gemma-2-2b-it"])
def test_any_call_that_the_grammar_allows_is_valid(name):
    model = letter_model(name)
    properties = {f"p{index}": schema for index, (schema, _, _) in enumerate(VALUES) if "#'" not in str(schema)}
    formats = ("date-time", "time", "duration", "email", "hostname", "ipv4", "uuid", "uri")
    properties |= {each: {"type": "string", "format": each} for each in formats}
    schema = closed(properties) | {"$defs": DEFINITIONS}
    request = call_request(model, schema)
    for seed in range(2):
        [(_, arguments)] = model.parse(request, model.random_reply(request, seed))[1]
        jsonschema.validate(arguments, schema)


def test_tagged_arguments_come_in_any_order_and_once_each():
    model = letter_model(TAGGED)
    schema = closed(dict.fromkeys("abc", UNIT), required=["c", "b"])
    for root in schema, {"$ref": "#/$defs/Arguments", "$defs": {"Arguments": schema}}:
        request = call_request(model, root)
        orders = ["abc", "cba", "bac", "cb", "ab", "bcb", "abca", "bcd", ""]
        allowed = [order for order in orders if model.allows(request, tagged_call(*((name, "C") for name in order)))]
        assert allowed == ["abc", "cba", "bac", "cb"]


@pytest.mark.parametrize(
    ("keywords", "takes_others"),
    [
        ({}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["a", "b"]}, True),
        ({"minProperties": 2}, True),
    ],
)
def test_a_call_has_no_unlisted_arguments_unless_its_schema_asks_for_them(keywords, takes_others):
    model = letter_model(JSON)
    request = call_request(model, object_of({"a": UNIT}, **keywords), strict=False)
    call = '<tool_call>\n{"name": "f", "arguments": %s}\n</tool_call>'
    assert model.allows(request, call % '{"a": "C", "b": 1}') == takes_others
    assert takes_others or model.allows(request, call % '{"a": "C"}')


def test_what_tags_cannot_follow_is_refused_only_if_the_tool_is_strict():
    model = letter_model(TAGGED)
    schema = {"anyOf": [closed({"a": UNIT}), closed({"b": UNIT})]}
    assert model.allows(call_request(model, schema, strict=False), tagged_call(("b", "C")))
    with pytest.raises(UsageError, match="anyOf at the top of f's parameters"):
        model.grammars(call_request(model, schema))


# A schema that no grammar can follow, a value of it, and a value that the rest of the schema still rules out.
UNENFORCEABLE = [
    ({"type": "string", "format": "path"}, "/a", 1),
    ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1], ["a"]),
    ({"oneOf": [{"type": "integer", "minimum": 1}, {"type": "integer", "maximum": 5}]}, 9, "a"),
    ({"type": "string", "pattern": "^(?=.*a).+$", "maxLength": 2}, "ab", "abc"),
    ({"type": "string", "pattern": "^(a)\\1$"}, "aa", 1),
    ({"type": "string", "not": {"const": "a"}}, "b", 1),
    ({"type": "object", "patternProperties": {"^(?!a)": {"type": "null"}}}, {"b": None}, 1),
    ({"type": "object", "patternProperties": {"a": {}, "b": {}}, "additionalProperties": False}, {"a": 1}, 1),
    ({"type": "object", "required": True}, {}, "a"),
]


@pytest.mark.parametrize("by_reference", [False, True])
@pytest.mark.parametrize(("part", "good", "bad"), UNENFORCEABLE, ids=[str(row[0])[:50] for row in UNENFORCEABLE])
def test_what_no_grammar_can_follow_is_left_out_or_refused_by_name(part, good, bad, by_reference):
    model = letter_model(JSON)
    schema = closed({"unit": UNIT, "odd": part})
    place = "properties/odd"
    if by_reference:
        schema = closed({"unit": UNIT, "odd": {"$ref": "#/$defs/Odd"}}) | {"$defs": {"Odd": part}}
        place = r"\$defs/Odd"
    lenient = model.request(json_schema=schema, strict_schema=False, thinking=False)
    assert model.allows(lenient, json.dumps({"unit": "C", "odd": good}))
    assert not model.allows(lenient, json.dumps({"unit": "C", "odd": bad}))
    assert not model.allows(lenient, json.dumps({"unit": "K", "odd": good}))
    with pytest.raises(UsageError, match=f"at '{place}'"):
        model.grammars(model.request(json_schema=schema))
    for each in model, letter_model(TAGGED):
        each.grammars(call_request(each, schema, strict=False))
        with pytest.raises(UsageError, match=f"at '{place}' in the tool f"):
            each.grammars(call_request(each, schema))


def test_a_type_that_does_not_exist_is_refused_even_if_the_schema_is_not_strict():
    model = letter_model(JSON)
    with pytest.raises(UsageError, match=r"at 'properties/a'.*strng"):
        model.grammars(model.request(json_schema=closed({"a": {"type": "strng"}}), strict_schema=False))


@pytest.mark.parametrize(
    "schema",
    [
        closed({"a": {"type": "integer"}}, patternProperties={"^a$": {"minimum": 10, "maximum": 12}}),
        closed({"a": {"type": "null"}, "b": {}}, patternProperties={"^[ab]$": {"type": "null"}, "^c": {"const": 1}}),
        closed({"a": {"type": "integer"}}, patternProperties={"^a": {"minimum": 10, "maximum": 12}}),
        object_of({"a": {"type": "null"}}, patternProperties={"^a$": {"type": "null"}}),
        object_of({"a": {"type": "null"}}, patternProperties={".*": {"type": "null"}}),
        closed({}, required=["a"], patternProperties={"^a$": {"const": 1}}),
    ],
)
def test_a_property_that_a_pattern_also_matches_gives_valid_json(schema):
    model = letter_model(JSON)
    nested = closed({"inner": schema})
    request = model.request(json_schema=nested, thinking=False)
    for seed in range(6):
        jsonschema.validate(json.loads(model.random_reply(request, seed)), nested)


@pytest.mark.parametrize("name", [JSON, TAGGED])
def test_a_reply_can_be_written_with_a_thousand_optional_properties(name):
    model = letter_model(name)
    schema = closed({f"p{index}": {"type": "integer"} for index in range(1000)}, required=[])
    call = tagged_call(("p0", 1), ("p999", 2))
    if name == JSON:
        call = '<tool_call>\n{"name": "f", "arguments": {"p0": 1, "p999": 2}}\n</tool_call>'
    assert model.allows(call_request(model, schema), call)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        (TAGGED, tagged_call(("a", 1)), "\n" + tagged_call(("a", 2))),
        (
            JSON,
            '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>',
            '\n<tool_call>\n{"name": "f", "arguments": {"a": 2}',
        ),
        (
            "google-gemma-2-2b-it",
            '<tool_call>[{"name": "f", "arguments": {"a": 1}}',
            ', {"name": "f", "arguments": {"a": 2}',
        ),
        ("google-gemma-4-31B-it", "<|tool_call>call:f{a:1}<tool_call|>", "<|tool_call>call:f{a:2}"),
    ],
    ids=["tagged", "json", "generic", "bare"],
)
def test_a_complete_call_is_delivered_wherever_the_next_one_is_cut(name, first, second):
    model = letter_model(name)
    request = model.request(tools=[tool(closed({"a": {"type": "integer"}}))], thinking=False)
    for length in range(len(second)):
        assert model.parse(request, first + second[:length], cut_short=True) == ("", [("f", {"a": 1})], "length")


def test_a_strict_refusal_of_a_pattern_gives_the_cause():
    model = letter_model(JSON)
    with pytest.raises(UsageError, match=r"at 'properties/a': a pattern is not supported \(look-around"):
        model.grammars(model.request(json_schema=closed({"a": {"type": "string", "pattern": "(?=a)"}})))


@pytest.mark.parametrize("name", [JSON, TAGGED])
def test_a_damaged_schema_is_followed_or_refused(name):
    model = letter_model(name)
    parts = [row[0] for row in VALUES + UNENFORCEABLE]
    parts.append(closed({"a": {"type": "integer"}}, patternProperties={"^a$": {"minimum": 10}}))
    for seed in range(40):
        rng = random.Random(seed)
        schema = closed({"a": rng.choice(parts), "b": rng.choice(parts)}) | {"$defs": DEFINITIONS}
        schema = in_table(rng, schema, [None, True, False, -1, 1.5, "", "a", [], [1], [{}], {}, {"$ref": "#"}])
        try:
            request = call_request(model, schema, strict=bool(seed % 2))
            model.grammars(request)
        except UsageError:
            continue
        assert model.parse(request, tagged_call(("a", 1), ("b", "x")))[2] in ("stop", "tool_calls")


def test_a_strict_one_of_whose_options_overlap_is_refused_with_the_next_step():
    model = letter_model(JSON)
    overlapping = {"oneOf": [{"type": "integer", "minimum": 1}, {"type": "integer", "maximum": 5}]}
    with pytest.raises(UsageError, match="write it as anyOf"):
        model.grammars(model.request(json_schema=overlapping))
