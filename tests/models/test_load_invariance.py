"""What other requests, pre-emption and the cache may do to a greedy reply."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from logprobs import TOP, decode, scores_of

from bench.synth import build_model, write_gguf

TOKENS = 250
CROWDED = ("-c", 1024, "-np", 4)  # Any three requests overflow the pool.
PROMPTS = np.random.RandomState(1).randint(3, 256, size=(6, 200)).tolist()


def differences_under_load(server):
    """For each token, how far its logprobs are from those alone, until the replies part."""

    def complete(prompt):
        body = {"prompt": prompt, "temperature": 0, "logprobs": TOP, "max_tokens": TOKENS}
        return scores_of(server.post("/v1/completions", {**body, "ignore_eos": True}))

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(complete, PROMPTS))
    assert re.search(r"^tessera_preemptions_total [1-9]", server.get("/metrics"), re.M)
    differences = []
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        alone = decode(server, prompt, TOKENS)
        parted = np.flatnonzero(np.array(alone.names) != reply.names)
        compared = parted[0] + 1 if parted.size else TOKENS
        differences += np.abs(alone.table - reply.table).max(axis=1)[:compared].tolist()
    return np.array(differences)


@pytest.mark.parametrize(
    "preset",
    [
        "tiny-deepseek4",
        "tiny-deepseek4-q2",
        "tiny-qwen3moe",
        "tiny-gemma4",
        "tiny-quants",
        "tiny-qwen35",
        "tiny-qwen4exp",
    ],
)
def test_invariant_kernels_change_no_bit(preset, targets, synth_model, start_server):
    if targets[0].device == "cpu":
        pytest.skip("needs a GPU")
    server = start_server(synth_model(preset), "--kernels", "invariant", *CROWDED)
    assert differences_under_load(server).max() == 0


def test_without_choices_every_token_stays_within_rounding(target, tmp_path, start_server):
    """With all rows and fixed experts there is no tie to tip, so one stray token is a fault."""
    model = build_model("tiny-deepseek4")
    model.hparams |= {"attention.indexer.top_k": 128}
    model.tensors = [always_the_same_experts(tensor) for tensor in model.tensors]
    write_gguf(model, 1, tmp_path / "model.gguf")
    server = start_server(tmp_path / "model.gguf", *target.flags, *CROWDED)
    differences = differences_under_load(server)
    assert differences.size > 2 * TOKENS and differences.max() < 0.02


def always_the_same_experts(tensor):
    if not tensor.name.endswith("exp_probs_b.bias"):
        return tensor
    return replace(tensor, values=lambda _: 100 * np.arange(tensor.weights, dtype="<f4"))
