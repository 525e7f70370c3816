"""Write a random-weight Qwen3 as a folder of quantised safetensors.

python -m bench.synth.safetensors qwen3-8b-fp8 FOLDER
"""

from __future__ import annotations

import argparse
import json
import struct
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from . import formats as f
from . import packing
from .architectures import Qwen3
from .model import Mix, Tensor
from .packing import Packing, Part
from .presets import QWEN3_8B, describe
from .tokenizer import BOS_ID, CHAT_TEMPLATE, CONTROL_TOKENS, EOS_ID, tokenizer_metadata
from .writer import Contents

FOLDERS: dict[str, tuple[Qwen3, Packing]] = {
    "qwen3-8b-fp8": (QWEN3_8B, packing.FP8),
    "qwen3-8b-gptq": (QWEN3_8B, packing.GPTQ),
    "qwen3-8b-awq": (QWEN3_8B, packing.AWQ),
    "qwen3-8b-w4a16": (QWEN3_8B, packing.W4A16),
    "qwen3-8b-nvfp4": (QWEN3_8B, packing.NVFP4),
    "qwen3-8b-mxfp4": (QWEN3_8B, packing.MXFP4),
}

_BF16 = Mix(32, lambda *_: f.BF16)
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


def _parts(tensor: Tensor, method: Packing) -> list[Part]:
    *block, role, _ = tensor.name.split(".")
    stem = f"model.layers.{block[1]}.{_NAMES[role]}" if block else _NAMES[role]
    if block and len(tensor.shape) == 2:
        return packing.pack(tensor, stem, method)
    return [Part(tensor.format.name, replace(tensor, name=f"{stem}.weight"))]


def _write_weights(parts: list[Part], seed: int, path: Path) -> None:
    parts = sorted(parts, key=lambda part: -part.tensor.format.block_bytes)  # So all are aligned.
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for part in parts:
        tensor = part.tensor
        span = [offset, offset := offset + tensor.size]
        entries[tensor.name] = {
            "dtype": part.dtype,
            "shape": tensor.shape[::-1],
            "data_offsets": span,
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    contents = Contents(seed)
    with path.open("wb") as out:
        out.write(struct.pack("<Q", len(header)) + header)
        for part in parts:
            out.writelines(chunk.data for chunk in contents.chunks(part.tensor))


def _config(model: Qwen3, layers: int, method: Packing) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "torch_dtype": "bfloat16",
        "vocab_size": model.vocab,
        "max_position_embeddings": model.context,
        "num_hidden_layers": layers,
        "hidden_size": model.width,
        "intermediate_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "rope_theta": model.rope_base,
        "rms_norm_eps": model.eps,
        "tie_word_embeddings": model.tied,
        "bos_token_id": BOS_ID,
        "eos_token_id": EOS_ID,
        "quantization_config": method.config,
    }


def _tokenizer(vocab: int) -> dict[str, Any]:
    gguf: dict[str, Any] = tokenizer_metadata(vocab, add_bos=False)
    ids = {text: token for token, text in enumerate(gguf["tokenizer.ggml.tokens"])}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "added_tokens": [
            {"id": ids[text], "content": text, "special": True, **plain} for text in CONTROL_TOKENS
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": ids, "merges": gguf["tokenizer.ggml.merges"]},
    }


def write_folder(
    architecture: Qwen3, method: Packing, seed: int, path: Path, layers: int | None = None
) -> None:
    """`path` must be new or empty, and appears only once it is complete."""
    if path.exists() and any(path.iterdir()):
        raise OSError(f"{path} is not empty")
    model = describe(path.name, architecture, _BF16, layers)
    parts = [part for tensor in model.tensors for part in _parts(tensor, method)]
    documents = {
        "config.json": _config(architecture, model.layers, method),
        "tokenizer.json": _tokenizer(model.vocab),
        "tokenizer_config.json": {"eos_token": CONTROL_TOKENS[-1], "chat_template": CHAT_TEMPLATE},
    }
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        unfinished = Path(scratch, "model")
        unfinished.mkdir()
        for name, document in documents.items():
            (unfinished / name).write_text(json.dumps(document))
        _write_weights(parts, seed, unfinished / "model.safetensors")
        unfinished.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("preset", choices=FOLDERS)
    parser.add_argument("out", metavar="FOLDER", type=Path)
    parser.add_argument("--seed", type=int, default=1, metavar="N", help="default: 1")
    parser.add_argument("--layers", type=int, metavar="N", help="keep only the first N layers")
    args = parser.parse_args()
    try:
        write_folder(*FOLDERS[args.preset], args.seed, args.out, args.layers)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
