"""Records transformers' answers about images, and what llama.cpp's converter writes, for
tiny_vision.py. It needs torch and torchvision.

usage: PYTHONPATH=.:tests/models:LLAMA_CPP:LLAMA_CPP/gguf-py \
       python tests/vision/make_vision_goldens.py [NAME...]
"""

from __future__ import annotations

import importlib
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers as hf
from model_io import read_safetensors
from PIL import Image
from tiny_models import VOCAB
from tiny_vision import (
    CONVERSIONS,
    DATA,
    FLASH_NEXT,
    IDS,
    MODELS,
    PROMPTS,
    QUESTION,
    SMOLVLM,
    Golden,
    drawing,
    picture,
    weights_of,
    write_folder,
    write_vocabulary,
)
from torchvision.transforms.v2 import functional as vision
from transformers.models.qwen4_exp import modeling_qwen4_exp as flash_next

from bench.synth import token_bytes

REPLY, TOP = 4, 5
MARGIN = 0.06  # Between the two likeliest tokens, so that rounding cannot change a reply.
BLOCK_MARGIN = 0.003  # Likewise between the last block chosen and the next, relative to the best.
RESIZES = [((97, 61), (18, 7)), ((5, 3), (17, 9)), ((1, 1), (3, 2)), ((1000, 3), (4, 5))]
RESIZES += [((7, 19), (4, 19)), ((17, 9), (17, 4)), ((3, 2), (3, 2))]

