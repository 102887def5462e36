"""The JSON log, on streams of several encodings."""

import json
import os
import subprocess
import sys

import pytest

NAME = "jörg 北 \x1b\x7f\x9b\u2028\u202e\ud800"
PROGRAM = f"""
import logging
from edgespec.runtime.logs import log_as_json
log_as_json("info")
logging.getLogger("edgespec").info("request", extra={{"fields": {{"user": {NAME!a}}}}})
"""


@pytest.mark.parametrize(
    ("encoding", "spelling"), [("UTF8", "jörg 北"), ("ascii", r"j\u00f6rg"), ("cp1252", r"j\u00f6rg")]
)
def test_a_name_is_written_as_it_is_where_the_line_stays_valid_and_harmless(encoding, spelling):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    printed = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, check=True)
    line = printed.stderr.decode().removesuffix("\n")
    assert spelling in line
    assert line.isprintable()
    assert json.loads(line)["user"] == NAME
