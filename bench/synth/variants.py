"""Families that vary another's layer, named as llama.cpp names them, and their published sizes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from . import formats as f
from .architectures import LOGIT_STD, SCORE_STD, Architecture, Llama, Mixture, Qwen3
from .families import SigmoidMixture
from .model import Mix, Model
from .qwen35 import Qwen35Moe


@dataclass(frozen=True, kw_only=True)
class Mistral3(Llama):
    arch = "mistral3"

    def add_globals(self, model: Model) -> None:
        Architecture.add_globals(self, model)  # Without Llama 3's table of frequencies.


@dataclass(frozen=True, kw_only=True)
class Granite(Mistral3):
    arch = "granite"
    add_bos = False
    logit_divisor: ClassVar[float] = 16.0

    tied: bool = True
    logit_std: float = LOGIT_STD * logit_divisor

    def hparams(self, layers: int) -> dict[str, object]:
        return {
            **super().hparams(layers),
            "attention.scale": 1 / self.head_size,
            "embedding_scale": 12.0,
            "residual_scale": 0.22,
            "logit_scale": self.logit_divisor,
        }


@dataclass(frozen=True, kw_only=True)
class Mixtral(Mixture):
    arch = "llama"
    add_bos = True

    def hparams(self, layers: int) -> dict[str, object]:
        keys = {**super().hparams(layers), "feed_forward_length": self.ffn}
        del keys["expert_feed_forward_length"]
        return keys

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        model.norm(f"{blk}.attn_norm", self.width)
        self.add_attention(model, blk, qk_norm=False)
        self.add_experts(model, blk)


@dataclass(frozen=True, kw_only=True)
class Phi3(Architecture):
    """Q, K and V are one tensor, and so are the gate and the up projection."""

    arch = "phi3"

    def hparams(self, layers: int) -> dict[str, object]:
        return {
            **super().hparams(layers),
            "attention.sliding_window": 0,
            "rope.dimension_count": self.head_size,
            "rope.scaling.original_context_length": self.context,
        }

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        model.norm(f"{blk}.attn_norm", self.width)
        model.matrix(f"{blk}.attn_qkv", self.width, queries + 2 * keys)
        model.matrix(f"{blk}.attn_output", queries, self.width)
        model.norm(f"{blk}.ffn_norm", self.width)
        model.matrix(f"{blk}.ffn_up", self.width, 2 * self.ffn)
        model.matrix(f"{blk}.ffn_down", self.ffn, self.width)


@dataclass(frozen=True, kw_only=True)
class Gemma3(Qwen3):
    arch = "gemma3"
    add_bos = True

    tied: bool = True
    window: int

    def hparams(self, layers: int) -> dict[str, object]:
        return {
            **super().hparams(layers),
            "attention.sliding_window": self.window,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        }

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        super().add_layer(model, blk, layer)
        model.norm(f"{blk}.post_attention_norm", self.width, 0.5)
        model.norm(f"{blk}.post_ffw_norm", self.width, 0.5)


@dataclass(frozen=True, kw_only=True)
class Glm4Moe(SigmoidMixture):
    """Without its MTP head."""

    arch = "glm4moe"

    def hparams(self, layers: int) -> dict[str, object]:
        return {
            **super().hparams(layers),
            "rope.dimension_count": self.head_size // 2,
            "leading_dense_block_count": 1,
            "expert_shared_count": 1,
            "expert_weights_scale": 1.0,
        }

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        model.norm(f"{blk}.attn_norm", self.width)
        self.add_attention(model, blk, qk_norm=False)
        for part, heads in {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}.items():
            model.vector(f"{blk}.attn_{part}.bias", heads * self.head_size, -0.2, 0.2)
        norm = len(model.tensors)  # The FFN's first tensor, which has another name here.
        self.add_gated_ffn(model, blk, dense=layer == 0)
        model.tensors[norm] = replace(model.tensors[norm], name=f"{blk}.post_attention_norm.weight")
        if layer > 0:
            self.add_ffn(model, blk, "_shexp")


@dataclass(frozen=True, kw_only=True)
class MiniMaxM2(SigmoidMixture):
    arch = "minimax-m2"

    def hparams(self, layers: int) -> dict[str, object]:
        return {**super().hparams(layers), "rope.dimension_count": self.head_size // 2}

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        model.norm(f"{blk}.attn_norm", self.width)
        self.add_attention(model, blk, qk_norm=False)
        model.norm(f"{blk}.attn_q_norm", self.heads * self.head_size, SCORE_STD)
        model.norm(f"{blk}.attn_k_norm", self.kv_heads * self.head_size)
        self.add_gated_ffn(model, blk, dense=False)


@dataclass(frozen=True, kw_only=True)
class Qwen3Next(Qwen35Moe):
    arch = "qwen3next"

    def hparams(self, layers: int) -> dict[str, object]:
        keys = super().hparams(layers)
        del keys["rope.dimension_sections"]
        return keys

    def add_sequence_mixer(self, model: Model, blk: str, layer: int) -> None:
        super().add_sequence_mixer(model, blk, layer)
        if self.is_recurrent(layer):
            fused = (f"{blk}.ssm_alpha.weight", f"{blk}.ssm_beta.weight")
            model.tensors = [tensor for tensor in model.tensors if tensor.name not in fused]
            model.matrix(f"{blk}.ssm_ba", self.width, 2 * self.value_heads)


def tied(mix: Mix) -> Mix:
    """An embedding that is also the LM head has the LM head's format."""
    return replace(
        mix, choose=lambda name, layers: mix.choose(name.replace("token_embd", "output"), layers)
    )


