"""The scoreboard's models have their published sizes and run, and its floors follow the limits."""

import json
import math
import subprocess
import tomllib
from dataclasses import replace

import numpy as np
import pytest

from bench import scoreboard
from bench.synth import PRESETS, build_model, presets, tensor_bytes, write_gguf
from bench.synth.limits import limits
from bench.synth.safetensors import FOLDERS, write_folder

ROWS = tomllib.loads(scoreboard.TARGETS.read_text())

# Of the text model without an MTP head, as transformers counts them, and the routers' biases.
PARAMETERS = {
    "qwen3-next-80b-a3b-q4_k_m": 79_674_391_296,
    "gemma3-12b-q4_k_m": 11_766_034_176,
    "mistral-small-3-q4_k_m": 23_572_403_200,
    "mixtral-8x7b-q4_k_m": 46_702_792_704,
    "glm-4.5-air-q4_k_m": 106_852_251_264,
    "minimax-m2-q4_k_m": 228_689_764_864,
    "phi-4-q4_k_m": 14_659_507_200,
    "granite-3.3-8b-q4_k_m": 8_170_864_640,
}
NEWER = {*PARAMETERS, "gpt-oss-20b-mxfp4", "glm-4.7-flash-q4_k_m"}
NEWER |= {"lfm2-8b-a1b-q4_k_m", "nemotron-3-nano-q4_0"}
NEWER |= {row["baseline"] for row in ROWS.values() if "baseline" in row}
SMALL = {"vocab": 512, "layers": 4, "width": 256, "ffn": 256, "heads": 4, "kv_heads": 2}
SMALL |= {"experts": 12, "wide_ffn": 256, "key_heads": 2, "value_heads": 4}


def shrunk(architecture):
    return replace(architecture, **{k: v for k, v in SMALL.items() if hasattr(architecture, k)})


def check_logprobs(server):
    """Finite, and neither flat nor certain."""
    body = {"prompt": list(range(300, 316)), "max_tokens": 4, "logprobs": 1, "temperature": 0}
    choice = server.post("/v1/completions", body | {"ignore_eos": True})["choices"][0]
    values = choice["logprobs"]["token_logprobs"]
    assert len(values) == 4
    assert 1.5 - math.log(SMALL["vocab"]) < sum(values) / 4 < -0.05


@pytest.mark.parametrize("preset", PARAMETERS)
def test_a_family_has_its_published_size_and_runs(preset, start_server, tmp_path):
    assert sum(tensor.weights for tensor in build_model(preset).tensors) == PARAMETERS[preset]
    architecture, mix = PRESETS[preset]
    path = tmp_path / "model.gguf"
    write_gguf(presets.describe(preset, shrunk(architecture), mix), 1, path)
    check_logprobs(start_server(path, "--device", "cpu", "-t", 1, "-c", 256))


@pytest.mark.parametrize("preset", FOLDERS)
def test_a_folder_of_safetensors_runs(preset, tessera, start_server, tmp_path):
    architecture, packing = FOLDERS[preset]
    path = tmp_path / "model"
    write_folder(shrunk(architecture), packing, 1, path, layers=2)
    twin = presets.describe(preset, shrunk(architecture), presets.F16, layers=2)
    facts = json.loads(subprocess.check_output([tessera, "inspect", "-m", path, "--json"]))
    assert facts["parameters"] == sum(tensor.weights for tensor in twin.tensors)
    server = start_server(path, "--device", "cpu", "-t", 1, "-c", 256)
    check_logprobs(server)
    chat = {"messages": [{"role": "user", "content": "tea"}], "max_tokens": 1}
    assert server.post("/v1/chat/completions", chat)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize(
    ("preset", "layers", "prefill", "decode"),
    [
        ("qwen3-8b-q4_k_m", None, 49_500, 649),
        ("qwen3-8b-q8_0", None, 49_500, 377),
        ("gemma4-12b-q4_0", None, 31_600, 435),
        ("qwen3-30b-a3b-q4_k_m", None, 126_000, 1578),
        ("gpt-oss-20b-mxfp4", None, 113_600, 1177),
        ("glm-4.7-flash-q4_k_m", None, 105_500, 1374),
        ("deepseek-v4-flash-q2", 12, 97_300, 1027),
        ("qwen3.8-27b-q4_k_m", None, 14_100, 192),
    ],
)
def test_the_limits_are_those_in_the_table(preset, layers, prefill, decode):
    found = limits(build_model(preset, layers))
    assert (round(found.prefill_tok_s, -2), round(found.decode_tok_s)) == (prefill, decode)


