"""Loads the draft model that the daemon runs itself, and measures its cost curve."""

from edgespec.chat.vocabulary import disagreement
from edgespec.core.errors import EdgespecError, UsageError
from edgespec.core.interfaces import TimedDrafter
from edgespec.draft_models.llamacpp import open_draft_model
from edgespec.hub.pull import SERVER_DRAFTER_QUANT, pull
from edgespec.models.drafter import BATCH_ROWS, DecoderServerDrafter
from edgespec.models.llamacpp.tokenizer import read_tokenizer
from edgespec.models.timing import measure_curve
from edgespec.server.startup import LoadedTarget, TargetSettings, describe_curve
from edgespec.verifier.draft_passes import CACHE_TOKENS, SEQUENCES, SLOTS

# Passes are timed after this text, so that they compute only the part of the vocabulary that is never pruned.
_COMMON_TOKENS = (0,) * 16
_ALL_LAYERS = 9999
_LOOKUP_ALONE = "the server drafts by prompt lookup alone"


def try_draft_model(name: str, target: LoadedTarget, settings: TargetSettings) -> tuple[TimedDrafter | None, str]:
    """Returns the draft model, or None if the daemon must serve without it, and a line that tells the operator so."""
    if not name:
        return None, f"{_LOOKUP_ALONE}; name a draft model with --drafter to gain more"
    if target.llama.max_rollback_tokens == 0:
        return None, "the server does not draft, since the target cannot roll a draft back"
    try:
        model = _load(name, target, settings)
    except (EdgespecError, OSError) as error:
        return None, f"{_LOOKUP_ALONE}, since it cannot use {name}: {error}"
    return model, f"the server drafts with {name}, whose pass of {describe_curve(model.curve)}"


def _load(name: str, target: LoadedTarget, settings: TargetSettings) -> TimedDrafter:
    llama = open_draft_model(
        pull(name, SERVER_DRAFTER_QUANT),
        CACHE_TOKENS,
        SEQUENCES,
        settings.threads,
        kernel=settings.kernel,
        gpu_layers=_ALL_LAYERS if target.is_on_gpu else 0,
    )
    tokenizer = read_tokenizer(llama)
    if problem := disagreement(tokenizer.vocabulary.ordinary, target.template.vocabulary.ordinary):
        llama.close()
        raise UsageError(f"{problem}; pick a drafter from the target's family")
    llama.prune_vocabulary(_COMMON_TOKENS)
    curve = measure_curve(llama, BATCH_ROWS, CACHE_TOKENS)
    return TimedDrafter(DecoderServerDrafter(llama, SLOTS, SEQUENCES, tokenizer.padding), curve)
