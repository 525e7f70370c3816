"""Reads and writes small models with numpy alone, and turns a safetensors folder into a GGUF file.

usage: python tests/models/model_io.py FOLDER OUT.gguf [F16|Q8_0|Q4_0]
"""

from __future__ import annotations

import json
import re
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]  # In float32, whatever a file holds.

DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "BOOL": "?", "U8": "u1"}
GGUF_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q8_0": 8}
GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.gate.": "ffn_gate_inp.",
    "mlp.": "ffn_",
    "_proj": "",
}


def quantise(blocks: np.ndarray, dtype: str) -> bytes:
    """With the rounding of llama.cpp's reference."""
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1, keepdims=True), axis=1)
    scales = np.abs(extremes) / 127 if dtype == "Q8_0" else extremes / -8
    steps = blocks * (1 / np.where(scales != 0, scales, 1))
    if dtype == "Q8_0":
        codes = np.trunc(steps.astype("f8") + np.copysign(0.5, steps)).astype("i1").view("u1")
    else:
        nibbles = np.minimum(steps + 8.5, 15).astype("u1")
        codes = nibbles[:, :16] | nibbles[:, 16:] << 4
    return np.hstack([scales.astype("<f2").view("u1"), codes]).tobytes()


def encode(values: np.ndarray, dtype: str) -> bytes:
    if dtype == "BF16":
        return (values.view("<u4") >> 16).astype("<u2").tobytes()
    if dtype in ("Q8_0", "Q4_0"):
        return quantise(values.reshape(-1, 32), dtype)
    return values.astype(DTYPES[dtype]).tobytes()


def counted(data: bytes) -> bytes:
    return struct.pack("<Q", len(data)) + data


def write_safetensors(path: Path, tensors: Tensors, dtype: str) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    data = bytearray()
    for name, values in tensors.items():
        begin = len(data)
        stored = {"i": "I64", "b": "BOOL", "u": "U8"}.get(values.dtype.kind, dtype)
        data += encode(values, stored)
        header[name] = {"dtype": stored, "shape": values.shape, "data_offsets": [begin, len(data)]}
    path.write_bytes(counted(json.dumps(header).encode()) + data)


def read_safetensors(folder: Path) -> Tensors:
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        file = memoryview(path.read_bytes())
        start = 8 + int.from_bytes(file[:8], "little")
        for name, entry in json.loads(bytes(file[8:start])).items():
            if name == "__metadata__":
                continue
            begin, end = entry["data_offsets"]
            values = np.frombuffer(file[start + begin : start + end], DTYPES[entry["dtype"]])
            if entry["dtype"] == "BF16":
                values = (values.astype("<u4") << 16).view("<f4")
            tensors[name] = values.astype("<f4").reshape(entry["shape"])
    return tensors


def gguf_value(value: Any, signed: bool = False) -> tuple[bytes, bytes]:
    """Its type and its contents. llama.cpp wants integers signed in lists alone."""
    if isinstance(value, str):
        return struct.pack("<I", 8), counted(value.encode())
    if isinstance(value, list):
        items = [gguf_value(item, signed=True) for item in value]
        contents = b"".join(item for _, item in items)
        return struct.pack("<I", 9), items[0][0] + struct.pack("<Q", len(items)) + contents
    integer = (5, "<i") if signed else (4, "<I")
    type_id, code = {bool: (7, "<?"), int: integer, float: (6, "<f")}[type(value)]
    return struct.pack("<I", type_id), struct.pack(code, value)


def write_gguf(path: Path, metadata: dict[str, Any], tensors: Tensors, matrix_type: str) -> None:
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        header += counted(key.encode()) + b"".join(gguf_value(value))
    data = bytearray()
    for name, values in tensors.items():
        dtype = matrix_type if values.ndim == 2 else "F32"
        if dtype == "Q4_0" and not name.startswith("blk."):
            dtype = "Q8_0"
        layout = (values.ndim, *reversed(values.shape), GGUF_TYPES[dtype], len(data))
        header += counted(name.encode()) + struct.pack(f"<I{values.ndim}QIQ", *layout)
        data += encode(values, dtype)
        data += bytes(-len(data) % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + data)


def tokenizer_keys(folder: Path) -> dict[str, Any]:
    """For a byte-level tokenizer that splits as SmolLM2's does."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    control = {token["id"] for token in tokenizer["added_tokens"]}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocab, key=vocab.get),
        "tokenizer.ggml.token_type": [3 if i in control else 1 for i in range(len(vocab))],
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.bos_token_id": vocab[settings["bos_token"]],
        "tokenizer.ggml.eos_token_id": vocab[settings["eos_token"]],
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": settings["chat_template"],
    }


def architecture_keys(config: dict[str, Any], head_size: int) -> dict[str, Any]:
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if "num_experts" in config:
        keys["expert_count"] = config["num_experts"]
        keys["expert_used_count"] = config["num_experts_per_tok"]
        keys["expert_feed_forward_length"] = config["moe_intermediate_size"]
    if "rope_type" in rope:
        if rope["rope_type"] not in ("linear", "yarn"):
            raise ValueError(f"cannot convert {rope['rope_type']} scaling")
        keys["rope.scaling.type"] = rope["rope_type"]
        keys["rope.scaling.factor"] = rope["factor"]
    if "original_max_position_embeddings" in rope:
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return keys


def stack_experts(tensors: Tensors, template: str) -> Tensors:
    """Each stack is named by `template`, in which \\1 is "gate", "up" or "down"."""
    others: Tensors = {}
    stacks: dict[str, list[np.ndarray]] = {}
    for name, values in tensors.items():
        stack, found = re.subn(r"experts\.\d+\.(\w+)_proj\.weight", template, name)
        if found:
            stacks.setdefault(stack, []).append(values)
        else:
            others[name] = values
    return others | {name: np.stack(parts) for name, parts in stacks.items()}


def gguf_contents(folder: Path) -> tuple[dict[str, Any], Tensors]:
    config = json.loads((folder / "config.json").read_text())
    arch = config["model_type"].replace("mistral", "llama").replace("_", "")
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    tensors = {}
    for name, values in stack_experts(read_safetensors(folder), r"\1_exps.weight").items():
        if arch == "llama" and ("q_proj" in name or "k_proj" in name):  # Pairs become adjacent.
            halves = values.reshape(-1, 2, head_size // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        for old, new in GGUF_NAMES.items():
            name = name.replace(old, new)
        tensors[name] = values
    keys = {f"{arch}.{key}": value for key, value in architecture_keys(config, head_size).items()}
    return {"general.architecture": arch, **keys, **tokenizer_keys(folder)}, tensors


def convert_to_gguf(folder: Path, path: Path, matrix_type: str = "F16") -> Path:
    write_gguf(path, *gguf_contents(folder), matrix_type)
    return path


def refusal_of(tessera: Path, model: Path) -> str:
    result = subprocess.run(
        [tessera, "bench", "-m", model, "--device", "cpu"], capture_output=True, text=True
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    convert_to_gguf(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
