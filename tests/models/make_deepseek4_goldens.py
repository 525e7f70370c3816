"""Records what transformers computes, in float32, for the generator's tiny DeepSeek-V4 models.

usage: PYTHONPATH=.:tests python tests/models/make_deepseek4_goldens.py
                                                       (needs torch, transformers and gguf)
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import byte_scaled
import gguf
import numpy as np
from deepseek4_models import DIALECTS, TINY, decode_plain, hub_config, hub_tensors, write_folder
from make_model_goldens import load, record, record_ties, save

from bench.synth import build_model
from bench.synth.model import Tensor


def decode(tensor: Tensor, data: bytes) -> np.ndarray:
    name = tensor.format.name
    blocks = np.frombuffer(data, np.uint8).reshape(-1, tensor.format.block_bytes)
    if name in byte_scaled.ROCM_TYPES:
        return np.asarray(byte_scaled.decode(name, blocks))
    if name == "I32":
        return decode_plain(tensor, data)
    return np.asarray(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]))


def record_preset(preset: str, prompt_tokens: int, reply_tokens: int, operands: list[str]) -> None:
    config = hub_config(preset)
    with tempfile.TemporaryDirectory() as folder:
        model = load(write_folder(Path(folder), config, hub_tensors(preset, decode)))
        # transformers' settings have one limit for all experts.
        limits = build_model(preset).hparams.get("swiglu_clamp_shexp")
        if isinstance(limits, list):
            for layer, limit in zip(model.model.layers, limits, strict=True):
                layer.mlp.shared_experts.limit = limit
        prompt = np.random.RandomState(1).randint(config["vocab_size"], size=prompt_tokens)
        save(preset, record_ties(model, record(model, prompt.tolist(), reply_tokens), operands))


if __name__ == "__main__":
    # Each reply completes a block of 128 tokens.
    record_preset(TINY, 610, 48, ["f16"])
    for dialect in DIALECTS:
        record_preset(dialect, 244, 24, ["f16", "int8"])