TEXT = {"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 3}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
TEXT |= {"max_position_embeddings": 1024, "pad_token_id": IDS["<pad>"]}
TEXT |= {"bos_token_id": None, "eos_token_id": None}
WINDOWS = {"sliding_window": 48, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
GEMMA4 = TEXT | WINDOWS | {"global_head_dim": 128, "use_bidirectional_attention": "vision"}
GEMMA4_IDS = {"image_token_id": IDS["<|image|>"], "video_token_id": IDS["<|video|>"]}
GEMMA4_IDS |= {"audio_token_id": IDS["<|audio|>"]}
QWEN_IDS = {"image_token_id": IDS["<|image_pad|>"], "video_token_id": IDS["<|video_pad|>"]}
QWEN_IDS |= {"vision_start_token_id": IDS["<|vision_start|>"]}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
QWEN_TOWER = {"depth": 3, "intermediate_size": 208, "num_heads": 2, "out_hidden_size": 128}
QWEN_TOWER |= {"num_position_embeddings": 36}


def tower(head_size: int, **others: Any) -> dict[str, Any]:
    sizes = {"hidden_size": 2 * head_size, "intermediate_size": 160, "num_hidden_layers": 2}
    return sizes | {"num_attention_heads": 2} | others


# fmt: off
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "smolvlm": ("idefics3", {
        "text_config": TEXT | {"model_type": "llama"}, "image_token_id": IDS["<image>"],
        "scale_factor": 2, "vision_config": tower(64, image_size=48, patch_size=8)}),
    "gemma3": ("gemma3", {
        "text_config": TEXT | {"num_hidden_layers": 6, "sliding_window": 24,
                               "query_pre_attn_scalar": 64},
        "image_token_index": IDS["<image_soft_token>"], "mm_tokens_per_image": 16,
        "vision_config": tower(72, image_size=112, patch_size=14, vision_use_head=False)}),
    "qwen3_vl": ("qwen3_vl", QWEN_IDS | {
        "text_config": TEXT | {"rope_parameters": MROPE | {"mrope_section": [12, 10, 10]}},
        "vision_config": QWEN_TOWER | {"hidden_size": 128, "deepstack_visual_indexes": [0, 1]}}),
    "qwen3_5": ("qwen3_5", QWEN_IDS | {
        "text_config": TEXT | {
            "num_hidden_layers": 4, "head_dim": 256, "linear_num_key_heads": 2,
            "linear_num_value_heads": 2, "rope_parameters": MROPE | {
                "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}},
        "vision_config": QWEN_TOWER | {"hidden_size": 144}}),
    FLASH_NEXT: (FLASH_NEXT, QWEN_IDS | {
        "text_config": TEXT | {
            "num_hidden_layers": 4, "layer_types": ["linear_attention", "indexed_attention"] * 2,
            "head_dim": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 2,
            "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64, "hc_lowrank": 32, "output_gate_type": "sigmoid",
            "ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2, "eos_token_id": 0,
            "ngram_vocab_size_base": 100, "split_ngram_parts": 2, "indexer_n_heads": 4,
            "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_budget": 12,
            "indexer_compress_ratio": 4, "rope_parameters": MROPE | {
                "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}},
        "vision_config": QWEN_TOWER | {"hidden_size": 144}}),
    "gemma4-e": ("gemma4", GEMMA4_IDS | {
        "text_config": GEMMA4 | {"use_bidirectional_attention": None,
                                 "vocab_size_per_layer_input": VOCAB,
                                 "hidden_size_per_layer_input": 32},
        "vision_config": tower(64, head_dim=64, num_key_value_heads=2, patch_size=4,
                               position_embedding_size=256, use_clipped_linears=True)}),
    "gemma4": ("gemma4", GEMMA4_IDS | {
        "text_config": GEMMA4 | {"hidden_size_per_layer_input": 0},
        "vision_config": tower(72, head_dim=72, num_key_value_heads=2, patch_size=4,
                               position_embedding_size=256, standardize=True)}),
    "gemma4_unified": ("gemma4_unified", GEMMA4_IDS | {
        # As published, its window holds an image. If not, transformers' two masks differ.
        "text_config": GEMMA4 | {"sliding_window": 72}, "audio_config": {"audio_embed_dim": 32},
        "vision_config": {"patch_size": 4, "mm_embed_dim": 128, "output_proj_dims": 128,
                          "mm_posemb_size": 80}}),
}
# fmt: on


def make_processor(model_type: str, folder: Path) -> tuple[Any, str]:
    """The family's own processor over the tiny vocabulary, and its template's text for an image."""
    write_vocabulary(folder, "")
    stored = json.loads((folder / "tokenizer.json").read_text())
    merges = [tuple(merge.split(" ")) for merge in stored["model"]["merges"]]
    core = tokenizers.Tokenizer(tokenizers.models.BPE(stored["model"]["vocab"], merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.add_special_tokens([token["content"] for token in stored["added_tokens"]])

    def tokenizer(**named: str) -> Any:
        return hf.PreTrainedTokenizerFast(
            tokenizer_object=core, pad_token="<pad>", extra_special_tokens=named
        )

    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
    if model_type == "idefics3":
        sizes = {"size": {"longest_edge": 144}, "max_image_size": {"longest_edge": 48}}
        images = hf.Idefics3ImageProcessor(**sizes, **colours)
        return hf.Idefics3Processor(images, tokenizer(), image_seq_len=9), "<image>"
    if model_type == "gemma3":
        images = hf.Gemma3ImageProcessor(size={"height": 112, "width": 112}, image_seq_length=16)
        names = tokenizer(
            boi_token="<start_of_image>",
            image_token="<image_soft_token>",
            eoi_token="<end_of_image>",
        )
        return hf.Gemma3Processor(images, names, image_seq_length=16), "<start_of_image>"
    if model_type.startswith("qwen"):
        size = {"shortest_edge": 4 * 32 * 32, "longest_edge": 30 * 32 * 32}
        images = hf.Qwen2VLImageProcessor(size=size, patch_size=16, **colours)
        marker = "<|vision_start|><|image_pad|><|vision_end|>"
        return hf.Qwen3VLProcessor(images, tokenizer(), hf.Qwen3VLVideoProcessor()), marker
    prefix = "Gemma4Unified" if model_type.endswith("unified") else "Gemma4"
    audio, images, videos, whole = (
        getattr(hf, prefix + part)
        for part in ("AudioFeatureExtractor", "ImageProcessor", "VideoProcessor", "Processor")
    )
    unused = dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|audio|>")
    names = tokenizer(boi_token="<|image>", image_token="<|image|>", eoi_token="<image|>", **unused)
    return whole(audio(), images(patch_size=4, max_soft_tokens=70), names, videos()), "<|image|>"


@torch.no_grad()
def answer(model: Any, inputs: Any, count: int) -> tuple[list[list[int]], list[list[float]]]:
    """The likeliest tokens at each step of the greedy reply, and their logprobs."""
    result = model.generate(
        **inputs,
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs, tokens = torch.cat(result.logits).double().log_softmax(-1).topk(TOP)
    return tokens.tolist(), logprobs.round(decimals=4).tolist()


def answer_and_gap(model: Any, inputs: Any) -> tuple[list[list[int]], list[list[float]], float]:
    """Also how near Flash-Next's indexer came to choosing another block."""
    select, gaps = flash_next.select_compression_indices, [1.0]

    def watched(scores: Any, mask: Any, budget: int, group_size: int, **others: Any) -> Any:
        top, rows = budget // group_size, scores[0]
        for position, row in enumerate(rows):
            seen = row[: (position + 1) // group_size] if len(rows) > 1 else row
            if len(seen) > top:
                best = seen.topk(top + 1).values
                gaps.append(float((best[-2] - best[-1]) / (best[0] + 1e-9)))
        return select(scores, mask, budget, group_size=group_size, **others)

    with mock.patch.object(flash_next, "select_compression_indices", watched):
        return *answer(model, inputs, REPLY), min(gaps)


def inputs_of(processor: Any, marker: str, parts: list[Any]) -> Any:
    text = "".join(part if isinstance(part, str) else marker for part in parts)
    images = [picture(*part) for part in parts if not isinstance(part, str)]
    prompt = f"<|startoftext|><|im_start|>user\n{text}<|im_end|><|im_start|>"
    inputs = processor(text=[prompt], images=[images], return_tensors="pt")
    inputs.pop("num_soft_tokens_per_image", None)
    return inputs


def explain(values: np.ndarray, saved: dict[str, np.ndarray]) -> list[Any]:
    """How the converter made a tensor."""
    for conversion, function in CONVERSIONS.items():
        for source, original in saved.items():
            if original.size != values.size * (2 if "frame" in conversion else 1):
                continue
            try:
                made = function(original).reshape(values.shape)
            except (ValueError, IndexError):
                continue
            if np.allclose(made, values, rtol=1e-6, atol=0):
                return [values.shape, conversion, source]
    assert values.size <= 256, "no conversion makes this tensor"
    return [values.shape, None, values.tolist()]


def convert(golden: Golden, folder: Path, mmproj: bool) -> dict[str, Any]:
    """The converter would refuse the tiny vocabulary, so it is not asked to write that."""
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    config = json.loads((folder / "config.json").read_text())
    architecture = config["architectures"][0]
    if architecture.startswith("Idefics3") and not mmproj:
        architecture = "VLlama3ForCausalLM"  # As the published text_config has it.
    if config["model_type"] == FLASH_NEXT:  # Its tower is Qwen3.5's.
        architecture = "Qwen3_5ForConditionalGeneration"
    kind = conversion.get_model_class(architecture, mmproj=mmproj)
    kind.no_mtp = True
    # Read through transformers, Gemma 4's config would lose a key that the converter needs.
    options = {"eager": True, "hparams": config if architecture.startswith("Gemma4") else None}
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "out.gguf", **options)
    getattr(converter, "impl", converter).set_vocab = lambda: None
    converter.write()
    reader = gguf.GGUFReader(folder / "out.gguf")
    arch = reader.fields["general.architecture"].contents()
    keys = {key: field.contents() for key, field in reader.fields.items() if key.startswith(arch)}
    saved = weights_of(golden)
    return {
        "metadata": {"general.architecture": arch, **keys},
        "tensors": {tensor.name: explain(tensor.data, saved) for tensor in reader.tensors},
    }


def record(name: str, folder: Path) -> Golden:
    model_type, settings = SETTINGS[name]
    auto = hf.AutoModelForImageTextToText
    blank = auto.from_config(hf.AutoConfig.for_model(model_type, **settings))
    blank.save_pretrained(folder)
    processor, marker = make_processor(model_type, folder)
    processor.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    golden: Golden = {
        "transformers": hf.__version__,
        "marker": marker,
        "files": {
            file: json.loads((folder / file).read_text())
            for file in ("config.json", "processor_config.json")
        },
        "tensors": {name: values.shape for name, values in read_safetensors(folder).items()},
    }
    if name == FLASH_NEXT:  # The constants of its n-grams' hash.
        state = blank.state_dict().items()
        golden["integers"] = {key: x.tolist() for key, x in state if x.dtype == torch.int64}
    text = golden["files"]["config.json"]["text_config"]
    if model_type.startswith("gemma4"):  # As it was published: the converter knows no other key.
        del text["per_layer_config"]
        text["global_head_dim"] = GEMMA4["global_head_dim"]
        text["moe_intermediate_size"] = None
    if name == "gemma3":  # As it was published: the converter knows no other names.
        golden["tensors"] = {
            key.replace("vision_tower.", "vision_tower.vision_model."): shape
            for key, shape in golden["tensors"].items()
        }
    prompts = [inputs_of(processor, marker, parts) for parts in PROMPTS]
    texts = token_bytes(min(IDS.values())) + [token.encode() for token in IDS]
    for seed in range(200):
        golden["seed"] = seed
        model = auto.from_pretrained(write_folder(golden, folder), attn_implementation="eager")
        golden["answers"] = []
        for inputs in prompts:
            tokens, logprobs, gap = answer_and_gap(model, inputs)
            if min(best - second for best, second, *_ in logprobs) < MARGIN or gap < BLOCK_MARGIN:
                break
            top = [[texts[token].decode("latin-1") for token in row] for row in tokens]
            length = inputs["input_ids"].shape[1]
            golden["answers"].append({"prompt_tokens": length, "top": top, "logprobs": logprobs})
        else:
            if name != FLASH_NEXT:
                golden["text"] = convert(golden, folder, mmproj=False)
            return golden | {"mmproj": convert(golden, folder, mmproj=True)}
    sys.exit(f"{name}: every seed has a near tie")


def record_trained() -> Golden:
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": 1024})
    model = hf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[drawing()], return_tensors="pt")
    tokens, logprobs = answer(model, inputs, 12)
    top = [[processor.decode([t]).encode().decode("latin-1") for t in row] for row in tokens]
    length = inputs["input_ids"].shape[1]
    return {
        "transformers": hf.__version__,
        "prompt_tokens": length,
        "top": top,
        "logprobs": logprobs,
    }


def record_resizes() -> Golden:
    """For tests/models/vision/resize_test.cpp, whose pixels come from the same formula."""
    cases = []
    for (size, to), resample in itertools.product(RESIZES, (1, 2, 3)):
        index = np.arange(size[0] * size[1] * 3, dtype=np.uint64)
        pixels = (index * index * 2654435761 >> 13).astype("u1").reshape(size[1], size[0], 3)
        image = Image.fromarray(pixels)
        exact = vision.resize(vision.pil_to_tensor(image), to[::-1], resample).permute(1, 2, 0)
        outputs = {"torchvision": exact.numpy(), "pillow": image.resize(to, resample)}
        hexes = {key: value.tobytes().hex() for key, value in outputs.items()}
        cases.append({"from": size, "to": to, "filter": resample} | hexes)
    return {"cases": cases}


def save(name: str, golden: Golden) -> None:
    lines = [f'"{key}":{json.dumps(value, separators=(",", ":"))}' for key, value in golden.items()]
    (DATA / f"{name}.json").write_text("{" + ",\n".join(lines) + "}\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    others = {"smolvlm-256m": record_trained, "resizes": record_resizes}
    for wanted in sys.argv[1:] or [*MODELS, FLASH_NEXT, *others]:
        with tempfile.TemporaryDirectory() as scratch:
            save(wanted, others[wanted]() if wanted in others else record(wanted, Path(scratch)))
