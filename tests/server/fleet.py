"""Quick daemons with a tiny random model, and the programs that an operator puts around them."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from edgespec.config.store import build_once, cache_dir
from tests.conftest import DIRECT, EDGESPEC, listening
from tests.tiny import tiny_model

SERVER = Path(__file__).parents[2] / "server"
# In lockstep a token takes a round trip, so over a slow link a reply lasts for seconds and costs no arithmetic.
SLOW = {"mode": "lockstep", "rule": "coupled", "seed": 1, "max_tokens": 60}
LINK = "rtt=30ms"


def target():
    return build_once(
        cache_dir() / "tests" / "tiny-1.gguf", lambda folder: tiny_model(folder / "a", template="google-gemma-2-2b-it")
    )


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@contextmanager
def daemon(*flags):
    """Yields the process, with its `address` and that of its `metrics`."""
    metrics = free_address()
    own = "--listen=127.0.0.1:0", "--threads=1", "--context=512", "--metrics", metrics
    with listening("serve", "--target", str(target()), *own, *map(str, flags)) as process:
        process.metrics = metrics
        yield process


def metrics(process):
    """Summed over labels."""
    totals = {}
    with DIRECT.open(f"http://{process.metrics}/metrics") as answer:
        for family in text_string_to_metric_families(answer.read().decode()):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def pair(folder, *arguments, address="127.0.0.1:1"):
    command = [*EDGESPEC, "pair", *arguments, "--credentials", folder, "--address", address]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def at(url, address):
    return url.replace("@127.0.0.1:1?", f"@{address}?")


def until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def answers(address):
    with suppress(OSError), socket.create_connection(address.split(":")):
        return True


@contextmanager
def running(program, *arguments, address, **variables):
    found = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    if not (found or os.environ.get("CI")):
        pytest.skip(f"{program} is not installed")
    with subprocess.Popen([found, *arguments], env=os.environ | variables, stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: answers(address) or process.poll() is not None)
            assert process.poll() is None
            yield process
        finally:
            process.kill()


def broker(address, folder):
    """With the shipped configuration, on another port."""
    path = folder / "mosquitto.conf"
    path.write_text((SERVER / "mosquitto.conf").read_text().replace("1883", address.split(":")[1]))
    return running("mosquitto", "-c", path, address=address)


def whole(client, prompt="Hello", **settings):
    list(reply := client.generate(prompt, **settings))
    return reply.totals
