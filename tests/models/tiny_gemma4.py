"""Small random models like Gemma 4's E4B, 12B and 26B-A4B. Between them they use every way that
config.json has of giving the global layers' sizes, and of holding the text model."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from model_io import Tensors, tokenizer_keys, write_gguf, write_safetensors
from tiny_models import VOCAB, write_tokenizer

WIDTH, SLIDING_SIZE, GLOBAL_SIZE = 128, 256, 512
SLIDING, GLOBAL = "sliding_attention", "full_attention"
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "head_dim": SLIDING_SIZE,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 0.01,
    "final_logit_softcapping": 12.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 2e4},
        GLOBAL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}


@dataclass(frozen=True)
class TinyGemma:
    model_type: str
    global_kv_heads: int
    settings: dict[str, Any]
    seed: int = 1

    @property
    def multimodal(self) -> bool:
        return not self.model_type.endswith("_text")

    @property
    def config(self) -> dict[str, Any]:
        return {**COMMON, "num_hidden_layers": len(self.settings["layer_types"]), **self.settings}

    def kv_heads(self, kind: str) -> int:
        return int(self.config["num_key_value_heads"]) if kind == SLIDING else self.global_kv_heads

    def shares_cache(self, layer: int) -> bool:
        return bool(layer + self.config["num_kv_shared_layers"] >= self.config["num_hidden_layers"])

    def ffn_width(self, layer: int) -> int:
        doubled = self.shares_cache(layer) and self.config.get("use_double_wide_mlp")
        return int(self.config["intermediate_size"]) * (2 if doubled else 1)


TINY_GEMMAS = {
    "gemma4-e4b": TinyGemma(
        "gemma4",
        global_kv_heads=1,
        settings={
            "layer_types": [SLIDING, GLOBAL, SLIDING, GLOBAL, SLIDING, GLOBAL],
            "sliding_window": 24,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "global_head_dim": GLOBAL_SIZE,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": VOCAB,
        },
    ),
    "gemma4-12b": TinyGemma(
        "gemma4_unified",
        global_kv_heads=1,
        settings={
            "layer_types": [SLIDING, SLIDING, GLOBAL],
            "sliding_window": 70,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "attention_k_eq_v": True,
            "per_layer_config": {"02": {"head_dim": GLOBAL_SIZE, "num_key_value_heads": 1}},
        },
    ),
    "gemma4-26b": TinyGemma(
        "gemma4_text",
        global_kv_heads=2,
        settings={
            "layer_types": [SLIDING, GLOBAL],
            "sliding_window": 16,
            "num_attention_heads": 4,
            "num_key_value_heads": 4,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 64,
        },
        seed=4,  # Its closest choices of experts are far enough apart to survive rounding.
    ),
}


class Weights:
    """Each tensor under its name in safetensors, less the model's prefix, and in GGUF."""

    def __init__(self, model: TinyGemma) -> None:
        self.safetensors: Tensors = {}
        self.gguf: Tensors = {}
        self._model, self._config = model, model.config
        self._random = np.random.RandomState(model.seed)
        self._prefixes = ("", "")

        self._matrix("embed_tokens", "token_embd", VOCAB, WIDTH, 2.5)
        # Random signs keep a tied model from always predicting the token that it has just read.
        self._norm("norm", "output_norm", WIDTH, self._random.choice([-1, 1], WIDTH))
        if each := self._config["hidden_size_per_layer_input"]:
            total = each * self._config["num_hidden_layers"]
            self._matrix("embed_tokens_per_layer", "per_layer_token_embd", VOCAB, total, 2)
            self._matrix("per_layer_model_projection", "per_layer_model_proj", total, WIDTH)
            self._norm("per_layer_projection_norm", "per_layer_proj_norm", each)
        for index, kind in enumerate(self._config["layer_types"]):
            self._prefixes = (f"layers.{index}.", f"blk.{index}.")
            self._attention(kind)
            self._feed_forward(model.ffn_width(index))
            if each:
                self._matrix("per_layer_input_gate", "inp_gate", each, WIDTH, 0.5)
                self._matrix("per_layer_projection", "proj", WIDTH, each)
                self._norm("post_per_layer_input_norm", "post_norm", WIDTH)
            self._add("layer_scalar", "layer_output_scale.weight", self._random.uniform(0.6, 1, 1))

    def _add(self, safetensors: str, gguf: str, values: np.ndarray) -> None:
        """Cut to bfloat16, which float16 then holds too, but for the very smallest."""
        values = (values.astype("<f4").view("<u4") & 0xFFFF0000).view("<f4")
        self.safetensors[self._prefixes[0] + safetensors] = values
        self.gguf[self._prefixes[1] + gguf] = values

    def _matrix(self, safetensors: str, gguf: str, rows: int, cols: int, gain: float = 1) -> None:
        values = self._random.normal(0, gain / np.sqrt(cols), (rows, cols))
        self._add(f"{safetensors}.weight", f"{gguf}.weight", values)

    def _norm(self, safetensors: str, gguf: str, size: int, gain: float | np.ndarray = 1) -> None:
        values = gain * self._random.uniform(0.5, 1.5, size)
        self._add(f"{safetensors}.weight", f"{gguf}.weight", values)

    def _attention(self, kind: str) -> None:
        """Layers that share a cache get keys too, which are dead weight in some published files."""
        size = SLIDING_SIZE if kind == SLIDING else GLOBAL_SIZE
        queries = size * self._config["num_attention_heads"]
        keys = size * self._model.kv_heads(kind)
        self._norm("input_layernorm", "attn_norm", WIDTH)
        self._matrix("self_attn.q_proj", "attn_q", queries, WIDTH)
        self._norm("self_attn.q_norm", "attn_q_norm", size, 12 / np.sqrt(size))
        self._matrix("self_attn.k_proj", "attn_k", keys, WIDTH)
        self._norm("self_attn.k_norm", "attn_k_norm", size, 1 / 8)
        if kind == SLIDING or not self._config.get("attention_k_eq_v"):
            self._matrix("self_attn.v_proj", "attn_v", keys, WIDTH, 0.5)
        self._matrix("self_attn.o_proj", "attn_output", WIDTH, queries)
        self._norm("post_attention_layernorm", "post_attention_norm", WIDTH)

    def _feed_forward(self, hidden: int) -> None:
        self._norm("pre_feedforward_layernorm", "ffn_norm", WIDTH)
        self._matrix("mlp.gate_proj", "ffn_gate", hidden, WIDTH)
        self._matrix("mlp.up_proj", "ffn_up", hidden, WIDTH)
        self._matrix("mlp.down_proj", "ffn_down", WIDTH, hidden)
        self._norm("post_feedforward_layernorm", "post_ffw_norm", WIDTH)
        if self._config.get("enable_moe_block"):
            self._experts(self._config["num_experts"], self._config["moe_intermediate_size"])

    def _experts(self, count: int, hidden: int) -> None:
        normal, uniform = self._random.normal, self._random.uniform
        self._matrix("router.proj", "ffn_gate_inp", count, WIDTH, 3 * np.sqrt(WIDTH))
        self._add("router.scale", "ffn_gate_inp.scale", uniform(0.5, 1.5, WIDTH))
        self._add("router.per_expert_scale", "ffn_down_exps.scale", uniform(0.5, 1.5, count))
        gate_up = normal(0, WIDTH**-0.5, (count, 2 * hidden, WIDTH))
        self._add("experts.gate_up_proj", "ffn_gate_up_exps.weight", gate_up)
        down = normal(0, hidden**-0.5, (count, WIDTH, hidden))
        self._add("experts.down_proj", "ffn_down_exps.weight", down)
        self._norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2", WIDTH)
        self._norm("post_feedforward_layernorm_1", "post_ffw_norm_1", WIDTH)
        self._norm("post_feedforward_layernorm_2", "post_ffw_norm_2", WIDTH)


