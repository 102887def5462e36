"""Builds the ONNX graphs of a Llama or Qwen decoder. Rows come with their positions and a mask, so they can be a tree.

The inputs `tokens` and `positions` are [1, rows], and `mask` is added to the attention scores. Each KV cache tensor
`past.N` is [1, KV heads, cache tokens, head size]. Layer L has its keys in N = 2L, and its values in N = 2L + 1.

The names of inputs, outputs and dimensions are a stored format, because exports stay in the user's cache.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from edgespec.hub.checkpoint import EMBEDDING, HEAD, ModelConfig

# The weights that share one quantisation scale.
BLOCK = 32
_HALF = TensorProto.FLOAT16
_FLOAT = TensorProto.FLOAT
_INT = TensorProto.INT32


def growing_graph(config: ModelConfig, weights: Mapping[str, TensorProto]) -> ModelProto:
    """Builds the graph for the CPU, which takes any number of rows and appends them to the KV cache in place.

    The caller binds `present.N` to the memory of `past.N`. `mask` is [1, 1, rows, cached tokens + rows]. `logits` has
    only the rows whose indices are in the input `wanted`.
    """
    graph = _GraphBuilder(config, weights, rows="rows", kv_length="used")
    kv_length = graph.op("Cast", graph.op("Shape", "mask", start=3), to=_INT)
    seqlens_k = graph.op("Sub", kv_length, graph.constant([1], np.int32))
    total_sequence_length = graph.op("Squeeze", kv_length)
    cache_shape = (1, config.kv_heads, "cells", config.head_size)
    for layer in range(config.layers):
        indices = (2 * layer, 2 * layer + 1)
        past = [graph.input(f"past.{index}", _FLOAT, cache_shape) for index in indices]
        present = [graph.output(f"present.{index}", _FLOAT, cache_shape) for index in indices]
        attention = graph.op(
            "com.microsoft.GroupQueryAttention",
            *graph.project_qkv(layer),
            *past,
            seqlens_k,
            total_sequence_length,
            # The op's own RoPE inputs are left empty: cos_cache, sin_cache and position_ids.
            *("", "", ""),
            "mask",
            outputs=[f"mixed.{layer}", *present],
            num_heads=config.heads,
            kv_num_heads=config.kv_heads,
        )
        graph.finish_layer(layer, attention)
    graph.residual = graph.op("Gather", graph.residual, graph.input("wanted", _INT, ["outputs"]), axis=1)
    graph.add_output_head("outputs")
    return graph.build()


def static_graph(
    config: ModelConfig, weights: Mapping[str, TensorProto], rows: int, cache_tokens: int, *, logits: bool
) -> ModelProto:
    """Builds a graph for an NPU, which needs static shapes and standard ops.

    `present.N` holds only the new rows, which the caller copies into the cache. `mask` is
    [1, 1, rows, cache_tokens + rows].
    """
    kv_length = cache_tokens + rows
    head_size = config.head_size
    graph = _GraphBuilder(config, weights, rows, kv_length)

    def split_heads(tensor: str, heads: int) -> str:
        return graph.op("Transpose", graph.reshape(tensor, 1, rows, heads, head_size), perm=[0, 2, 1, 3])

    def append_to_past(tensor: str, index: int) -> str:
        past = graph.input(f"past.{index}", _HALF, [1, config.kv_heads, cache_tokens, head_size])
        present = graph.output(f"present.{index}", _HALF, [1, config.kv_heads, rows, head_size])
        new_rows = split_heads(tensor, config.kv_heads)
        graph.op("Cast", new_rows, outputs=[present], to=_HALF)
        return graph.op("Concat", graph.op("Cast", past, to=_FLOAT), new_rows, axis=2)

    for layer in range(config.layers):
        queries, keys, values = graph.project_qkv(layer)
        keys = append_to_past(keys, 2 * layer)
        values = append_to_past(values, 2 * layer + 1)
        # The queries are scaled before the matmul, so that the scores stay within float16.
        queries = graph.op("Mul", queries, graph.constant(1 / math.sqrt(head_size), np.float32))
        # Query heads that share a KV head are stacked as rows of one matmul.
        queries = graph.reshape(split_heads(queries, config.heads), 1, config.kv_heads, -1, head_size)
        scores = graph.op("MatMul", queries, graph.op("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = graph.op("Add", graph.reshape(scores, 1, config.heads, rows, -1), "mask")
        probabilities = graph.reshape(graph.op("Softmax", scores), 1, config.kv_heads, -1, kv_length)
        attention = graph.op("MatMul", probabilities, values)
        attention = graph.op("Transpose", graph.reshape(attention, 1, config.heads, rows, head_size), perm=[0, 2, 1, 3])
        graph.finish_layer(layer, graph.reshape(attention, 1, rows, -1))
    if logits:
        graph.add_output_head(rows)
    return graph.build()


class _GraphBuilder:
    """Builds every part of a decoder but attention. Its methods take and return the names of tensors.

    `residual` names the residual stream so far, which is [1, rows, width].
    """

    def __init__(
        self, config: ModelConfig, weights: Mapping[str, TensorProto], rows: int | str, kv_length: int | str
    ) -> None:
        self._config = config
        self._tensors = dict(weights)
        self._nodes: list[NodeProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        tokens = self.input("tokens", _INT, [1, rows])
        positions = self.input("positions", _INT, [1, rows])
        self.input("mask", _FLOAT, [1, 1, rows, kv_length])
        self._cos = self.op("Gather", "cos", positions)
        self._sin = self.op("Gather", "sin", positions)
        self.residual = self._embed(tokens)

    def project_qkv(self, layer: int) -> tuple[str, str, str]:
        """Returns a layer's queries, keys and values, after RoPE. Each is [1, rows, its heads * head size]."""
        config = self._config
        prefix = f"model.layers.{layer}.self_attn"
        normed = self._norm(self.residual, f"model.layers.{layer}.input_layernorm")

        def project_with_rope(letter: str, heads: int) -> str:
            tensor = self._linear(normed, f"{prefix}.{letter}_proj")
            # Qwen3 normalises each head.
            if f"{prefix}.{letter}_norm.weight" in self._tensors:
                tensor = self._norm(self.reshape(tensor, 1, -1, config.head_size), f"{prefix}.{letter}_norm")
                tensor = self.reshape(tensor, 1, -1, heads * config.head_size)
            return self.op("RotaryEmbedding", tensor, self._cos, self._sin, num_heads=heads)

        queries = project_with_rope("q", config.heads)
        keys = project_with_rope("k", config.kv_heads)
        values = self._linear(normed, f"{prefix}.v_proj")
        return queries, keys, values

    def finish_layer(self, layer: int, attention: str) -> None:
        """Adds a layer's output projection, and then its SwiGLU feed-forward network, to the residual stream."""
        prefix = f"model.layers.{layer}"
        residual = self.op("Add", self.residual, self._linear(attention, f"{prefix}.self_attn.o_proj"))
        normed = self._norm(residual, f"{prefix}.post_attention_layernorm")
        gate = self._linear(normed, f"{prefix}.mlp.gate_proj")
        up = self._linear(normed, f"{prefix}.mlp.up_proj")
        silu = self.op("Mul", gate, self.op("Sigmoid", gate))
        hidden = self.op("Mul", silu, up)
        self.residual = self.op("Add", residual, self._linear(hidden, f"{prefix}.mlp.down_proj"))

    def add_output_head(self, rows: int | str) -> None:
        weight = EMBEDDING if self._config.tied else HEAD
        self._linear(self._norm(self.residual, "model.norm"), weight.removesuffix(".weight"))
        self._nodes[-1].output[0] = self.output("logits", _FLOAT, [1, rows, self._config.vocabulary_size])

    def build(self) -> ModelProto:
        """Returns the model, without the nodes and weights that no output depends on."""
        needed = {output.name for output in self._outputs}
        nodes = []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        nodes.reverse()
        tensors = [tensor for name, tensor in self._tensors.items() if name in needed]
        graph = helper.make_graph(nodes, "edgespec", self._inputs, self._outputs, tensors)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11, producer_name="edgespec")

    def op(self, qualified_type: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Adds a node of the type "[DOMAIN.]OP", and returns its first output."""
        domain, _, op_type = qualified_type.rpartition(".")
        name = f"{op_type}.{len(self._nodes)}"
        outputs = outputs or [name]
        self._nodes.append(helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def input(self, name: str, element_type: int, shape: Sequence[int | str]) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def output(self, name: str, element_type: int, shape: Sequence[int | str]) -> str:
        self._outputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def constant(self, value: float | Sequence[int], dtype: type) -> str:
        name = f"constant.{len(self._tensors)}"
        self._tensors[name] = numpy_helper.from_array(np.array(value, dtype), name)
        return name

    def reshape(self, tensor: str, *shape: int) -> str:
        return self.op("Reshape", tensor, self.constant(shape, np.int64))

    def _embed(self, tokens: str) -> str:
        """Looks the tokens up in the 8-bit embedding, and dequantises only their rows."""
        width = self._config.hidden_size
        blocks = width // BLOCK
        scale_and_zero = (self.constant(1, np.float32), self.constant(128, np.uint8))
        # QNN can gather bytes only between a DequantizeLinear and a QuantizeLinear. Both providers fold that pair away.
        table = self.op("DequantizeLinear", self._matrix_view(EMBEDDING, width), *scale_and_zero)
        codes = self.op("QuantizeLinear", self.op("Gather", table, tokens), *scale_and_zero)
        values = self.reshape(self.op("DequantizeLinear", codes, *scale_and_zero), 1, -1, blocks, BLOCK)
        scales = self.op("Gather", self._matrix_view(f"{EMBEDDING}.scales", blocks), tokens)
        scales = self.reshape(scales, 1, -1, blocks, 1)
        return self.reshape(self.op("Mul", values, scales), 1, -1, width)

    def _matrix_view(self, name: str, width: int) -> str:
        """Declares a second tensor over the same stored bytes, shaped as a matrix.

        A tied output head is then the original's only user, so the runtime can free the original once it is repacked.
        """
        view = TensorProto()
        view.CopyFrom(self._tensors[name])
        view.name = f"{name}.rows"
        view.dims[:] = [view.dims[0], width]
        self._tensors[view.name] = view
        return view.name

    def _norm(self, tensor: str, module: str) -> str:
        return self.op("RMSNormalization", tensor, f"{module}.weight", epsilon=self._config.norm_epsilon)

    def _linear(self, tensor: str, module: str) -> str:
        columns, blocks, block_bytes = self._tensors[f"{module}.weight"].dims
        result = self.op(
            "com.microsoft.MatMulNBits",
            tensor,
            f"{module}.weight",
            f"{module}.weight.scales",
            K=blocks * BLOCK,
            N=columns,
            bits=8 * block_bytes // BLOCK,
            block_size=BLOCK,
            accuracy_level=4,  # The CPU quantises activations to int8, as llama.cpp does.
        )
        if f"{module}.bias" in self._tensors:
            return self.op("Add", result, f"{module}.bias")
        return result
