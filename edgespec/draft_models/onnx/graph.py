"""A decoder as an ONNX graph. Rows bring their positions and a mask, so they may form a tree.

Input `tokens` and `positions` are [1, rows], and `mask` is added to the attention scores. A cache tensor, `past.N`, is
[1, key-value heads, cells, head size]: keys for even N and values for odd N, layer by layer.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from edgespec.hub.checkpoint import EMBEDDING, HEAD, ModelConfig

BLOCK = 32
_HALF, _FLOAT, _INT = TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.INT32


def growing_graph(network: ModelConfig, weights: Mapping[str, TensorProto]) -> ModelProto:
    """For the CPU. Any number of rows go after the cells in use, and `present.N` is bound to the memory of `past.N`.

    `mask` is [1, 1, rows, cells in use + rows], and `logits` has the rows that `wanted` lists.
    """
    graph = _Graph(network, weights, "rows", "used")
    used = graph.op("Cast", graph.op("Shape", "mask", start=3), to=_INT)
    lengths = graph.op("Sub", used, graph.constant([1], np.int32)), graph.op("Squeeze", used)
    for layer in range(network.layers):
        cache = 1, network.kv_heads, "cells", network.head_size
        past = [graph.input(f"past.{2 * layer + part}", _FLOAT, cache) for part in (0, 1)]
        present = [graph.output(f"present.{2 * layer + part}", _FLOAT, cache) for part in (0, 1)]
        mixed = graph.op(
            "com.microsoft.GroupQueryAttention",
            *(*graph.project(layer), *past, *lengths, "", "", "", "mask"),
            outputs=[f"mixed.{layer}", *present],
            num_heads=network.heads,
            kv_num_heads=network.kv_heads,
        )
        graph.finish(layer, mixed)
    graph.state = graph.op("Gather", graph.state, graph.input("wanted", _INT, ["outputs"]), axis=1)
    graph.head("outputs")
    return graph.model()


def static_graph(
    network: ModelConfig, weights: Mapping[str, TensorProto], rows: int, cells: int, *, logits: bool
) -> ModelProto:
    """For an NPU. `present.N` holds only the new rows, and `mask` is [1, 1, rows, cells + rows]."""
    graph, size = _Graph(network, weights, rows, cells + rows), network.head_size

    def by_head(name: str, heads: int) -> str:
        return graph.op("Transpose", graph.reshape(name, 1, rows, heads, size), perm=[0, 2, 1, 3])

    def with_past(name: str, index: int) -> str:
        past = graph.input(f"past.{index}", _HALF, [1, network.kv_heads, cells, size])
        present = graph.output(f"present.{index}", _HALF, [1, network.kv_heads, rows, size])
        graph.op("Cast", new := by_head(name, network.kv_heads), outputs=[present], to=_HALF)
        return graph.op("Concat", graph.op("Cast", past, to=_FLOAT), new, axis=2)

    for layer in range(network.layers):
        queries, keys, values = graph.project(layer)
        keys, values = with_past(keys, 2 * layer), with_past(values, 2 * layer + 1)
        # Scaling comes first, to stay within float16. The heads that share keys are stacked as rows.
        queries = graph.op("Mul", queries, graph.constant(1 / math.sqrt(size), np.float32))
        queries = graph.reshape(by_head(queries, network.heads), 1, network.kv_heads, -1, size)
        scores = graph.op("MatMul", queries, graph.op("Transpose", keys, perm=[0, 1, 3, 2]))
        shares = graph.op("Softmax", graph.op("Add", graph.reshape(scores, 1, network.heads, rows, -1), "mask"))
        mixed = graph.op("MatMul", graph.reshape(shares, 1, network.kv_heads, -1, cells + rows), values)
        mixed = graph.op("Transpose", graph.reshape(mixed, 1, network.heads, rows, size), perm=[0, 2, 1, 3])
        graph.finish(layer, graph.reshape(mixed, 1, rows, -1))
    if logits:
        graph.head(rows)
    return graph.model()


class _Graph:
    """Everything but attention. `state` names the residual stream, [1, rows, width]."""

    def __init__(
        self, network: ModelConfig, weights: Mapping[str, TensorProto], rows: int | str, seen: int | str
    ) -> None:
        self._network, self._tensors = network, dict(weights)
        self._nodes: list[NodeProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        tokens, positions = self.input("tokens", _INT, [1, rows]), self.input("positions", _INT, [1, rows])
        self.input("mask", _FLOAT, [1, 1, rows, seen])
        self._rotation = [self.op("Gather", table, positions) for table in ("cos", "sin")]
        # QNN gathers bytes only between these two. Both providers fold them away.
        middle = self.constant(1, np.float32), self.constant(128, np.uint8)
        codes = self.op("Gather", self.op("DequantizeLinear", self._view(EMBEDDING, network.width), *middle), tokens)
        codes = self.op("DequantizeLinear", self.op("QuantizeLinear", codes, *middle), *middle)
        codes = self.reshape(codes, 1, -1, network.width // BLOCK, BLOCK)
        scales = self.op("Gather", self._view(f"{EMBEDDING}.scales", network.width // BLOCK), tokens)
        scales = self.reshape(scales, 1, -1, network.width // BLOCK, 1)
        self.state = self.reshape(self.op("Mul", codes, scales), 1, -1, network.width)

    def project(self, layer: int) -> tuple[str, str, str]:
        """Queries, keys and values, each [1, rows, its heads * head size]."""
        network, name = self._network, f"model.layers.{layer}.self_attn"
        normed = self._norm(self.state, f"model.layers.{layer}.input_layernorm")

        def rotated(part: str, heads: int) -> str:
            rows = self._linear(normed, f"{name}.{part}_proj")
            if f"{name}.{part}_norm.weight" in self._tensors:
                rows = self._norm(self.reshape(rows, 1, -1, network.head_size), f"{name}.{part}_norm")
                rows = self.reshape(rows, 1, -1, heads * network.head_size)
            return self.op("RotaryEmbedding", rows, *self._rotation, num_heads=heads)

        return rotated("q", network.heads), rotated("k", network.kv_heads), self._linear(normed, f"{name}.v_proj")

    def finish(self, layer: int, mixed: str) -> None:
        name = f"model.layers.{layer}"
        state = self.op("Add", self.state, self._linear(mixed, f"{name}.self_attn.o_proj"))
        normed = self._norm(state, f"{name}.post_attention_layernorm")
        gate, up = (self._linear(normed, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        hidden = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        self.state = self.op("Add", state, self._linear(hidden, f"{name}.mlp.down_proj"))

    def head(self, rows: int | str) -> None:
        name = (EMBEDDING if self._network.tied else HEAD).removesuffix(".weight")
        self._linear(self._norm(self.state, "model.norm"), name)
        self._nodes[-1].output[0] = self.output("logits", _FLOAT, [1, rows, self._network.vocabulary_size])

    def model(self) -> ModelProto:
        """Leaves out what no output needs."""
        needed, nodes = {output.name for output in self._outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        tensors = [tensor for name, tensor in self._tensors.items() if name in needed]
        graph = helper.make_graph(nodes[::-1], "edgespec", self._inputs, self._outputs, tensors)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11, producer_name="edgespec")

    def op(self, kind: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        domain, _, kind = kind.rpartition(".")
        name = f"{kind}.{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, outputs or [name], name, domain=domain, **attributes))
        return outputs[0] if outputs else name

    def input(self, name: str, kind: int, shape: Sequence[int | str]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, kind: int, shape: Sequence[int | str]) -> str:
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value: float | Sequence[int], dtype: type) -> str:
        name = f"constant.{len(self._tensors)}"
        self._tensors[name] = numpy_helper.from_array(np.array(value, dtype), name)
        return name

    def reshape(self, name: str, *shape: int) -> str:
        return self.op("Reshape", name, self.constant(shape, np.int64))

    def _view(self, name: str, width: int) -> str:
        """The same bytes as a matrix. The runtime repacks a tied head, and can then let go of the original."""
        view = self._tensors[f"{name}.rows"] = TensorProto()
        view.CopyFrom(self._tensors[name])
        view.name, view.dims[:] = f"{name}.rows", [view.dims[0], width]
        return view.name

    def _norm(self, rows: str, name: str) -> str:
        return self.op("RMSNormalization", rows, f"{name}.weight", epsilon=self._network.norm_epsilon)

    def _linear(self, rows: str, name: str) -> str:
        outputs, blocks, block_bytes = self._tensors[f"{name}.weight"].dims
        rows = self.op(
            "com.microsoft.MatMulNBits",
            *(rows, f"{name}.weight", f"{name}.weight.scales"),
            K=blocks * BLOCK,
            N=outputs,
            bits=8 * block_bytes // BLOCK,
            block_size=BLOCK,
            accuracy_level=4,  # The CPU rounds activations to int8, as llama.cpp does.
        )
        return self.op("Add", rows, f"{name}.bias") if f"{name}.bias" in self._tensors else rows