@pytest.mark.parametrize("preset", sorted(NEWER))
def test_floors_and_goals_are_shares_of_the_limits(preset):
    row = next(row for row in ROWS.values() if row["preset"] == preset)
    model = build_model(preset, row.get("layers"))
    decode = (0.35, 0.6) if "expert_count" in model.hparams else (0.55, 0.8)
    for (name, limit), shares in zip(
        limits(model)._asdict().items(), [(0.45, 0.8), decode], strict=True
    ):
        target = row["figures"][name]
        assert [target["floor"], target["goal"]] == [float(f"{limit * s:.3g}") for s in shares]


def test_a_row_is_measured_after_its_baseline_and_alike():
    for name, row in ROWS.items():
        assert row["preset"] in PRESETS | FOLDERS
        if baseline := row.get("baseline"):
            assert list(scoreboard.select(ROWS, [name])) == [baseline, name]
            assert all(row[key] == ROWS[baseline][key] for key in ("flags", "scenarios"))


def test_shares_are_of_the_rates_that_both_rows_have():
    figures = {"prefill_tok_s": 90.0, "decode_tok_s": 5.0}
    assert scoreboard.shares(figures, {"prefill_tok_s": 100.0}) == {"prefill_over_baseline": 0.9}


def test_one_model_is_kept_at_a_time(monkeypatch, tmp_path):
    monkeypatch.setitem(FOLDERS, "tiny-fp8", (presets.TINY_QWEN3, FOLDERS["qwen3-8b-fp8"][1]))
    for preset in "tiny-qwen3", "tiny-fp8", "tiny-llama":
        path = scoreboard.model_file({"preset": preset}, tmp_path)
        assert list(tmp_path.iterdir()) == [path]


def decode_part(part):
    """By the formats' definitions. The codes of 4 bits come in no particular order."""
    data = np.frombuffer(tensor_bytes(part.tensor, 1), "u1")
    if part.dtype == "F16":
        return data.view("<f2").astype(float)
    if part.dtype in ("F32", "BF16"):
        return (data if part.dtype == "F32" else data.view("<u2").astype("<u4") << 16).view("<f4")
    if part.dtype == "F8_E4M3":
        exponent, mantissa = (data >> 3 & 15).astype(int), (data & 7) / 8
        size = np.where(exponent > 0, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa / 64)
        return np.where(data > 127, -size, size)
    if "scale" in part.tensor.name:
        return 2.0 ** (data.astype(int) - 127)
    nibbles = np.concatenate([data & 15, data >> 4]).astype(int)
    if part.dtype == "U8":
        return np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[nibbles & 7] * np.where(nibbles > 7, -1, 1)
    return nibbles


@pytest.mark.parametrize("preset", FOLDERS)
def test_packed_weights_are_centred_and_have_the_wanted_deviation(preset):
    parts = FOLDERS[preset][1].parts(512, 1024, 0.02)
    weights = decode_part(parts[0])
    if preset.endswith(("gptq", "awq")):
        weights = weights - np.resize(decode_part(parts[1]), weights.size) - preset.endswith("gptq")
    elif preset.endswith("w4a16"):
        weights = weights - 8
    for part in parts:
        if "scale" in part.tensor.name and part.tensor.name != "input_scale":
            weights = weights * np.resize(decode_part(part), weights.size)
    assert abs(weights.mean()) < 0.0004
    assert weights.std() == pytest.approx(0.02, rel=0.06)
