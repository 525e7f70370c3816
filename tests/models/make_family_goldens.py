"""Records transformers' answers for saved_models.py, and checks that its GGUF files hold what
llama.cpp's converter writes.

usage: PYTHONPATH=.:LLAMA_CPP:LLAMA_CPP/gguf-py python tests/models/make_family_goldens.py [NAME...]
"""

from __future__ import annotations

import importlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from make_model_goldens import MARGINS, record, save, score
from model_io import read_safetensors
from saved_models import FAMILIES, Golden, as_published, gguf_tensors, weights_of, write_folder
from tiny_models import VOCAB

TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "max_position_embeddings": 512,
    "rms_norm_eps": 0.01,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "patch_size": 2}
TOWER |= {"num_hidden_layers": 1, "image_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
QWEN_TOWER |= {"out_hidden_size": 8, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
MROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [12, 10, 10]}
NO_IMAGES = {"image_token_id": VOCAB, "video_token_id": VOCAB + 1}

# fmt: off
SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": ("gemma3", {"vision_config": TOWER, "mm_tokens_per_image": 4, "text_config": TEXT | {
        "num_hidden_layers": 6, "sliding_window": 24, "query_pre_attn_scalar": 64,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0}}}),
    "glm4_moe": ("glm4_moe", TEXT | {
        "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "n_shared_experts": 2, "routed_scaling_factor": 2.5, "attention_bias": True,
        "use_qk_norm": True, "num_nextn_predict_layers": 1}),
    "granite": ("granite", TEXT | {
        "embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.08,
        "logits_scaling": 1.5, "tie_word_embeddings": True}),
    "ministral3": ("mistral3", {
        "vision_config": TOWER | {"model_type": "pixtral"}, "image_token_index": VOCAB,
        "tie_word_embeddings": False, "text_config": TEXT | {
            "model_type": "ministral3", "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0,
                "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
                "original_max_position_embeddings": 128}}}),
    "mistral-window": ("mistral", TEXT | {"sliding_window": 24}),
    "mixtral": ("mixtral", TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "phi3": ("phi3", TEXT | {"original_max_position_embeddings": 32, "rope_parameters": {
        "rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75,
        "short_factor": [1.0] * 24, "long_factor": [1 + pair / 2 for pair in range(24)]}}),
    "qwen3_next": ("qwen3_next", TEXT | EXPERTS | {
        "num_hidden_layers": 4, "shared_expert_intermediate_size": 64, "rms_norm_eps": 1e-6,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 3}),
    "qwen3_vl": ("qwen3_vl", NO_IMAGES | {
        "vision_config": QWEN_TOWER, "text_config": TEXT | {"rope_parameters": MROPE}}),
    "qwen3_vl_moe": ("qwen3_vl_moe", NO_IMAGES | {
        "vision_config": QWEN_TOWER, "text_config": TEXT | EXPERTS | {"rope_parameters": MROPE}}),
}
# fmt: on


class ClosestTie(torch.overrides.TorchFunctionMode):
    """The least gap between the logits of a chosen expert and of one that is not."""

    gap = np.inf

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.topk and args[0].shape[-1] > 1:  # Not the choice of GLM's only group.
            count = args[1] if len(args) > 1 else kwargs["k"]
            last, rejected = args[0].log().topk(count + 1).values.T[-2:]
            self.gap = min(self.gap, float((last - rejected).min()))
        return func(*args, **(kwargs or {}))


def convert(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The converter's settings and tensors. It would refuse the tiny vocabulary."""
    conversion, gguf = importlib.import_module("conversion"), importlib.import_module("gguf")
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    kind = conversion.get_model_class(architecture)
    kind.no_mtp = True
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True)
    getattr(converter, "impl", converter).set_vocab = lambda: None
    converter.write()
    reader = gguf.GGUFReader(folder / "model.gguf")
    arch = reader.fields["general.architecture"].contents()
    keys = {key: field.contents() for key, field in reader.fields.items() if key.startswith(arch)}
    return {"general.architecture": arch, **keys}, {t.name: t.data for t in reader.tensors}


def record_family(name: str, folder: Path) -> None:
    model_type, settings = SETTINGS[name]
    auto = transformers.AutoModelForCausalLM
    if "vision_config" in settings:
        auto = transformers.AutoModelForImageTextToText
    auto.from_config(transformers.AutoConfig.for_model(model_type, **settings)).save_pretrained(
        folder
    )
    golden: Golden = {
        "config": json.loads((folder / "config.json").read_text()),
        "tensors": {name: values.shape for name, values in read_safetensors(folder).items()},
    }
    prompt = np.random.RandomState(1).randint(VOCAB, size=60).tolist()
    for seed in range(200):  # Until no choice of experts is so close that rounding could change it.
        golden["seed"] = seed
        model = auto.from_pretrained(write_folder(golden, folder), attn_implementation="eager")
        golden |= record(model, prompt, 12)
        with ClosestTie() as closest:
            score(model, prompt, golden["reply"], 1)
        if closest.gap > MARGINS["f16"]:
            break
    else:
        sys.exit(f"{name}: every seed has a near tie")

    if name == "qwen3_vl_moe":
        write_folder(golden, folder, as_published(weights_of(golden)))
    golden["metadata"], converted = convert(folder)
    own = gguf_tensors(golden)
    assert own.keys() == converted.keys(), own.keys() ^ converted.keys()
    for tensor, values in own.items():
        np.testing.assert_allclose(values, converted[tensor].squeeze(), rtol=1e-6, err_msg=tensor)
    save(name, golden)


if __name__ == "__main__":
    for family in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            record_family(family, Path(scratch))
