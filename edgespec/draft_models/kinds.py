"""The table of every kind of draft model, which the loader, `--help`, `pull` and `doctor` all read.

It names modules and functions in strings. So reading it imports no runtime, and each runtime can be optional.
"""

from typing import NamedTuple

from edgespec.hub.links import is_hub_link


class Kind(NamedTuple):
    # A model is of this kind if its name starts with one of these.
    prefixes: tuple[str, ...]
    # The module of this package that has `load(name, context, threads, loras) -> Backend`.
    module: str
    # How `--help` writes such a name, and what `doctor` calls such models.
    usage: str
    title: str
    # The package that runs the model on this machine, and edgespec's extra that installs it.
    package: str | None = None
    extra: str | None = None
    # For `pull`, the `MODULE:FUNCTION` that takes a model's name, fetches or exports it, and returns its path.
    fetch: str | None = None

    def model_name(self, name: str) -> str:
        """Strips a prefix that is the module's own name. Any other, such as a URL's scheme, is part of the name."""
        return name.removeprefix(f"{self.module}:")


GGUF = Kind(
    prefixes=(),
    module="llamacpp",
    usage="MODEL",
    title="GGUF models",
    package="llama_cpp",
    extra="llama",
)
ONNX = Kind(
    prefixes=("onnx:",),
    module="onnx",
    usage="onnx:MODEL[:int8|int4]",
    title="onnx: drafters",
    package="onnxruntime",
    extra="onnx",
    fetch="edgespec.draft_models.onnx.find:find_graph",
)
QNN = Kind(
    prefixes=("qnn:",),
    module="qnn",
    usage="qnn:MODEL[:int8|int4]",
    title="qnn: drafters",
    package="onnxruntime_qnn",
    extra="qnn",
    fetch="edgespec.draft_models.onnx.find:find_static",
)
LLAMA_SERVER = Kind(
    prefixes=("http:", "https:"),
    module="llama_server",
    usage="a llama-server's URL",
    title="llama-server drafters",
)
KINDS = (GGUF, ONNX, QNN, LLAMA_SERVER)


def kind_of(name: str) -> Kind:
    """A Hugging Face address, or a name with none of the prefixes, is a GGUF file, or a repository that has one."""
    if is_hub_link(name):
        return GGUF
    return next((kind for kind in KINDS if name.startswith(kind.prefixes)), GGUF)
