"""A small seeded fuzzer. It damages valid inputs: their bytes, the values in their tables, or their protobuf fields.

Each `in_*` function takes a `random.Random` and a valid input, and returns a damaged copy.
"""

import math
import os
import random

from google.protobuf.descriptor import FieldDescriptor as Field

from edgespec.core.errors import UsageError

# Multiplies the number of inputs, for a longer search.
SCALE = int(os.environ.get("DAMAGE_SCALE", 1))

# Values that tend to break a parser.
TEXTS = ["", " ", "none", "a", "-1", "0", "1e999", "nan", "9" * 5000, "1..", "5ms", "%", "--"]
TEXTS += ["\0", "\n", "é²٣", "\U0010ffff"]
TEXTS += ["~no-such-user/a.py", "a/\0.gguf", ".", "{}", '{"a": 1e999}', '{"a": "\\ud800"}', "[" * 5000]
NUMBERS = [0, 1, -1, 2, 255, 2**31, 2**64, 10**400, 0.5, 1e-320, 1e308, math.inf, -math.inf, math.nan]
VALUES = [*TEXTS, *NUMBERS, True, False, [], [[]], [1, "a"], {}, {"a": {}}, {"": 1}]
_SPLICES = [text.encode() for text in TEXTS]
_SPLICES += [bytes([byte]) for byte in b"\"'\\=,;.:/@[]{}#\r\t\xff\x80"]
_SPLICES += [b"a." * 1200, b"\xff\xfe", b"\xff" * 8]
_FLOATS = [0, 1e-45, 1e-6, 1e-3, 0.1, 0.5, 1, 2, -2, 10, 100, 1e12, 3e38, -1e-9, math.inf, math.nan]
_UNSIGNED = [0, 1, 2, 20, 32, 255, 256, 511, 512, 31999, 32000, 65535, 2**31 - 1, 2**31, 2**32 - 1]
_SCALARS = {
    Field.CPPTYPE_BOOL: [False, True],
    Field.CPPTYPE_ENUM: [0, 1, 2, 3, -1, 2**31 - 1],
    Field.CPPTYPE_FLOAT: _FLOATS,
    Field.CPPTYPE_DOUBLE: [*_FLOATS, 5e-324, 1e308],
    Field.CPPTYPE_INT32: [0, 1, -1, 2**31 - 1, -(2**31)],
    Field.CPPTYPE_UINT32: _UNSIGNED,
    Field.CPPTYPE_UINT64: [*_UNSIGNED, 2**64 - 1],
    Field.CPPTYPE_STRING: TEXTS,
}


def check(read, damage, count):
    """Calls `read(damage(rng))` for `count` seeds. Each call must return, or raise a UsageError of the usual form.

    That form is "CAUSE; NEXT STEP". Both outcomes must occur, which shows that the damage is of the right strength.
    """
    count *= SCALE
    refused = 0
    for seed in range(count):
        given = damage(random.Random(seed))
        try:
            read(given)
        except UsageError as error:
            assert "; " in str(error)
            refused += 1
        except BaseException as error:
            error.add_note(f"seed {seed} gave {given!r:.2000}")
            raise
    assert 0 < refused < count


def in_bytes(rng, data):
    """Replaces a few spans with nothing, a random byte, or a troublesome string."""
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 1, 1, 1, 3, 20, len(data)])
        replacement = rng.choice([b"", rng.randbytes(1), rng.choice(_SPLICES), rng.choice(_SPLICES)])
        data = data[:start] + replacement + data[end:]
    return data


def in_text(rng, text):
    """Bytes that are not UTF-8 become surrogates, as they do in `sys.argv`."""
    return in_bytes(rng, text.encode()).decode(errors="surrogateescape")


def in_table(rng, value, values=VALUES):
    """Replaces one value, at any depth, with one of `values`, or removes it, or moves it to a strange key."""
    if isinstance(value, list) and value and rng.random() < 0.8:
        index = rng.randrange(len(value))
        return [*value[:index], in_table(rng, value[index], values), *value[index + 1 :]]
    if not (isinstance(value, dict) and value):
        return rng.choice(values)
    key = rng.choice([*value])
    draw = rng.random()
    if draw < 0.6:
        return value | {key: in_table(rng, value[key], values)}
    if draw < 0.8:
        return value | {key: rng.choice(values)}
    without_key = {name: item for name, item in value.items() if name != key}
    if draw < 0.9:
        return without_key
    return without_key | {rng.choice(TEXTS): value[key]}


def in_fields(rng, message):
    """Sets a few fields to extreme values. It reads the message's descriptor, so new fields are covered too."""
    message = type(message).FromString(message.SerializeToString())
    for _ in range(rng.choice([1, 1, 2, 3])):
        _damage_one_field(rng, message)
    return message


def _damage_one_field(rng, message):
    fields = list(message.DESCRIPTOR.fields)
    # In an envelope such as Up, keep the kind of message, and damage what is inside it.
    if "kind" in message.DESCRIPTOR.oneofs_by_name:
        fields = [field for field, _ in message.ListFields()]
    nested_fields = [field for field in fields if field.message_type]
    field = rng.choice(fields + 3 * nested_fields)
    current = getattr(message, field.name)
    if field.message_type:
        if field.is_repeated:
            current = rng.choice(current) if current else current.add()
        _damage_one_field(rng, current)
        return
    value = rng.choice(_SCALARS[field.cpp_type])
    if field.type == Field.TYPE_BYTES:
        value = bytes([rng.choice([0, 1, 7, 63, 255])]) * rng.choice([0, 1, 64, 65, len(current), len(current)])
    if not field.is_repeated:
        setattr(message, field.name, value)
    elif current and rng.random() < 0.6:
        current[rng.randrange(len(current))] = value
    else:
        current[:] = [value] * rng.choice([0, 1, 17, 33, 513])
