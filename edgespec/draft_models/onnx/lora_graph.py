"""Rewrites one of edgespec's ONNX graphs so that it takes a LoRA adapter as inputs.

It needs only the graph, so it works on any export in the cache, and the new graph shares that export's weights.
"""

from pathlib import Path

from edgespec.core.errors import needs_extra
from edgespec.draft_models.onnx.layout import LORA_RANK, lora_input_names
from edgespec.draft_models.onnx.runtime import DAMAGED_ADVICE, as_usage_error

with needs_extra("onnx"):
    import onnx
    from onnx import NodeProto, TensorProto, ValueInfoProto, helper


def write_lora_graph(source: Path, out: Path) -> Path:
    """Gives every projection in the layers of `source` two more inputs, which are its factors. Returns `out`."""
    with as_usage_error(f"cannot load {source}", DAMAGED_ADVICE):
        model = onnx.load(source, load_external_data=False)
        graph = model.graph
        # The factors have the type of the KV cache, which is float16 for an NPU. Both are copied to it in every pass.
        element_type = {tensor.name: tensor for tensor in graph.input}["past.0"].type.tensor_type.elem_type
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if node.op_type == "MatMulNBits" and node.input[1].startswith("model.layers."):
            factors = _factor_inputs(node, element_type)
            graph.input.extend(factors)
            nodes += _add_low_rank_term(node, factors)
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    out.write_bytes(model.SerializeToString())
    return out


def _factor_inputs(projection: NodeProto, element_type: int) -> list[ValueInfoProto]:
    a, b = lora_input_names(projection.input[1].removesuffix(".weight"))
    return [
        helper.make_tensor_value_info(a, element_type, [helper.get_node_attr_value(projection, "K"), LORA_RANK]),
        helper.make_tensor_value_info(b, element_type, [LORA_RANK, helper.get_node_attr_value(projection, "N")]),
    ]


def _add_low_rank_term(projection: NodeProto, factors: list[ValueInfoProto]) -> list[NodeProto]:
    """Returns the nodes that add `input @ a @ b` to the projection's result. They take over its output's name."""
    nodes = []
    term = projection.input[0]
    for factor in factors:
        as_float = f"{factor.name}.float"
        product = f"{factor.name}.product"
        nodes.append(helper.make_node("Cast", [factor.name], [as_float], as_float, to=TensorProto.FLOAT))
        nodes.append(helper.make_node("MatMul", [term, as_float], [product], product))
        term = product
    result = projection.output[0]
    projection.output[0] = f"{result}.base"
    nodes.append(helper.make_node("Add", [projection.output[0], term], [result], f"{result}.sum"))
    return nodes
