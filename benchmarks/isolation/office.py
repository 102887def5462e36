"""A real daemon with TLS and tokens, whose target gives NaN logits after one word."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import gguf
import numpy as np

from benchmarks.isolation.users import User
from edgespec.bench.machine import anonymous_memory_bytes, cores
from edgespec.bench.processes import EDGESPEC, ServerProcess, listening
from edgespec.credentials.folder import Credentials
from edgespec.hub.pull import TARGET_QUANT, pull

POISON = " penguin"
# How a byte-level vocabulary spells it.
_POISON_PIECE = "Ġpenguin"


class Office:
    def __init__(self, daemon: ServerProcess, credentials: Credentials) -> None:
        self.credentials = credentials
        self._pid = daemon.pid
        self._addresses = {"gRPC": daemon.address, "HTTP": daemon.http_url.removeprefix("https://")}
        self._user_numbers = count()

    @property
    def memory_mb(self) -> float:
        return anonymous_memory_bytes(self._pid) / 1e6

    def new_user(self, kind: type[User], name: str = "") -> User:
        token = self.credentials.issue(name or f"user{next(self._user_numbers)}")
        return kind(self._addresses[kind.transport], token, self.credentials.authority)


@contextmanager
def open_office(target: str, threads: int) -> Iterator[Office]:
    """The daemon may use every core, as it does for an operator."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "poisoned.gguf")
        _write_poisoned_copy(pull(target, TARGET_QUANT), model)
        credentials = Credentials(Path(folder, "credentials"))
        command = [*EDGESPEC, "serve", f"--target={model}", f"--threads={threads}", "--log-level=warning", "--drain=0s"]
        command += ["--listen=127.0.0.1:0", "--http=127.0.0.1:0", f"--credentials={credentials.folder}"]
        with tempfile.TemporaryFile() as log:
            try:
                with listening(command, cores(), log) as daemon:
                    yield Office(daemon, credentials)
            finally:
                # Every NaN is logged. Anything else that the daemon has said is worth reading.
                log.seek(0)
                sys.stderr.buffer.writelines(line for line in log if b"not finite" not in line)


def _write_poisoned_copy(source: Path, destination: Path) -> None:
    """Makes the scales in the embedding of POISON NaN. If the output head shared that tensor, it gets a clean copy."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(destination, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])

    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    embeddings, embedding_type = tensors["token_embd.weight"]
    tensors.setdefault("output.weight", (embeddings, embedding_type))
    poisoned = np.array(embeddings)
    token = reader.fields["tokenizer.ggml.tokens"].contents().index(_POISON_PIECE)
    # Wherever the format keeps its scales, all ones is a NaN.
    poisoned[token].view(np.uint8)[:] = 0xFF
    tensors["token_embd.weight"] = (poisoned, embedding_type)
    for name, (data, tensor_type) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=tensor_type)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
