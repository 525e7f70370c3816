"""gpt-oss, GLM-4.7-Flash, LFM2's MoE and Nemotron 3, named as llama.cpp names them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from .architectures import SCORE_STD, Mixture
from .formats import F32
from .model import Model, Tensor


def _floats(model: Model, name: str, *shape: int, std: float) -> None:
    model.tensors.append(Tensor(name, shape, F32, std))


@dataclass(frozen=True, kw_only=True)
class GptOss(Mixture):
    arch = "gpt-oss"

    window: int
    yarn_context: int

    def hparams(self, layers: int) -> dict[str, object]:
        return {
            **super().hparams(layers),
            "attention.sliding_window": self.window,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": self.context / self.yarn_context,
            "rope.scaling.original_context_length": self.yarn_context,
        }

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        model.norm(f"{blk}.attn_norm", self.width)
        self.add_attention(model, blk, qk_norm=False)
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        for part, size in {"q": queries, "k": keys, "v": keys, "output": self.width}.items():
            model.vector(f"{blk}.attn_{part}.bias", size, -0.2, 0.2)
        model.vector(f"{blk}.attn_sinks.weight", self.heads, 1.0, 5.0)
        model.norm(f"{blk}.post_attention_norm", self.width)
        model.matrix(f"{blk}.ffn_gate_inp", self.width, self.experts)
        model.vector(f"{blk}.ffn_gate_inp.bias", self.experts, -0.1, 0.1)
        self.add_ffn(model, blk, "_exps", self.experts)
        for part, size in {"gate": self.ffn, "up": self.ffn, "down": self.width}.items():
            _floats(model, f"{blk}.ffn_{part}_exps.bias", size, self.experts, std=0.3)


@dataclass(frozen=True, kw_only=True)
class SigmoidMixture(Mixture):
    """It routes by sigmoid scores. Some layers have a dense FFN, or a shared one, of `wide_ffn`."""

    wide_ffn: int

    def hparams(self, layers: int) -> dict[str, object]:
        extra = {"expert_gating_func": 2, "expert_weights_norm": True}
        return {**super().hparams(layers), "feed_forward_length": self.wide_ffn, **extra}

    def add_choice_bias(self, model: Model, blk: str) -> None:
        bias = 0.5 / self.experts
        model.vector(f"{blk}.exp_probs_b.bias", self.experts, -bias, bias)

    def add_gated_ffn(self, model: Model, blk: str, *, dense: bool) -> None:
        if not dense:
            self.add_experts(model, blk)
            self.add_choice_bias(model, blk)
            return
        model.norm(f"{blk}.ffn_norm", self.width)
        for part in "gate", "up":
            model.matrix(f"{blk}.ffn_{part}", self.width, self.wide_ffn)
        model.matrix(f"{blk}.ffn_down", self.wide_ffn, self.width)


@dataclass(frozen=True, kw_only=True)
class Glm4MoeLite(SigmoidMixture):
    """`head_size` is that of keys and values before absorption."""

    arch = "deepseek2"
    latent: ClassVar[int] = 512
    rotated: ClassVar[int] = 64

    q_rank: int

    def hparams(self, layers: int) -> dict[str, object]:
        return {
            **super().hparams(layers),
            "attention.key_length": self.latent + self.rotated,
            "attention.value_length": self.latent,
            "attention.key_length_mla": self.head_size,
            "attention.value_length_mla": self.head_size,
            "attention.q_lora_rank": self.q_rank,
            "attention.kv_lora_rank": self.latent,
            "rope.dimension_count": self.rotated,
            "leading_dense_block_count": 1,
            "expert_shared_count": 1,
            "expert_weights_scale": 1.8,
        }

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        model.norm(f"{blk}.attn_norm", self.width)
        model.matrix(f"{blk}.attn_q_a", self.width, self.q_rank)
        model.norm(f"{blk}.attn_q_a_norm", self.q_rank, SCORE_STD)
        model.matrix(f"{blk}.attn_q_b", self.q_rank, self.heads * self.head_size)
        model.matrix(f"{blk}.attn_kv_a_mqa", self.width, self.latent + self.rotated)
        model.norm(f"{blk}.attn_kv_a_norm", self.latent)
        unrotated, std = self.head_size - self.rotated, 1 / math.sqrt(self.latent)
        model.matrix(f"{blk}.attn_k_b", unrotated, self.latent, self.heads, std=std)
        model.matrix(f"{blk}.attn_v_b", self.latent, self.head_size, self.heads)
        model.matrix(f"{blk}.attn_output", self.heads * self.head_size, self.width)
        self.add_gated_ffn(model, blk, dense=layer == 0)
        if layer > 0:
            self.add_ffn(model, blk, "_shexp")


@dataclass(frozen=True, kw_only=True)
class Hybrid(SigmoidMixture):
    pattern: str  # A letter for each layer, and * for attention.

    def hparams(self, layers: int) -> dict[str, object]:
        kv_heads = [self.kv_heads * (kind == "*") for kind in self.pattern[:layers]]
        return {**super().hparams(layers), "attention.head_count_kv": kv_heads}


@dataclass(frozen=True, kw_only=True)
class Lfm2Moe(Hybrid):
    arch = "lfm2moe"
    add_bos = True
    min_layers = 3
    dense_layers: ClassVar[int] = 2
    output_norm = "token_embd_norm"

    tied: bool = True

    def hparams(self, layers: int) -> dict[str, object]:
        extra = {"shortconv.l_cache": 3, "leading_dense_block_count": self.dense_layers}
        return {**super().hparams(layers), **extra}

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        model.norm(f"{blk}.attn_norm", self.width)
        if self.pattern[layer] == "*":
            self.add_attention(model, blk, qk_norm=True)
        else:
            model.matrix(f"{blk}.shortconv.in_proj", self.width, 3 * self.width)
            _floats(model, f"{blk}.shortconv.conv.weight", 3, self.width, std=0.3)
            model.matrix(f"{blk}.shortconv.out_proj", self.width, self.width)
        self.add_gated_ffn(model, blk, dense=layer < self.dense_layers)


@dataclass(frozen=True, kw_only=True)
class NemotronHMoe(Hybrid):
    """In `pattern`, M is Mamba-2 and E an MoE."""

    arch = "nemotron_h_moe"
    min_layers = 6
    state_size: ClassVar[int] = 128
    mamba_head_size: ClassVar[int] = 64

    mamba_heads: int
    groups: int

    def hparams(self, layers: int) -> dict[str, object]:
        return {
            **super().hparams(layers),
            "feed_forward_length": [self.ffn * (kind == "E") for kind in self.pattern[:layers]],
            "expert_shared_feed_forward_length": self.wide_ffn,
            "expert_shared_count": 1,
            "expert_weights_scale": 2.5,
            "ssm.conv_kernel": 4,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.groups,
            "ssm.inner_size": self.mamba_heads * self.mamba_head_size,
            "ssm.time_step_rank": self.mamba_heads,
        }

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        model.norm(f"{blk}.attn_norm", self.width)
        if self.pattern[layer] == "*":
            self.add_attention(model, blk, qk_norm=False)
        elif self.pattern[layer] == "M":
            self._add_mamba(model, blk)
        else:
            model.matrix(f"{blk}.ffn_gate_inp", self.width, self.experts)
            self.add_choice_bias(model, blk)
            self._add_ungated(model, blk, "_exps", self.ffn, self.experts)
            self._add_ungated(model, blk, "_shexp", self.wide_ffn)

    def _add_ungated(self, model: Model, blk: str, suffix: str, size: int, *stack: int) -> None:
        model.matrix(f"{blk}.ffn_up{suffix}", self.width, size, *stack)
        model.matrix(f"{blk}.ffn_down{suffix}", size, self.width, *stack, std=0.3 / math.sqrt(size))

    def _add_mamba(self, model: Model, blk: str) -> None:
        heads, inner = self.mamba_heads, self.mamba_heads * self.mamba_head_size
        convolved = inner + 2 * self.groups * self.state_size
        model.matrix(f"{blk}.ssm_in", self.width, inner + convolved + heads)
        _floats(model, f"{blk}.ssm_conv1d.weight", 4, convolved, std=0.5)
        model.vector(f"{blk}.ssm_conv1d.bias", convolved, -0.2, 0.2)
        model.vector(f"{blk}.ssm_dt.bias", heads, -4.0, -1.0)
        model.vector(f"{blk}.ssm_a", heads, -1.0, -0.05)
        model.vector(f"{blk}.ssm_d", heads, 0.5, 1.5)
        model.norm(f"{blk}.ssm_norm", inner)
        model.matrix(f"{blk}.ssm_out", inner, self.width)
