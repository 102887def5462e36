"""The load benchmark still runs. It fails by itself if a token is wrong, or a call ends as it should not."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.long
def test_every_token_is_right_while_devices_come_and_go():
    command = [sys.executable, "-m", "benchmarks.load", "churn", "--minutes=0.03"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert " 0 commits wrong" in done.stdout
