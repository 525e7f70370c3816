"""Fast kernels against plain ones, on models that tiny random ones cannot stand for."""

import dataclasses
import functools
import json

import cut_smollm2
import numpy as np
import pytest
from logprobs import CPU_TOKENS, INT8_OPERANDS, Tolerance, decode, ids_by_name, score
from model_io import convert_to_gguf

from bench.synth import build_model, write_gguf
from bench.synth.writer import tensor_bytes

# Each family's preset at its published width, and how many of its layers to keep.
FULL_WIDTH = [
    ("gemma4-e4b-q8_0", 6),
    ("gemma4-12b-q4_0", 6),
    ("glm-4.7-flash-q4_k_m", 2),
    ("gpt-oss-20b-mxfp4", 2),
    ("lfm2-8b-a1b-q4_k_m", 3),
    ("nemotron-3-nano-q4_0", 6),
    ("qwen3-8b-q4_k_m", 4),
    ("qwen3-30b-a3b-q4_k_m", 2),
    ("qwen3.8-27b-q4_k_m", 4),
]
# These weigh a few experts almost equally, so one tipped near tie would move a token past any
# tolerance. Here their experts are all alike; the goldens and the op suite check the choice.
SIGMOID_ROUTED = ("glm-4.7-flash-q4_k_m", "lfm2-8b-a1b-q4_k_m", "nemotron-3-nano-q4_0")
DECODED = 32

F16_OPERANDS = Tolerance(mean=0.01, worst=0.1)
# An outlier then costs its whole group precision: the CPU's int8 product is off by 0.04 on average.
INT8_WITH_OUTLIERS = Tolerance(mean=0.08, worst=0.6)


@pytest.fixture
def check_agreement(start_server, reference):
    """The target decodes, and then scores its own reply. The scalar kernels of `plain_device` score
    the same tokens, so a near tie cannot send the two down different paths."""

    def check(model, vocab, prompt, target, plain_device, tolerance):
        room = ("-c", len(prompt) + 2 * DECODED, "-np", 1)
        server = start_server(model, *target.flags, *room)
        reply, *repeats = (decode(server, prompt, DECODED) for _ in range(3))
        tokens = prompt + [ids_by_name(vocab)[name] for name in reply.names]
        scored = score(server, tokens)

        expected = reference(model, plain_device, tokens)
        tolerance.check("as a prompt", scored, expected)
        tolerance.check("decoded", reply, expected[-DECODED:])
        if plain_device != "cpu":
            on_cpu = reference(model, "cpu", prompt[:CPU_TOKENS])
            tolerance.check("against the CPU", scored[: len(on_cpu)], on_cpu)
        for again in repeats:
            assert again.names == reply.names
            assert np.array_equal(again.table, reply.table), "greedy runs differ in their bits"
        if target.kernels != "scalar":
            assert not np.array_equal(scored.table, expected.table), "the plain kernels stood in"
        assert "warn" not in server.log.read_text(), "a kernel failed its check at start-up"

    return check


@pytest.fixture(scope="module")
def with_like_experts(tmp_path_factory):
    def repeated(tensor):
        one = tensor_bytes(dataclasses.replace(tensor, shape=tensor.shape[:2]), 1)
        return lambda _: np.frombuffer(one * tensor.shape[2], np.uint8)

    @functools.cache
    def write(preset, layers):
        model, path = build_model(preset, layers), tmp_path_factory.mktemp("alike") / "model.gguf"
        for index, tensor in enumerate(model.tensors):
            if tensor.name.endswith("_exps.weight"):
                model.tensors[index] = dataclasses.replace(tensor, values=repeated(tensor))
        write_gguf(model, 1, path)
        return path

    return write


def skip_reference(target, plain_device):
    if (target.device, target.kernels) == (plain_device, "scalar"):
        pytest.skip("these kernels are the reference")


def check_preset(preset, layers, length, target, synth_model, check_agreement):
    skip_reference(target, target.device)
    vocab = build_model(preset, layers).vocab
    prompt = np.random.RandomState(1).randint(vocab, size=length).tolist()
    check_agreement(
        synth_model(preset, layers), vocab, prompt, target, target.device, INT8_OPERANDS
    )


@pytest.mark.parametrize("weights", ["BF16", "Q8_0"])
def test_trained_weights_agree_with_the_cpu(
    weights, target, smollm2_cut, tmp_path, check_agreement
):
    skip_reference(target, "cpu")
    model, tolerance = smollm2_cut, F16_OPERANDS
    if weights == "Q8_0":
        model = convert_to_gguf(model, tmp_path / "cut.gguf", weights)
        tolerance = INT8_WITH_OUTLIERS
    prompt = json.loads((smollm2_cut / "prompt.json").read_text())
    check_agreement(model, cut_smollm2.VOCAB, prompt, target, "cpu", tolerance)


def test_every_format_agrees_over_several_steps(target, synth_model, check_agreement):
    check_preset("tiny-quants", None, 600, target, synth_model, check_agreement)


@pytest.mark.parametrize(("preset", "layers"), FULL_WIDTH)
def test_full_width_layers_agree(
    preset, layers, gpu_target, synth_model, with_like_experts, check_agreement
):
    model_file = with_like_experts if preset in SIGMOID_ROUTED else synth_model
    check_preset(preset, layers, 4096, gpu_target, model_file, check_agreement)
