"""The families of saved_models.py against transformers, and the variants of their files."""

import json
import subprocess

import numpy as np
import pytest
from logprobs import check_golden, read_golden
from saved_models import (
    FAMILIES,
    as_mxfp4,
    as_published,
    as_published_config,
    gguf_tensors,
    weights_of,
    write_converted,
    write_folder,
)

CPU = ("--device", "cpu", "-t", 1)


@pytest.mark.parametrize("name", FAMILIES)
def test_from_safetensors(name, target, start_server, tmp_path):
    check_golden(start_server(write_folder(read_golden(name), tmp_path), *target.flags), name)


@pytest.mark.parametrize("name", FAMILIES)
def test_from_gguf(name, target, start_server, tmp_path):
    golden = read_golden(name)
    if name == "mistral-window":  # llama.cpp's converter drops the window, and others keep it.
        golden["metadata"]["llama.attention.sliding_window"] = golden["config"]["sliding_window"]
    check_golden(start_server(write_converted(golden, tmp_path), *target.flags), name)


@pytest.mark.parametrize("name", ["gemma3", "mixtral", "qwen3_vl"])
def test_fused_qkv(name, start_server, tmp_path):
    golden = read_golden(name)
    tensors = gguf_tensors(golden)
    for query in [key for key in tensors if key.endswith("attn_q.weight")]:
        parts = [tensors.pop(query.replace("_q.", f"_{part}.")) for part in "qkv"]
        tensors[query.replace("_q.", "_qkv.")] = np.vstack(parts)
    check_golden(start_server(write_converted(golden, tmp_path, tensors), *CPU), name)


def test_gemma3_with_the_config_that_was_published(start_server, tmp_path):
    golden = read_golden("gemma3")
    text = golden["config"]["text_config"]
    for key in "rope_parameters", "layer_types", "max_position_embeddings":
        del text[key]
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    check_golden(start_server(write_folder(golden, tmp_path), *CPU, "-c", 256), "gemma3")


def test_qwen3_vl_with_the_transposed_experts_that_were_published(start_server, tmp_path):
    golden = read_golden("qwen3_vl_moe")
    tensors = as_published(weights_of(golden))
    check_golden(start_server(write_folder(golden, tmp_path, tensors), *CPU), "qwen3_vl_moe")


def test_gpt_oss_with_the_mxfp4_experts_that_were_published(start_server, tmp_path):
    golden = read_golden("gpt_oss")
    config = golden["config"]
    config["quantization_config"] = {"quant_method": "mxfp4"}
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    folder = write_folder(golden, tmp_path, as_mxfp4(golden))
    check_golden(start_server(folder, *CPU, "--kernels", "scalar"), "gpt_oss")


def test_nemotron_with_the_config_that_was_published(start_server, tmp_path):
    golden = read_golden("nemotron_h")
    golden["config"] = as_published_config(golden["config"]) | {"time_step_limit": [0.0, np.inf]}
    check_golden(start_server(write_folder(golden, tmp_path), *CPU), "nemotron_h")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("glm4_moe_lite", "kv_lora_rank", 256),
        ("gpt_oss", "swiglu_alpha", 1.0),
        ("gpt_oss", "swiglu_limit", 1000.0),
        ("lfm2", "sliding_window", 16),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "moe_latent_size", 64),
        ("nemotron_h", "ssm_state_size", 64),
    ],
)
def test_a_variant_that_would_be_misread_is_named(name, key, value, tessera, tmp_path):
    golden = read_golden(name)
    golden["config"][key] = value
    command = [tessera, "inspect", "-m", write_folder(golden, tmp_path)]
    assert f"config.json: {key} " in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize("name", ["glm4_moe", "glm4_moe_lite"])
def test_glm_with_the_mtp_layer_that_was_published(name, start_server, tmp_path):
    golden = read_golden(name)
    golden["metadata"] |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    mtp = np.ones((128, 256), "<f4")
    saved = weights_of(golden) | {"model.layers.2.eh_proj.weight": mtp}
    converted = gguf_tensors(golden) | {"blk.2.nextn.eh_proj.weight": mtp}
    for model in (
        write_folder(golden, tmp_path / "saved", saved),
        write_converted(golden, tmp_path, converted),
    ):
        check_golden(start_server(model, *CPU), name)


@pytest.mark.parametrize("write", [write_folder, write_converted])
def test_routing_by_groups_is_refused(write, tessera, tmp_path):
    golden = read_golden("glm4_moe")
    golden["config"]["n_group"] = golden["metadata"]["glm4moe.expert_group_count"] = 2
    command = [tessera, "inspect", "-m", write(golden, tmp_path)]
    assert "groups of experts" in subprocess.run(command, capture_output=True, text=True).stderr


def test_a_config_may_hold_pythons_constants(start_server, tmp_path):
    golden = read_golden("granite")
    golden["config"] |= {"limit": [0.0, np.inf, -np.inf, np.nan], "note": 'NaN \\" Infinity'}
    assert "-Infinity" in json.dumps(golden["config"])
    check_golden(start_server(write_folder(golden, tmp_path), *CPU), "granite")


@pytest.mark.parametrize("write", [write_folder, write_converted])
@pytest.mark.parametrize(
    ("name", "flags", "context"),
    [("ministral3", (), 128), ("phi3", (), 512), ("phi3", ("--rope-scaling", "none"), 32)],
)
def test_the_context_is_what_is_computed_exactly(
    write, name, flags, context, start_server, tmp_path
):
    server = start_server(write(read_golden(name), tmp_path), *CPU, *flags)
    assert json.loads(server.get("/v1/models"))["data"][0]["max_model_len"] == context
