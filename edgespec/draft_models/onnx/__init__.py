"""Drafters on ONNX Runtime's CPU provider, and the exporter that also serves QNN."""

from edgespec.core.messages import HORIZON
from edgespec.draft_models.backend import Backend
from edgespec.draft_models.onnx.chain import ChainDecoder
from edgespec.draft_models.onnx.find import find_graph
from edgespec.draft_models.onnx.masked import GrowingDecoder
from edgespec.draft_models.onnx.runtime import open_session, session_options
from edgespec.draft_models.onnx.settings import OnnxConfig
from edgespec.models.decoder import Decoder
from edgespec.models.drafter import TREE_CELLS, DecoderDrafter


def load(name: str, context: int, threads: int) -> Backend:
    path = find_graph(name)
    settings = OnnxConfig(path)
    session = open_session(path, session_options(threads))
    context = min(context, settings.context)
    decoder: Decoder
    if trees := any(each.name == "wanted" for each in session.get_inputs()):
        decoder = GrowingDecoder(session, context + TREE_CELLS)
    else:
        decoder = ChainDecoder(session, path, context + HORIZON, settings.head_size)
    vocabulary, padding = settings.vocabulary(decoder.vocabulary_size)
    # A session cannot be closed. It goes with its last reference.
    return Backend(DecoderDrafter(decoder, context, padding), vocabulary, "ONNX Runtime, CPU", lambda: None, trees)
