"""Bounds the work of preparing one request's schemas. That work cannot be cancelled once it has begun.

A small schema can stand for a very large one, because a `$ref`, a union or a pattern repeats its parts. And to find a
part that no grammar can follow, each part is compiled by itself. So all such work is counted, in bytes of schema.
"""

from edgespec.core.errors import Refusal

# This is four times what all of a request's tools may have together.
_MAX_BYTES = 4 << 20


class Budget:
    """What one request may still spend. All of its tools and its JSON Schema share it."""

    def __init__(self) -> None:
        self._bytes_left = _MAX_BYTES

    def spend(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise Refusal(
                f"the request's schemas come to over {_MAX_BYTES >> 20} MB once their parts are repeated and checked; "
                "use fewer tools, or fewer of $ref, anyOf, patternProperties and patterns with a look-ahead"
            )