def write_tiny_gemma(name: str, folder: Path) -> Path:
    model = TINY_GEMMAS[name]
    config, prefix, tensors = model.config, "model.", {}
    if model.multimodal:
        config = {"text_config": {"model_type": f"{model.model_type}_text", **config}}
        prefix = "model.language_model."
        tensors = {
            "model.embed_vision.embedding_projection.weight": np.ones((WIDTH, 8), "<f4"),
            "model.audio_tower.layers.0.self_attn.q_proj.input_max": np.ones((), "<f4"),
        }
    tensors |= {prefix + name: values for name, values in Weights(model).safetensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": model.model_type, **config}))
    write_tokenizer(folder, VOCAB)
    write_safetensors(folder / "model.safetensors", tensors, "BF16")
    return folder


def architecture_keys(model: TinyGemma) -> dict[str, Any]:
    config = model.config
    kinds, rope = config["layer_types"], config["rope_parameters"]
    keys = {
        "block_count": len(kinds),
        "context_length": config["max_position_embeddings"],
        "embedding_length": WIDTH,
        "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
        "feed_forward_length": [model.ffn_width(layer) for layer in range(len(kinds))],
        "final_logit_softcapping": config["final_logit_softcapping"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": [model.kv_heads(kind) for kind in kinds],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.shared_kv_layers": config["num_kv_shared_layers"],
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": [kind == SLIDING for kind in kinds],
        "rope.freq_base": rope[GLOBAL]["rope_theta"],
        "rope.freq_base_swa": rope[SLIDING]["rope_theta"],
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: GLOBAL_SIZE, f"{key}_swa": SLIDING_SIZE}
    if config.get("enable_moe_block"):
        keys["expert_count"] = config["num_experts"]
        keys["expert_used_count"] = config["top_k_experts"]
        keys["expert_feed_forward_length"] = config["moe_intermediate_size"]
    return {f"gemma4.{key}": value for key, value in keys.items()}


def write_tiny_gemma_gguf(name: str, folder: Path) -> Path:
    model, path = TINY_GEMMAS[name], folder / f"{name}.gguf"
    write_tokenizer(folder, VOCAB)
    keys = {"general.architecture": "gemma4", **architecture_keys(model), **tokenizer_keys(folder)}
    pairs = GLOBAL_SIZE // 2
    divisors = np.where(np.arange(pairs) < pairs // 4, 1, 1e30).astype("<f4")
    write_gguf(path, keys, {**Weights(model).gguf, "rope_freqs.weight": divisors}, "F16")
    return path