def narrow_downs(mix: Mix) -> Mix:
    """With llama.cpp's substitutes for down projections whose rows are no multiple of 256."""
    substitutes = {f.Q4_K: f.Q5_0, f.Q6_K: f.Q8_0}

    def choose(name: str, layers: int) -> f.Format:
        usual = mix.choose(name, layers)
        return substitutes[usual] if "ffn_down" in name else usual

    return replace(mix, choose=choose)


# fmt: off
MISTRAL_SMALL_3 = Mistral3(
    vocab=131072, context=131072, layers=40, width=5120, ffn=32768,
    heads=32, kv_heads=8, head_size=128, rope_base=1e9, eps=1e-5, embedding_std=4.0,
)
GRANITE_33_8B = Granite(
    vocab=49159, context=131072, layers=40, width=4096, ffn=12800,
    heads=32, kv_heads=8, head_size=128, rope_base=1e7, eps=1e-5,
)
MIXTRAL_8X7B = Mixtral(
    vocab=32000, context=32768, layers=32, width=4096, ffn=14336, experts=8, experts_used=2,
    heads=32, kv_heads=8, head_size=128, rope_base=1e6, eps=1e-5, embedding_std=4.0,
)
PHI_4 = Phi3(
    vocab=100352, context=16384, layers=40, width=5120, ffn=17920,
    heads=40, kv_heads=10, head_size=128, rope_base=2.5e5, eps=1e-5, embedding_std=4.0,
)
GEMMA3_12B = Gemma3(
    vocab=262208, context=131072, layers=48, width=3840, ffn=15360,
    heads=16, kv_heads=8, head_size=256, rope_base=1e6, window=1024,
)
GLM_45_AIR = Glm4Moe(
    vocab=151552, context=131072, layers=46, width=4096, ffn=1408, experts=128, experts_used=8,
    wide_ffn=10944, heads=96, kv_heads=8, head_size=128, rope_base=1e6, eps=1e-5,
    embedding_std=4.0,
)
MINIMAX_M2 = MiniMaxM2(
    vocab=200064, context=196608, layers=62, width=3072, ffn=1536, experts=256, experts_used=8,
    wide_ffn=1536, heads=48, kv_heads=8, head_size=128, rope_base=5e6, embedding_std=4.0,
)
QWEN3_NEXT_80B = Qwen3Next(
    vocab=151936, context=262144, layers=48, width=2048, ffn=512, experts=512, experts_used=10,
    heads=16, kv_heads=2, head_size=256, rope_base=1e7, key_heads=16, value_heads=32,
    embedding_std=4.0,
)
# fmt: on
