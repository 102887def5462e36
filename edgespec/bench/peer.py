"""Starts the *peers* and times their replies. A peer is a baseline: llama-server, or that of ik_llama.cpp."""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import IO, NamedTuple

from edgespec.bench.chat_api import is_healthy, post_chat, read_events
from edgespec.bench.machine import threads_for
from edgespec.bench.peer_settings import IK_LLAMA, LLAMA_SERVER, PeerKind, Setting
from edgespec.bench.processes import ServerProcess, child
from edgespec.bench.runs import BenchRun, Case
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.hub.pull import pull

# llama-server filters the distribution by default, and edgespec does not.
_NO_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0}
_START_TIMEOUT_S = 300
_POLL_PERIOD_S = 0.2


class Peer(NamedTuple):
    """A program to start, or else the URL of a server that is running. `name` is unique within a benchmark."""

    name: str
    kind: PeerKind
    program: str = ""
    url: str = ""


class PeerModels(NamedTuple):
    target: Path
    # The name of the draft model, if there is one. Each setting picks its quantisation.
    draft_model: str | None


def identify_all(texts: Sequence[str]) -> list[Peer]:
    """Takes the values of --peer. A second peer of one kind gets a number after its name."""
    peers: list[Peer] = []
    for text in dict.fromkeys(texts):
        found = _identify(text)
        earlier = sum(other.kind == found.kind for other in peers)
        peers.append(found._replace(name=f"{found.name} {earlier + 1}") if earlier else found)
    return peers


def _identify(text: str) -> Peer:
    """Raises an error unless `text` is the URL of a running llama-server, or the path of a program."""
    if text.startswith(("http://", "https://")):
        if not is_healthy(text):
            raise EdgespecError(f"no llama-server answers at {text}; start it, or give the program's path")
        return Peer(LLAMA_SERVER.name, LLAMA_SERVER, url=text)
    if not (Path(text).is_file() and os.access(text, os.X_OK)):
        raise UsageError(f"the peer {text} is not a program; give the path of llama-server, or its http:// address")
    program = str(Path(text).absolute())
    # Both projects call their program llama-server, but only one of them has this flag.
    usage = subprocess.run([program, "--help"], stdin=subprocess.DEVNULL, capture_output=True).stdout
    kind = IK_LLAMA if IK_LLAMA.flags.encode() in usage else LLAMA_SERVER
    return Peer(kind.name, kind, program=program)


@contextmanager
def serving(
    peer: Peer, models: PeerModels, setting: Setting, *, cores: Sequence[int], cache_tokens: int, slots: int = 1
) -> Iterator[ServerProcess]:
    """Runs the peer on a free port, with the flags of `setting` and as many threads as the daemon would have."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [peer.program, "--model", str(models.target.absolute()), "--host", "127.0.0.1", "--port", str(port)]
    command += f"--threads {threads_for(cores)} --ctx-size {cache_tokens} --parallel {slots} --cache-ram 0".split()
    command += f"{peer.kind.flags} {setting.flags}".split()
    if setting.draft_quant:
        assert models.draft_model
        command += ["--model-draft", str(pull(models.draft_model, setting.draft_quant).absolute())]
    url = f"http://127.0.0.1:{port}"
    deadline = time.monotonic() + _START_TIMEOUT_S
    # ik_llama.cpp writes a log file into its working directory.
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile() as log,
        child(command, cores, log, log, folder) as process,
    ):
        while not is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise EdgespecError(
                    f"{peer.program} did not start ({_last_line(log)}); "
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
