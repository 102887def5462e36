"""Quick daemons with a tiny random model, and the programs that an operator puts around them."""

import argparse
import io
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from edgespec.cli import pair as pair_command
from edgespec.config.store import build_once, cache_dir
from tests.conftest import DIRECT, listening
from tests.tiny import tiny_model

SERVER = Path(__file__).parents[2] / "server"
# In lockstep mode each token takes a round trip. Over LINK, such a reply lasts for seconds and uses almost no CPU.
SLOW = {"mode": "lockstep", "rule": "coupled", "seed": 1, "max_tokens": 60}
LINK = "rtt=30ms"


def target():
    return build_once(
        cache_dir() / "tests" / "tiny-1.gguf", lambda folder: tiny_model(folder / "a", template="google-gemma-2-2b-it")
    )


def free_address():
    """Returns a loopback address on which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@contextmanager
def daemon(*flags):
    """Yields the process, with its `address` and that of its `metrics`."""
    metrics = free_address()
    defaults = "--listen=127.0.0.1:0", "--threads=1", "--context=512", "--metrics", metrics
    with listening("serve", "--target", str(target()), *defaults, *map(str, flags)) as process:
        process.metrics = metrics
        yield process


def metrics(process):
    """Scrapes a daemon, and returns each metric summed over its labels."""
    totals = {}
    with DIRECT.open(f"http://{process.metrics}/metrics") as answer:
        for family in text_string_to_metric_families(answer.read().decode()):
            for sample in family.samples:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def pair(folder, *arguments, address="127.0.0.1:1"):
    """Runs `edgespec pair` in this process, and returns its standard output."""
    parser = argparse.ArgumentParser()
    pair_command.add_arguments(parser)
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()):
        pair_command.run(parser.parse_args([*arguments, "--credentials", str(folder), "--address", address]))
    return output.getvalue().strip()


def at(url, address):
    """Returns a URL from `pair` with a real address in place of the default."""
    return url.replace("@127.0.0.1:1?", f"@{address}?")


def until(condition, seconds=40):
    """Polls `condition` until its value is true, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def is_listening(address):
    with suppress(OSError), socket.create_connection(address.split(":")):
        return True


@contextmanager
def running(program, *arguments, address, **variables):
    """Runs a program with these environment `variables`, and yields its process once it listens on `address`."""
    found = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
    if not (found or os.environ.get("CI")):
        pytest.skip(f"{program} is not installed")
    with subprocess.Popen([found, *arguments], env=os.environ | variables, stderr=subprocess.DEVNULL) as process:
        try:
            until(lambda: is_listening(address) or process.poll() is not None)
            assert process.poll() is None
            yield process
        finally:
            process.kill()


def broker(address, folder):
    """Runs mosquitto with the shipped configuration, but on the port of `address`."""
    path = folder / "mosquitto.conf"
    path.write_text((SERVER / "mosquitto.conf").read_text().replace("1883", address.split(":")[1]))
    return running("mosquitto", "-c", path, address=address)


def whole(client, prompt="Hello", **settings):
    """Generates a reply to its end, and returns its totals."""
    reply = client.generate(prompt, **settings)
    list(reply)
    return reply.totals
