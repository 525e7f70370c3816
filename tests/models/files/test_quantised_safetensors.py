"""Whole models in GPTQ and FP8. tests/weights/repack_test.cpp checks each format's matrices."""

import json
from functools import partial

import numpy as np
import pytest
from logprobs import Tolerance, decode, score
from model_io import counted, quantise, read_safetensors, write_safetensors
from tiny_models import write_tiny_model

PROMPT = list(range(10, 50))


def pack_gptq(weight):
    """The codes and scales that Q4_0 gives it, in groups of 32."""
    rows, cols = weight.shape
    blocks = np.frombuffer(quantise(weight.reshape(-1, 32), "Q4_0"), "u1").reshape(-1, 18)
    codes = np.hstack([blocks[:, 2:] & 15, blocks[:, 2:] >> 4]).reshape(rows, cols)
    return {
        "qweight": np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4).view("<i4").T,
        "qzeros": np.full((cols // 32, rows // 8), 0x77777777, "<i4"),
        "scales": blocks[:, :2].copy().view("<f2").reshape(rows, -1).T,
        "g_idx": np.arange(cols, dtype="<i4") // 32,
    }


CODES = np.arange(127)
E4M3 = np.ldexp(CODES % 8 + 8 * (CODES >= 8), np.maximum(CODES // 8, 1) - 10).astype("<f4")


def pack_fp8(weight):
    """With a scale for each row."""
    scales = np.abs(weight).max(axis=1, keepdims=True) / 448
    codes = np.searchsorted((E4M3[1:] + E4M3[:-1]) / 2, np.abs(weight) / scales)
    return {"weight": (codes + 128 * (weight < 0)).astype("u1"), "weight_scale": scales}


def round_to_fp8(weight):
    codes, scales = pack_fp8(weight).values()
    return {"weight": np.copysign(E4M3[codes % 128] * scales, weight)}


def quantise_folder(folder, pack, settings=None):
    dtypes = {"int32": "I32", "float16": "F16", "float32": "F32", "uint8": "F8_E4M3"}
    header, data = {}, b""
    for name, weight in read_safetensors(folder).items():
        stem = name.removesuffix("weight")
        for leaf, values in (pack(weight) if "_proj" in name else {"weight": weight}).items():
            dtype = dtypes[values.dtype.name]
            offsets = [len(data), len(data) + values.nbytes]
            header[stem + leaf] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
            data += values.tobytes()
    (folder / "model.safetensors").write_bytes(counted(json.dumps(header).encode()) + data)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_exact_tables(folder):
    """--quantize makes the embedding and the LM head Q8_0, so give them values that it keeps."""
    tensors = read_safetensors(folder)
    for name in "model.embed_tokens.weight", "lm_head.weight":
        blocks = np.frombuffer(quantise(tensors[name].reshape(-1, 32), "Q8_0"), "u1").reshape(
            -1, 34
        )
        values = blocks[:, :2].copy().view("<f2").astype("<f4") * blocks[:, 2:].view("i1")
        tensors[name] = values.reshape(tensors[name].shape)
    write_safetensors(folder / "model.safetensors", tensors, "F32")
    return folder


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("devices", ["cpu", "cpu,cpu"])
def test_gptq_equals_the_same_codes_in_q4_0(name, devices, start_server, tmp_path):
    folder = with_exact_tables(write_tiny_model(name, tmp_path / name))
    flags = ("--device", devices, "--kernels", "scalar", "-c", 256)
    expected = start_server(folder, *flags, "--quantize", "q4_0")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    actual = start_server(quantise_folder(folder, pack_gptq, settings), *flags)
    for run in partial(score, tokens=PROMPT), partial(decode, prompt=PROMPT, count=4):
        Tolerance(mean=1e-3, worst=1e-2).check(run.func.__name__, run(actual), run(expected))


def fp8_and_floats(name, folder):
    """The same weights in two folders."""
    floats, packed = (with_exact_tables(write_tiny_model(name, folder / part)) for part in "ab")
    return (
        quantise_folder(packed, pack_fp8, {"quant_method": "fp8"}),
        quantise_folder(floats, round_to_fp8),
    )


@pytest.mark.parametrize("name", ["mistral", "qwen3_moe"])
def test_fp8_on_the_cpu_equals_its_values_in_q8_0(name, start_server, tmp_path):
    packed, floats = fp8_and_floats(name, tmp_path)
    flags = ("--device", "cpu", "--kernels", "scalar")
    expected = score(start_server(floats, *flags, "--quantize", "q8_0"), PROMPT)
    actual = score(start_server(packed, *flags), PROMPT)
    Tolerance(mean=1e-3, worst=1e-2).check("as a prompt", actual, expected)


def test_fp8_instructions_stay_near_the_same_weights_as_floats(target, start_server, tmp_path):
    """On these sharp logits, Q8_0 costs 0.05 on average, and E4M3 is five times coarser."""
    if target.kernels not in ("hopper", "ampere"):
        pytest.skip("these kernels hold FP8 as Q8_0")
    packed, floats = fp8_and_floats("mistral", tmp_path)
    expected = score(start_server(floats, "--device", "cpu", "--kernels", "scalar"), PROMPT)
    actual = score(start_server(packed, *target.flags), PROMPT)
    Tolerance(mean=0.3, worst=2).check("as a prompt", actual, expected)
