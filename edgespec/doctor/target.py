"""Loads a target model, and says what the daemon would give it: exactness, a drafter, tools and images."""

from contextlib import closing
from pathlib import Path

from edgespec.core.errors import needs_extra
from edgespec.doctor.checklist import Checklist
from edgespec.hub import known_pairs
from edgespec.hub.projectors import has_projector
from edgespec.hub.pull import TARGET_QUANT, pull
from edgespec.hub.split import parts

with needs_extra("llama"):
    from edgespec.chat.template import ChatTemplate
    from edgespec.models.llamacpp.llama import Llama, read_shape
    from edgespec.models.llamacpp.mtp_head import has_mtp_head
    from edgespec.models.llamacpp.tokenizer import read_tokenizer
    from edgespec.server.vision import why_no_images


def check_target(checklist: Checklist, name: str) -> None:
    path = pull(name, TARGET_QUANT)
    with closing(Llama(path, cache_tokens=256, sequences=1, batch_rows=8, threads=1)) as llama:
        checklist.ok("target", f"{llama.metadata('general.architecture')}; on the CPU, {llama.runs_on}")
        if llama.exact:
            checklist.ok("exact", "token for token")
        elif llama.is_recurrent:
            checklist.note("exact", "in distribution only, since the model keeps a recurrent state")
        else:
            checklist.note("exact", "in distribution only; docs/reference/kernel.md says what is covered")
        _check_drafter(checklist, path, llama)
        _check_template(checklist, llama)
        _check_images(checklist, name, llama)
    checklist.next_step(f"edgespec serve --target {name}")


def _check_drafter(checklist: Checklist, path: Path, llama: Llama) -> None:
    shape = read_shape(path)
    if llama.max_rollback_tokens == 0:
        checklist.note("drafter", "none, since the model cannot roll a draft back")
    elif has_mtp_head(shape, parts(path)):
        checklist.ok("drafter", "its own multi-token-prediction head, and prompt lookup")
    elif known := known_pairs.recommend(shape.architecture, llama.vocabulary_size, shape.parameters):
        checklist.ok("drafter", f"{known}, and prompt lookup")
    else:
        checklist.note("drafter", "prompt lookup; --drafter takes a much smaller model too, of any family")


def _check_template(checklist: Checklist, llama: Llama) -> None:
    template = ChatTemplate(read_tokenizer(llama))
    if llama.metadata("tokenizer.chat_template"):
        tools = "tools by a generic prompt" if template.has_generic_tools else "tools"
        thinking = "thinking" if template.vocabulary.output_format.thinking else "no thinking"
        checklist.ok("template", f"{tools}, {thinking}")
    else:
        checklist.note("template", "none, so it cannot chat; serve it with --chat-template FILE")


def _check_images(checklist: Checklist, name: str, llama: Llama) -> None:
    if reason := why_no_images(llama):
        checklist.note("images", f"none: {reason}")
    elif has_projector(name):
        checklist.ok("images", "yes, with the projector of its repository")
    else:
        checklist.note("images", "none; if this is a vision model, serve it with --mmproj FILE")
