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
from saved_models import (
    FAMILIES,
    Golden,
    as_mxfp4,
    as_published,
    as_published_config,
    gguf_tensors,
    weights_of,
    write_folder,
)
from tiny_models import VOCAB
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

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
LFM2 = {key: value for key, value in TEXT.items() if key != "rms_norm_eps"} | {"norm_eps": 0.01}
LFM2 |= {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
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
    "glm4_moe_lite": ("glm4_moe_lite", TEXT | {
        "num_attention_heads": 3, "num_key_value_heads": 3, "q_lora_rank": 96, "v_head_dim": 128,
        "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
        "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}),
    "gpt_oss": ("gpt_oss", TEXT | {
        "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 24,
        "num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 150000.0, "factor": 4.0, "beta_fast": 32.0,
            "beta_slow": 1.0, "truncate": False, "original_max_position_embeddings": 128}}),
    "granite": ("granite", TEXT | {
        "embedding_multiplier": 3.0, "residual_multiplier": 0.22, "attention_multiplier": 0.08,
        "logits_scaling": 1.5, "tie_word_embeddings": True}),
    "lfm2": ("lfm2", LFM2 | {"intermediate_size": 128, "block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "minimax_m2": ("minimax_m2", TEXT | {
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "rotary_dim": 64,
        "num_local_experts": 3, "num_experts_per_tok": 2}),
    "ministral3": ("mistral3", {
        "vision_config": TOWER | {"model_type": "pixtral"}, "image_token_index": VOCAB,
        "tie_word_embeddings": False, "text_config": TEXT | {
            "model_type": "ministral3", "rope_parameters": {
                "rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "mscale": 1.0,
                "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
                "original_max_position_embeddings": 128}}}),
    "mistral-window": ("mistral", TEXT | {"sliding_window": 24}),
    "mixtral": ("mixtral", TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "nemotron_h": ("nemotron_h", TEXT | {
        "hybrid_override_pattern": "ME*M-E", "num_hidden_layers": 6, "layer_norm_epsilon": 0.01,
        "mamba_num_heads": 4, "n_groups": 2, "chunk_size": 16, "n_routed_experts": 4,
        "moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 64,
        "routed_scaling_factor": 1.5}),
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
            scores = args[0] if args[0].min() < 0 else args[0].log()
            count = args[1] if len(args) > 1 else kwargs["k"]
            last, rejected = scores.topk(count + 1).values.T[-2:]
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


def check_mxfp4(golden: Golden, folder: Path) -> None:
    """transformers and the converter both read as_mxfp4() as the weights that were scored."""
    packed, floats = as_mxfp4(golden), weights_of(golden)
    for name in floats.keys() - packed.keys():
        parts = (torch.from_numpy(packed[f"{name}_{part}"]) for part in ("blocks", "scales"))
        np.testing.assert_equal(convert_moe_packed_tensors(*parts).float().numpy(), floats[name])
    config = golden["config"] | {"quantization_config": {"quant_method": "mxfp4"}}
    _, converted = convert(write_folder(golden | {"config": config}, folder, packed))
    gguf = importlib.import_module("gguf")
    for name, values in gguf_tensors(golden).items():
        if name.endswith("_exps.weight"):
            decoded = gguf.dequantize(converted[name], gguf.GGMLQuantizationType.MXFP4)
            np.testing.assert_array_equal(decoded, values)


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

    if name == "nemotron_h":  # The converter reads only the published form of the config.
        write_folder(golden | {"config": as_published_config(golden["config"])}, folder)
    if name == "qwen3_vl_moe":
        write_folder(golden, folder, as_published(weights_of(golden)))
    golden["metadata"], converted = convert(folder)
    own = gguf_tensors(golden)
    assert own.keys() == converted.keys(), own.keys() ^ converted.keys()
    for tensor, values in own.items():
        np.testing.assert_allclose(
            values.squeeze(), converted[tensor].squeeze(), rtol=1e-6, err_msg=tensor
        )
    if name == "gpt_oss":
        check_mxfp4(golden, folder)
    save(name, golden)


if __name__ == "__main__":
    for family in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as scratch:
            record_family(family, Path(scratch))
