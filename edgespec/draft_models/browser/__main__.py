"""Fetches and packs the draft model that the one argument names, and prints the path of the result."""

import os
import sys

from edgespec.core.errors import EdgespecError
from edgespec.draft_models.browser.pack import pack_once
from edgespec.hub.pull import SERVER_DRAFTER_QUANT, pull

_NICENESS = 10

if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    try:
        print(pack_once(pull(sys.argv[1], SERVER_DRAFTER_QUANT)))
    except EdgespecError as error:
        sys.exit(f"\n{error}")
