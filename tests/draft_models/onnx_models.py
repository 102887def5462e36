"""Tiny models for the exporter, and graphs with the inputs and outputs that other exporters give theirs."""

import json

import numpy as np
import onnx

from edgespec.draft_models.onnx.export import export
from tests.hub.mock_hub import encoded, tiny_model


def save(model, folder):
    for name, data in encoded(model).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def exported(model, folder, precision="int8"):
    return export(save(model, folder / "source"), "owner/tiny", precision, folder / precision)


def tiny_qwen(generation, **changes):
    model = tiny_model(architectures=[f"Qwen{generation}ForCausalLM"], **changes)
    weights = model["model.safetensors"]
    rng = np.random.default_rng(2)
    for name in [name for name in weights if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]:
        if generation == 2:
            weights[name.replace("weight", "bias")] = rng.integers(-64, 64, len(weights[name])) / 64
        elif "v_proj" not in name:
            weights[name.replace("proj", "norm")] = rng.integers(16, 112, changes["head_dim"]) / 64
    return model


_COMMON = """
    tokens = Cast<to = 6>(input_ids)
    zero = Constant<value = int32 {0}>()
    one = Constant<value = int32 {1}>()
    rows = Shape<start = 1>(input_ids)
    seen = Shape<start = 1>(attention_mask)
    ones = Constant<value = int64[2] {1, 1}>()
    mask_shape = Concat<axis = 0>(ones, rows, seen)
    mask = ConstantOfShape(mask_shape)
    row_count = Squeeze(rows)
    last = Cast<to = 6>(row_count)
    wanted = Range(zero, last, one)
"""
# The position of each row follows from the length of the mask.
_GENAI = """
    before = Sub(seen, rows)
    start = Cast<to = 6>(before)
    offsets = Add(wanted, start)
    positions = Reshape(offsets, shape)
"""


def ready_files(folder, layout):
    """Rewrites the export in `folder` as the files that another exporter would make.

    "genai" fills a cache in place and leaves its head size open. "optimum" takes positions, appends to a copy of its
    cache, and sits in a subfolder.
    """
    model = onnx.load(folder / "tree.onnx")
    graph = model.graph
    genai = layout == "genai"
    _, kv_heads, _, head_size = (each.dim_value for each in graph.input[3].type.tensor_type.shape.dim)
    ids = ["input_ids", "attention_mask", *([] if genai else ["position_ids"])]
    inputs = [f"int64[batch, {name}_length] {name}" for name in ids]
    body = _COMMON + ("shape = Shape(input_ids)" + _GENAI if genai else "positions = Cast<to = 6>(position_ids)\n")
    body += "axis = Constant<value = int64[1] {2}>() none = Constant<value = int64[1] {0}>()"
    body += "pads = Concat<axis = 0>(none, rows)"
    names = {}
    for index in range(len(graph.output) - 1):
        name = f"{index // 2}.{'value' if index % 2 else 'key'}"
        inputs.append(f'float[batch, {kv_heads}, past, {"size" if genai else head_size}] "past_key_values.{name}"')
        names[f"present.{index}"] = graph.output[index].name = f"present.{name}"
        if genai:
            names[f"past.{index}"] = f"past_key_values.{name}"
        else:
            body += f'"past.{index}" = Pad("past_key_values.{name}", pads, , axis)'
    front = onnx.parser.parse_graph(f"front ({', '.join(inputs)}) => () {{ {body} }}")
    for node in graph.node:
        for ends in (node.input, node.output):
            ends[:] = [names.get(name, name) for name in ends]
    whole = onnx.helper.make_graph([*front.node, *graph.node], "ready", front.input, graph.output, graph.initializer)
    model.graph.CopyFrom(whole)
    files = {"tokenizer.json": (folder / "tokenizer.json").read_bytes()}
    if not genai:
        return files | {
            "config.json": (folder / "config.json").read_bytes(),
            "onnx/model.onnx": model.SerializeToString(),
        }
    context = json.loads((folder / "config.json").read_text())["max_position_embeddings"]
    settings = {"model": {"context_length": context, "decoder": {"head_size": head_size}}}
    return files | {"genai_config.json": json.dumps(settings).encode(), "model.onnx": model.SerializeToString()}
