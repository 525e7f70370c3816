"""Qwen3.5 and its successors, whose layers are mostly gated delta nets."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from . import formats as f
from .architectures import Architecture, Mixture
from .formats import Format
from .model import Model
from .rng import Stream
from .tokenizer import BOS_ID, NON_TEXT_IDS
from .writer import next_prime


@dataclass(frozen=True, kw_only=True)
class Qwen35(Architecture):
    """Three gated delta-net layers, then one of gated attention."""

    arch = "qwen35"
    min_layers = 4  # llama.cpp cannot run it without an attention layer.
    state_size: ClassVar[int] = 128
    conv_kernel: ClassVar[int] = 4

    key_heads: int
    value_heads: int
    attention_interval: int = 4

    def is_recurrent(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval != 0

    def hparams(self, layers: int) -> dict[str, object]:
        return {
            **super().hparams(layers),
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "full_attention_interval": self.attention_interval,
            "ssm.conv_kernel": self.conv_kernel,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.state_size,
        }

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        model.norm(f"{blk}.attn_norm", self.width)
        self.add_sequence_mixer(model, blk, layer)
        model.norm(f"{blk}.post_attention_norm", self.width)
        self.add_feed_forward(model, blk)

    def add_sequence_mixer(self, model: Model, blk: str, layer: int) -> None:
        if self.is_recurrent(layer):
            self._add_delta_net(model, blk)
        else:
            self.add_attention(model, blk, qk_norm=True, gated=True)

    def add_feed_forward(self, model: Model, blk: str) -> None:
        self.add_ffn(model, blk)

    def add_mtp_head(self, model: Model, blk: str) -> None:
        self.add_mtp_input(model, blk)
        model.norm(f"{blk}.attn_norm", self.width)
        self.add_attention(model, blk, qk_norm=True, gated=True)
        model.norm(f"{blk}.post_attention_norm", self.width)
        self.add_feed_forward(model, blk)
        model.norm(f"{blk}.nextn.shared_head_norm", self.width, self.logit_std)

    def _add_delta_net(self, model: Model, blk: str) -> None:
        values = self.value_heads * self.state_size
        channels = 2 * self.key_heads * self.state_size + values
        model.matrix(f"{blk}.attn_qkv", self.width, channels)
        model.matrix(f"{blk}.attn_gate", self.width, values)
        model.matrix(f"{blk}.ssm_conv1d", self.conv_kernel, channels)
        model.matrix(f"{blk}.ssm_alpha", self.width, self.value_heads)
        model.matrix(f"{blk}.ssm_beta", self.width, self.value_heads)
        model.vector(f"{blk}.ssm_dt.bias", self.value_heads, -2.0, -0.5)
        model.computed(f"{blk}.ssm_a", self.value_heads, self._decay_rates)
        model.norm(f"{blk}.ssm_norm", self.state_size)
        model.matrix(f"{blk}.ssm_out", values, self.width)

    def _decay_rates(self, stream: Stream) -> np.ndarray:
        """Heads remember from a few tokens to a few hundred."""
        rates = np.resize(np.array([-1.0, -0.01, -0.2, -0.04]), self.value_heads)
        return rates * stream.uniform(0.7, 1.3, self.value_heads)


@dataclass(frozen=True, kw_only=True)
class Qwen35Moe(Qwen35, Mixture):
    arch = "qwen35moe"

    router_gain: float = 1.0  # The higher, the less the last chosen expert weighs.

    def hparams(self, layers: int) -> dict[str, object]:
        return {**super().hparams(layers), "expert_shared_feed_forward_length": self.ffn}

    def add_feed_forward(self, model: Model, blk: str) -> None:
        std = self.router_gain / math.sqrt(self.width)
        model.matrix(f"{blk}.ffn_gate_inp", self.width, self.experts, std=std)
        self.add_ffn(model, blk, "_exps", self.experts)
        model.matrix(f"{blk}.ffn_gate_inp_shexp", self.width)
        self.add_ffn(model, blk, "_shexp")


@dataclass(frozen=True, kw_only=True)
class Qwen4Exp(Qwen35Moe):
    """Qwen3.8-Flash-Next: four residual streams, an indexer, and a table of n-grams."""

    arch = "qwen4exp"
    streams: ClassVar[int] = 4
    indexer_heads: ClassVar[int] = 4
    indexer_head_size: ClassVar[int] = 128
    block_tokens: ClassVar[int] = 4
    ngram_layer: ClassVar[int] = 1
    ngram_size: ClassVar[int] = 3
    heads_per_ngram: ClassVar[int] = 8
    # Odd, and as wide as the published ones.
    multipliers: ClassVar[tuple[int, ...]] = (0x1D3A_9C47_B5E3, 0x12F8_60DB_1A79, 0x17C5_E214_8F6D)

    mixer_rank: int
    selected_tokens: int
    ngram_head_size: int
    ngram_rows: int  # Each head has the next prime number of them.

    def _head_rows(self) -> list[int]:
        sizes = [next_prime(self.ngram_rows)]
        while len(sizes) < (self.ngram_size - 1) * self.heads_per_ngram:
            sizes.append(next_prime(sizes[-1] + 1))
        return sizes

    def hparams(self, layers: int) -> dict[str, object]:
        sizes = self._head_rows()
        ratios = [0 if self.is_recurrent(i) else self.block_tokens for i in range(layers)]
        return {
            **super().hparams(layers),
            "hyper_connection.count": self.streams,
            "hyper_connection.low_rank": self.mixer_rank,
            "attention.indexer.head_count": self.indexer_heads,
            "attention.indexer.key_length": self.indexer_head_size,
            "attention.indexer.top_k": self.selected_tokens,
            "attention.compress_ratios": ratios,
            "embedding_length_per_layer_input": self.ngram_head_size,
            "ple.layers": [self.ngram_layer],
            "ple.ngram_size": self.ngram_size,
            "ple.heads_per_ngram": self.heads_per_ngram,
            "ple.conv_kernel": self.conv_kernel,
            "ple.eos_token_id": BOS_ID,  # As in the published model, not the chat's end.
            "ple.layer_multipliers": [*map(np.uint64, self.multipliers)],
            "ple.head_offsets": [*map(np.uint64, itertools.accumulate([0, *sizes[:-1]]))],
            "ple.head_vocab_sizes": [*map(np.uint64, sizes)],
        }

    def add_globals(self, model: Model) -> None:
        model.matrix("token_embd", self.width, self.vocab, std=self.embedding_std)
        model.matrix("output", self.width, self.vocab, quiet_rows=NON_TEXT_IDS)
        self._add_mixer(model, "output_hc", self.logit_std)
        rows = -(-sum(self._head_rows()) // 128) * 128
        model.matrix("per_layer_token_embd", self.ngram_head_size, rows, std=1.0)

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        if layer == self.ngram_layer:
            self._add_ngrams(model, blk)
        for name in (f"{blk}.hc_attn", f"{blk}.hc_ffn"):
            self._add_mixer(model, name)
            self._add_reader(model, f"{name}_inject", self.streams)
        self.add_sequence_mixer(model, blk, layer)
        if not self.is_recurrent(layer):
            for part, heads in (("q", self.indexer_heads), ("k", 1)):
                name = f"{blk}.indexer.{part}"
                model.matrix(f"{name}_proj", self.width, heads * self.indexer_head_size)
                model.norm(f"{name}_norm", self.indexer_head_size)
        self.add_feed_forward(model, blk)

    def add_mtp_head(self, model: Model, blk: str) -> None:
        self.add_mtp_input(model, blk, self.streams)
        self.add_layer(model, blk, self.attention_interval - 1)
        self._add_mixer(model, f"{blk}.nextn.hc_head", self.logit_std)

    def _add_mixer(self, model: Model, name: str, gain: float = 1.0) -> None:
        """Its gates pass about half, which the norm makes up for."""
        model.norm(f"{name}_norm", self.streams * self.width, 2 * gain)
        self._add_reader(model, f"{name}_down", self.mixer_rank, gain)
        model.matrix(f"{name}_up", self.mixer_rank, self.streams * self.width)

    def _add_reader(self, model: Model, name: str, rows: int, gain: float = 1.0) -> None:
        """Of all streams. Its result is divided by their number."""
        inputs = self.streams * self.width
        model.matrix(name, inputs, rows, std=self.streams / (2 * gain * math.sqrt(inputs)))

    def _add_ngrams(self, model: Model, blk: str) -> None:
        inputs, outputs = len(self._head_rows()) * self.ngram_head_size, self.streams * self.width
        model.matrix(f"{blk}.ple_key", inputs, outputs)
        model.matrix(f"{blk}.ple_value", inputs, self.width)
        model.matrix(f"{blk}.ple_conv1d", self.conv_kernel, outputs)
        for name in ("key", "query", "conv"):
            model.norm(f"{blk}.ple_norm_{name}", outputs)


def mtp_head_of(model: Model) -> Model:
    """As in llama.cpp's mtp-*.gguf: all the metadata, the head, and what is outside the layers."""
    if "nextn_predict_layers" not in model.hparams:
        raise ValueError(f"{model.name} has no MTP head")
    layers = tuple(f"blk.{layer}." for layer in range(model.layers))
    return replace(model, tensors=[t for t in model.tensors if not t.name.startswith(layers)])


