"""Finds out from a GGUF file's header whether the file has been cut short.

The header holds the metadata, and then each tensor's shape, type and offset. The gguf package is not used to read it,
because that takes seconds for a large vocabulary, and because downloading a model needs no extra.
"""

import mmap
import struct
from math import prod
from pathlib import Path

_MAGIC = b"GGUF"
_KNOWN_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32

# The types of metadata values, and the sizes of those that are scalars.
_STRING = 8
_ARRAY = 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
# For each of ggml's tensor types, the weights and the bytes in one block.
BLOCKS = {
    0: (1, 4),  # F32
    1: (1, 2),  # F16
    2: (32, 18),  # Q4_0
    3: (32, 20),  # Q4_1
    6: (32, 22),  # Q5_0
    7: (32, 24),  # Q5_1
    8: (32, 34),  # Q8_0
    10: (256, 84),  # Q2_K
    11: (256, 110),  # Q3_K
    12: (256, 144),  # Q4_K
    13: (256, 176),  # Q5_K
    14: (256, 210),  # Q6_K
    20: (32, 18),  # IQ4_NL
    23: (256, 136),  # IQ4_XS
    30: (1, 2),  # BF16
    39: (32, 17),  # MXFP4
}
# A tensor of any other type takes at least a bit for each weight.
_SMALLEST_BLOCK = (8, 1)
_U32 = struct.Struct("<I")
_U64 = struct.Struct("<Q")


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def is_cut_short(path: Path) -> bool:
    """Returns whether the file ends before its last tensor does. Any other damage is left for llama.cpp to name."""
    size = path.stat().st_size
    if size < len(_MAGIC):
        return True
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:4] != _MAGIC or int.from_bytes(data[4:8], "little") not in _KNOWN_VERSIONS:
            return False
        try:
            return size < _Header(data).file_length()
        except (struct.error, OverflowError):  # The header itself runs past the end.
            return True
        except KeyError:  # A value has a type that llama.cpp does not read either.
            return False


class _Header:
    """Reads the fields that follow the magic and the version, in order."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._offset = 8

    def file_length(self) -> int:
        tensors = self._read(_U64)
        keys = self._read(_U64)
        alignment = _DEFAULT_ALIGNMENT
        for _ in range(keys):
            key = self._read_string()
            value_type = self._read(_U32)
            if key == b"general.alignment":
                alignment = max(1, self._read(_U32))
            elif value_type == _ARRAY:
                item_type = self._read(_U32)
                self._skip_values(item_type, self._read(_U64))
            else:
                self._skip_values(value_type, 1)
        if not tensors:
            return self._offset
        data_bytes = max(self._read_tensor_end() for _ in range(tensors))
        padding = -self._offset % alignment
        return self._offset + padding + data_bytes

    def _read_tensor_end(self) -> int:
        """Reads one tensor's entry, and returns where it ends, counted from the start of the tensors' data."""
        self._read_string()
        dimensions = self._read(_U32)
        # ggml has up to four dimensions. A damaged count must not start a product of millions of numbers.
        weights = prod(self._read(_U64) for _ in range(min(dimensions, 4)))
        block_weights, block_bytes = BLOCKS.get(self._read(_U32), _SMALLEST_BLOCK)
        return self._read(_U64) + weights // block_weights * block_bytes

    def _skip_values(self, value_type: int, count: int) -> None:
        if value_type != _STRING:
            self._offset += count * _SCALAR_BYTES[value_type]
            return
        for _ in range(count):
            self._offset += _U64.size + _U64.unpack_from(self._data, self._offset)[0]

    def _read_string(self) -> bytes:
        """Returns the start of the string, which is enough to know a key by."""
        length = self._read(_U64)
        start = self._offset
        self._offset += length
        return self._data[start : start + min(length, 64)]

    def _read(self, field: struct.Struct) -> int:
        value: int = field.unpack_from(self._data, self._offset)[0]
        self._offset += field.size
        return value
