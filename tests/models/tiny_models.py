"""Small random models as transformers saves them. Between them they use every setting that differs
between the families, every RoPE scaling, and every way of storing the weights."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from model_io import Tensors, write_safetensors

from bench.synth.tokenizer import CHAT_TEMPLATE, CONTROL_TOKENS, tokenizer_metadata

VOCAB = 512
COMMON = {
    "vocab_size": VOCAB,
    "num_hidden_layers": 2,
    "intermediate_size": 160,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,
    "tie_word_embeddings": False,
}


@dataclass(frozen=True)
class TinyModel:
    dtype: str
    settings: dict[str, Any]
    shards: int = 1


def heads(width: int, queries: int, keys: int, **more: Any) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "num_attention_heads": queries,
        "num_key_value_heads": keys,
        **more,
    }


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
ORIGINAL = {"original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 2.0}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "norm_topk_prob": True,
    "mlp_only_layers": [0],
}
ROUTER_SEED = 155  # No token's choice of experts is so close that rounding could change it.

TINY_MODELS = {
    "llama": TinyModel(
        "BF16", heads(192, 3, 1, rope_theta=5e5, rope_scaling={**LLAMA3, **ORIGINAL}), shards=3
    ),
    "mistral": TinyModel(
        "F16", heads(128, 2, 2, rope_theta=1e4, rope_scaling=LINEAR, sliding_window=None)
    ),
    "qwen2": TinyModel(
        "F32",
        heads(448, 7, 1, rope_theta=1e6, tie_word_embeddings=True, sliding_window=16),
    ),
    "qwen3": TinyModel("BF16", heads(96, 4, 2, head_dim=128, rope_parameters={**YARN, **ORIGINAL})),
    "qwen3_moe": TinyModel("F16", heads(128, 2, 1, rope_theta=1e6, **EXPERTS)),
}


def random_weights(config: dict[str, Any]) -> Tensors:
    random = np.random.RandomState(1)  # The one generator whose stream numpy never changes.
    width, ffn = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]

    def matrix(rows: int, cols: int, gain: float = 1) -> np.ndarray:
        return random.normal(0, gain / np.sqrt(cols), (rows, cols))

    def norm(length: int) -> np.ndarray:
        return random.uniform(0.5, 1.5, length)

    def network(prefix: str, hidden: int) -> Tensors:
        return {
            f"{prefix}.gate_proj.weight": matrix(hidden, width),
            f"{prefix}.up_proj.weight": matrix(hidden, width),
            f"{prefix}.down_proj.weight": matrix(width, hidden),
        }

    tensors = {"model.embed_tokens.weight": matrix(VOCAB, width, 2.5)}
    for index in range(config["num_hidden_layers"]):
        layer = {
            "input_layernorm.weight": norm(width),
            "self_attn.q_proj.weight": matrix(queries, width, 2),
            "self_attn.k_proj.weight": matrix(keys, width),
            "self_attn.v_proj.weight": matrix(keys, width),
            "self_attn.o_proj.weight": matrix(width, queries),
            "post_attention_layernorm.weight": norm(width),
        }
        if "num_experts" in config and index not in config["mlp_only_layers"]:
            router = np.random.RandomState(ROUTER_SEED).normal(size=(config["num_experts"], width))
            layer["mlp.gate.weight"] = router / np.sqrt(width)
            for expert in range(config["num_experts"]):
                layer |= network(f"mlp.experts.{expert}", config["moe_intermediate_size"])
        else:
            layer |= network("mlp", ffn)
        if config["model_type"] == "qwen2":
            for part, length in (("q", queries), ("k", keys), ("v", keys)):
                layer[f"self_attn.{part}_proj.bias"] = random.normal(0, 0.3, length)
        if config["model_type"] in ("qwen3", "qwen3_moe"):
            layer["self_attn.q_norm.weight"] = 1.5 * norm(size)
            layer["self_attn.k_norm.weight"] = norm(size)
        tensors |= {f"model.layers.{index}.{name}": values for name, values in layer.items()}
    # Random signs keep a tied model from always predicting the token that it has just read.
    tensors["model.norm.weight"] = norm(width) * random.choice([-1, 1], width)
    if not config["tie_word_embeddings"]:
        tensors["lm_head.weight"] = matrix(VOCAB, width, 2.5)
    return {name: values.astype("<f4") for name, values in tensors.items()}


def write_tokenizer(folder: Path, vocab: int) -> None:
    """The model generator's vocabulary, in which no two tokens have the same text."""
    keys: dict[str, Any] = tokenizer_metadata(vocab, add_bos=False)
    ids = {token: index for index, token in enumerate(keys["tokenizer.ggml.tokens"])}
    tokenizer = {
        "added_tokens": [{"id": ids[t], "content": t, "special": True} for t in CONTROL_TOKENS],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": ids, "merges": keys["tokenizer.ggml.merges"]},
    }
    first, _, last = CONTROL_TOKENS
    settings = {"bos_token": first, "eos_token": last, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tiny_model(name: str, folder: Path) -> Path:
    model = TINY_MODELS[name]
    config = {"model_type": name, **COMMON, **model.settings}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, VOCAB)
    tensors = random_weights(config)
    if model.shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, model.dtype)
        return folder

    files = [f"model-{i + 1:05}-of-{model.shards:05}.safetensors" for i in range(model.shards)]
    file_of = {tensor: files[i % model.shards] for i, tensor in enumerate(tensors)}
    for file in files:
        shard = {tensor: values for tensor, values in tensors.items() if file_of[tensor] == file}
        write_safetensors(folder / file, shard, model.dtype)
    index = {"metadata": {}, "weight_map": file_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
