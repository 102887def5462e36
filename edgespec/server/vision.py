"""Loads the projector that lets the target take images."""

from typing import NamedTuple

from edgespec.core.errors import EdgespecError, UsageError
from edgespec.hub.projectors import pull_projector
from edgespec.models.image_encoder import SlicedEncoder
from edgespec.models.llamacpp.llama import Llama
from edgespec.server.image_store import ImageStore

# The projectors of these architectures cannot run (see `Projector`), so theirs are not downloaded unasked. One
# that the operator names is opened all the same, and `Projector` then refuses it with the exact reason.
_UNSUPPORTED_FAMILIES = ("gemma3", "gemma4", "glm4", "qwen2vl", "qwen3vl", "qwen35")


class VisionSettings(NamedTuple):
    # A file, or a repository that has one.
    projector: str
    max_tokens: int
    # Whether the operator asked for it. If not, the daemon serves text alone when it cannot be used.
    is_required: bool


class Vision(NamedTuple):
    store: ImageStore
    encoder: SlicedEncoder
    max_pixels: int


def try_vision(
    settings: VisionSettings | None, llama: Llama, threads: int, *, on_gpu: bool
) -> tuple[Vision | None, list[str]]:
    """Also returns what to tell the operator."""
    if not settings:
        return None, []
    try:
        return _load(settings, llama, threads, on_gpu=on_gpu)
    except EdgespecError as error:
        if settings.is_required:
            raise
        return None, [f"the model takes no images: {error}"]


def why_no_images(llama: Llama, *, has_named_projector: bool = False) -> str:
    """Returns why the model's family can take no images, or "" if it may."""
    architecture = llama.metadata("general.architecture") or ""
    if architecture.startswith(_UNSUPPORTED_FAMILIES) and not has_named_projector:
        return f"edgespec cannot run a projector of the family {architecture}"
    if llama.max_rollback_tokens is not None:
        return f"the family {architecture} keeps a recurrent state"
    return ""


def _load(settings: VisionSettings, llama: Llama, threads: int, *, on_gpu: bool) -> tuple[Vision, list[str]]:
    if reason := why_no_images(llama, has_named_projector=settings.is_required):
        raise UsageError(f"{reason}; for images, pick SmolVLM")

    # These need Pillow and llama.cpp's mtmd, which a daemon for text does without.
    import edgespec.images.photos  # noqa: F401
    from edgespec.models.llamacpp.projector import Projector

    path = pull_projector(settings.projector)
    projector = Projector(path, llama, threads=threads, max_tokens=settings.max_tokens, on_gpu=on_gpu)
    vision = Vision(ImageStore(projector.layout, projector.max_pixels), SlicedEncoder(projector), projector.max_pixels)
    photo_tokens = len(projector.layout(1024, 768).tokens)
    return vision, [
        f"takes images, with a projector of the family {projector.family}: a photo is {photo_tokens} tokens"
    ]
