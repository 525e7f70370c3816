"""Tiny multimodal models, laid out as save_pretrained and llama.cpp's converter wrote them.

A golden from make_vision_goldens.py holds the saved configs, each tensor's name and shape, and how
the converter made each of its tensors. The weights follow from their names.
"""

from __future__ import annotations

import base64
import io
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from model_io import Tensors, tokenizer_keys, write_gguf, write_safetensors
from PIL import Image, ImageDraw
from tiny_models import VOCAB, write_tokenizer

Golden = dict[str, Any]

DATA = Path(__file__).parent / "data"
MODELS = ["smolvlm", "gemma3", "qwen3_vl", "qwen3_5", "gemma4-e", "gemma4", "gemma4_unified"]
FLASH_NEXT = "qwen4_exp"  # llama.cpp's converter lacks it, so only its projector is converted.
SPECIAL = [
    *("<pad>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image>", "<|image|>", "<image|>", "<|video|>", "<|audio|>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
]
PLAIN = VOCAB - len(SPECIAL)
IDS = {token: PLAIN + index for index, token in enumerate(SPECIAL)}
TEMPLATE = (
    "<|startoftext|>{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else 'MARKER' }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}<|im_start|>"
)
# Text, or an image's width and height.
PROMPTS: list[list[Any]] = [
    ["see", (97, 61)],
    [(23, 150), "and then", (211, 190), "so"],
    [(1, 1)],
]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What shapes and colors do you see?"

# What the converter does to a tensor, before it gives it its shape.
CONVERSIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "copy": lambda x: x,
    "add one": lambda x: x + 1,
    "decay": lambda x: -np.exp(x),
    "adjacent pairs": lambda x: x.reshape(-1, 2, 32, x.shape[-1]).swapaxes(1, 2),
    "first frame": lambda x: x[:, :, 0],
    "second frame": lambda x: x[:, :, 1],
    "channels first": lambda x: x.reshape(*x.shape[:-1], -1, 3).swapaxes(-1, -2),
    "axes first": lambda x: x.swapaxes(0, 1),
}


def read_golden(name: str) -> Golden:
    return json.loads((DATA / f"{name}.json").read_text())


def picture(width: int, height: int) -> Image.Image:
    """Blocks of colour with noise, so that both the layout and the filter matter."""
    random = np.random.RandomState([width, height])
    blocks = random.randint(256, size=(height // 13 + 1, width // 13 + 1, 3))
    pixels = blocks.repeat(13, 0).repeat(13, 1)[:height, :width]
    return Image.fromarray(
        (pixels + random.randint(-40, 40, pixels.shape)).clip(0, 255).astype("u1")
    )


def drawing() -> Image.Image:
    image = Image.new("RGB", (420, 200), "white")
    ImageDraw.Draw(image).ellipse((30, 30, 170, 170), "red")
    ImageDraw.Draw(image).rectangle((250, 35, 380, 165), "blue")
    return image


def image_part(image: Image.Image) -> dict[str, Any]:
    file = io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def weight(golden: Golden, name: str, shape: list[int]) -> np.ndarray:
    random = np.random.RandomState([golden["seed"], zlib.crc32(name.encode())])
    family = golden["files"]["config.json"]["model_type"]
    if name.endswith(("_min", "_max")):  # Each clips some values, and no two are alike.
        return random.uniform(1, 2, shape) * (1 if name.endswith("_max") else -1)
    if name.endswith(("A_log", "dt_bias")):
        return random.uniform(-4, -2, shape)
    if name.endswith("bias"):
        return random.normal(0, 2 if "std_" in name else 0.2, shape)
    if len(shape) == 1:
        values = random.uniform(0.5, 1.5, shape)
        if re.search(r"model\.norm\.", name):  # Or a tied model predicts what it has read.
            values *= random.choice([-1, 1], shape)
        if family.startswith("gemma4") and "q_norm" in name:  # Its scores are not scaled.
            values /= 4
        in_text = re.search("language_model|soft_emb", name) and "linear_attn" not in name
        return values - bool(in_text and family in ("gemma3", "qwen3_5", FLASH_NEXT))
    if "ngram_embedding" in name:
        return random.normal(0, 1, shape)
    if re.search("pos_embed|position_embed", name):
        return random.normal(0, 0.5, shape)
    gain = 2.5 if re.search("embed_tokens|lm_head|q_proj", name) else 1
    values = random.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape)
    if shape[0] == VOCAB:  # Replies are plain text.
        values[128:259] /= 4
        values[PLAIN:] /= 4
    return values


def weights_of(golden: Golden) -> Tensors:
    return {
        name: np.asarray(weight(golden, name, shape)).astype("<f2").astype("<f4")
        for name, shape in golden["tensors"].items()
    } | {name: np.array(values, "<i8") for name, values in golden.get("integers", {}).items()}


def write_vocabulary(folder: Path, marker: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, PLAIN)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= IDS
    tokenizer["added_tokens"] += [{"id": i, "content": t, "special": True} for t, i in IDS.items()]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = TEMPLATE.replace("MARKER", marker)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_folder(golden: Golden, folder: Path) -> Path:
    write_vocabulary(folder, golden["marker"])
    for name, contents in golden["files"].items():
        (folder / name).write_text(json.dumps(contents))
    write_safetensors(folder / "model.safetensors", weights_of(golden), "F32")
    return folder


def converted_tensors(golden: Golden, part: str) -> Tensors:
    """Of the "text" model or the "mmproj". A tensor with no source is given in full."""
    saved, tensors = weights_of(golden), {}
    for name, (shape, conversion, source) in golden[part]["tensors"].items():
        values = CONVERSIONS[conversion](saved[source]) if conversion else np.array(source, "<f4")
        tensors[name] = values.reshape(shape)
    return tensors


def write_converted(golden: Golden, folder: Path) -> tuple[Path, Path]:
    write_vocabulary(folder, golden["marker"])
    model, mmproj = folder / "model.gguf", folder / "projector.gguf"
    metadata = golden["text"]["metadata"] | tokenizer_keys(folder)
    write_gguf(model, metadata, converted_tensors(golden, "text"), "F16")
    write_gguf(mmproj, golden["mmproj"]["metadata"], converted_tensors(golden, "mmproj"), "F16")
    return model, mmproj
