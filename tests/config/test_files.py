"""Bytes become the same text whichever editor or shell saved them."""

import codecs

import pytest

from edgespec.config.files import decode_text
from edgespec.core.errors import UsageError


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize(
    ("byte_order_mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
@pytest.mark.parametrize("text", ["", "a", "世界\nGrüße 👧\n"], ids=len)
def test_utf_8_and_utf_16_give_the_same_text(text, byte_order_mark, encoding, line_end):
    data = byte_order_mark + text.replace("\n", line_end).encode(encoding)
    assert decode_text(data, "notes.txt") == text


@pytest.mark.parametrize(
    ("data", "cause"), [("Grüße".encode("cp1252"), "is not UTF-8 at byte 2"), (b"GGUF\3\0\0\0", "has a zero byte")]
)
def test_a_legacy_encoding_or_a_binary_file_is_refused_by_name(data, cause):
    with pytest.raises(UsageError, match=rf"notes\.txt {cause}.*; save it as UTF-8"):
        decode_text(data, "notes.txt")
