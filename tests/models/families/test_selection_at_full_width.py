"""A few layers of each model that selects keys, on a GPU, against the plain kernels."""

import numpy as np
import pytest
from logprobs import CPU_TOKENS, decode, score
from near_ties import ANY_TIE, QUANTISED, random_tokens


@pytest.mark.parametrize(
    ("preset", "layers"), [("deepseek-v4-flash-q2", 4), ("qwen3.8-flash-next-q2_0", 5)]
)
def test_full_width_layers_agree(preset, layers, gpu_target, synth_model, start_server, reference):
    """One layer of each kind, past the 2,051 tokens up to which the indexer keeps every key."""
    if gpu_target.kernels == "scalar":
        pytest.skip("these kernels are the reference")
    model, room = synth_model(preset, layers), ("-c", 4096, "-np", 1)
    prompt = random_tokens(1, 3960)
    server = start_server(model, *gpu_target.flags, *room)
    first, *others = (decode(server, prompt, 32) for _ in range(3))
    assert all(np.array_equal(again.table, first.table) for again in others)

    scored, expected = score(server, prompt), reference(model, gpu_target.device, prompt)
    QUANTISED.check("every key", scored[:2048], expected[:2048], ANY_TIE)
    QUANTISED.check("selected keys", scored[2048:], expected[2048:], ANY_TIE)
    on_cpu = reference(model, "cpu", prompt[:CPU_TOKENS])
    QUANTISED.check("against the CPU", scored[: len(on_cpu)], on_cpu, ANY_TIE)
