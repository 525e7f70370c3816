"""Drafters that come in files of their own: DFlash, DSpark, EAGLE-3 and Gemma 4's assistant."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .architectures import SCORE_STD, Architecture, Gemma4, Qwen3
from .formats import F32, I64
from .model import Model, Tensor
from .rng import Stream
from .tokenizer import BOS_ID


@dataclass(frozen=True, kw_only=True)
class Tapping(Architecture):
    """It reads the inputs of some layers of its target, and borrows the target's embedding."""

    taps: tuple[int, ...]
    draft_vocab: int = 0  # If not 0, it has an LM head for so many of the tokens.

    def hparams(self, layers: int) -> dict[str, object]:
        return {**super().hparams(layers), "target_layers": list(self.taps)}

    def add_globals(self, model: Model) -> None:
        model.matrix("fc", len(self.taps) * self.width, self.width)
        model.norm("output_norm", self.width, self.logit_std)
        if self.draft_vocab:
            model.matrix("output", self.width, self.draft_vocab)
            model.tensors.append(Tensor("d2t", (self.draft_vocab,), I64, values=self._some_tokens))

    def _some_tokens(self, stream: Stream) -> np.ndarray:
        order = stream.uniform(0, 1, self.vocab).argsort(kind="stable")
        return np.sort(order[: self.draft_vocab]).astype("<i8")


@dataclass(frozen=True, kw_only=True)
class DFlash(Tapping, Qwen3):
    arch = "dflash"

    block: int
    window: int = 0
    sliding_layers: int = 0  # The first ones.

    def hparams(self, layers: int) -> dict[str, object]:
        keys = {**super().hparams(layers), "block_size": self.block}
        if self.window:
            pattern = [layer < self.sliding_layers for layer in range(layers)]
            keys["attention.sliding_window"] = self.window
            keys["attention.sliding_window_pattern"] = pattern
        return keys

    def add_globals(self, model: Model) -> None:
        super().add_globals(model)
        model.metadata["tokenizer.ggml.mask_token_id"] = BOS_ID
        model.norm("enc.output_norm", self.width)


@dataclass(frozen=True, kw_only=True)
class DFlash2(DFlash):
    rank: int
    top_k: int
    kernel_size: int = 2
    group_size: int = 16

    def hparams(self, layers: int) -> dict[str, object]:
        return {
            **super().hparams(layers),
            "attention.causal": False,
            "conv_kernel_size": self.kernel_size,
            "conv_group_size": self.group_size,
            "selector_rank": self.rank,
            "selector_top_k": self.top_k,
        }

    def add_globals(self, model: Model) -> None:
        super().add_globals(model)
        model.matrix("selector_hidden", self.width, self.rank)
        model.matrix("selector_predecessor", self.rank, self.vocab, std=0.5)
        model.matrix("selector_successor", self.rank, self.vocab)

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        super().add_layer(model, blk, layer)
        deltas = 2 * self.kernel_size * self.width // self.group_size
        for name in (f"{blk}.attn_conv", f"{blk}.ffn_conv"):
            model.tensors.append(
                Tensor(f"{name}_base", (self.width, self.kernel_size, 2), F32, 0.6)
            )
            model.matrix(f"{name}_proj", self.width, deltas, std=0.3 / math.sqrt(self.width))


@dataclass(frozen=True, kw_only=True)
class DSpark(DFlash):
    rank: int

    def add_globals(self, model: Model) -> None:
        super().add_globals(model)
        model.matrix("markov_w1", self.rank, self.vocab, std=1.0)
        model.matrix("markov_w2", self.rank, self.draft_vocab or self.vocab)
        model.matrix("conf_proj", self.width + self.rank, 1)
        model.vector("conf_proj.bias", 1, -1.0, 1.0)


@dataclass(frozen=True, kw_only=True)
class Eagle3(Tapping):
    arch = "eagle3"

    def hparams(self, layers: int) -> dict[str, object]:
        norms = {"norm_before_fc": True, "norm_before_residual": True}
        return {**super().hparams(layers), "target_hidden_size": self.width, **norms}

    def add_globals(self, model: Model) -> None:
        super().add_globals(model)
        model.norm("enc.output_norm", len(self.taps) * self.width)

    def add_layer(self, model: Model, blk: str, layer: int) -> None:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        both = 2 * self.width
        for name in ("attn_norm", "attn_norm_2", "ffn_norm"):
            model.norm(f"{blk}.{name}", self.width)
        model.matrix(f"{blk}.attn_q", both, queries, std=SCORE_STD / math.sqrt(both))
        model.matrix(f"{blk}.attn_k", both, keys)
        model.matrix(f"{blk}.attn_v", both, keys)
        model.matrix(f"{blk}.attn_output", queries, self.width)
        self.add_ffn(model, blk)


@dataclass(frozen=True, kw_only=True)
class Gemma4Assistant(Gemma4):
    """All its layers must be `shared_kv_layers`."""

    arch = "gemma4-assistant"

    target_width: int

    def hparams(self, layers: int) -> dict[str, object]:
        own = {"embedding_length_out": self.target_width, "nextn_predict_layers": layers}
        return {**super().hparams(layers), **own}

    def add_globals(self, model: Model) -> None:
        super().add_globals(model)
        model.matrix("nextn.pre_projection", 2 * self.target_width, self.width)
        model.matrix("nextn.post_projection", self.width, self.target_width)
