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
    "glm4_moe_lite",
    "gpt_oss",
    "granite",
    "lfm2",
    "lfm2_moe",
    "minimax_m2",
    "ministral3",
    "mistral-window",
    "mixtral",
    "nemotron_h",
    "phi3",
    "qwen3_next",
    "qwen3_vl",
    "qwen3_vl_moe",
]
NORMS_FROM_ZERO = ("gemma3", "qwen3_next")
FINAL_NORMS = ("model.norm.weight", "embedding_norm.weight")
ADJACENT_PAIRS = ("llama", "granite", "mistral3", "nemotron_h_moe")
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
# And these before RENAMED, by GGUF's architecture.
POST_NORM = {"post_attention_layernorm": "post_attention_norm"}
LFM2 = {
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "conv.in_proj": "shortconv.in_PROJ",
    "conv.out_proj": "shortconv.out_PROJ",
    "conv.conv": "shortconv.conv",
    "out_proj": "o_proj",
    "_layernorm": "_norm",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "feed_forward": "mlp",
}
OWN_NAMES = {
    "deepseek2": {"a_layernorm": "a_norm", "with_mqa": "mqa"},
    "gemma3": POST_NORM,
    "glm4moe": POST_NORM,
    "gpt-oss": POST_NORM | {"mlp.router": "mlp.gate", "sinks": "sinks.weight"},
    "lfm2": LFM2,
    "lfm2moe": LFM2,
    "minimax-m2": {"moe.e_score": "moe.gate.e_score"},
    "nemotron_h_moe": {
        "backbone.embeddings": "token_embd",
        "backbone.embedding": "token_embd",
        "backbone.norm_f": "output_norm",
        "backbone": "model",
        "mixer.norm": "ssm_norm",
        ".norm.": ".attn_norm.",
        "mixer.A_log": "ssm_a",
        "mixer.D": "ssm_d",
        "mixer.dt_bias": "ssm_dt.bias",
        **{f"mixer.{part}": f"ssm_{part}" for part in ("in", "out", "conv1d")},
        **{f"mixer.{part}_proj": f"self_attn.{part}_proj" for part in "qkvo"},
        "mixer": "mlp",
    },
    "qwen3next": POST_NORM,
}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def counts_from_zero(golden: Golden, name: str) -> bool:
    is_norm = name.endswith("norm.weight") and "linear_attn" not in name
    return is_norm and golden["config"]["model_type"] in NORMS_FROM_ZERO


def random_of(golden: Golden, name: str) -> np.random.RandomState:
    return np.random.RandomState([golden["seed"], zlib.crc32(name.encode())])


def is_mxfp4(golden: Golden, name: str) -> bool:
    return golden["config"]["model_type"] == "gpt_oss" and bool(re.search(r"experts.*proj$", name))


