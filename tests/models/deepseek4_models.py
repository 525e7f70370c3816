"""The generator's tiny DeepSeek-V4 models, rewritten as transformers would save them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from model_io import Tensors, write_safetensors
from tiny_models import write_tokenizer

from bench.synth import build_model, tensor_bytes
from bench.synth.model import Model, Tensor
from bench.synth.presets import TINY_DEEPSEEK4

TINY = "tiny-deepseek4"
DIALECTS = ("tiny-deepseek4-mxfp4", "tiny-deepseek4-q2", "tiny-deepseek4-rocmfp")

# Applied in order, to GGUF's names.
RENAMES = {
    r"^token_embd": "model.embed_tokens",
    r"^output_norm": "model.norm",
    r"^output_hc_(\w+)\.weight": r"model.hc_head.hc_\1",
    r"^output": "head",
    r"^blk": "model.layers",
    r"(\.hc_(attn|ffn)_\w+|_ape|_sinks|_tid2eid)\.weight": r"\1",
    r"attn_sinks": "attn.attn_sink",
    r"attn_q_a_norm": "attn.q_norm",
    r"attn_kv_a_norm": "attn.norm",
    r"indexer\.attn_q_b": "attn.indexer.wq_b",
    r"indexer\.proj": "attn.indexer.weights_proj",
    r"attn_(q_a|q_b|kv)": r"attn.w\1",
    r"attn_output_": "attn.wo_",
    r"compressor_(kv|gate)": r"compressor_w\1",
    r"attn_compressor_": "attn.compressor.",
    r"indexer_compressor_": "attn.indexer.compressor.",
    r"ffn_gate_inp": "ffn.gate",
    r"ffn_gate_tid2eid": "ffn.gate.tid2eid",
    r"exp_probs_b": "ffn.gate",
    r"ffn_(\w+)_shexp": r"ffn.shared_experts.\1",
    r"ffn_(\w+)_exps": r"ffn.experts.{}.\1",
    r"(experts|\})\.gate": r"\1.w1",
    r"(experts|\})\.down": r"\1.w2",
    r"(experts|\})\.up": r"\1.w3",
}

Decoder = Callable[[Tensor, bytes], np.ndarray]


def decode_plain(tensor: Tensor, data: bytes) -> np.ndarray:
    return np.frombuffer(
        data, {"F32": "<f4", "F16": "<f2", "I32": "<i4", "I64": "<i8"}[tensor.format.name]
    )


def without_choices(model: Model) -> None:
    """The indexer keeps every key of 1,024 tokens, and a bias decides the experts."""
    model.hparams |= {"attention.indexer.top_k": 256}
    experts = TINY_DEEPSEEK4.experts
    model.tensors = [
        replace(t, values=lambda _: 100 * np.arange(experts, dtype="<f4"))
        if t.name.endswith("exp_probs_b.bias")
        else t
        for t in model.tensors
    ]


def hub_tensors(preset: str, decode: Decoder) -> Tensors:
    return renamed_tensors(build_model(preset), decode)


def renamed_tensors(model: Model, decode: Decoder) -> Tensors:
    tensors: Tensors = {}
    for tensor in model.tensors:
        name = tensor.name
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        values = decode(tensor, tensor_bytes(tensor, seed=1)).reshape(tensor.shape[::-1])
        if values.ndim == 3:
            tensors |= {name.format(i): expert.astype("<f4") for i, expert in enumerate(values)}
        else:
            tensors[name] = values.astype("<i8" if "tid2eid" in name else "<f4")
    return tensors


def hub_config(preset: str) -> dict[str, Any]:
    """With the keys of DeepSeek's own config.json. What a GGUF leaves out is as in V4-Flash."""
    model = build_model(preset)
    keys: dict[str, Any] = model.hparams
    return {
        "model_type": "deepseek_v4",
        "vocab_size": model.vocab,
        "num_hidden_layers": model.layers,
        "max_position_embeddings": keys["context_length"],
        "hidden_size": keys["embedding_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "num_attention_heads": keys["attention.head_count"],
        "sliding_window": keys["attention.sliding_window"],
        "q_lora_rank": keys["attention.q_lora_rank"],
        "o_lora_rank": keys["attention.output_lora_rank"],
        "o_groups": keys["attention.output_group_count"],
        "compress_ratios": keys["attention.compress_ratios"],
        "index_n_heads": keys["attention.indexer.head_count"],
        "index_topk": keys["attention.indexer.top_k"],
        "hc_sinkhorn_iters": keys["hyper_connection.sinkhorn_iterations"],
        "num_hash_layers": keys["hash_layer_count"],
        "n_routed_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "moe_intermediate_size": keys["expert_feed_forward_length"],
        "swiglu_limit": keys.get("swiglu_clamp_exp", [10.0])[0],
        "rope_scaling": {
            "type": "yarn",
            "factor": keys.get("rope.scaling.factor", 16.0),
            "original_max_position_embeddings": int(
                keys.get("rope.scaling.original_context_length", 65536)
            ),
        },
    }


def write_folder(folder: Path, config: dict[str, Any], tensors: Tensors) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config["vocab_size"])
    write_safetensors(folder / "model.safetensors", tensors, "F32")
    return folder
