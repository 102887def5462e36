import hashlib
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
EDGESPEC = [sys.executable, "-m", "edgespec"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def quick_then_long(cases, quick):
    """Returns parameters of which the first `quick` run in `make test`, and the rest in `make test-long`."""
    return [pytest.param(case, marks=[] if index < quick else pytest.mark.long) for index, case in enumerate(cases)]


@contextmanager
def listening(*arguments, stderr=None):
    """Runs an edgespec command that listens. Yields the process, with its `address`, and `http.address` with --http."""
    with subprocess.Popen([*EDGESPEC, *arguments], stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            process.address = process.stdout.readline().split()[-1]
            if any(str(argument).startswith("--http") for argument in arguments):
                process.http = SimpleNamespace(address=process.stdout.readline().split()[-1])
            yield process
        finally:
            process.kill()


@cache
def tiny_target():
    """Returns the path of a tiny random model with SmolLM2's tokenizer and chat template.

    It starts and steps many times sooner than a real one, so it suits tests of the protocol. Its text is nonsense.
    """
    from edgespec.config.store import build_once, cache_dir
    from edgespec.hub.pull import pull
    from tests import tiny

    recipe = hashlib.sha256(Path(tiny.__file__).read_bytes()).hexdigest()[:12]
    path = cache_dir() / "tests" / recipe / "tiny.gguf"
    return str(build_once(path, lambda scratch: tiny.tiny_model(scratch / path.name, vocabulary=pull(SMALL, ""))))


def serving(*flags, listen="127.0.0.1:0", target=SMALL, stderr=None):
    """Starts a real daemon, by default with the 135M model."""
    usual = ["--target", target, "--listen", listen, "--threads=1", "--context=512"]
    return listening("serve", *usual, *flags, stderr=stderr)


@contextmanager
def llama_serving(model, *flags):
    """Runs $LLAMA_SERVER, or the llama-server on the PATH. Yields the process, with its `address`."""
    if not (program := shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))):
        pytest.skip("there is no llama-server; put one on the PATH, or name it in LLAMA_SERVER")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", model, "--port", str(port), "-t", "1", "-c", "1024", "--no-warmup", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            process.address = f"http://127.0.0.1:{port}"
            while True:
                assert process.poll() is None
                with suppress(OSError), DIRECT.open(f"{process.address}/health"):
                    break
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


@patch.dict(os.environ, LLAMA_ATTN_ROT_DISABLE="1")
def drafters_own(text, count):
    """The 135M model's greedy tokens, decoded plainly with a draft model's KV cache: 8 bits, and not rotated."""
    from edgespec.chat.template import ChatTemplate
    from edgespec.core.messages import Open
    from edgespec.core.prompt import ChatPrompt
    from edgespec.hub.pull import pull
    from edgespec.models.llamacpp.llama import Llama
    from edgespec.models.llamacpp.tokenizer import read_tokenizer
    from tests.fakes import plain

    with closing(
        Llama(pull(SMALL, ""), cache_tokens=256, sequences=1, batch_rows=64, threads=1, cache_type="q8_0")
    ) as llama:
        template = ChatTemplate(read_tokenizer(llama))
        return plain(
            llama, template.encode(Open(ChatPrompt.from_text(text), max_tokens=count)), template.vocabulary.ends
        )


def app_on(server, *flags, stderr=None):
    return listening("app", "--server", server, "--listen=127.0.0.1:0", *flags, stderr=stderr)


@pytest.fixture(scope="session")
def app(daemon):
    with app_on(daemon.address) as process:
        yield process


@pytest.fixture(scope="session")
def daemon():
    # The target is also the draft model here. The default policy would see that this is no faster, and stop drafting.
    with serving("--policy=fixed", "--http=127.0.0.1:0") as process:
        yield process
        assert process.poll() is None


@pytest.fixture
def server(daemon):
    return daemon.address


@pytest.fixture(scope="session")
def tiny_daemon():
    with serving("--policy=fixed", "--http=127.0.0.1:0", target=tiny_target()) as process:
        yield process
        assert process.poll() is None


@pytest.fixture
def tiny_server(tiny_daemon):
    return tiny_daemon.address


@pytest.fixture(scope="session")
def tiny_app(tiny_daemon):
    with app_on(tiny_daemon.address) as process:
        yield process
