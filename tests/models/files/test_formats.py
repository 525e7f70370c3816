"""A model in each format that llama.cpp lacks or rarely meets, against the same weights as F32."""

from dataclasses import replace

import byte_scaled
import numpy as np
import pytest
from logprobs import INT8_OPERANDS, score

from bench.synth import build_model, formats, write_gguf
from bench.synth.rng import Stream

FORMATS = [
    formats.ROCMFP2,
    formats.ROCMFP3,
    formats.ROCMFP4,
    formats.FP4_FAST,
    formats.MXFP4,
    formats.Q2_0,
]
CODEBOOKS = [
    formats.IQ1_S,
    formats.IQ1_M,
    formats.IQ2_XS,
    formats.IQ2_S,
    formats.IQ3_XXS,
    formats.IQ3_S,
]


def write_twins(fmt, folder):
    model = build_model("tiny-qwen3")
    packed, plain = [], []
    for tensor in model.tensors:
        if tensor.values is not None:
            packed.append(tensor)
            plain.append(tensor)
            continue
        blocks = fmt.random(Stream(1, tensor.name), tensor.weights // fmt.block_weights, tensor.std)
        weights = byte_scaled.decode(fmt.name, blocks)
        packed.append(replace(tensor, format=fmt, values=lambda _, data=blocks: data))
        plain.append(replace(tensor, format=formats.F32, values=lambda _, data=weights: data))
    paths = folder / "packed.gguf", folder / "plain.gguf"
    for tensors, path in zip((packed, plain), paths, strict=True):
        write_gguf(replace(model, tensors=tensors), 1, path)
    return paths


@pytest.mark.parametrize("fmt", FORMATS, ids=lambda fmt: fmt.name)
def test_random_blocks_are_centred_with_their_deviation(fmt):
    weights = byte_scaled.decode(fmt.name, fmt.random(Stream(1, "blocks"), 4096, 0.02))
    assert abs(weights.mean()) < 0.0003
    assert weights.std() == pytest.approx(0.02, rel=0.05)


@pytest.mark.parametrize("fmt", FORMATS, ids=lambda fmt: fmt.name)
def test_a_model_agrees_with_its_decoded_weights(fmt, target, start_server, tmp_path):
    check_agreement(*write_twins(fmt, tmp_path), target, start_server)


@pytest.mark.parametrize("fmt", CODEBOOKS, ids=lambda fmt: fmt.name)
def test_a_model_with_a_codebook_agrees_with_the_plain_kernels(fmt, target, start_server, tmp_path):
    """Those read blocks with the decoder that tests/kernels holds to the gguf package's."""
    model = build_model("tiny-quants")
    tensors = [t if t.values is not None else replace(t, format=fmt) for t in model.tensors]
    path = tmp_path / "packed.gguf"
    write_gguf(replace(model, tensors=tensors), 1, path)
    check_agreement(path, path, target, start_server)


def check_agreement(packed, plain, target, start_server):
    prompt = np.random.RandomState(1).randint(512, size=80).tolist()
    reference = start_server(plain, "--device", "cpu", "--kernels", "scalar", "-c", 256, "-t", 1)
    expected = score(reference, prompt)
    assert expected.table[:, 0].std() > 1, "the weights hardly matter"
    for step in (128, 1):
        server = start_server(packed, *target.flags, "-c", 256, "-ub", step, "-t", 1)
        INT8_OPERANDS.check(f"in steps of {step}", score(server, prompt), expected)
        assert "warn" not in server.log.read_text(), "a kernel failed its check at start-up"
