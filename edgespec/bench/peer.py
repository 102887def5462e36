"""llama-server, the peer: starting it, and timing a reply."""

import json
import os
import socket
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from pathlib import Path

from edgespec.bench.processes import child
from edgespec.bench.runs import BenchRun, Case
from edgespec.core.errors import EdgespecError, UsageError

_START_TIMEOUT_S = 300
_REPLY_TIMEOUT_S = 1800
_MODEL = "--spec-type draft-simple --spec-draft-sampling probabilistic --spec-draft-n-max"
LOOKUP = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
# On a CPU it multiplies rows four at a time, so it does best with 3 or 7 drafted tokens.
# Its flash attention is the faster on short prompts, and the slower on long ones.
SETTINGS = (
    f"{LOOKUP} --flash-attn off",
    LOOKUP,
    "--flash-attn off",
    f"{_MODEL} 3",
    f"{_MODEL} 3 --flash-attn off",
    f"{_MODEL} 7 --spec-draft-p-min 0.6 --flash-attn off",
)

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_url(peer: str) -> bool:
    return peer.startswith(("http://", "https://"))


def check(peer: str) -> None:
    if is_url(peer):
        if not _healthy(peer):
            raise EdgespecError(f"no llama-server answers at {peer}; start it, or give the program's path")
    elif not (Path(peer).is_file() and os.access(peer, os.X_OK)):
        raise UsageError(f"the peer {peer} is not a program; give the path of llama-server, or its http:// address")


@contextmanager
def started(
    program: str, target: Path, drafter: Path | None, cores: Sequence[int], context: int, setting: str, slots: int = 1
) -> Iterator[tuple[str, int]]:
    """Runs it on a free port. Yields its URL and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} --threads {len(cores)} --ctx-size {context} --parallel {slots} --cache-ram 0".split()
    flags += setting.split() + ["--model-draft", str(drafter)] * ("draft-simple" in setting)
    command = [str(Path(program).absolute()), "--model", str(target), "--host", "127.0.0.1", *flags]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_TIMEOUT_S
    with tempfile.TemporaryFile() as log, child(command, cores, log, log) as process:
        while not _healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                log.seek(0)
                last = (log.read().decode(errors="replace").strip().splitlines() or ["it printed nothing"])[-1]
                raise EdgespecError(
                    f"{program} did not start ({last}); use the build that docs/reference/performance.md names"
                )
            time.sleep(0.2)
        yield url, process.pid


def ask(url: str, case: Case, **options: object) -> HTTPResponse:
    body = {
        "messages": [{"role": "user", "content": case.text}],
        "max_tokens": case.max_tokens,
        "seed": case.seed,
        "temperature": case.temperature,
        "top_k": 0,
        "top_p": 1,
        "min_p": 0,
        **options,
    }
    request = urllib.request.Request(
        f"{url.rstrip('/')}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    response: HTTPResponse = _direct.open(request, timeout=_REPLY_TIMEOUT_S)
    return response


def reply(url: str, case: Case) -> BenchRun:
    try:
        with ask(url, case) as response:
            timings = json.load(response)["timings"]
        return BenchRun(timings["predicted_n"], timings["predicted_per_second"] or 0.0)
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise EdgespecError(f"the peer at {url} gave no timed reply ({error}); check its log, and run again") from None


def _healthy(url: str) -> bool:
    with suppress(OSError, HTTPException, ValueError), _direct.open(f"{url.rstrip('/')}/health", timeout=5):
        return True
    return False
