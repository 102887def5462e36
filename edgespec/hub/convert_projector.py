"""Converts the vision encoder and the projector of an Idefics3 checkpoint, such as SmolVLM's, to an mmproj file."""

from pathlib import Path

from edgespec.core.errors import needs_extra
from edgespec.hub import checkpoint
from edgespec.hub.checkpoint import IDEFICS3, Json, UnusableModel, positive_int, read_json
from edgespec.hub.gguf_writing import GgufTensor, gguf_name, refusing, write_gguf

with needs_extra("llama"):
    import gguf
    from gguf import GGMLQuantizationType as GgmlType

# Each part of a tensor's name in Hugging Face, and what it is called in a GGUF.
_GGUF_NAMES = {
    "model.vision_model": "v",
    "model.connector.modality_projection.proj": "mm.model.fc",
    "embeddings.patch_embedding": "patch_embd",
    "embeddings.position_embedding": "position_embd",
    "post_layernorm": "post_ln",
    "encoder.layers": "blk",
    "layer_norm": "ln",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
# A config.json may leave out the values that are the defaults in transformers.
_DEFAULT_SIZES = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
}
_Q8_0_BLOCK, _ = gguf.GGML_QUANT_SIZES[GgmlType.Q8_0]


def is_vision_model(folder: Path) -> bool:
    return (read_json(folder / "config.json").get("architectures") or [""])[0] in IDEFICS3


def check(folder: Path, model: str) -> int:
    """Does every check of `convert` that needs no weights, and returns the size in bytes of the tensors."""
    with refusing(model):
        _, tensors = _plan(folder, model)
        return sum(tensor.size_bytes for tensor in tensors)


def convert(folder: Path, model: str, out: Path) -> Path:
    with refusing(model):
        writer, tensors = _plan(folder, model)
        shapes = {tensor.checkpoint_name: tensor.shape for tensor in tensors}
        weights = checkpoint.locate_weights(folder, shapes, "vision encoder", checkpoint.is_vision_tensor)
        write_gguf(writer, tensors, lambda name: weights[name].chunks(), out, "converting the projector")
    return out


def _plan(folder: Path, model: str) -> tuple[gguf.GGUFWriter, list[GgufTensor]]:
    if not is_vision_model(folder):
        raise UnusableModel(f"only the projector of {' or '.join(IDEFICS3)} can be converted")
    config = read_json(folder / "config.json")
    vision = config["vision_config"]
    if vision.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise UnusableModel(f"its vision encoder's hidden_act is {vision['hidden_act']}")
    sizes = {key: positive_int(vision, key, default) for key, default in _DEFAULT_SIZES.items()}
    # The projector joins this many patches in each direction into one token.
    scale = positive_int(config, "scale_factor", default=2)
    text_width = positive_int(config["text_config"], "hidden_size")

    writer = gguf.GGUFWriter(None, "clip")
    writer.add_name(model)
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(text_width)
    writer.add_vision_projector_scale_factor(scale)
    writer.add_vision_image_size(sizes["image_size"])
    writer.add_vision_patch_size(sizes["patch_size"])
    writer.add_vision_embedding_length(sizes["hidden_size"])
    writer.add_vision_feed_forward_length(sizes["intermediate_size"])
    writer.add_vision_block_count(sizes["num_hidden_layers"])
    writer.add_vision_head_count(sizes["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision.get("layer_norm_eps", 1e-6))
    writer.add_vision_use_gelu(True)
    _add_preprocessing(writer, read_json(folder / "preprocessor_config.json"))
    return writer, [_plan_tensor(name, shape) for name, shape in _shapes(sizes, scale, text_width).items()]


def _add_preprocessing(writer: gguf.GGUFWriter, preprocessor: Json) -> None:
    writer.add_vision_image_mean([float(value) for value in preprocessor["image_mean"]])
    writer.add_vision_image_std([float(value) for value in preprocessor["image_std"]])
    longest_edge = positive_int(preprocessor["size"], "longest_edge", file="preprocessor_config.json")
    writer.add_vision_preproc_image_size(longest_edge)


def _shapes(sizes: dict[str, int], scale: int, text_width: int) -> dict[str, tuple[int, ...]]:
    width = sizes["hidden_size"]
    patch = sizes["patch_size"]
    layer = {
        "layer_norm1": (width,),
        **{f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")},
        "layer_norm2": (width,),
        "mlp.fc1": (sizes["intermediate_size"], width),
        "mlp.fc2": (width, sizes["intermediate_size"]),
    }
    with_biases = {"embeddings.patch_embedding": (width, 3, patch, patch), "post_layernorm": (width,)}
    for index in range(sizes["num_hidden_layers"]):
        with_biases |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}

    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in with_biases.items():
        shapes[f"model.vision_model.{name}.weight"] = shape
        shapes[f"model.vision_model.{name}.bias"] = shape[:1]
    shapes["model.vision_model.embeddings.position_embedding.weight"] = ((sizes["image_size"] // patch) ** 2, width)
    shapes["model.connector.modality_projection.proj.weight"] = (text_width, width * scale**2)
    return shapes


def _plan_tensor(checkpoint_name: str, shape: tuple[int, ...]) -> GgufTensor:
    name = gguf_name(checkpoint_name, _GGUF_NAMES)
    if len(shape) == 1 or "embd" in name:
        ggml_type = GgmlType.F32
    else:
        ggml_type = GgmlType.F16 if shape[-1] % _Q8_0_BLOCK else GgmlType.Q8_0
    return GgufTensor(name, checkpoint_name, shape, ggml_type)
