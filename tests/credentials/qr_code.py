"""Reads a QR code from a terminal's text, with ZXing, the decoder of many phone apps."""

import numpy as np
import pytest

# Whether the upper and the lower half of a character are lit.
_HALVES = {"█": (1, 1), "▀": (1, 0), "▄": (0, 1), " ": (0, 0)}


def scan(printed):
    """Returns the text of the one code in `printed`, as a dark terminal shows it."""
    zxingcpp = pytest.importorskip("zxingcpp", reason="install the dev extra, which has zxing-cpp")
    lines = [line for line in printed.splitlines() if line and set(line) <= _HALVES.keys()]
    modules = [[_HALVES[character][half] for character in line] for line in lines for half in (0, 1)]
    image = np.kron(np.array(modules, np.uint8) * 255, np.ones((4, 4), np.uint8))
    (code,) = zxingcpp.read_barcodes(image)
    return code.text
