"""Each family's logprobs, on every device and kernel set, against transformers' in float32."""

import json

import pytest
from logprobs import SMOLLM2, check_golden
from model_io import convert_to_gguf
from tiny_models import TINY_MODELS, write_tiny_model


@pytest.mark.parametrize("name", TINY_MODELS)
def test_tiny_model_from_safetensors(name, target, start_server, tmp_path):
    check_golden(start_server(write_tiny_model(name, tmp_path / name), *target.flags), name)


# Llama 3's scaling is a table in GGUF, which the tiny-llama golden covers.
@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_tiny_model_from_gguf(name, target, start_server, tmp_path):
    model = convert_to_gguf(write_tiny_model(name, tmp_path / name), tmp_path / "model.gguf")
    check_golden(start_server(model, *target.flags), name)


@pytest.mark.parametrize("as_gguf", [False, True])
def test_yarn_by_flags_is_yarn_by_the_config(as_gguf, start_server, tmp_path):
    model = write_tiny_model("qwen3", tmp_path / "qwen3")
    config = json.loads((model / "config.json").read_text())
    config["rope_parameters"] = {"rope_theta": config["rope_parameters"]["rope_theta"]}
    (model / "config.json").write_text(json.dumps(config))
    if as_gguf:
        model = convert_to_gguf(model, tmp_path / "model.gguf")
    flags = "--device cpu --kernels scalar --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 128"
    check_golden(start_server(model, *flags.split()), "qwen3")


@pytest.fixture
def fast_target(target):
    if str(target) == "cpu-scalar":
        pytest.skip("too slow for a whole model; these kernels run a cut of it")
    return target


@pytest.mark.usefixtures("smollm2_folder")
def test_smollm2_by_its_name_on_the_hub(fast_target, start_server):
    check_golden(start_server(None, "-hf", SMOLLM2, *fast_target.flags), "smollm2")


def test_smollm2_from_gguf(smollm2_gguf, fast_target, start_server):
    check_golden(start_server(smollm2_gguf, *fast_target.flags), "smollm2")
