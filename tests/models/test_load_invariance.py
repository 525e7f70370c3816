"""What other requests, pre-emption and the cache may do to a greedy reply."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from deepseek4_models import without_choices
from logprobs import continue_from, decode

from bench.synth import build_model, write_gguf

TOKENS = 250
CROWDED = ("-c", 1024, "-np", 4)  # Any three requests overflow the pool.
PROMPTS = np.random.RandomState(1).randint(3, 256, size=(6, 200)).tolist()


def differences_under_load(server):
    """For each token, how far its logprobs are from those alone, until the replies part."""
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(lambda prompt: continue_from(server, prompt, TOKENS)[0], PROMPTS))
    assert re.search(r"^tessera_preemptions_total [1-9]", server.get("/metrics"), re.M)
    differences = []
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        alone = decode(server, prompt, TOKENS)
        parted = np.flatnonzero(np.array(alone.names) != reply.names)
        compared = parted[0] + 1 if parted.size else TOKENS
        differences += reply.errors(alone).max(axis=1)[:compared].tolist()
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
    without_choices(model)
    write_gguf(model, 1, tmp_path / "model.gguf")
    server = start_server(tmp_path / "model.gguf", *target.flags, *CROWDED)
    differences = differences_under_load(server)
    assert differences.size > 2 * TOKENS and differences.max() < 0.02
