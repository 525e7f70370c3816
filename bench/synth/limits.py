"""The rates that an H100 cannot pass on a model, as the top of bench/targets.toml defines them."""

from __future__ import annotations

from typing import NamedTuple, cast

from .model import Model, Tensor

FLOPS = 688e12
BYTES_PER_S = 3.03e12


class Limits(NamedTuple):
    prefill_tok_s: float
    decode_tok_s: float


def limits(model: Model) -> Limits:
    """For a model in which every token passes through every layer."""
    keys = cast("dict[str, int]", model.hparams)
    routed = keys.get("expert_used_count", 1) / keys.get("expert_count", 1)

    def share(tensor: Tensor) -> float:
        return routed if "_exps" in tensor.name else 1

    by_name = {tensor.name: tensor for tensor in model.tensors}
    head = by_name.get("output.weight") or by_name["token_embd.weight"]
    layers = [t for t in model.tensors if t.name.startswith("blk.") and "tid2eid" not in t.name]
    matrices = [t for t in layers if len(t.shape) > 1 and t.name.endswith(".weight")]
    return Limits(
        FLOPS / sum(2 * t.weights * share(t) for t in matrices),
        BYTES_PER_S / (head.size + sum(t.size * share(t) for t in layers)),
    )
