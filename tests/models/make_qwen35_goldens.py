"""Records what transformers computes, in float32, for the tiny models of Qwen3.5 and later.

usage: PYTHONPATH=. python tests/models/make_qwen35_goldens.py     (needs torch and transformers)
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
from deepseek4_models import write_folder
from make_model_goldens import load, record, record_ties, save
from qwen35_models import FLASH_NEXT, MODELS, describe, hub_config, hub_tensors

from bench.synth.tokenizer import BOS_ID

# The indexer leaves keys out from token 132 on, and the reply passes a checkpoint.
PROMPT_TOKENS = 350
REPLY_TOKENS = 50


def record_model(name: str) -> None:
    model = describe(name)
    prompt = np.random.RandomState(1).randint(model.vocab, size=PROMPT_TOKENS)
    prompt[5::7] = BOS_ID  # No n-gram reaches back past it.
    with tempfile.TemporaryDirectory() as folder:
        loaded = load(write_folder(Path(folder), hub_config(model), hub_tensors(model)))
        golden = record(loaded, prompt.tolist(), REPLY_TOKENS)
        if "expert_count" in model.hparams:
            golden = record_ties(loaded, golden, ["f16", "int8"] if name == FLASH_NEXT else ["f16"])
        save(name, golden)


if __name__ == "__main__":
    for tiny in MODELS:
        record_model(tiny)
