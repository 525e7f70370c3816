"""Tiny models, laid out as save_pretrained and llama.cpp's converter wrote them.

A golden from make_family_goldens.py holds the saved config, each tensor's name and shape, and the
converter's metadata. The weights follow from their names.
"""

from __future__ import annotations

import json
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from model_io import (
    GGUF_NAMES,
    Tensors,
    stack_experts,
    tokenizer_keys,
    write_gguf,
    write_safetensors,
)
from tiny_models import VOCAB, write_tokenizer

Golden = dict[str, Any]

FAMILIES = [
    "gemma3",
    "glm4_moe",
    "granite",
    "ministral3",
    "mistral-window",
    "mixtral",
    "phi3",
    "qwen3_next",
    "qwen3_vl",
    "qwen3_vl_moe",
]
NORMS_FROM_ZERO = ("gemma3", "qwen3_next")
ADJACENT_PAIRS = ("llama", "granite", "mistral3")
VISION = re.compile("visual|vision_tower|multi_modal_projector")

# These come before GGUF_NAMES.
RENAMED = {
    "language_model.model.": "model.",
    "language_model.": "",
    "block_sparse_moe": "mlp",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    "mlp.gate_up_proj": "ffn_up",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "shared_experts": "shared_expert",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_": "ssm_",
    "linear_attn.": "ssm_",
}


def counts_from_zero(golden: Golden, name: str) -> bool:
    is_norm = name.endswith("norm.weight") and "linear_attn" not in name
    return is_norm and golden["config"]["model_type"] in NORMS_FROM_ZERO


def weights_of(golden: Golden) -> Tensors:
    tensors = {}
    for name, shape in golden["tensors"].items():
        random = np.random.RandomState([golden["seed"], zlib.crc32(name.encode())])
        if name.endswith(("A_log", "dt_bias")):
            values = random.uniform(-2, 0, shape)
        elif name.endswith("e_score_correction_bias"):
            values = random.uniform(0, 0.3, shape)
        elif name.endswith("_proj.bias"):
            values = random.normal(0, 0.5, shape)
        elif len(shape) == 1:
            values = random.uniform(0.5, 1.5, shape)
            if name.endswith("model.norm.weight"):  # Or a tied model predicts what it has read.
                values *= random.choice([-1, 1], shape)
            values -= counts_from_zero(golden, name)
        else:
            gain = 2.5 if re.search("embed_tokens|lm_head|q_proj", name) else 1
            values = random.normal(0, gain / np.sqrt(shape[-1]), shape)
        tensors[name] = values.astype("<f2").astype("<f4")
    return tensors


def as_published(tensors: Tensors) -> Tensors:
    """Qwen3-VL's experts are [expert, input, output] on the hub, and for llama.cpp's converter."""
    return {
        name: values.swapaxes(1, 2) if ".experts." in name else values
        for name, values in tensors.items()
    }


def write_folder(golden: Golden, folder: Path, tensors: Tensors | None = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(golden["config"]))
    write_tokenizer(folder, VOCAB)
    write_safetensors(folder / "model.safetensors", tensors or weights_of(golden), "F32")
    return folder


def gguf_tensors(golden: Golden) -> Tensors:
    arch = golden["metadata"]["general.architecture"]
    config = golden["config"].get("text_config", golden["config"])
    renamed = dict(RENAMED)
    if golden["config"]["model_type"] in (*NORMS_FROM_ZERO, "glm4_moe"):
        renamed["post_attention_layernorm"] = "post_attention_norm"
    tensors = {}
    for name, values in weights_of(golden).items():
        if VISION.search(name):
            continue
        values = values + counts_from_zero(golden, name)
        for old, new in renamed.items():
            name = name.replace(old, new)
        if arch in ADJACENT_PAIRS and re.search("[qk]_proj", name):
            values = values.reshape(-1, 2, 32, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        stem = name.rpartition(".")[0].removesuffix(".ssm_qkvz").removesuffix(".experts")
        if name.endswith("ssm_qkvz.weight"):
            heads = values.reshape(config["linear_num_key_heads"], -1, values.shape[1])
            parts = np.split(heads, [128, 256, heads.shape[1] // 2 + 128], axis=1)
            *qkv, z = (np.vstack(list(part)) for part in parts)
            tensors |= {f"{stem}.attn_qkv.weight": np.vstack(qkv), f"{stem}.attn_gate.weight": z}
        elif name.endswith("experts.gate_up_proj"):
            gate, up = np.split(values, 2, axis=1)
            tensors |= {f"{stem}.gate_exps.weight": gate, f"{stem}.up_exps.weight": up}
        elif name.endswith("experts.down_proj"):
            tensors[f"{stem}.down_exps.weight"] = values
        else:
            name = re.sub(r"shared_expert\.(\w+)_proj", r"\1_shexp", name)
            tensors[name] = -np.exp(values) if name.endswith("ssm_a") else values.squeeze()
    converted = {}
    for name, values in stack_experts(tensors, r"\1_exps.weight").items():
        for old, new in GGUF_NAMES.items():
            name = name.replace(old, new)
        converted[name] = values
    for kind in "long", "short":
        if factors := config["rope_parameters"].get(f"{kind}_factor"):
            converted[f"rope_factors_{kind}.weight"] = np.array(factors, "<f4")
    return converted


def write_converted(golden: Golden, folder: Path, tensors: Tensors | None = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, VOCAB)
    metadata = golden["metadata"] | tokenizer_keys(folder)
    write_gguf(folder / "model.gguf", metadata, tensors or gguf_tensors(golden), "F16")
    return folder / "model.gguf"
