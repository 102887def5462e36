"""Draft models on ONNX Runtime's CPU provider, and the exporter, whose graphs QNN uses too.

`find.py` turns a name into a graph. edgespec's own exports (`export.py`, `graph.py`) take an attention mask, so they
can draft trees (`masked.py`). Graphs from other exporters can draft only chains (`chain.py`). An export can also
take a LoRA adapter as inputs (`lora_graph.py`, `loras.py`).
"""

from collections.abc import Mapping
from pathlib import Path

from edgespec.core.messages import HORIZON
from edgespec.draft_models.backend import Backend
from edgespec.draft_models.onnx.chain import ChainDecoder
from edgespec.draft_models.onnx.config import OnnxConfig
from edgespec.draft_models.onnx.find import find_graph, find_lora_graph
from edgespec.draft_models.onnx.masked import GrowingDecoder
from edgespec.draft_models.onnx.runtime import open_session, session_options
from edgespec.models.decoder import Decoder
from edgespec.models.drafter import TREE_CACHE_TOKENS, DecoderDrafter


def load(name: str, context: int, threads: int, loras: Mapping[str, Path] = {}) -> Backend:
    path = find_graph(name)
    config = OnnxConfig(path)
    session = open_session(find_lora_graph(path) if loras else path, session_options(threads))
    context = min(context, config.context)
    # Only edgespec's own graphs have an input of this name.
    is_tree_graph = any(graph_input.name == "wanted" for graph_input in session.get_inputs())
    decoder: Decoder
    if is_tree_graph:
        decoder = GrowingDecoder(session, context + TREE_CACHE_TOKENS, loras)
    else:
        decoder = ChainDecoder(session, path, context + HORIZON, config.head_size)
    vocabulary, padding, start = config.read_tokens(decoder.vocabulary_size)
    drafter = DecoderDrafter(decoder, context, padding, loras=loras)
    # A session has no close method. It is freed with its last reference.
    return Backend(drafter, vocabulary, "ONNX Runtime, CPU", close=lambda: None, trees=is_tree_graph, start=start)
