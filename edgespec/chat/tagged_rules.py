"""Writes the grammar of arguments that each have a tag of their own, such as `<parameter=city>Bern</parameter>`.

llguidance applies a schema only to JSON, and a tagged string has no quotes. So a string's constraints are written out
here as regular expressions, which `&` intersects and `~` negates. Every other value is JSON, and is left to llguidance.
"""

import json
import re

from llguidance import regex_to_lark

from edgespec.chat.budget import Budget
from edgespec.chat.lark import json_value, literal, marker
from edgespec.chat.output_format import TaggedArguments, marker_pattern
from edgespec.chat.parameters import JSON_SHAPES, Parameter, Schema, Signature, Variant
from edgespec.chat.schemas import schema_refusal
from edgespec.core.errors import Refusal
from edgespec.core.prompt import Tool

# A parametric rule remembers which arguments have come in the bits of one integer.
_MAX_UNORDERED_ARGUMENTS = 64
_MAX_REPEATED_SCHEMA_BYTES = 1 << 20
# These would constrain the arguments as a whole, which no rule here does.
_UNSUPPORTED_ROOT_KEYWORDS = ("anyOf", "oneOf", "enum", "const", "minProperties", "maxProperties", "patternProperties")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment"}
_LOCAL_REFERENCE = re.compile(r'"\$ref": "#(?=[/"])')

_DATE = (
    r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)-02-29"
)
_HOUR_AND_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOUR_AND_MINUTE})"
_DURATION_DATE = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_DURATION_TIME = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6_groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


# The formats that llguidance knows. Each expression matches only valid values, and all but the rarest of them.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_ipv6_groups(n)}::{_ipv6_groups(7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:([a-zA-Z0-9._~!$&'()*+,;=:@/?#-]|%{_HEX}{{2}})+",
}


def shared_tagged_rules(tags: TaggedArguments) -> list[str]:
    """Defines `string` as any text with its closing tag, and `UNCLOSED` as any text that has no closing tag in it."""
    closing = marker_pattern(tags.after_value)
    return [
        f"string[lazy]: TEXT /{closing}/",
        # Whatever is negated must end in BYTES, and not in TEXT. Otherwise llguidance cannot see that a text which has
        # matched is a dead end, except by trying every length up to the `maxLength`, which takes it past its limits.
        r"BYTES: ~/[^\s\S]/",
        f"UNCLOSED: TEXT & ~(BYTES /{closing}/ BYTES)",
    ]


def tagged_rules(tags: TaggedArguments, tool: Tool, rule_name: str, budget: Budget) -> list[str]:
    """Defines `rule_name` as the tool's arguments in any order: each at most once, and all that are required."""
    signature = Signature(tool.parameters, budget)
    _check_root(tool, signature)
    # Each of these takes along a copy of the whole schema.
    with_references = sum("$ref" in json.dumps(parameter.schema) for parameter in signature.parameters.values())
    repeated_bytes = with_references * len(tool.parameters)
    if repeated_bytes > _MAX_REPEATED_SCHEMA_BYTES:
        raise schema_refusal(f"the schema of {tool.name}, repeated for each parameter with a $ref, is over 1 MB")
    budget.spend(repeated_bytes)

    rules = []
    # The name of each argument's rule, and whether it is required.
    arguments = {}
    for index, (name, parameter) in enumerate(signature.parameters.items()):
        if parameter.schema is False:
            continue
        argument = f"{rule_name}_{index}"
        value, terminals = _value(parameter, signature.root, tags.after_value, argument.upper(), strict=tool.strict)
        rules += [*terminals, f"{argument}: SPACE? {literal(tags.before_key + name + tags.before_value)} ({value})"]
        arguments[argument] = name in signature.required
    return rules + _order_rules(rule_name, arguments)


def _check_root(tool: Tool, signature: Signature) -> None:
    for keyword in _UNSUPPORTED_ROOT_KEYWORDS:
        if tool.strict and any(variant.values(keyword) for variant in signature.variants):
            raise Refusal(
                f"the target's form of calls cannot follow {keyword} at the top of {tool.name}'s parameters; "
                "move it into a property, or leave out strict"
            )


