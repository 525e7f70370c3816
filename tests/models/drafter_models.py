"""The generator's tiny drafters with their targets, in GGUF and as their trainers save them."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import deepseek4_models as deepseek4
import numpy as np
from model_io import Tensors, write_safetensors
from qwen35_models import values_of
from tiny_gemma4 import GLOBAL, SLIDING

from bench.synth import build_model
from bench.synth.model import Model

TARGET = "tiny-qwen35"
BLOCK_DRAFTERS = ("tiny-dflash", "tiny-dflash2", "tiny-dspark")
EAGLE3, EAGLE31 = "tiny-eagle3", "tiny-eagle3.1"  # GGUF cannot hold the second.
ASSISTANT, ASSISTED = "tiny-gemma4-assistant", "gemma4-e4b"
DEEPSEEK4_MTP = "tiny-deepseek4-mtp"

# Applied in order, to GGUF's names.
RENAMES = {
    r"^output_norm": "norm",
    r"^output": "lm_head",
    r"^token_embd": "embed_tokens",
    r"^nextn\.": "",
    r"^blk": "layers",
    r"^selector_hidden": "candidate_selector.hidden_projection",
    r"^selector_(\w+)\.weight": r"candidate_selector.\1_codebook",
    r"^markov": "markov_head.markov",
    r"^conf_proj": "confidence_head.proj",
    r"attn_conv": "attention_conv",
    r"ffn_conv": "mlp_conv",
    r"_conv_base": "_conv.base_kernel",
    r"_conv_proj": "_conv.kernel_projection",
    r"attn_norm_2": "hidden_norm",
    r"attn_norm": "input_layernorm",
    r"attn_(q|k)_norm": r"self_attn.\1_norm",
    r"\.attn_(q|k|v|o)(utput)?\.": r".self_attn.\1_proj.",
    r"ffn_(gate|up|down)": r"mlp.\1_proj",
    r"post_attention_norm": "post_attention_layernorm",
    r"post_ffw_norm": "post_feedforward_layernorm",
    r"layer_output_scale\.weight": "layer_scalar",
}
OWN_RENAMES = {
    "dflash": {r"enc\.output_norm": "hidden_norm", "ffn_norm": "post_attention_layernorm"},
    "eagle3": {r"enc\.output_norm": "input_norm", "ffn_norm": "post_attention_layernorm"},
    "gemma4-assistant": {
        "ffn_norm": "pre_feedforward_layernorm",
        r"^(layers|norm|embed)": r"model.\1",
    },
}


def describe(name: str) -> Model:
    model = build_model(EAGLE3 if name == EAGLE31 else name)
    if name == "tiny-dflash":
        model.hparams |= {"logit_scale": 1.5, "final_logit_softcapping": 6.0}
    if name == DEEPSEEK4_MTP:
        deepseek4.without_choices(model)
    return model


def hub_tensors(name: str) -> Tensors:
    model, tensors = describe(name), {}
    for tensor in model.tensors:
        own, values = tensor.name, values_of(tensor)
        if model.arch == "eagle3" and re.search("attn_[qk]", own):  # GGUF's pairs are adjacent.
            pairs = values.reshape(-1, layer_config(model)["head_dim"] // 2, 2, values.shape[1])
            values = pairs.swapaxes(1, 2).reshape(values.shape)
        for pattern, replacement in (RENAMES | OWN_RENAMES[model.arch]).items():
            own = re.sub(pattern, replacement, own)
        tensors[own] = values - np.arange(len(values)) if own == "d2t" else values.astype("<f4")
    tensors.pop("rope_freqs.weight", None)
    if name == EAGLE31:  # With all tokens, and a norm for each tap.
        del tensors["d2t"], tensors["lm_head.weight"]
        for index, weights in enumerate(np.split(tensors.pop("input_norm.weight"), 3)):
            tensors[f"fc_norm.{index}.weight"] = weights
    return tensors


def layer_config(model: Model) -> dict[str, Any]:
    keys: dict[str, Any] = model.hparams
    slides = keys.get("attention.sliding_window_pattern", [False] * model.layers)
    return {
        "model_type": "qwen3" if model.arch == "dflash" else "llama",
        "vocab_size": model.vocab,
        "num_hidden_layers": model.layers,
        "max_position_embeddings": keys["context_length"],
        "hidden_size": keys["embedding_length"],
        "intermediate_size": keys["feed_forward_length"],
        "num_attention_heads": keys["attention.head_count"],
        "num_key_value_heads": keys["attention.head_count_kv"],
        "head_dim": keys["attention.key_length"],
        "rms_norm_eps": keys["attention.layer_norm_rms_epsilon"],
        "rope_theta": keys["rope.freq_base"],
        "layer_types": [SLIDING if own else GLOBAL for own in slides],
        "sliding_window": keys.get("attention.sliding_window"),
        "use_sliding_window": any(slides),
    }


def speculators_config(name: str) -> dict[str, Any]:
    model = describe(name)
    keys: dict[str, Any] = model.hparams
    tensors = hub_tensors(name)
    config = {
        "speculators_model_type": name.removeprefix("tiny-").removesuffix(".1"),
        "transformer_layer_config": layer_config(model),
        "draft_vocab_size": len(tensors.get("d2t", range(model.vocab))),
    }
    if model.arch == "eagle3":
        norms = ("norm_before_fc", "norm_before_residual")
        flags = dict.fromkeys(("fc_norm", "norm_output") if name == EAGLE31 else norms, True)
        return config | flags | {"eagle_aux_hidden_state_layer_ids": keys["target_layers"]}
    config |= {key: value for key, value in keys.items() if re.match("block_size|conv|sel", key)}
    if name == "tiny-dspark":
        config["markov_rank"] = tensors["markov_head.markov_w1.weight"].shape[1]
    mask = model.metadata["tokenizer.ggml.mask_token_id"]
    return config | {"aux_hidden_state_layer_ids": keys["target_layers"], "mask_token_id": mask}


def flat_config(name: str) -> dict[str, Any]:
    """As z-lab, DeepSpec and EAGLE's own trainer have it."""
    own = speculators_config(name)
    layer, kind = own.pop("transformer_layer_config"), own.pop("speculators_model_type")
    if kind == "eagle3":
        return layer | own | {"architectures": ["LlamaForCausalLM"]}
    own["target_layer_ids"] = [tap - 1 for tap in own.pop("aux_hidden_state_layer_ids")]
    if kind == "dspark":
        return layer | own | {"architectures": ["Qwen3DSparkModel"]}
    if kind == "dflash2":
        return layer | {"dflash_config": own, "is_causal": False}
    keys = describe(name).hparams
    own["output_multiplier"] = keys["logit_scale"]
    own["final_logit_softcapping"] = keys["final_logit_softcapping"]
    return layer | {"dflash_config": own, "architectures": ["DFlashDraftModel"]}


