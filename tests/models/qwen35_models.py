"""The generator's tiny models of Qwen3.5 and later, in GGUF and as transformers would save them."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

import numpy as np
from deepseek4_models import decode_plain
from model_io import Tensors

from bench.synth import build_model, presets, tensor_bytes
from bench.synth.model import Model, Tensor

FLASH_NEXT = "tiny-qwen4exp"
# Layers follow an indexer's, RoPE is scaled, and the number of value heads is odd.
DEEP = "tiny-qwen4exp-deep"
MODELS = ("tiny-qwen35", "tiny-qwen35moe", FLASH_NEXT, DEEP)
MTP_MODELS = ("tiny-qwen35-mtp", "tiny-qwen35moe-mtp")
FLASH_NEXT_MTP = "tiny-qwen4exp-mtp"

MODEL_TYPES = {"qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe", "qwen4exp": "qwen4_exp"}
NGRAMS = "model.layers.1.ple.ple_embedding."

# Applied in order, to GGUF's names.
RENAMES = {
    r"^token_embd": "model.embed_tokens",
    r"^per_layer_token_embd": NGRAMS + "ngram_embedding",
    r"^output_norm": "model.norm",
    r"^output_hc_": "model.hyper_connection_mixer.hc_",
    r"^output": "lm_head",
    r"layers\.0\.nextn\.hc_head_": "hyper_connection_mixer.hc_",
    r"^blk": "model.layers",
    r"hc_attn_": "attn_hyper_connection.hc_",
    r"hc_ffn_": "mlp_hyper_connection.hc_",
    r"hc_(down|up)": r"input_mix_weight_\1",
    r"hc_inject": "block_inject_weight",
    r"\.attn_norm": ".input_layernorm",
    r"post_attention_norm": "post_attention_layernorm",
    r"\.attn_qkv": ".linear_attn.in_proj_qkv",
    r"\.attn_gate": ".linear_attn.in_proj_z",
    r"ssm_(a|b)(lpha|eta)": r"linear_attn.in_proj_\1",
    r"ssm_a$": "linear_attn.A_log",
    r"ssm_dt\.": "linear_attn.dt_",
    r"ssm_out": "linear_attn.out_proj",
    r"ssm_": "linear_attn.",
    r"\.attn_(q|k)_norm": r".self_attn.\1_norm",
    r"\.attn_(q|k|v|o)(utput)?\.": r".self_attn.\1_proj.",
    r"indexer\.(q|k)_norm": r"indexer.\1_layernorm",
    r"indexer": "self_attn.indexer",
    r"ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    r"ffn_gate_inp": "mlp.gate",
    r"ffn_(\w+)_shexp": r"mlp.shared_expert.\1_proj",
    r"ffn_(\w+)_exps\.weight": r"mlp.experts.\1_proj",
    r"ffn_(\w+)": r"mlp.\1_proj",
    r"ple_(key|value)": r"ple.\1_proj",
    r"ple_(norm|conv1d)": r"ple.\1",
    r"layers\.0\.nextn\.eh_proj": "fc",
    r"layers\.0\.nextn\.enorm": "pre_fc_norm_embedding",
    r"layers\.0\.nextn\.hnorm": "pre_fc_norm_hidden",
    r"layers\.0\.nextn\.shared_head_norm": "norm",
}

# config.json's keys, and GGUF's.
KEYS = {
    "mtp_num_hidden_layers": "nextn_predict_layers",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
    "indexer_budget": "attention.indexer.top_k",
    "eos_token_id": "ple.eos_token_id",
}


def describe(name: str) -> Model:
    if name in ("tiny-qwen35moe-mtp", FLASH_NEXT_MTP):
        model = build_model(name)  # With all experts and keys, no near tie is left to tip.
        model.hparams["expert_used_count"] = model.hparams["expert_count"]
        if name == FLASH_NEXT_MTP:
            model.hparams["attention.indexer.top_k"] = 256
        return model
    if name != DEEP:
        return build_model(name)
    architecture = replace(
        presets.TINY_QWEN4EXP, layers=6, attention_interval=3, key_heads=1, value_heads=3
    )
    model = presets.describe(name, architecture, presets.F16)
    model.hparams |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": 256,
    }
    # Rounding tips some choices of a block, which the later delta nets would remember for long.
    model.tensors = [
        replace(t, std=t.std / 4) if t.name == "blk.2.attn_output.weight" else t
        for t in model.tensors
    ]
    return model


def values_of(tensor: Tensor) -> np.ndarray:
    return decode_plain(tensor, tensor_bytes(tensor, seed=1)).reshape(tensor.shape[::-1])


def group_value_heads(name: str, values: np.ndarray, keys: dict[str, Any]) -> np.ndarray:
    """In GGUF, value heads take the key heads in turn. Here those of a key head lie together."""
    key_heads, value_heads = keys["ssm.group_count"], keys["ssm.time_step_rank"]

    def grouped(rows: np.ndarray) -> np.ndarray:
        tiles = rows.reshape(value_heads // key_heads, key_heads, -1)
        return tiles.swapaxes(0, 1).reshape(rows.shape)

    if re.search(r"attn_qkv|ssm_conv1d", name):
        first = len(values) - keys["ssm.inner_size"]
        return np.vstack([values[:first], grouped(values[first:])])
    if "ssm_out" in name:
        return grouped(values.T).T
    return grouped(values) if re.search(r"attn_gate|ssm_(a|beta|dt)", name) else values


def undo_conversion(name: str, values: np.ndarray) -> np.ndarray:
    if "norm" in name and "ssm_norm" not in name:
        return values - 1
    if name.endswith("ssm_a"):
        return np.log(-values)
    if "conv1d" in name:
        return values[:, None]
    return values[None] if "gate_inp_shexp" in name else values


def join(tensors: Tensors, first: str, second: str, both: str) -> None:
    for name in [name for name in tensors if first in name]:
        pair = [tensors.pop(name), tensors.pop(name.replace(first, second))]
        tensors[name.replace(first, both)] = np.concatenate(pair, axis=-2)


def hub_tensors(model: Model) -> Tensors:
    keys: dict[str, Any] = model.hparams
    tensors: Tensors = {}
    for tensor in model.tensors:
        name = tensor.name
        values = undo_conversion(name, group_value_heads(name, values_of(tensor), keys))
        name = name.replace(f"blk.{model.layers}.", "mtp.layers.0.")
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = values.astype("<f4")
    join(tensors, "indexer.q_proj", "indexer.k_proj", "indexer.index_qk_proj")
    join(tensors, "experts.gate_proj", "experts.up_proj", "experts.gate_up_proj")
    if model.arch == "qwen4exp" and "mtp.fc.weight" in tensors:
        halves = np.hsplit(tensors.pop("mtp.fc.weight"), 2)
        tensors["mtp.fc_embedding.weight"], tensors["mtp.fc_hidden.weight"] = halves
    if model.arch == "qwen4exp":
        tensors[NGRAMS + "layer_multipliers"] = np.array(keys["ple.layer_multipliers"], "<i8")
        for name in ("offsets", "vocab_sizes"):
            tensors[f"{NGRAMS}ngram_heads_{name}"] = np.array(keys[f"ple.head_{name}"], "<i8")
    return tensors


def hub_config(model: Model) -> dict[str, Any]:
    keys: dict[str, Any] = model.hparams
    rope = {
        "rope_type": keys.get("rope.scaling.type", "default"),
        "rope_theta": keys["rope.freq_base"],
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    }
    if "rope.scaling.type" in keys:
        rope["factor"] = keys["rope.scaling.factor"]
        rope["original_max_position_embeddings"] = keys["rope.scaling.original_context_length"]
    config = {
        "model_type": MODEL_TYPES[model.arch] + "_text",
        "vocab_size": model.vocab,
        "num_hidden_layers": model.layers,
        **{own: keys[key] for own, key in KEYS.items() if key in keys},
        "layer_types": [
            "linear_attention"
            if (layer + 1) % keys["full_attention_interval"]
            else "full_attention"
            for layer in range(model.layers)
        ],
        "rope_parameters": rope,
    }
    if model.arch == "qwen4exp":
        config |= {
            "output_gate_type": "sigmoid",
            "indexer_kv_heads": 1,
            "indexer_compress_ratio": max(keys["attention.compress_ratios"]),
            "ple_layer_ids": [layer + 1 for layer in keys["ple.layers"]],
            "ple_embed_dim": keys["embedding_length_per_layer_input"]
            * len(keys["ple.head_offsets"]),
            "ngram_vocab_size_base": int(keys["ple.head_vocab_sizes"][0]),
        }
    return config


def as_published(config: dict[str, Any], tensors: Tensors) -> tuple[dict[str, Any], Tensors]:
    """Beside a vision tower and a draft head, with the table in shards."""
    renamed = {re.sub(r"^model", "model.language_model", k): v for k, v in tensors.items()}
    for name in [name for name in renamed if "ngram_embedding" in name]:
        for i, shard in enumerate(np.array_split(renamed.pop(name), 12)):
            renamed[name.replace(".weight", f".shard_{i}.weight")] = shard
    unused = dict.fromkeys(("model.visual.pos_embed.weight", "mtp.fc.weight"), np.ones((4, 4)))
    outer = {"model_type": config["model_type"].removesuffix("_text"), "text_config": config}
    return outer | {"vocab_size": config["vocab_size"]}, unused | renamed


def holding(tensor: Tensor, name: str, values: np.ndarray[Any, Any]) -> Tensor:
    return replace(tensor, name=name, shape=values.shape[::-1], values=lambda _: values)
