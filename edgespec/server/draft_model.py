"""Loads the draft model that the daemon runs itself, and measures its cost curve."""

from contextlib import ExitStack
from pathlib import Path

from edgespec.chat.vocabulary import disagreement
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.interfaces import ServerDrafter, TimedDrafter
from edgespec.draft_models.llamacpp import open_draft_model
from edgespec.draft_models.mapping import MappedServerDrafter, Room, TokenMap
from edgespec.hub.pull import SERVER_DRAFTER_QUANT, pull
from edgespec.models.drafter import BATCH_ROWS, DecoderServerDrafter
from edgespec.models.llamacpp import gpu
from edgespec.models.llamacpp.llama import read_shape
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from edgespec.models.timing import measure_pruned_curve
from edgespec.server import cache_size
from edgespec.server.startup import LoadedTarget, TargetSettings, describe_curve
from edgespec.verifier.draft_passes import CACHE_TOKENS, SEQUENCES, SLOTS

_ALL_LAYERS = 9999
# A draft model with another vocabulary may need more tokens than the target for the same text, so its windows and paths
# are cut to fit the KV cache. A sequence holds its path together with up to 9 of the window's last tokens.
_MAPPED_PATH_TOKENS = 24
MAPPED_ROOM = Room((CACHE_TOKENS - SEQUENCES * (_MAPPED_PATH_TOKENS + 9)) // SLOTS, _MAPPED_PATH_TOKENS)
# This allows for the buffers of a forward pass, and leaves some memory for requests.
_MEMORY_MARGIN = 1.5
LOOKUP_ALONE = "the server drafts by prompt lookup alone"


def try_draft_model(name: str, target: LoadedTarget, settings: TargetSettings) -> tuple[TimedDrafter | None, str]:
    """Returns the draft model, or None if the daemon must serve without it, and a line that tells the operator so."""
    if not name:
        return None, f"{LOOKUP_ALONE}; name a draft model with --drafter to gain more"
    if target.llama.max_rollback_tokens == 0:
        return None, "the server does not draft, since the target cannot roll a draft back"
    try:
        model = _load(name, target, settings)
    except (EdgespecError, OSError) as error:
        return None, f"{LOOKUP_ALONE}, since it cannot use {name}: {error}"
    mapped = " (mapped from another vocabulary)" if isinstance(model.model, MappedServerDrafter) else ""
    return model, f"the server drafts with {name}{mapped}, whose pass of {describe_curve(model.curve)}"


def _load(name: str, target: LoadedTarget, settings: TargetSettings) -> TimedDrafter:
    path = pull(name, SERVER_DRAFTER_QUANT)
    _check_memory(path, on_gpu=target.is_on_gpu)
    gpu_layers = _ALL_LAYERS if target.is_on_gpu else 0
    llama = open_draft_model(
        path, CACHE_TOKENS, SEQUENCES, settings.threads, kernel=settings.kernel, gpu_layers=gpu_layers
    )
    with ExitStack() as on_error:
        on_error.callback(llama.close)
        tokenizer = read_tokenizer(llama)
        curve = measure_pruned_curve(llama, BATCH_ROWS, CACHE_TOKENS)
        on_error.pop_all()
    drafter: ServerDrafter = DecoderServerDrafter(llama, SLOTS, SEQUENCES, tokenizer.padding)
    target_pieces = target.template.vocabulary.ordinary
    if disagreement(tokenizer.vocabulary.ordinary, target_pieces):
        token_map = TokenMap(tokenizer.vocabulary.pieces, tokenizer.start, target_pieces)
        drafter = MappedServerDrafter(drafter, token_map, MAPPED_ROOM)
    return TimedDrafter(drafter, curve)


def _check_memory(path: Path, *, on_gpu: bool) -> None:
    """The target's KV cache has been sized already. To run out of memory now would get the whole daemon killed."""
    shape = read_shape(path)
    # The shape's figure is for a cache of 16 bits, and this one has 8.
    needed = shape.size_bytes + CACHE_TOKENS * shape.token_bytes // 2 + SEQUENCES * shape.state_bytes
    free = gpu.spare_bytes(gpu.gpus()) if on_gpu else cache_size.free_bytes()
    if _MEMORY_MARGIN * needed > free:
        raise UsageError(
            f"it needs {_MEMORY_MARGIN * needed / 1e6:.0f} MB, and {free / 1e6:.0f} MB are free; "
            "pick a smaller one, lower --cache-tokens, or pass --server-drafting off"
        )
