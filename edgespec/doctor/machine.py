"""The checks that need no server: the installed back ends, the kernel, GPUs and cached models."""

from importlib.metadata import version
from importlib.util import find_spec

from edgespec.config.store import cache_dir
from edgespec.doctor.checklist import Checklist
from edgespec.draft_models.kinds import KINDS, ONNX

# The suffixes of models in the cache, each with the prefix of such a model's name on the command line.
_NAME_PREFIXES = {".gguf": "", ".split": "", ".export": ONNX.prefixes[0]}


def check_machine(checklist: Checklist) -> None:
    _check_back_ends(checklist)
    if find_spec("llama_cpp"):
        _check_kernel_and_gpus(checklist)
    _list_cached_models(checklist)


def _check_back_ends(checklist: Checklist) -> None:
    for kind in KINDS:
        if kind.package is None:
            continue
        if find_spec(kind.package):
            checklist.ok("back end", f"{kind.package}, for {kind.title}")
        else:
            advice = f"for {kind.title}, install edgespec with its '{kind.extra}' extra"
            checklist.note("back end", f"no {kind.package}; {advice}")


def _check_kernel_and_gpus(checklist: Checklist) -> None:
    from edgespec.models.llamacpp import gpu, kernel, llama

    llama.quiet()
    binding = f"llama-cpp-python {version('llama-cpp-python')}"
    if loaded_kernel := kernel.load("auto"):
        checklist.ok("kernel", f"{loaded_kernel.name}, on {binding}")
    else:
        checklist.note("kernel", f"none, for the reason above, so GGUF models are slower, on {binding}")
    if gpus := gpu.gpus():
        checklist.ok("GPU", "; ".join(f"{card.name}, {card.free_bytes / 1e9:.1f} GB free" for card in gpus))
    else:
        checklist.note("GPU", gpu.install_advice() or "none")


def _list_cached_models(checklist: Checklist) -> None:
    folder = cache_dir() / "models"
    # A model is a file or a folder, at OWNER/REPOSITORY/QUANT.SUFFIX.
    models = [path for path in sorted(folder.glob("*/*/*")) if path.suffix in _NAME_PREFIXES]
    for model in models:
        size_bytes = sum(path.stat().st_size for path in (model, *model.rglob("*")) if path.is_file())
        repository = model.parent.relative_to(folder).as_posix()
        checklist.ok("model", f"{_NAME_PREFIXES[model.suffix]}{repository}:{model.stem}, {size_bytes / 1e9:.2f} GB")
    if not models:
        checklist.note("model", f"none in {folder}; the first command that needs one fetches it")
