"""Starts llama-server and times its replies. It is the *peer*: the baseline that edgespec is compared with."""

import json
import os
import socket
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import IO

from edgespec.bench.chat_api import is_healthy, post_chat, read_events
from edgespec.bench.processes import ServerProcess, child
from edgespec.bench.runs import BenchRun, Case
from edgespec.core.errors import EdgespecError, UsageError

LOOKUP = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
_DRAFT_MODEL = "--spec-type draft-simple --spec-draft-sampling probabilistic --spec-draft-n-max"
# The flags among which the benchmark looks for llama-server's best. `--quick` tries only the first.
# On a CPU, its matmul works on four rows at a time, so it does best with 3 or 7 drafted tokens.
# Its flash attention is faster on short prompts and slower on long ones.
SETTINGS = (
    f"{LOOKUP} --flash-attn off",
    LOOKUP,
    "--flash-attn off",
    f"{_DRAFT_MODEL} 3",
    f"{_DRAFT_MODEL} 3 --flash-attn off",
    f"{_DRAFT_MODEL} 7 --spec-draft-p-min 0.6 --flash-attn off",
)
# llama-server filters the distribution by default, and edgespec does not.
_NO_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0}
_START_TIMEOUT_S = 300
_POLL_PERIOD_S = 0.2


def is_url(peer: str) -> bool:
    return peer.startswith(("http://", "https://"))


def needs_draft_model(setting: str) -> bool:
    return "draft-simple" in setting


def check(peer: str) -> None:
    """Raises an error unless `peer` is the URL of a running llama-server, or the path of a program."""
    if is_url(peer):
        if not is_healthy(peer):
            raise EdgespecError(f"no llama-server answers at {peer}; start it, or give the program's path")
    elif not (Path(peer).is_file() and os.access(peer, os.X_OK)):
        raise UsageError(f"the peer {peer} is not a program; give the path of llama-server, or its http:// address")


@contextmanager
def serving(
    program: str,
    target: Path,
    setting: str,
    *,
    cores: Sequence[int],
    cache_tokens: int,
    draft_model: Path | None = None,
    slots: int = 1,
) -> Iterator[ServerProcess]:
    """Runs llama-server on a free port, with the flags in `setting` and a thread for each core."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(Path(program).absolute()), "--model", str(target), "--host", "127.0.0.1", "--port", str(port)]
    command += f"--threads {len(cores)} --ctx-size {cache_tokens} --parallel {slots} --cache-ram 0 {setting}".split()
    if needs_draft_model(setting):
        command += ["--model-draft", str(draft_model)]
    url = f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + _START_TIMEOUT_S
    with tempfile.TemporaryFile() as log, child(command, cores, log, log) as process:
        while not is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise EdgespecError(
                    f"{program} did not start ({_last_line(log)}); "
                    "use the build that docs/reference/performance.md names"
                )
            time.sleep(_POLL_PERIOD_S)
        yield ServerProcess(url, process.pid)


def time_reply(url: str, case: Case) -> BenchRun:
    """Generates one whole reply, and returns llama-server's own timing of its decoding."""
    try:
        with post_chat(url, case, **_NO_FILTERS) as response:
            timings = json.load(response)["timings"]
        return BenchRun(timings["predicted_n"], timings["predicted_per_second"] or 0.0)
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        raise EdgespecError(f"the peer at {url} gave no timed reply ({error}); check its log, and run again") from None


def stream_token_counts(url: str, slot: int, case: Case) -> Generator[int, None, None]:
    """Streams a reply from one slot, and yields the number of tokens in each chunk."""
    received = 0
    with post_chat(url, case, **_NO_FILTERS, id_slot=slot, stream=True, timings_per_token=True) as response:
        for event in read_events(response):
            total = event.get("timings", {}).get("predicted_n", 0)
            if total > received:
                yield total - received
                received = total


def _last_line(log: IO[bytes]) -> str:
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else "it printed nothing"