def assistant_config() -> dict[str, Any]:
    model = describe(ASSISTANT)
    keys: dict[str, Any] = model.hparams
    text = layer_config(model) | {
        "model_type": "gemma4_text",
        "head_dim": keys["attention.key_length_swa"],
        "global_head_dim": keys["attention.key_length"],
        "num_kv_shared_layers": model.layers,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": keys["rope.freq_base_swa"]},
            GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        },
    }
    text["rope_parameters"][GLOBAL]["rope_theta"] = text.pop("rope_theta")
    width = keys["embedding_length_out"]
    return {"model_type": "gemma4_assistant", "backbone_hidden_size": width, "text_config": text}


def write_drafter(folder: Path, config: dict[str, Any], tensors: Tensors) -> Path:
    """With no tokenizer, and beside d2t the mask t2d."""
    folder.mkdir(parents=True, exist_ok=True)
    if "d2t" in tensors:
        listed = tensors["d2t"] + np.arange(len(tensors["d2t"]))
        tensors = tensors | {"t2d": np.isin(np.arange(build_model(TARGET).vocab), listed)}
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", tensors, "F32")
    return folder


def deepseek4_parts() -> tuple[Model, Model]:
    """The model alone, and its head as a model of one layer, whose last mix is its own."""
    whole = describe(DEEPSEEK4_MTP)
    prefix = f"blk.{whole.layers}."
    rest = [t for t in whole.tensors if not t.name.startswith(prefix)]
    head = [t for t in whole.tensors if t.name.startswith(prefix)]
    for tensor in rest:
        if tensor.name.startswith("output_hc"):
            values = np.flip(values_of(tensor), -1).copy()
            head.append(replace(tensor, values=lambda _, own=values: own))  # type: ignore[misc]
    keys = whole.hparams | {"block_count": whole.layers}
    del keys["nextn_predict_layers"]
    return replace(whole, tensors=rest, hparams=keys), replace(whole, tensors=head)


def deepseek4_hub() -> tuple[dict[str, Any], Tensors]:
    """With DeepSeek's names for the head's tensors."""
    model, head = deepseek4_parts()
    tensors = deepseek4.renamed_tensors(model, deepseek4.decode_plain)
    for name, values in deepseek4.renamed_tensors(head, deepseek4.decode_plain).items():
        own = re.sub(r"^model\.(layers\.\d+\.)?(nextn\.)?(shared_head_)?", "mtp.0.", name)
        tensors[own.replace("hc_head.hc_", "hc_head_")] = values
    halves = np.hsplit(tensors.pop("mtp.0.eh_proj.weight"), 2)
    tensors["mtp.0.e_proj.weight"], tensors["mtp.0.h_proj.weight"] = halves
    top_k = {"index_topk": model.hparams["attention.indexer.top_k"]}
    return deepseek4.hub_config(DEEPSEEK4_MTP) | top_k, tensors
