"""Cuts SmolLM2 down to its first layers and a short vocabulary: under 25 MB that still have a
trained model's outliers. prompt.json holds some real text in the cut's token ids.

usage: PYTHONPATH=. python tests/models/cut_smollm2.py SMOLLM2_FOLDER OUT_FOLDER
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from logprobs import read_golden
from model_io import read_safetensors, write_safetensors
from tiny_models import write_tokenizer

LAYERS = 3
VOCAB = 2048


def cut_smollm2(source: Path, folder: Path) -> Path:
    golden = read_golden("smollm2")
    text = golden["prompt"] + golden["reply"]
    kept = list(dict.fromkeys([*text, *range(VOCAB)]))[:VOCAB]
    tensors = {
        name: values[kept] if "embed_tokens" in name else values
        for name, values in read_safetensors(source).items()
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < LAYERS
    }
    config = json.loads((source / "config.json").read_text())
    config |= {"num_hidden_layers": LAYERS, "vocab_size": VOCAB}

    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / "model.safetensors", tensors, "BF16")
    write_tokenizer(folder, VOCAB)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "prompt.json").write_text(json.dumps([kept.index(token) for token in text]))
    return folder


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    cut_smollm2(Path(sys.argv[1]), Path(sys.argv[2]))