def _order_rules(rule_name: str, arguments: dict[str, bool]) -> list[str]:
    if not 0 < len(arguments) <= _MAX_UNORDERED_ARGUMENTS:
        in_order = [argument if is_required else f"{argument}?" for argument, is_required in arguments.items()]
        return [f"{rule_name}: " + (" ".join(in_order) or '""')]
    # The required arguments get the lowest bits, and the list may end once those are all set.
    by_bit = sorted(arguments, key=lambda argument: not arguments[argument])
    required_count = sum(arguments.values())
    rest = f"{rule_name}_rest"
    branches = [f'"" %if is_ones([0:{required_count}])' if required_count else '""']
    branches += [f"{argument} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, argument in enumerate(by_bit)]
    return [f"{rule_name}: {rest}::0x0", f"{rest}::_ : {' | '.join(branches)}"]


def _value(parameter: Parameter, root: Schema, closing: str, terminal: str, *, strict: bool) -> tuple[str, list[str]]:
    """Returns the expression for a value and its closing tag, and the definition of `terminal` if it uses that."""
    schema = parameter.schema
    if isinstance(schema, bool) or schema.keys() <= _ANNOTATIONS:
        return "string", []
    if not parameter.strings:
        return json_value(_standalone(schema, root), strict=strict) + marker(closing), []

    json_types = [name for name in JSON_SHAPES if name in parameter.other_types]
    constraints = [_string_constraints(variant, json_types, closing) for variant in parameter.strings]
    if [] in constraints:
        return "string", []
    texts = [" & ".join(["UNCLOSED", *each]) for each in constraints]
    if "null" in parameter.other_types:
        # A template that prints a value with no filter has taught the model Python's spelling.
        texts.append('"null" | "None"')
    # The text and its tag are one lexeme, because the lexer could not otherwise tell where the text ends.
    definition = f"{terminal}: ({' | '.join(texts)}) {literal(closing.rstrip())}"
    if not json_types:
        return terminal, [definition]
    others = _standalone({"allOf": [schema, {"type": json_types}]}, root)
    return f"{terminal} | {json_value(others, strict=strict)}{marker(closing)}", [definition]


def _string_constraints(variant: Variant, json_types: list[str], closing: str) -> list[str]:
    """Returns expressions which a string must all match. It must not look like one of `json_types`."""
    patterns = [_search_pattern(pattern) for pattern in variant.values("pattern", str)]
    patterns += [_FORMATS[name] for name in variant.values("format", str) if name in _FORMATS]
    patterns += [f"(?s:.{{{length},}})" for length in variant.values("minLength", int) if length]
    patterns += [f"(?s:.{{0,{length}}})" for length in variant.values("maxLength", int)]
    constraints = [f"/{regex_to_lark(pattern, 'dw')}/" for pattern in patterns]
    if (choices := variant.choices) is not None:
        literals = [literal(choice) or '""' for choice in choices if isinstance(choice, str)]
        return [f"({' | '.join(literals)})", *constraints]
    for name in json_types:
        if name in ("array", "object"):
            constraints.append(f"~({literal('[' if name == 'array' else '{')} BYTES)")
        else:
            # Once the tag's first character follows a number, the lexer must have no string left to go on with.
            constraints.append(f"~(/{JSON_SHAPES[name]}/ ({literal(closing[0])} BYTES)?)")
    return constraints


def _search_pattern(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string unless it is anchored, but a terminal must match all of it."""
    outside_classes = re.sub(r"\\.|\[(\\.|[^\]\\])*\]", "", pattern)
    before = "" if "^" in outside_classes else "(?s:.*)"
    after = "" if "$" in outside_classes else "(?s:.*)"
    return f"{before}(?:{pattern}){after}"


def _standalone(schema: Schema, root: Schema) -> Schema:
    """A value's schema is compiled by itself, so one with a $ref takes along a copy of the tool's whole schema."""
    if "$ref" not in json.dumps(schema):
        return schema
    copy = {keyword: value for keyword, value in root.items() if keyword not in ("$id", "$schema")}
    text = json.dumps({"allOf": [schema], "$defs": {"tool": copy}})
    standalone: Schema = json.loads(_LOCAL_REFERENCE.sub(r"\g<0>/$defs/tool", text))
    return standalone
