"""The ways in which a mixture of experts is stored, and the ones that are refused."""

import json
import subprocess

import numpy as np
import pytest
from logprobs import check_golden, golden_scores, read_golden, score
from model_io import read_safetensors, stack_experts, write_safetensors
from tiny_models import write_tiny_model

NAME = "qwen3_moe"
EXPERTS = "model.layers.1.mlp.experts"


@pytest.fixture
def folder(tmp_path):
    return write_tiny_model(NAME, tmp_path / NAME)


def change_settings(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def refusal(tessera, folder):
    result = subprocess.run([tessera, "inspect", "-m", folder], capture_output=True, text=True)
    assert result.returncode == 1
    return result.stderr


def test_stacked_and_fused_as_transformers_holds_them(folder, targets, start_server):
    tensors = stack_experts(read_safetensors(folder), r"experts.\1_proj")
    halves = [tensors.pop(f"{EXPERTS}.{part}_proj") for part in ("gate", "up")]
    tensors[f"{EXPERTS}.gate_up_proj"] = np.concatenate(halves, axis=1)
    write_safetensors(folder / "model.safetensors", tensors, "F16")
    change_settings(folder, num_experts=None, num_local_experts=6)
    check_golden(start_server(folder, *targets[0].flags), NAME)


def test_quantised_as_they_load(folder, targets, start_server):
    """The weights' rounding and that of a fast product's other operand are bounded apart."""
    golden = read_golden(NAME)
    tokens = golden["prompt"] + golden["reply"]
    exact, fast = (
        score(start_server(folder, *flags, "--quantize", "q8_0"), tokens)
        for flags in (("--device", "cpu", "--kernels", "scalar"), targets[0].flags)
    )
    # Medians, as a few tokens then choose other experts.
    assert 0.002 < np.median(exact.errors(golden_scores(golden))) < 0.05
    assert np.median(fast.errors(exact)) < 0.05


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_experts_per_tok": 7}, "num_experts_per_tok is 7, and can be at most 6"),
        ({"num_experts": 600}, "num_experts is 600, and can be at most 512"),
        ({"moe_intermediate_size": 64}, "[96, 128], but the model's settings call for [64, 128]"),
    ],
)
def test_settings_that_cannot_be_are_refused(settings, cause, folder, tessera):
    change_settings(folder, **settings)
    assert cause in refusal(tessera, folder)


def test_a_missing_expert_is_named(folder, tessera):
    tensors = read_safetensors(folder)
    del tensors[f"{EXPERTS}.4.up_proj.weight"]
    write_safetensors(folder / "model.safetensors", tensors, "F16")
    assert f'{EXPERTS}.4.up_proj.weight" is missing' in refusal(tessera, folder)
