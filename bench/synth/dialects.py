"""DeepSeek-V4 as three engines store it: each has its own tensor types, and its own keys."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from . import formats as f
from .architectures import DeepSeek4
from .model import Model

_FLOAT_ROLES = (
    *("token_embd", "ffn_gate_inp", "output_hc_fn", "hc_attn_fn", "hc_ffn_fn"),
    *("indexer.proj", "attn_compressor_ape", "indexer_compressor_ape"),
    *(f"{owner}_compressor_{part}" for owner in ("attn", "indexer") for part in ("kv", "gate")),
)

# By role. All other matrices are Q8_0, or ROCmFP4 for Lucebox.
LLAMA_CPP_FORMATS = {
    **{role: f.F32 if "hc_" in role or "_ape" in role else f.BF16 for role in _FLOAT_ROLES},
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), f.MXFP4),
    "output": f.BF16,
}
DS4_FORMATS = {
    **dict.fromkeys((*_FLOAT_ROLES, "indexer.attn_q_b"), f.F16),
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), f.IQ2_XXS),
    "ffn_down_exps": f.Q2_K,
}
# Its quantiser need not spare the router or the mixers.
LUCEBOX_FORMATS = {
    **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), f.ROCMFP2),
    **dict.fromkeys(("ffn_gate_inp", "hc_attn_fn", "attn_compressor_ape"), f.Q8_0),
    "ffn_down_exps": f.ROCMFP3,
    "token_embd": f.Q6_K,
}


@dataclass(frozen=True, kw_only=True)
class Dialect(DeepSeek4):
    without: tuple[str, ...] = ()  # The starts of keys that it leaves out.
    more: dict[str, object] = field(default_factory=dict)

    def hparams(self, layers: int) -> dict[str, object]:
        keys = {**super().hparams(layers), **self.more}
        del keys["feed_forward_length"]
        return {key: value for key, value in keys.items() if not key.startswith(self.without)}

    def add_globals(self, model: Model) -> None:
        super().add_globals(model)
        # One more for the layer of multi-token prediction, which lies in another file.
        model.hparams["attention.compress_ratios"] = [*self.compress_ratios[: model.layers], 0]


def for_llama_cpp(base: DeepSeek4) -> Dialect:
    shared_limits = [base.swiglu_limit / 2] * base.layers
    return Dialect(
        **vars(base), more={"nextn_predict_layers": 1, "swiglu_clamp_shexp": shared_limits}
    )


def for_ds4(base: DeepSeek4) -> Dialect:
    return Dialect(
        **vars(base),
        without=("swiglu_clamp_shexp", "rope.scaling.type", "expert_gating_func"),
        more={
            "vocab_size": base.vocab,
            "nextn_predict_layers": 1,
            "rope.scaling.original_context_length": np.uint64(base.yarn_context),
        },
    )


def for_lucebox(base: DeepSeek4) -> Dialect:
    """The keys that it leaves out then have V4-Flash's values, whatever `base` says."""
    defaults = ("rope.freq_base", "rope.scaling.", "attention.compress_rope", "swiglu_clamp")
    return Dialect(**vars(base), without=defaults, more={"vocab_size": base.vocab})
