"""Vision projectors (mmproj) at their published sizes, in F16."""

from __future__ import annotations

import math
from typing import cast

from . import formats as f
from .model import Model, Tensor
from .tokenizer import CHAT_TEMPLATE, tokenizer_metadata

_PATCH = 16
_SIGLIP_WIDTH = 1152
_CONTENT = (
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else 'IMAGE' }}"
    "{% endfor %}{% endif %}"
)


def _table(model: Model, name: str, *shape: int, std: float = 0.5) -> None:
    model.tensors.append(Tensor(name, shape, f.F32, std))


def _linear(model: Model, name: str, inputs: int, outputs: int) -> None:
    model.matrix(name, inputs, outputs)
    model.vector(f"{name}.bias", outputs, -0.1, 0.1)


def _layer_norm(model: Model, name: str, size: int) -> None:
    model.norm(name, size)
    model.vector(f"{name}.bias", size, -0.1, 0.1)


def _describe(model: Model, kind: str, width: int, ffn: int, heads: int) -> None:
    model.hparams |= {
        "projector_type": kind,
        "vision.embedding_length": width,
        "vision.feed_forward_length": ffn,
        "vision.block_count": model.layers,
        "vision.attention.head_count": heads,
    }


def _kernel(model: Model, name: str, width: int, patch: int = _PATCH) -> None:
    _table(model, name, patch, patch, 3, width, std=1 / math.sqrt(3 * patch**2))


def _siglip(model: Model, kind: str, patch: int, side: int, heads: dict[str, int]) -> None:
    """`heads` has the projections before attention, with their widths in units of the tower's."""
    width, ffn = _SIGLIP_WIDTH, 4304
    model.layers = min(model.layers, 27)
    _describe(model, kind, width, ffn, heads=16)
    model.hparams |= {"vision.patch_size": patch, "vision.image_size": patch * side}
    _kernel(model, "v.patch_embd.weight", width, patch)
    model.vector("v.patch_embd.bias", width, -0.1, 0.1)
    _table(model, "v.position_embd.weight", width, side * side)
    for layer in (f"v.blk.{index}." for index in range(model.layers)):
        _layer_norm(model, layer + "ln1", width)
        _layer_norm(model, layer + "ln2", width)
        for name, parts in (heads | {"out": 1}).items():
            _linear(model, f"{layer}attn_{name}", width, parts * width)
        _linear(model, layer + "ffn_up", width, ffn)
        _linear(model, layer + "ffn_down", ffn, width)
    _layer_norm(model, "v.post_ln", width)


def _qwen(model: Model, outputs: int) -> None:
    _siglip(model, "qwen3vl_merger", _PATCH, 48, {"qkv": 3})
    _kernel(model, "v.patch_embd.weight.1", _SIGLIP_WIDTH)
    _linear(model, "mm.0", 4 * _SIGLIP_WIDTH, 4 * _SIGLIP_WIDTH)
    _linear(model, "mm.2", 4 * _SIGLIP_WIDTH, outputs)


def _gemma3(model: Model, outputs: int) -> None:
    _siglip(model, "gemma3", 14, 64, dict.fromkeys("qkv", 1))
    model.norm("mm.soft_emb_norm", _SIGLIP_WIDTH)
    model.matrix("mm.input_projection", outputs, _SIGLIP_WIDTH)


def _gemma4(model: Model, outputs: int) -> None:
    """E4B's, whose linear layers are clipped."""
    width, ffn, heads = 768, 3072, 12
    model.layers = min(model.layers, 16)
    _describe(model, "gemma4v", width, ffn, heads)
    _kernel(model, "v.patch_embd.weight", width)
    _table(model, "v.position_embd.weight", width, 10240, 2)
    shapes = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "out")}
    shapes |= {"ffn_gate": (width, ffn), "ffn_up": (width, ffn), "ffn_down": (ffn, width)}
    for layer in (f"v.blk.{index}." for index in range(model.layers)):
        for norm in "ln1", "ln2", "attn_post_norm", "ffn_post_norm":
            model.norm(layer + norm, width)
        for norm in "attn_q_norm", "attn_k_norm":
            model.norm(layer + norm, width // heads, gain=0.5)
        for name, shape in shapes.items():
            model.matrix(layer + name, *shape)
            for side in "input", "output":
                model.constant(f"{layer}{name}.{side}_min", [-3])
                model.constant(f"{layer}{name}.{side}_max", [3])
    model.matrix("mm.input_projection", width, outputs)


def _gemma4_unified(model: Model, outputs: int) -> None:
    values, model.layers = 3 * (3 * _PATCH) ** 2, 0
    _describe(model, "gemma4uv", outputs, ffn=0, heads=0)
    for index, size in enumerate([values, outputs, outputs], start=1):
        _layer_norm(model, f"v.patch_norm.{index}", size)
    _linear(model, "v.patch_embd", values, outputs)
    _table(model, "v.position_embd.weight", outputs, 1120, 2)
    model.matrix("mm.input_projection", outputs, outputs)


def add_vision(text: Model) -> Model:
    """Gives `text` the tokens and the template for images, and returns its projector.

    That has no more layers than `text`.
    """
    if text.arch.startswith(("qwen35", "qwen4")):
        populate, tokens = _qwen, ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
        marker = "".join(tokens)
    elif text.arch == "gemma3":
        populate, marker = _gemma3, "<start_of_image>"
        tokens = [marker, "<pad>", "<end_of_image>"]
    elif text.arch == "gemma4":
        small = text.hparams.get("embedding_length_per_layer_input")
        populate, marker = _gemma4 if small else _gemma4_unified, "<|image|>"
        tokens = ["<|image>", marker, "<pad>", "<image|>"]
    else:
        raise ValueError(f"{text.name} has no vision projector")
    content = " }}" + _CONTENT.replace("IMAGE", marker) + "{{ "
    text.metadata |= tokenizer_metadata(text.vocab, text.add_bos, tokens)
    text.metadata["tokenizer.chat_template"] = CHAT_TEMPLATE.replace(
        " + message['content'] + ", content
    )

    outputs = cast(int, text.hparams["embedding_length"])
    model = Model(f"{text.name}-mmproj", "clip", 0, text.layers, lambda _: f.F16, file_type=1)
    model.hparams = {
        "has_vision_encoder": True,
        "use_gelu": True,
        "vision.projection_dim": outputs,
        "vision.image_size": 768,
        "vision.patch_size": _PATCH,
        "vision.attention.layer_norm_epsilon": 1e-6,
        "vision.image_mean": [0.5] * 3,
        "vision.image_std": [0.5] * 3,
    }
    populate(model, outputs)
    return model