def mxfp4_of(golden: Golden, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Codes as [expert, output, group, 32], and each group's exponent."""
    count, inputs, outputs = golden["tensors"][name]
    random, groups = random_of(golden, name), (count, outputs, inputs // 32)
    return random.randint(16, size=(*groups, 32)), random.randint(-7, -4, groups)


def weights_of(golden: Golden) -> Tensors:
    tensors = {}
    for name, shape in golden["tensors"].items():
        random = random_of(golden, name)
        if is_mxfp4(golden, name):
            codes, exponents = mxfp4_of(golden, name)
            values = E2M1[codes] * 2.0 ** exponents[..., None]
            values = values.reshape(*codes.shape[:2], -1).swapaxes(1, 2)
        elif name.endswith("gate_up_proj_bias"):  # Some sums pass the activation's limit of 7.
            values = random.normal(0, np.where(random.rand(*shape) < 0.1, 7, 0.5))
        elif name.endswith(("A_log", "dt_bias")):
            values = random.uniform(-2, 0, shape)
        elif name.endswith(("e_score_correction_bias", "expert_bias")):
            values = random.uniform(0, 0.3, shape)
        elif name.endswith(("_proj.bias", "_proj_bias", "router.bias", "conv1d.bias")):
            values = random.normal(0, 0.5, shape)
        elif len(shape) == 1:
            values = random.uniform(0.5, 1.5, shape)
            if name.endswith(FINAL_NORMS):  # Or a tied model predicts what it has read.
                values *= random.choice([-1, 1], shape)
            values -= counts_from_zero(golden, name)
        else:
            gain = 2.5 if re.search("embed_tokens|embedding|lm_head|q_proj|q_b_proj", name) else 1
            values = random.normal(0, gain / np.sqrt(shape[-1]), shape)
        tensors[name] = values.astype("<f2").astype("<f4")
    return tensors


def as_published(tensors: Tensors) -> Tensors:
    """Qwen3-VL's experts are [expert, input, output] on the hub, and for llama.cpp's converter."""
    return {
        name: values.swapaxes(1, 2) if ".experts." in name else values
        for name, values in tensors.items()
    }


def as_published_config(config: dict[str, Any]) -> dict[str, Any]:
    """Nemotron's configs on the hub give the kinds of layer as a string."""
    letters = {"linear_attention": "M", "moe": "E", "full_attention": "*", "mlp": "-"}
    pattern = "".join(letters[kind] for kind in config["layers_block_type"])
    others = {key: value for key, value in config.items() if "layers_block_type" not in key}
    return others | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def as_mxfp4(golden: Golden) -> Tensors:
    """gpt-oss as it was published."""
    tensors = weights_of(golden)
    for name in [name for name in tensors if is_mxfp4(golden, name)]:
        del tensors[name]
        codes, exponents = mxfp4_of(golden, name)
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).astype("u1")
        tensors[f"{name}_scales"] = (exponents + 127).astype("u1")
    return tensors


def write_folder(golden: Golden, folder: Path, tensors: Tensors | None = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(golden["config"]))
    write_tokenizer(folder, VOCAB)
    write_safetensors(folder / "model.safetensors", tensors or weights_of(golden), "F32")
    return folder


def gguf_tensors(golden: Golden) -> Tensors:
    arch = golden["metadata"]["general.architecture"]
    config = golden["config"].get("text_config", golden["config"])
    renamed = OWN_NAMES.get(arch, {}) | RENAMED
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
        elif arch == "gpt-oss" and ".experts." in name:
            kind = "bias" if name.endswith("_bias") else "weight"
            rows = values if kind == "bias" else values.swapaxes(1, 2)
            for first, part in enumerate(parts := ["gate", "up"] if "up" in name else ["down"]):
                tensors[f"{stem}.{part}_exps.{kind}"] = rows[:, first :: len(parts)]
        elif name.endswith("kv_b_proj.weight"):
            heads = values.reshape(config["num_attention_heads"], -1, values.shape[1])
            keys, others = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
            tensors[name.replace("kv_b", "k_b")] = keys.swapaxes(1, 2)
            tensors[name.replace("kv_b", "v_b")] = others
        elif arch == "nemotron_h_moe" and name.endswith(("ssm_a", "ssm_d", "ssm_norm.weight")):
            rows = config["n_groups"] if "norm" in name else len(values)
            tensors[name] = (-np.exp(values) if name.endswith("_a") else values).reshape(rows, -1)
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
        converted[name.replace("_PROJ", "_proj")] = values
    for kind in "long", "short":
        if factors := config.get("rope_parameters", {}).get(f"{kind}_factor"):
            converted[f"rope_factors_{kind}.weight"] = np.array(factors, "<f4")
    return converted


def write_converted(golden: Golden, folder: Path, tensors: Tensors | None = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, VOCAB)
    metadata = golden["metadata"] | tokenizer_keys(folder)
    write_gguf(folder / "model.gguf", metadata, tensors or gguf_tensors(golden), "F16")
    return folder / "model.gguf"