def _deal(names: list[str], counts: dict[Format, int]) -> dict[str, Format]:
    """Scatters so many tensors of each format among the names."""
    deck = [kind for kind, count in counts.items() for _ in range(count)]
    order = sorted(range(len(deck)), key=lambda i: i * (math.sqrt(5) - 1) / 2 % 1)
    return dict(zip(names, (deck[i] for i in order), strict=True))


def gsq_rco_formats(model: Qwen4Exp) -> dict[str, Format]:
    """Of the matrices whose format varies in the published GSQ-RCO Q2_0 file.

    That file has as many tensors of each format. Which tensor has which is made up here.
    """
    delta_net = ("attn_qkv", "attn_gate", "ssm_out")
    attention = ("attn_q", "attn_k", "attn_v", "attn_output")
    wide = [
        f"blk.{layer}.{role}"
        for layer in range(model.layers)
        for role in (
            *(delta_net if model.is_recurrent(layer) else attention),
            *("ffn_gate_shexp", "ffn_up_shexp"),
        )
    ]
    narrow = [f"blk.{layer}.ffn_down_shexp" for layer in range(model.layers)]  # Rows of 640.
    return {
        **_deal(wide, {f.Q2_0: 41, f.Q3_K: 90, f.IQ4_XS: 56, f.Q4_K: 38, f.Q5_K: 15, f.Q6_K: 12}),
        **_deal(narrow, {f.Q2_0: 16, f.Q4_0: 16, f.IQ4_NL: 7, f.Q5_0: 7, f.Q8_0: 2}),
        **{"token_embd": f.Q3_K, "output": f.Q5_K, f"blk.{model.ngram_layer}.ple_key": f.Q2_0},
    }
