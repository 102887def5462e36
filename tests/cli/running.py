"""Runs the `edgespec` command in a child process."""

import subprocess
from typing import NamedTuple

from tests.conftest import EDGESPEC


class Finished(NamedTuple):
    status: int
    out: str
    err: str


def edgespec(*arguments, stdin=b"", **options):
    """The `options` are those of `subprocess.run`."""
    done = subprocess.run([*EDGESPEC, *map(str, arguments)], input=stdin, capture_output=True, **options)
    return Finished(done.returncode, done.stdout.decode(), done.stderr.decode())
